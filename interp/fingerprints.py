"""Digests that tell whether saved progress belongs to the work in hand."""

import hashlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor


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
