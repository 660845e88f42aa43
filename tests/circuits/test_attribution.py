import numpy as np
import pytest
import torch

import interp
from interp.errors import InputError, LabelError, TooLargeError, UnsupportedError
from interp.models.checkpoints import describe
from tests.helpers import (
    assert_close,
    each_variant,
    hooked_transformer,
    needs_hooked_transformer,
    precision,
    random_model,
    random_toks,
)


def slow_path(model, toks, label):
    """Carry the path's source through d_model, one head at a time, on the raw weights."""
    (_, cache), weights = model.run_with_cache(toks), describe(model)[1]

    def normed(x, name):
        if f"{name}.hook_scale" not in cache or model.cfg.normalization_type is None:
            return x
        x = x - x.mean(-1, keepdim=True) * model.cfg.normalization_type.startswith("LN")
        return x / cache[f"{name}.hook_scale"] * weights.get(f"{name}.w", 1)

    x = cache["blocks.0.hook_resid_pre"]
    for node in label.split("->"):
        if node.startswith("mlp"):
            x = cache[f"blocks.{node[3:]}.hook_mlp_out"]
        elif node != "direct":
            block, head = f"blocks.{node[0]}", int(node[2])
            v = normed(x, f"{block}.ln1") @ weights[f"{block}.attn.W_V"][head]
            x = (
                cache[f"{block}.attn.hook_pattern"][:, head]
                @ v
                @ weights[f"{block}.attn.W_O"][head]
            )
    return normed(x, "ln_final") @ weights["unembed.W_U"]


@each_variant
def test_every_path_and_the_sum(variant):
    model, toks = random_model(variant), random_toks()
    dla = interp.dla_by_path(model, toks)
    assert_close(dla.values.sum(0), model(toks), precision(variant))
    for label in dla.paths[:-1]:
        assert_close(dla[label], slow_path(model, toks, label), precision(variant))


@each_variant
@pytest.mark.parametrize("limit", [{"max_length": 0}, {"max_length": 1}, {"top_k": 4}])
def test_limits_leave_an_exact_remainder(variant, limit):
    model, toks = random_model(variant), random_toks()
    whole, part = interp.dla_by_path(model, toks), interp.dla_by_path(model, toks, **limit)
    assert part.paths[-2:] == ["remainder", "bias"]
    assert_close(part.values.sum(0), model(toks), precision(variant))
    for label in {*part.paths} - {"remainder"}:
        assert_close(part[label], whole[label], precision(variant))


def test_top_k_finds_the_largest_paths(model, toks):
    asked = {"target": "a", "versus": "b", "position": -1}
    whole, top = (interp.dla_by_path(model, toks, top_k=k, **asked) for k in (None, 6))
    largest = sorted(whole.paths[:-1], key=lambda path: -whole[path].abs().mean())
    assert top.values.shape == (8, 24) and set(largest[:4]) <= set(top.paths)


def test_targets_positions_and_means():
    model, toks, others = random_model(), random_toks(), random_toks(1, batch=9)
    whole = interp.dla_by_path(model, toks).values
    narrow = interp.dla_by_path(model, toks, target=[1, 2, 3], versus=0, position=-2)
    assert_close(narrow.values, whole[:, range(3), -2, [1, 2, 3]] - whole[:, :, -2, 0])
    each = interp.dla_by_path(model, toks, target=toks)
    assert_close(each.total, model(toks).gather(2, toks[..., None])[..., 0])
    for given, source in ((True, toks), (others, others)):
        mean = interp.dla_by_path(model, source).values.mean(1, keepdim=True)
        assert_close(interp.dla_by_path(model, toks, subtract_mean=given).values, whole - mean)


@each_variant
def test_a_large_batch_goes_through_block_steps_to_the_same_result(variant, monkeypatch):
    model, toks = random_model(variant), random_toks(batch=40)
    tools = interp.dla_by_path, interp.norm_scales, interp.attention_patterns
    tools += (lambda *given: interp.attention_by_path(*given, f"{model.cfg.n_layers - 1}.0"),)
    own = [tool(model, toks).values for tool in tools]
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 5000)
    for tool, expected in zip(tools, own, strict=True):
        assert_close(tool(model, toks).values, expected, precision(variant))


def test_chunks_change_nothing(monkeypatch):
    model, toks = random_model("mlp"), random_toks(batch=7)
    whole = interp.dla_by_path(model, toks, target=toks, subtract_mean=True).values
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 700)
    assert_close(interp.dla_by_path(model, toks, target=toks, subtract_mean=True).values, whole)


