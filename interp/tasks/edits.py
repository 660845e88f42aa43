"""Edits and simplifications of free strings: the defaults behind `Task.edit` and `.simplify`."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int
from torch import Tensor


def edit_sequences(
    toks: Int[Tensor, "batch pos"],
    fixed: int,
    alphabet: Int[Tensor, " letter"],
    generator: torch.Generator,
) -> Int[Tensor, "batch pos"]:
    """Apply one random edit to each row, keeping its length and its first `fixed` tokens."""
    body = toks[:, fixed:]
    batch, length = body.shape
    if length == 0:
        return toks

    def pick(count: int) -> Tensor:
        return torch.randint(0, count, (batch, 1), generator=generator)

    here, there, index = pick(length), pick(length), torch.arange(length)
    old, other, new = body.gather(1, here), body.gather(1, there), alphabet[pick(len(alphabet))]
    at_here = index == here
    between = (index >= here.minimum(there)) & (index <= here.maximum(there))
    moved = body.gather(1, (index + between * (there - here).sign()).clamp(0, length - 1))
    edits = [
        torch.where(at_here, new, body),  # replace a token
        torch.where(at_here, other, body),  # repeat a token from elsewhere
        torch.where(at_here, other, torch.where(index == there, old, body)),  # swap two tokens
        torch.where(index == there, old, moved),  # move a token
        torch.where(index == there, new, moved),  # delete one token and insert another
        torch.where(body == old, new, torch.where(body == new, old, body)),  # swap two letters
        torch.where(body == old, new, body),  # merge one letter into another
    ]
    chosen = torch.stack(edits)[pick(len(edits))[:, 0], torch.arange(batch)]
    return torch.cat([toks[:, :fixed], chosen], dim=1)


def simpler_sequences(
    toks: Int[Tensor, " pos"], fixed: int, alphabet: Sequence[int]
) -> Iterator[Int[Tensor, " _"]]:
    """Without one letter, without one token, or with one token earlier in the alphabet."""
    head, body = toks[:fixed].tolist(), toks[fixed:].tolist()
    shorter = [[token for token in body if token != letter] for letter in sorted(set(body))]
    shorter += [body[:i] + body[i + 1 :] for i in range(len(body))]
    for candidate in filter(None, shorter):
        yield torch.tensor(head + candidate)
    for i, token in enumerate(body):
        for earlier in alphabet[: alphabet.index(token)] if token in alphabet else ():
            yield torch.tensor([*head, *body[:i], earlier, *body[i + 1 :]])
