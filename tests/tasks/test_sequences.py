import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.errors import InputError, TooLargeError
from tests.helpers import RunningMax, slow_first_unique


@given(st.text("abcd", min_size=1, max_size=30))
def test_labels_match_counting(text):
    labels = interp.get_task("first-unique", letters="abcd").dataset(text).str_tok_labels[0]
    assert labels == [slow_first_unique(text[:n]) for n in range(len(text) + 1)]


def test_dataset_is_arenas():
    data = interp.UniqueCharDataset(2, list("abc"), 6, 42)
    assert ["".join(x) for x in data.str_toks] == ["?acbba", "?cbcbc"]
    assert ["".join(x) for x in data.str_tok_labels] == ["?aaaac", "?ccb??"]
    assert (len(data), data.vocab) == (2, ["a", "b", "c", "?"])
    assert data[1:][1].equal(data.labels[1:])


def test_sample_is_the_reference(reference, task):
    values, data = np.load(reference / "first_unique_values.npz"), task.sample(1000, seed=42)
    assert (data.toks.numpy() == values["toks"]).all()
    assert (data.labels.numpy() == values["labels"]).all()


def test_sampling_leaves_global_randomness_alone(task):
    state = torch.get_rng_state()
    assert task.sample(5, seed=3).toks.equal(task.sample(5, seed=3).toks)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "given", ["?ab", "ab", "? a b", ["?ab"], [10, 0, 1], np.array([[10, 0, 1]])]
)
def test_natural_inputs(task, given):
    assert task.dataset(given).toks.tolist() == [[10, 0, 1]]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ("?az", "Unknown token 'z'"),
        ("?a?", "nowhere else"),
        ([10, 11], "out of range"),
        ([1.5], "integers"),
        (["?a", "?ab"], "one length"),
        (None, "NoneType"),
    ],
)
def test_bad_inputs(task, given, cause):
    with pytest.raises(InputError, match=cause):
        task.dataset(given)


def test_edits_stay_valid_and_change_things(task, toks):
    edited = task.edit(toks, torch.Generator().manual_seed(0))
    task.check(edited)
    assert (edited != toks).any(1).float().mean() > 0.7


def test_a_wrong_label_function_is_named():
    class Broken(RunningMax):
        def label(self, toks):
            return toks + 7

    with pytest.raises(InputError, match="has 7 outputs"):
        Broken().answers(Broken().sample(2).toks)


def test_oversized_sample_is_refused(task):
    with pytest.raises(TooLargeError, match="smaller size"):
        task.sample(10**12)


def test_predict_gives_the_last_answer(model):
    for text in ("?abac", "?aabb", "?jihgji"):
        assert interp.predict(model, text) == slow_first_unique(text)
    with pytest.raises(InputError, match="one input, got 2"):
        interp.predict(model, ["?ab", "?ba"])
