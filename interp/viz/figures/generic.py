"""Figures of the results that any model can give: curves, labelled tensors and accuracies."""

from collections.abc import Hashable
from numbers import Real

import plotly.graph_objects as go

from interp.errors import InputError
from interp.models.completing import Completions
from interp.models.evaluation import Evaluation
from interp.results import Curves, Labelled
from interp.viz.figures.charts import Panel, bars, heatmaps, lines
from interp.viz.figures.registry import plot

MOST_AXES = 3

plot.register(Curves, lines)


@plot.register
def _labelled(result: Labelled, **chosen: Hashable) -> go.Figure:
    """Bars, a heatmap or a grid of heatmaps, after fixing the `chosen` axes."""
    values = result.at(**chosen)
    axes = result.axes
    free = [axis for axis in axes if axis not in chosen]
    title = result.title
    for axis, label in chosen.items():
        title += f", {axis} {label}"

    match free:
        case []:
            return bars(title, [""], "", {"value": [values.item()]})
        case [y]:
            return bars(title, axes[y], y, {"value": values.tolist()})
        case [y, x]:
            return heatmaps(title, [Panel("", values, axes[y], axes[x])], y, x)
        case [outer, y, x]:
            panels = [
                Panel(f"{outer} {label}", grid, axes[y], axes[x])
                for label, grid in zip(axes[outer], values, strict=True)
            ]
            return heatmaps(title, panels, y, x, across=2 if len(panels) == 4 else 3)
    raise InputError(f"Fix {len(free) - MOST_AXES} of the axes to plot this, as in {free[0]}=….")


@plot.register
def _evaluation(result: Evaluation) -> go.Figure:
    """Numbered groups make one curve. Any other group is a series of its own, drawn at 0."""
    labels = list(result.groups[result.by])
    frame = result.groups.copy()
    frame[result.by] = [label if isinstance(label, Real) else 0 for label in labels]
    frame["series"] = ["test sets" if isinstance(label, Real) else str(label) for label in labels]
    title = f"Accuracy by {result.by}, with 95% intervals"
    return lines(Curves(title, frame, x=result.by, y="accuracy", series="series"))


@plot.register
def _completions(result: Completions) -> go.Figure:
    shares = result.right.double().mean(0).tolist()
    tokens = [f"token {index + 1}" for index in range(len(shares))]
    title = f"Share right in {len(result.ids):,} completions"
    return bars(title, tokens, "token of the answer", {"share right": shares})
