"""Why a failure fails: its logit difference by path, beside that of a near input that is right."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from interp.adversarial.failures import Failure, brief
from interp.adversarial.shrinking import as_failure
from interp.circuits.attribution import dla_by_path
from interp.circuits.folded import fold
from interp.circuits.paths import count_paths
from interp.circuits.trace import nodes_of
from interp.errors import InputError
from interp.graphs.depth import logit_by_layer
from interp.legacy.records import task_for
from interp.legacy.scoring import answer_margin, run_task
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.results import Labelled
from interp.tasks.base import Task

NEIGHBOURS, MOST_PATHS = 256, 40


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Labelled):
    """`values[path, input]`: the wrong logit less the right one, for `failure` and `nearest`."""

    failure: Failure
    nearest: str

    def summary(self) -> str:
        wrong, right = self.values.sum(0).tolist()
        return (
            f"{self.title}: {wrong:+.3g} on {brief(self.failure.text)}, and {right:+.3g} on the "
            f"nearest input found that is answered correctly, {brief(self.nearest)}"
        )

    def to_frame(self) -> pd.DataFrame:
        """The paths that moved most towards the wrong answer come first."""
        frame = pd.DataFrame(self.values.tolist(), columns=list(self.axes["input"]))
        frame.insert(0, "path", self.axes["path"])
        frame["change"] = frame["failure"] - frame["nearest"]
        return frame.sort_values("change", ascending=False, ignore_index=True)

    def preview(self) -> pd.DataFrame:
        return self.to_frame().head(8)


def explain_failure(model: Model, task: Task | str | None, failure: Any) -> Explanation:
    """Split a failure, or any failing input, by path. A pair model is split by layer."""
    task = task_for(model, task)
    failure = as_failure(model, task, failure)
    right, wrong = (list(task.outputs).index(x) for x in (failure.expected, failure.predicted))
    pair = torch.cat([failure.toks, _nearest_correct(model, task, failure, right, wrong)[None]])
    if isinstance(model, PairModel):
        splits = [logit_by_layer(model, toks, target=wrong, versus=right) for toks in pair]
        values, paths = torch.stack([x.values for x in splits], 1), splits[0].axes["term"]
    else:
        folded = fold(model)
        many = count_paths(nodes_of(model, folded, len(folded.layers)), None) > MOST_PATHS
        asked: dict[str, Any] = {"target": wrong, "versus": right, "position": failure.position}
        split = dla_by_path(model, pair, task=task, top_k=MOST_PATHS if many else None, **asked)
        values, paths = split.values, split.paths
    title = f"Logit of {failure.predicted} less that of {failure.expected}"
    axes = {"path": paths, "input": ["failure", "nearest"]}
    return Explanation(title, values, axes, failure, task.show(pair[1]))


def _nearest_correct(model: Model, task: Task, failure: Failure, right: int, wrong: int) -> Tensor:
    """Of those the fewest random edits away, the one with the fewest tokens changed.

    It has the same right answer at the same position, and the same wrong one stays possible.
    """
    generator, toks = torch.Generator().manual_seed(0), failure.toks.expand(NEIGHBOURS, -1)
    for _ in range(12):
        toks = task.edit(toks, generator)
        (rows, positions, valid), logits = run_task(model, task, toks)
        margin = answer_margin(logits, valid)
        usable = (positions == failure.position) & valid[:, right] & ~valid[:, wrong]
        if (usable := usable & (margin > 0) & logits[:, wrong].isfinite()).any():
            changed = (toks[rows[usable]] != failure.toks).sum(1)
            return toks[rows[usable][margin[usable].where(changed == changed.min(), 0).argmax()]]
    if not task.alphabet and type(task).edit is Task.edit:
        raise InputError(f"{task.name} needs an `edit` of its own, to find inputs near a failure.")
    raise InputError(f"No input near {failure.text} with the same answer is answered correctly.")
