"""Reading the arguments of the tools that take failures: `shrink`, `explain_failure`, `harden`."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from interp.adversarial.failures import Failure, Failures, judge_each
from interp.adversarial.goals import Goal
from interp.errors import InputError
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.scoring import task_inputs
from interp.tasks.base import Task
from interp.tasks.inputs import Inputs


def task_may_come_second[Returned](tool: Callable[..., Returned]) -> Callable[..., Returned]:
    """Let `tool(model, failure, *, task)` also be called as `tool(model, task, failure)`."""
    _, failure, *_ = inspect.signature(tool).parameters.values()
    is_optional = failure.default is not inspect.Parameter.empty

    @wraps(tool)
    def with_either_order(*args: Any, **keywords: Any) -> Returned:
        if len(args) < 2:
            return tool(*args, **keywords)
        model, second, *rest = args
        failure_is_elsewhere = bool(rest) or failure.name in keywords
        # Text by itself is an input where one is needed, and otherwise the name of a task.
        names_a_task = isinstance(second, str) and is_optional
        if failure_is_elsewhere or names_a_task or isinstance(second, Task | None):
            return tool(model, *rest, task=second, **keywords)
        return tool(model, second, **keywords)

    return with_either_order


def family_for(model: Model, task: TaskChoice, failures: Iterable[Inputs]) -> Family:
    """The model with the task given, or else the one that the failures remember, or its own."""
    if task is None:
        task = _remembered_task(failures)
    family = family_of(model, task)
    family.require_task()
    return family


def _remembered_task(failures: Iterable[Inputs]) -> Task | None:
    if isinstance(failures, Failures) and failures.closest is not None:
        return failures.closest.task
    for failure in failures:
        if isinstance(failure, Failure):
            return failure.task
    return None


def as_failure(family: Family, failure: Inputs) -> Failure:
    """A failure, or any input, judged afresh on this model."""
    batch = task_inputs(family, family.require_task(), failure)
    if len(batch) != 1:
        raise InputError(f"Expected one failure or one input, got {len(batch)}.")
    goal = failure.goal if isinstance(failure, Failure) else Goal()
    (judged,) = judge_each(family, goal, list(batch))
    if judged.margin > 0:
        raise InputError(f"The model does not fail on {judged.text}.")
    return judged
