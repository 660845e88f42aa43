"""Real models with rotary positions, parallel blocks, grouped keys and gated MLPs."""

import pytest
import torch

import interp
from interp.models.family import family_of
from interp.models.readout import Readout
from interp.models.reruns import rerunner
from tests.architectures.hook_loops import Case, at, edge_edits, put
from tests.helpers import assert_close, load_bridge, takes_fast_pass

pytestmark = pytest.mark.gpt2
CLEAN = [
    "When Mary and John went to the store, John gave a drink to",
    "Then Tom gave Ann a book. Ann thanked",
]
CORRUPT = [
    "When Mary and John went to the store, Mary gave a drink to",
    "Then Ann gave Tom a book. Tom thanked",
]


@pytest.mark.parametrize("name", ["EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_against_hook_loops(name):
    model = load_bridge(name)
    clean, corrupt = ([model.to_tokens(x)[0].tolist() for x in side] for side in (CLEAN, CORRUPT))
    case, gap = Case(model, model, clean, corrupt, precision=1e-3), {"target": 1, "versus": 2}
    toks, start_rerun = torch.tensor(clean[:1]), rerunner(family_of(model), (), 20)
    assert takes_fast_pass(model)
    assert start_rerun(toks, Readout(position=3)).is_fast

    site = "blocks.2.attn.hook_k"
    keys = interp.patch(model, model.to_tokens(CLEAN), CORRUPT, site, by="head", **gap)
    index = ..., 1, slice(None)
    case.close(keys[1], case.mean_change(lambda a, b: {site: put(index, at(model, b, site))}))

    named = ["embed->0.1.k", "mlp0->2.3.q", "1.2->3.2.v", "0.1->mlp1", "3.0->logits", "embed->mlp0"]
    effects = interp.patch_edges(model, CLEAN, CORRUPT, named, **gap)
    for edge in named:
        case.close(effects[edge], case.mean_change(lambda a, b, e=edge: edge_edits(case, a, b, e)))
    assert effects.values.abs().max() > 0.01
    assert interp.patch_edges(model, CLEAN, CLEAN, named, **gap).values.abs().max() < 1e-3

    scores = interp.attention_by_path(model, CLEAN[0], "2.3", max_length=1)
    pattern = scores.values.sum((0, 1)).masked_fill(~scores.visible, -torch.inf).softmax(-1)
    assert_close(pattern, at(model, toks, "blocks.2.attn.hook_pattern")[:, 3], 5e-3)

    dla = interp.dla_by_path(model, CLEAN, position=-1, top_k=10, **gap)
    own = torch.stack([model(text)[0, -1, 1] - model(text)[0, -1, 2] for text in CLEAN])
    case.close(dla.values.sum(0), own)


def test_large_scores_do_not_stop_a_model_from_being_saved(tmp_path):
    model = load_bridge("EleutherAI/pythia-14m")
    copy = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"), fold=False)
    toks = model.to_tokens(CLEAN[0])
    assert_close(copy(toks), model(toks), 1e-3)
