import itertools

import pytest
import torch

import interp
from interp.errors import InputError, LabelError
from tests.helpers import (
    assert_close,
    each_variant,
    hooked_transformer,
    needs_hooked_transformer,
    precision,
    random_model,
    random_toks,
)

CLEAN, CORRUPT = random_toks(0), random_toks(1)


def total(logits):
    return (logits[..., 1] - logits[..., 2]).mean()


def slow_patch(model, base, name, index, new, metric=total):
    def write(x, hook):
        x = x.clone()
        x[index] = new.expand_as(x)[index]
        return x

    return (
        metric(model.run_with_hooks(base, fwd_hooks=[(name, write)])) - metric(model(base))
    ).item()


@each_variant
@pytest.mark.parametrize("site", ["z", "q", "k", "v"])
def test_head_by_position_matches_one_hook_at_a_time(variant, site):
    model = random_model(variant)
    cache = model.run_with_cache(CORRUPT)[1]
    effects = interp.patch(
        model, CLEAN, CORRUPT, site, by=("layer", "position", "head"), metric=total
    )
    expected = [
        slow_patch(
            model,
            CLEAN,
            name := f"blocks.{layer}.attn.hook_{site}",
            (slice(None), p, h),
            cache[name],
        )
        for layer, p, h in itertools.product(*effects.axes.values())
    ]
    assert_close(
        effects.values.flatten(),
        torch.tensor(expected, dtype=torch.float64),
        max(precision(variant), 1e-6),
    )


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "resid_post", "post"])
@pytest.mark.parametrize("position", [2, -1])
def test_other_sites_with_a_target(site, position):
    model, name = random_model("mlp"), "blocks.1." + "mlp." * (site == "post") + f"hook_{site}"
    new = model.run_with_cache(CLEAN)[1][name]
    effects = interp.patch(
        model,
        CLEAN,
        CORRUPT,
        name,
        by="position",
        denoise=True,
        target=1,
        versus=2,
        position=position,
    )
    expected = [
        slow_patch(model, CORRUPT, name, (slice(None), p), new, lambda x: total(x[:, position]))
        for p in range(6)
    ]
    assert_close(effects.values, expected, 1e-6)


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_ablation(method):
    model, name, pair = random_model(), "blocks.0.attn.hook_z", CLEAN[:2]
    z = model.run_with_cache(pair)[1][name]
    new = {"zero": z * 0, "mean": z.mean(0), "resample": z.flip(0)}[method]
    effects = interp.ablate(model, pair, method=method, at={"position": [1, -1]}, metric=total)
    assert_close(
        effects.at(layer=0, head=1),
        slow_patch(model, pair, name, (slice(None), [1, 5], 1), new),
        1e-6,
    )


@pytest.mark.parametrize("metric", ["margin", "loss", "accuracy", "kl"])
def test_named_metrics_in_chunks(model, task, toks, metric, monkeypatch):
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 40_000)
    labels, clean = task.label(toks)[..., None], model(toks)
    slow = {
        "margin": lambda x: (
            x.gather(2, labels)[..., 0] - x.scatter(2, labels, -1e9).amax(2)
        ).mean(),
        "loss": lambda x: -x.log_softmax(2).gather(2, labels).mean(),
        "accuracy": lambda x: (x.argmax(2, keepdim=True) == labels).float().mean(),
        "kl": lambda x: (
            (clean.softmax(2) * (clean.log_softmax(2) - x.log_softmax(2))).sum(2).mean()
        ),
    }[metric]
    name, other = "blocks.1.attn.hook_z", toks.roll(1, 0)
    expected = slow_patch(
        model, toks, name, (..., 2, slice(None)), model.run_with_cache(other)[1][name], slow
    )
    effects = interp.patch(model, toks, other, metric=metric)
    assert_close(effects.at(layer=1, head=2), expected, 1e-4)
    assert_close(effects.baseline, slow(clean), 1e-4)


@pytest.mark.parametrize("tool", [interp.patch, interp.patch_edges])
@pytest.mark.parametrize("hooked", [False, True])
def test_an_empty_patch_changes_nothing(tool, hooked):
    model = random_model("mlp")
    if hooked:
        model.add_perma_hook("blocks.0.attn.hook_z", lambda z, hook: 2 * z)
        model.add_perma_hook("blocks.1.attn.hook_k", lambda k, hook: 2 * k)
    effects = tool(model, CLEAN, CLEAN, metric=total)
    assert effects.values.abs().max() < 1e-12
    assert_close(effects.baseline, total(model(CLEAN)).item(), 1e-6)


