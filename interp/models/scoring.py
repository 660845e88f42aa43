"""How right a model is at each position that counts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.limits import LOGIT_ELEMENTS
from interp.models.batching import require_rows_alike
from interp.models.family import Family
from interp.models.precision import require_numbers, widened
from interp.tasks.base import Answers, Task
from interp.tasks.batch import Batch, Chunk
from interp.tasks.inputs import Inputs, to_batch


class Scores(NamedTuple):
    """For each answer that counts: where it is, and how the model did."""

    rows: Int[Tensor, " answer"]
    positions: Int[Tensor, " answer"]
    margin: Float[Tensor, " answer"]
    loss: Float[Tensor, " answer"]

    @property
    def right(self) -> Bool[Tensor, " answer"]:
        """A tie with a wrong answer is not right."""
        return self.margin > 0

    @classmethod
    def of(cls, answers: Answers, logits: Float[Tensor, "answer out"]) -> "Scores":
        logits = widened(logits)
        margin = answer_margin(logits, answers.valid)
        return cls(answers.rows, answers.positions, margin, answer_loss(logits, answers.valid))

    @classmethod
    def joined(cls, parts: list["Scores"]) -> "Scores":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def answer_loss(
    logits: Float[Tensor, "*answer out"], valid: Bool[Tensor, "_answer out"]
) -> Float[Tensor, "*answer"]:
    """Minus the log of the total probability of the right answers."""
    return -logits.log_softmax(-1).masked_fill(~valid, -torch.inf).logsumexp(-1)


def answer_margin(
    logits: Float[Tensor, "*answer out"], valid: Bool[Tensor, "_answer out"]
) -> Float[Tensor, "*answer"]:
    """The best right logit minus the best wrong one."""
    # With the outputs first, each maximum is over a few long rows, which is several times faster.
    by_output = logits.mT.contiguous()
    is_right = valid.T.contiguous()
    best_right = by_output.where(is_right, -torch.inf).amax(-2)
    best_wrong = by_output.masked_fill(is_right, -torch.inf).amax(-2)
    return best_right - best_wrong


def label_margin(
    logits: Float[Tensor, "batch answer out"], labels: Int[Tensor, "batch answer"]
) -> Float[Tensor, "batch answer"]:
    """As `answer_margin`, where there is one right answer."""
    by_output = rearrange(logits, "batch answer out -> out batch answer").contiguous()
    right = by_output.gather(0, labels[None])[0]
    return right - by_output.scatter(0, labels[None], -torch.inf).amax(0)


def at_answers(
    logits: Float[Tensor, "batch answering _out"], answers: Answers, length: int
) -> Float[Tensor, "answer out"]:
    """The logits wherever an answer counts, in inputs of `length` tokens.

    An output of the task that the model never gives gets −∞.
    """
    from_the_end = answers.positions - length
    if logits.shape[1] < length and (from_the_end < -logits.shape[1]).any():
        raise InputError("The task scores positions at which this model gives no answer.")
    picked = logits[answers.rows, from_the_end]
    missing = answers.valid.shape[1] - picked.shape[1]
    return F.pad(picked, (0, missing), value=-torch.inf) if missing else picked


def answer_logits(
    family: Family, toks: Int[Tensor, "batch pos"], answers: Answers, **options: Any
) -> Float[Tensor, "answer out"]:
    """`at_answers` of one forward pass, which can be differentiated."""
    return at_answers(family.logits(toks.to(family.device), **options), answers, toks.shape[1])


def rows_of_logits(task: Task, toks: Int[Tensor, "batch pos"]) -> int:
    """How many such inputs' logits to hold at once, with the few copies that judging them takes."""
    return max(1, LOGIT_ELEMENTS // (4 * toks.shape[1] * len(task.outputs)))


def run_task(
    family: Family, task: Task, toks: Int[Tensor, "batch pos"]
) -> tuple[Answers, Float[Tensor, "answer out"]]:
    """The task's answers and the model's logits there, on the CPU."""
    toks = toks.cpu()
    step = family.rows_per_chunk(toks)
    found = []
    logits = []
    with family.inspecting():
        for first in range(0, len(toks), step):
            chunk = toks[first : first + step]
            answers = task.answers(chunk)
            found.append(answers._replace(rows=answers.rows + first))
            if len(answers.rows):
                logits.append(require_numbers(answer_logits(family, chunk, answers)).cpu())
    together = Answers(*map(torch.cat, zip(*found, strict=True)))
    if not logits:
        return together, torch.empty(together.valid.shape)
    return together, torch.cat(logits)


def score(family: Family, task: Task, toks: Int[Tensor, "batch pos"]) -> Scores:
    """The margin and loss of every answer that counts, in inputs of one length."""
    step = min(16 * family.rows_per_chunk(toks), rows_of_logits(task, toks))
    parts = []
    for first in range(0, len(toks), step):
        scores = Scores.of(*run_task(family, task, toks[first : first + step]))
        parts.append(scores._replace(rows=scores.rows + first))
    return Scores.joined(parts)


def task_inputs(family: Family, task: Task, inputs: Inputs, labelled: bool = True) -> Batch:
    """A user's inputs of any lengths, read by the task and known to fit the model. On the CPU.

    Unless they are only beginnings, they must also be `labelled` by the task, which finishes them.
    """
    batch = to_batch(inputs, task.encode).to("cpu")
    for chunk in batch.chunks():
        task.check(chunk.toks)
    family.require_readable(batch)
    if not labelled:
        return batch
    for chunk in batch.chunks():
        task.require_labels(chunk.toks)
    return batch.changed(task.finish)


def by_length(family: Family, batch: Batch) -> Iterator[Chunk]:
    """The inputs of each length, once it is known that the model may be run on them apart."""
    if batch.is_ragged or len(batch) > family.rows_per_chunk(batch.toks):
        require_rows_alike(family, next(batch.chunks()).toks)
    return batch.chunks()
