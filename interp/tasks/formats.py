"""A format: which tokens may stand at each position of a prompt.

Every prompt has a *code*, which says for each position which of its choices was taken. Where tokens
must be distinct, a later position has fewer choices, since it counts only those still unused. So
every code is a prompt: drawing codes samples the prompts evenly, and counting them lists them all.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.errors import InputError, unknown

Slot = str | int | Iterable[str | int]
"""What may stand at one position: a token, a string of one-character tokens, or a list of tokens.
A token is given by its text or by its id."""
Prompts = Int[Tensor, "batch pos"]


class Format:
    """The prompts that have one of its `choices` at each position.

    >>> pairs = Format(["abc", "abc", "="], vocab="abc=", distinct=True)
    >>> pairs.count, pairs.numbered(range(3)).tolist()
    (6, [[0, 1, 3], [0, 2, 3], [1, 0, 3]])

    Attributes:
        choices: The ids that each position may hold, simplest first.
        free: The positions that have more than one.
        sizes: How many choices each position has in a code.
    """

    def __init__(self, slots: Sequence[Slot], vocab: Sequence[str], distinct: bool = False) -> None:
        self.choices = _read_slots(slots, vocab)
        self.distinct = distinct
        self.free = [position for position, ids in enumerate(self.choices) if len(ids) > 1]
        self.sizes = [len(ids) for ids in self.choices]
        self._rivals = self._positions_with_the_same_choices() if distinct else []
        """Groups of positions that draw on one pool of choices, without putting any back."""
        for positions in self._rivals:
            for n_used, position in enumerate(positions):
                self.sizes[position] -= n_used
        if min(self.sizes) < 1:
            raise InputError("The prompt has more positions than distinct tokens to put in them.")

        self._tokens = pad_sequence([torch.tensor(ids) for ids in self.choices], batch_first=True)
        self._n_choices = torch.tensor([len(ids) for ids in self.choices])
        self._ranks = torch.full((len(self), len(vocab)), -1)
        """At each position, each token's place among the choices, or -1."""
        for position, ids in enumerate(self.choices):
            self._ranks[position, ids] = torch.arange(len(ids))

    def _positions_with_the_same_choices(self) -> list[list[int]]:
        by_choices = defaultdict(list)
        for position in self.free:
            by_choices[tuple(self.choices[position])].append(position)
        return list(by_choices.values())

    def __len__(self) -> int:
        return len(self.choices)

    @property
    def count(self) -> int:
        """How many codes there are. If unlike positions share a token, some codes repeat it."""
        return math.prod(self.sizes)

    # From codes to prompts

    def draw(self, size: int, generator: torch.Generator) -> Prompts:
        """Random prompts, each equally likely."""
        shares = torch.rand(size, len(self), generator=generator, dtype=torch.float64)
        return self._decode((shares * torch.tensor(self.sizes)).long())

    def numbered(self, numbers: range) -> Prompts:
        """Some of all the prompts, in the order in which the last position changes fastest."""
        rest = torch.arange(numbers.start, numbers.stop, numbers.step)
        codes = rest.new_zeros(len(self), len(rest))
        for position in reversed(self.free):
            higher = rest // self.sizes[position]
            codes[position] = rest - higher * self.sizes[position]
            rest = higher
        return self._decode(codes.T)

    def _decode(self, codes: Int[Tensor, "batch pos"]) -> Prompts:
        """With choices abc, the code 1 1 0 is b; then the second of ac; then the one left: bca.

        Going backwards, each later rank moves up past an earlier one: 1 1 0 becomes 1 2 0.
        """
        codes = codes.clone() if self._rivals else codes
        for positions in self._rivals:
            ranks = codes[:, positions]
            for earlier in reversed(range(len(positions) - 1)):
                later = ranks[:, earlier + 1 :]
                later += later >= ranks[:, earlier, None]  # They skip the choice that it took.
            codes[:, positions] = ranks
        return self._tokens.gather(1, codes.T).T.contiguous()

    # Which prompts fit

    def misfits(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Which tokens cannot stand where they do, in prompts or in beginnings of them."""
        return self._ranks[torch.arange(toks.shape[1]), toks] < 0

    def repeats(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, " batch"]:
        """Which prompts, or beginnings of them, have a token twice where they must not."""
        if not self.distinct:
            return torch.zeros(len(toks), dtype=torch.bool)
        free = [position for position in self.free if position < toks.shape[1]]
        in_order = toks[:, free].sort(dim=1).values
        return (in_order[:, 1:] == in_order[:, :-1]).any(1)

    def fits(self, prompts: Prompts) -> Bool[Tensor, " batch"]:
        """Which prompts are of this format."""
        return ~(self.misfits(prompts).any(1) | self.repeats(prompts))

    # Changing a prompt. What comes back need not fit.

    def replaced(
        self, prompts: Prompts, positions: Sequence[int], generator: torch.Generator
    ) -> Prompts:
        """Each prompt with a random choice at one of these positions."""
        here = _one_of(positions, len(prompts), generator)
        shares = torch.rand(here.shape, generator=generator, dtype=torch.float64)
        rank = (shares * self._n_choices[here]).long()
        return prompts.scatter(1, here, self._tokens[here, rank])

    def swapped(
        self, prompts: Prompts, positions: Sequence[int], generator: torch.Generator
    ) -> Prompts:
        """Each prompt with the token at one of these positions swapped with another."""
        here = _one_of(positions, len(prompts), generator)
        there = _one_of(self.free, len(prompts), generator)
        moved_here = prompts.scatter(1, here, prompts.gather(1, there))
        return moved_here.scatter(1, there, prompts.gather(1, here))

    def imitated(self, prompts: Prompts, generator: torch.Generator) -> Prompts:
        """Each prompt with one token set to one that it holds, or to the choice beside that."""
        here = _one_of(self.free, len(prompts), generator)
        there = _one_of(self.free, len(prompts), generator)
        step = torch.randint(-1, 2, here.shape, generator=generator)
        rank = (self._ranks[here, prompts.gather(1, there)] + step) % self._n_choices[here]
        return prompts.scatter(1, here, self._tokens[here, rank])

    def edited(self, prompts: Prompts, generator: torch.Generator) -> Prompts:
        """Each prompt with one of those three changes."""
        if not self.free:
            return prompts
        edits = [
            self.replaced(prompts, self.free, generator),
            self.swapped(prompts, self.free, generator),
            self.imitated(prompts, generator),
        ]
        chosen = torch.randint(len(edits), (len(prompts),), generator=generator)
        return torch.stack(edits)[chosen, torch.arange(len(prompts))]

    def simpler(self, prompt: Int[Tensor, " pos"]) -> Iterator[list[int]]:
        """The prompt with one token changed to an earlier choice, or with two put in order."""
        tokens = prompt.tolist()
        for position, (token, choices) in enumerate(zip(tokens, self.choices, strict=True)):
            for earlier in choices[: choices.index(token)]:
                simpler = tokens.copy()
                simpler[position] = earlier
                yield simpler
                if earlier in tokens[position + 1 :]:
                    swapped = simpler.copy()
                    swapped[tokens.index(earlier, position + 1)] = token
                    yield swapped


def _one_of(
    positions: Sequence[int], size: int, generator: torch.Generator
) -> Int[Tensor, "batch 1"]:
    return torch.tensor(positions)[torch.randint(len(positions), (size, 1), generator=generator)]


def _read_slots(slots: Sequence[Slot], vocab: Sequence[str]) -> list[list[int]]:
    if isinstance(slots, str) or not isinstance(slots, Sequence) or not slots:
        raise InputError(
            "prompt must be a list of what may stand at each position, such as "
            f"['0123', '+', '0123', '=']; got {slots!r:.60}."
        )
    ids = {word: token for token, word in enumerate(vocab)}
    choices = [_read_slot(slot, ids, position) for position, slot in enumerate(slots)]
    return [list(dict.fromkeys(tokens)) for tokens in choices]


def _read_slot(slot: Slot, ids: dict[str, int], position: int) -> list[int]:
    is_one_token = slot in ids if isinstance(slot, str) else not isinstance(slot, Iterable)
    given: list = [slot] if is_one_token else list(slot)  # type: ignore[arg-type]
    if not given:
        raise InputError(f"Position {position} of the prompt allows no token.")
    tokens = []
    for token in given:
        token = token.item() if isinstance(token, Tensor) else token
        if isinstance(token, str) and token in ids:
            tokens.append(ids[token])
        elif isinstance(token, Integral) and 0 <= int(token) < len(ids):
            tokens.append(int(token))
        else:
            known = ids if isinstance(token, str) else range(len(ids))
            raise unknown(f"token at position {position} of the prompt,", token, known)
    return tokens
