"""What the shipped checkpoints score."""

import pytest
import torch

import interp
from interp.models.family import family_of
from interp.models.scoring import score
from tests.helpers import shuffled_reference, slow_first_unique


def accuracy(name, size, **settings):
    task = interp.get_task("search", **settings)
    return (
        score(family_of(interp.load_model(name)), task, task.sample(size, seed=9).toks)
        .right.double()
        .mean()
    )


@pytest.mark.parametrize("name", ["first-unique", "first-unique-no-self"])
def test_first_unique(name):
    assert interp.evaluate(interp.load_model(name), size=10_000).accuracy >= 0.999


@pytest.mark.parametrize("name", ["addition", "sorted-list", "modular-addition", "maximum"])
def test_held_out_answers(name):
    model = interp.load_model(name)
    result = interp.evaluate(model, size=10_000)
    assert result.inputs == "held-out inputs" and result.sequence_accuracy >= 0.999
    assert interp.record_of(model).training["split"] == interp.get_task(name).split_record()


def test_modular_addition_groks():
    snapshots = interp.load_snapshots("modular-addition")
    results = {step: interp.evaluate(model) for step, model in snapshots.items()}
    assert results[100].training.accuracy == 1 and results[100].accuracy < 0.2
    assert any(0.3 < result.accuracy < 0.9 for result in results.values())
    assert max(results) == 1000 and results[1000].accuracy == 1


def test_eight_frequencies_hold_most_of_its_embedding():
    embedding = interp.load_model("modular-addition", fold=False).embed.W_E[:113]
    power = torch.fft.fft(embedding, dim=0).abs().square().sum(1)
    with_its_mirror = 2 * power[1:57]
    assert with_its_mirror.topk(8).values.sum() > 0.85 * power.sum()


def test_evaluate_counts_as_a_loop_does(task):
    model, data = interp.load_snapshots("first-unique")[389], task.sample(40, seed=42)
    right = [
        [
            task.vocab[said] == slow_first_unique("".join(text[: i + 1]))
            for i, said in enumerate(row)
        ]
        for text, row in zip(data.str_toks, model(data.toks).argmax(-1), strict=True)
    ]
    result = interp.evaluate(model, size=40)
    assert result.accuracy == pytest.approx(sum(map(sum, right)) / 800) and result.accuracy < 1
    assert result.sequence_accuracy == pytest.approx(sum(map(all, right)) / 40)
    assert result[19] == pytest.approx(sum(row[19] for row in right) / 40)


@pytest.mark.parametrize(
    ("name", "vertices", "size", "balanced", "random"),
    [
        ("propagator", 125, 100, 1, 0.99),
        ("or-join", 49, 100, 0.99, 0.99),
        ("pair-state", 49, 100, 0.99, 0.99),
        ("search-transformer", 31, 500, 0.99, 0.95),
    ],
)
def test_fresh_questions(name, vertices, size, balanced, random):
    assert accuracy(name, size, vertices=vertices) >= balanced
    assert accuracy(name, size, vertices=vertices, graphs="random", test=True) >= random


@pytest.mark.parametrize(
    ("name", "size", "by_lookahead", "random"),
    [
        *(
            (name, size, 1, 0.99)
            for name in ("propagator", "propagator-robust")
            for size in (49, 125, 250)
        ),
        ("or-join", 125, 0.996, 0.99),
        ("pair-state", 49, 0.99, 0.99),
    ],
)
def test_the_authors_questions(reference, name, size, by_lookahead, random):
    toks, is_random = shuffled_reference(reference, size)
    right = score(
        family_of(interp.load_model(name)), interp.get_task("search", vertices=size), toks
    ).right
    assert right[~is_random].double().mean() >= by_lookahead
    assert right[is_random].double().mean() >= random


@pytest.mark.parametrize(("file", "answer"), [("question_25.txt", 6), ("question_250.txt", 219)])
def test_pasted_questions(reference, propagator, file, answer):
    assert interp.predict(propagator, interp.read_question(reference / file)) == answer


def test_only_the_robust_propagator_answers_long_combs():
    assert accuracy("propagator-robust", 200, vertices=121, graphs="comb") >= 0.99
    assert accuracy("propagator-robust", 40, vertices=121, graphs="comb", lookahead=40) == 1
    assert accuracy("propagator", 40, vertices=121, graphs="comb", lookahead=40) < 0.6
    assert accuracy("propagator-robust", 4, vertices=1000) == 1
