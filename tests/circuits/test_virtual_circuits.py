import pytest
import torch

import interp
from interp.errors import LabelError, TooLargeError, UnsupportedError
from interp.models.checkpoints import describe
from tests.helpers import assert_close, random_model, random_toks


def test_ov_is_the_product_of_the_raw_weights():
    model, toks = random_model(), random_toks(batch=20)
    (_, cache), w = model.run_with_cache(toks), describe(model)[1]

    def normed(x, name):
        return (
            (x - x.mean(-1, keepdim=True))
            / cache[f"{name}.hook_scale"][:, 1:].mean()
            * w[f"{name}.w"]
        )

    x = w["embed.W_E"]
    for layer, head in ((0, 1), (1, 0)):
        block = f"blocks.{layer}"
        x = normed(x, f"{block}.ln1") @ w[f"{block}.attn.W_V"][head] @ w[f"{block}.attn.W_O"][head]
    circuits, expected = (
        interp.full_ov_circuits(model, toks),
        normed(x, "ln_final") @ w["unembed.W_U"],
    )
    assert_close(circuits["0.1->1.0"], expected)
    assert_close(circuits.top_tokens("0.1->1.0", 3, k=2).values, expected[3].topk(2).values)
    eigenvalues = torch.linalg.eigvals(expected)
    assert_close(
        circuits.copying_score("0.1->1.0"), eigenvalues.sum().real / eigenvalues.abs().sum(), 1e-6
    )


def test_qk_features_add_up_to_the_scores_where_there_is_no_norm():
    model, toks = random_model("no-norm"), random_toks(batch=1)
    circuit, cache = (
        interp.full_qk_circuits(model).factored("0.1").AB,
        model.run_with_cache(toks)[1],
    )
    features = torch.cat([torch.eye(7)[toks[0]], torch.eye(6), torch.ones(6, 1)], 1).double()
    q, k = (cache[f"blocks.0.attn.hook_{side}"][0, :, 1] for side in "qk")
    assert_close(features @ circuit @ features.T, q @ k.T / 2)


def test_qk_composition_and_mask():
    model = random_model("no-norm")
    w, circuits = describe(model)[1], interp.full_qk_circuits(model)
    moved = w["embed.W_E"] @ w["blocks.0.attn.W_V"][1] @ w["blocks.0.attn.W_O"][1]
    W_QK = w["blocks.1.attn.W_Q"][0] @ w["blocks.1.attn.W_K"][0].T / 2
    assert_close(circuits["1.0", "direct", "0.1"][:7, :7], w["embed.W_E"] @ W_QK @ moved.T)
    assert_close(circuits["1.0", "0.1", "direct"][:7, :7], moved @ W_QK @ w["embed.W_E"].T)
    assert circuits["0.0"][7:-1, 7:-1].isinf().equal(torch.ones(6, 6).triu(1).bool())
    with pytest.raises(LabelError, match="Unknown path"):
        circuits["0.0", "direct", "0.1"]


def test_raw_and_folded_weights_give_one_circuit(model):
    raw = interp.load_model("first-unique", fold=False)
    ours, theirs = (interp.full_ov_circuits(m)["0.2->1.1"] for m in (raw, model))
    assert_close(ours - ours.mean(1, keepdim=True), theirs, 1e-4)
    ours, theirs = (interp.full_qk_circuits(m).factored("1.1", key="0.2").AB for m in (raw, model))
    assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("kind", "QKV")
def test_composition_scores(kind):
    model = random_model("no-norm")
    q, k, v, o = (describe(model)[1][f"blocks.1.attn.W_{x}"][0] for x in "QKVO")
    writes = describe(model)[1]["blocks.0.attn.W_V"][1] @ describe(model)[1]["blocks.0.attn.W_O"][1]
    reads, scores = (
        {"Q": q @ k.T, "K": k @ q.T, "V": v @ o}[kind],
        interp.composition_scores(model, kind),
    )
    assert_close(
        scores.at(source="0.1", reader="1.0"),
        (writes @ reads).norm() / writes.norm() / reads.norm(),
        1e-6,
    )
    assert scores.at(source="1.0", reader="0.1").isnan()


def test_rotary_has_no_position_free_circuit():
    with pytest.raises(UnsupportedError, match="rotary"):
        interp.full_qk_circuits(random_model("rotary"))


def test_a_large_vocabulary_stays_factored():
    circuits = interp.full_ov_circuits(
        random_model(d_vocab=30_000, d_vocab_out=30_000), random_toks()
    )
    assert circuits.factored("0.0->1.1").shape == (30_000, 30_000)
    assert len(circuits.top_tokens("0.0", 5).values) == 10
    with pytest.raises(TooLargeError, match="top_tokens"):
        circuits["0.0"]


def test_info_weighted_attention():
    model, toks = random_model(), random_toks()
    cache, W_O = model.run_with_cache(toks)[1], describe(model)[1]["blocks.1.attn.W_O"][0]
    size = (cache["blocks.1.attn.hook_v"][:, :, 0] @ W_O).norm(dim=-1)[:, None]
    expected = cache["blocks.1.attn.hook_pattern"][:, 0] * size / size.amax(-1, keepdim=True)
    assert_close(interp.attention_patterns(model, toks, info_weighted=True)["1.0"], expected)


def test_circuits_are_looked_up_by_label(model):
    ov, qk = interp.full_ov_circuits(model), interp.full_qk_circuits(model)
    assert_close(ov.at(path="0.1->1.2", source="c", output="e"), ov["0.1->1.2"][2, 4], 1e-5)
    assert_close(ov.at(source="c"), ov.stacked().values[:, 2], 1e-5)
    assert_close(ov.at(path="direct", output=4), ov["direct"][:, 4], 1e-5)
    assert (
        qk.at(head="1.2", key_path="0.1", query="c", key="bias")
        == qk["1.2", "direct", "0.1"][2, -1]
    )
    assert qk.at(query="pos 3", key="pos 1")[4] == qk["1.1"][11 + 3, 11 + 1]
