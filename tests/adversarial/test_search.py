import json

import networkx as nx
import pandas as pd
import pytest

import interp
from interp.errors import InputError
from tests.architectures.families import random_bridge
from tests.architectures.hook_loops import Echo
from tests.helpers import (
    RunningMax,
    assert_close,
    random_model,
    slow_answers,
    slow_first_unique,
)


def assert_fails(model, task, failure):
    logits = model(task.encode(failure.text))[0, failure.position]
    assert failure.expected == slow_first_unique(failure.text[: failure.position + 1])
    assert task.vocab[logits.argmax()] == failure.predicted != failure.expected
    assert_close(failure.margin, logits[task.vocab.index(failure.expected)] - logits.max(), 1e-4)


def test_failures_are_real_distinct_and_within_budget(model, task):
    rows = []
    model.add_perma_hook("hook_embed", lambda x, hook: rows.append(len(x)))
    found = interp.find_adversarial(model, task, budget=2000)
    assert sum(rows) == found.evaluations <= 2000
    assert [x.margin for x in found] == sorted(x.margin for x in found) and len(found) > 20
    assert len({x.text[: x.position + 1] for x in found}) == len(found)
    assert found.groups()["count"].sum() == len(found)
    for failure in found:
        assert_fails(model, task, failure)
    assert [x.text for x in interp.find_adversarial(model, task, budget=2000)] == [
        x.text for x in found
    ]


@pytest.mark.parametrize(
    ("goal", "holds"),
    [
        ({"goal": "confusion"}, lambda x: "?" not in (x.expected, x.predicted)),
        ({"predicted": "d"}, lambda x: x.predicted == "d"),
        ({"position": 9}, lambda x: x.position == 9),
        ({"prefix": "?abc"}, lambda x: x.text.startswith("?abc")),
        ({"constraint": lambda toks: (toks != 1).all()}, lambda x: "b" not in x.text),
    ],
)
def test_goals_hold_through_search_and_shrinking(model, task, goal, holds):
    found = interp.find_adversarial(model, budget=4000, **goal)
    for failure in (*found[:10], interp.shrink(model, task, found[0])):
        assert holds(failure)
        assert_fails(model, task, failure)


@pytest.mark.parametrize("seed", range(5))
def test_arenas_worst_confusions(arena, seed):
    assert interp.find_adversarial(arena, goal="confusion", seed=seed)[0].margin <= -70


def test_overloading_a_head(model):
    served, seen = interp.head_roles(model, size=100).tokens("serves")["1.0"], []
    model.add_perma_hook("hook_embed", lambda x, hook: seen.append(len(x)))
    found = interp.find_adversarial(model, budget=600, overload="1.0")
    assert sum(seen) == found.evaluations <= 600
    assert sum(letter in served for letter in found[0].text) > len(found[0].text) / 2
    with pytest.raises(InputError, match="serves no token"):
        interp.find_adversarial(model, overload="0.1")


def test_finding_nothing(model):
    found = interp.find_adversarial(model, budget=500, position=1)
    assert not found and found.closest.margin > 0
    assert "No failure found" in repr(found) and "closest call" in repr(found)


def test_nothing_simpler_than_a_shrunk_failure_fails(model, task):
    small = interp.shrink(model, task, interp.find_adversarial(model, budget=2000)[0])
    for toks in task.simplify(small.toks[0]):
        assert model(toks[None]).argmax(-1).equal(task.label(toks[None]))


def test_explanation(model, task):
    failure = interp.find_adversarial(model, budget=2000)[0]
    why = interp.explain_failure(model, task, failure)
    near = model(task.encode(why.nearest))[0, failure.position]
    assert task.vocab[near.argmax()] == failure.expected == slow_first_unique(why.nearest)
    gap = near[task.vocab.index(failure.predicted)] - near.max()
    assert_close(why.values.sum(0), [-failure.margin, gap.item()], 1e-4)


@pytest.mark.parametrize(("name", "budget"), [("propagator", 5000), ("or-join", 1500)])
def test_graphs_that_break_perfect_models(name, budget):
    model = interp.load_model(name)
    worst = interp.find_adversarial(model, budget=budget)[0]
    small = interp.shrink(model, None, worst)
    assert len(small.text) < len(worst.text)
    for failure in (worst, small):
        question = interp.Question.parse(failure.text)
        assert nx.is_directed_acyclic_graph(question.to_networkx())
        assert int(model(failure.toks).argmax()) not in slow_answers(question)
    assert_close(interp.explain_failure(model, None, small).values.sum(0)[0], -small.margin, 1e-3)


def test_exports_keep_text_as_text(tmp_path):
    class Formulas(RunningMax):
        vocab = ("=1+1", "@a", "+b", "-c", "</script>", 'd"', "e,")

    found = interp.find_adversarial(random_model(), Formulas(), budget=400)
    lines = [json.loads(x) for x in found.save(tmp_path / "f.jsonl").read_text().splitlines()]
    assert [(x["text"], x["toks"]) for x in lines] == [(x.text, x.toks[0].tolist()) for x in found]
    table = pd.read_csv(found.save(tmp_path / "f.csv"))
    assert [x.removeprefix("'") for x in table["text"]] == [x.text for x in found]
    cells = table[["text", "expected", "predicted", "kind"]].stack()
    assert cells.str.startswith("'").any() and not cells.str.match("[=+@-]").any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0}, "budget must be"),
        ({"constraint": lambda toks: False}, "meets the constraint"),
        ({"position": 0, "goal": "confusion"}, "can go wrong as the goal asks"),
        ({"task": "search"}, "do not match"),
        ({"predicted": "z"}, "Unknown answer"),
        ({"prefix": "a" * 20}, "prefix has 21"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(InputError, match=cause):
        interp.find_adversarial(model, **options)


def test_shrinking_a_right_answer_is_refused(model):
    with pytest.raises(InputError, match="does not fail"):
        interp.shrink(model, None, "?abc")


@pytest.mark.parametrize("family", ["Llama", "GPT-2", "Gemma"])
def test_hardening_a_bridge_leaves_the_original_alone(family):
    model, task = random_bridge(family), Echo()
    before = interp.evaluate(model, task).loss
    hardened = interp.harden(model, task, rounds=1, steps=30, budget=100, progress=False).model
    assert interp.evaluate(hardened).loss < 0.9 * before
    assert interp.evaluate(model, task).loss == before


def test_hardening_trains_a_copy_on_the_failures(model, task, monkeypatch):
    monkeypatch.setattr("interp.adversarial.hardening.VERIFIED_INPUTS", 100)
    before, found = model.embed.W_E.clone(), interp.find_adversarial(model, budget=2000)
    result = interp.harden(model, task, found, rounds=1, steps=80, budget=2000, progress=False)
    still = [x for x in found if interp.evaluate(result.model, data=x.toks).accuracy < 1]
    assert len(still) < len(found) / 4 and model.embed.W_E.equal(before)
    assert result.rounds["round"].tolist() == [0, 1]
