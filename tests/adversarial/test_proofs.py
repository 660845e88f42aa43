"""`verify` equals brute force or refuses, whatever the task scores and however it looks ahead."""

import itertools
import random

import pytest
import torch

import interp
from interp.errors import InputError
from interp.models.transformer import siblings
from interp.tasks.base import Answers
from tests.helpers import VARIANTS, RunningMax, random_model


def verify(*args, **options):
    return interp.verify(*args, progress=False, **options)


def positions(toks):
    return torch.arange(toks.shape[1]).expand_as(toks)


LABELS = {
    "largest so far": lambda toks: toks.cummax(1).values,
    "next token": lambda toks: toks.roll(-1, 1),
    "reversed": lambda toks: toks.flip(1),
    "rarely ahead": lambda toks: toks.where(toks[:, -4:].sum(1, keepdim=True) != 12, 0),
}
COUNTS = {
    "all": lambda toks: toks >= 0,
    "all but the last": lambda toks: positions(toks) < toks.shape[1] - 1,
    "the last": lambda toks: positions(toks) == toks.shape[1] - 1,
    "the second": lambda toks: positions(toks) == 1,
    "the first": lambda toks: positions(toks) == 0,
    "at a marker": lambda toks: toks == 3,
    "before a marker": lambda toks: toks.roll(-1, 1) == 3,
    "at a marker that is never listed": lambda toks: toks == 5,
}


def make_task(label="largest so far", counts="all", prefix=(), several=False):
    class Drawn(interp.Task):
        vocab, seq_len, alphabet = "0123456", 6, (0, 1, 2, 3)

        def label(self, toks):
            return LABELS[label](toks)

        def counts(self, toks):
            return COUNTS[counts](toks)

    class Several(Drawn):
        def answers(self, toks):
            rows, places, valid = super().answers(toks)
            return Answers(rows, places, valid | valid.roll(2, 1))

    task = Several() if several else Drawn()
    task.prefix = prefix
    return task


@torch.no_grad()
def every_answer(model, task, max_len):
    """For each input, each answer's right outputs and margin, one input at a time."""
    found = {}
    for length in range(0 if task.prefix else 1, max_len + 1):
        inputs = [(*task.prefix, *x) for x in itertools.product(task.alphabet, repeat=length)]
        for toks, logits in zip(inputs, model(torch.tensor(inputs)).tolist(), strict=True):
            found[toks] = {}
            for _, place, valid in zip(
                *(x.tolist() for x in task.answers(torch.tensor([toks]))), strict=True
            ):
                right = [x for x, ok in zip(logits[place], valid, strict=True) if ok]
                wrong = [x for x, ok in zip(logits[place], valid, strict=True) if not ok]
                found[toks][place] = valid, max(right) - max(wrong)
    return found


def brute_force(model, task, max_len):
    """Failures by length, the answers judged, and the smallest margin."""
    found = every_answer(model, task, max_len)

    def right_outputs(toks, before):
        return {place: valid for place, (valid, _) in found[toks].items() if place < before}

    last_only = model.cfg.attention_dir == "causal" and all(
        right_outputs(toks, len(toks) - 1) == right_outputs(toks[:-1], len(toks))
        for toks in found
        if toks[:-1] in found
    )
    failures, judged = dict.fromkeys(range(1, max_len + 1), 0), []
    for toks, answers in found.items():
        length = len(toks) - len(task.prefix)
        margins = [
            x for place, (_, x) in answers.items() if place == len(toks) - 1 or not last_only
        ]
        judged += margins if length or last_only else []
        if length and margins:
            failures[length] += min(margins) <= 0
    if judged and min(judged) <= 0 and not any(failures.values()):
        failures[0] = 1
    return failures, len(judged), min(judged, default=None)


