"""All that follows from a format, against lists of its prompts made by `itertools`."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from scipy.stats import chisquare

import interp
from interp.errors import InputError
from tests.tasks.prompt_tasks import (
    PROMPT_TASKS,
    Palindrome,
    Reverse,
    Sorting,
    Subtraction,
    changed,
    prompt_texts,
)

each_task = pytest.mark.parametrize("task", [kind() for kind in PROMPT_TASKS], ids=lambda x: x.name)


def assert_answered_rightly(task, toks):
    """The labels spell the answer from the prompt's last position on, and the input shows it."""
    answers = task.slowly()
    data = task.dataset(toks)
    for prompt, words, labels in zip(
        prompt_texts(task, toks), data.str_toks, data.str_tok_labels, strict=True
    ):
        answer = answers[prompt]
        shown = answer if len(answer) > 1 else ""
        assert "".join(words) == prompt + shown
        assert labels == [""] * (len(prompt) - 1) + list(answer) + [""] * bool(shown)


@each_task
def test_every_prompt_is_listed_once_with_its_answer(task):
    toks = task.every_input()
    assert prompt_texts(task, toks) == list(task.slowly())
    assert_answered_rightly(task, toks)


@each_task
@pytest.mark.parametrize("is_listed", [True, False])
def test_samples_are_uniform(task, is_listed, monkeypatch):
    if not is_listed:
        monkeypatch.setattr("interp.tasks.prompts.MOST_LISTED", 0)
    task = type(task)()
    counts = Counter(prompt_texts(task, task.sample(8000, seed=1).toks))
    assert counts.keys() == task.slowly().keys()
    assert chisquare(list(counts.values())).pvalue > 0.001


@each_task
def test_an_edit_is_another_valid_input_nearby(task):
    toks = task.sample(300).toks
    edited = task.edit(toks, torch.Generator().manual_seed(0))
    assert_answered_rightly(task, edited)
    distance = (edited != toks)[:, : len(task.prompt)].sum(1)
    assert ((distance == 1) | (distance == 2)).double().mean() > 0.9


@each_task
def test_simplifying_gives_valid_inputs_that_come_earlier(task):
    n_steps = 0
    for toks in task.sample(30).toks:
        for simpler in task.simplify(toks):
            assert_answered_rightly(task, simpler[None])
            assert simpler.tolist() < toks.tolist()
            n_steps += 1
    assert n_steps > 30


@each_task
def test_pairs_are_one_token_apart_with_different_answers(task):
    clean, corrupt = task.pairs(50, seed=2)
    assert_answered_rightly(task, torch.cat([clean.toks, corrupt.toks]))
    for one, other in zip(*(prompt_texts(task, x.toks) for x in (clean, corrupt)), strict=True):
        assert sum(a != b for a, b in zip(one, other, strict=True)) == 1
        assert task.slowly()[one] != task.slowly()[other]


def test_pairs_differ_where_they_are_asked_to():
    clean, corrupt = Subtraction().pairs(40, change=1, position=6)
    assert (clean.toks != corrupt.toks)[:, :7].nonzero()[:, 1].tolist() == [1] * 40
    assert (clean.labels[:, 6] != corrupt.labels[:, 6]).all()


def test_a_change_that_cannot_reach_the_answer_is_refused_and_not_swapped():
    with pytest.raises(InputError, match="Choose another change="):
        Reverse().pairs(3, change=0, position=3)


def test_a_completion_that_works_in_place_leaves_the_prompts_alone():
    def complete(self, prompts):
        prompts[:, :3] = prompts[:, :3].flip(1)
        return prompts[:, :3]

    task = changed(Reverse, complete=complete)
    assert_answered_rightly(task, task.sample(20).toks)


def test_a_frozen_dataclass_can_be_a_task():
    @dataclass(frozen=True)
    class Frozen(Reverse):
        train_share: float = 0.5

    assert len(Frozen().held_out.every_input()) == 14


def test_a_permutation_is_corrupted_by_a_swap():
    task = changed(Reverse, distinct=True)
    clean, corrupt = task.pairs(10)
    assert (clean.toks != corrupt.toks)[:, :3].sum(1).tolist() == [2] * 10


