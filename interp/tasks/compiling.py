"""Compiling the oracles and generators with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, cached on disk if there is anywhere to write."""
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the installation nor the home folder is writable.
        return numba.njit(function, **options)


def inlined(function: Callable[..., Any]) -> Any:
    """As `compiled`, but pasted into each caller, where the cost of a call would show."""
    return compiled(function, inline="always")
