"""Is the first row a title, a header, a count or an edge?

It matters because a header that is taken for an edge adds a false one, and may hide that every
other edge is written backwards.

Titles are dropped first. Then what the user has said holds. Failing that, the `RULES` are tried in
order. Each gives a reading, or raises a doubt, or gives None to pass the file on to the next.
In their examples the start is `a` and the goal is `c`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from interp.errors import InputError
from interp.tasks.search.edge_lists.columns import NAME_THE_COLUMNS, gives_direction
from interp.tasks.search.edge_lists.names import is_number, number_in, spelling
from interp.tasks.search.edge_lists.rows import SEPARATORS, SPACES, Row, Table, names_in

HEADER_WITHIN = 10
"""How many rows are searched for a header."""
WORDS_IN_AN_EDGE = 3
"""At most, if it is not to look like prose: two names and a weight."""
WORDS_IN_A_NAME = 2
"""Likewise."""

_IF_AN_EDGE = "If it is an edge, pass header=False (--no-header)."


class Reading(NamedTuple):
    """The header if there is one, and the rows that are edges."""

    header: Row | None
    edges: list[Row]


@dataclass(frozen=True)
class File:
    """What the rules have to go on."""

    rows: list[Row]
    """Those below any title."""
    comments: list[Row]
    ends: set[str]
    """The spellings of the start and the goal, which are known to be vertices."""

    @property
    def first(self) -> Row:
        return self.rows[0]

    @cached_property
    def names_below(self) -> set[str]:
        return names_in(self.rows[1:])

    def with_no_header(self) -> Reading:
        return Reading(None, self.rows)

    def with_header_at(self, index: int) -> Reading:
        """Files that were joined repeat their header. Between two vertices, that row is an edge."""
        header = self.rows[index]
        below = self.rows[index + 1 :]
        without_repeats = [row for row in below if row.fields != header.fields]
        joins_two_vertices = len(names_in([header]) & names_in(without_repeats)) >= 2
        return Reading(header, below if joins_two_vertices else without_repeats)


def split_off_header(
    table: Table, ends: Collection[str], has_header: bool | None, column_names: Collection[str]
) -> Reading:
    """Find where a table's edges begin. The last two arguments are what the user has said."""
    file = File(_without_titles(table), table.comments, set(ends))
    if has_header is False or not file.rows:
        return file.with_no_header()
    if column_names:
        return file.with_header_at(_row_that_names(column_names, file))
    if has_header:
        return file.with_header_at(0)
    for rule in RULES:
        if reading := rule(file):
            return reading
    return file.with_no_header()


def _row_that_names(columns: Collection[str], file: File) -> int:
    """If none does, the first, so that the error for an unknown column lists its fields."""
    wanted = {spelling(column) for column in columns}
    for index, row in enumerate(file.rows[:HEADER_WITHIN]):
        if wanted <= names_in([row]):
            return index
    return 0


# The rules


def header_if_its_words_give_a_direction(file: File) -> Reading | None:
    """Prose may stand above it.

    Example:
        Roads of the county, as of May
        To City,From City
        b,a
        c,b
    """
    for index, row in enumerate(file.rows[:HEADER_WITHIN]):
        if not row.has_attributes and gives_direction(row):
            return file.with_header_at(index) if _is_header_and_not_edge(file, index) else None
    return None


def header_if_a_comment_gives_a_direction(file: File) -> Reading | None:
    """The comment must have a word for each column.

    Example:
        # Columns: target source
        b a
        c b
    """
    for comment in reversed(file.comments):
        if comment.width == file.first.width and gives_direction(comment):
            if names_in([comment]) & names_in(file.rows):
                raise InputError(
                    f"{comment} could be a header, or an edge that is commented out. Pass "
                    f"header=False (--no-header), and if need be, columns= (--columns)."
                )
            return Reading(comment, file.rows)
    return None


def edge_if_it_can_be_nothing_else(file: File) -> Reading | None:
    """It has networkx's attributes, or is the only row, or has too few fields for a header.

    Example:
        x y {'weight': 2}
        a c {'weight': 1}
    """
    if file.first.has_attributes or len(file.rows) == 1 or file.first.width == 1:
        return file.with_no_header()
    return None


def edge_if_it_alone_names_the_start_or_goal(file: File) -> Reading | None:
    """The start and the goal must be in some edge.

    Example:
        a,b
        b,c
    """
    if _alone_names_an_end(file.first, file.names_below, file.ends):
        return file.with_no_header()
    return None


def doubt_if_pandas_could_have_written_it(file: File) -> None:
    """Its numbers are 0, 1 and perhaps the next few. pandas writes no comments.

    Example:
        0,1
        a,c
    """
    labels = [int(field) for field in file.first.fields if re.fullmatch(r"\d\d?", field)]
    counts_from_0 = sorted(labels) == list(range(len(labels)))
    if len(labels) >= 2 and counts_from_0 and not file.comments:
        raise InputError(
            f"{file.first} is what pandas writes for unnamed columns. If it is that, pass "
            f"header=True and columns=, such as --header --columns 0,1. {_IF_AN_EDGE}"
        )


def doubt_if_it_could_count_the_vertices_and_edges(file: File) -> None:
    """In either order. It may count vertices that are in no edge.

    Example:
        3 2
        a b
        b c
    """
    numbers = _two_numbers(file.first)
    n_edges = len(file.rows) - 1
    if n_edges not in numbers:
        return
    numbers.remove(n_edges)
    (n_vertices,) = numbers
    if n_vertices >= len(file.names_below):
        raise InputError(
            f"{file.first} could count the vertices and the {n_edges} edges below it. If it does, "
            f"pass skip={file.first.line} (--skip). {_IF_AN_EDGE}"
        )