def test_the_answers_last_token_can_be_left_out():
    data = changed(Reverse, seq_len=6).dataset("abc>")
    assert data.str_toks == [list("abc>cb")] and data.str_tok_labels == [["", "", "", *"cba"]]


def test_a_change_to_a_task_takes_effect():
    task = Reverse()
    assert len(task.training.every_input()) == 21
    task.train_share = 0.5
    assert len(task.training.every_input()) == 13


def test_a_users_own_distribution_is_kept_to_the_rule_and_the_split():
    def draw_prompts(self, size, generator):
        prompts = self.format.draw(size, generator)
        prompts[:, 0] = self.vocab.index("1")
        return prompts

    task = changed(Subtraction, draw_prompts=draw_prompts)
    drawn = set(prompt_texts(task, task.held_out.sample(500).toks))
    held_out = prompt_texts(task, task.held_out.every_input())
    assert drawn == {prompt for prompt in held_out if prompt.startswith("1")}


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        (Reverse, {"answer_length": 2}, r"answer_length = 2 .* \[4, 2\], but gave \[4, 3\]"),
        (Reverse, {"complete": lambda _, x: torch.cat([x, x], 1)}, "without the prompt"),
        (Reverse, {"complete": lambda _, x: x[:, :3] / 2}, "must give ids, but gave torch.float32"),
        (Reverse, {"complete": lambda _, x: x[:, :3] + 3}, "complete gave ids .* has 4 outputs"),
        (Reverse, {"complete": lambda _, x: [[0], [0, 1]] * 2}, "pad short answers"),
        (Reverse, {"complete": lambda _, x: ["cba"] * 4}, "ids and not text"),
        (Reverse, {"complete": lambda _, x: None}, "but gave None"),
        (Palindrome, {"outputs": range(2)}, "outputs must hold a different string"),
        (Reverse, {"prompt": "abc>"}, "prompt must be a list"),
        (Reverse, {"prompt": ["abc", "abd"]}, "position 1 of the prompt, 'd'"),
        (Reverse, {"prompt": ["abc", []]}, "Position 1 of the prompt allows no token"),
        (Reverse, {"prompt": ["ab"] * 3, "distinct": True}, "more positions than distinct"),
        (Reverse, {"seq_len": 9}, "its seq_len is 7, or 6"),
        (Reverse, {"vocab": "abca>"}, "a different string for each token"),
        (Reverse, {"outputs": "xyz"}, "'x' is not"),
        (Reverse, {"allows": lambda _, x: x[:, 0] > 9}, "has no allowed prompts"),
        (Reverse, {"allows": lambda _, x: x > 0}, "True or False for each prompt"),
        (Reverse, {"draw_prompts": lambda _, n, g: torch.zeros(n, 4)}, "'a' at position 3"),
        (Palindrome, {"complete": lambda _, x: x}, "answer_length = 1"),
    ],
)
def test_a_faulty_task_is_told_why(kind, attributes, message):
    with pytest.raises(InputError, match=message):
        changed(kind, **attributes).sample(4)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (Reverse, "ab>", "'>' at position 2, where the format takes a b c"),
        (Reverse, "ab", "has 4 tokens, and 'ab' has 2"),
        (Reverse, "abc>abc", "should read 'abc>cba'"),
        (Reverse, "abc>cbaa", "at most 7 tokens"),
        (Sorting, "101:", "a token twice"),
        (Subtraction, "01-02=", "`allows` rules out"),
    ],
)
def test_what_is_no_input_is_refused(kind, text, message):
    with pytest.raises(InputError, match=message):
        kind().dataset(text)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"change": 3}, r"where a prompt has a choice, \[0, 1, 2\]"),
        ({"position": 1}, r"at the positions \[3, 4, 5\]"),
    ],
)
def test_pairs_that_cannot_be_are_refused(choices, message):
    with pytest.raises(InputError, match=message):
        Reverse().pairs(4, **choices)


def test_a_format_that_contradicts_its_model_is_refused():
    model = interp.train(changed(Reverse, seq_len=6), steps=1, progress=False)
    with pytest.raises(InputError, match=r"7 positions, and the model has 4, 4 and 6.*seq_len = 6"):
        interp.evaluate(model, Reverse())
    with pytest.raises(InputError, match="Sorting has 6 tokens"):
        interp.verify(model, Sorting())
