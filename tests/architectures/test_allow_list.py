"""What makes a tool distrust its own calculation."""

import dataclasses

import pytest
import torch
import transformer_lens.config

import interp
from interp.errors import CheckpointError, UnsupportedError
from interp.models.family import family_of
from interp.models.transformer import config_fields, trust
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER
from tests.architectures.configs import LOCAL, configured
from tests.architectures.families import FAMILIES, random_bridge
from tests.architectures.hook_loops import GAP, Case, activations, at, edges, put, run
from tests.architectures.table import prompts
from tests.helpers import (
    RunningMax,
    assert_close,
    needs_hooked_transformer,
    random_model,
    random_toks,
    takes_fast_pass,
)

CONFIGS = ["TransformerBridgeConfig", "HookedTransformerConfig"][: 1 + HAS_HOOKED_TRANSFORMER]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_field_of_the_installed_config_is_classified(name):
    declared = config_fields.declared_fields(getattr(transformer_lens.config, name))
    assert len(declared) > 50 and declared.keys() - config_fields.CLASSIFIED == set()
    ours = {field: rare.default for field, rare in config_fields.RARE.items()}
    ours |= {x.name: x.default for x in dataclasses.fields(Architecture)}
    differing = {x for x in declared.keys() & ours.keys() if declared[x] != ours[x]}
    assert {x for x in differing if ours[x] is not dataclasses.MISSING} == {"act_fn"}


def test_no_field_is_classified_twice():
    groups = config_fields.IMPLEMENTED, config_fields.RARE, config_fields.IRRELEVANT
    assert sum(map(len, groups)) == len(config_fields.CLASSIFIED)


def test_every_trusted_family_is_tested():
    assert set(config_fields.FAMILIES) <= {kind for kind, _ in FAMILIES.values()}


def test_a_field_from_a_later_release(monkeypatch, tmp_path):
    model, toks = random_model(), random_toks()
    declared = config_fields.declared_fields(type(model.cfg)) | {"use_magic": False}
    monkeypatch.setattr(config_fields, "declared_fields", lambda config_class: declared)
    assert takes_fast_pass(model)
    model.cfg.use_magic = True
    assert not takes_fast_pass(model)
    with pytest.raises(UnsupportedError, match="use_magic=True"):
        interp.dla_by_path(model, toks)
    with pytest.raises(CheckpointError, match="use_magic"):
        interp.save_model(model, tmp_path / "m.safetensors")


def rare_quirk(model):
    """Doubles the embedding of token 6, which the tests put in one late row only."""

    def double(module, args, output):
        return output * (1 + (args[0] == 6))[..., None]

    return model.embed.register_forward_hook(double)


@pytest.mark.parametrize("side", [0, 1], ids=["clean", "corrupt"])
def test_patching_checks_every_row_even_if_the_allow_list_is_fooled(monkeypatch, side):
    model, name = random_model(), "blocks.0.attn.hook_z"
    rare_quirk(model)
    monkeypatch.setattr(trust, "has_users_code", lambda family: False)
    pair = [random_toks(seed, batch=50) % 6 for seed in (0, 1)]
    pair[side][37, 2] = 6
    clean, corrupt = pair
    patched = run(model, clean, {name: put((..., 1, slice(None)), at(model, corrupt, name))})[0]
    change = (patched - run(model, clean)[0])[:, -1]
    ours = interp.patch(model, clean, corrupt, **GAP).at(layer=0, head=1)
    assert_close(ours, (change[:, 1] - change[:, 2]).mean())


def test_attribution_checks_rows_of_every_length(monkeypatch):
    model = random_model()
    rare_quirk(model)
    monkeypatch.setattr(trust, "has_users_code", lambda family: False)
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 5000)
    rows = (random_toks(batch=99) % 6).tolist()
    rows[41] = [1, 6, 2]
    total = interp.dla_by_path(model, rows, position=-1).total
    assert_close(total[41], model(torch.tensor([rows[41]]))[0, -1])


