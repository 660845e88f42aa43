"""Following any measure through a training run."""

import copy
from collections.abc import Callable, Mapping
from typing import SupportsFloat

import pandas as pd

from interp.files import PathLike
from interp.models.family import Model, TaskChoice, family_of
from interp.models.loading import load_snapshots
from interp.models.records import update_record
from interp.results import Curves, Labelled, Result

WIDE_RANGE = 1000
"""Values that differ by more than this factor, as losses do, are drawn on a logarithmic scale."""
Measurement = Result | Mapping[str, SupportsFloat] | SupportsFloat


def over_training(
    run: PathLike | Mapping[int, Model],
    measure: Callable[[Model], Measurement],
    *,
    task: TaskChoice = None,
) -> Curves:
    """See when a model learns something, by measuring each snapshot of its training.

    >>> import interp
    >>> right = over_training("first-unique", interp.evaluate)["answers right"]
    >>> bool(right.iloc[0] < 0.2 and right.iloc[-1] > 0.999)
    True

    Args:
        run: A shipped model's name, the `run_dir` of a run, or models by step.
        measure: Takes a model, and returns a result of this package, a number, or a dict of
            numbers.
        task: For snapshots that record none, as those of your own task do not. `measure` then
            gets a copy of each that records this one.

    Returns:
        One curve against the step for each number that is measured.
    """
    snapshots = run if isinstance(run, Mapping) else load_snapshots(run)
    title = "Over training"
    rows = []
    for step, model in snapshots.items():
        measured = measure(model if task is None else _copy_with_task(model, task))
        if type(measured) is Labelled:  # Its numbers are of one kind, which its title names.
            title = f"{measured.title} over training"
        for name, value in _named_numbers(measured).items():
            rows.append((step, name, float(value)))
    frame = pd.DataFrame(rows, columns=["step", "measure", "value"])
    least, greatest = frame["value"].agg(["min", "max"])
    spans_decades = bool(least > 0 and greatest > WIDE_RANGE * least)
    return Curves(title, frame, "step", "value", "measure", log_x=True, log_y=spans_decades)


def _copy_with_task(model: Model, task: TaskChoice) -> Model:
    """A copy, so that a model of the user's keeps the record that it had."""
    checked = family_of(model, task).task
    duplicate = copy.deepcopy(model)
    update_record(duplicate, task=checked)
    return duplicate


def _named_numbers(measured: Measurement) -> Mapping[str, SupportsFloat]:
    if isinstance(measured, Result):
        return measured.measures()
    if isinstance(measured, Mapping):
        return measured
    return {"value": measured}
