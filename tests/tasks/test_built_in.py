"""The built-in tasks with prompts, and every task's variables, against plain Python."""

import pytest
import torch

import interp
from interp.errors import InputError
from tests.helpers import RunningMax


def rows_of(task, *variables):
    """Each sampled input as a list of ids, with its labels and the values of some variables."""
    data = task.sample(200, seed=3)
    values = [task.variables[name](data).tolist() for name in variables]
    labels = data.labels.where(task.counts(data.toks), -1)
    return zip(data.toks.tolist(), labels.tolist(), *values, strict=True)


def test_addition():
    for toks, labels, carry, sums in rows_of(interp.get_task("addition"), "carry", "column sum"):
        a, b, c = (int("".join(map(str, toks[i : i + 4]))) for i in (0, 5, 10))
        assert max(a, b) < 5000 and a + b == c and (toks[4], toks[9], len(toks)) == (10, 11, 14)
        assert labels == [-1] * 9 + toks[10:] + [-1]
        carries = [int(a % unit + b % unit >= unit) for unit in (1000, 100, 10, 1)]
        assert carry == [0] * 9 + carries + [0]
        assert sums[9:13] == [toks[i] + toks[i + 5] for i in range(4)]


def test_sorted_list():
    for toks, labels, gap, after in rows_of(
        interp.get_task("sorted-list"), "gap", "after separator"
    ):
        values = sorted(toks[:10])
        assert len(set(values)) == 10 and values[-1] <= 50 and toks[10:] == [51, *values]
        assert labels == [-1] * 10 + values + [-1]
        assert gap[10:20] == [b - a for a, b in zip([0, *values], values, strict=False)]
        assert after == [False] * 11 + [True] * 10


def test_modular_addition():
    task = interp.get_task("modular-addition")
    for (a, b, equals), labels, firsts, seconds, sums in rows_of(task, "a", "b", "sum"):
        total = (a + b) % 113
        assert equals == 113 and labels == [-1, -1, total]
        assert (firsts, seconds, sums) == ([a] * 3, [0, b, b], [a, total, total])
    assert (len(task.vocab), len(task.outputs)) == (114, 113)


def test_maximum():
    task = interp.get_task("maximum", values=64, seq_len=20)
    for toks, labels, so_far, leads in rows_of(task, "largest so far", "is largest so far"):
        assert labels == [-1] * 19 + [max(toks)]
        assert so_far == [max(toks[: i + 1]) for i in range(20)]
        assert leads == [a == b for a, b in zip(toks, so_far, strict=True)]


def test_first_unique(task):
    for toks, _, repeated, first in rows_of(task, "repeated", "first occurrence"):
        assert repeated == [token in toks[:i] for i, token in enumerate(toks)]
        assert first == [toks.index(token) for token in toks]


@pytest.mark.parametrize(
    "name", ["first-unique", "search", "addition", "sorted-list", "modular-addition", "maximum"]
)
def test_every_variable_has_a_value_for_each_token(name):
    task = interp.get_task(name)
    toks = task.sample(5).toks
    assert len(task.variables) > 2
    assert {function(toks).shape for function in task.variables.values()} == {toks.shape}


def test_every_task_has_the_token_and_the_position():
    variables = RunningMax().variables
    assert {name: x("315").tolist() for name, x in variables.items()} == {
        "token": [[3, 1, 5]],
        "position": [[0, 1, 2]],
    }
    with pytest.raises(InputError, match=r"'carry'.*token, position"):
        variables["carry"]


def test_a_variable_of_the_wrong_shape_is_named():
    class Faulty(RunningMax):
        @interp.variable
        def one_hot(self, toks):
            return torch.nn.functional.one_hot(toks)

    with pytest.raises(InputError, match="'one hot' must give one value for each token"):
        Faulty().variables["one hot"]("012")


@pytest.mark.parametrize("text", ["12 60 7 33", "12,60,7,33", " 12, 60,\t7  33\n"])
def test_numbers_as_people_type_them(text):
    assert interp.get_task("maximum").encode(text).tolist() == [[12, 60, 7, 33]]


def test_a_number_out_of_range_is_not_read_as_two():
    with pytest.raises(InputError, match="'113'"):
        interp.get_task("modular-addition").dataset("113 =")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("addition", {"digits": 2, "split_seed": 4}),
        ("sorted-list", {"values": 6, "length": 3, "train_share": 0.5}),
        ("modular-addition", {"modulus": 5, "train_prompts": ["1 2 =", "4 0 ="]}),
        ("maximum", {"values": 3, "seq_len": 5, "train_share": 1}),
    ],
)
def test_settings_rebuild_the_task(name, settings):
    task = interp.get_task(name, **settings)
    again = interp.get_task(**task.settings())
    assert again.training.every_input().equal(task.training.every_input())