def edge_if_it_is_two_numbers_among_numbers(file: File) -> Reading | None:
    """Even if it touches no other edge.

    Example:
        7 8
        1 2
    """
    if _two_numbers(file.first) and all(map(is_number, file.names_below)):
        return file.with_no_header()
    return None


def doubt_if_it_touches_no_other_edge(file: File) -> None:
    """It may be a header in words that we do not know.

    Example:
        callee,caller
        b,a
        c,b
    """
    names = names_in([file.first])
    if file.first.width > 2:  # Any row may share a weight with it.
        names = {name for name in names if not is_number(name)}
    if names and names.isdisjoint(file.names_below | file.ends):
        raise InputError(
            f"{file.first} touches no other edge, so it may be a title or a header. {_IF_AN_EDGE} "
            f"If it is a title, pass skip={file.first.line} (--skip). If it is a header, pass "
            f"header=True (--header). {NAME_THE_COLUMNS}"
        )


RULES = (
    header_if_its_words_give_a_direction,
    header_if_a_comment_gives_a_direction,
    edge_if_it_can_be_nothing_else,
    edge_if_it_alone_names_the_start_or_goal,
    doubt_if_pandas_could_have_written_it,
    doubt_if_it_could_count_the_vertices_and_edges,
    edge_if_it_is_two_numbers_among_numbers,
    doubt_if_it_touches_no_other_edge,
)
"""A first row that passes them all is an edge."""


def _alone_names_an_end(row: Row, other_names: set[str], ends: set[str]) -> bool:
    only_here = names_in([row]) - other_names
    return not only_here.isdisjoint(ends)


def _two_numbers(row: Row) -> list[int]:
    """Its fields, if they are two whole numbers, or else nothing."""
    numbers = [number for number in map(number_in, row.fields) if number is not None]
    return numbers if len(numbers) == row.width == 2 else []


# A row such as `start,end` or `u,v` gives a direction, and yet may be an edge


def _is_header_and_not_edge(file: File, index: int) -> bool:
    """True if that row is surely a header, and False if it is surely an edge. A doubt raises."""
    row = file.rows[index]
    vertices = names_in(other for other in file.rows if other.fields != row.fields)
    also_vertices = [field for field in row.fields if spelling(field) in vertices]

    if row.width == 2 and _alone_names_an_end(row, vertices, file.ends):
        return False
    if above := _edge_above(file, index):
        if names_in([row]) & vertices:
            return False
        raise InputError(
            f"{above} looks like an edge, but is above the header. If it is a title, pass "
            f"skip={row.line - 1} (--skip). {_IF_AN_EDGE}"
        )
    has_a_weight = any(re.fullmatch(r"[-+]?[\d.]+", field) for field in row.fields)
    if also_vertices and (row.width == 2 or has_a_weight):
        raise InputError(
            f"{row} reads as a header, but {also_vertices[0]!r} is also a vertex. If it is a "
            f"header, pass header=True (--header). {_IF_AN_EDGE}"
        )
    return True


def _edge_above(file: File, index: int) -> Row | None:
    """An earlier row that is as wide as this one, unless it is prose that touches no edge."""
    for above in file.rows[:index]:
        is_prose = any(len(field.split()) > WORDS_IN_A_NAME for field in above.fields)
        touches_an_edge = not names_in([above]).isdisjoint(names_in(file.rows[index:]))
        if above.width == file.rows[index].width and (touches_an_edge or not is_prose):
            return above
    return None


# Titles


def _without_titles(table: Table) -> list[Row]:
    """Drop opening lines of prose: those that could not be an edge, however it was separated.

    Example:
        Roads of the county
        a,b
        b,c
    """
    vertices = names_in(row for row in table.rows if row.width == 2)
    for index, row in enumerate(table.rows[:-1]):
        if not _has_shape_of_title(table, index, vertices) or _looks_like_data(row, vertices):
            return table.rows[index:]
    return table.rows[-1:]


def _has_shape_of_title(table: Table, index: int, vertices: set[str]) -> bool:
    """It is one field. Where spaces separate the fields, it may also be many."""
    row = table.rows[index]
    if row.width == 1:
        return True
    if table.separator != SPACES or row.width <= max(WORDS_IN_AN_EDGE, table.rows[-1].width):
        return False
    # Many words could still be two names with spaces in them, as in `New York Los Angeles`.
    vertices_are_numbers = bool(vertices) and all(map(is_number, vertices))
    has_blank_line_below = table.rows[index + 1].line > row.line + 1
    return vertices_are_numbers or has_blank_line_below


def _looks_like_data(row: Row, vertices: set[str]) -> bool:
    """Such a row is a broken edge, and is kept so that it is reported."""
    words = " ".join(row.fields).split()
    is_one_vertex = spelling(" ".join(words)) in vertices
    has_other_separator = any(separator in row.fields[0] for separator in SEPARATORS)
    is_edge_with_other_separator = has_other_separator and len(words) <= WORDS_IN_AN_EDGE
    mentioned = [word for word in words if spelling(word) in vertices]
    is_full_of_vertices = len(mentioned) > len(words) / 3  # Prose may mention one or two.
    return (
        row.has_attributes or is_one_vertex or is_edge_with_other_separator or is_full_of_vertices
    )
