"""A `.pt` file loads as the model that was saved, or not at all."""

import json

import pytest
import torch

import interp
from interp.errors import CheckpointError, InputError
from interp.models.checkpoints import describe
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER
from tests.architectures.configs import (
    BASE,
    FEATURES,
    LOCAL,
    ONLY_IN_VERSION_3,
    ROTARY,
    configured,
    plain_logits,
    random_state,
)
from tests.helpers import assert_close, needs_hooked_transformer

TOKS = torch.randint(23, (3, 8), generator=torch.Generator().manual_seed(0))
GELU = {"act_fn": "gelu"}
STATES_DEFAULTS = r"are TransformerLens's defaults, so config=\{\} states the defaults"


@pytest.fixture
def saved(tmp_path):
    def save(state):
        torch.save(state, tmp_path / "m.pt")
        return tmp_path / "m.pt"

    return save


def assert_same_model(model, logits):
    assert_close(model(TOKS).log_softmax(-1), logits.log_softmax(-1), 2e-5)


@pytest.mark.parametrize("config", FEATURES.values(), ids=FEATURES)
def test_each_feature_loads_under_either_version(config, saved, tmp_path):
    state = random_state(config)
    file, expected = saved(state), plain_logits(config, state, TOKS)
    (tmp_path / "config.json").write_text(json.dumps(BASE | config))
    assert_same_model(interp.load_model(file, config=tmp_path / "config.json"), expected)
    assert_same_model(interp.load_model(file, config=BASE | config, fold=False), expected)
    assert_same_model(model := interp.load_model(file, **GELU | config, n_ctx=8), expected)
    assert interp.record_of(model).assumed == {}
    with pytest.raises(CheckpointError, match=STATES_DEFAULTS):
        interp.load_model(file)


@needs_hooked_transformer
@pytest.mark.parametrize("name", FEATURES | ONLY_IN_VERSION_3)
def test_a_real_state_dict_with_its_config(name, saved):
    config = (FEATURES | ONLY_IN_VERSION_3)[name]
    model = configured(config)
    loaded = interp.load_model(saved(model.state_dict()), config=model.cfg)
    assert_same_model(loaded, model(TOKS))
    if name in FEATURES:  # So the reference that TransformerLens 4 is held to is right.
        assert_same_model(model, plain_logits(config, describe(model)[1], TOKS))


@pytest.mark.skipif(HAS_HOOKED_TRANSFORMER, reason="TransformerLens 3 builds everything")
def test_what_version_4_cannot_build_is_refused(saved):
    with pytest.raises(CheckpointError, match=r"clip_qkv=0\.8; install 'transformer-lens<4'"):
        interp.load_model(saved(random_state({})), clip_qkv=0.8)


def with_rotary_buffers(config):
    """As HookedTransformer saves them."""
    angles = torch.arange(8.0)[:, None] * config["rotary_base"] ** -torch.tensor([0, 0.5])
    is_adjacent = config.get("rotary_adjacent_pairs")
    angles = angles.repeat_interleave(2, 1) if is_adjacent else angles.repeat(1, 2)
    tables = {"rotary_sin": angles.sin(), "rotary_cos": angles.cos()}
    buffers = {f"blocks.{i}.attn.{name}": x for i in (0, 1) for name, x in tables.items()}
    return random_state(config) | buffers


@pytest.mark.parametrize("base", [7, 12.5, 500_000, 123_456])
@pytest.mark.parametrize("adjacent", [False, True])
def test_rotary_settings_are_read_from_the_buffers(saved, base, adjacent):
    config = ROTARY | {"rotary_base": base, "rotary_adjacent_pairs": adjacent}
    file = saved(state := with_rotary_buffers(config))
    assert_same_model(interp.load_model(file, **GELU), plain_logits(config, state, TOKS))
    with pytest.raises(CheckpointError, match=r"tensors show rotary_base=.*, not 10000"):
        interp.load_model(file, rotary_base=10_000)
    with pytest.raises(CheckpointError, match="tensors show rotary_adjacent_pairs"):
        interp.load_model(file, rotary_adjacent_pairs=not adjacent)


@needs_hooked_transformer
def test_scaled_rotary_angles_need_their_config(saved):
    file = saved(configured(ONLY_IN_VERSION_3["YaRN"]).state_dict())
    with pytest.raises(CheckpointError, match="angles are scaled"):
        interp.load_model(file, **GELU)
    with pytest.raises(CheckpointError, match="not what the config's rotary settings give"):
        interp.load_model(file, use_yarn_rope=True, yarn_factor=2.0)


def test_a_window_is_read_from_an_older_files_masks(saved):
    causal = torch.ones(8, 8).tril().bool()
    masks = {"blocks.0.attn.mask": causal, "blocks.1.attn.mask": causal.triu(-1)}
    file = saved(state := random_state(LOCAL) | masks)
    assert_same_model(interp.load_model(file, **GELU), plain_logits(LOCAL, state, TOKS))
    for wrong in ({"use_local_attn": False}, LOCAL | {"window_size": 3}):
        with pytest.raises(CheckpointError, match=r"windows \[None, 2\]"):
            interp.load_model(file, **wrong)


def test_a_high_score_speaks_for_the_defaults(saved, tmp_path):
    file = saved(describe(interp.load_model("first-unique", fold=False))[1])
    model = interp.load_model(file, task="first-unique")
    assumed = interp.record_of(model).assumed
    assert (assumed["attention_dir"], assumed["eps"]) == ("causal", 1e-5)
    assert "act_fn" not in assumed and "d_model" not in assumed
    copy = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"))
    assert interp.record_of(copy).assumed == assumed
    assert "attention_dir=&#39;causal&#39;" in interp.report(model, tmp_path / "r.html").read_text()


def test_a_low_score_does_not(saved):
    file = saved(describe(interp.load_snapshots("first-unique", fold=False)[30])[1])
    with pytest.raises(CheckpointError, match=rf"short of the 95%.*{STATES_DEFAULTS}"):
        interp.load_model(file, task="first-unique")
    assert interp.load_model(file, task="first-unique", config={}).cfg.attention_dir == "causal"


def test_final_rms_means_nothing_without_norms(saved):
    config = {"normalization_type": None, "final_rms": True}
    loaded = interp.load_model(saved(state := random_state(config)), **GELU | config)
    assert_same_model(loaded, plain_logits({"normalization_type": None}, state, TOKS))


def test_a_stated_dtype(saved):
    for dtype in (torch.float64, "torch.float64"):
        model = interp.load_model(saved(random_state({})), dtype=dtype)
        assert model(TOKS).dtype == torch.float64


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"atention_dir": "causal"}, "Did you mean 'attention_dir'"),
        ({"n_heads": 2}, "tensors show n_heads=4, not 2"),
        ({"gated_mlp": True}, "tensors show gated_mlp=False"),
        ({"parallel_attn_mlp": "false"}, "parallel_attn_mlp"),
        ({"use_local_attn": True}, "window_size must be"),
        ({"config": "missing.json"}, "Cannot read the config"),
        ({"config": ["eps"]}, "config must be"),
    ],
)
def test_bad_configs(saved, options, cause):
    with pytest.raises(interp.InterpError, match=cause):
        interp.load_model(saved(random_state({})), **options)


def test_a_checkpoint_takes_no_config():
    with pytest.raises(InputError, match="records its architecture"):
        interp.load_model("first-unique", config={})
