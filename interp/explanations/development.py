"""Following any measure through a training run."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from interp.files import PathLike
from interp.models.loading import load_snapshots
from interp.models.transformer.versions import Model
from interp.results import Curves, Result


def over_training(run: PathLike | Mapping[int, Model], measure: Callable[[Model], Any]) -> Curves:
    """Apply `measure` to each snapshot of a shipped run, a run's folder, or models by step.

    >>> import interp
    >>> right = over_training("first-unique", interp.evaluate)["answers right"]
    >>> bool(right.iloc[0] < 0.2 and right.iloc[-1] > 0.999)
    True

    `measure` returns a result of this package, a number, or a dict of numbers.
    """
    rows = []
    for step, model in (run if isinstance(run, Mapping) else load_snapshots(run)).items():
        found = measure(model)
        found = found.measures() if isinstance(found, Result) else found
        numbers = found if isinstance(found, Mapping) else {"value": found}
        rows += [(step, name, float(value)) for name, value in numbers.items()]
    frame = pd.DataFrame(rows, columns=["step", "measure", "value"])
    return Curves("Over training", frame, "step", "value", "measure", log_x=True)
