"""The figure of a model's probabilities beside the right answers."""

import plotly.graph_objects as go
import torch

from interp.models.predicting import Predictions
from interp.viz.figures.charts import Panel, heatmaps
from interp.viz.figures.registry import plot
from interp.viz.figures.style import ORANGE

TITLE = "Probability of each answer, with the right ones ringed"
MOST_ROWS = 32
LEAST_SHOWN = 0.001
"""Of more outputs than that, only those that are right or this likely somewhere are shown."""


@plot.register
def _predictions(result: Predictions, batch: int = 0) -> go.Figure:
    values = result[batch]
    tokens = enumerate(result.str_toks[batch])
    words = [word for position, word in tokens if position in result.axes["position"]]
    valid = result.valid[batch]
    shown = torch.arange(values.shape[1])
    if len(shown) > MOST_ROWS:
        shown = shown[(valid | (values >= LEAST_SHOWN)).any(0)]
    names = [result.axes["output"][output] for output in shown.tolist()]
    panel = Panel("", values[: len(words), shown].T, names, words)
    title = TITLE
    if len(shown) < values.shape[1]:
        title += f" (leaving out wrong ones under {LEAST_SHOWN:.1%})"
    figure = heatmaps(title, [panel], "answer", "input")

    heatmap = figure.data[0]
    positions, outputs = valid[:, shown].nonzero().T.tolist()
    figure.add_scatter(
        x=[heatmap.x[position] for position in positions],
        y=[heatmap.y[output] for output in outputs],
        mode="markers",
        marker={"symbol": "circle-open", "color": ORANGE, "size": 10, "line_width": 2},
        hoverinfo="skip",
    )
    return figure.update_layout(showlegend=False)
