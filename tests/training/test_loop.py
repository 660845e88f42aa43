import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import interp
from interp.errors import CheckpointError, InputError, TrainingError
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER
from interp.training.recipes import RECIPES
from interp.training.search_transformer_recipe import SearchTransformerRecipe
from interp.training.transformer_recipe import TransformerRecipe
from tests.helpers import RunningMax

QUIET = {"progress": False, "device": "cpu"}


def same_weights(model, other):
    return all(a.equal(b) for a, b in zip(model.parameters(), other.parameters(), strict=True))


def test_a_users_task_is_learnt_without_touching_global_randomness():
    state, model = torch.get_rng_state(), interp.train(RunningMax(), steps=150, **QUIET)
    assert torch.get_rng_state().equal(state)
    assert interp.evaluate(model).accuracy > 0.99


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs_and_repeats(name, monkeypatch):
    monkeypatch.setattr(type(RECIPES[name]), "validate", lambda *_: 1.0)  # It is most of the time.
    first, second, other = (
        interp.train(name, seed, steps=2, batch_size=8, **QUIET) for seed in (1, 1, 2)
    )
    assert same_weights(first, second) and not same_weights(first, other)


def test_the_authors_shape_keeps_its_embeddings():
    recipe = SearchTransformerRecipe.authors(5, n_layers=2, steps=3, batch_size=6)
    model = interp.train(recipe, **QUIET)
    assert (model.cfg.n_heads, model.cfg.d_model) == (1, 46)
    assert model.embed.W_E.equal(torch.eye(46)[:10])


@pytest.mark.parametrize("name", ["first-unique", "search-transformer", "propagator"])
def test_embeddings_read_outs_and_biases_are_not_hidden_matrices(name):
    recipe = RECIPES[name]
    model = recipe.build(torch.Generator())
    hidden = set(recipe.hidden_matrices(model))
    outer = [weight for weight in model.parameters() if weight.ndim > 1 and weight not in hidden]
    if name == "propagator":
        assert set(outer) == {model.start.tok, model.start.c}
    else:  # Only a HookedTransformer has biases with an axis for the heads.
        biases = 3 * recipe.n_layers if HAS_HOOKED_TRANSFORMER else 0
        assert len(outer) == 3 + biases
    assert hidden and all(weight.ndim > 1 for weight in hidden)


def test_hooks_act_in_training():
    def silence(z, hook):
        return z * 0

    hooks = [("blocks.0.attn.hook_z", silence), ("blocks.1.attn.hook_z", silence)]
    assert (
        interp.evaluate(interp.train(RunningMax(), steps=150, hooks=hooks, **QUIET)).accuracy < 0.8
    )


def test_a_stall_restarts_and_the_examples_are_counted():
    class StallsOnce(TransformerRecipe):
        scores = iter([0.0, 1.0, 1.0])

        def validate(self, model, step, generator):
            return next(self.scores)

    recipe = StallsOnce(task=RunningMax(), steps=4, batch_size=10, checks=((2, 0.5),))
    training = interp.record_of(interp.train(recipe, **QUIET)).training
    assert (training["attempt"], training["examples"]) == (1, 60)
    with pytest.raises(TrainingError, match="All 2 attempts failed"):
        interp.train(
            replace(RECIPES["first-unique"], steps=2, checks=((2, 0.9),), attempts=2), **QUIET
        )


KILLED = """
import os, signal, sys, interp
from interp.training import loop
loop.SECONDS_BETWEEN_SAVES = -1
writes, sync = iter(range(1, 99)), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == 16 else sync(file)
import torch; torch.set_num_threads(1)
interp.train("first-unique", steps=20, batch_size=8, run_dir=sys.argv[1], device="cpu")
"""


