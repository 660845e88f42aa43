"""Users' graph files: the benchmark's token text, and edge lists as people save them."""

import codecs
import re
from collections.abc import Hashable, Sequence
from pathlib import Path

import networkx as nx

from interp.errors import InputError, InterpError, TooLargeError, require_count
from interp.files import PathLike
from interp.tasks.search.edge_lists import Hints, read_edges
from interp.tasks.search.edge_lists.names import number_in, spelling
from interp.tasks.search.question import Question
from interp.tasks.search.token_text import find_token_text

MAX_FILE_BYTES = 2_000_000
OPENING_BYTES = 2_000
"""How much of a file is looked at to tell its format."""

_THROUGH_NETWORKX = "Read it with networkx, and pass the graph, or save that as an edge list."
_OTHER_FORMATS = (
    (rb"PK\x03\x04", "an xlsx or other zipped spreadsheet", "Save the sheet as CSV."),
    (rb"\xd0\xcf\x11\xe0", "an xls spreadsheet", "Save the sheet as CSV."),
    (rb"\x1f\x8b", "compressed with gzip", "Unpack it first."),
    (rb"<[^\n]*>.*<graphml\b|<graphml\b", "GraphML", _THROUGH_NETWORKX),
    (rb"<[^\n]*>.*<gexf\b|<gexf\b", "GEXF", _THROUGH_NETWORKX),
    (
        rb"(//[^\n]*\s*|/\*.*?\*/\s*)*(strict\s+)?(di)?graph\b[^,;\n]*\s*\{(?!['}])",
        "DOT",
        _THROUGH_NETWORKX,
    ),
    (rb"(Creator [^\n]*\s*)?graph\s*\[", "GML", _THROUGH_NETWORKX),
    (rb"\*(vertices|network)\b", "Pajek", _THROUGH_NETWORKX),
    (rb"%%MatrixMarket", "Matrix Market", _THROUGH_NETWORKX),
    (rb"\{\s*\"|\[\s*[\[{]", "JSON", _THROUGH_NETWORKX),
)
"""How each begins, its name, and what to do."""


def read_question(
    path: PathLike | nx.Graph,
    start: Hashable = None,
    goal: Hashable = None,
    *,
    columns: Sequence[str | int] | None = None,
    header: bool | None = None,
    skip: int = 0,
    comments: bool | None = None,
) -> Question:
    """Read a question from token text, an edge list or a networkx graph.

    What is certain is read. Where a file could mean two graphs, the error names the doubt and the
    option that settles it.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = Path(folder, "roads.csv")
    ...     _ = file.write_text("from,to\\nhome,mall\\nhome,park\\npark,lake")
    ...     read_question(file, start="home", goal="lake").answers
    ('park',)

    Args:
        path: A UTF-8 file, or a networkx graph, whose undirected edges count both ways.
        start: The vertex to start from. It overrides a `Q` in token text.
        goal: The vertex to reach, likewise.
        columns: An edge list's source and target columns, by their names or counted from 0.
        header: Whether its first row names the columns.
        skip: How many lines to ignore at the top.
        comments: Whether a `#` after a space starts a comment, or else is part of a name.

    Returns:
        The question, under the file's own names. They are numbers if every one is a number.
    """
    if isinstance(path, nx.Graph):
        return Question.from_networkx(path, start, goal)
    file = Path(path).expanduser()
    try:
        return parse_graph(_read_text(file), start, goal, Hints(columns, header, skip, comments))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except InterpError as error:
        raise type(error)(f"{file}: {error}") from error


def _read_text(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    _refuse_other_formats(data)
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"It is past the limit of {MAX_FILE_BYTES / 1e6:.0f} MB.")
    return data.decode("utf-8-sig")


def _refuse_other_formats(data: bytes) -> None:
    opening = data[:OPENING_BYTES].removeprefix(codecs.BOM_UTF8).lstrip()
    for pattern, name, remedy in _OTHER_FORMATS:
        if re.match(pattern, opening, re.IGNORECASE | re.DOTALL):
            raise InputError(f"It is {name}, not an edge list. {remedy}")


def parse_graph(
    text: str, start: Hashable = None, goal: Hashable = None, hints: Hints | None = None
) -> Question:
    """The question in a file's text.

    >>> parse_graph("Roads\\nTo;From\\nPark;Home\\n\\nLake;Park\\n", "home", "lake").edges
    (('Home', 'Park'), ('Park', 'Lake'))
    """
    hints = hints or Hints()
    lines = _lines_of(text, hints.skip)
    if token_text := find_token_text(lines):
        return Question.parse(token_text, _as_number(start), _as_number(goal))
    if start is None or goal is None:
        raise InputError("An edge list does not say where to go. Give a start and a goal.")
    edges = read_edges(lines, hints, ends={spelling(start), spelling(goal)})
    names = {spelling(name): name for edge in edges for name in edge}
    return Question(edges, names.get(spelling(start), start), names.get(spelling(goal), goal))


def _lines_of(text: str, skip: int) -> list[str]:
    """The skipped lines are emptied and not dropped, so that the rest keep their numbers."""
    require_count("skip", skip, least=0)
    if "\0" in text:
        raise InputError("It holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    lines = re.split(r"\r\n?|\n", text.replace("\N{NO-BREAK SPACE}", " "))
    return ["" if index < skip else line for index, line in enumerate(lines)]


def _as_number(vertex: Hashable) -> Hashable:
    """Token text has numbers as names, and the command line gives them as text."""
    number = number_in(str(vertex))
    return vertex if number is None else number