@pytest.mark.parametrize("tool", [interp.patch, interp.patch_edges])
def test_the_estimate_is_exact_to_first_order(tool):
    model = random_model("mlp")
    model.embed.W_E.data[1] = model.embed.W_E.data[0] + 1e-5 * model.embed.W_E.data[2]
    clean, corrupt = (
        CLEAN.index_fill(1, torch.tensor(2), 0),
        CLEAN.index_fill(1, torch.tensor(2), 1),
    )
    exact, quick = (
        tool(model, clean, corrupt, estimate=flag, metric=total) for flag in (False, True)
    )
    scale = exact.values.abs().max()
    assert_close(quick.values / scale, exact.values / scale, 1e-3)
    assert exact.error is None and 0 < quick.error < 1e-3 * scale


def slow_edges(model, edges, donor=None):
    """Add each writer's change to its reader's own input hook."""
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = model.cfg.use_hook_mlp_in = True
    clean, donor = model.run_with_cache(CLEAN)[1], donor or model.run_with_cache(CORRUPT)[1]

    def output(cache, writer):
        if writer == "embed":
            return cache["blocks.0.hook_resid_pre"]
        if writer.startswith("mlp"):
            return cache[f"blocks.{writer[3]}.hook_mlp_out"]
        return cache[f"blocks.{writer[0]}.attn.hook_result"][:, :, int(writer[2])]

    hooks = []
    for writer, reader in (edge.split("->") for edge in edges):
        change = output(donor, writer) - output(clean, writer)
        if reader == "logits":
            name = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
        elif reader.startswith("mlp"):
            name = f"blocks.{reader[3]}.hook_mlp_in"
        else:
            name = f"blocks.{reader[0]}.hook_{reader[4]}_input"
            change = change[:, :, None] * torch.eye(2)[int(reader[2]), :, None]
        hooks.append((name, lambda x, hook, change=change: x + change))
    with model.hooks(hooks):
        logits, cache = model.run_with_cache(CLEAN)
    return (total(logits) - total(model(CLEAN))).item(), cache


@needs_hooked_transformer
@each_variant
def test_every_edge_matches_one_hook_at_a_time(variant):
    effects = interp.patch_edges(random_model(variant), CLEAN, CORRUPT, metric=total)
    model = random_model(variant)
    assert_close(
        effects.values, [slow_edges(model, [edge])[0] for edge in effects.axes["edge"]], 1e-6
    )


@needs_hooked_transformer
@pytest.mark.parametrize(
    "config", [{"parallel_attn_mlp": True}, {"gated_mlp": True, "use_split_qkv_input": True}]
)
def test_edges_of_a_users_own_model(config):
    model = hooked_transformer(**config)
    effects = interp.patch_edges(model, CLEAN, CORRUPT, metric=total)
    assert ("0.0->mlp0" in effects.axes["edge"]) != ("parallel_attn_mlp" in config)
    assert_close(
        effects.values, [slow_edges(model, [edge])[0] for edge in effects.axes["edge"]], 1e-4
    )


@needs_hooked_transformer
def test_paths():
    paths = ["0.1->1.0", "embed->0.1.k->mlp0->1.1.v"]
    effects, model = (
        interp.patch_path(random_model("mlp"), CLEAN, CORRUPT, paths, metric=total),
        random_model("mlp"),
    )
    assert_close(effects[paths[0]], slow_edges(model, [f"0.1->1.0.{x}" for x in "qkv"])[0], 1e-6)
    cache = None
    for hop in ("embed->0.1.k", "0.1->mlp0", "mlp0->1.1.v"):
        value, cache = slow_edges(model, [hop], cache)
    assert_close(effects[paths[1]], value, 1e-6)


@each_variant
def test_block_steps_and_the_models_own_hooks_agree(variant):
    model = random_model(variant)
    fast = interp.patch_edges(model, CLEAN, CORRUPT, metric=total).values
    model.add_perma_hook("blocks.0.hook_resid_pre", lambda x, hook: x)
    assert_close(
        interp.patch_edges(model, CLEAN, CORRUPT, metric=total).values,
        fast,
        max(1e-6, precision(variant)),
    )
    heads = interp.patch(model, CLEAN, CORRUPT, "blocks.0.attn.hook_k", by="head", metric=total)
    assert_close(
        heads[1],
        interp.patch_edges(model, CLEAN, CORRUPT, "embed->0.1.k", metric=total).values[0],
        max(1e-6, precision(variant)),
    )