def as_pre_hook(model):
    model.embed.register_forward_pre_hook(lambda module, args: (args[0].clamp(max=5), *args[1:]))


def as_forward(model):
    own = model.embed.forward
    vars(model.embed)["forward"] = lambda toks, **options: own(toks.clamp(max=5), **options)


@pytest.mark.parametrize("attach", [as_pre_hook, as_forward])
def test_pytorch_hooks_are_part_of_the_model(attach, monkeypatch, tmp_path):
    model, toks = random_model(), random_toks(batch=99) % 6
    toks[41, 3] = 6
    attach(model)
    assert family_of(model).hooks.users_places and not takes_fast_pass(model)
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 5000)
    assert_close(interp.dla_by_path(model, toks).values.sum(0), model(toks))
    with pytest.raises(CheckpointError, match="hooks at"):
        interp.save_model(model, tmp_path / "m.safetensors")


def test_a_hook_on_every_module():
    model = random_model()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
        assert family_of(model).hooks.users_places == ["every module"]


@needs_hooked_transformer
def test_a_module_of_the_users_own(tmp_path):
    model = random_model()
    model.unembed.__class__ = type("Mine", (type(model.unembed),), {})
    assert not takes_fast_pass(model)
    with pytest.raises(CheckpointError, match="modules of your own"):
        interp.save_model(model, tmp_path / "m.safetensors")


@pytest.mark.parametrize("family", ["GPT-2", "Mistral", "OPT"])
def test_the_libraries_hooks_are_not_the_users(family):
    model = random_bridge(family)
    model(random_toks(), output_attentions=True)
    model.run_with_cache(random_toks())
    assert family_of(model).hooks.users_places == [] and takes_fast_pass(model)


@pytest.mark.parametrize("family", ["GPT-2", "GPT-NeoX", "OPT"])
def test_dropout_is_off_in_a_bridge_that_was_training(family):
    dropout = {"hidden_dropout": 0.5, "attention_dropout": 0.5, "embd_pdrop": 0.5, "dropout": 0.5}
    model, clean, corrupt = random_bridge(family, **dropout), random_toks(0), random_toks(1)
    logits, effects = model(clean), interp.patch(model, clean, corrupt, "post", **GAP).values
    model.train()
    assert not model(clean).allclose(logits)
    assert_close(interp.dla_by_path(model, clean).values.sum(0), logits, 1e-5)
    assert interp.patch(model, clean, corrupt, "post", **GAP).values.equal(effects)
    assert all(module.training for module in model.original_model.modules())


def test_a_bridge_whose_config_is_wrong_about_its_blocks():
    model = random_bridge("GPT-NeoX", use_parallel_residual=False, hidden_act="relu")
    model.cfg.act_fn = "gelu"
    edges(Case(model, model, prompts(0), prompts(1)))


def test_a_path_through_shared_keys_reaches_every_head_that_uses_them():
    model, pair = configured({"n_key_value_heads": 2}), (random_toks(0), random_toks(1))
    routes = ["embed->1.1.k", "embed->1.1.k->mlp1", "embed->1.3", "embed->1.1.k->logits"]
    ours = interp.patch_path(model, *pair, routes, **GAP)
    z, k = "blocks.1.attn.hook_z", "blocks.1.attn.hook_k"
    change = [at(model, toks, "blocks.0.hook_resid_pre") for toks in pair]
    shifted = {"blocks.1.hook_resid_pre": lambda x: x + change[1] - change[0]}
    new_k = put((..., 1, slice(None)), at(model, pair[0], k, shifted))
    frozen = {"blocks.1.hook_mlp_out": at(model, pair[0], "blocks.1.hook_mlp_out")}
    logits = run(model, pair[0], {z: at(model, pair[0], z, {k: new_k})} | frozen)[0]
    moved = (logits - model(pair[0]))[:, -1]
    assert_close(ours[routes[3]], (moved[:, 1] - moved[:, 2]).mean(), 1e-4)
    named = interp.patch_edges(model, *pair, "embed->1.3", **GAP).axes["edge"]
    assert named == ["embed->1.3.q", "embed->1.1.k", "embed->1.1.v"]


