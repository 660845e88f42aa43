"""What is asked: the `Task` class and the built-in tasks."""

import inspect
from typing import Any, Literal, overload

from interp.errors import unknown
from interp.tasks.base import Task
from interp.tasks.first_unique import FirstUnique
from interp.tasks.search.task import SearchTask

TASKS: dict[str, type[Task]] = {"first-unique": FirstUnique, "search": SearchTask}


@overload
def get_task(name: Literal["search"], **settings: Any) -> SearchTask: ...
@overload
def get_task(name: str, **settings: Any) -> Task: ...
def get_task(name: str, **settings: Any) -> Task:
    """Get a built-in task, to sample inputs from or to train a model on.

    >>> get_task("first-unique", letters="abc", seq_len=6).vocab
    ['a', 'b', 'c', '?']
    >>> get_task("search", vertices=13, lookahead=6).question().lookahead
    6

    Args:
        name: "first-unique" or "search".
        **settings: The task's own. "first-unique" takes `letters` and `seq_len`. "search" takes
            `vertices`, `graphs`, `lookahead`, `max_lookahead`, `any_step`, `test` and `cycles`.
            `help(get_task(name))` describes each.

    Returns:
        The task.
    """
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    known = inspect.signature(TASKS[name]).parameters
    for setting in settings:
        if setting not in known:
            raise unknown(f"{name} setting", setting, known)
    return TASKS[name](**settings)
