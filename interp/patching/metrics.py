"""The number that an intervention is judged by."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.readout import Averaged, Part, Request, describe_scored, make_request
from interp.errors import InputError, unknown
from interp.legacy.records import record_of, task_for
from interp.legacy.running import widened
from interp.legacy.scoring import answer_loss, answer_margin
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import is_number

Logits = Float[Tensor, "copy batch pos column"]
Measure = Callable[[Sequence[Tensor]], Float[Tensor, " copy"]]
"""From the narrowed logits of each part of a chunk to those parts' share of the metric."""

ON_ANSWERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "margin": answer_margin,
    "loss": answer_loss,
    "accuracy": lambda logits, valid: (answer_margin(logits, valid) > 0).to(logits.dtype),
}


class MetricOptions(TypedDict, total=False):
    """The keywords that say what an intervention measures. `patch` describes them."""

    metric: str | Callable[[Tensor], Any] | None
    target: Any
    versus: Any
    position: Any
    task: Task | str | None


def task_option(options: Mapping[str, Any]) -> Task | str | None:
    """The task among a call's keywords, once those are all known to be `MetricOptions`."""
    for name in options:
        if name not in MetricOptions.__annotations__:
            raise unknown("argument", name, MetricOptions.__annotations__)
    return options.get("task")


@dataclass(frozen=True, eq=False)
class Metric:
    """A mean over the clean inputs, which can be taken a few rows at a time."""

    name: str
    request: Request
    averaged: Averaged
    task: Task | None = None
    """Set for a metric that needs the right answers."""
    custom: Callable[[Tensor], Any] | None = None

    def on(self, parts: Sequence[Part], clean: Sequence[Tensor]) -> Measure:
        """The measure for a chunk, given the unpatched logits of its clean inputs."""
        if self.custom is not None:
            return self._all_at_once(self.custom, parts)
        shares = [self._share(part, logits) for part, logits in zip(parts, clean, strict=True)]

        def measure(logits: Sequence[Tensor]) -> Tensor:
            values = [share(widened(x)) for share, x in zip(shares, logits, strict=True)]
            return sum(values[1:], values[0])

        return measure

    def _all_at_once(self, custom: Callable[[Tensor], Any], parts: Sequence[Part]) -> Measure:
        every_row = torch.arange(len(self.request.batch))
        order = torch.cat([every_row[part.rows] for part in parts]).argsort()

        def measure(logits: Sequence[Tensor]) -> Tensor:
            together = logits[0] if len(logits) == 1 else torch.cat([*logits], 1)[:, order]
            if self.request.positions is not None:
                together = together[:, :, 0]
            return torch.stack([torch.as_tensor(custom(copy)).mean() for copy in together])

        return measure

    def _share(self, part: Part, clean: Logits) -> Callable[[Tensor], Tensor]:
        """One part's share of the mean."""
        readout, length = part.readout, part.toks.shape[1]
        weight = self._weight_of_a_place(length)
        if self.task is not None:
            row, position, valid = (x.to(clean.device) for x in self.task.answers(part.toks.cpu()))
            if readout.position is not None:
                kept = position == readout.position
                row, position, valid = row[kept], position[kept] - readout.position, valid[kept]
            valid, judge = valid[:, : clean.shape[-1]], ON_ANSWERS[self.name]
            places = row * clean.shape[2] + position

            def judged(logits: Tensor) -> Tensor:
                return weight * judge(logits.flatten(1, 2).index_select(1, places), valid).sum(1)

            return judged

        counted = self.averaged.places[part.rows, :length][:, readout.positions].to(clean.device)

        def total(logits: Tensor) -> Tensor:
            values = readout.pick(logits)[..., 0] if readout.picks else _kl(widened(clean), logits)
            return weight * values.where(counted, 0).sum((1, 2))

        return total

    def _weight_of_a_place(self, length: int) -> float:
        """Inputs of one length pool their places. Each length weighs as many inputs as it has."""
        batch, places = self.request.batch, self.averaged.places
        if not batch.is_ragged:
            return 1 / int(places.count_nonzero())
        takes_part = torch.isin(batch.lengths, batch.lengths[places.any(1)])
        alike = batch.lengths == length
        return float(alike.sum()) / int(takes_part.sum()) / max(1, int(places[alike].sum()))


def _kl(clean: Tensor, logits: Tensor) -> Tensor:
    gap = clean.log_softmax(-1) - logits.log_softmax(-1)
    return (clean.softmax(-1) * gap.where(clean.isfinite(), 0)).sum(-1)


def make_metric(model: Model, batch: Batch, options: Mapping[str, Any]) -> Metric:
    """The logit of `target`, less that of `versus`; or else a named metric, or a function.

    `margin`, `loss` and `accuracy` are against the task's answers to `batch`, and `kl` is from the
    model's own output on it. The default is `margin` if there is a task, and otherwise `kl`.
    """
    metric, target, versus, position = map(options.get, ("metric", "target", "versus", "position"))
    task = (
        record_of(model).task if options.get("task") is None else task_for(model, options["task"])
    )
    if isinstance(model, PairModel):
        if position is not None and not (is_number(position) and position == -1):
            raise InputError(f"A pair model answers at the last position only, got {position}.")
        task, position = task_for(model, task), -1
    request = make_request(model, batch, target, versus, position)

    if target is not None:
        if metric is not None:
            raise InputError("Pass a target or a metric, not both.")
        if position is None and not request.varies_by_position:
            request = _where_it_answers(request, task)
        name = "logit" if versus is None else "logit difference"
        return Metric(name, request, request.averaged(task))
    if callable(metric):
        if batch.is_ragged and position is None:
            raise InputError(
                "These inputs differ in length, so their logits are not one [batch, pos, output] "
                "tensor. Pass position=-1 or another: your metric then gets [batch, output]."
            )
        averaged = Averaged(request.asked(), "what your function reads")
        return Metric(getattr(metric, "__name__", "metric"), request, averaged, custom=metric)
    name = metric or ("kl" if task is None else "margin")
    if name == "kl":
        return Metric(name, request, request.averaged(task))
    if name not in ON_ANSWERS:
        raise unknown("metric", name, [*ON_ANSWERS, "kl"])
    task = task_for(model, task)
    if not (scored := request.scored(task)).any():
        raise InputError(f"No such position of these inputs counts in {task.name}.")
    return Metric(
        name, _narrowed(request, scored), Averaged(scored, describe_scored(scored, task)), task
    )


def _where_it_answers(request: Request, task: Task | None) -> Request:
    """The last position; or, for a task that scores others and never that one, those."""
    last = request.at(-1)
    if task is None:
        return last
    with suppress(InputError):  # These inputs need not be ones that the task can label.
        if not last.scored(task).any() and request.scored(task).any():
            return request
    return last


def _narrowed(request: Request, scored: Bool[Tensor, "batch pos"]) -> Request:
    """Where all the answers are at one position, no other position's logits are needed."""
    positions = scored.any(0).nonzero()
    if request.positions is None and len(positions) == 1 and not request.batch.is_ragged:
        return request.at(int(positions))
    return request
