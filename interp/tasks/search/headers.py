"""Which of a header's columns are the source and the target, if its words leave no doubt."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from interp.errors import InputError
from interp.tasks.search.rows import Row, spelling

SOURCES = {"source", "from", "src", "origin", "parent", "start", "u", "node1"}
TARGETS = {"target", "to", "dst", "dest", "destination", "sink", "child", "end", "v", "node2"}
ALSO_OF_TIMES = {"start", "end"}
FILLERS = {"id", "name", "node", "vertex"}
RELATIONS = {"relation", "relationship", "rel", "predicate"}

NAME_THE_COLUMNS = "Name the source and the target with columns= (--columns), by name or from 0."


class _Column(NamedTuple):
    place: int
    direction: str
    """Such as `from`, in "From City"."""
    subject: tuple[str, ...]
    """Its other words, such as `city`."""


def _words(field: str) -> list[str]:
    """
    >>> _words("FromNodeId"), _words("to_station"), _words("Node 1"), _words("sourceid")
    (['from'], ['to', 'station'], ['node1'], ['source'])
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", field).lower()
    spaced = re.sub(r"\bnode[ _](?=\d)", "node", spaced)
    fillers = "|".join(sorted(FILLERS))
    words = (re.sub(rf"({fillers})+$", "", word) for word in re.findall(r"[^\W_]+", spaced))
    return [word for word in words if word]


def _columns_of(side: set[str], fields: Sequence[str]) -> list[_Column]:
    found = []
    for place, words in enumerate(map(_words, fields)):
        directions = [word for word in words if word in SOURCES | TARGETS]
        if len(directions) == 1 and directions[0] in side:
            subject = tuple(word for word in words if word != directions[0])
            found.append(_Column(place, directions[0], subject))
    return found


def _pairs(fields: Sequence[str]) -> list[tuple[_Column, _Column]]:
    """Each source column with each target column that is about the same thing."""
    both = itertools.product(_columns_of(SOURCES, fields), _columns_of(TARGETS, fields))
    return [(source, target) for source, target in both if source.subject == target.subject]


def _head_and_tail(fields: Sequence[str]) -> tuple[int, int] | None:
    words = [_words(field) for field in fields]
    has_both = ["head"] in words and ["tail"] in words
    return (words.index(["head"]), words.index(["tail"])) if has_both else None


def names_directions(row: Row) -> bool:
    """Whether a row reads as a header, even one that leaves doubt."""
    return bool(_pairs(row.fields) or _head_and_tail(row.fields))


def _is_plain(pair: tuple[_Column, _Column]) -> bool:
    """Columns such as "valid from" or "start" are not, since they may hold times."""
    return not pair[0].subject and not {column.direction for column in pair} & ALSO_OF_TIMES


def _has_rival(pair: tuple[_Column, _Column], rows: Sequence[Row], ends: Collection[str]) -> bool:
    """Whether the other columns hold both the start and the goal."""
    own = {column.place for column in pair}
    others = {spelling(x) for row in rows for place, x in enumerate(row.fields) if place not in own}
    return {*ends} <= others


def source_and_target(header: Row, rows: Sequence[Row], ends: Collection[str]) -> tuple[int, int]:
    """The places of the two columns, or an error that says what is in doubt.

    `ends` are the spellings of the start and the goal.
    """
    fields, pairs = header.fields, _pairs(header.fields)
    if not pairs and (head_to_tail := _head_and_tail(fields)):
        if any(word in RELATIONS for field in fields for word in _words(field)):
            return head_to_tail
        raise InputError(
            f"{header} could run either way: an edge goes from head to tail in a knowledge graph, "
            f"and from tail to head in graph theory. {NAME_THE_COLUMNS}"
        )
    if plain := [pair for pair in pairs if _is_plain(pair)]:
        pairs = plain
    elif sum(map(bool, fields)) > 3:  # Then two other columns could be the edge.
        pairs = [pair for pair in pairs if not _has_rival(pair, rows, ends)]
    if len(pairs) != 1:
        raise InputError(f"{header} does not say which two columns are an edge. {NAME_THE_COLUMNS}")
    return pairs[0][0].place, pairs[0][1].place