@each_variant
def test_scores_by_path_add_up(variant):
    model, toks = random_model(variant), random_toks()
    layer, cache = model.cfg.n_layers - 1, model.run_with_cache(toks)[1]
    scores = interp.attention_by_path(model, toks, f"{layer}.1")
    total, prefix = scores.values.sum((0, 1)), f"blocks.{layer}.attn.hook_"
    pattern = total.masked_fill(~scores.visible, -torch.inf).softmax(-1)
    assert_close(pattern, cache[prefix + "pattern"][:, 1], max(precision(variant), 1e-6))
    if variant != "rotary":
        q, k = (cache[prefix + side][:, :, 1] for side in "qk")
        assert_close(total, q @ k.mT / 2 * scores.visible, precision(variant))


def test_the_users_ablation_is_part_of_the_model():
    model, toks = random_model(), random_toks()
    model.add_perma_hook(
        "blocks.0.attn.hook_z", lambda z, hook: z.index_fill(2, torch.tensor(1), 0.5)
    )
    dla = interp.dla_by_path(model, toks)
    assert_close(dla.values.sum(0), model(toks))
    assert not dla["0.1->1.0"].any() and dla["hook0"].any()


def test_a_hook_that_cannot_be_followed_is_refused():
    model = random_model()
    model.add_perma_hook("blocks.0.hook_resid_post", lambda x, hook: x.tanh())
    with pytest.raises(UnsupportedError, match=r"hooks at blocks\.0\.hook_"):
        interp.dla_by_path(model, random_toks())


@needs_hooked_transformer
@pytest.mark.parametrize(
    "config",
    [
        {"use_attn_result": True, "use_split_qkv_input": True},
        {"gated_mlp": True, "act_fn": "silu", "normalization_type": "RMS"},
        {"parallel_attn_mlp": True, "positional_embedding_type": "rotary"},
        {"n_key_value_heads": 1},
        {"positional_embedding_type": "shortformer"},
    ],
)
def test_a_users_own_hooked_transformer(config):
    model, toks = hooked_transformer(**config), random_toks()
    assert_close(interp.dla_by_path(model, toks).values.sum(0), model(toks), 1e-5)


@needs_hooked_transformer
def test_a_soft_cap_is_refused():
    with pytest.raises(UnsupportedError, match="soft cap"):
        interp.dla_by_path(hooked_transformer(output_logits_soft_cap=3.0), random_toks())


def test_arenas_values(reference, arena):
    values = np.load(reference / "first_unique_values.npz")
    toks = torch.from_numpy(values["toks"]).long()
    dla, ov = interp.dla_by_path(arena, toks[:16]), interp.full_ov_circuits(arena, toks)
    assert_close(torch.stack([ov[str(path)] for path in values["paths"]]), values["ov"], 1e-4)
    assert_close(torch.stack([dla[str(path)] for path in values["paths"]]), values["dla"], 1e-4)
    assert_close(dla["bias"], values["dla_bias"], 1e-4)


def test_a_classifier_with_no_task(reference):
    model, toks = (
        interp.load_model(reference / "palindrome_classifier.pt", config={}),
        random_toks(),
    )
    assert_close(interp.dla_by_path(model, toks).values.sum(0), model(toks), 1e-5)
    assert interp.full_ov_circuits(model)["0.1->1.0"].shape == (33, 2)


@pytest.mark.parametrize(
    ("toks", "options", "cause"),
    [
        ([[10, 99]], {}, "Token 99"),
        ("a" * 30, {}, "at most 20"),
        ("", {}, "empty"),
        ("?ab", {"position": 3}, "outside"),
        ("?ab", {"versus": "a"}, "needs a target"),
        ("?ab", {"target": "z"}, "Unknown token"),
        ("?ab", {"subtract_mean": True}, "its own mean"),
    ],
)
def test_bad_requests(model, toks, options, cause):
    with pytest.raises(InputError, match=cause):
        interp.dla_by_path(model, toks, **options)


def test_labels(model):
    dla = interp.dla_by_path(model, "?ab")
    assert dla["0.1 → 1.2"].equal(dla["0.1->1.2"])
    with pytest.raises(LabelError, match="Unknown path"):
        dla["1.2->0.1"]


def test_too_many_paths():
    with pytest.raises(TooLargeError, match="top_k"):
        interp.dla_by_path(random_model(n_layers=12), random_toks())
