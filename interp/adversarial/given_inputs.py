"""Judging inputs that the user gives, however many, a few at a time."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.judging import SAMPLED_INPUTS, Judge, Panel
from interp.adversarial.prompt_judging import CompletionJudge
from interp.adversarial.tallies import Tally
from interp.errors import InputError
from interp.models.family import Family
from interp.models.scoring import rows_of_logits, task_inputs
from interp.tasks.inputs import Inputs
from interp.tasks.prompts import require_prompts

READ_AT_ONCE = 4096
"""How many inputs are taken from an iterator before any is run."""


@dataclass(frozen=True)
class GivenInputs(Judge):
    """A shard is some inputs of one length. The user's iterator stays out of what workers get."""

    def size_of(self, toks: Int[Tensor, "batch pos"]) -> int:
        return len(toks)

    def __call__(self, toks: Int[Tensor, "batch pos"]) -> dict[int, Tally]:
        tally = Tally()
        for chunk in toks.split(rows_of_logits(self.task, toks)):
            tally.add(self.settled(chunk, self.verdicts(self.panel.runner, chunk)))
        return {toks.shape[1] - len(self.task.prefix): tally}


@dataclass(frozen=True)
class GivenPrompts(GivenInputs, CompletionJudge):
    """It takes its shards as `GivenInputs` does, and its `verdicts` from `CompletionJudge`."""


def judge_of_given(
    family: Family, arbiter: Family, given: Inputs | Iterable[Inputs], greedy: bool
) -> tuple[Judge, Iterator[tuple[Tensor]]]:
    """A judge that suits the first inputs, and the shards of them all."""
    task = family.require_task()
    chunks = _chunks(family, given)
    first = next(chunks, None)
    if first is None:
        raise InputError(
            "There are no inputs to verify. An iterator can be gone through only once."
        )
    panel = Panel.of(family, arbiter, first[:SAMPLED_INPUTS])
    shards = ((toks,) for toks in itertools.chain([first], chunks))
    if greedy:
        return GivenPrompts(require_prompts(task, "greedy=True"), panel, greedy), shards
    return GivenInputs(task, panel), shards


def _chunks(family: Family, given: Any) -> Iterator[Int[Tensor, "batch pos"]]:
    """Checked inputs of one length."""
    for some in _batches(given):
        batch = task_inputs(family, family.require_task(), some)
        for chunk in batch.chunks(lambda _: READ_AT_ONCE):
            yield chunk.toks


def _batches(given: Any) -> Iterator[Inputs]:
    """An iterator may give single inputs, which are gathered, or whole batches."""
    is_in_hand = isinstance(given, str | Tensor | np.ndarray | list | tuple | Mapping)
    if is_in_hand or hasattr(given, "toks") or not isinstance(given, Iterable):
        yield given
        return
    waiting: list[Inputs] = []
    n_rows = 0
    for item in given:
        waiting.append(item)
        toks: Any = getattr(item, "toks", item)
        n_rows += len(toks) if getattr(toks, "ndim", 1) == 2 else 1
        if n_rows >= READ_AT_ONCE:
            yield waiting
            waiting = []
            n_rows = 0
    if waiting:
        yield waiting
