"""The figure of a model's probabilities beside the right answers."""

import plotly.graph_objects as go

from interp.models.predicting import Predictions
from interp.viz.figures.charts import Panel, heatmaps
from interp.viz.figures.registry import plot
from interp.viz.figures.style import ORANGE

TITLE = "Probability of each answer, with the right ones ringed"


@plot.register
def _predictions(result: Predictions, batch: int = 0) -> go.Figure:
    values = result[batch]
    tokens = enumerate(result.str_toks[batch])
    words = [word for position, word in tokens if position in result.axes["position"]]
    panel = Panel("", values[: len(words)].T, result.axes["output"], words)
    figure = heatmaps(TITLE, [panel], "answer", "input")

    heatmap = figure.data[0]
    positions, outputs = result.valid[batch].nonzero().T.tolist()
    figure.add_scatter(
        x=[heatmap.x[position] for position in positions],
        y=[heatmap.y[output] for output in outputs],
        mode="markers",
        marker={"symbol": "circle-open", "color": ORANGE, "size": 10, "line_width": 2},
        hoverinfo="skip",
    )
    return figure.update_layout(showlegend=False)
