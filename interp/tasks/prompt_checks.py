"""Refusing what is no input of a `PromptTask`, with the reason."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, unknown
from interp.tasks.formats import Prompts
from interp.tasks.inputs import require_in_range

if TYPE_CHECKING:
    from interp.tasks.prompts import PromptTask

LISTED_CHOICES = 12


def require_inputs(task: "PromptTask", toks: Int[Tensor, "batch pos"]) -> None:
    """Refuse all but whole inputs, and beginnings of them."""
    if toks.shape[1] > task.seq_len:
        raise InputError(
            f"Inputs of {task.name} have at most {task.seq_len} tokens, and these have "
            f"{toks.shape[1]}."
        )
    require_in_range(toks, len(task.vocab))
    prompts = toks[:, : len(task.format)]
    require_choices(task, prompts)
    _refuse(task, toks[task.format.repeats(prompts)], "has a token twice in its prompt")
    if prompts.shape[1] < len(task.format):
        return
    _refuse(task, toks[~task.obey_rule(prompts)], "has a prompt that `allows` rules out")
    right = task.with_answers(prompts)
    is_wrong = (toks != right[:, : toks.shape[1]]).any(1)
    if is_wrong.any():
        _refuse(task, toks[is_wrong], f"should read {task.show(right[is_wrong][0])!r}")


def require_answers(task: "PromptTask", given: Any, n_prompts: int) -> Int[Tensor, "batch answer"]:
    """What `complete` gave, as ids of the task's outputs."""
    shape = [n_prompts, task.answer_length]
    rule = f"{task.name}.complete must give answer_length = {shape[1]} ids for each prompt, {shape}"
    try:
        answer = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{rule}, but gave {given!r:.60}. Give ids and not text, stack columns with "
            "torch.stack(columns, dim=1), and pad short answers with a token of your own."
        ) from error
    if answer.ndim == 1:
        answer = answer[:, None]
    if list(answer.shape) != shape:
        raise InputError(
            f"{rule}, but gave {list(answer.shape)}. Set answer_length, and give the answer alone, "
            "without the prompt."
        )
    if answer.is_floating_point():
        raise InputError(f"{task.name}.complete must give ids, but gave {answer.dtype}.")
    task.require_outputs(answer.long(), source="complete")
    return answer.long()


def require_choices(task: "PromptTask", prompts: Prompts) -> None:
    """Name the first token that cannot stand where it does."""
    require_in_range(prompts, len(task.vocab))
    misfits = task.format.misfits(prompts)
    if not misfits.any():
        return
    row, position = misfits.nonzero()[0].tolist()
    found = task.vocab[int(prompts[row, position])]
    words = [task.vocab[token] for token in task.format.choices[position]]
    if len(words) > LISTED_CHOICES:
        words = [*words[:3], "…", words[-1]]
    fault = f"has {found!r} at position {position}, where the format takes {' '.join(words)}"
    _refuse(task, prompts[row, None], fault)


def _refuse(task: "PromptTask", faulty: Int[Tensor, "batch pos"], fault: str) -> None:
    if len(faulty):
        raise InputError(f"{task.show(faulty[0])!r} is no input of {task.name}: it {fault}.")


def with_whole_numbers(text: str, vocab: Sequence[str]) -> str:
    """Where tokens are numbers, commas may part them, and 113 is never read as 11 and 3."""
    if not any(word.isdigit() and len(word) > 1 for word in vocab):
        return text
    known = set(re.findall(r"\d+", " ".join(vocab)))
    for number in re.findall(r"\d+", text):
        if number not in known:
            raise unknown("token", number, vocab)
    return text if "," in vocab else text.replace(",", " ")
