"""A bridge that an `Architecture` cannot describe is saved in Hugging Face's terms."""

import contextlib
import socket

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.errors import CheckpointError, InterpError
from interp.models import checkpoints
from interp.models.checkpoints import describe, read_tensors, write_tensors
from interp.models.transformer import config_fields, hugging_face, hugging_face_configs
from interp.models.transformer.hugging_face import build_bridge, export_bridge
from interp.models.transformer.masks import attach_masks, masks_of
from tests.architectures.families import FAMILIES, ONLY_SAVED, random_bridge
from tests.helpers import assert_close

EVERY_FAMILY = {name: row for name, row in (FAMILIES | ONLY_SAVED).items() if name != "GPT-Neo"}
TOKS = torch.randint(23, (3, 16), generator=torch.Generator().manual_seed(1))
SCALED = {"factor": 4.0, "original_max_position_embeddings": 4}
ROTARY_SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": SCALED,
    "llama3": SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": SCALED | {"short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]},
}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("Looked up a host."))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("Used the network."))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.safetensors"


def round_trip(model, file, expected_format=2, **options):
    interp.save_model(model, file)
    assert read_tensors(file)[0]["format"] == expected_format
    return interp.load_model(file, **options)


def test_every_model_type_is_tested():
    assert set(hugging_face_configs.MODEL_TYPES) == {kind for kind, _ in EVERY_FAMILY.values()}


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_comes_back_after_its_weights_change(family):
    """Where a bridge splits a matrix, it is the parts that training changes."""
    model, generator = random_bridge(family), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    assert build_bridge(*export_bridge(model))(TOKS).equal(model(TOKS))


@pytest.mark.parametrize("family", ONLY_SAVED)
def test_families_outside_the_table(family, file):
    model = random_bridge(family)
    assert round_trip(model, file)(TOKS).equal(model(TOKS))


@pytest.mark.parametrize("family", ["GPT-2", "Mistral"])
def test_what_format_1_holds_stays_in_format_1(family, file):
    round_trip(random_bridge(family), file, expected_format=1)


def test_a_release_that_reads_only_format_1_asks_for_an_upgrade(file, monkeypatch):
    interp.save_model(random_bridge("Qwen3"), file)
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", 1)
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade interp"):
        interp.load_model(file)


@pytest.mark.parametrize("kind", ROTARY_SCALINGS)
def test_rotary_scaling(kind, file):
    scaling = {"rope_type": kind, "rope_theta": 100.0} | ROTARY_SCALINGS[kind]
    model = random_bridge("Mistral", rope_parameters=scaling)
    assert round_trip(model, file)(TOKS).equal(model(TOKS))


def test_a_window_longer_than_any_probe_in_a_long_context(file):
    model = random_bridge("Mistral", sliding_window=200, max_position_embeddings=32_768)
    toks = torch.randint(23, (1, 300), generator=torch.Generator().manual_seed(0))
    assert round_trip(model, file)(toks).equal(model(toks))


@pytest.mark.parametrize("tied", [False, True])
def test_tied_weights_are_stored_once_and_stay_tied(tied, file):
    copy = round_trip(random_bridge("Qwen3", tie_word_embeddings=tied), file)
    assert (copy.embed.weight is copy.unembed.weight) == tied
    assert ("lm_head.weight" in read_tensors(file)[1]) != tied


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("Gemma 2", torch.float64), ("Qwen3", torch.float16), ("Mixtral", torch.bfloat16)],
)
def test_the_dtype_is_kept(family, dtype, file):
    model = random_bridge(family, dtype=dtype)
    copy = round_trip(model, file)
    assert {weight.dtype for weight in copy.parameters()} == {dtype}
    assert_close(copy(TOKS), model(TOKS))


def test_half_precision_with_rotary_frequencies_in_float32(file):
    model = random_bridge("Qwen3", dtype=torch.bfloat16)
    exact = random_bridge("Qwen3").rotary_emb.original_component.inv_freq
    model.rotary_emb.original_component.inv_freq = exact
    assert round_trip(model, file).rotary_emb.original_component.inv_freq.equal(exact)


@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Gemma 2", "Qwen2 MoE"])
def test_processed_weights_come_back(family, file):
    model = random_bridge(family)
    model.enable_compatibility_mode(disable_warnings=True)
    copy = round_trip(model, file)
    assert_close(copy(TOKS), model(TOKS), 1e-6)
    assert copy.unembed.W_U.equal(model.unembed.W_U)


def test_biases_that_folding_adds_are_there_for_the_tools(file):
    model = random_bridge("Qwen2", max_position_embeddings=32_768)
    model.enable_compatibility_mode(disable_warnings=True)
    paths = interp.dla_by_path(round_trip(model, file), TOKS)
    assert_close(paths.values.sum(0), model(TOKS), 1e-5)


def test_processing_that_changes_more_than_weights_is_refused(file):
    model = random_bridge("Cohere")
    model.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(CheckpointError, match="before enable_compatibility_mode"):
        interp.save_model(model, file)


