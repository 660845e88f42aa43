"""From the lines of an edge list to rows of fields."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from interp.errors import InputError
from interp.tasks.search.edge_lists.names import spelling

SEPARATORS = ("\t", ",", ";", "|", "->", "→")
SPACES = " "
"""The separator of a file in which none of the `SEPARATORS` splits the lines."""
SAMPLED_LINES = 200
"""How many lines are looked at to find the separator."""
SHOWN_CHARACTERS = 60

_BLANK = re.compile(r"(?i)[\s,;|\"]*|sep=.\s*|```\w*")
"""An empty row, Excel's `sep=,` line, or a Markdown fence."""
_COMMENT_LINE = re.compile(r"\s*[#%](\s.*|[#%].*)?")
_ATTRIBUTES = re.compile(r"[\s,;|]\{(|['\"].*['\"]: .*)\}\s*$")
"""What networkx writes after each edge, such as `{}` or `{'weight': 2}`."""
_QUOTED_OR_COMMENT = re.compile(r'"[^"]*"|(?P<comment>\s#(?!\d).*|#\s.*)')
"""Quoted text is matched too, so that a `#` inside it is passed over."""


class Row(NamedTuple):
    """One line of the file. Its text, as `str` gives it, is the subject of an error."""

    line: int
    """Counted from 1."""
    text: str
    fields: list[str]
    has_attributes: bool = False
    """Whether networkx's `{…}` follows the fields, which shows that they are an edge."""

    @property
    def width(self) -> int:
        return len(self.fields)

    @property
    def excerpt(self) -> str:
        return self.text[:SHOWN_CHARACTERS]

    def __str__(self) -> str:
        return f"Line {self.line}, {self.text.strip()[:SHOWN_CHARACTERS]!r},"


class Table(NamedTuple):
    """A whole file, before anything is known of what its rows mean."""

    rows: list[Row]
    separator: str
    comments: list[Row]
    """Those above the rows, which is where some programs put the header."""


def names_in(rows: Iterable[Row]) -> set[str]:
    """The spelling of every field of some rows."""
    return {spelling(field) for row in rows for field in row.fields if field}


def read_table(lines: Sequence[str], comments: bool | None) -> Table:
    """The fields of each line that has any. `comments` says whether ` #` ends a line."""
    filled = {number: line for number, line in enumerate(lines, 1) if not _BLANK.fullmatch(line)}
    data = {number: line for number, line in filled.items() if not _COMMENT_LINE.fullmatch(line)}

    separator = _find_separator(list(data.values())[:SAMPLED_LINES])
    if comments is None:
        comments = separator == SPACES  # There, a name has no spaces.
    rows = [_read_row(number, line, separator, comments) for number, line in data.items()]
    rows = [row for row in rows if row.fields]

    first_line = rows[0].line if rows else 0
    above = [_read_comment(number, line) for number, line in filled.items() if number < first_line]
    return Table(rows, separator, above)


def _read_row(number: int, line: str, separator: str, drop_comment: bool) -> Row:
    text, n_attributes = _ATTRIBUTES.subn("", line)
    if drop_comment:
        text = _without_comment(text)
    fields = _split(text, separator)
    if fields is None:
        raise InputError(f"Line {number}: its quotes do not pair up. A name cannot span lines.")
    return Row(number, line, fields, has_attributes=n_attributes > 0)


def _read_comment(number: int, line: str) -> Row:
    """A comment need not use the file's separator, and may begin with a label, as in "Columns:"."""
    _, _, text = line.lstrip("#% \t").rpartition(":")
    separator = next((each for each in SEPARATORS if each in text), SPACES)
    return Row(number, line, _split(text, separator) or [])


def has_comment(text: str) -> bool:
    """Whether it has a `#` beside a space, outside quotes. "Gate #4" does not count."""
    return _without_comment(text) != text


def _without_comment(line: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda match: "" if match["comment"] else match[0], line)


def _find_separator(lines: Sequence[str]) -> str:
    """The one that splits the most lines, or of several, the one that splits them into pairs."""
    lines = [_ATTRIBUTES.sub("", _without_comment(line)) for line in lines]
    widest: dict[str, int] = {}
    lines_split: dict[str, int] = {}
    for separator in SEPARATORS:
        widths = [len(_split(line, separator) or ()) for line in lines]
        widest[separator] = max(widths, default=0)
        lines_split[separator] = len([width for width in widths if width > 1])

    most = max(lines_split.values())
    lines_below_title = max(1, len(lines) - 1)
    if most < lines_below_title / 2:
        return SPACES
    rivals = [separator for separator in SEPARATORS if lines_split[separator] == most]
    if len(rivals) == 1:
        return rivals[0]
    if "\t" in rivals:  # Names often hold commas, and hardly ever tabs.
        return "\t"
    in_pairs = [separator for separator in rivals if widest[separator] == 2]
    if len(in_pairs) != 1:
        raise InputError(
            f"Either {rivals[0]!r} or {rivals[1]!r} could separate its columns. Put quotes around "
            "the names, or separate them with tabs."
        )
    return in_pairs[0]


def _split(line: str, separator: str) -> list[str] | None:
    """A line's fields, without any empty ones at its end. None if its quotes do not pair up."""
    if len(separator) > 1:  # The csv module splits only at one character.
        line = line.replace(separator, "\t")
        separator = "\t"
    line = " ".join(line.split()) if separator == SPACES else line.strip(" ")
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
        fields = [field.strip() for field in next(reader, [])]
    except csv.Error:
        return None
    while fields and not fields[-1]:
        fields.pop()
    return fields
