"""Figures of a Transformer's attribution and of its logit lens."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
import torch

from interp.circuits.lens import LogitLens
from interp.circuits.terms import BIAS, Attribution
from interp.results import Curves, find_label
from interp.viz.figures.charts import Panel, bars, heatmaps, lines
from interp.viz.figures.registry import plot
from interp.viz.figures.style import text

MOST_OUTPUTS = 12
MOST_TERMS = 64
"""Of more rows than this, a heatmap shows the largest."""
LOGITS = "logits"


def _words(result: Attribution | LogitLens, batch: int) -> list[str]:
    row = find_label("batch", batch, result.axes["batch"])
    return result.vocabulary.words_of(result.inputs[torch.tensor([row])])[0]


def _term_labels(result: Attribution, words: Sequence[str] | None) -> list[str]:
    """A source position is shown with its token, if one input is drawn."""
    if result.split_by != "source" or words is None:
        return result.paths
    named = [f"{position}: {word}" for position, word in enumerate(words)]
    return [*named, *result.paths[len(words) : -1], BIAS]


@plot.register
def _attribution(
    result: Attribution, batch: int = 0, outputs: Sequence[str] | None = None
) -> go.Figure:
    has_outputs = "output" in result.axes
    has_positions = "position" in result.axes
    words = _words(result, batch)
    term = result.split_by
    if not has_outputs and not has_positions:
        labels = _term_labels(result, words if len(result.inputs) == 1 else None)
        return bars(result.title, labels, term, {"mean logits": [*result.measures().values()]})

    title = result.title
    labels = _term_labels(result, words)
    values = result.at(batch=batch)
    if has_outputs:
        ids = _outputs_to_show(result, batch, outputs)
        names = [result.axes["output"][output] for output in ids]
        values = values[..., ids]
    if len(labels) > MOST_TERMS:
        title += f" (the largest {MOST_TERMS} of {len(labels):,})"
        largest = values.flatten(1).abs().amax(1).topk(MOST_TERMS).indices.sort().values
        values = values[largest]
        labels = [labels[row] for row in largest.tolist()]

    if not has_positions:
        return heatmaps(title, [Panel("", values, labels, names)], term, "output", unit=LOGITS)
    values = values[:, : len(words)]
    if not has_outputs:
        return heatmaps(title, [Panel("", values, labels, words)], term, "input", unit=LOGITS)
    panels = [Panel(f"output {x}", values[..., i], labels, words) for i, x in enumerate(names)]
    return heatmaps(title, panels, term, "input", unit=LOGITS)


def _outputs_to_show(result: Attribution, batch: int, outputs: Sequence[str] | None) -> list[int]:
    if outputs is not None:
        return [find_label("output", word, result.axes["output"][:]) for word in outputs]
    highest = torch.atleast_2d(result.total[batch]).amax(0)
    return sorted(highest.topk(min(MOST_OUTPUTS, len(highest))).indices.tolist())


@plot.register
def _lens(result: LogitLens, batch: int = 0) -> go.Figure:
    layers = result.axes["layers"]
    if result.values.ndim == 2:
        frame = pd.DataFrame({"layers": layers, "mean logits": result.measures().values()})
        return lines(Curves(result.title, frame.assign(curve=""), "layers", "mean logits", "curve"))

    words = _words(result, batch)
    values = result.at(batch=batch)
    if "position" not in result.axes:
        probabilities = values.softmax(-1)
        shown = probabilities.amax(0).topk(min(MOST_OUTPUTS, values.shape[1])).indices.sort().values
        names = [result.axes["output"][output] for output in shown.tolist()]
        panel = Panel("", probabilities[:, shown], layers, names)
        return heatmaps("Answer after each layer", [panel], "layers", "output", unit="probability")

    values = values[:, : len(words)]
    if "output" not in result.axes:
        panel = Panel("", values, layers, words)
        return heatmaps(result.title, [panel], "layers", "input", unit=LOGITS)
    probability, likeliest = values.softmax(-1).max(-1)
    panel = Panel("", probability, layers, words)
    title = "Likeliest answer after each layer"
    figure = heatmaps(title, [panel], "layers", "input", unit="probability")
    answers = [[text(result.axes["output"][x]) for x in row] for row in likeliest.tolist()]
    return figure.update_traces(text=answers, texttemplate="%{text}")
