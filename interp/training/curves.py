"""The loss over a run: taken during training, kept in the model's record, and plotted later."""

import math

import pandas as pd

from interp.errors import InputError, unknown
from interp.models.family import Model, family_of
from interp.models.records import record_of
from interp.models.scoring import score
from interp.results import Curves
from interp.tasks.base import Task

MOST_POINTS = 100
LEAST_STEPS_APART = 5
MEASURED_INPUTS = 1000
MEASURES = ("loss", "accuracy")

Points = dict[str, list[float]]
"""The steps, and under names such as "training loss", the value at each."""


def is_due(step: int, steps: int) -> bool:
    """Whether the curves get a point at this step."""
    apart = max(LEAST_STEPS_APART, math.ceil(steps / MOST_POINTS))
    return step % apart == 0 or step == steps


def measure_both_parts(model: Model, task: Task) -> dict[str, float]:
    """The loss and accuracy on the same training inputs and held-out inputs every time."""
    measured = {}
    for part in (task.training, task.held_out):
        scores = score(family_of(model, part), part, part.sample_to_judge(MEASURED_INPUTS, seed=0))
        measured[f"{part.part} loss"] = float(scores.loss.double().mean())
        measured[f"{part.part} accuracy"] = float(scores.right.double().mean())
    return measured


def add_point(points: Points, step: int, measured: dict[str, float]) -> None:
    """A step that a resumed run comes to again is not added twice."""
    if step in points.get("step", ()):
        return
    points.setdefault("step", []).append(step)
    for name, value in measured.items():
        points.setdefault(name, []).append(float(f"{value:.5g}"))


def loss_curves(model: Model, measure: str = "loss") -> Curves:
    """See how the loss fell while a model was trained.

    If its task has a split, there is a "training" and a "held-out" curve, each over a fixed 1,000
    inputs. Otherwise every batch is fresh, and the one curve is the loss on those batches.

    >>> import interp
    >>> accuracy = loss_curves(interp.load_model("modular-addition"), "accuracy")
    >>> bool(accuracy["training"][200] > 0.99 and accuracy["held-out"][200] < 0.5)
    True

    Args:
        model: One from `train`, or from a checkpoint of it.
        measure: "loss", or for a task with a split, "accuracy".

    Returns:
        The curves against the step, at up to 100 evenly spaced steps.
    """
    if measure not in MEASURES:
        raise unknown("measure", measure, MEASURES)
    points = record_of(model).training.get("curves")
    if not points:
        raise InputError("This model records no curves. Those from interp.train do.")
    rows = [
        (step, name.removesuffix(f" {measure}"), value)
        for name, values in points.items()
        if name.endswith(measure)
        for step, value in zip(points["step"], values, strict=True)
    ]
    if not rows:
        raise InputError(
            "Accuracy is recorded only for a task with a split. Use "
            "over_training(run_dir, interp.evaluate) to measure the snapshots."
        )
    frame = pd.DataFrame(rows, columns=["step", "inputs", measure])
    title = f"{measure.capitalize()} over training"
    return Curves(title, frame, x="step", y=measure, series="inputs", log_y=measure == "loss")
