"""Checks the annotations, and so the shapes, of every call that the tests make."""

import re

from beartype import beartype

UNCHECKED = re.compile(r"\b(Module|ndarray|NamedInput|Self)\b")
"""Matches `Model`, `Inputs`, `Tokens` and `Positions`, which the package has to check by itself;
and `Self`, which beartype cannot read in a lone method."""


def checked(function):
    """Tests pass wrong models and inputs on purpose, to see the package's own errors."""
    function.__annotations__ = {
        name: hint
        for name, hint in function.__annotations__.items()
        if not UNCHECKED.search(repr(hint))
    }
    return beartype(function)
