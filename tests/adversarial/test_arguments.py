"""The tools that take failures may be given a task in any of several ways, or not at all."""

import inspect

import pytest

import interp
from interp.errors import InputError
from tests.helpers import RunningMax, random_model

each_tool = pytest.mark.parametrize("tool", [interp.shrink, interp.explain_failure])
QUICKLY = {"rounds": 1, "steps": 2, "budget": 50, "progress": False}


@pytest.fixture
def few_verified(monkeypatch):
    monkeypatch.setattr("interp.adversarial.hardening.VERIFIED_INPUTS", 10)


@each_tool
def test_every_way_to_pass_a_failure(tool, model, task):
    failure = interp.find_adversarial(model, budget=1000)[0]
    results = [
        tool(model, failure),
        tool(model, failure.text),
        tool(model, failure.toks),
        tool(model, failure, task=task),
        tool(model, failure.text, task="first-unique"),
        tool(model, failure=failure),
        tool(model=model, task=task, failure=failure),
    ]
    for given in (task, "first-unique", None):
        results += [tool(model, given, failure), tool(model, given, failure=failure.text)]
    assert len({repr(result) for result in results}) == 1


@each_tool
def test_calls_that_make_no_sense(tool, model, task):
    assert list(inspect.signature(tool).parameters) == ["model", "failure", "task"]
    with pytest.raises(TypeError, match="failure"):
        tool(model, task)
    with pytest.raises(TypeError, match="multiple values"):
        tool(model, task, "?ab", task=task)


@each_tool
def test_a_failure_remembers_its_task(tool, model, task):
    del model.interp_record
    failure = interp.find_adversarial(model, task, budget=1000)[0]
    assert failure.task is task
    assert repr(tool(model, failure)) == repr(tool(model, task, failure))
    assert interp.record_of(model).task is None
    with pytest.raises(InputError, match="records no task"):
        tool(model, failure.toks)


def test_the_task_given_comes_first_and_then_the_failures(model, task):
    shorter = interp.get_task("first-unique", seq_len=12)
    failure = interp.find_adversarial(model, shorter, budget=1000)[0]
    assert interp.shrink(model, failure).task is shorter
    assert interp.shrink(model, failure, task=task).task is task


def test_every_way_to_pass_failures_to_harden(few_verified):
    model = random_model()
    task = RunningMax()
    found = interp.find_adversarial(model, task, budget=200)
    first, *others = [
        interp.harden(model, task, found, **QUICKLY),
        interp.harden(model, found, **QUICKLY),
        interp.harden(model, iter(found), **QUICKLY),
        interp.harden(model, [failure.text for failure in found], task=task, **QUICKLY),
        interp.harden(model, task, failures=found, **QUICKLY),
    ]
    assert all(other.model.embed.W_E.equal(first.model.embed.W_E) for other in others)
    without = interp.harden(model, task, **QUICKLY)
    assert not without.model.embed.W_E.equal(first.model.embed.W_E)
    with pytest.raises(InputError, match="a list of failures"):
        interp.harden(model, found[0])


def test_harden_with_a_tasks_name_or_with_nothing_found(model, few_verified):
    nothing = interp.find_adversarial(model, budget=200, position=1)
    del model.interp_record
    by_name = interp.harden(model, "first-unique", **QUICKLY)
    assert not nothing and interp.harden(model, nothing, **QUICKLY).rounds.equals(by_name.rounds)


def test_over_training_on_a_task_of_your_own(tmp_path):
    task = RunningMax()
    interp.train(task, steps=2, run_dir=tmp_path, progress=False, device="cpu")
    snapshots = interp.load_snapshots(tmp_path)
    expected = [interp.evaluate(model, task).accuracy for model in snapshots.values()]
    for run in (tmp_path, snapshots):
        curves = interp.over_training(run, interp.evaluate, task=task)
        assert curves["answers right"].tolist() == expected
    assert all(interp.record_of(model).task is None for model in snapshots.values())
    with pytest.raises(InputError, match="do not match"):
        interp.over_training(snapshots, lambda model: 0, task="first-unique")
