"""Which errors are wanted, and how close an input comes to one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError, unknown
from interp.models.family import Family
from interp.models.scoring import rows_of_logits, run_task
from interp.results import find_label
from interp.tasks.base import Answers, Task
from interp.tasks.inputs import Inputs, to_tokens

KINDS = ("any", "confusion")

Constraint = Callable[[Tensor], object]
"""Takes the tokens of one input, and returns something true if that input is allowed."""


class Calls(NamedTuple):
    """For each input, its answer that comes closest to the goal.

    Attributes:
        distance: Where the goal is met, the margin, which is at most 0. Elsewhere, how far the
            wanted wrong answer's logit is below the largest.
        position: Where that answer is given.
        expected: The right answer with the largest logit.
        predicted: The wanted wrong answer with the largest logit.
    """

    distance: Float[Tensor, " batch"]
    position: Int[Tensor, " batch"]
    expected: Int[Tensor, " batch"]
    predicted: Int[Tensor, " batch"]


@dataclass(frozen=True)
class Goal:
    """What counts as a failure. By default, any wrong answer anywhere in any input.

    Attributes:
        kind: "any", or "confusion" for one real answer in place of another.
        predicted: The one wrong answer that is wanted.
        position: The one position where it is wanted.
        prefix: The tokens that an input must begin with.
        constraint: A test that an input must pass.
    """

    kind: str = "any"
    predicted: int | None = None
    position: int | None = None
    prefix: tuple[int, ...] = ()
    constraint: Constraint | None = None

    def allows(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, " batch"]:
        """Which inputs have the prefix and pass the constraint."""
        if toks.shape[1] < len(self.prefix):
            return torch.zeros(len(toks), dtype=torch.bool)
        allowed = (toks[:, : len(self.prefix)] == toks.new_tensor(self.prefix)).all(1)
        if self.constraint is not None:
            allowed &= torch.tensor([bool(self.constraint(row)) for row in toks], dtype=torch.bool)
        return allowed

    def judge(self, family: Family, toks: Int[Tensor, "batch pos"]) -> Calls:
        """One forward pass of the model itself, compared with the task's answers."""
        task = family.require_task()
        chunks = toks.split(rows_of_logits(task, toks))
        parts = [self._judge_chunk(family, task, chunk) for chunk in chunks]
        return Calls(*map(torch.cat, zip(*parts, strict=True)))

    def _judge_chunk(self, family: Family, task: Task, toks: Int[Tensor, "batch pos"]) -> Calls:
        answers, logits = run_task(family, task, toks)
        logits = logits.double()
        best_right, expected = logits.where(answers.valid, -torch.inf).max(-1)
        best_wanted, predicted = logits.where(self._wanted(task, answers), -torch.inf).max(-1)
        top = logits.amax(-1)
        distance = torch.where(best_wanted == top, best_right, top) - best_wanted

        distances = _by_position(distance, answers, toks, elsewhere=torch.inf)
        rows = torch.arange(len(toks))
        closest = distances.argmin(1)
        return Calls(
            distance=distances[rows, closest],
            position=closest,
            expected=_by_position(expected, answers, toks)[rows, closest],
            predicted=_by_position(predicted, answers, toks)[rows, closest],
        )

    def _wanted(self, task: Task, answers: Answers) -> Bool[Tensor, "answer out"]:
        """The outputs that would meet the goal, wherever an answer counts."""
        outputs = torch.arange(answers.valid.shape[1])
        wanted = ~answers.valid
        if self.predicted is not None:
            wanted &= outputs == self.predicted
        if self.kind == "confusion" and task.no_answer is not None:
            has_real_answer = ~answers.valid[:, task.no_answer]
            wanted &= has_real_answer[:, None] & (outputs != task.no_answer)
        if self.position is not None:
            wanted &= (answers.positions == self.position)[:, None]
        return wanted


def _by_position(
    values: Tensor, answers: Answers, toks: Int[Tensor, "batch pos"], elsewhere: float = 0
) -> Tensor:
    """One value for each answer, laid out as the tokens are."""
    table = values.new_full(toks.shape, elsewhere)
    table[answers.rows, answers.positions] = values
    return table


def make_goal(
    task: Task,
    kind: str,
    predicted: str | int | None,
    position: int | None,
    prefix: Inputs | None,
    constraint: Constraint | None,
) -> Goal:
    """The goal that a user's arguments describe, once they are checked."""
    if kind not in KINDS:
        raise unknown("goal", kind, KINDS)
    return Goal(
        kind=kind,
        predicted=None if predicted is None else _wrong_answer(task, kind, predicted),
        prefix=() if prefix is None else _opening(task, prefix),
        position=check_position(position, task.seq_len),
        constraint=constraint,
    )


def _wrong_answer(task: Task, kind: str, predicted: str | int) -> int:
    known = list(task.outputs) if isinstance(predicted, str) else range(len(task.outputs))
    output = find_label("answer", predicted, known)
    if kind == "confusion" and output == task.no_answer:
        raise InputError(f"A confusion is between real answers, not {task.outputs[output]!r}.")
    return output


def _opening(task: Task, prefix: Inputs) -> tuple[int, ...]:
    if not task.takes_beginnings:
        raise InputError(f"Inputs of {task.name} are not free strings, so pass a constraint.")
    toks = to_tokens(prefix, task.encode)
    task.check(toks)
    opening = tuple(toks[0].tolist())
    if len(opening) > task.seq_len:
        raise InputError(f"The prefix has {len(opening)} tokens, and inputs have {task.seq_len}.")
    return opening


def check_position(position: int | None, length: int) -> int | None:
    """The position counted from the start."""
    if position is None:
        return None
    if not hasattr(position, "__index__") or not -length <= position < length:
        raise InputError(f"Position {position!r} is outside an input of {length} tokens.")
    return int(position) % length
