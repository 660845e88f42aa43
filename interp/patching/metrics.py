"""The number that an intervention is judged by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from interp.errors import InputError, unknown
from interp.models.family import Family
from interp.models.precision import widened
from interp.models.readout import Logits
from interp.models.requests import Averaged, Part, Positions, Request, make_request
from interp.models.reruns import at_every_position
from interp.models.scoring import answer_loss, answer_margin
from interp.models.vocabulary import Tokens
from interp.results import find_label
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs, NamedInput, is_number

MetricFunction = Callable[[Tensor], Tensor | float]
MetricChoice = str | MetricFunction | None
Share = Callable[[Logits], Float[Tensor, "copy batch"]]
"""From one part's logits to each input's sum over its places."""
Measure = Callable[[Sequence[Tensor]], Float[Tensor, "copy ..."]]
"""From the logits of each part of a chunk to those parts' share of the metric, or each input's."""


def _accuracy(logits: Tensor, valid: Tensor) -> Tensor:
    return (answer_margin(logits, valid) > 0).to(logits.dtype)


ON_ANSWERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "margin": answer_margin,
    "loss": answer_loss,
    "accuracy": _accuracy,
}


@dataclass(frozen=True, eq=False)
class Metric(ABC):
    """A function of the logits, about the clean inputs of its `request`."""

    name: str
    request: Request
    averaged: Averaged

    needs_every_input: ClassVar[bool] = False
    """Whether it cannot be taken a few inputs at a time."""
    has_gradient: ClassVar[bool] = True

    def is_about(self, batch: Batch) -> bool:
        """Whether these are the clean inputs."""
        return batch is self.request.batch

    @abstractmethod
    def on(self, parts: Sequence[Part], clean: Sequence[Tensor | None]) -> Measure:
        """The measure for a chunk. `clean` has each part's unpatched logits, if at hand."""

    def on_each_input(self, parts: Sequence[Part], clean: Sequence[Tensor | None]) -> Measure:
        """Likewise, with a value for each input."""
        raise InputError(
            "A function of all the logits has no value for each input. Pass a target or a named "
            "metric."
        )


class _Mean(Metric):
    """A mean over places, to which each part adds its share."""

    @abstractmethod
    def _total(self, part: Part, clean: Tensor | None) -> Share:
        """The sum over each input's places."""

    def on(self, parts: Sequence[Part], clean: Sequence[Tensor | None]) -> Measure:
        totals = [self._total(part, logits) for part, logits in zip(parts, clean, strict=True)]
        weights = [self._weight_of_a_place(part.length) for part in parts]

        def measure(logits: Sequence[Tensor]) -> Tensor:
            each = zip(weights, totals, logits, strict=True)
            shares = [weight * total(widened(own)).sum(1) for weight, total, own in each]
            return sum(shares[1:], shares[0])

        return measure

    def on_each_input(self, parts: Sequence[Part], clean: Sequence[Tensor | None]) -> Measure:
        (part,) = parts
        total = self._total(part, clean[0])
        n_places = self._counted(part).sum(1)
        return lambda logits: total(widened(logits[0])) / n_places

    def _weight_of_a_place(self, length: int) -> float:
        """Inputs of one length pool their places, and weigh as many of them as have any."""
        places = self.averaged.places
        if not self.request.batch.is_ragged:
            return 1 / int(places.count_nonzero())
        takes_part = places.any(1)
        alike = takes_part & (self.request.batch.lengths == length)
        share_of_inputs = int(alike.sum()) / int(takes_part.sum())
        return share_of_inputs / max(1, int(places[alike].sum()))

    def _counted(self, part: Part) -> Bool[Tensor, "batch pos"]:
        places = self.averaged.places[part.rows, : part.length]
        return places[:, part.readout.positions].to(part.toks.device)


class _TargetLogit(_Mean):
    """The logit of the target, minus that of any rival."""

    def _total(self, part: Part, clean: Tensor | None) -> Share:
        counted = self._counted(part)
        return lambda logits: part.readout.pick(logits)[..., 0].where(counted, 0).sum(2)


@dataclass(frozen=True, eq=False)
class _Divergence(_Mean):
    """The KL divergence from the model's own output on the clean inputs."""

    family: Family

    has_gradient = False  # It is at its minimum without a patch.

    def _total(self, part: Part, clean: Tensor | None) -> Share:
        if clean is None:
            clean = part.readout.narrow(
                at_every_position(self.family.run(part.toks).logits, part.length)
            )
        counted = self._counted(part)
        log_p = widened(clean).log_softmax(-1)
        p = log_p.exp()
        is_possible = clean.isfinite()

        def total(logits: Tensor) -> Tensor:
            log_ratio = (log_p - logits.log_softmax(-1)).where(is_possible, 0)
            return (p * log_ratio).sum(-1).where(counted, 0).sum(2)

        return total


