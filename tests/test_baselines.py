"""A baseline does the same work as the tool that it is timed against."""

import pytest
import torch

import interp
from benchmarks import baselines
from tests.architectures.configs import FEATURES, configured
from tests.architectures.families import random_bridge
from tests.helpers import assert_close, needs_hooked_transformer, random_toks

pytestmark = needs_hooked_transformer
GAP = {"target": 1, "versus": 2}


@torch.no_grad()
@pytest.mark.parametrize("feature", ["Rotary positions", "Grouped keys", "Gated MLPs"])
@pytest.mark.parametrize("tuned", [False, True])
def test_hook_loops(feature, tuned):
    model, pair = configured(FEATURES[feature]), (random_toks(0), random_toks(1))
    offset = model.b_U[1] - model.b_U[2] if tuned else 0
    by = ("layer", "head", "position")
    cells = interp.patch(model, *pair, by=by, denoise=True, **GAP)
    looped = baselines.head_by_position(model, *pair, tuned=tuned) + offset
    assert_close(looped, cells.values.flatten() + cells.baseline, 1e-4)
    edges = interp.patch_edges(model, *pair, **GAP)
    looped = baselines.edges_one_at_a_time(model, *pair, edges.axes["edge"], tuned) + offset
    assert_close(looped, edges.values + edges.baseline, 1e-4)


@torch.no_grad()
def test_textbook_attribution(model, toks):
    theirs, ours = baselines.textbook_attribution(model, toks), interp.dla_by_path(model, toks)
    assert_close(theirs.sum(0), ours.values[:-1].sum(0), 1e-4)
    assert_close(theirs[-1], ours["0.2->1.2"], 1e-4)


@torch.no_grad()
def test_the_loop_on_a_bridge():
    model, pair = random_bridge("Llama"), (random_toks(0), random_toks(1))
    cells = interp.patch(model, *pair, by=("layer", "head", "position"), denoise=True, **GAP)
    looped = baselines.head_by_position(model, *pair, tuned=False)
    assert_close(looped, cells.values.flatten() + cells.baseline, 1e-4)


@torch.no_grad()
def test_brute_force_on_a_part_of_the_additions():
    """47xx + 42xx has long carries, where it errs."""
    part = interp.get_task("addition", train_share=1)
    part.prompt = ["4", "7", *part.prompt[2:5], "4", "2", *part.prompt[7:]]
    model = interp.load_model("addition")
    sums = [f"{a}+{b:04}={a + b}" for a in range(4700, 4800) for b in range(4200, 4300)]
    wrong = baselines.wrong_sums(model, part.dataset(sums).toks)
    proof = interp.verify(model, part, progress=False)
    assert (proof.inputs, proof.failures) == (10_000, wrong.sum()) and proof.failures > 0


@torch.no_grad()
@pytest.mark.parametrize("by", ["head", "neuron"])
@pytest.mark.parametrize("tuned", [False, True])
def test_full_decomposition(by, tuned):
    model, toks = configured({"normalization_type": "LNPre"}), random_toks()
    theirs = baselines.full_decomposition(model, toks, 1, 2, by == "neuron", tuned)
    ours = interp.dla_by_component(model, toks, by=by, position=-1, **GAP)
    assert_close(theirs[7], ours["1.3"], 1e-4)
    assert_close(theirs[8], ours["mlp0.0" if by == "neuron" else "mlp0"], 1e-4)
