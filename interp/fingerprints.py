"""Digests that tell whether saved progress belongs to the work in hand."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

DEPTH = 4
"""How far to look into the containers, objects and functions that a function carries."""


def digest(*parts: Any) -> str:
    """Of tensors by their bytes, and of anything else by its repr."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr((part.dtype, part.shape)).encode())
            state.update(part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()


def code_of(function: Any) -> Iterator[Any]:
    """What a function's text says, without its name, comments or place in its file."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    if isinstance(code := getattr(inspect.unwrap(function), "__code__", None), CodeType):
        yield from _instructions(code)


def _instructions(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:  # A set's order changes from one process to the next.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def settings_of(function: Any) -> list[str]:
    """A digest of each value that a function carries with it, such as the head that a hook ablates.

    Those are a partial's arguments, defaults, enclosed and global variables, and any fields.
    """
    return [digest(*_contents(value, DEPTH)) for value in _carried(function)]


def _carried(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [*function.args, function.keywords, *_carried(function.func)]
    if inspect.ismethod(function):
        return [*_carried(function.__self__), *_carried(function.__func__)]
    if not inspect.isfunction(function):
        return [*getattr(function, "__dict__", {}).values()]
    variables = inspect.getclosurevars(function)
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [*defaults, *variables.nonlocals.values(), *variables.globals.values()]


def _contents(value: Any, depth: int) -> Iterator[Any]:
    """The tensors and plain values inside anything, in a fixed order."""
    if isinstance(value, Tensor | int | float | str | bytes | slice | range | np.generic | None):
        yield value
    elif isinstance(value, np.ndarray | set | frozenset):
        yield value.tolist() if isinstance(value, np.ndarray) else sorted(map(repr, value))
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and not isinstance(value, ModuleType | type):
        if isinstance(value, Mapping):
            parts = [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple):
            parts = [*value]
        else:
            yield from code_of(value) if callable(value) else ()
            is_library = "site-packages" in str(inspect.getmodule(value))
            parts = [] if is_library and inspect.isfunction(value) else _carried(value)
        for part in parts:
            yield from _contents(part, depth - 1)
