import contextlib
import json
import os
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.errors import CheckpointError, InputError, InterpError, TooLargeError
from interp.models.checkpoints import describe, write_tensors
from interp.models.loading import SHIPPED
from interp.models.transformer.masks import masks_of
from tests.architectures.families import random_bridge
from tests.helpers import (
    assert_close,
    each_variant,
    random_model,
    random_toks,
)

DATA = Path(__file__).parent.parent / "data"


@each_variant
@pytest.mark.parametrize("fold", [False, True])
def test_round_trip(tmp_path, variant, fold):
    model = random_model(variant, torch.float32)
    loaded = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"), fold=fold)
    again = interp.load_model(interp.save_model(loaded, tmp_path / "n.safetensors"))
    for copy in (loaded, again):
        assert_close(
            copy(random_toks()).log_softmax(-1), model(random_toks()).log_softmax(-1), 1e-4
        )
        assert masks_of(copy) == masks_of(model)


def test_loading_folds_and_centres(model):
    assert model.embed.W_E.mean(-1).abs().max() < 1e-5
    assert model.unembed.W_U.mean(-1).abs().max() < 1e-5
    assert interp.load_model("first-unique", fold=False).embed.W_E.mean(-1).abs().max() > 1e-3


def test_masks_come_back_and_outlast_a_reset(toks):
    model = interp.load_model("first-unique-no-self")
    model.reset_hooks(including_permanent=True)
    own = model.run_with_cache(toks)[1]["blocks.0.attn.hook_pattern"].diagonal(dim1=2, dim2=3)
    assert (own[..., 0] == 1).all() and (own[..., 1:] == 0).all()


@pytest.mark.parametrize("kind", ["transformer", "pair"])
def test_format_1_files_open_whole(kind):
    expected = json.loads((DATA / "format-1.json").read_text())[kind]
    model = interp.load_model(DATA / f"format-1-{kind}.safetensors", fold=False)
    logits = model(torch.tensor(expected["toks"])).nan_to_num(neginf=-99)
    assert_close(logits, expected["logits"], 1e-4)
    record = interp.record_of(model)
    assert (record.task.settings(), record.training) == (expected["task"], expected["training"])


def test_format_2_files_open_whole():
    expected = json.loads((DATA / "format-2.json").read_text())
    for name, logits in expected["logits"].items():
        model = interp.load_model(DATA / f"format-2-{name}.safetensors")
        assert_close(model(torch.tensor(expected["toks"])), logits, 1e-5)
        assert interp.record_of(model).task.settings() == expected["task"]


def test_state_dict(tmp_path):
    model = random_model("bidirectional", torch.float32)
    torch.save(describe(model)[1], file := tmp_path / "m.pt")
    with pytest.raises(CheckpointError, match="does not record act_fn"):
        interp.load_model(file)
    loaded = interp.load_model(file, act_fn="gelu", attention_dir="bidirectional")
    assert_close(loaded(random_toks()).log_softmax(-1), model(random_toks()).log_softmax(-1), 1e-4)


def test_what_would_not_come_back_is_not_saved(tmp_path):
    model = random_bridge("Llama")
    model.blocks[0].mlp.original_component.act_fn = torch.nn.Tanh()  # Its config says SiLU.
    with pytest.raises(CheckpointError, match="other probabilities"):
        interp.save_model(model, tmp_path / "m.safetensors")
    assert not list(tmp_path.iterdir())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_are_never_unpickled(tmp_path):
    (file := tmp_path / "m.pt").write_bytes(pickle.dumps(Trap(tmp_path / "sprung"), protocol=2))
    with pytest.raises(CheckpointError, match="never unpickled"):
        interp.load_model(file)
    assert not (tmp_path / "sprung").exists()


def test_faults_are_named(tmp_path, model):
    def refusal(file):
        with pytest.raises(InterpError) as caught:
            interp.load_model(file)
        return str(caught.value)

    file, (header, weights) = tmp_path / "m.safetensors", describe(model)
    assert "Did you mean 'propagator'" in refusal("propogator")
    assert "no file" in refusal(file)
    file.write_bytes((SHIPPED / "first-unique.safetensors").read_bytes()[:9000])
    assert "truncated" in refusal(file)
    safetensors.torch.save_file({"x": torch.zeros(1)}, file)
    assert "did not write" in refusal(file)
    assert "newer" in refusal(write_tensors(file, header | {"format": 3}, weights))
    broken = weights | {"embed.W_E": weights["embed.W_E"] * torch.nan}
    assert "embed.W_E holds NaN" in refusal(write_tensors(file, header, broken))
    torch.save({"fc.weight": torch.zeros(2, 2)}, tmp_path / "m.pt")
    assert "not a HookedTransformer" in refusal(tmp_path / "m.pt")
    with pytest.raises(InputError, match="do not match"):
        interp.load_model("first-unique", task="search")


def test_oversized_file(tmp_path):
    with (file := tmp_path / "m.json").open("wb") as stream:
        stream.truncate(2 * 10**8)
    with pytest.raises(TooLargeError, match="100 MB"):
        interp.load_model(file)


@given(
    st.sampled_from(["1-transformer", "1-pair", "2-gemma2"]),
    st.integers(0, 2500),
    st.binary(min_size=1, max_size=3),
)
def test_fuzzed_bytes_load_or_are_refused(tmp_path_factory, kind, at, junk):
    data, file = (
        (DATA / f"format-{kind}.safetensors").read_bytes(),
        tmp_path_factory.getbasetemp() / "f.safetensors",
    )
    file.write_bytes(data[:at] + junk + data[at + len(junk) :])
    with contextlib.suppress(InterpError):
        assert list(interp.load_model(file).parameters())


@given(st.sampled_from(["first-unique", "or-join"]), st.data())
def test_fuzzed_headers_load_or_are_refused(tmp_path_factory, name, data):
    header, weights = describe(interp.load_model(name, fold=False))
    part = data.draw(st.sampled_from([header, header["architecture"], header["task"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(
        st.sampled_from([None, -1, 0, 10**9, 1.5, "x", [], {}])
    )
    file = write_tensors(tmp_path_factory.getbasetemp() / "h.safetensors", header, weights)
    with contextlib.suppress(InterpError):
        assert list(interp.load_model(file).parameters())


def test_every_shipped_model_records_its_recipe():
    from interp.training.recipes import RECIPES

    assert interp.shipped_models() == sorted(RECIPES)
    for name, recipe in RECIPES.items():
        training = interp.record_of(interp.load_model(name)).training
        assert (training["recipe"], training["seed"]) == (name, 0)
        assert training["settings"] == json.loads(json.dumps(recipe.settings()))