@pytest.mark.parametrize("elements", [300, 3000])
def test_edges_do_not_depend_on_how_runs_are_batched(monkeypatch, elements):
    model = random_model("mlp")
    together = interp.patch_edges(model, CLEAN, CORRUPT, target=1).values
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", elements)
    assert_close(interp.patch_edges(model, CLEAN, CORRUPT, target=1).values, together)


@pytest.mark.parametrize("position", [None, 1, 3, 4, -1])
def test_edges_between_inputs_that_share_their_start(position):
    corrupt, model = torch.cat([CLEAN[:, :3], CORRUPT[:, 3:]], 1), random_model("mlp")
    paths = ["embed->0.1.k->mlp0->1.1.v", "0.0->1.1.q->mlp1->logits"]

    def effects():
        asked = {"position": position, "metric": "kl"}
        edges = interp.patch_edges(model, CLEAN, corrupt, **asked)
        return torch.cat(
            [edges.values, interp.patch_path(model, CLEAN, corrupt, paths, **asked).values]
        )

    fast = effects()
    model.add_perma_hook("blocks.0.hook_resid_pre", lambda x, hook: x)
    assert_close(fast, effects())


def test_an_impossible_edge_is_never_zero(model, toks):
    for edge in ("1.0->0.1.k", "0.0->0.1.v"):
        with pytest.raises(LabelError, match="cannot exist"):
            interp.patch_edges(model, toks, toks, [edge])
    with pytest.raises(LabelError, match="cannot exist"):
        interp.patch_edges(model, toks, toks)["1.0->1.1.q"]
    with pytest.raises(LabelError, match="Unknown edge"):
        interp.patch_path(model, toks, toks, "0.1->mlp0")


@pytest.mark.parametrize(
    ("corrupt", "options", "cause"),
    [
        ("?abc", {}, "match in number and length"),
        ("?ba", {"site": "mlp_out"}, "Unknown site"),
        ("?ba", {"by": "neuron"}, "Unknown axis"),
        ("?ba", {"at": {"head": 7}}, "Unknown head"),
        ("?ba", {"metric": "accuracy", "estimate": True}, "no useful gradient"),
    ],
)
def test_bad_requests(model, corrupt, options, cause):
    with pytest.raises(InputError, match=cause):
        interp.patch(model, "?ab", corrupt, **options)


def test_pair_models_use_the_same_interface():
    roads = [("s", "a"), ("a", "b"), ("b", "g"), ("s", "x"), ("x", "y")]
    clean = interp.Question(roads, "s", "g")
    corrupt = interp.Question([*roads[3:], ("y", "g"), *roads[:2]], "s", "g")
    effects = interp.patch(
        interp.HandSetDepthLaw(2), clean, corrupt, "hook_start", by=("u", "v"), target="a"
    )
    assert effects.at(u="g", v="b") == -effects.baseline - 0.5 < 0
    assert effects.values.count_nonzero() == 1


@pytest.mark.parametrize("by", ["layer", "channel"])
def test_pair_layers_and_channels(question, by):
    model, name = interp.load_model("or-join"), "blocks.2.hook_join"
    answer, at = question.answers[0], {"layer": 2}
    effects = interp.ablate(model, question, "join", method="zero", by=by, at=at, target=answer)
    index = (..., 2) if by == "channel" else ...
    expected = slow_patch(model, question, name, index, torch.zeros(()), lambda x: x[0, answer])
    assert_close(effects[2], expected, 1e-4)


def test_a_head_has_one_spelling():
    model, clean, corrupt = random_model(), random_toks(0), random_toks(1)
    every = interp.patch(model, clean, corrupt, target=1)
    wanted = every.at(layer=1, head=0)
    assert every["1.0"] == every.at(head="1.0") == wanted != every["0.1"]
    chosen = interp.patch(model, clean, corrupt, at={"head": "1.0"}, target=1)
    assert chosen.axes == {"layer": [1], "head": [0]}
    assert_close(chosen["1.0"], wanted)
    one_layer = interp.patch(model, clean, corrupt, "blocks.1.attn.hook_z", by="head", target=1)
    assert_close(one_layer["1.0"], wanted)
    for effects in (one_layer, interp.patch(model, clean, corrupt, by="head", target=1)):
        with pytest.raises(LabelError, match="No cell is about head"):
            effects["0.1"]
    with pytest.raises(InputError, match="no grid to sweep"):
        interp.patch(model, clean, corrupt, at={"head": ["0.1", "1.0"]})
