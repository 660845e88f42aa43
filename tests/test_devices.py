"""Every tool gives on a GPU what it gives on the CPU. Without CUDA these are skipped."""

import pandas as pd
import pytest
import torch

import interp
from tests.helpers import assert_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
QUIET = {"progress": False}


def pair(task):
    toks = task.sample(12, seed=1).toks
    return toks, toks.roll(1, 0)


def worst(model):
    return interp.find_adversarial(model, budget=1000)[0]


FOR_TRANSFORMERS = {
    "evaluate": lambda model, a, b: interp.evaluate(model),
    "predictions": lambda model, a, b: interp.predictions(model, a),
    "norm_scales": lambda model, a, b: interp.norm_scales(model, a),
    "full_ov_circuits": lambda model, a, b: interp.full_ov_circuits(model),
    "full_qk_circuits": lambda model, a, b: interp.full_qk_circuits(model)["0.0"],
    "composition_scores": lambda model, a, b: interp.composition_scores(model),
    "attention_patterns": lambda model, a, b: interp.attention_patterns(model, a),
    "attention_by_path": lambda model, a, b: interp.attention_by_path(model, a, "1.0"),
    "dla_by_path": lambda model, a, b: interp.dla_by_path(model, a),
    "top paths": lambda model, a, b: interp.dla_by_path(model, a, target=1, position=-1, top_k=5),
    "dla_by_component": lambda model, a, b: interp.dla_by_component(model, a),
    "dla_by_token": lambda model, a, b: interp.dla_by_token(model, a),
    "flow_graph": lambda model, a, b: interp.flow_graph(model, a[:1]),
    "logit_by_layer": lambda model, a, b: interp.logit_by_layer(model, a),
    "probe": lambda model, a, b: interp.probe(model, "position", size=50),
    "project": lambda model, a, b: interp.project(model, "W_E"),
    "spectrum": lambda model, a, b: interp.spectrum(model),
    "each input": lambda model, a, b: interp.patch(model, a, b, by=("layer", "input")),
    "patch": lambda model, a, b: interp.patch(model, a, b, by=("layer", "head", "position")),
    "patch the stream": lambda model, a, b: interp.patch(model, a, b, "resid_pre"),
    "ablate": lambda model, a, b: interp.ablate(model, a),
    "patch_edges": lambda model, a, b: interp.patch_edges(model, a, b),
    "estimates": lambda model, a, b: interp.patch_edges(model, a, b, estimate=True),
    "patch_path": lambda model, a, b: interp.patch_path(model, a, b, "0.0->1.0.k->logits"),
    "find_circuit": lambda model, a, b: interp.find_circuit(model, size=8),
    "head_roles": lambda model, a, b: interp.head_roles(model, size=100),
}
FOR_GRAPHS = {
    "ask": interp.ask,
    "vertex_logits": interp.vertex_logits,
    "drive": interp.drive,
    "evaluate": lambda model, _: interp.evaluate(model, size=20),
}
FOR_PAIR_MODELS = {
    "depth_readout": interp.depth_readout,
    "logit_by_layer": interp.logit_by_layer,
    "witness_tree": interp.witness_tree,
    "ablate": lambda model, question: interp.ablate(model, question, "join", by="layer"),
}


def assert_alike(name, tool, *arguments):
    """In float64, so that rounding tips no choice."""
    here, there = (
        tool(interp.load_model(name, device=device).double(), *arguments)
        for device in ("cpu", "cuda")
    )
    pd.testing.assert_frame_equal(there.to_frame(), here.to_frame(), rtol=1e-4, atol=1e-4)
    assert repr(there) and there.plot().to_json()


@pytest.mark.parametrize("name", ["first-unique", "first-unique-no-self", "addition"])
@pytest.mark.parametrize("tool", FOR_TRANSFORMERS)
def test_transformer_tools(name, tool):
    task = interp.record_of(interp.load_model(name)).task
    assert_alike(name, FOR_TRANSFORMERS[tool], *pair(task))


@pytest.mark.parametrize("name", ["propagator", "or-join", "search-transformer"])
@pytest.mark.parametrize("tool", FOR_GRAPHS)
def test_graph_tools(name, tool, question):
    assert_alike(name, FOR_GRAPHS[tool], question)


@pytest.mark.parametrize("tool", FOR_PAIR_MODELS)
def test_pair_model_tools(tool, question):
    assert_alike("or-join", FOR_PAIR_MODELS[tool], question)


def test_walks(question):
    assert_alike("propagator", interp.walk_attribution, question)


def test_completions():
    assert_alike("addition", interp.complete, ["2764+1504=", "0999+0001="])


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("first-unique", {"max_len": 6}),
        ("modular-addition", {}),
        ("addition", {"toks": interp.get_task("addition").sample(5000), "greedy": True}),
    ],
)
def test_verify(name, choices):
    here, there = (
        interp.verify(interp.load_model(name, device=device), **choices, **QUIET)
        for device in ("cpu", "cuda")
    )
    assert (there.inputs, there.failures) == (here.inputs, here.failures)
    assert there.smallest_margin == pytest.approx(here.smallest_margin, abs=1e-3)


@pytest.mark.parametrize("name", ["first-unique", "addition", "search-transformer"])
def test_a_failure_on_the_gpu_is_one_on_the_cpu(name):
    model = interp.load_model(name, device="cuda")
    small = interp.shrink(model, worst(model))
    assert interp.evaluate(interp.load_model(name), data=small.toks).sequence_accuracy == 0
    assert interp.explain_failure(model, small).plot().to_json()


@pytest.mark.parametrize("name", ["first-unique", "modular-addition", "propagator"])
def test_training_and_saving(name, tmp_path):
    here, there = (
        interp.train(name, steps=3, optimizer="sgd", device=x, run_dir=tmp_path / x, **QUIET)
        for x in ("cpu", "cuda")
    )
    assert next(there.parameters()).is_cuda
    again = interp.load_model(interp.save_model(there, tmp_path / "model.safetensors"))
    toks = interp.record_of(here).task.sample(4).toks
    assert_close(again(toks).softmax(-1), here(toks).softmax(-1), 1e-3)


def test_hardening():
    model = interp.load_model("first-unique", device="cuda")
    hardened = interp.harden(model, rounds=1, steps=5, budget=300, **QUIET).model
    assert hardened is not model and next(hardened.parameters()).is_cuda


@pytest.mark.parametrize("name", ["first-unique", "addition", "propagator", "search-transformer"])
def test_a_report_lacks_nothing(name, tmp_path):
    page = interp.report(interp.load_model(name, device="cuda"), tmp_path / "report.html")
    assert "Not shown" not in page.read_text()
