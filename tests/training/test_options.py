"""What users vary in training, against a loop of plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import interp
from interp.errors import InputError
from interp.training import fast_steps
from interp.training.transformer_recipe import TransformerRecipe
from tests.helpers import RunningMax, assert_close
from tests.tasks.prompt_tasks import Reverse

QUIET = {"progress": False, "device": "cpu"}
GATED = {"d_mlp": 16, "gated_mlp": True, "act_fn": "silu"}
ARCHITECTURES = {
    "wide heads": {"d_head": 20},
    "no norm": {"normalization_type": None, "d_mlp": 16},
    "rms": {"normalization_type": "RMS"},
    "no gains": {"normalization_type": "LNPre"},
    "rotary": {"positional_embedding_type": "rotary", "rotary_dim": 6},
    "alibi": {"positional_embedding_type": "alibi"},
    "shortformer": {"positional_embedding_type": "shortformer"},
    "gated": GATED,
    "parallel": {"d_mlp": 16, "parallel_attn_mlp": True},
    "llama": {"n_key_value_heads": 1, "positional_embedding_type": "rotary"} | GATED,
    "bidirectional": {"attention_dir": "bidirectional"},
}
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=0.3),
    "adam": lambda weights: torch.optim.Adam(weights, 0.01, (0.8, 0.9), weight_decay=0.3),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, (0.8, 0.9), weight_decay=0.3),
}
PLAIN = {"batch_size": "all", "warmup": 0, "decay": 0, "clip": None, "weight_decay": 0.3}


def assert_trains_as_a_plain_loop(folder, optimizer, **architecture):
    task = Reverse()
    if architecture.get("attention_dir"):
        task = interp.get_task("maximum", values=3)
    settings = PLAIN | architecture | {"optimizer": optimizer, "betas": (0.8, 0.9)}
    ours = interp.train(task, steps=4, run_dir=folder, **settings, **QUIET)
    theirs = interp.load_snapshots(folder, fold=False, task=task)[0]
    stepper = OPTIMIZERS[optimizer](theirs.parameters())
    toks = task.training.every_input()
    counts = task.counts(toks)
    start = theirs(toks).detach()
    for _ in range(4):
        stepper.zero_grad()
        F.cross_entropy(theirs(toks)[counts], task.label(toks)[counts]).backward()
        stepper.step()
    assert_close(ours(toks)[counts], theirs(toks)[counts], 1e-3)
    assert (theirs(toks) - start).abs().max() > 0.1
    return ours


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers(tmp_path, optimizer):
    assert_trains_as_a_plain_loop(tmp_path, optimizer)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_train_save_and_harden(tmp_path, name):
    model = assert_trains_as_a_plain_loop(tmp_path, "sgd", **ARCHITECTURES[name])
    task = interp.record_of(model).task
    toks = task.every_input()
    again = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"), task=task)
    assert_close(again(toks).log_softmax(-1), model(toks).log_softmax(-1), 1e-4)
    hardened = interp.harden(model, rounds=1, steps=25, budget=60, progress=False).model
    assert interp.evaluate(hardened).training.loss < interp.evaluate(model).training.loss


def test_a_faulty_fast_step_is_not_taken(tmp_path, monkeypatch):
    calls = []
    original = fast_steps.last_logits

    def faulty(*arguments):
        calls.append(arguments)
        return 1.1 * original(*arguments)

    monkeypatch.setattr(fast_steps, "last_logits", faulty)
    assert_trains_as_a_plain_loop(tmp_path, "sgd")
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("snapshots", "steps"), [(2, [0, 3, 6]), ([1, 2], [0, 1, 2, 6]), (range(4, 6), [0, 4, 5, 6])]
)
def test_the_snapshot_schedule(tmp_path, snapshots, steps):
    interp.train("maximum", steps=6, snapshots=snapshots, run_dir=tmp_path, **QUIET)
    assert list(interp.load_snapshots(tmp_path)) == steps


def test_without_a_split_the_curve_is_the_loss_of_each_batch(tmp_path):
    model = interp.train(RunningMax(), steps=21, **QUIET)
    again = interp.load_model(interp.save_model(model, tmp_path / "m.safetensors"))
    curve = interp.loss_curves(again)["training"]
    assert list(curve.index) == [0, 5, 10, 15, 20] and curve[20] < curve[0]
    with pytest.raises(InputError, match="only for a task with a split"):
        interp.loss_curves(model, "accuracy")


def test_a_resumed_run_has_the_curves_of_an_unbroken_one(tmp_path, monkeypatch):
    settings = {"steps": 20, "optimizer": "adamw", **QUIET}
    whole = interp.train("maximum", **settings)
    original = TransformerRecipe.rate_at

    def interrupt(self, step):
        if step == 10:
            raise KeyboardInterrupt
        return original(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("interp.training.loop.SECONDS_BETWEEN_SAVES", -1)
        patch.setattr(TransformerRecipe, "rate_at", interrupt)
        interp.train("maximum", run_dir=tmp_path, **settings)
    resumed = interp.train("maximum", run_dir=tmp_path, **settings)
    assert interp.loss_curves(resumed).to_frame().equals(interp.loss_curves(whole).to_frame())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "lion"}, "optimizer 'lion'.*adamw"),
        ({"batch_size": "all"}, "few enough prompts to list"),
        ({"batch_size": "full"}, "batch_size"),
        ({"gated_mlp": True}, "set d_mlp too"),
        ({"rotary_dim": 4}, "needs positional_embedding_type"),
        ({"positional_embedding_type": "rotary", "rotary_dim": 3}, "must be even"),
        ({"normalization_type": "batch"}, "normalization_type"),
        ({"n_key_value_heads": 2}, "3 heads cannot share 2 key heads"),
        ({"optimizer": "AdamW"}, "Did you mean 'adamw'"),
        ({"snapshots": (9,), "run_dir": "unused"}, "past the last"),
        ({"snapshots": 3}, "pass run_dir="),
        ({"weight_decay": -1.0}, "weight_decay"),
    ],
)
def test_faulty_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        interp.train(RunningMax(), steps=1, **changes, **QUIET)