def test_a_window_longer_than_any_probe_is_saved(tmp_path):
    model = configured(LOCAL | {"window_size": 256, "n_ctx": 300})
    toks = torch.randint(23, (1, 300), generator=torch.Generator().manual_seed(0))
    copy = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"), fold=False)
    assert_close(copy(toks), model(toks), 1e-5)
    assert not at(copy, toks, "blocks.1.attn.hook_pattern")[0, :, -1, :44].any()


def test_a_key_that_arrives_through_a_window_reaches_further():
    model = configured(LOCAL | {"attn_types": ["local", "local"]})
    circuits, back = interp.full_qk_circuits(model), torch.arange(8)[:, None] - torch.arange(8)
    assert circuits["1.0"][23:-1, 23:-1].isfinite().equal((back >= 0) & (back < 2))
    assert circuits["1.0", "direct", "0.1"][23:-1, 23:-1].isfinite().equal((back >= 0) & (back < 3))


def test_cached_alibi_slopes_carry_nothing_between_inputs():
    config = {"positional_embedding_type": "alibi", "attention_dir": "bidirectional"}
    model, short = configured(config), random_toks()[:, :3]
    alone = configured(config)(short)
    interp.dla_by_path(model, random_toks())
    assert_close(model(short), alone, 1e-6)
    model(random_toks())
    assert_close(interp.dla_by_path(model, short).total, alone, 1e-6)


def first_row_only(z, hook):
    z[0, :, 1] = 0


def batch_mean(z, hook):
    z[:, :, 1] = z[:, :, 1].mean(0)


def each_rows_own_place(z, hook):
    z[torch.arange(3), [4, 2, 5]] = 0


@pytest.mark.parametrize("hook", [first_row_only, batch_mean, each_rows_own_place])
def test_hooks_that_depend_on_the_batch(hook, monkeypatch):
    model, pair, name = random_model(), (random_toks(0), random_toks(1)), "blocks.1.attn.hook_z"
    model.add_hook("blocks.0.attn.hook_z", hook)
    edits = {name: put((..., 1, slice(None)), at(model, pair[1], name))}
    change = (run(model, pair[0], edits)[0] - model(pair[0]))[:, -1]
    ours = interp.patch(model, *pair, **GAP).at(layer=1, head=1)
    assert_close(ours, (change[:, 1] - change[:, 2]).mean())
    assert not interp.patch_edges(model, pair[0], pair[0], **GAP).values.abs().max() > 1e-12
    assert_close(interp.dla_by_path(model, pair[0]).total, model(pair[0]))

    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 150)
    many = random_toks(batch=30)
    for tool in (
        interp.dla_by_path,
        interp.ablate,
        lambda *x: interp.predictions(*x, RunningMax()),
    ):
        with pytest.raises(IndexError if hook is each_rows_own_place else UnsupportedError):
            tool(model, many)


def test_queries_and_keys_are_patched_in_compatibility_mode():
    model = random_bridge("GPT-2")
    model.enable_compatibility_mode(disable_warnings=True)
    activations(Case(model, model, prompts(0), prompts(1)))


def test_embeddings_of_another_width():
    model = random_bridge("OPT", word_embed_proj_dim=8)
    activations(Case(model, model, prompts(0), prompts(1)))
    for tool in (interp.dla_by_path, interp.full_ov_circuits):
        with pytest.raises(UnsupportedError, match="another width"):
            tool(model, random_toks())


def test_a_hook_on_a_heads_own_pattern_leaves_its_scores_alone():
    model, toks = random_model(), random_toks()
    before = interp.attention_by_path(model, toks, "1.1").values
    model.add_hook("blocks.1.attn.hook_pattern", lambda pattern, hook: pattern / 2)
    assert_close(interp.attention_by_path(model, toks, "1.1").values, before)
