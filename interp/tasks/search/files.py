"""Users' graph files: the benchmark's token text, and edge lists as people save them."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Hashable, Sequence
from pathlib import Path

from interp.errors import InputError, InterpError, TooLargeError
from interp.files import PathLike
from interp.tasks.search.question import Question

MAX_FILE_BYTES = 2_000_000
SEPARATORS = ("\t", ",", ";", "|", "->", "→", " ")
SOURCES = {"source", "from", "src", "parent", "tail", "origin", "start", "u", "node1"}
TARGETS = {"target", "to", "dst", "dest", "destination", "child", "head", "end", "v", "node2"}

_TOKEN_LINE = re.compile(r"(?i)^\s*(?:pad\b|E\s+\d+\s+\d+|E\d+\s+\d+\s*[EQ]\s*\d)")
_NO_VALUE = re.compile(r"(?i)nan|n/?a|null|-?inf(inity)?|#[a-z/0]+[!?]?")
Row = tuple[int, list[str]]
"""A line's number and its fields."""


def read_question(path: PathLike, start: Hashable = None, goal: Hashable = None) -> Question:
    """Read token text, or an edge list, which needs `start` and `goal`. Both override a `Q`."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TooLargeError(f"It is past the limit of {MAX_FILE_BYTES / 1e6:.0f} MB.")
        return parse_graph(data.decode("utf-8-sig"), start, goal)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except InterpError as error:
        raise type(error)(f"{file}: {error}") from error


def parse_graph(text: str, start: Hashable = None, goal: Hashable = None) -> Question:
    """The question in a file's text.

    >>> parse_graph("Roads\\nTo;From\\nPark;Home\\n\\nLake;Park\\n", "home", "lake").edges
    (('Home', 'Park'), ('Park', 'Lake'))
    """
    if "\0" in text:
        raise InputError("It holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    lines = re.split(r"\r\n?|\n", text.replace("\xa0", " "))
    if (first := next((i for i, x in enumerate(lines) if _TOKEN_LINE.match(x)), None)) is not None:
        body = [x * (i >= first and not x.lstrip().startswith("#")) for i, x in enumerate(lines)]
        if not any(re.search(r"(?i)\bE\s*\d", x) for x in lines[:first]) and _has_edges(body):
            ends = (end if (n := _number(str(end))) is None else n for end in (start, goal))
            return Question.parse("\n".join(body), *ends)
    edges = _edge_list(lines)
    if start is None or goal is None:
        raise InputError("An edge list does not say where to go. Give a start and a goal.")
    names = {_spelling(name): name for edge in edges for name in edge}
    return Question(edges, names.get(_spelling(start), start), names.get(_spelling(goal), goal))


def _has_edges(lines: Sequence[str]) -> bool:
    """False if `pad` was only the name of a vertex."""
    return any(re.search(r"(?i)E\s*\d+\s+\d", line) for line in lines)


def _spelling(name: Hashable) -> str:
    """Names that agree in this may be one vertex, typed in two ways."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold().rstrip(".")


def _number(name: str) -> int | None:
    match = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0+)?([eE]\+00)?", name.strip())
    return int(match[1]) if match else None


def _split(line: str, separator: str) -> list[str] | None:
    """None if its quotes do not pair up."""
    if len(separator) > 1:
        line, separator = line.replace(separator, "\t"), "\t"
    line = " ".join(line.split()) if separator == " " else line
    try:
        fields = next(
            csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True, strict=True),
            [],
        )
    except csv.Error:
        return None
    fields = [field.strip() for field in fields]
    while fields and fields[-1] in ("", "{}"):  # networkx writes {} after each edge.
        fields.pop()
    return fields


