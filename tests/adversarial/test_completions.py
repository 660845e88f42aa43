"""`verify`, `complete` and the search on tasks with prompts, against one forward pass a token."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import interp
from interp.adversarial.prompt_judging import PromptEnumerator
from interp.errors import InputError, TooLargeError, UnsupportedError
from interp.models.transformer import siblings
from interp.tasks.base import Answers
from tests.helpers import VARIANTS, RunningMax, random_model, random_toks
from tests.tasks.prompt_tasks import (
    PROMPT_TASKS,
    Deduplicated,
    Overlapping,
    Palindrome,
    Reverse,
    Sorting,
    Subtraction,
    changed,
    prompt_texts,
)


def model_for(task, variant="plain"):
    sizes = {"d_vocab": len(task.vocab), "d_vocab_out": len(task.outputs), "n_ctx": task.seq_len}
    return random_model(variant, **sizes)


@pytest.fixture(scope="module")
def half_trained():
    return interp.train(Subtraction(), steps=60, warmup=5, progress=False, device="cpu").double()


@torch.no_grad()
def write_slowly(model, task, prompt, greedy):
    """What the model writes, and the margin of the right token at each step."""
    text, written, margins = prompt, "", []
    answer = task.slowly()[prompt]
    for right in answer:
        position = len(text) - 1
        seen = text if greedy or len(answer) == 1 else prompt + answer
        logits = model(torch.tensor([[task.vocab.index(word) for word in seen]]))[0, position]
        by_word = dict(zip(task.outputs, logits.tolist(), strict=True))
        written += max(by_word, key=by_word.get)
        margins.append(by_word.pop(right) - max(by_word.values()))
        text += written[-1] if greedy else right
    return written, margins


def assert_counts(proof, model, task, prompts, greedy=False):
    margins = {prompt: write_slowly(model, task, prompt, greedy)[1] for prompt in prompts}
    if greedy:
        least = {x: next((m for m in row if m <= 0), min(row)) for x, row in margins.items()}
    else:
        least = {prompt: min(row) for prompt, row in margins.items()}
    assert proof.inputs == len(prompts)
    assert proof.judged == len(prompts) * task.answer_length
    assert proof.failures == sum(margin <= 0 for margin in least.values()) > 0
    assert proof.smallest_margin == pytest.approx(min(least.values()), abs=1e-4)
    worst = sorted(margin for margin in least.values() if margin <= 0)[:20]
    assert [example.margin for example in proof.examples] == pytest.approx(worst, abs=1e-4)


@pytest.mark.parametrize("kind", PROMPT_TASKS)
@pytest.mark.parametrize("greedy", [False, True])
def test_every_prompt(kind, greedy):
    task = kind()
    model = model_for(task, "mlp")
    proof = interp.verify(model, task, greedy=greedy, progress=False)
    assert_counts(proof, model, task, task.slowly(), greedy)


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"classifier", "bidirectional"}))
def test_every_architecture(variant):
    task = Reverse()
    model = model_for(task, variant)
    assert_counts(interp.verify(model, task, progress=False), model, task, task.slowly())


def test_a_bidirectional_model_may_classify_but_not_read_its_answers():
    task = Palindrome()
    model = model_for(task, "bidirectional")
    assert_counts(interp.verify(model, task, progress=False), model, task, task.slowly())
    with pytest.raises(InputError, match="could read them there"):
        interp.verify(model_for(Reverse(), "bidirectional"), Reverse())


@pytest.mark.parametrize("greedy", [False, True])
def test_a_model_that_is_often_right(half_trained, greedy, monkeypatch):
    task, shared = Subtraction(), []
    original = PromptEnumerator._sharing_stems
    monkeypatch.setattr(
        PromptEnumerator, "_sharing_stems", lambda *x: shared.append(x) or original(*x)
    )
    proof = interp.verify(half_trained, greedy=greedy, progress=False)
    assert len(shared) > 1 and proof.failures < 0.8 * proof.inputs
    assert_counts(proof, half_trained, task, task.slowly(), greedy)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("steps", [8, 100])
def test_padding_that_is_not_scored(greedy, steps):
    task = changed(Deduplicated, train_share=1)
    model = interp.train(task, steps=steps, warmup=5, progress=False, device="cpu")
    toks = task.every_input()
    said = model(toks)[:, 3:6].argmax(-1)
    fails = ((said != toks[:, 4:]) & (toks[:, 4:] != 4)).any(1)
    assert fails.any() == (steps == 8)
    proof = interp.verify(model, greedy=greedy, progress=False)
    assert (proof.failures, proof.judged) == (fails.sum(), (toks[:, 4:] != 4).sum())
    assert interp.complete(model, toks).to_frame()["right"].tolist() == (~fails).tolist()
    accuracy = interp.evaluate(model, greedy=greedy).sequence_accuracy
    assert accuracy == pytest.approx(1 - fails.sum().item() / 27)


def test_several_right_answers():
    def any_letter_shown(self, toks):
        rows, positions, valid = interp.PromptTask.answers(self, toks)
        return Answers(rows, positions, valid.scatter(1, toks[rows, :3], True))

    task = changed(Overlapping, answers=any_letter_shown)
    model, toks = model_for(task), task.every_input()
    fails = (model(toks)[:, -1:].argmax(-1) != toks).all(1).sum()
    assert interp.verify(model, task, greedy=True, progress=False).failures == fails
    longer = changed(Reverse, answers=any_letter_shown)
    with pytest.raises(UnsupportedError, match="cannot judge a greedy completion"):
        interp.verify(model_for(longer), longer, greedy=True, progress=False)


def test_one_side_of_the_split(half_trained):
    part = Subtraction().held_out
    proof = interp.verify(half_trained, part, progress=False)
    assert_counts(proof, half_trained, part, prompt_texts(part, part.every_input()))
    assert "held-out" in proof.summary()


def test_a_faulty_kernel_steps_aside(monkeypatch):
    task = Sorting()
    model, original = model_for(task), siblings.SiblingPass.branch
    monkeypatch.setattr(siblings.SiblingPass, "branch", lambda *x: original(*x) * 1.01)
    assert_counts(interp.verify(model, task, progress=False), model, task, task.slowly())


def test_a_users_hook_counts():
    task = Reverse()
    model = model_for(task)
    with model.hooks([("blocks.0.attn.hook_z", lambda z, hook: -z)]):
        assert_counts(interp.verify(model, task, progress=False), model, task, task.slowly())


def test_shards_workers_and_resuming(half_trained, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.adversarial.shards.SHARD_INPUTS", 40)
    file, task = tmp_path / "progress.json", Subtraction()
    with ThreadPoolExecutor(2) as pool:
        proof = interp.verify(half_trained, executor=pool, resume=file, progress=False)
    assert_counts(proof, half_trained, task, task.slowly())
    assert interp.verify(half_trained, resume=file, progress=False).failures == proof.failures
    for other in ({"greedy": True}, {"task": task.held_out}):
        with pytest.raises(InputError, match=r"progress\.json"):
            interp.verify(half_trained, resume=file, progress=False, **other)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("form", ["list", "texts", "rows", "batches"])
def test_inputs_of_the_users(half_trained, form, greedy, monkeypatch):
    monkeypatch.setattr("interp.adversarial.given_inputs.READ_AT_ONCE", 16)
    task = Subtraction()
    prompts = list(task.slowly())[::2]
    toks = task.dataset(prompts).toks
    given = {
        "list": prompts,
        "texts": iter(prompts),
        "rows": iter(toks),
        "batches": iter(toks.split(7)),
    }
    proof = interp.verify(half_trained, toks=given[form], greedy=greedy, progress=False)
    assert_counts(proof, half_trained, task, prompts, greedy)


def test_an_iterator_for_a_task_without_prompts():
    model, task, toks = random_model(), RunningMax(), random_toks(batch=40)
    rows = [row[: 1 + index % 3] for index, row in enumerate(toks)]
    proof = interp.verify(model, task, toks=iter(rows), progress=False)
    fails = [(model(x[None])[0].argmax(1) != x.cummax(0).values).any().item() for x in rows]
    assert proof.failures_by_length == {length + 1: sum(fails[length::3]) for length in range(3)}
    assert proof.judged == sum(map(len, rows))


def test_completions_and_their_accuracy(half_trained):
    task = Subtraction()
    answers = task.slowly()
    written = [write_slowly(half_trained, task, prompt, greedy=True)[0] for prompt in answers]
    result = interp.complete(half_trained, list(answers))
    assert [result[row] for row in range(len(answers))] == written
    pairs = list(zip(written, answers.values(), strict=True))
    assert result.to_frame()["right"].tolist() == [a == b for a, b in pairs]
    right = sum(x == y for a, b in pairs for x, y in zip(a, b, strict=True))
    greedy = interp.evaluate(half_trained, data=list(answers), greedy=True)
    assert greedy.accuracy == pytest.approx(right / (2 * len(answers)))
    assert greedy.accuracy != interp.evaluate(half_trained, data=list(answers)).accuracy


def test_the_search_and_shrinking_keep_to_the_format(half_trained):
    task = Subtraction()
    found = interp.find_adversarial(half_trained, budget=1000)
    small = interp.shrink(half_trained, found[0])
    for failure in (*found, small):
        (prompt,) = prompt_texts(task, failure.toks)
        margins = write_slowly(half_trained, task, prompt, greedy=False)[1]
        assert failure.margin == pytest.approx(margins[failure.position - 5]) and failure.margin < 0
    assert found[0].margin == pytest.approx(interp.verify(half_trained).smallest_margin)
    assert interp.explain_failure(half_trained, small).to_frame() is not None


def test_arenas_sorting_model_fails_on_large_gaps(reference):
    model = interp.load_model(reference / "sorted_list_model.pt", task="sorted-list")
    task = interp.get_task("sorted-list")
    usual = task.sample(1000).toks[:, 11:].diff().double().quantile(0.95)
    worst = interp.find_adversarial(model, budget=5000)[:10]
    gaps = [task.variables["gap"](x.toks)[0, x.position] for x in worst]
    assert min(gaps) > usual


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: interp.verify(x, max_len=3), InputError, "Leave max_len out"),
        (lambda x: interp.verify(x, toks=iter([])), InputError, "no inputs"),
        (lambda x: interp.verify(x, toks=["01-02="]), InputError, "rules out"),
        (lambda x: interp.verify(x, toks=["02-01="], resume="x"), InputError, "not for toks"),
        (lambda x: interp.complete(x, "02-0"), InputError, "has 6 tokens"),
        (lambda _: interp.complete(random_model(), "01", task=RunningMax()), InputError, "no Prom"),
        (lambda _: interp.verify(random_model(), RunningMax()), InputError, "give max_len"),
        (lambda _: interp.verify(interp.load_model("sorted-list")), TooLargeError, "4.6e.16 prom"),
    ],
)
def test_refusals(half_trained, call, error, message):
    with pytest.raises(error, match=message):
        call(half_trained)