def test_a_run_killed_while_saving_resumes_to_the_same_model(tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    assert 0 < max(interp.load_snapshots(tmp_path)) < 20
    whole = interp.train("first-unique", steps=20, batch_size=8, **QUIET)
    steps, batch = [], TransformerRecipe.batch
    monkeypatch.setattr(
        TransformerRecipe, "batch", lambda *args: steps.append(args[1]) or batch(*args)
    )
    resumed = interp.train("first-unique", steps=20, batch_size=8, run_dir=tmp_path, **QUIET)
    assert steps[0] > 0 and same_weights(resumed, whole)
    with pytest.raises(InputError, match="another recipe or seed"):
        interp.train("first-unique", seed=1, run_dir=tmp_path, **QUIET)


def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, model, propagator, monkeypatch):
    before = interp.save_model(model, file := tmp_path / "m.safetensors").read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space left"):
        interp.save_model(propagator, file)
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"steps": 0}, "steps must be"),
        ({"stpes": 1}, "Did you mean 'steps'"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_bad_settings(changes, cause):
    with pytest.raises(InputError, match=cause):
        interp.train("first-unique", **changes)


def test_a_folder_is_not_reused_once_the_label_is_edited(tmp_path):
    def task_with(label):
        return type("Mine", (RunningMax,), {"label": label})()

    def labeller(shift):
        return lambda self, toks: (toks + shift) % 7

    options = {"steps": 3, "run_dir": tmp_path, **QUIET}
    first = interp.train(task_with(labeller(1)), **options)
    assert same_weights(interp.train(task_with(labeller(1)), **options), first)
    with pytest.raises(InputError, match="before the task or a hook was changed"):
        interp.train(task_with(labeller(2)), **options)


def test_a_folder_is_not_reused_once_a_hook_is_edited(tmp_path):
    options, site = {"steps": 3, "run_dir": tmp_path, **QUIET}, "blocks.0.attn.hook_z"
    interp.train("first-unique", hooks=[(site, lambda z, hook: 2 * z)], **options)
    with pytest.raises(InputError, match="before the task or a hook was changed"):
        interp.train("first-unique", hooks=[(site, lambda z, hook: 3 * z)], **options)


def test_two_runs_never_share_a_folder(tmp_path):
    class StartsAnother(TransformerRecipe):
        def validate(self, model, step, generator):
            with pytest.raises(InputError, match="Another run is training"):
                interp.train(self, run_dir=tmp_path / "a", **QUIET)
            return 1.0

    interp.train(StartsAnother(task=RunningMax(), steps=2), run_dir=tmp_path / "a", **QUIET)
    interp.train(RunningMax(), seed=1, steps=5, run_dir=tmp_path / "b", **QUIET)
    (tmp_path / "b/step-000005.safetensors").rename(tmp_path / "a/step-000005.safetensors")
    with pytest.raises(CheckpointError, match="snapshots of 2 runs"):
        interp.load_snapshots(tmp_path / "a")


def test_a_failed_attempts_snapshots_are_removed(tmp_path):
    class StopsInItsSecondAttempt(TransformerRecipe):
        scores = iter([1.0, 0.0, 0.0])

        def validate(self, model, step, generator):
            return next(self.scores)

    checks = ((2, 0.5), (10, 0.5))
    recipe = StopsInItsSecondAttempt(task=RunningMax(), steps=10, checks=checks, attempts=2)
    with pytest.raises(TrainingError):
        interp.train(recipe, run_dir=tmp_path, **QUIET)
    snapshots = interp.load_snapshots(tmp_path).values()
    assert {interp.record_of(model).training["attempt"] for model in snapshots} == {1}


@pytest.mark.parametrize("carry", ["partial", "closure"])
def test_a_hooks_values_are_part_of_the_run(tmp_path, carry):
    def scale(z, hook, factor):
        return factor * z

    def train(factor):
        hook = partial(scale, factor=factor) if carry == "partial" else lambda z, hook: factor * z
        hooks = [("blocks.0.attn.hook_z", hook)]
        return interp.train("first-unique", hooks=hooks, steps=2, run_dir=tmp_path, **QUIET)

    assert same_weights(train(0.0), train(0.0))
    with pytest.raises(InputError, match="before the task or a hook was changed"):
        train(1.0)
