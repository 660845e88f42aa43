"""An edge list is read as the graph that was written, or refused with the cause."""

import csv
import random
import zipfile

import networkx as nx
import pandas as pd
import pytest

import interp
from interp.errors import InputError

ROADS = (("a", "b"), ("b", "c"), ("a", "d"), ("c", "e"))
NUMBERED = ((0, 2), (2, 3), (0, 4), (3, 1))


@pytest.fixture
def read(tmp_path):
    def call(text, start="a", goal="e", **options):
        (file := tmp_path / "graph.csv").write_text(text)
        return interp.read_question(file, start, goal, **options).edges

    return call


def lines(edges, form="{0},{1}"):
    return "".join(form.format(*edge) + "\n" for edge in edges)


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("To City,From City", "{1},{0}"),
        ("From City,To City,km,Remarks", "{0},{1},3,steep"),
        ("to_station,from_station", "{1},{0}"),
        ("ToNodeId\tFromNodeId", "{1}\t{0}"),
        ("head,relation,tail", "{0},near,{1}"),
        (",target,source", "7,{1},{0}"),
        ("start,end,from,to", "9,17,{0},{1}"),
        ("# target source", "{1} {0}"),
        ("# Columns: target source\n# exported 2024", "{1},{0}"),
        ("# Roads of the county", "{0} {1} # scenic"),
        ("", "{0} {1} {{'weight': 2, 'name': 'x y'}}"),
    ],
)
def test_what_is_certain_is_read(read, header, form):
    assert read(f"{header}\n{lines(ROADS, form)}") == ROADS


WITH_SOURCE = (*ROADS, ("e", "source"))