@dataclass(frozen=True, eq=False)
class _AgainstAnswers(_Mean):
    """One of `ON_ANSWERS`."""

    task: Task

    def _total(self, part: Part, clean: Tensor | None) -> Share:
        answers = self.task.answers(part.toks.cpu())
        rows, positions, valid = (each.to(part.toks.device) for each in answers)
        if part.readout.position is None:
            places = rows * part.length + positions
        else:  # The logits are of that position alone.
            is_asked = positions == part.readout.position
            places = rows = rows[is_asked]
            valid = valid[is_asked]

        def total(logits: Tensor) -> Tensor:
            by_place = rearrange(logits, "copy batch pos out -> copy (batch pos) out")
            possible = valid[:, : logits.shape[-1]]  # A model may lack the task's last outputs.
            by_answer = ON_ANSWERS[self.name](by_place.index_select(1, places), possible)
            return by_answer.new_zeros(logits.shape[:2]).index_add(1, rows, by_answer)

        return total


@dataclass(frozen=True, eq=False)
class _UsersFunction(Metric):
    function: MetricFunction

    needs_every_input = True

    def on(self, parts: Sequence[Part], clean: Sequence[Tensor | None]) -> Measure:
        rows = [self.request.batch.row_numbers(part.rows) for part in parts]
        users_order = torch.cat(rows).argsort()

        def measure(logits: Sequence[Tensor]) -> Tensor:
            together = logits[0] if len(logits) == 1 else torch.cat([*logits], 1)[:, users_order]
            if self.request.positions is not None:
                together = together[:, :, 0]
            return torch.stack([torch.as_tensor(self.function(copy)).mean() for copy in together])

        return measure


def make_metric(
    family: Family,
    batch: Batch,
    metric: MetricChoice = None,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    given: Inputs | None = None,
) -> Metric:
    """The logit of `target`, minus that of `versus`; or else a named metric, or a function.

    `given` is the batch as the user passed it, in case it has names of its own for its answers.
    """
    if isinstance(given, NamedInput):
        ids = given.ids_at(batch.length)
        target = _id_of(target, ids)
        versus = _id_of(versus, ids)
    if family.answers_once:
        if position is not None and not (is_number(position) and position == -1):
            raise InputError(f"A {family.name} answers at the last position only, got {position}.")
        position = -1
    request = make_request(family, batch, target, versus, position)

    if target is not None:
        if metric is not None:
            raise InputError("Pass a target or a metric, not both.")
        return _target_logit(request, family.task, has_rival=versus is not None)
    if callable(metric):
        return _users_function(request, metric)
    name = metric or ("kl" if family.task is None else "margin")
    if name == "kl":
        return _Divergence(name, request, request.averaged(family.task), family)
    if name not in ON_ANSWERS:
        raise unknown("metric", name, [*ON_ANSWERS, "kl"])
    return _against_answers(name, request, family.require_task())


def _id_of(answer: Tokens | None, ids: dict[Hashable, int]) -> int | None:
    if answer is None:
        return None
    return list(ids.values())[find_label("name", cast(Hashable, answer), list(ids))]


def _target_logit(request: Request, task: Task | None, has_rival: bool) -> Metric:
    if request.positions is None and not request.varies_by_position:
        request = _where_it_answers(request, task)
    name = "logit difference" if has_rival else "logit"
    return _TargetLogit(name, request, request.averaged(task))


def _where_it_answers(request: Request, task: Task | None) -> Request:
    """The last position; or, for a task that scores others and never that one, those."""
    last = request.at(-1)
    if task is not None:
        with suppress(InputError):  # These inputs need not be ones that the task can label.
            if not last.scored(task).any() and request.scored(task).any():
                return request
    return last


def _users_function(request: Request, function: MetricFunction) -> Metric:
    if request.batch.is_ragged and request.positions is None:
        raise InputError(
            "These inputs differ in length, so their logits are not one [batch, pos, output] "
            "tensor. Pass position=-1 or another: your metric then gets [batch, output]."
        )
    averaged = Averaged(request.asked(), "what your function reads")
    return _UsersFunction(getattr(function, "__name__", "metric"), request, averaged, function)


def _against_answers(name: str, request: Request, task: Task) -> Metric:
    scored = request.scored(task)
    if not scored.any():
        raise InputError(f"No such position of these inputs counts in {task.name}.")
    positions = scored.any(0).nonzero()
    if request.positions is None and len(positions) == 1 and not request.batch.is_ragged:
        request = request.at(int(positions))  # No other position's logits are needed.
    return _AgainstAnswers(name, request, Averaged.answers(scored, task), task)
