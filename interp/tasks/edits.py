"""Edits and simplifications of free strings: the defaults behind `Task.edit` and `.simplify`."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

Body = Int[Tensor, "batch pos"]
"""The tokens after the prefix."""
PerRow = Int[Tensor, "batch 1"]


def edit_sequences(
    toks: Int[Tensor, "batch pos"],
    fixed: int,
    alphabet: Int[Tensor, " letter"],
    generator: torch.Generator,
) -> Int[Tensor, "batch pos"]:
    """Apply one random edit to each row, keeping its length and its first `fixed` tokens."""
    prefix = toks[:, :fixed]
    body = toks[:, fixed:]
    batch, length = body.shape
    if length == 0:
        return toks

    here = torch.randint(length, (batch, 1), generator=generator)
    there = torch.randint(length, (batch, 1), generator=generator)
    new_letter = alphabet[torch.randint(len(alphabet), (batch, 1), generator=generator)]
    edits = _every_edit(body, here, there, new_letter)
    chosen_edit = torch.randint(len(edits), (batch,), generator=generator)
    return torch.cat([prefix, edits[chosen_edit, torch.arange(batch)]], dim=1)


def _every_edit(
    body: Body, here: PerRow, there: PerRow, new_letter: PerRow
) -> Int[Tensor, "edit batch pos"]:
    """Making every edit of every row, and then choosing, is faster than a loop over the rows."""
    positions = torch.arange(body.shape[1])
    is_here = positions == here
    is_there = positions == there
    token_here = body.gather(1, here)
    token_there = body.gather(1, there)
    is_same_letter = body == token_here
    gap_moved = _close_gap(body, here, there)

    replaced = torch.where(is_here, new_letter, body)
    repeated = torch.where(is_here, token_there, body)
    tokens_swapped = torch.where(is_there, token_here, repeated)
    moved = torch.where(is_there, token_here, gap_moved)
    deleted_and_inserted = torch.where(is_there, new_letter, gap_moved)
    letters_merged = torch.where(is_same_letter, new_letter, body)
    letters_swapped = torch.where(body == new_letter, token_here, letters_merged)
    return torch.stack(
        [
            replaced,
            repeated,
            tokens_swapped,
            moved,
            deleted_and_inserted,
            letters_swapped,
            letters_merged,
        ]
    )


def _close_gap(body: Body, here: PerRow, there: PerRow) -> Body:
    """Take out the token at `here`, and shift its neighbours along so that `there` is free."""
    length = body.shape[1]
    positions = torch.arange(length)
    is_between = (positions >= here.minimum(there)) & (positions <= here.maximum(there))
    towards_there = (there - here).sign()
    taken_from = torch.where(is_between, positions + towards_there, positions)
    return body.gather(1, taken_from.clamp(0, length - 1))


def simpler_sequences(
    toks: Int[Tensor, " pos"], fixed: int, alphabet: Sequence[int]
) -> Iterator[Int[Tensor, " _"]]:
    """Every simpler input that keeps the first `fixed` tokens, and at least one more."""
    prefix = toks[:fixed].tolist()
    for body in _simpler_bodies(toks[fixed:].tolist(), alphabet):
        if body:
            yield torch.tensor(prefix + body)


def _simpler_bodies(body: list[int], alphabet: Sequence[int]) -> Iterator[list[int]]:
    """Without one letter, without one token, or with one token earlier in the alphabet."""
    for letter in sorted(set(body)):
        yield [token for token in body if token != letter]
    for position in range(len(body)):
        yield body[:position] + body[position + 1 :]
    for position, token in enumerate(body):
        if token in alphabet:
            for earlier in alphabet[: alphabet.index(token)]:
                yield [*body[:position], earlier, *body[position + 1 :]]
