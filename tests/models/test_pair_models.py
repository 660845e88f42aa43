import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import interp
from interp import PairConfig, PairModel, Question
from interp.errors import CheckpointError, InputError, TooLargeError
from tests.helpers import assert_close

CONFIGS = {
    "sum": PairConfig("sum", 2, vertices=9),
    "looped": PairConfig("sum", looped=True, pool=5),
    "or": PairConfig("or", looped=True),
    "propagator": PairConfig("propagator"),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def build(config):
    return PairModel(config, torch.Generator().manual_seed(0)).double()


def norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def slow_logits(model, row):
    """The paper's equations, one token and one pair at a time."""
    s, size, pool = model.start, (len(row) - 5) // 3, model.start.pool
    h = s.tok[[pool + x - size if x > size else 1 + (x - 1) % pool for x in row]]
    h = F.pad(norm(h if s.pos is None else h + s.pos), (0, 0, 1, 1))
    ctx = [norm(h[i + 1] + h[i] @ s.C[0] + h[i + 2] @ s.C[1]) for i in range(len(row))]
    names = sorted({x for x in row if x <= size})
    g = [
        sum(c for c, x in zip(ctx, row, strict=True) if x == u) / row.count(u) ** 0.5 for u in names
    ]
    z = torch.einsum("ue,edr,vf,fdr->uvd", torch.stack(g), s.U, torch.stack(g), s.V) / 8**0.5
    for i, x in enumerate(row):
        for k, offset in enumerate((-4, -3, -2, -1, 1, 2, 3, 4)):
            if 0 <= (j := i + offset) < len(row) and x in names and row[j] in names:
                z[names.index(x), names.index(row[j])] += (ctx[i] @ s.A[k]) * (
                    ctx[j] @ s.Bm[k]
                ) + s.c[k]
    for b in model.blocks[: model.depth(size)]:
        t = norm(z)
        if model.cfg.join == "sum":
            update = torch.einsum("ukd,kvd->uvd", t @ b.a, t @ b.b) / len(names) ** 0.5
        elif model.cfg.join == "or":
            total = torch.einsum("ukd,kvd->uvd", (t @ b.a).sigmoid(), (t @ b.b).sigmoid())
            update = (1 - (-(b.om * total).clamp(min=-20)).exp()) @ b.o
        else:
            raw = 0.99 * (t @ b.pg + b.pgb).sigmoid()
            gates = 0.99 * raw / raw.sum(1, keepdim=True).clamp(min=0.99)
            walks = term = (t @ b.ps + b.psb).sigmoid()
            for _ in range(300):
                walks = walks + (term := torch.einsum("ukc,kvc->uvc", term, gates))
            update = torch.cat([(walks + 1e-20).log(), 1 - (-walks).exp()], -1) @ b.po
        z = z + (t @ b.g).sigmoid() * update
        z = z + F.gelu(norm(z) @ b.f1, approximate="tanh") @ b.f2
    return names, norm(z[names.index(row[-1])]) @ model.w


@each_config
@torch.no_grad()
def test_matches_the_equations(config):
    model, toks = build(config), interp.get_task("search", vertices=9, any_step=True).sample(6).toks
    for logits in (model(toks), model.run_with_cache(toks)[0]):
        for row, ours in zip(toks.tolist(), logits, strict=True):
            names, theirs = slow_logits(model, row)
            assert_close(ours[names], theirs, 1e-8)
            assert ours.isfinite().sum() == len(names)


@pytest.mark.parametrize(
    ("name", "count"), [("pairn", 39_504), ("orjoin", 24_896), ("prop", 28_472)]
)
def test_the_papers_exports(reference, name, count):
    model = interp.load_model(reference / f"untrained_{name}.json")
    data = np.load(reference / "untrained_logits.npz")
    ours, theirs = model(data["tokens"].astype(int)).detach(), torch.from_numpy(data[name])
    assert sum(weight.numel() for weight in model.parameters()) == count
    assert (ours - theirs[:, : ours.shape[1]])[ours.isfinite()].abs().max() < 1e-3


def test_an_export_of_our_own(tmp_path, propagator, question):
    weights = [
        {
            "name": "".join(f"['{p}']" for p in name.removeprefix("start.").split(".")),
            "shape": [*w.shape],
            "data": w.flatten().tolist(),
        }
        for name, w in propagator.named_parameters()
    ]
    cfg = {"emb": 32, "D": 16, "r": 8, "layers": 1, "nopos": True, "tri": "prop"}
    meta = {
        "vertices": 49,
        "name_pool": 256,
        "near_offsets": [-4, -3, -2, -1, 1, 2, 3, 4],
        "cfg": cfg,
    }
    (file := tmp_path / "m.json").write_text(json.dumps({"meta": meta, "weights": weights}))
    assert interp.load_model(file)(question).equal(propagator(question))
    file.write_text(json.dumps({"meta": meta | {"cfg": cfg | {"J": 2}}, "weights": weights}))
    with pytest.raises(CheckpointError, match="not implemented: J=2"):
        interp.load_model(file)


@each_config
def test_a_write_to_any_hook_takes_effect(config):
    model, toks = build(config), interp.get_task("search", vertices=9).sample(2, seed=1).toks
    logits, cache = model.run_with_cache(toks)
    assert {name.split(".")[1] for name in cache if "." in name} == {
        str(i) for i in range(model.depth(9))
    }
    for name in cache:
        changed = model.run_with_hooks(
            toks, fwd_hooks=[(name, lambda x, hook: x * torch.linspace(0.1, 0.9, x.shape[-1]))]
        )
        assert not changed.allclose(logits, atol=1e-9, rtol=0), name


@each_config
def test_gradients_reach_every_weight_and_backward_hooks(config):
    model, seen = build(config), []
    with model.hooks(bwd_hooks=[("blocks.0.hook_join", lambda grad, hook: seen.append(grad))]):
        model(interp.get_task("search", vertices=9).sample(2, seed=1)).logsumexp(1).sum().backward()
    assert seen[0].abs().sum() > 0
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("layer", [interp.SummedLayer, interp.OrJoinLayer, interp.PropagatorLayer])
def test_a_layer_alone_ignores_the_order_of_vertices(layer):
    generator = torch.Generator().manual_seed(0)
    module, z, order = (
        layer(generator=generator),
        torch.randn(2, 4, 4, 16, generator=generator),
        [2, 0, 3, 1],
    )
    assert_close(module(z[:, order][:, :, order]), module(z)[:, order][:, :, order], 1e-5)


@pytest.mark.parametrize("layers", [1, 2, 3, 4, 5])
def test_hand_set_depth_law(layers):
    model, task = (
        interp.HandSetDepthLaw(layers),
        interp.get_task("search", vertices=2 ** (layers + 1) + 7),
    )
    for lookahead in range(1, 2**layers + 4):
        toks = task.test_set(lookahead).sample(4).toks
        found = model(toks) > 0
        assert found.equal(task.answers(toks).valid[:, : found.shape[1]] & (lookahead <= 2**layers))


@pytest.mark.parametrize("graphs", ["balanced", "random", "comb"])
def test_hand_set_propagator(graphs):
    task = interp.get_task("search", vertices=61, graphs=graphs)
    toks = task.sample(40).toks
    assert (interp.HandSetPropagator()(toks) > 0).equal(task.answers(toks).valid[:, :62])


def test_routes(propagator):
    roads = [("home", "mall"), ("home", "park"), ("park", "lake"), ("mall", "zoo")]
    route = interp.drive(propagator, Question(roads, "home", "lake"))
    assert route.arrived and route.vertices == ["home", "park", "lake"]
    lost = interp.drive(interp.HandSetDepthLaw(1), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    assert not lost.arrived and "Did not arrive" in lost.outcome


def test_a_graph_too_large_for_the_model(model):
    chain = Question([(i, i + 1) for i in range(40)], 0, 40)
    with pytest.raises(TooLargeError, match="holds 31"):
        interp.predict(interp.load_model("search-transformer"), chain)
    with pytest.raises(InputError, match="does not answer search"):
        interp.predict(model, chain)
