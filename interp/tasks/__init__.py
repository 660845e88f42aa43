"""What is asked: the `Task` class and the built-in tasks."""

import inspect
from typing import Any, Literal, overload

from interp.errors import unknown
from interp.tasks.addition import Addition
from interp.tasks.base import Task
from interp.tasks.first_unique import FirstUnique
from interp.tasks.maximum import Maximum
from interp.tasks.modular_addition import ModularAddition
from interp.tasks.prompts import PromptTask
from interp.tasks.search.task import SearchTask
from interp.tasks.sorted_list import SortedList

TASKS: dict[str, type[Task]] = {
    "first-unique": FirstUnique,
    "search": SearchTask,
    "addition": Addition,
    "sorted-list": SortedList,
    "modular-addition": ModularAddition,
    "maximum": Maximum,
}
WithPrompts = Literal["addition", "sorted-list", "modular-addition", "maximum"]


@overload
def get_task(name: Literal["search"], **settings: Any) -> SearchTask: ...
@overload
def get_task(name: WithPrompts, **settings: Any) -> PromptTask: ...
@overload
def get_task(name: str, **settings: Any) -> Task: ...
def get_task(name: str, **settings: Any) -> Task:
    """Get a built-in task, to sample inputs from or to train a model on.

    >>> get_task("first-unique", letters="abc", seq_len=6).vocab
    ['a', 'b', 'c', '?']
    >>> get_task("search", vertices=13, lookahead=6).question().lookahead
    6

    Args:
        name: "first-unique", "search", "addition", "sorted-list", "modular-addition" or "maximum".
        **settings: The task's own, which `help(get_task(name))` describes.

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
