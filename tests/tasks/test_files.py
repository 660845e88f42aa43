import contextlib
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.errors import InputError, InterpError, TooLargeError
from interp.tasks.search.edge_lists import Hints
from interp.tasks.search.files import parse_graph

EDGES = (("Home", "Old Mill"), ("Home", "Park"), ("Park", "Lake"))
PLAIN = "Home,Old Mill\nHome,Park\nPark,Lake\n"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        *(PLAIN.replace(",", separator) for separator in (";", "\t", " | ", " -> ", "→", " , ")),
        'Home "Old Mill"\nHome   Park\nPark Lake',
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", ",,\n\n,\n"),
        "SOURCE,Target\n" + PLAIN,
        "Roads of the county\n\n" + PLAIN,
        "Roads, as of May,\n,\nfrom,to\n" + PLAIN,
        "sep=,\n# a comment, with a comma\n" + PLAIN,
        "id,to,from,km\n1,Old Mill,Home,2\n2,Park,Home,3\n3,Lake,Park,\n",
        PLAIN + "Home,Park\n",
        "```\n" + PLAIN.replace(" ", "\xa0") + "```",
    ],
)
def test_edge_lists_as_people_save_them(tmp_path, text):
    (file := tmp_path / "roads.csv").write_bytes(text.encode())
    question = interp.read_question(file, "home", " LAKE")
    assert (question.edges, question.answers) == (EDGES, ("Park",))


@pytest.mark.parametrize(
    "text",
    [
        "pad ×7 E 1 2E 2 3E 1 4 Q 1 3 P1",
        "e 1 2\ne 2 3\n\ne 1 4\nq 1 3",
        "A question\nE 1 2 E 2 3 E 1 4 Q 1 3 P 1",
        "```\nE 1 2 E 2 3 E 1 4 Q 1 3 P 1\n```\n",
        "E 1 2 E 2 3  # and not E 3 4\nE 1 4\nQ 1 3 # far",
    ],
)
def test_token_text(text):
    assert str(parse_graph(text)) == "E 1 2 E 2 3 E 1 4 Q 1 3 P 1"
    assert parse_graph(text, goal="4").answers == (4,)


@pytest.mark.parametrize(
    "text",
    ["1 2\n2 3\n1 4", "from to\n1 2\n2 3\n1 4", "1.0,2\n2,3.0\n1,4", "1 2 {}\n2 3 {}\n1 4 {}"],
)
def test_numbered_vertices(text):
    assert parse_graph(text, "1", 3).edges == ((1, 2), (2, 3), (1, 4))


def test_numbers_as_a_spreadsheet_formats_them():
    assert parse_graph("from,to\n1E+00,2\n2E+00,1.3E+03", 1, 1300).edges == ((1, 2), (2, 1300))
    assert parse_graph("from to\n1.000 2.000\n2.000 3.000", 1, 3).edges == ((1, 2), (2, 3))
    assert parse_graph("1\t1,300\n1,300\t7\n7\t8", "1", "8").answers == ("1,300",)


def test_a_dash_among_other_signs_is_a_name():
    assert parse_graph("1,-\n-,+\n+,2", "1", "2").answers == ("-",)


def test_names_that_look_like_markers_or_headers():
    assert parse_graph("pad,E\nE,Q\nQ,P", "pad", "P").answers == ("E",)
    assert parse_graph("u,v\nv,w\nu,x", "u", "w", Hints(header=False)).answers == ("v",)
    assert parse_graph("start,end\nend,x", "start", "x").answers == ("end",)


@pytest.mark.parametrize(
    ("text", "start", "goal", "cause"),
    [
        ("a,b\nb\nb,c", "a", "c", "Line 2: expected an edge"),
        ("a\na,b\nb,c", "a", "c", "Line 1: expected an edge"),
        ("a,x,3\nx,c,2\na,b\nb,c", "a", "c", "Line 1: expected an edge"),
        ("a x\na,b\nb,c", "a", "c", "Line 1: expected an edge"),
        ("a,b\n,c", "a", "c", "Line 2"),
        ("a,b,1\nb,c,2", "a", "c", "add a header"),
        ("a,b\nB,c", "a", "c", "Line 2: 'B' and 'b' differ only in how"),
        ("a,b\nb.,c", "a", "c", "Line 2: 'b.' and 'b'"),
        ("a,b\nｂ,c", "a", "c", "Line 2: 'ｂ' and 'b'"),
        ('from,to,km\na,"b\nb",2\na,c,1', "a", "c", "Line 2: its quotes"),
        ("1,2\n2,#N/A\n2,3", "1", "3", "Line 2: '#N/A' is a missing value"),
        ("from,to\n-,-\n1,2", "1", "2", "Line 2: '-' is a missing value"),
        ('1,2\n2,"1,300"\n1300,7', "1", "7", "Line 2: '1,300' and '1300' may or may not"),
        ("2;1\n2;3\n1.000;7", "2", "7", "Line 3: '1.000' and '1' may or may not"),
        ("E 1 2 E 2 3\nQ 1 3 P 1 #2", None, None, "Line 2: cannot read '#2'"),
        ("a,b\nc,b", "a", "c", "cannot be reached"),
        ("a,b", "a", "z", "Unknown goal vertex 'z'"),
        ("a,b", None, None, "Give a start and a goal"),
        ("", "a", "b", "no edges"),
        ("E 1 2\nE 2\nQ 1 2 P 1", None, None, "Line 2: cannot read 'E 2'"),
        ("E 1 2", None, None, "no 'Q start goal'"),
    ],
)
def test_faults_are_named(text, start, goal, cause):
    with pytest.raises(InputError, match=cause):
        parse_graph(text, start, goal)


def test_unreadable_files(tmp_path):
    file = tmp_path / "graph.csv"
    with pytest.raises(InputError, match="No such file"):
        interp.read_question(file)
    file.write_text(PLAIN, encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        interp.read_question(file)
    file.write_bytes(b"a,b\n" * 600_000)
    with pytest.raises(TooLargeError, match="2 MB"):
        interp.read_question(file)


names = st.text(st.sampled_from("xyz é,;\"<>=+-'"), min_size=1, max_size=6).map(lambda s: f"k{s}k")


@given(
    st.lists(names, min_size=2, max_size=8, unique_by=lambda s: " ".join(s.split())),
    st.sampled_from(",;\t"),
)
def test_any_names_survive_a_csv_writer(chain, delimiter):
    edges = tuple(zip(chain, chain[1:], strict=False))  # noqa: RUF007
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("source", "target"), *edges])
    assert parse_graph(out.getvalue(), chain[0], chain[-1]).edges == edges


pieces = st.sampled_from(
    [*'EQP123 ,;\n\t"#×', "pad", "E 1 2", "Q 1 2", "->", "to", "from", "9" * 30]
)


@given(
    st.one_of(st.text(), st.lists(pieces, max_size=25).map("".join)), st.sampled_from([None, "1"])
)
def test_fuzzed_text_is_read_or_refused(text, start):
    with contextlib.suppress(InterpError):
        assert parse_graph(text, start, start and "2").answers


def test_long_numbers_are_not_cut_into_one_vertex():
    first, second = 10**19 + 1, 10**19 + 2
    with pytest.raises(InputError, match="at most 18 digits"):
        parse_graph(f"E 1 {first} E {second} 3 Q 1 3 P 1")
