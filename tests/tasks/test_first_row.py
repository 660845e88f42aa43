"""Each rule about an edge list's first row decides the example in its own docstring."""

import inspect
import textwrap

import pytest

from interp.errors import InputError
from interp.tasks.search.edge_lists.first_row import RULES, File
from interp.tasks.search.edge_lists.rows import read_table


def verdict(rule, file):
    try:
        reading = rule(file)
    except InputError:
        return "doubt"
    if reading is None:
        return None
    return "edge" if reading.header is None else "header"


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_is_the_first_to_decide_its_example(rule):
    _, example = inspect.getdoc(rule).split("Example:\n")
    table = read_table(textwrap.dedent(example).splitlines(), comments=None)
    file = File(table.rows, table.comments, ends={"a", "c"})
    assert next(each for each in RULES if verdict(each, file)) is rule
    assert rule.__name__.startswith(f"{verdict(rule, file)}_if_")
