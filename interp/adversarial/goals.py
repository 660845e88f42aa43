"""Which errors are wanted, and how close an input comes to one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.readout import check_position
from interp.errors import InputError, unknown
from interp.legacy.scoring import rows_of_logits, run_task
from interp.models.transformer.versions import Model
from interp.results import find_label
from interp.tasks.base import Task

KINDS = ("any", "confusion")


class Calls(NamedTuple):
    """For each input, its answer that comes closest to the goal."""

    distance: Float[Tensor, " batch"]
    """The margin where the goal is met, which is at most 0; or else how far off it is."""
    position: Int[Tensor, " batch"]
    expected: Int[Tensor, " batch"]
    predicted: Int[Tensor, " batch"]


@dataclass(frozen=True)
class Goal:
    kind: str = "any"
    predicted: int | None = None
    position: int | None = None
    prefix: tuple[int, ...] = ()
    constraint: Callable[[Tensor], Any] | None = None

    def allows(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, " batch"]:
        if toks.shape[1] < len(self.prefix):
            return torch.zeros(len(toks), dtype=torch.bool)
        allowed = (toks[:, : len(self.prefix)] == toks.new_tensor(self.prefix)).all(1)
        if self.constraint is not None:
            allowed &= torch.tensor([bool(self.constraint(row)) for row in toks], dtype=torch.bool)
        return allowed

    def judge(self, model: Model, task: Task, toks: Int[Tensor, "batch pos"]) -> Calls:
        """One forward pass of the model itself, labelled by the task's oracle."""
        chunks = toks.split(rows_of_logits(task, toks))
        parts = [self._judge_chunk(model, task, chunk) for chunk in chunks]
        return Calls(*map(torch.cat, zip(*parts, strict=True)))

    def _judge_chunk(self, model: Model, task: Task, toks: Int[Tensor, "batch pos"]) -> Calls:
        (rows, positions, valid), logits = run_task(model, task, toks)
        logits, outputs = logits.double(), torch.arange(valid.shape[1])
        wanted = ~valid if self.predicted is None else ~valid & (outputs == self.predicted)
        if self.kind == "confusion" and task.no_answer is not None:
            wanted = wanted & (outputs != task.no_answer) & ~valid[:, task.no_answer, None]
        if self.position is not None:
            wanted = wanted & (positions == self.position)[:, None]
        right, expected = logits.where(valid, -torch.inf).max(-1)
        wrong, predicted = logits.where(wanted, -torch.inf).max(-1)
        top = logits.amax(-1)
        distance = torch.where(wrong == top, right, top) - wrong
        columns = [
            x.new_full(toks.shape, fill).index_put_((rows, positions), x)
            for x, fill in ((distance, torch.inf), (expected, 0), (predicted, 0))
        ]
        position = columns[0].argmin(1)
        distance, expected, predicted = (x.gather(1, position[:, None])[:, 0] for x in columns)
        return Calls(distance, position, expected, predicted)


def make_goal(
    task: Task,
    kind: str,
    predicted: str | int | None,
    position: int | None,
    prefix: Any,
    constraint: Callable[[Tensor], Any] | None,
) -> Goal:
    if kind not in KINDS:
        raise unknown("goal", kind, KINDS)
    if predicted is not None:
        known = list(task.outputs) if isinstance(predicted, str) else range(len(task.outputs))
        predicted = find_label("answer", predicted, known)
        if kind == "confusion" and predicted == task.no_answer:
            raise InputError(
                f"A confusion is between real answers, not {task.outputs[predicted]!r}."
            )
    if prefix is not None and not task.alphabet:
        raise InputError(f"Inputs of {task.name} are not free strings, so pass a constraint.")
    opening = () if prefix is None else tuple(task.dataset(prefix).toks[0].tolist())
    if len(opening) > task.seq_len:
        raise InputError(f"The prefix has {len(opening)} tokens, and inputs have {task.seq_len}.")
    return Goal(kind, predicted, check_position(position, task.seq_len), opening, constraint)