@pytest.mark.parametrize("seed", range(60))
def test_random_tasks_and_models(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("interp.adversarial.shards.SHARD_INPUTS", rng.choice([4, 20, 1000]))
    label, counts = rng.choice([*LABELS, "largest so far"]), rng.choice([*COUNTS])
    task = make_task(label, counts, rng.choice([(), (6,)]), several=rng.random() < 0.3)
    variant = rng.choice([name for name in VARIANTS if name != "classifier"])
    model, max_len = random_model(variant, rng.choice([torch.float32, torch.float64]), seed), 4
    failures, judged, smallest = brute_force(model, task, max_len)
    if not judged:
        with pytest.raises(InputError, match="No answer counts"):
            verify(model, task, max_len=max_len)
        return
    proof = verify(model, task, max_len=max_len)
    assert (proof.failures_by_length, proof.judged) == (failures, judged)
    assert proof.smallest_margin == pytest.approx(smallest, abs=1e-4)
    assert (
        proof.worst is None
        if smallest > 0
        else proof.worst.margin == pytest.approx(smallest, abs=1e-4)
    )


def test_a_report_claims_no_proof_where_nothing_was_judged(tmp_path):
    class EndMarked(interp.Task):
        vocab, seq_len, alphabet = "012345$", 6, range(6)

        def draw(self, size, generator):
            return super().draw(size, generator).index_fill(1, torch.tensor(5), 6)

        def label(self, toks):
            return toks[:, :1].expand_as(toks)

        def counts(self, toks):
            return toks == 6

    page = interp.report(random_model(), tmp_path / "r.html", EndMarked()).read_text()
    assert "These counts are exact" not in page and "distinct failures" in page


def test_a_wrong_answer_in_the_prefix_is_a_failure():
    model, task = random_model(), make_task(counts="the first", prefix=(6,))
    assert model(torch.tensor([[6]])).argmax() != 6
    proof = verify(model, task, max_len=2)
    assert (proof.failures_by_length, proof.shortest.text) == ({0: 1, 1: 0, 2: 0}, "6")
    assert "already wrong in the prefix" in proof.summary()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_judged_by_its_own_pass(dtype):
    model, task = interp.load_model("first-unique", fold=False), interp.get_task("first-unique")
    header, weights = interp.models.checkpoints.describe(model)
    half = interp.models.checkpoints.rebuild(
        header, {k: (w + 0.03).to(dtype) for k, w in weights.items()}
    )
    toks = torch.tensor([(10, *x) for x in itertools.product(range(10), repeat=4)])
    logits, labels = half(toks)[:, -1], task.label(toks)[:, -1:]
    wrong = logits.gather(1, labels)[:, 0] <= logits.scatter(1, labels, -torch.inf).amax(1)
    assert verify(half, task, max_len=4).failures_by_length[4] == wrong.sum() > 0


def test_a_hook_that_holds_float32_tensors():
    model, task, mixer = random_model(dtype=torch.float32), make_task(), torch.eye(4).flip(0)
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z @ mixer)
    assert verify(model, task, max_len=3).failures_by_length == brute_force(model, task, 3)[0]


def test_a_faulty_kernel_is_not_believed(monkeypatch):
    step, model, task = siblings.sibling_step, random_model(), make_task()

    def faulty(layer, resid, qkv, past, hidden):
        after, keys_and_values = step(layer, resid, qkv, past, hidden)
        return after.flip(-1) if past.shape[3] == 2 else after, keys_and_values

    monkeypatch.setattr(siblings, "sibling_step", faulty)
    assert verify(model, task, max_len=4).failures_by_length == brute_force(model, task, 4)[0]


def scaled(factor):
    def build():
        model = random_model()
        model.add_hook("blocks.0.attn.hook_z", lambda z, hook: factor * z)
        return model

    return build


def rarely_hooked(start):
    def build():
        model, calls = random_model(), []

        def hook(x, hook):
            calls.append(1)
            is_rare = (x[:, : len(start)] == model.embed.W_E[start[: x.shape[1]]]).flatten(1).all(1)
            return x * (1 - 2.0 * is_rare * (x.shape[1] == 4))[:, None, None]

        model.add_hook("hook_embed", hook)
        return model

    return build


class OneLabelChanged(RunningMax):
    def label(self, toks):
        labels = super().label(toks)
        if toks.shape[1] == 4:
            labels[(toks == torch.tensor([3, 1, 4, 1])).all(1), -1] = 0
        return labels


class NextToken(RunningMax):
    def label(self, toks):
        return toks.roll(-1, 1)


class FewerCount(RunningMax):
    def counts(self, toks):
        return toks > 0


@pytest.mark.parametrize(
    ("first", "second", "task"),
    [
        (scaled(2), scaled(-1), RunningMax()),
        (rarely_hooked([0, 0, 0, 0]), rarely_hooked([2, 2, 1, 0]), RunningMax()),
        (random_model, random_model, NextToken()),
        (random_model, lambda: random_model(eps=0.1), RunningMax()),
        (random_model, lambda: random_model(attention_dir="bidirectional"), RunningMax()),
        (random_model, random_model, FewerCount()),
        (random_model, random_model, OneLabelChanged()),
    ],
    ids=["hook", "rare hook", "looks ahead", "eps", "direction", "counts", "one label"],
)
def test_a_resume_file_is_for_one_model_and_task(tmp_path, first, second, task):
    options = {"max_len": 4, "resume": tmp_path / "progress.json"}
    counts = verify(first(), RunningMax(), **options).failures_by_length
    with pytest.raises(InputError, match="another"):
        verify(second(), task, **options)
    assert verify(first(), RunningMax(), **options).failures_by_length == counts


def test_resuming_a_task_that_looks_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr("interp.adversarial.shards.SHARD_INPUTS", 4)
    model, task = random_model(), make_task("rarely ahead")
    for _ in range(2):
        proof = verify(model, task, max_len=5, resume=tmp_path / "progress.json")
        assert (proof.failures_by_length, proof.judged) == brute_force(model, task, 5)[:2]


def test_a_label_that_fails_on_a_few_inputs():
    class Picky(RunningMax):
        def label(self, toks):
            return toks // (toks.sum(1, keepdim=True) != 17).long()

    with pytest.raises(InputError, match="fails to label some of its inputs of 3 tokens"):
        verify(random_model(), Picky(), max_len=3)
