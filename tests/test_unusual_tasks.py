"""Tasks, models and settings unlike the shipped ones work, or get one clear message."""

import dataclasses
import itertools
import os
import subprocess
import sys

import pytest
import torch

import interp
from interp import limits
from interp.errors import InputError, InterpError, TooLargeError
from interp.models import precision
from interp.training.recipes import RECIPES
from tests.helpers import RunningMax, assert_close, random_model, random_toks
from tests.test_misuse import each_tool


class Permutations(RunningMax):
    alphabet = ()

    def draw(self, size, generator):
        return torch.rand(size, 7, generator=generator).argsort(1)[:, :6]


class FullLength(RunningMax):
    alphabet = (0, 1, 2)

    def label(self, toks):
        return toks[:, [5, 4, 3, 2, 1, 0]]


def test_a_task_with_no_alphabet_and_no_edit(tmp_path):
    model, task = random_model(), Permutations()
    found = interp.find_adversarial(model, task, budget=300)
    assert len(found[0].toks.unique()) == 6 and found[0].margin < 0
    assert interp.shrink(model, task, found[0]).text == found[0].text
    assert "distinct failures" in interp.report(model, tmp_path / "r.html", task).read_text()
    with pytest.raises(InputError, match="must write its own draw"):
        type("Empty", (RunningMax,), {"alphabet": ()})().sample(1)


def test_a_label_that_needs_full_length_input(tmp_path):
    model, task = random_model(), FullLength()
    toks = torch.tensor([*itertools.product(range(3), repeat=6)])
    failing = int((model(toks).argmax(-1) != task.label(toks)).any(1).sum())
    proof = interp.verify(model, task, max_len=6, progress=False)
    assert (proof.failures_by_length, proof.judged) == ({6: failing}, 6 * 3**6)
    assert not proof.last_only and "every answer that counts" in proof.summary()
    with pytest.raises(InputError, match=r"cannot label inputs of 4 tokens.*Pass max_len=6"):
        interp.verify(model, task, max_len=4)
    assert (
        interp.shrink(model, task, interp.find_adversarial(model, task, budget=200)[0]).text
        == "000000"
    )
    for call in (interp.predictions, lambda *x, task: interp.patch(*x, "210", task=task)):
        with pytest.raises(InputError, match="cannot label inputs of 3 tokens"):
            call(model, "012", task=task)
    assert interp.dla_by_path(model, "012", task=task).total.shape == (1, 3, 7)
    assert "distinct failures" in interp.report(model, tmp_path / "r.html", task).read_text()


@pytest.mark.parametrize("tool", [interp.patch, interp.patch_edges, interp.ablate])
def test_a_misspelt_keyword(model, tool):
    inputs = ["?ab"] * (1 if tool is interp.ablate else 2)
    with pytest.raises(InputError, match=r"Unknown argument 'tagret'\. Did you mean 'target'"):
        tool(model, *inputs, tagret="a")


def test_text_is_read_by_the_task_that_is_passed():
    model, task = random_model(), RunningMax()
    as_text = interp.patch(model, "0312", "0142", target="3", task=task)
    assert as_text.values.equal(interp.patch(model, [0, 3, 1, 2], [0, 1, 4, 2], target=3).values)
    assert interp.record_of(model).task is None


@each_tool
def test_no_layers(tool):
    try:
        result = tool(random_model(n_layers=0), random_toks())
    except InterpError as error:
        assert "layers" in str(error)
    else:
        assert result.summary() in repr(result)


def test_a_model_with_no_layers_is_its_direct_path(tmp_path):
    model, toks = random_model(n_layers=0), random_toks()
    assert_close(interp.dla_by_path(model, toks).values.sum(0), model(toks))
    assert "Accuracy" in interp.report(model, tmp_path / "r.html", RunningMax()).read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_composition_in_half_precision(dtype):
    ours, precise = (
        interp.composition_scores(random_model(dtype=x)) for x in (dtype, torch.float64)
    )
    assert_close(ours.values.nan_to_num(), precise.values.nan_to_num(), 0.02)


@pytest.mark.parametrize("name", ["first-unique", "propagator", "search-transformer"])
def test_every_bad_value_of_a_setting(name, monkeypatch):
    monkeypatch.setattr(type(RECIPES[name]), "validate", lambda *_: 1.0)
    for field, value in itertools.product(
        dataclasses.fields(RECIPES[name]), ["x", -1, None, float("nan"), [1, 2, 3], [[1, "x"]]]
    ):
        if value is None and "None" in str(field.type):
            continue
        with pytest.raises(InputError, match=field.name):
            interp.train(name, progress=False, device="cpu", **{"steps": 1, field.name: value})


def test_training_with_no_layers_or_too_many_weights():
    class Same(RunningMax):
        def label(self, toks):
            return toks

    quiet = {"progress": False, "device": "cpu"}
    assert interp.evaluate(interp.train(Same(), n_layers=0, steps=150, **quiet)).accuracy == 1
    for name in ("d_model", "batch_size"):
        with pytest.raises(TooLargeError, match=name):
            interp.train(Same(), **{name: 10**10}, **quiet)


NOWHERE_TO_CACHE = """
import tempfile
def refuse(*args, **options):
    raise PermissionError(13, "Read-only file system")
tempfile.TemporaryFile = refuse  # Which is how numba tries a folder.
import interp
print(interp.get_task("first-unique").dataset("?aba").str_tok_labels[0][-1])
"""


def test_an_installation_with_nowhere_to_write():
    environment = {name: x for name, x in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", NOWHERE_TO_CACHE]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.stdout == "b\n", run.stderr


def test_chunks_allow_for_a_large_vocabulary():
    class Wide(RunningMax):
        vocab = tuple(map(str, range(50_257)))

    model, sizes = random_model(dtype=torch.float32, d_vocab=50_257, d_vocab_out=50_257), []
    model.add_hook("blocks.0.hook_resid_pre", lambda x, hook: sizes.append(len(x)))
    interp.attention_patterns(model, random_toks(batch=200))
    interp.evaluate(model, Wide(), size=120)
    assert 4 * max(sizes) * 6 * 50_257 < 150e6


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/outer/inner", "outer", ("memory.max", "memory.current")),
        ("4:cpu,memory:/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, task, line, folder, names):
    (group := tmp_path / folder).mkdir()
    contents = dict(zip(names, ("900000000", "700000000"), strict=True))
    for name, text in (contents | {"memory.stat": "anon 5\ninactive_file 100000000\n"}).items():
        (group / name).write_text(text)
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(TooLargeError, match=r"half of the 0\.3 GB"):
        task.sample(10**6)


def test_a_gpus_limit_counts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2e8, 8e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3e8)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1e8)
    with pytest.raises(TooLargeError, match=r"half of the 0\.4 GB"):
        limits.require_memory("This", 3e8, "", torch.device("cuda"))


def test_float64_steps_leave_an_mps_device_first(monkeypatch):
    class OnMps(torch.nn.Linear):
        """Stands in for a model on a device that has no float64."""

        cfg, place = None, "mps"

        def to(self, device):
            self.place = device
            return self

        def double(self):
            assert self.place == "cpu"
            return super().double()

    monkeypatch.setattr(precision, "device_of", lambda model: torch.device(model.place))
    model = OnMps(1, 1)
    assert precision.in_float64(model).weight.dtype == torch.float64 and model.place == "mps"
