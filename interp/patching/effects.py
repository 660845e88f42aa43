"""What a sweep of interventions returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import require_count
from interp.patching.metrics import Metric
from interp.results import Labelled

CHECKED_CELLS = 16
ELSEWHERE = 0.3
"""How far every cell is patched, for a second opinion on the slopes."""


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Labelled):
    """The change in a metric under each intervention, taken one at a time."""

    baseline: float
    """The metric with nothing patched."""
    averaged: str
    """What the metric is a mean over."""
    checked: pd.DataFrame | None
    """For a gradient estimate, the cells that were also patched exactly, with both values."""

    @property
    def error(self) -> float | None:
        """An estimate's largest error on the checked cells. Another cell's may be larger."""
        if self.checked is None or self.checked.empty:
            return None
        return float((self.checked["exact"] - self.checked["estimate"]).abs().max())

    def summary(self) -> str:
        text = (
            f"{super().summary()}\nWithout a patch the metric is {self.baseline:.4g}, "
            f"over {self.averaged}."
        )
        if self.checked is None:
            return text
        count, cells = len(self.checked), self.values.numel()
        if count == 0:
            return f"{text} These are estimates, and none was checked."
        if count == cells:
            return f"{text} These are estimates. The worst is off by {self.error:.3g}."
        return (
            f"{text} These are estimates. A sample of {count} of the {cells:,}, large and small, "
            f"is off by up to {self.error:.3g}; the unchecked ones may be off by more."
        )


def sweep(
    title: str,
    metric: Metric,
    axes: dict[str, Any],
    exact: Callable[[Int[Tensor, " cell"]], tuple[float, Float[Tensor, " cell"]]],
    estimate: Callable[[float], Tensor] | None,
    check: int,
) -> Effects:
    """Every cell exactly; or else all by `estimate`, with `check` of them also patched exactly.

    `estimate` gives each cell's slope, with all the cells patched by the given share.
    """
    require_count("check", check, least=0)
    shape, averaged = torch.Size(map(len, axes.values())), metric.averaged.description
    if estimate is None:
        baseline, values = exact(torch.arange(shape.numel()))
        return Effects(title, values.view(shape), axes, baseline, averaged, None)
    values = estimate(0.0).flatten()
    cells = _cells_to_check(values.cpu(), lambda: estimate(ELSEWHERE).flatten().cpu(), check)
    baseline, true = exact(cells)
    places = torch.unravel_index(cells, shape) if axes else ()
    columns = {
        axis: [labels[index] for index in indices.tolist()]
        for (axis, labels), indices in zip(axes.items(), places, strict=True)
    }
    checked = pd.DataFrame(columns | {"estimate": values[cells].tolist(), "exact": true.tolist()})
    return Effects(title, values.view(shape), axes, baseline, averaged, checked)


def _cells_to_check(
    estimates: Float[Tensor, " cell"], second_opinion: Callable[[], Tensor], count: int
) -> Int[Tensor, " checked"]:
    """The largest estimates, the most suspect of the others, and an even spread over the rest.

    A saturated softmax has almost no gradient, so a small estimate can hide the largest effect. Its
    slope then changes a lot as the patch goes in, which is what makes a cell suspect.
    """
    ranked = estimates.abs().argsort(descending=True, stable=True)
    if count >= len(ranked) or count < 3:
        return ranked[:count]
    n_spread = max(1, count // 4)
    n_suspect = (count - n_spread) // 2
    largest, others = ranked.tensor_split([count - n_spread - n_suspect])
    suspects = others[(second_opinion() - estimates)[others].abs().topk(n_suspect).indices]
    rest = others[~torch.isin(others, suspects)]
    spread = rest[torch.linspace(len(rest) - 1, 0, n_spread).round().long()]
    return torch.cat([largest, suspects, spread])
