"""Edge lists as people save them. What is certain is read, and a doubt names its option.

`rows` splits the lines into fields, `first_row` decides where the edges begin, `columns` finds
the source and the target, and `names` says which fields are the same vertex.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from interp.errors import InputError
from interp.tasks.search.edge_lists.columns import (
    NAME_THE_COLUMNS,
    EdgeColumns,
    given_columns,
    inferred_columns,
    read_column_choice,
)
from interp.tasks.search.edge_lists.first_row import split_off_header
from interp.tasks.search.edge_lists.names import vertex_names
from interp.tasks.search.edge_lists.rows import SPACES, Row, has_comment, read_table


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
    choice = read_column_choice(hints.columns)
    column_names = [column for column in choice if isinstance(column, str)]
    header, rows = split_off_header(table, ends, hints.header, column_names)
    columns = given_columns(header, choice) if choice else inferred_columns(header, rows, ends)

    first_lines: dict[str, int] = {}
    for row in rows:
        _require_edge(row, columns, header, may_have_more_columns=bool(choice))
        if hints.comments is None and table.separator != SPACES:
            _refuse_comment_in_name(row, columns)
        for field in columns.pick(row):
            first_lines.setdefault(field, row.line)
    if table.separator == SPACES:
        _refuse_empty_cells(header, rows)

    names = vertex_names(first_lines)
    return [(names[source], names[target]) for source, target in map(columns.pick, rows)]


def _require_edge(
    row: Row, columns: EdgeColumns, header: Row | None, may_have_more_columns: bool
) -> None:
    """A row has both its vertices, and no more fields than can be accounted for."""
    advice = ""
    if header is not None:
        is_too_wide = row.width > header.width
    else:
        is_too_wide = row.width > 2 and not may_have_more_columns
        if is_too_wide:
            advice = " For more columns, add a header that names 'source' and 'target'. "
            advice += NAME_THE_COLUMNS
    has_both_vertices = row.width > max(columns) and all(columns.pick(row))
    if is_too_wide or not has_both_vertices:
        raise InputError(
            f"Line {row.line}: expected an edge, as a source and a target, but got "
            f"{row.excerpt!r}.{advice}"
        )


def _refuse_comment_in_name(row: Row, columns: EdgeColumns) -> None:
    if not has_comment(row.text):  # A `#` between quotes is surely part of the name.
        return
    for name in columns.pick(row):
        if has_comment(name):
            raise InputError(
                f"Line {row.line}: {name!r} may be a name, or a name and a comment. Pass "
                "comments=True (--comments) or comments=False (--no-comments)."
            )


def _refuse_empty_cells(header: Row | None, rows: list[Row]) -> None:
    """Between spaces an empty cell leaves no trace, and shifts the later ones."""
    every_row = rows if header is None else [header, *rows]
    widest = max((row.width for row in every_row), default=0)
    edges_are_indented = any(row.text.startswith(" ") for row in rows)
    for row in every_row:
        begins_empty = row is header and row.text.startswith(" ") and not edges_are_indented
        if row.width < widest or (begins_empty and widest > 2):
            raise InputError(
                f"{row} has an empty cell, and spaces do not show which. Separate the columns with "
                "commas or tabs."
            )
