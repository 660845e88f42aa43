"""Changing a recipe's fields, each checked against the type that the recipe declares for it."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from interp.errors import InputError, unknown
from interp.training.recipe import Recipe


def with_changes(recipe: Recipe, changes: Mapping[str, object]) -> Recipe:
    """A copy of the recipe with new values in some fields."""
    known = [field.name for field in fields(recipe)]
    for name in changes:
        if name not in known:
            raise unknown("recipe setting", name, known)
    changes_the_learning = bool(changes.keys() - {"attempts", "snapshots"})
    if changes_the_learning:  # The checks were set for the recipe as it stands.
        changes = {"checks": (), **changes}
    checked = {name: _checked(recipe, name, value) for name, value in changes.items()}
    return replace(recipe, **checked)


def _checked(recipe: Recipe, name: str, value: object) -> Any:
    """The value, with any list as a tuple, if it is of the type that the recipe declares."""
    value = _lists_as_tuples(value)
    declared = get_type_hints(type(recipe))[name]
    if not _fits(value, declared):
        raise InputError(f"{name} must be of type {_type_in_words(declared)}, got {value!r}.")
    return value


def _lists_as_tuples(value: object) -> object:
    if isinstance(value, list | tuple | range):
        return tuple(_lists_as_tuples(item) for item in value)
    return value


def _type_in_words(declared: object) -> str:
    """Such as `int` or `tuple[int, ...]`, with no module before any name."""
    if not get_args(declared):
        return getattr(declared, "__name__", "")
    return re.sub(r"(\w+\.)+(?=\w)", "", str(declared))


def _fits(value: object, declared: object) -> bool:
    if get_origin(declared) is Literal:
        return isinstance(value, str) and value in get_args(declared)
    if get_origin(declared) in (UnionType, Union):
        return any(_fits(value, choice) for choice in get_args(declared))
    if get_origin(declared) is tuple:
        return isinstance(value, tuple) and _items_fit(value, get_args(declared))
    if declared is int:
        return hasattr(value, "__index__") and not isinstance(value, bool)
    if declared is float:
        return _fits(value, int) or (isinstance(value, float) and math.isfinite(value))
    if declared is Any or not isinstance(declared, type):
        return True
    return isinstance(value, declared)


def _items_fit(items: tuple[object, ...], declared: tuple[object, ...]) -> bool:
    if declared[-1] is Ellipsis:  # Any number of items, as in `tuple[int, ...]`.
        return all(_fits(item, declared[0]) for item in items)
    return len(items) == len(declared) and all(map(_fits, items, declared, strict=True))
