"""`shrink`: a failure with nothing left to take away."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from interp.adversarial.arguments import as_failure, family_for, task_may_come_second
from interp.adversarial.failures import Failure, judge_each, without_tail
from interp.models.family import Family, Model, TaskChoice
from interp.tasks.inputs import Inputs

BATCH = 24
"""How many simplifications are tried at once."""


@task_may_come_second
def shrink(model: Model, failure: Failure | Inputs, *, task: TaskChoice = None) -> Failure:
    """Strip a failure of all that it does not need, so that its cause is easier to see.

    It takes one of the task's simplifications after another, until none still meets the goal with
    which the failure was found. `shrink(model, task, failure)` works too.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> worst = interp.find_adversarial(model, budget=3000)[0]
    >>> len(shrink(model, worst).text) < len(worst.text)
    True

    Args:
        model: Any model.
        failure: A `Failure`, or any one input on which the model is wrong.
        task: Gives the answers and the simplifications. Default: the failure's, or the model's own.

    Returns:
        The simplest failure reached. Its wrong answer may be another, unless the goal fixed it.
    """
    family = family_for(model, task, [failure])
    simplest = as_failure(family, failure)
    while simpler := _simpler_failure(family, simplest):
        simplest = simpler
    return simplest


def _simpler_failure(family: Family, failure: Failure) -> Failure | None:
    """The shortest, and of those the worst, in the first batch of simplifications that has any."""
    candidates = _candidates(family, failure)
    while batch := list(itertools.islice(candidates, BATCH)):
        failing = [call for call in judge_each(family, failure.goal, batch) if call.margin <= 0]
        if failing:
            return min(failing, key=lambda call: (call.toks.numel(), call.margin))
    return None


def _candidates(family: Family, failure: Failure) -> Iterator[Tensor]:
    """The inputs one step simpler that the goal allows, the model reads and the task labels."""
    task = failure.task
    toks = failure.toks[0]
    short = without_tail(family, failure.goal, toks, failure.position)
    if len(short) < len(toks):
        yield short

    has_labels: dict[int, bool] = {}  # By length.
    for candidate in task.simplify(toks):
        if len(candidate) < family.sizes.shortest or not failure.goal.allows(candidate[None]):
            continue
        if len(candidate) not in has_labels:
            has_labels[len(candidate)] = task.labelling_fault(candidate[None]) is None
        if has_labels[len(candidate)]:
            yield candidate