@pytest.mark.parametrize("fold", [False, True])
def test_a_loaded_model_has_the_same_weights_and_saves_again(fold, file):
    model = random_bridge("Llama")
    copy = round_trip(round_trip(model, file, fold=fold), file, fold=fold)
    assert not copy.training
    assert all(map(torch.equal, copy.parameters(), model.parameters(), strict=True))


def test_masks_come_back(file):
    model = random_bridge("Qwen3")
    attach_masks(model, [interp.Mask("no-self-attention", 0)])
    copy = round_trip(model, file)
    assert masks_of(copy) == masks_of(model)
    assert copy(TOKS).equal(model(TOKS))


@pytest.mark.parametrize(("family", "expected_format"), [("Llama", 2), ("Mistral", 1)])
def test_a_snapshot_is_the_model_without_its_hooks(family, expected_format, file):
    model = random_bridge(family)
    logits = model(TOKS)
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)
    write_tensors(file, *describe(model))
    assert read_tensors(file)[0]["format"] == expected_format
    assert_close(interp.load_model(file, fold=False)(TOKS), logits, 1e-5)


def test_the_model_and_the_random_state_are_left_as_found(file):
    model = random_bridge("Gemma 2").train()
    config, state = model.original_model.config.to_dict(), torch.get_rng_state()
    round_trip(model, file)
    assert model.training and model.original_model.config.to_dict() == config
    assert torch.get_rng_state().equal(state)


def test_a_file_holds_no_path_and_names_no_code(file):
    model = random_bridge("Qwen3", name_or_path="/private/folder", auto_map={"AutoModel": "a.B"})
    interp.save_model(model, file)
    assert b"private" not in file.read_bytes() and b"auto_map" not in file.read_bytes()


def test_a_field_from_a_later_release_is_still_refused(file, monkeypatch):
    model = random_bridge("Qwen3")
    declared = config_fields.declared_fields(type(model.cfg)) | {"use_magic": False}
    monkeypatch.setattr(config_fields, "declared_fields", lambda config_class: declared)
    model.cfg.use_magic = True
    with pytest.raises(CheckpointError, match="use_magic"):
        interp.save_model(model, file)


def test_a_model_type_that_is_not_listed(file, monkeypatch):
    monkeypatch.setattr(hugging_face, "MODEL_TYPES", ("llama",))
    with pytest.raises(CheckpointError, match="does not record qwen3 models"):
        interp.save_model(random_bridge("Qwen3"), file)


def in_hugging_faces_terms(family):
    description, weights = export_bridge(random_bridge(family))
    return {"kind": "transformer", "hugging_face": description}, weights


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Qwen3", {"model_type": "gpt_neo"}, "Unknown model type 'gpt_neo'"),
        ("Qwen3", {"auto_map": {"AutoModelForCausalLM": "a.B"}}, "sets auto_map"),
        ("Qwen3", {"attn_implementation": "sdpa"}, "sets attn_implementation"),
        ("Qwen3", {"quantization_config": {}}, "sets quantization_config"),
        ("Qwen3", {"num_labels": 10**9}, "sets num_labels"),
        ("Qwen3", {"num_hidden_layers": 10**9}, "past the limit"),
        ("Qwen3", {"vocab_size": 10**12}, r"has shape \[23, 16\]"),
        ("Mixtral", {"num_local_experts": 10**9}, r"has shape \[3, "),
        ("GPT-2", {"n_layer": 10**9}, "past the limit"),
        ("GPT-2", {"num_hidden_layers": 10**9}, "sets num_hidden_layers"),
        ("GPT-J", {"n_positions": 10**13}, "position tables would take"),
    ],
)
def test_a_config_that_asks_for_too_much(family, changes, message, file):
    header, weights = in_hugging_faces_terms(family)
    header["hugging_face"]["config"] |= changes
    with pytest.raises(CheckpointError, match=message):
        interp.load_model(write_tensors(file, header, weights))


def test_other_faults_are_named(file):
    header, weights = in_hugging_faces_terms("Qwen3")
    faults = {
        "model.norm.weight holds NaN": weights | {"model.norm.weight": torch.zeros(16) / 0},
        "lm_head.bias is missing": {name: x for name, x in weights.items() if "bias" not in name},
        "spare is not part": weights | {"spare": torch.zeros(1)},
    }
    for message, broken in faults.items():
        with pytest.raises(CheckpointError, match=message):
            interp.load_model(write_tensors(file, header, broken))
    header["hugging_face"]["experts"] = "mine"
    with pytest.raises(CheckpointError, match="Unknown way to run experts"):
        interp.load_model(write_tensors(file, header, weights))


@given(st.sampled_from(["Gemma 2", "Mixtral", "GPT-J", "BLOOM"]), st.data())
def test_fuzzed_configs_load_or_are_refused(tmp_path_factory, family, data):
    header, weights = in_hugging_faces_terms(family)
    part = data.draw(st.sampled_from([header["hugging_face"]["config"], header["hugging_face"]]))
    field = data.draw(st.sampled_from(sorted(part)))
    part[field] = data.draw(st.sampled_from([None, -1, 0, 10**9, 1.5, "x", [], {}]))
    file = write_tensors(tmp_path_factory.getbasetemp() / "c.safetensors", header, weights)
    with contextlib.suppress(InterpError):
        assert list(interp.load_model(file).parameters())
