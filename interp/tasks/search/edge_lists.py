"""From rows to edges. What is certain is read, and a doubt is an error that names its option.

The hard part is the first row. A header that is taken for an edge adds a false one, and may hide
that every other edge is written backwards.
"""

import re
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from interp.errors import InputError, unknown
from interp.tasks.search.headers import NAME_THE_COLUMNS, names_directions, source_and_target
from interp.tasks.search.rows import (
    SEPARATORS,
    Row,
    Table,
    has_comment,
    number_in,
    read_table,
    spelling,
)

HEADER_WITHIN = 10
"""How many rows are searched for a header."""

_NO_VALUE = re.compile(r"(?i)nan|n/?a|null|-?inf(inity)?|#[a-z/0]+[!?]?")
_IF_AN_EDGE = "If it is an edge, pass header=False (--no-header)."


class Hints(NamedTuple):
    """What the user has said about a file. `read_question` describes each."""

    columns: Sequence[str | int] | None = None
    header: bool | None = None
    skip: int = 0
    comments: bool | None = None


def read_edges(
    lines: Sequence[str], hints: Hints, ends: Collection[str]
) -> list[tuple[Hashable, Hashable]]:
    """The edges of a file. `ends` are the spellings of the start and goal, which are vertices."""
    table = read_table(lines, hints.comments)
    columns = _given_columns(hints.columns)
    header, rows = _split_off_header(table, hints, columns, ends)
    if columns is not None:
        source, target = _places(header, columns)
    else:
        source, target = (0, 1) if header is None else source_and_target(header, rows, ends)
    width = len(header.fields) if header else None if columns else 2
    for row in rows:
        _require_edge(row, source, target, width, has_header=header is not None)
        if hints.comments is None and has_comment(row.text) and table.separator != " ":
            _refuse_comment_in_name(row, source, target)
    if table.separator == " ":
        _refuse_empty_cells(header, rows)
    return _named([(row, row.fields[source], row.fields[target]) for row in rows])


def _given_columns(given: Sequence[str | int] | None) -> list[str | int] | None:
    if given is None:
        return None
    columns: list[str | int] = [*given]
    if isinstance(given, str):  # As typed on the command line.
        columns = [int(x) if x.strip().isdecimal() else x.strip() for x in given.split(",")]
    is_negative = any(isinstance(column, int) and column < 0 for column in columns)
    if len(columns) != 2 or columns[0] == columns[1] or is_negative:
        raise InputError(f"columns must be a source and another column, the target; got {given!r}.")
    return columns


def _places(header: Row | None, columns: list[str | int]) -> tuple[int, int]:
    names = [spelling(field) for field in header.fields] if header else []
    for column in columns:
        if isinstance(column, str) and names.count(spelling(column)) != 1:
            raise unknown("column", column, header.fields if header else ("0", "1"))
    source, target = (x if isinstance(x, int) else names.index(spelling(x)) for x in columns)
    return source, target


def _split_off_header(
    table: Table, hints: Hints, columns: list[str | int] | None, ends: Collection[str]
) -> tuple[Row | None, list[Row]]:
    """The header if there is one, and the rows that are edges."""
    rows = _without_titles(table)
    if hints.header is False or not rows:
        return None, rows
    wanted = {spelling(column) for column in columns or () if isinstance(column, str)}

    def is_header(row: Row) -> bool:
        if wanted:
            return wanted <= _names([row])
        return not row.is_edge and names_directions(row)

    index = next((i for i, row in enumerate(rows[:HEADER_WITHIN]) if is_header(row)), None)
    if hints.header or wanted:
        index = index if wanted and index is not None else 0
    elif index is not None and not _is_surely_header(rows, index, ends):
        index = None
    if index is not None:
        return rows[index], _without_repeats(rows[index], rows[index + 1 :])
    if (commented := _commented_header(table.comments, rows)) is not None:
        return commented, rows
    _require_first_row_to_be_an_edge(rows, ends, may_be_from_pandas=not table.comments)
    return None, rows


