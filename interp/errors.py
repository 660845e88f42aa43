"""The one family of exceptions that the package raises on purpose."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable

SHOWN_CHOICES = 20
SEARCHED_CHOICES = 5_000
"""How many choices are compared with a misspelt name. A whole vocabulary would be slow."""


class InterpError(Exception):
    """Base of every error that `interp` raises on purpose. Catch it to handle any refusal.

    The message says what was expected, what arrived and what to do. The kinds of error are in
    `interp.errors`.

    >>> import interp
    >>> try:
    ...     interp.get_task("first-unique", seq_len=1)
    ... except interp.InterpError as error:
    ...     print(error)
    seq_len must be a whole number of at least 2, got 1.
    """


class InputError(InterpError, ValueError):
    """An argument, a token sequence or a user's file is not what was expected."""


class LabelError(InputError, LookupError):
    """A name or label is not among those on offer."""


class CheckpointError(InterpError):
    """A model file cannot be read or written."""


class UnsupportedError(InterpError):
    """The model has a feature for which the answer would not be exact."""


class TooLargeError(InterpError):
    """The request is past a size limit. The message names the argument that shrinks it."""


class TrainingError(InterpError):
    """No attempt at a training run met its recipe's checks."""


def unknown(kind: str, given: object, known: Iterable[object]) -> LabelError:
    """The error for a failed lookup, with the nearest match and a few of the choices.

    >>> print(unknown("task", "serach", ["first-unique", "search"]))
    Unknown task 'serach'. Did you mean 'search'? Choose from: first-unique, search.
    """
    choices = [str(choice) for choice in known]
    searched = choices[:SEARCHED_CHOICES]
    in_another_case = [choice for choice in searched if choice.lower() == str(given).lower()]
    nearest = in_another_case or difflib.get_close_matches(str(given), searched, n=1)
    is_number = isinstance(given, int)  # -1 is not a misspelling of 1.
    hint = f" Did you mean {nearest[0]!r}?" if nearest and not is_number else ""
    listed = ", ".join(choices[:SHOWN_CHOICES])
    if len(choices) > SHOWN_CHOICES:
        listed += f" and {len(choices) - SHOWN_CHOICES:,} more"
    return LabelError(f"Unknown {kind} {given!r}.{hint} Choose from: {listed}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")


def require_between(name: str, value: float, least: float, most: float) -> None:
    """Refuse a number outside a range that includes both its ends."""
    if not least <= value <= most:
        raise InputError(f"{name} must be from {least:g} to {most:g}, got {value!r}.")


def suggests_keywords[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """For a function with many keywords: answer a misspelt one with the nearest that it has."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        for name in keywords:
            if name not in known:
                raise unknown("argument", name, known)
        return function(*args, **keywords)

    return checked
