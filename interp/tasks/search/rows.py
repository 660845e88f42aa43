"""From the lines of an edge list to rows of fields."""

import csv
import re
import unicodedata
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import NamedTuple

from interp.errors import InputError

SEPARATORS = ("\t", ",", ";", "|", "->", "→")
"""Spaces separate the fields only if none of these does."""
SAMPLED_LINES = 200

_BLANK = re.compile(r"(?i)[\s,;|\"]*|sep=.\s*|```\w*")
_COMMENT = re.compile(r"\s*[#%](\s.*|[#%].*)?")
_ATTRIBUTES = re.compile(r"[\s,;|]\{(|['\"].*['\"]: .*)\}\s*$")
"""What networkx writes after each edge."""
_QUOTED_OR_COMMENT = re.compile(r'"[^"]*"|(\s#(?!\d).*|#\s.*)')


class Row(NamedTuple):
    line: int
    text: str
    fields: list[str]
    is_edge: bool = False
    """True if its form says so, and not only its place."""

    def __str__(self) -> str:
        return f"Line {self.line}, {self.text.strip()[:60]!r},"


class Table(NamedTuple):
    rows: list[Row]
    separator: str
    comments: list[Row]
    """Those above the rows, which is where some programs put the header."""


def spelling(name: Hashable) -> str:
    """Names that agree in this may be one vertex, typed in two ways."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold().rstrip(".")


def number_in(name: str) -> int | None:
    """The whole number that a name is, also as numpy or a spreadsheet writes it."""
    match = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0+|\.[0-9]+[eE]\+[01][0-9])?", name.strip())
    if match is None:
        return None
    value = Decimal(match[0])
    return int(value) if value == int(value) else None


def read_table(lines: Sequence[str], comments: bool | None) -> Table:
    """The fields of each line that has any. `comments` says whether ` #` ends a line."""
    numbered = [(number, x) for number, x in enumerate(lines, start=1) if not _BLANK.fullmatch(x)]
    kept = [(number, line) for number, line in numbered if not _COMMENT.fullmatch(line)]
    separator = _separator(
        [_ATTRIBUTES.sub("", _without_comment(x)) for _, x in kept[:SAMPLED_LINES]]
    )
    rows = []
    for number, line in kept:
        text, has_attributes = _ATTRIBUTES.subn("", line)
        if comments or (comments is None and separator == " "):  # There, a name has no spaces.
            text = _without_comment(text)
        if (fields := split(text, separator)) is None:
            raise InputError(f"Line {number}: its quotes do not pair up. A name cannot span lines.")
        if fields:
            rows.append(Row(number, line, fields, bool(has_attributes)))
    above = [(number, line) for number, line in numbered if rows and number < rows[0].line]
    return Table(rows, separator, [Row(number, x, _comment_fields(x)) for number, x in above])


def _comment_fields(line: str) -> list[str]:
    """A comment need not use the file's separator, and may begin with a label, as in "Columns:"."""
    text = line.lstrip("#% \t").rpartition(":")[2]
    separator = next((each for each in SEPARATORS if each in text), " ")
    return split(text, separator) or []


def has_comment(text: str) -> bool:
    return _without_comment(text) != text


def _without_comment(line: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda match: "" if match[1] else match[0], line)


def _separator(lines: Sequence[str]) -> str:
    """The one that splits the most lines, or of several, the one that splits them into pairs."""
    widths = {each: [len(split(line, each) or ()) for line in lines] for each in SEPARATORS}
    splits = {each: sum(width > 1 for width in found) for each, found in widths.items()}
    most = max(splits.values())
    if 2 * most < max(1, len(lines) - 1):
        return " "
    rivals = [each for each in SEPARATORS if splits[each] == most]
    if len(rivals) == 1 or rivals[0] == "\t":
        return rivals[0]
    in_pairs = [each for each in rivals if max(widths[each]) == 2]
    if len(in_pairs) != 1:
        raise InputError(
            f"Either {rivals[0]!r} or {rivals[1]!r} could separate its columns. Put quotes around "
            "the names, or separate them with tabs."
        )
    return in_pairs[0]


def split(line: str, separator: str) -> list[str] | None:
    """A line's fields, or None if its quotes do not pair up."""
    if len(separator) > 1:
        line, separator = line.replace(separator, "\t"), "\t"
    line = " ".join(line.split()) if separator == " " else line.strip(" ")
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
        fields = [field.strip() for field in next(reader, [])]
    except csv.Error:
        return None
    while fields and not fields[-1]:
        fields.pop()
    return fields