def _without_repeats(header: Row, rows: list[Row]) -> list[Row]:
    """Files that were joined repeat their header. Between two vertices, that row is an edge."""
    others = [row for row in rows if row.fields != header.fields]
    return rows if len(_names([header]) & _names(others)) > 1 else others


def _commented_header(comments: Sequence[Row], rows: Sequence[Row]) -> Row | None:
    for comment in reversed(comments):
        if len(comment.fields) == len(rows[0].fields) and names_directions(comment):
            if _names([comment]) & _names(rows):
                raise InputError(
                    f"{comment} could be a header, or an edge that is commented out. Pass "
                    f"header=False (--no-header), and if need be, columns= (--columns)."
                )
            return comment
    return None


def _names(rows: Sequence[Row]) -> set[str]:
    return {spelling(field) for row in rows for field in row.fields if field}


def _without_titles(table: Table) -> list[Row]:
    """Drop opening lines of prose: those that could not be an edge, however it was separated."""
    rows, vertices = table.rows, _names([row for row in table.rows if len(row.fields) == 2])

    is_numbered = bool(vertices) and all(number_in(name) is not None for name in vertices)

    def is_title(row: Row, following: Row) -> bool:
        words, is_blank_below = " ".join(row.fields).split(), following.line > row.line + 1
        if table.separator != " ":
            has_other_shape = len(row.fields) == 1
        elif len(row.fields) > max(3, len(rows[-1].fields)):  # It could be two names with spaces.
            has_other_shape = is_numbered or is_blank_below
        else:
            has_other_shape = len(row.fields) == 1
        has_other_separator = len(words) <= 3 and any(x in row.fields[0] for x in SEPARATORS)
        # Prose may mention a vertex, but a line that is mostly vertices is a broken edge.
        is_mostly_vertices = 3 * sum(spelling(word) in vertices for word in words) > len(words)
        is_vertex = spelling(" ".join(words)) in vertices
        looks_like_data = row.is_edge or has_other_separator or is_mostly_vertices or is_vertex
        return has_other_shape and not looks_like_data

    first = 0
    while first < len(rows) - 1 and is_title(rows[first], rows[first + 1]):
        first += 1
    return rows[first:]


def _is_surely_header(rows: Sequence[Row], index: int, ends: Collection[str]) -> bool:
    """For a row whose words name directions. False if it is surely an edge. A doubt raises."""
    row = rows[index]
    words, is_pair = _names([row]), len(row.fields) == 2
    vertices = _names([other for other in rows if other.fields != row.fields])
    if is_pair and (words - vertices) & {*ends}:
        return False  # The start or the goal is named nowhere else.
    for above in rows[:index]:
        is_prose = any(len(field.split()) > 2 for field in above.fields)
        touches_an_edge = _names([above]) & _names(rows[index:])
        if len(above.fields) == len(row.fields) and (touches_an_edge or not is_prose):
            if words & vertices:
                return False
            raise InputError(
                f"{above} looks like an edge, but is above the header. If it is a title, pass "
                f"skip={row.line - 1} (--skip). {_IF_AN_EDGE}"
            )
    could_be_edge = is_pair or any(re.fullmatch(r"[-+]?[\d.]+", field) for field in row.fields)
    for field in row.fields if could_be_edge else ():
        if spelling(field) in vertices:
            raise InputError(
                f"{row} reads as a header, but {field!r} is also a vertex. If it is a header, pass "
                f"header=True (--header). {_IF_AN_EDGE}"
            )
    return True


