"""`task=` in the tools for graph search, and what other packages read from those tools."""

import pytest
import torch

import interp
from interp.errors import InputError, LabelError
from interp.models.records import update_record
from interp.models.splits import split_logit
from tests.helpers import assert_close

FORK = "E 1 2 E 2 3 E 1 4 Q 1 3 P 1"
TOOLS = {
    "vertex_logits": [FORK],
    "ask": [FORK],
    "drive": [FORK],
    "depth_readout": [FORK],
    "logit_by_layer": [FORK],
    "walk_attribution": [FORK],
    "witness_tree": [FORK],
    "join_by_middle": [FORK, 0, 1, 3],
    "comb_experiment": [],
}


@pytest.mark.parametrize("name", TOOLS)
def test_a_task_that_does_not_fit_is_refused(propagator, name):
    with pytest.raises(InputError, match="not first-unique"):
        getattr(interp, name)(propagator, *TOOLS[name], task="first-unique")


def test_a_task_reads_the_question_for_a_transformer_that_records_none():
    model = interp.load_model("search-transformer")
    task = interp.record_of(model).task
    route = interp.drive(model, FORK)
    update_record(model, task=None)
    with pytest.raises(InputError, match="does not answer search"):
        interp.ask(model, FORK)
    assert interp.drive(model, FORK, task=task).steps == route.steps
    assert interp.record_of(model).task is None


def test_walks_name_the_vertices_and_the_models_answer(propagator):
    roads = [("home", "mall"), ("home", "park"), ("park", "lake")]
    found = interp.walk_attribution(
        propagator, interp.Question(roads, "home", "lake"), target="mall"
    )
    assert found.vertices == found.gates.axes["u"] == ["home", "mall", "park", "lake"]
    assert found.answer == "park"


def test_a_pair_models_logit_difference_is_split_for_each_question():
    model = interp.load_model("or-join")
    questions = [FORK, "E 4 2 E 4 7 E 7 5 E 5 6 Q 4 6 P 4"]
    toks = torch.cat([interp.Question.parse(text).tokens(9) for text in questions])
    family = interp.Family.of(model)

    split = split_logit(family, toks, 2, 4, toks.shape[1] - 1)

    logits = model(toks)
    assert list(split.axes) == ["term", "batch"]
    assert_close(split.values.sum(0), logits[:, 2] - logits[:, 4], 1e-4)
    assert split.at(batch=1).equal(interp.logit_by_layer(model, toks[1], 2, 4).values)
    with pytest.raises(LabelError, match="vertex 3"):
        split_logit(family, toks, 3, 4, toks.shape[1] - 1)


def test_no_vertex_is_left_to_be_the_rival(propagator):
    with pytest.raises(InputError, match="Name one as versus"):
        interp.walk_attribution(propagator, "E 1 2 Q 1 2 P 1", target=1)