@pytest.mark.parametrize(
    ("first", "form", "edges", "advice", "options"),
    [
        ("source,target", "{0},{1}", WITH_SOURCE, "header=True", {"header": True}),
        ("callee,caller", "{1},{0}", ROADS, "columns=", {"columns": ("caller", "callee")}),
        ("", "{0},{1}", (("x", "y"), *ROADS), "header=False", {"header": False}),
        ("County roads", "{0} {1}", ROADS, "skip=1", {"skip": 1}),
        ("tail,head", "{0},{1}", ROADS, "either way", {"columns": "tail,head"}),
        ("x,y,valid_from,valid_to", "{0},{1},1,2", ROADS, "columns=", {"columns": "x,y"}),
        ("", "{0} {1} 0.5", ROADS, "columns=", {"columns": (0, 1)}),
        ("", "{0},{1} # scenic", ROADS, "comments=True", {"comments": True}),
        ("5 4", "{0} {1}", NUMBERED, "skip=1", {"skip": 1}),
        ("0,1", "{0},{1}", NUMBERED, "header=True", {"header": True, "columns": (0, 1)}),
        ("0 1", "{0} {1}", NUMBERED, "header=True", {"header": True, "columns": (0, 1)}),
        (
            "# target,source",
            "{1},{0}",
            WITH_SOURCE,
            "commented out",
            {"header": False, "columns": (1, 0)},
        ),
        ("", "{0} {1}", (("x", "y"), ("u", "v"), *ROADS), "above the header", {"header": False}),
        ("New York Los Angeles", "{0} {1}", ROADS, "skip=1", {"skip": 1}),
        ("", "{0},{1}# scenic", ROADS, "comments=True", {"comments": True}),
        ("x,y", "{0},{1}", NUMBERED, "header=False", {"skip": 1}),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(read, first, form, edges, advice, options):
    text, ends = f"{first}\n{lines(edges, form)}", (0, 1) if edges is NUMBERED else ("a", "e")
    with pytest.raises(InputError, match=advice):
        read(text, *ends)
    assert read(text, *ends, **options) == edges


def test_naming_the_columns_does_not_hide_a_doubt(read):
    for first, form, columns in (("0,1,2", "{0},{1},5", (0, 1)), (",0,1", "7,{0},{1}", (1, 2))):
        with pytest.raises(InputError, match="unnamed columns"):
            read(f"{first}\n{lines(ROADS, form)}", columns=columns)


def test_an_empty_cell_between_spaces(read):
    with pytest.raises(InputError, match=r"Line 3.*empty cell"):
        read("source w target km\n1 1 2 7\n2  3 8\n1 2 4 9", 1, 3)


def test_an_edge_that_is_spelt_like_the_header(read):
    text = "source,target\nsource,a\na,target\nsource,target"
    assert len(read(text, "source", "a", header=True)) == 3


def test_numbers_as_numpy_writes_them(read):
    assert read(lines([(9, 10), (10, 250)], "{0:.18e} {1:.18e}"), 9, 250) == ((9, 10), (10, 250))
    assert read("0 1\n1 2", 0, 2) == ((0, 1), (1, 2))


def test_a_name_may_hold_a_hash(read):
    assert read('a,Gate #4\nGate #4,"No # 5"\n"No # 5",e')[1] == ("Gate #4", "No # 5")
    assert read("a,x # y\nx # y,e", comments=False)[0] == ("a", "x # y")


HEADERS = [
    *(("source", "target"), ("From City", "To City"), ("src_id", "dst_id"), ("u", "v"), (0, 1)),
    *(("caller", "callee"), ("head", "tail"), ("tail", "head"), ("start", "end"), ("Von", "Nach")),
    *(("origin", "destination"), ("node", "next node"), ("parent", "child"), ("before", "after")),
]
EXTRAS = {"weight": 1.5, "id": 3, "label": "x y", "start time": 9, "end time": 17, "note": ""}
NAMES = [
    list(range(12)),
    list(range(1, 13)),
    list("abcdefgpqxyz"),
    ["Old Mill", "Paris, TX", "source", "target", "to", "E", "x;y", "Gate #4", 'say "hi"', "k"],
]


def write_somehow(rng, graph, file):
    """Returns whether the file says plainly which way its edges run."""
    if (writer := rng.choice(["networkx", "pandas", "pandas", "spreadsheet"])) == "networkx":
        data = rng.choice([True, False, ["weight"]])
        nx.write_edgelist(graph, file, data=data, delimiter=rng.choice(" \t,"))
        return False
    header, extras = rng.choice(HEADERS), dict(rng.sample(sorted(EXTRAS.items()), rng.randrange(4)))
    frame = pd.DataFrame(graph.edges, columns=header).assign(**extras)
    frame = frame[rng.sample(list(frame.columns), frame.shape[1])]
    separator = rng.choice(",;\t " if writer == "pandas" else ",;")
    if writer == "pandas":
        frame.to_csv(file, index=rng.random() < 0.3, sep=separator)
    else:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        options = {"encoding": "utf-8-sig", "lineterminator": "\r\n", "quoting": quoting}
        frame.to_csv(file, index=False, sep=separator, **options)
    return header in HEADERS[:1] and separator != " " and not {*header} & {*graph}


def test_random_graphs_from_networkx_pandas_and_spreadsheets(tmp_path):
    file, read_back = tmp_path / "graph.txt", 0
    for seed in range(600):
        rng = random.Random(seed)
        names = rng.sample(rng.choice(NAMES), rng.randint(3, 9))
        edges = [tuple(names[:2]), *(tuple(rng.sample(names, 2)) for _ in range(rng.randint(1, 8)))]
        graph = nx.DiGraph(rng.sample(edges, len(edges)))
        nx.set_edge_attributes(graph, 2, "weight")
        is_plain = write_somehow(rng, graph, file)
        try:
            question = interp.read_question(file, *names[:2])
        except InputError as error:
            assert not is_plain and "cannot be reached" not in str(error), (seed, error)
        else:
            assert {*question.edges} == {*graph.edges}, (seed, file.read_text())
            read_back += 1
    assert read_back > 200


def test_a_networkx_graph(propagator):
    grid = nx.grid_2d_graph(2, 2)
    question = interp.read_question(grid, (0, 0), (1, 1))
    assert question == interp.Question(grid, (0, 0), (1, 1)) and len(question.edges) == 8
    assert interp.predict(propagator, nx.DiGraph(ROADS, start="a", goal="e")) == "b"
    with pytest.raises(InputError, match="Give a start and a goal"):
        interp.predict(propagator, nx.DiGraph(ROADS))


def write_xlsx(graph, file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("GraphML", nx.write_graphml),
        ("GEXF", nx.write_gexf),
        ("GML", nx.write_gml),
        ("Pajek", nx.write_pajek),
        ("xlsx", write_xlsx),
        ("DOT", lambda graph, file: file.write_text("strict digraph G {\na -> b;\nb -> e;\n}")),
        ("JSON", lambda graph, file: file.write_text('[["a", "b"],\n["b", "e"]]')),
    ],
)
def test_other_formats_are_named(tmp_path, name, write):
    write(nx.DiGraph(ROADS), file := tmp_path / "graph")
    with pytest.raises(InputError, match=f"It is (an )?{name}"):
        interp.read_question(file, "a", "e")
