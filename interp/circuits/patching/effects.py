"""What a sweep of interventions returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.patching.metrics import Metric
from interp.results import Labelled

CHECKED_CELLS = 16


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Labelled):
    """The change in a metric under each intervention, taken one at a time."""

    baseline: float
    """The metric with nothing patched."""
    error: float | None
    """For a gradient estimate, its largest error on the cells that it rates highest."""
    averaged: str
    """What the metric is a mean over."""

    def summary(self) -> str:
        text = (
            f"{super().summary()}\nWithout a patch the metric is {self.baseline:.4g}, "
            f"over {self.averaged}."
        )
        if self.error is not None:
            text += f" These are estimates; the largest are off by up to {self.error:.3g}."
        return text


def sweep(
    title: str,
    metric: Metric,
    axes: dict[str, Any],
    exact: Callable[[Int[Tensor, " cell"]], tuple[float, Float[Tensor, " cell"]]],
    estimate: Callable[[], Tensor] | None,
) -> Effects:
    """Every cell exactly; or else all by `estimate`, with the largest checked exactly."""
    shape, error = torch.Size(map(len, axes.values())), None
    if estimate is None:
        baseline, values = exact(torch.arange(shape.numel()))
    else:
        values = estimate().flatten()
        largest = values.abs().topk(min(CHECKED_CELLS, len(values))).indices
        baseline, true = exact(largest.cpu())
        error = float((true - values[largest]).abs().max())
    return Effects(title, values.view(shape), axes, baseline, error, metric.averaged.description)
