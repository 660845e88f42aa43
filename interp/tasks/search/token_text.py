"""The benchmark's token text: `pad ×3 E 1 2 E 2 3 Q 1 3 P 1`, in any case and spacing."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from interp.errors import InputError

MAX_DIGITS = 18
SHOWN_CHARACTERS = 40

_PADDING = re.compile(r"(?i)pad(?:[ \t]*[×x*][ \t]*\d+)?")
_GROUP = re.compile(r"(?P<marker>\d+|\S)(?P<numbers>(?:\s*\d+)*)")
"""A marker and the numbers after it. Anything else matches too, so that it can be reported."""

_OPENING_LINE = re.compile(r"(?i)\s*(?:pad\b|E\s+\d+\s+\d+|E\d+\s+\d+\s*[EQ]\s*\d)")
"""`E1 2` alone does not open token text, since it may be an edge from a vertex named E1."""
_EDGE = re.compile(r"(?i)E\s*\d+\s+\d")
_PART_OF_AN_EDGE = re.compile(r"(?i)\bE\s*\d")
_COMMENT_OR_FENCE = re.compile(r"^\s*(#.*|```\s*$)|#(?!\d).*")
"""`#2` within a line is not a comment, since it may be meant as a vertex."""


class TokenText(NamedTuple):
    """The numbers after each marker. `query` and `path` are empty if the text leaves them out."""

    edges: list[list[int]]
    query: list[int]
    path: list[int]


def parse_token_text(text: str) -> TokenText:
    """Read edges, then perhaps a query, and then perhaps a path.

    >>> parse_token_text("pad ×3 E 1 2 E 2 3 Q 1 3 P 1")
    TokenText(edges=[[1, 2], [2, 3]], query=[1, 3], path=[1])
    """
    edges: list[list[int]] = []
    query: list[int] = []
    path: list[int] = []
    for group in _GROUP.finditer(_PADDING.sub(" ", text)):
        marker = group["marker"].upper()
        words = group["numbers"].split()
        if any(len(word) > MAX_DIGITS for word in words):
            raise InputError(f"A vertex's number in token text has at most {MAX_DIGITS} digits.")
        numbers = [int(word) for word in words]
        if marker == "E" and len(numbers) == 2 and not query:
            edges.append(numbers)
        elif marker == "Q" and len(numbers) == 2 and not query:
            query = numbers
        elif marker == "P" and numbers and query and not path:
            path = numbers
        else:
            raise _unreadable(group)
    return TokenText(edges, query, path)


def _unreadable(group: re.Match[str]) -> InputError:
    line = group.string.count("\n", 0, group.start()) + 1
    shown = " ".join(group[0][:SHOWN_CHARACTERS].split())
    return InputError(
        f"Line {line}: cannot read {shown!r}. Expected edges 'E u v', then 'Q start goal', then "
        "'P start …', with numbers as names."
    )


def find_token_text(lines: Sequence[str]) -> str | None:
    """A file's token text, or None if it holds something else.

    A title, comments and a Markdown fence are emptied, so that errors give the file's line numbers.
    """
    first = next((index for index, line in enumerate(lines) if _OPENING_LINE.match(line)), None)
    if first is None:
        return None
    title = lines[:first]
    if any(map(_PART_OF_AN_EDGE.search, title)):
        return None
    body = [_COMMENT_OR_FENCE.sub("", line) for line in lines[first:]]
    if not any(map(_EDGE.search, body)):  # Then `pad` is a vertex of an edge list.
        return None
    return "\n" * len(title) + "\n".join(body)
