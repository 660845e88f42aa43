"""How many right answers are lost when a head is replaced by its mean, at some tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.readout import Logits, Readout
from interp.models.reruns import rerunner
from interp.models.scoring import answer_margin, at_answers
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.sites import PATCHABLE_AXES, Hook
from interp.nodes import Node
from interp.patching.replacements import mean_activations
from interp.tasks.base import Answers, Task
from interp.tasks.batch import Batch


class Knockout(NamedTuple):
    head: Node
    queries: tuple[int, ...]
    """The tokens at which it is replaced."""


class Changes:
    """For each knockout, which answers went from wrong to right (+1) or back (−1)."""

    def __init__(self, valid: Bool[Tensor, "answer out"], changes: dict[Knockout, Tensor]) -> None:
        self.valid = valid
        self.changes = changes

    def overall(self, knockout: Knockout) -> float:
        """The change in accuracy."""
        return float(self.changes[knockout].float().mean())

    def where_answer_is(self, knockout: Knockout, outputs: Sequence[int]) -> float:
        """The same, over the answers for which one of these outputs is right."""
        weights = self.valid[:, outputs].sum(1)
        return float((weights * self.changes[knockout]).sum() / weights.sum())


def knock_out(
    family: TransformerFamily,
    task: Task,
    toks: Int[Tensor, "batch pos"],
    knockouts: Sequence[Knockout],
) -> Changes:
    """Run the inputs under each knockout in turn."""
    sites = {Hook.Z.at(each.head.layer): PATCHABLE_AXES[Hook.Z] for each in knockouts}
    means = mean_activations(family, Batch.of(toks), sites)
    start_rerun = rerunner(family, sites, toks.shape[1])
    valid = []
    changes: dict[Knockout, list[Tensor]] = {each: [] for each in knockouts}
    with family.inspecting():
        for chunk in toks.split(family.rows_per_chunk(toks)):
            run = start_rerun(chunk, Readout())
            answers = task.answers(chunk.cpu())
            valid.append(answers.valid)
            before = _right(run.logits, answers)
            for knockout, found in changes.items():
                site = Hook.Z.at(knockout.head.layer)
                where = torch.isin(chunk, chunk.new_tensor(knockout.queries))
                patch = partial(_with_mean, knockout.head, where, means[site])
                found.append(_right(run({site: patch}), answers) - before)
    return Changes(torch.cat(valid), {each: torch.cat(x) for each, x in changes.items()})


def _with_mean(
    head: Node,
    where: Bool[Tensor, "batch pos"],
    mean: Float[Tensor, "pos head d_head"],
    z: Float[Tensor, "1 batch pos head d_head"],
    positions: range,
) -> Tensor:
    """It is run at every position."""
    new = z.clone()
    new[..., head.index, :] = (
        mean[:, head.index].to(z).where(where[..., None], z[..., head.index, :])
    )
    return new


def _right(logits: Logits, answers: Answers) -> Int[Tensor, " answer"]:
    at_each = at_answers(logits[0].cpu(), answers, length=logits.shape[2])
    return (answer_margin(at_each, answers.valid) > 0).to(torch.int8)
