"""Judging every string up to a length, for a task whose inputs are free strings.

Where neither the task nor the model looks ahead, an input's earlier answers are those of shorter
inputs, so only its last one is judged. That is checked for every input, and never assumed.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.adversarial.answer_keys import AnswerKey, by_parent
from interp.adversarial.failures import Failure, judge_each
from interp.adversarial.goals import Goal
from interp.adversarial.judging import Exhaustive, logits_of, verdicts_on
from interp.adversarial.tallies import Tally
from interp.adversarial.tree import Brood, Stem, Tree, count_inputs, free_letters, token_choices
from interp.models.exactness import agree
from interp.models.extending import Extender
from interp.models.family import Family
from interp.models.precision import flushing_denormals, require_numbers


class LooksAhead(Exception):
    """An input's last token changed an earlier answer, of the task or of the model."""


@dataclass(frozen=True)
class Enumerator(Exhaustive):
    """A shard is the inputs of some lengths that begin with the same letters, its *stem*.

    Attributes:
        lengths: The lengths to judge, after the prefix. 0 is the prefix alone.
        last_only: Whether an input's earlier answers are left to the shorter inputs that have them.
    """

    lengths: tuple[int, ...]
    last_only: bool

    @property
    def max_len(self) -> int:
        return self.lengths[-1]

    @property
    def is_last_only(self) -> bool:
        return self.last_only

    # Which inputs there are

    @property
    def total(self) -> int:
        return count_inputs(self.task, self.lengths)

    def shards(self, most_inputs: int) -> Iterator[tuple[Stem, range]]:
        """The shortest come first.

        The tree is cut across into bands of a few lengths, counted back from the longest. A shard
        is the part of a band that lies under one stem.
        """
        band = free_letters(self.task, most_inputs, self.max_len)
        for longest in reversed(range(self.max_len, 0, -band)):
            stem_length = max(0, longest - band)
            shortest = stem_length + 1 if stem_length else 0  # The top band has the prefix too.
            for stem in itertools.product(self.task.alphabet, repeat=stem_length):
                yield stem, range(shortest, longest + 1)

    def trial_shard(self, most_inputs: int) -> tuple[Stem, range]:
        stem_length = self.max_len - free_letters(self.task, most_inputs, self.max_len)
        return (self.task.alphabet[0],) * stem_length, range(self.max_len, self.max_len + 1)

    def size_of(self, stem: Stem, lengths: range) -> int:
        return count_inputs(self.task, tuple(x - len(stem) for x in lengths if x in self.lengths))

    def inputs_of(self, stem: Stem, lengths: range) -> Iterator[Int[Tensor, "batch pos"]]:
        for length in lengths:
            if length > 0 and length in self.lengths:
                choices = token_choices(self.task, stem, length)
                yield torch.cartesian_prod(*choices).view(-1, len(choices))

    def sample(self, size: int) -> Int[Tensor, "batch pos"]:
        return self.task.uniform(size, self.max_len, torch.Generator().manual_seed(0))

    def settings(self) -> object:
        return self.max_len, list(self.task.prefix), list(self.task.alphabet)

    # Judging them

    def __call__(self, stem: Stem, lengths: range) -> dict[int, Tally]:
        """Tally the inputs of these lengths whose letters begin with `stem`."""
        tallies = {length: Tally() for length in lengths if length in self.lengths}
        runner = self.panel.runner
        extender = runner if isinstance(runner, Extender) else None
        with torch.no_grad(), flushing_denormals():
            for brood in Tree(self.task, extender).broods(stem, lengths[-1]):
                length = brood.toks.shape[1] - len(self.task.prefix)
                if length in tallies:
                    tallies[length].add(self._tally(brood, self.first_judged(length)))
        return tallies

    def first_judged(self, length: int) -> int:
        """The first position that is judged. The shortest inputs are judged throughout."""
        is_shortest = length == self.lengths[0]
        if is_shortest or not self.last_only:
            return 0
        return len(self.task.prefix) + length - 1

    def _tally(self, brood: Brood, first: int) -> Tally:
        """Judge the children's answers from position `first` on."""
        toks = brood.toks
        key = AnswerKey(self.task, toks)
        if first == 0:
            logits = logits_of(self.panel.runner, toks)
        elif key.extends(AnswerKey(self.task, brood.parents)):
            logits = self._last_logits(brood)
        else:
            raise LooksAhead
        return self.settled(toks, verdicts_on(toks, logits, key.answers(first)), first)

    def _last_logits(self, brood: Brood) -> Float[Tensor, "child 1 out"]:
        """Those at the children's new letter, once it is known to change no earlier ones."""
        runner = self.panel.runner
        if not isinstance(runner, Family):  # An extender never sees a later token.
            assert brood.last_logits is not None
            return require_numbers(brood.last_logits).cpu()[:, None]
        logits = logits_of(runner, brood.toks)
        earlier = by_parent(logits[:, :-1], len(brood.parents))
        # Even a causal model can be shown later tokens, by a hook.
        if not agree(runner, earlier, logits_of(runner, brood.parents)):
            raise LooksAhead
        return logits[:, -1:]

    def examples(self, family: Family, length: int, inputs: list[Tensor]) -> list[Failure]:
        first = self.first_judged(length)
        return judge_each(family, Goal(position=first) if first > 0 else Goal(), inputs)
