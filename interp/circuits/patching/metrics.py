"""The number that an intervention is judged by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.readout import Readout, make_readout
from interp.errors import InputError, unknown
from interp.models.pair_model import PairModel
from interp.models.records import record_of, task_for
from interp.models.scoring import answer_loss, answer_margin
from interp.models.transformer import Model
from interp.tasks.base import Task

Logits = Float[Tensor, "copy batch pos column"]
Measure = Callable[[Logits], Float[Tensor, " copy"]]

ON_ANSWERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "margin": answer_margin,
    "loss": answer_loss,
    "accuracy": lambda logits, valid: (answer_margin(logits, valid) > 0).to(logits.dtype),
}


@dataclass(frozen=True)
class Metric:
    """A mean over the clean inputs, which can be taken a few rows at a time."""

    name: str
    readout: Readout
    toks: Int[Tensor, "batch pos"]
    count: int
    """How many values the mean is over."""
    task: Task | None = None
    custom: Callable[[Tensor], Any] | None = None

    def on(self, rows: slice, clean: Logits) -> Measure:
        """These rows' share of the mean, from logits that the readout has narrowed."""
        if (custom := self.custom) is not None:
            return lambda logits: torch.stack([torch.as_tensor(custom(x)).mean() for x in logits])
        if self.task is not None:
            row, position, valid = (x.to(clean.device) for x in self.task.answers(self.toks[rows]))
            if self.readout.position is not None:
                kept = position == self.readout.position
                row, position, valid = row[kept], 0 * position[kept], valid[kept]
            valid = valid[:, : clean.shape[-1]]

        def each(logits: Logits) -> Tensor:
            if self.task is not None:
                return ON_ANSWERS[self.name](logits[:, row, position], valid)
            if self.readout.picks:
                return self.readout.pick(logits, rows)
            gap = clean.log_softmax(-1) - logits.log_softmax(-1)
            return (clean.softmax(-1) * gap.where(clean.isfinite(), 0)).sum(-1)

        return lambda logits: each(logits).flatten(1).sum(1) / self.count


def make_metric(
    model: Model,
    toks: Int[Tensor, "batch pos"],
    *,
    metric: str | Callable[[Tensor], Any] | None = None,
    target: Any = None,
    versus: Any = None,
    position: int | None = None,
    task: Task | str | None = None,
) -> Metric:
    """The logit of `target`, less that of `versus`; or else a named metric, or a function.

    `margin`, `loss` and `accuracy` are against the task's answers to `toks`, and `kl` is from the
    model's own output on them. The default is `margin` if there is a task, and otherwise `kl`.
    """
    is_pair = isinstance(model, PairModel)
    if is_pair and position not in (None, -1):
        raise InputError(f"A pair model answers at the last position only, got {position}.")
    readout = make_readout(model, toks, target, versus, -1 if is_pair else position)
    if target is not None:
        if metric is not None:
            raise InputError("Pass a target or a metric, not both.")
        if position is None and all((pick == pick[:, :1]).all() for pick in readout.picks):
            readout = replace(readout, position=toks.shape[1] - 1)
        name = "logit" + " difference" * (versus is not None)
        return Metric(name, readout, toks, toks[:, readout.positions].numel())
    if callable(metric):
        custom = metric if readout.position is None else lambda logits: metric(logits[:, 0])
        return Metric(getattr(metric, "__name__", "metric"), readout, toks, 1, custom=custom)
    name = metric or ("margin" if task or is_pair or record_of(model).task else "kl")
    if name == "kl":
        return Metric(name, readout, toks, toks[:, readout.positions].numel())
    if name not in ON_ANSWERS:
        raise unknown("metric", name, [*ON_ANSWERS, "kl"])
    task = task_for(model, task)
    counts = task.counts(toks.cpu())
    if len(counted := counts.any(0).nonzero()) == 1 and readout.position is None:
        readout = replace(readout, position=int(counted))
    if not (count := int(counts[:, readout.positions].sum())):
        raise InputError(f"No such position of these inputs counts in {task.name}.")
    return Metric(name, readout, toks.cpu(), count, task)
