"""Which columns are the source and the target: those the user gives, or those a header names."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from interp.errors import InputError, unknown
from interp.tasks.search.edge_lists.names import spelling
from interp.tasks.search.edge_lists.rows import Row

SOURCES = {"source", "from", "src", "origin", "parent", "start", "u", "node1"}
TARGETS = {"target", "to", "dst", "dest", "destination", "sink", "child", "end", "v", "node2"}
DIRECTIONS = SOURCES | TARGETS
ALSO_OF_TIMES = {"start", "end"}
RELATIONS = {"relation", "relationship", "rel", "predicate"}
"""A column with such a name shows that a file is a knowledge graph."""
_FILLERS = re.compile(r"(id|name|node|vertex)+$")
"""Words, or their endings, that say nothing about a column."""

NAME_THE_COLUMNS = "Name the source and the target with columns= (--columns), by name or from 0."


class EdgeColumns(NamedTuple):
    """The places of an edge's two vertices in a row, counted from 0."""

    source: int
    target: int

    def pick(self, row: Row) -> tuple[str, str]:
        return row.fields[self.source], row.fields[self.target]


# Columns that the user gives


def read_column_choice(given: Sequence[str | int] | None) -> list[str | int]:
    """The `columns` option, checked: two names or places, or nothing if it was not given.

    >>> read_column_choice("caller, 2")  # As typed on the command line.
    ['caller', 2]
    """
    if given is None:
        return []
    choice: list[str | int] = list(given)
    if isinstance(given, str):
        words = [word.strip() for word in given.split(",")]
        choice = [int(word) if word.isdecimal() else word for word in words]
    is_negative = any(isinstance(column, int) and column < 0 for column in choice)
    if len(choice) != 2 or choice[0] == choice[1] or is_negative:
        raise InputError(f"columns must be a source and another column, the target; got {given!r}.")
    return choice


def given_columns(header: Row | None, choice: Sequence[str | int]) -> EdgeColumns:
    """The places of the two columns that the user chose."""
    source, target = choice
    return EdgeColumns(_place_of(source, header), _place_of(target, header))


def _place_of(column: str | int, header: Row | None) -> int:
    if isinstance(column, int):
        return column
    if header is None:
        raise unknown("column", column, ("0", "1"))
    names = [spelling(field) for field in header.fields]
    if names.count(spelling(column)) != 1:
        raise unknown("column", column, header.fields)
    return names.index(spelling(column))


# Columns that a header names


class _Heading(NamedTuple):
    """A field of a header that has one of the `DIRECTIONS`."""

    place: int
    direction: str
    """Such as `from`, in "From City"."""
    subject: list[str]
    """Its other words, such as `city`."""


class _Pair(NamedTuple):
    """A source heading and a target heading that are about the same thing."""

    source: _Heading
    target: _Heading

    @property
    def columns(self) -> EdgeColumns:
        return EdgeColumns(self.source.place, self.target.place)

    @property
    def is_plain(self) -> bool:
        """Headings such as "valid from" or "start" are not, since they may hold times."""
        may_be_times = any(heading.direction in ALSO_OF_TIMES for heading in self)
        return not self.source.subject and not may_be_times


def gives_direction(row: Row) -> bool:
    """Whether a row's words read as a header, even one that leaves doubt."""
    return bool(_pairs(row)) or _head_and_tail(row) is not None


def inferred_columns(header: Row | None, rows: Sequence[Row], ends: Collection[str]) -> EdgeColumns:
    """The two columns that a header names, or an error that says what is in doubt.

    With no header, the source comes first. `ends` are the spellings of the start and the goal.
    """
    if header is None:
        return EdgeColumns(source=0, target=1)
    pairs = _pairs(header)
    if not pairs and (head_to_tail := _head_and_tail(header)):
        _require_knowledge_graph(header)
        return head_to_tail

    plain_pairs = [pair for pair in pairs if pair.is_plain]
    n_other_columns = len([field for field in header.fields if field]) - 2
    if plain_pairs:
        pairs = plain_pairs
    elif n_other_columns >= 2:  # Then two of those could be the edge.
        pairs = [pair for pair in pairs if not _others_hold(ends, pair.columns, rows)]
    if len(pairs) != 1:
        raise InputError(f"{header} does not say which two columns are an edge. {NAME_THE_COLUMNS}")
    return pairs[0].columns


def _words(field: str) -> list[str]:
    """The words of a heading that say something.

    >>> _words("FromNodeId"), _words("to_station"), _words("Node 1"), _words("sourceid")
    (['from'], ['to', 'station'], ['node1'], ['source'])
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", field).lower()  # Split camelCase.
    text = re.sub(r"\bnode[ _](?=\d)", "node", text)
    words = [_FILLERS.sub("", word) for word in re.findall(r"[^\W_]+", text)]
    return [word for word in words if word]


def _pairs(header: Row) -> list[_Pair]:
    headings = []
    for place, field in enumerate(header.fields):
        words = _words(field)
        directions = [word for word in words if word in DIRECTIONS]
        if len(directions) == 1:
            subject = [word for word in words if word not in DIRECTIONS]
            headings.append(_Heading(place, directions[0], subject))
    sources = [heading for heading in headings if heading.direction in SOURCES]
    targets = [heading for heading in headings if heading.direction in TARGETS]
    return [
        _Pair(source, target)
        for source, target in itertools.product(sources, targets)
        if source.subject == target.subject
    ]


def _head_and_tail(header: Row) -> EdgeColumns | None:
    headings = [_words(field) for field in header.fields]
    if ["head"] in headings and ["tail"] in headings:
        return EdgeColumns(headings.index(["head"]), headings.index(["tail"]))
    return None


def _require_knowledge_graph(header: Row) -> None:
    if not any(RELATIONS.intersection(_words(field)) for field in header.fields):
        raise InputError(
            f"{header} could run either way: an edge goes from head to tail in a knowledge graph, "
            f"and from tail to head in graph theory. {NAME_THE_COLUMNS}"
        )


def _others_hold(ends: Collection[str], columns: EdgeColumns, rows: Sequence[Row]) -> bool:
    """Whether the start and the goal both appear outside these columns."""
    others = set()
    for row in rows:
        for place, field in enumerate(row.fields):
            if place not in columns:
                others.add(spelling(field))
    return others.issuperset(ends)
