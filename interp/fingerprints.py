"""Digests that tell whether saved progress belongs to the work in hand."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Set
from functools import partial
from types import CodeType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

DEPTH = 4
"""How far to look into the containers, objects and functions that a function carries."""

_PLAIN = Tensor | int | float | str | bytes | slice | range | np.generic | None
"""What `digest` takes as it is."""


def digest(*parts: object) -> str:
    """Of tensors by their bytes, and of anything else by its repr."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr((part.dtype, part.shape)).encode())
            numbers = part.detach().cpu().flatten().contiguous()
            state.update(numbers.view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()


def code_of(function: object) -> Iterator[object]:
    """What a function's text says, without its name, comments or place in its file."""
    while isinstance(function, partial):
        function = function.func
    routine = function if inspect.isroutine(function) else type(function).__call__
    code = getattr(inspect.unwrap(routine), "__code__", None)
    if isinstance(code, CodeType):
        yield from _instructions(code)


def _instructions(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        elif isinstance(constant, frozenset):
            yield _in_fixed_order(constant)
        else:
            yield constant


def _in_fixed_order(items: Set[object]) -> list[str]:
    """A set's own order changes from one process to the next."""
    return sorted(map(repr, items))


def settings_of(function: object) -> list[str]:
    """A digest of each value that a function carries with it, such as the head that a hook ablates.

    Those are a partial's arguments, defaults, enclosed and global variables, and any fields.
    """
    return [digest(*_contents(value, DEPTH)) for value in _carried(function)]


def _carried(function: object) -> list[object]:
    if isinstance(function, partial):
        return [*function.args, function.keywords, *_carried(function.func)]
    if inspect.ismethod(function):
        return [*_carried(function.__self__), *_carried(function.__func__)]
    if not inspect.isfunction(function):
        return [*getattr(function, "__dict__", {}).values()]
    variables = inspect.getclosurevars(function)
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [*defaults, *variables.nonlocals.values(), *variables.globals.values()]


def _contents(value: object, depth: int) -> Iterator[object]:
    """The tensors and plain values inside anything, in a fixed order."""
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.tolist()
    elif isinstance(value, set | frozenset):
        yield _in_fixed_order(value)
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth > 0 and not isinstance(value, ModuleType | type):
        if callable(value):
            yield from code_of(value)
        for part in _parts(value):
            yield from _contents(part, depth - 1)


def _parts(value: object) -> list[object]:
    """What a container holds, or what an object or a function of the user's carries."""
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if inspect.isfunction(value) and "site-packages" in str(inspect.getmodule(value)):
        return []
    return _carried(value)