def _rows(lines: Sequence[str]) -> list[Row]:
    """The fields of each line that has any, under the separator that splits the most lines."""
    kept = [
        (number, line)
        for number, line in enumerate(lines, start=1)
        if not re.fullmatch(r"(?i)[\s,;|\"]*|\s*[#%](\s.*|[#%].*)?|sep=.\s*|```\w*", line)
    ]
    sample = kept[:200]

    def splits(separator: str) -> int:
        return sum(len(_split(line, separator) or ()) > 1 for _, line in sample)

    separator = max(SEPARATORS[:-1], key=splits)
    separator = separator if 2 * splits(separator) >= max(1, len(sample) - 1) else " "
    rows = [(number, _split(line, separator)) for number, line in kept]
    if broken := [number for number, fields in rows if fields is None]:
        raise InputError(f"Line {broken[0]}: its quotes do not pair up. A name cannot span lines.")
    return [(number, fields) for number, fields in rows if fields]


def _header(rows: Sequence[Row]) -> tuple[int, int, int] | None:
    """The header's index among the rows, and its source and target columns."""
    for index, (_, fields) in enumerate(rows[:10]):
        words = [re.sub(r"[\W_]|(?<=.)[ _]?(id|name|node|vertex)$", "", f.lower()) for f in fields]
        found = [[i for i, word in enumerate(words) if word in side] for side in (SOURCES, TARGETS)]
        others = {f for i, (_, row) in enumerate(rows) if i != index and row != fields for f in row}
        if all(found) and not {fields[found[0][0]], fields[found[1][0]]} & others:
            return index, found[0][0], found[1][0]
    return None


def _without_title(rows: list[Row]) -> list[Row]:
    """Drop opening lines that are not pairs, or words over numbers, and that name no vertex."""
    names = {_spelling(f) for _, fields in rows[1:] if len(fields) == 2 for f in fields}
    numbered = bool(names) and all(_number(name) is not None for name in names)

    def is_title(row: Row) -> bool:
        fields = row[1]
        if len(fields) == 2:
            return numbered and all(_number(field) is None for field in fields)
        words = re.split(r"[\s,;|]+", fields[0]) if len(fields) == 1 else []
        named = sum(_spelling(word) in names for word in words)
        return (
            bool(names)
            and not {*map(_spelling, fields)} & names
            and 2 * named <= len(words) - named
        )

    return list(itertools.dropwhile(is_title, rows))


def _edge_list(lines: Sequence[str]) -> list[tuple[Hashable, Hashable]]:
    rows, source, target, width = _rows(lines), 0, 1, 2
    if header := _header(rows):
        index, source, target = header
        if earlier := [row for row in rows[:index] if len(row[1]) == len(rows[index][1])]:
            vertices = {field for _, fields in rows[index + 1 :] for field in fields}
            if vertices & {*earlier[0][1]}:
                raise InputError(
                    f"Line {earlier[0][0]} looks like an edge, but is above the header."
                )
        width, rows = len(rows[index][1]), [r for r in rows[index + 1 :] if r[1] != rows[index][1]]
    else:
        rows = _without_title(rows)
    spelt: dict[str, str] = {}
    for number, fields in rows:
        if not max(source, target) < len(fields) <= width or not (
            fields[source] and fields[target]
        ):
            hint = " For more columns, add a header that names 'source' and 'target'."
            raise InputError(
                f"Line {number}: expected an edge, as a source and a target, but got "
                f"{lines[number - 1][:60]!r}.{hint * (len(fields) > width and not header)}"
            )
        for name in (fields[source], fields[target]):
            if (known := spelt.setdefault(_spelling(name), name)) != name:
                raise InputError(
                    f"Line {number}: {name!r} and {known!r} differ only in how they are typed. "
                    "Spell them alike if they are one vertex, or rename one."
                )
    words = [name for name in spelt.values() if _number(name) is None]
    if len(words) < len(spelt) and (gaps := [word for word in words if _NO_VALUE.fullmatch(word)]):
        number = next(
            number for number, fields in rows if gaps[0] in (fields[source], fields[target])
        )
        raise InputError(f"Line {number}: {gaps[0]!r} is a missing value among numbered vertices.")
    read = str if words else _number
    return [(read(fields[source]), read(fields[target])) for _, fields in rows]