def _require_first_row_to_be_an_edge(
    rows: Sequence[Row], ends: Collection[str], may_be_from_pandas: bool
) -> None:
    first, rest = rows[0], rows[1:]
    if first.is_edge or not rest or len(first.fields) < 2:
        return
    own, others = _names([first]), _names(rest)
    numbers = [number for field in first.fields if (number := number_in(field)) is not None]
    if (own - others) & {*ends}:
        return  # The start or the goal is named nowhere else.
    if may_be_from_pandas and _is_unnamed_header(first):
        raise InputError(
            f"{first} is what pandas writes for unnamed columns. If it is that, pass header=True "
            f"and columns=, such as --header --columns 0,1. {_IF_AN_EDGE}"
        )
    if len(numbers) == len(first.fields) == 2:
        _refuse_a_count(first, numbers, len(others), len(rest))
        if all(number_in(name) is not None for name in others):
            return
    elif len(first.fields) > 2:  # Any row may share a weight with it.
        own = {name for name in own if number_in(name) is None}
    if own and not own & (others | {*ends}):
        raise InputError(
            f"{first} touches no other edge, so it may be a title or a header. {_IF_AN_EDGE} If it "
            f"is a title, pass skip={first.line} (--skip). If it is a header, pass header=True "
            f"(--header). {NAME_THE_COLUMNS}"
        )


def _is_unnamed_header(row: Row) -> bool:
    """Whether it has the labels 0 and 1 and no other number but the next few, beside any names."""
    numbers = sorted(int(field) for field in row.fields if field.isdecimal() and len(field) < 3)
    return len(numbers) > 1 and numbers == list(range(len(numbers)))


def _refuse_a_count(first: Row, numbers: list[int], vertices: int, edges: int) -> None:
    if any(one == edges and other >= vertices for one, other in (numbers, numbers[::-1])):
        raise InputError(
            f"{first} could count the vertices and the {edges} edges below it. If it does, pass "
            f"skip={first.line} (--skip). {_IF_AN_EDGE}"
        )


def _require_edge(row: Row, source: int, target: int, width: int | None, has_header: bool) -> None:
    fields = row.fields
    is_too_wide = width is not None and len(fields) > width
    if len(fields) > max(source, target) and fields[source] and fields[target] and not is_too_wide:
        return
    hint = ""
    if is_too_wide and not has_header:
        hint = " For more columns, add a header that names 'source' and 'target'. "
        hint += NAME_THE_COLUMNS
    raise InputError(
        f"Line {row.line}: expected an edge, as a source and a target, but got "
        f"{row.text[:60]!r}.{hint}"
    )


def _refuse_empty_cells(header: Row | None, rows: list[Row]) -> None:
    """Between spaces an empty cell leaves no trace, and shifts the later ones."""
    every_row = rows if header is None else [header, *rows]
    widest = max((len(row.fields) for row in every_row), default=0)
    is_indented = any(row.text.startswith(" ") for row in rows)
    for row in every_row:
        begins_empty = row is header and row.text.startswith(" ") and not is_indented
        if len(row.fields) < widest or (begins_empty and widest > 2):
            raise InputError(
                f"{row} has an empty cell, and spaces do not show which. Separate the columns with "
                "commas or tabs."
            )


def _refuse_comment_in_name(row: Row, source: int, target: int) -> None:
    for name in (row.fields[source], row.fields[target]):
        if has_comment(name):
            raise InputError(
                f"Line {row.line}: {name!r} may be a name, or a name and a comment. Pass "
                "comments=True (--comments) or comments=False (--no-comments)."
            )


def _named(edges: Sequence[tuple[Row, str, str]]) -> list[tuple[Hashable, Hashable]]:
    """The edges under their names, which are numbers if they all can be."""
    spelt: dict[str, str] = {}
    first_row: dict[str, Row] = {}
    for row, *names in edges:
        for name in names:
            first_row.setdefault(name, row)
            if (known := spelt.setdefault(spelling(name), name)) != name:
                raise InputError(
                    f"Line {row.line}: {name!r} and {known!r} differ only in how they are typed. "
                    "Spell them alike if they are one vertex, or rename one."
                )
    words = [name for name in spelt.values() if number_in(name) is None]
    if len(words) < len(spelt) and (gap := next(filter(_NO_VALUE.fullmatch, words), None)):
        line = first_row[gap].line
        raise InputError(f"Line {line}: {gap!r} is a missing value among numbered vertices.")
    read = str if words else number_in
    return [(read(source), read(target)) for _, source, target in edges]
