"""Checking a change to a recipe against the type of the field that it sets."""

import math
import re
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from interp.errors import InputError
from interp.training.recipe import Recipe


def checked_setting(recipe: Recipe, name: str, value: Any) -> Any:
    """The value, with any list as a tuple, if it is of the kind that the recipe declares."""
    value, declared = _frozen(value), get_type_hints(type(recipe))[name]
    if not _fits(value, declared):
        kind = getattr(declared, "__name__", "") if not get_args(declared) else str(declared)
        kind = re.sub(r"(\w+\.)+(?=\w)", "", kind)
        raise InputError(f"{name} must be of type {kind}, got {value!r}.")
    return value


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _fits(value: Any, declared: Any) -> bool:
    origin, parts = get_origin(declared), get_args(declared)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        parts = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
        return len(value) == len(parts) and all(map(_fits, value, parts))
    if declared is int:
        return hasattr(value, "__index__") and not isinstance(value, bool)
    if declared is float:
        return _fits(value, int) or (isinstance(value, float) and math.isfinite(value))
    return declared is Any or not isinstance(declared, type) or isinstance(value, declared)
