"""A split is fixed, and nothing that it holds out is trained on."""

import pytest
import torch

import interp
from interp.errors import InputError
from interp.patching.edges.discovery import _four_sets
from interp.training import recipe
from tests.tasks.prompt_tasks import PROMPT_TASKS, Reverse, Subtraction, changed, prompt_texts

QUIET = {"progress": False, "device": "cpu"}


def prompts_in(part):
    return set(prompt_texts(part, part.every_input()))


@pytest.fixture
def trained_on(monkeypatch):
    """Every batch that a loss is made from."""
    batches = []
    original = recipe.training_logits

    def spy(family, toks, answers):
        batches.append(toks.clone())
        return original(family, toks, answers)

    monkeypatch.setattr(recipe, "training_logits", spy)
    return batches


@pytest.mark.parametrize("kind", PROMPT_TASKS)
def test_the_two_sides_share_out_the_prompts(kind):
    task = changed(kind, train_share=0.3)
    training, held_out = prompts_in(task.training), prompts_in(task.held_out)
    assert not training & held_out and training | held_out == task.slowly().keys()
    assert len(training) == len(task.slowly()) * 3 // 10
    assert prompts_in(changed(kind, train_share=0.3, split_seed=1).training) != training


def test_splits_never_change():
    """Checkpoints record a split by its share and seed."""
    small = interp.get_task("modular-addition").training.every_input()
    assert (len(small), int((small[:, 0] * 113 + small[:, 1]).sum())) == (3830, 24450901)
    large = interp.get_task("addition")
    prompts = large.dataset([f"{a:04}+0000=" for a in range(30)]).toks[:, :10]
    assert (~large.split.is_training(prompts)).nonzero()[:, 0].tolist() == [26]


def test_a_task_too_large_to_list_is_split_too():
    task = interp.get_task("maximum", values=5, seq_len=9)  # Two million prompts.
    training, held_out = (
        {tuple(row) for row in part.sample(20_000).toks.tolist()}
        for part in (task.training, task.held_out)
    )
    assert task.listed is None and not training & held_out
    assert task.split.is_training(task.sample(20_000).toks).double().mean() == pytest.approx(
        0.8, abs=0.01
    )


@pytest.mark.parametrize("batch_size", [32, "all"])
def test_training_sees_the_training_prompts_and_no_others(trained_on, batch_size):
    task = Subtraction()
    interp.train(task, steps=40, batch_size=batch_size, **QUIET)
    assert set(prompt_texts(task, torch.cat(trained_on))) == prompts_in(task.training)


def test_hardening_keeps_to_the_split(trained_on):
    task = Subtraction()
    model = interp.train(task, steps=1, **QUIET)
    given = task.held_out.every_input()
    hardened = interp.harden(model, given, rounds=1, steps=10, budget=200, progress=False).model
    assert len(trained_on) == 11
    assert set(prompt_texts(task, torch.cat(trained_on))) <= prompts_in(task.training)
    assert interp.record_of(hardened).training["split"] == task.split_record()


def test_the_user_can_list_the_training_prompts(trained_on):
    task = changed(Reverse, train_prompts=["abc>", "aaa>", "abc>"])
    interp.train(task, steps=2, **QUIET)
    assert set(prompt_texts(task, torch.cat(trained_on))) == {"abc>", "aaa>"}
    assert len(prompts_in(task.held_out)) == 25


def test_evaluate_and_the_curves_measure_each_side_whole():
    task = interp.get_task("modular-addition", modulus=11, train_share=0.5)
    model = interp.train(task, steps=60, d_mlp=32, batch_size="all", warmup=0, **QUIET)
    result = interp.evaluate(model)
    for part, measured in ((task.held_out, result), (task.training, result.training)):
        toks = part.every_input()
        logits, sums = model(toks)[:, -1], (toks[:, 0] + toks[:, 1]) % 11
        accuracy = float((logits.argmax(1) == sums).double().mean())
        loss = torch.nn.functional.cross_entropy(logits, sums).item()
        assert (measured.size, measured.accuracy) == (len(toks), pytest.approx(accuracy))
        assert measured.loss == pytest.approx(loss, rel=1e-3)
        assert interp.loss_curves(model)[part.part][60] == pytest.approx(loss, rel=1e-3)
        assert interp.loss_curves(model, "accuracy")[part.part][60] == pytest.approx(accuracy, 1e-4)
    assert result.training.accuracy > 0.9 > result.accuracy
    assert "61 held-out inputs" in result.summary()
    assert interp.record_of(model).training["validation_accuracy"] < 0.9


def test_a_checkpoint_records_its_split(tmp_path):
    task = interp.get_task("modular-addition", modulus=7, train_share=0.4, split_seed=5)
    file = interp.save_model(interp.train(task, steps=1, **QUIET), tmp_path / "m.safetensors")
    again = interp.record_of(interp.load_model(file)).task
    assert again.held_out.every_input().equal(task.held_out.every_input())


def test_another_split_than_the_models_is_refused(tmp_path):
    file = interp.save_model(interp.train(Reverse(), steps=1, **QUIET), tmp_path / "m.safetensors")
    other = changed(Reverse, split_seed=1)
    model = interp.load_model(file, task=other)
    for tool in (interp.evaluate, interp.harden, lambda x: interp.verify(x, other.held_out)):
        with pytest.raises(InputError, match="may have been trained on"):
            tool(model)
    assert interp.evaluate(model, changed(Reverse, train_share=1)).size == 27


def test_a_model_from_elsewhere_is_not_said_to_have_kept_to_the_split():
    model = interp.train(changed(Reverse, train_share=1), steps=1, **QUIET)
    for task in (Reverse(), Reverse().held_out):
        assert "records no split" in interp.evaluate(model, task).summary()
    assert "records no split" in interp.verify(model, Reverse().held_out).summary()
    assert "split" not in interp.verify(model, Reverse()).summary()


def test_a_circuit_is_judged_on_other_inputs_even_in_a_small_task():
    task = changed(Reverse, train_share=1)
    family = interp.Family.of(interp.train(task, steps=1, **QUIET))
    searched, judged = (set(prompt_texts(task, x)) for x in _four_sets(family, 32, 0).chunk(2))
    assert not searched & judged and len(searched | judged) > 20


def test_hardening_says_if_every_failure_is_held_out():
    model = interp.load_snapshots("modular-addition")[200]
    found = interp.find_adversarial(model, interp.get_task("modular-addition").held_out, budget=100)
    result = interp.harden(model, found, budget=100, progress=False)
    assert result.model is model and "every failure is held out" in result.summary()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (changed(Reverse, train_share=0.01), "leaves one side empty"),
        (changed(Reverse, train_share=30), "above 0 and at most 1"),
        (Reverse().held_out, "not for training"),
    ],
)
def test_a_split_that_cannot_be_trained_on_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        interp.train(task, steps=1, **QUIET)
