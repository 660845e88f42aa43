"""`shrink`: a failure with nothing left to take away."""

import itertools
from typing import Any

from torch import Tensor

from interp.adversarial.failures import Failure, judge_each, without_tail
from interp.adversarial.goals import Goal
from interp.errors import InputError
from interp.legacy.evaluation import task_inputs
from interp.legacy.records import task_for
from interp.models.transformer.versions import Model
from interp.tasks.base import Task

BATCH = 24


def as_failure(model: Model, task: Task, failure: Any) -> Failure:
    """A failure, or any input, judged afresh on this model."""
    goal = failure.goal if isinstance(failure, Failure) else Goal()
    if len(batch := task_inputs(model, task, failure)) != 1:
        raise InputError(f"Expected one failure or one input, got {len(batch)}.")
    (judged,) = judge_each(model, task, goal, [*batch])
    if judged.margin > 0:
        raise InputError(f"The model does not fail on {judged.text}.")
    return judged


def shrink(model: Model, task: Task | str | None, failure: Any) -> Failure:
    """Simplify a failure until none of the task's simplifications still meets the search's goal.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> worst = interp.find_adversarial(model, budget=3000)[0]
    >>> len(shrink(model, "first-unique", worst).text) < len(worst.text)
    True
    """
    task = task_for(model, task)
    best = as_failure(model, task, failure)
    while simpler := _simpler_failure(model, task, best):
        best = simpler
    return best


def _simpler_failure(model: Model, task: Task, failure: Failure) -> Failure | None:
    toks, goal = failure.toks[0], failure.goal
    labelled_lengths: dict[int, bool] = {}

    def has_labels(candidate: Tensor) -> bool:
        if len(candidate) not in labelled_lengths:
            labelled_lengths[len(candidate)] = task.labelling_fault(candidate[None]) is None
        return labelled_lengths[len(candidate)]

    short = without_tail(model, task, goal, toks, failure.position)
    steps = itertools.chain([short] * (len(short) < len(toks)), task.simplify(toks))
    candidates = (x for x in steps if goal.allows(x[None]) and has_labels(x))
    while batch := list(itertools.islice(candidates, BATCH)):
        if failing := [call for call in judge_each(model, task, goal, batch) if call.margin <= 0]:
            return min(failing, key=lambda call: (call.toks.numel(), call.margin))
    return None
