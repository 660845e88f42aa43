"""Judging every prompt of a format.

Prompts are taken in order, so a run of them differs only near the end. Each is cut into a *stem*,
which the run shares, and a *tail*: the rest of the prompt, and the answer. An `Extender` runs each
stem once, for all its tails.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.adversarial.failures import Failure, failure_at
from interp.adversarial.goals import Calls, Goal
from interp.adversarial.judging import SAMPLED_INPUTS, Exhaustive, Judge, Panel, Runner, logits_of
from interp.adversarial.tallies import Tally, Verdicts
from interp.limits import LOGIT_ELEMENTS, chunk_rows
from interp.models.completing import greedy_logits
from interp.models.exactness import agree
from interp.models.extending import Extender, extender_of
from interp.models.family import Family
from interp.models.precision import flushing_denormals, require_numbers, widened
from interp.models.scoring import label_margin
from interp.tasks.formats import Prompts
from interp.tasks.prompts import PromptTask

MOST_TAILS = 512
"""For one stem."""
CHECKED_STEMS = 8
CHECKED_INPUTS = 128
"""How many stems an extender is tried on, and how many of their inputs the model itself runs."""


@dataclass(frozen=True)
class CompletionJudge(Judge):
    """Judges inputs of a task with prompts, if asked by the model's own `greedy` completion.

    The margin of a wrong completion is that of its first wrong token.
    """

    task: PromptTask
    greedy: bool

    @property
    def reads_itself(self) -> bool:
        """An answer of one token is never read back, so a greedy one is judged as any other."""
        return self.greedy and self.task.answer_length > 1

    def verdicts(self, runner: Runner, toks: Int[Tensor, "batch pos"], first: int = 0) -> Verdicts:
        if not self.reads_itself:
            return super().verdicts(runner, toks, first)
        prompts = self.task.prompts_of(toks)
        counts = self.task.scored_tokens(toks)
        margins = label_margin(self._greedy_logits(runner, prompts), self.task.answer_to(prompts))
        first_wrong = _first_wrong(margins, counts).values.double()
        return Verdicts.of_table(margins, counts)._replace(margin=first_wrong)

    def _greedy_logits(self, runner: Runner, prompts: Prompts) -> Float[Tensor, "batch answer out"]:
        return greedy_logits(partial(logits_of, runner), self.task, prompts)

    def examples(self, family: Family, length: int, inputs: list[Tensor]) -> list[Failure]:
        if not self.reads_itself or not inputs:
            return super().examples(family, length, inputs)
        toks = torch.stack(inputs)
        prompts = self.task.prompts_of(toks)
        answer = self.task.answer_to(prompts)
        logits = self._greedy_logits(family, prompts)
        margin, token = _first_wrong(label_margin(logits, answer), self.task.scored_tokens(toks))
        rows = torch.arange(len(toks))
        expected = answer[rows, token]
        predicted = logits[rows, token].scatter(1, expected[:, None], -torch.inf).argmax(1)
        calls = Calls(margin, token + self.task.answer_positions.start, expected, predicted)
        return [failure_at(self.task, Goal(), toks, calls, row) for row in range(len(toks))]


class _Place(NamedTuple):
    values: Float[Tensor, " batch"]
    token: Int[Tensor, " batch"]


def _first_wrong(
    margins: Float[Tensor, "batch answer"], counts: Bool[Tensor, "batch answer"]
) -> _Place:
    """In each answer, the first wrong token's margin and place, or else the closest call's."""
    margins = margins.where(counts, torch.inf)
    is_wrong = margins <= 0
    token = torch.where(is_wrong.any(1), is_wrong.byte().argmax(1), margins.argmin(1))
    return _Place(margins[torch.arange(len(margins)), token], token)


@dataclass(frozen=True)
class PromptEnumerator(CompletionJudge, Exhaustive):
    """It judges as a `CompletionJudge`. A shard is a range of the prompts' numbers."""

    @classmethod
    def of(
        cls, family: Family, arbiter: Family, task: PromptTask, greedy: bool
    ) -> "PromptEnumerator":
        """One that shares the stems, if an extender is found to give the model's own logits."""
        plain = cls(task, Panel.of(family, arbiter, task.sample(SAMPLED_INPUTS).toks), greedy)
        may_share = family.is_causal and task.has_one_completion
        extender = extender_of(family, task.seq_len) if may_share else None
        if extender is None or not plain._matches_model(extender, family):
            return plain
        return replace(plain, panel=plain.panel.through(extender, task.seq_len))

    def _matches_model(self, extender: Extender, family: Family) -> bool:
        """Whether it gives the model's logits for the tails of a few random stems."""
        task = self.task
        generator = torch.Generator().manual_seed(0)
        stems = torch.randint(self.total // self.n_tails, (CHECKED_STEMS,), generator=generator)
        numbers = (stems * self.n_tails).tolist()
        prompts = torch.cat([task.format.numbered(range(x, x + self.n_tails)) for x in numbers])
        shape = (len(prompts), task.answer_length)
        any_answers = torch.randint(len(task.outputs), shape, generator=generator)
        toks = task.followed_by(prompts, any_answers)[:, : task.answer_positions.stop]
        with torch.no_grad():
            ours = self._sharing_stems(extender, toks.view(CHECKED_STEMS, self.n_tails, -1))
        rows = torch.linspace(0, len(toks) - 1, CHECKED_INPUTS).long().unique()
        theirs = logits_of(family, toks[rows])[:, -task.answer_length :]
        return agree(family, ours[rows], theirs)

    # Which prompts there are

    @property
    def total(self) -> int:
        return self.task.format.count

    @cached_property
    def stem_length(self) -> int:
        """The one at which the fewest tokens are run for each input."""
        sizes = self.task.format.sizes

        def tokens_run(stem_length: int) -> float:
            n_tails = math.prod(sizes[stem_length:])
            if n_tails > MOST_TAILS and stem_length < len(sizes) - 1:
                return math.inf
            return stem_length / n_tails + self.task.answer_positions.stop - stem_length

        return min(range(len(sizes)), key=tokens_run)

    @cached_property
    def n_tails(self) -> int:
        return math.prod(self.task.format.sizes[self.stem_length :])

    def _cut(self, numbers: range, most_inputs: int) -> Iterator[range]:
        """Into runs of whole stems."""
        step = max(1, most_inputs // self.n_tails) * self.n_tails
        for start in numbers[::step]:
            yield range(start, min(start + step, numbers.stop))

    def shards(self, most_inputs: int) -> Iterator[tuple[range]]:
        return ((numbers,) for numbers in self._cut(range(self.total), most_inputs))

    def trial_shard(self, most_inputs: int) -> tuple[range]:
        return next(self.shards(most_inputs))

    def size_of(self, numbers: range) -> int:
        return len(numbers)

    def inputs_of(self, numbers: range) -> Iterator[Int[Tensor, "batch pos"]]:
        yield self.task.mend(self.task.format.numbered(numbers))

    def sample(self, size: int) -> Int[Tensor, "batch pos"]:
        return self.task.sample(size).toks

    def settings(self) -> object:
        task = self.task
        return task.format.choices, task.distinct, task.seq_len, task.part, self.greedy

    # Judging them

    def __call__(self, numbers: range) -> dict[int, Tally]:
        tally = Tally()
        with torch.no_grad(), flushing_denormals():
            for some in self._cut(numbers, self._inputs_per_chunk):
                prompts = self.task.format.numbered(some)
                is_kept = self.task.accepts(prompts, known_to_fit=True)
                if is_kept.any():
                    tally.add(self._tally(prompts, is_kept))
        return {len(self.task.format): tally}

    @property
    def _inputs_per_chunk(self) -> int:
        task = self.task
        by_logits = LOGIT_ELEMENTS // (4 * task.seq_len * len(task.outputs))
        if not isinstance(self.panel.runner, Extender):
            return by_logits
        tail_length = task.answer_positions.stop - self.stem_length
        return min(by_logits, chunk_rows(tail_length * self.panel.runner.width))

    def _tally(self, prompts: Prompts, is_kept: Bool[Tensor, " batch"]) -> Tally:
        runner = self.panel.runner
        if not isinstance(runner, Extender):
            toks = self.task.with_answers(prompts[is_kept])
            return self.settled(toks, self.verdicts(runner, toks))

        # The extender needs as many tails for each stem, so some are run twice and dropped after.
        rows, is_real = _side_by_side(is_kept.view(-1, self.n_tails))
        prompts = prompts[rows.flatten()]
        answer = self.task.answer_to(prompts)
        toks = self.task.followed_by(prompts, answer)
        logits = self._sharing_stems(runner, toks.view(*rows.shape, -1))
        margins = label_margin(widened(logits), answer)
        if not is_real.all():
            toks, margins = (x[is_real.flatten()] for x in (toks, margins))
        verdicts = Verdicts.of_table(margins, self.task.scored_tokens(toks))
        # Until a first mistake, a greedy completion is the right answer. So only failures differ.
        if self.reads_itself and (fails := verdicts.margin <= 0).any():
            verdicts.overrule(fails, self.verdicts(runner, toks[fails]))
        return self.settled(toks, verdicts)

    def _sharing_stems(
        self, extender: Extender, toks: Int[Tensor, "stem tail pos"]
    ) -> Float[Tensor, "input answer out"]:
        stems = toks[:, 0, : self.stem_length]
        tails = toks[:, :, self.stem_length : self.task.answer_positions.stop]
        logits = require_numbers(extender.branch(stems, tails, self.task.answer_length)).cpu()
        return rearrange(logits, "stem tail answer out -> (stem tail) answer out")


def _side_by_side(
    is_kept: Bool[Tensor, "stem tail"],
) -> tuple[Int[Tensor, "used kept"], Bool[Tensor, "used kept"]]:
    """The rows of the prompts that are kept, by stem, and which of those are not mere repeats.

    A stem with fewer tails than another repeats its first, so that they make a rectangle.
    """
    rows = torch.arange(is_kept.numel()).view_as(is_kept)
    if is_kept.all():
        return rows, is_kept
    counts = is_kept.sum(1)
    kept_first = is_kept.argsort(dim=1, descending=True, stable=True)[:, : int(counts.max())]
    rows = rows.gather(1, kept_first)
    is_real = is_kept.gather(1, kept_first)
    return rows.where(is_real, rows[:, :1])[counts > 0], is_real[counts > 0]
