"""A copy counts as the same model if it only rounds differently, and not if it lost a feature."""

import pytest
import torch

import interp
from interp.models.copies import same_predictions
from interp.models.family import family_of
from interp.models.precision import largest, tolerance
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import build_transformer
from tests.architectures.configs import BASE, random_state
from tests.architectures.families import random_bridge
from tests.architectures.hook_loops import at
from tests.helpers import assert_close, random_toks

LONG = {"n_ctx": 64}
HUGE = 10_000.0


def with_key_bias(factor, **changes):
    """A key's bias adds the same to all of a query's scores, so it changes only their rounding."""
    weights = random_state(LONG)
    for name in weights:
        if name.endswith("b_K"):
            weights[name] = factor * weights[name]
    return family_of(build_transformer(Architecture(**BASE | LONG | changes), weights))


def test_a_copy_that_only_rounds_differently_is_the_same():
    original, copy = with_key_bias(HUGE), with_key_bias(-HUGE)
    toks = original.probe_tokens()
    theirs, ours = (each.run(toks).logits.log_softmax(-1) for each in (original, copy))
    assert largest(ours - theirs) > 2 * tolerance(torch.float32) * largest(theirs)
    assert same_predictions(original, copy)


@pytest.mark.parametrize("factor", [1.0, HUGE], ids=["usual scores", "huge scores"])
@pytest.mark.parametrize("lost", [{"eps": 3e-4}, {"attn_scale": 2.004}], ids=str)
def test_a_copy_that_lost_a_small_feature_is_not(factor, lost):
    assert not same_predictions(with_key_bias(factor, **lost), with_key_bias(factor))


@pytest.mark.parametrize("by_layer", [False, True])
def test_a_gpt2_bridge_scales_attention_whatever_its_config_says(by_layer, tmp_path):
    flags = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": by_layer}
    model, toks = random_bridge("GPT-2", **flags), random_toks()
    scores = interp.attention_by_path(model, toks, "1.2")
    pattern = scores.values.sum((0, 1)).masked_fill(~scores.visible, -torch.inf).softmax(-1)
    assert_close(pattern, at(model, toks, "blocks.1.attn.hook_pattern")[:, 2], 1e-5)
    copy = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"), fold=False)
    assert_close(copy(toks), model(toks), 1e-5)
