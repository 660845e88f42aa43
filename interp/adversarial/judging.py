"""What every kind of verification has in common: judging inputs, and settling near ties.

A `Judge` takes its inputs in *shards*, which can be handed to workers. There is one for free
strings, one for the prompts of a format, and one for inputs that the user gives.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.adversarial.answer_keys import AnswerKey
from interp.adversarial.failures import Failure, judge_each
from interp.adversarial.goals import Goal
from interp.adversarial.tallies import Tally, Verdicts
from interp.limits import chunk_rows
from interp.models.batching import require_rows_alike
from interp.models.completing import logits_in_chunks
from interp.models.extending import Extender, extender_of
from interp.models.family import Family
from interp.models.precision import largest, require_numbers, tolerance, widened
from interp.models.scoring import answer_margin, at_answers
from interp.tasks.base import Answers, Task

Runner = Family | Extender
"""The model itself, or a fast stand-in that can be sent to a worker without the model."""
Shard = tuple[Any, ...]
"""The arguments of one call of a judge."""

NEAR_TIE = 1e-3
"""A margin this small is always settled by the arbiter, if there is one."""
SAMPLED_INPUTS = 16
"""How many inputs are run to see how large the logits are, and so how large their rounding is."""

_model_in_use = threading.Lock()
"""A run puts the model in evaluation mode and back again, so threads take turns."""


class Panel(NamedTuple):
    """Who gives the logits.

    Attributes:
        runner: For every input.
        arbiter: Again in more digits, for a near tie.
        near: A margin closer to zero than this is a near tie.
    """

    runner: Runner
    arbiter: Runner
    near: float

    @classmethod
    def of(cls, family: Family, arbiter: Family, sample: Int[Tensor, "batch pos"]) -> "Panel":
        """The model itself and a copy in float64, for inputs such as these."""
        sample = sample.to(family.device)
        require_rows_alike(family, sample)
        logits = family.run(sample).logits
        rounding = tolerance(logits.dtype) * largest(logits)
        return cls(family, arbiter, near=0.0 if arbiter is family else max(NEAR_TIE, rounding))

    def through(self, extender: Extender, length: int) -> "Panel":
        """With an extender in place of the model, if the arbiter has one too."""
        assert isinstance(self.arbiter, Family)
        precise = extender if self.arbiter is self.runner else extender_of(self.arbiter, length)
        return self if precise is None else Panel(extender, precise, self.near)


def arbiter_of(family: Family) -> Family:
    """What settles a near tie: a copy in float64, with the user's hooks.

    In half precision, rounding is a large part of what the model does, so it speaks for itself. So
    does a model that cannot run in float64, because of its kernels or its hooks.
    """
    if family.dtype != torch.float32:
        return family
    try:
        precise = family.in_float64()
        precise.run(family.require_task().sample(2).toks.to(precise.device))
    except RuntimeError, TypeError:
        return family
    return precise


@dataclass(frozen=True)
class Judge(ABC):
    """All that a worker needs in order to judge some inputs."""

    task: Task
    panel: Panel

    @abstractmethod
    def size_of(self, *shard: Any, **_: Any) -> int:
        """A shard's share of the work, in inputs."""

    @abstractmethod
    def __call__(self, *shard: Any, **_: Any) -> dict[int, Tally]:
        """The tallies of a shard, by length."""

    def verdicts(self, runner: Runner, toks: Int[Tensor, "batch pos"], first: int = 0) -> Verdicts:
        """On the answers from position `first` on, the plain way: each input is run whole."""
        answers = AnswerKey(self.task, toks).answers(first)
        return verdicts_on(toks, logits_of(runner, toks), answers)

    def settled(self, toks: Int[Tensor, "batch pos"], verdicts: Verdicts, first: int = 0) -> Tally:
        """The tally of some verdicts, after the arbiter has had the last word on near ties."""
        is_near_tie = verdicts.closest < self.panel.near
        near_ties = int(is_near_tie.sum())
        if near_ties:
            verdicts.overrule(
                is_near_tie, self.verdicts(self.panel.arbiter, toks[is_near_tie], first)
            )
        return Tally.of(toks, verdicts, near_ties)

    def examples(self, family: Family, length: int, inputs: list[Tensor]) -> list[Failure]:
        """Some failures of one length, run again on the model itself."""
        return judge_each(family, Goal(), inputs)


@dataclass(frozen=True)
class Exhaustive(Judge):
    """A judge of inputs that are known beforehand, so that it can be timed and resumed."""

    @property
    @abstractmethod
    def total(self) -> int:
        """The sum of its shards' sizes."""

    @abstractmethod
    def shards(self, most_inputs: int) -> Iterator[Shard]:
        """Every input once, in a fixed order."""

    @abstractmethod
    def trial_shard(self, most_inputs: int) -> Shard:
        """A typical piece of the work, to be timed."""

    @abstractmethod
    def inputs_of(self, *shard: Any, **_: Any) -> Iterator[Int[Tensor, "batch pos"]]:
        """A shard's inputs themselves."""

    @abstractmethod
    def sample(self, size: int) -> Int[Tensor, "batch pos"]:
        """Some of the longest inputs, the same every time."""

    @abstractmethod
    def settings(self) -> object:
        """All that decides which inputs are run, and how they are judged."""

    @property
    def is_last_only(self) -> bool:
        """Whether an input's earlier answers are left to the shorter inputs that have them."""
        return False


def logits_of(
    runner: Runner, toks: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch answering out"]:
    """Those of whole inputs, on the CPU."""
    if isinstance(runner, Extender):
        chunks = toks.split(chunk_rows(2 * toks.shape[1] * max(runner.width, toks.shape[1])))
        return require_numbers(torch.cat([runner.logits(chunk).cpu() for chunk in chunks]))
    with _model_in_use:
        return logits_in_chunks(runner, toks)


def verdicts_on(
    toks: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch answering out"], answers: Answers
) -> Verdicts:
    """From the logits of the inputs' last positions."""
    judged_logits = widened(at_answers(logits, answers, toks.shape[1]))
    return Verdicts.of(answer_margin(judged_logits, answers.valid), answers.rows, len(toks))
