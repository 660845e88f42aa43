"""How right a model is at each position that counts."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.legacy.running import (
    answer_logits,
    device_of,
    inspecting,
    require_numbers,
    rows_per_chunk,
    widened,
)
from interp.limits import LOGIT_ELEMENTS
from interp.models.transformer.versions import Model
from interp.tasks.base import Answers, Task


class Scores(NamedTuple):
    rows: Int[Tensor, " answer"]
    positions: Int[Tensor, " answer"]
    margin: Float[Tensor, " answer"]
    loss: Float[Tensor, " answer"]

    @property
    def right(self) -> Bool[Tensor, " answer"]:
        """A tie with a wrong answer is not right."""
        return self.margin > 0


def answer_loss(
    logits: Float[Tensor, "*answer out"], valid: Bool[Tensor, "_answer out"]
) -> Float[Tensor, "*answer"]:
    """Minus the log of the total probability of the right answers."""
    return -logits.log_softmax(-1).masked_fill(~valid, -torch.inf).logsumexp(-1)


def answer_margin(
    logits: Float[Tensor, "*answer out"], valid: Bool[Tensor, "_answer out"]
) -> Float[Tensor, "*answer"]:
    """The best right logit less the best wrong one."""
    # With the outputs first, each maximum is over a few long rows, which is several times faster.
    by_output, is_right = logits.mT.contiguous(), valid.T.contiguous()
    best_right = by_output.where(is_right, -torch.inf).amax(-2)
    return best_right - by_output.masked_fill(is_right, -torch.inf).amax(-2)


def rows_of_logits(task: Task, toks: Int[Tensor, "batch pos"]) -> int:
    """How many such inputs' logits to hold at once, with the few copies that judging them takes."""
    return max(1, LOGIT_ELEMENTS // (4 * toks.shape[1] * len(task.outputs)))


def run_task(
    model: Model, task: Task, toks: Int[Tensor, "batch pos"]
) -> tuple[Answers, Float[Tensor, "answer out"]]:
    """The oracle's answers and the model's logits there, in chunks, on the CPU."""
    toks, device, step = toks.cpu(), device_of(model), rows_per_chunk(model, toks)
    found, logits = [], []
    with inspecting(model):
        for first in range(0, len(toks), step):
            answers = task.answers(chunk := toks[first : first + step])
            found.append(answers._replace(rows=answers.rows + first))
            if len(answers.rows):
                logits.append(
                    require_numbers(answer_logits(model, chunk.to(device), answers)).cpu()
                )
    together = Answers(*map(torch.cat, zip(*found, strict=True)))
    return together, torch.cat(logits) if logits else together.valid.float()


def score(model: Model, task: Task, toks: Int[Tensor, "batch pos"]) -> Scores:
    parts, step = [], min(16 * rows_per_chunk(model, toks), rows_of_logits(task, toks))
    for first in range(0, len(toks), step):
        (rows, positions, valid), logits = run_task(model, task, toks[first : first + step])
        logits = widened(logits)
        margin, loss = answer_margin(logits, valid), answer_loss(logits, valid)
        parts.append((rows + first, positions, margin, loss))
    return Scores(*map(torch.cat, zip(*parts, strict=True)))
