"""Why a failure fails: its logit difference in parts, beside that of a near input that is right."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.arguments import as_failure, family_for, task_may_come_second
from interp.adversarial.failures import Failure, brief
from interp.errors import InputError
from interp.models.family import Family, Model, TaskChoice
from interp.models.scoring import answer_margin, run_task
from interp.models.splits import split_logit
from interp.results import Figure, Labelled
from interp.tasks.base import Task
from interp.tasks.inputs import Inputs

NEIGHBOURS = 256
"""How many copies of a failure are edited, each in its own way, to find an input that is right."""
MOST_EDITS = 12
SHOWN_PATHS = 8


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Labelled):
    """The wrong logit minus the right one, as `values[path, input]`, on two inputs.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> why = explain_failure(model, interp.find_adversarial(model, budget=1000)[0])
    >>> bool(why.at(input="failure").sum() > 0 > why.at(input="nearest").sum())
    True

    Attributes:
        failure: The first input, on which the model is wrong.
        nearest: The text of the second, a similar input on which it is right.
    """

    failure: Failure
    nearest: str

    def plot(self) -> Figure:
        """A bar for each path on each input, led by those that moved most to the wrong answer."""
        return self._figure()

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
        return self.to_frame().head(SHOWN_PATHS)


@task_may_come_second
def explain_failure(
    model: Model, failure: Failure | Inputs, *, task: TaskChoice = None
) -> Explanation:
    """Find which parts of a model tip it into a wrong answer.

    The wrong logit minus the right one is split into parts that add up to it, by path or by layer
    as suits the model. The same is done for a similar input that is answered correctly, so that
    the two can be compared. `explain_failure(model, task, failure)` works too.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> worst = interp.find_adversarial(model, budget=1000)[0]
    >>> list(explain_failure(model, worst).to_frame())
    ['path', 'failure', 'nearest', 'change']

    Args:
        model: One whose family can split a logit, as the built-in ones can.
        failure: A `Failure`, or any one input on which the model is wrong.
        task: Gives the answers and the edits. Default: the failure's, or the model's own.

    Returns:
        Each part's share of the logit difference, on the failure and on the similar input.
    """
    family = family_for(model, task, [failure])
    task = family.require_task()
    failure = as_failure(family, failure)
    right = list(task.outputs).index(failure.expected)
    wrong = list(task.outputs).index(failure.predicted)
    nearest = _nearest_correct(family, failure, right, wrong)

    both = torch.stack([failure.toks[0], nearest]).to(family.device)
    split = split_logit(family, both, wrong, right, failure.position)
    parts, _ = split.axes.values()
    return Explanation(
        title=f"Logit of {failure.predicted} minus that of {failure.expected}",
        values=split.values,
        axes={"path": parts, "input": ["failure", "nearest"]},
        failure=failure,
        nearest=task.show(nearest),
    )


def _nearest_correct(
    family: Family, failure: Failure, right: int, wrong: int
) -> Int[Tensor, " pos"]:
    """Of those the fewest random edits away, the one with the fewest tokens changed.

    It has the same right answer at the same position, and the same wrong one stays possible.
    Among equals, it is the one with the largest margin.
    """
    task = failure.task
    generator = torch.Generator().manual_seed(0)
    toks = failure.toks.expand(NEIGHBOURS, -1)
    for _ in range(MOST_EDITS):
        toks = task.edit(toks, generator)
        (rows, positions, valid), logits = run_task(family, task, toks)
        margins = answer_margin(logits, valid)
        is_comparable = (positions == failure.position) & valid[:, right] & ~valid[:, wrong]
        is_usable = is_comparable & (margins > 0) & logits[:, wrong].isfinite()
        if is_usable.any():
            candidates = toks[rows[is_usable]]
            changed = (candidates != failure.toks).sum(1)
            is_nearest = changed == changed.min()
            return candidates[is_nearest][margins[is_usable][is_nearest].argmax()]

    if not task.alphabet and type(task).edit is Task.edit:
        raise InputError(f"{task.name} needs an `edit` of its own, to find inputs near a failure.")
    raise InputError(f"No input near {failure.text} with the same answer is answered correctly.")
