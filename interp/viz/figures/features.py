"""Figures of what is represented: probes, projections, spectra and neurons."""

import pandas as pd
import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import Tensor

from interp.errors import InputError
from interp.features.neurons import NeuronView
from interp.features.probing import CURVES, Probes
from interp.features.projections import Projection
from interp.features.spectra import Spectrum
from interp.results import Curves, find_label
from interp.viz.figures.charts import PALETTE, Panel, error_bars, heatmaps, lines
from interp.viz.figures.registry import plot
from interp.viz.figures.style import BLUE, GREY, ORANGE, colours, styled, text, ticks

SCORE_RANGE = (None, 1.02)
"""Up to a perfect score, so that one at chance looks small."""
MOST_POINTS = 5000
MOST_NAMED_POINTS = 150
MOST_TOKENS = 128
STRONGEST_TOKENS = 40
"""Of a larger vocabulary, so many are shown."""
MOST_PATHS = 16


@plot.register
def _probes(result: Probes) -> go.Figure:
    if "position" in result.axes:
        rows, columns = result.axes["layers"], result.axes["position"]
        panels = [Panel(x, result[x].clamp(min=0), rows, columns, limit=1) for x in CURVES[:2]]
        return heatmaps(result.title, panels, "layers", "position", across=1, unit=result.measure)
    if "layers" in result.axes:
        frame = result.to_frame().rename(columns={"value": result.measure})
        figure = lines(Curves(result.title, frame, "layers", result.measure, "probe"))
        return figure.update_yaxes(range=SCORE_RANGE)
    heads = ticks(result.axes["head"])
    figure = go.Figure(
        go.Bar(x=heads, y=result[CURVES[0]].tolist(), name=CURVES[0], marker_color=BLUE)
    )
    for name, colour, dash in ((CURVES[1], GREY, "solid"), (CURVES[2], ORANGE, "dash")):
        line = {"color": colour, "dash": dash}
        figure.add_scatter(x=heads, y=result[name].tolist(), name=name, mode="lines", line=line)
    figure.update_xaxes(title="head", type="category")
    figure.update_yaxes(title=result.measure, range=SCORE_RANGE)
    return styled(figure, result.title)


@plot.register
def _spectrum(result: Spectrum) -> go.Figure:
    if result.values.ndim == 2:
        (y, rows), (x, columns) = result.axes.items()
        varying = result.values.clone()
        varying[0, 0] = torch.nan
        title = f"{result.title}, without the mean ({result.values[0, 0]:.0%})"
        return heatmaps(title, [Panel("", varying, rows, columns)], y, x, unit="share of the power")
    figure = go.Figure()
    keys = sorted(result.key_frequencies)
    others = [k for k in range(len(result.values)) if k not in keys]
    figure.add_bar(x=others, y=result.values[others].tolist(), name="others", marker_color=GREY)
    figure.add_bar(
        x=keys,
        y=result.values[keys].tolist(),
        name="key",
        marker_color=BLUE,
        text=keys,
        textposition="outside",
    )
    figure.update_layout(barmode="overlay", uniformtext={"minsize": 11, "mode": "show"})
    figure.update_xaxes(title="frequency, in turns over the axis")
    figure.update_yaxes(title="share of the power", tickformat=".0%")
    return styled(figure, result.title)


@plot.register
def _projection(result: Projection, x: int = 0, y: int = 1) -> go.Figure:
    if len(result.shares) < 2:
        raise InputError("A scatter needs two directions, and these points have one.")
    x, y = (find_label("direction", each, result.axes["direction"]) for each in (x, y))
    names, _ = result.axes.values()
    points = pd.DataFrame({"x": result.values[:, x], "y": result.values[:, y]})
    points["name"] = [text(name) for name in names]
    title = result.title
    if len(points) > MOST_POINTS:
        title += f" ({MOST_POINTS:,} of {len(points):,} points)"
        points = points.sample(MOST_POINTS, random_state=0)

    figure = go.Figure()
    colour = result.colour
    if colour is None:
        _add_points(figure, points, _scale(points.index, "row"), len(points) <= MOST_NAMED_POINTS)
    elif colour.dtype.kind == "f" or colour.nunique() > len(PALETTE):
        _add_points(figure, points, _scale(colour[points.index], str(colour.name)))
    else:
        for shade, (value, some) in zip(PALETTE, points.groupby(colour), strict=False):
            _add_points(figure, some, {"color": shade}, name=text(value), showlegend=True)
        figure.update_layout(legend_title=text(colour.name))
    across, upwards = (
        f"direction {i} ({result.shares[i]:.0%} of the sum of squares)" for i in (x, y)
    )
    figure.update_xaxes(title=across, zerolinecolor=GREY)
    figure.update_yaxes(title=upwards, zerolinecolor=GREY, scaleanchor="x")
    return styled(figure, title, 560)


def _scale(values: object, name: str) -> dict[str, object]:
    bar = {"title": text(name), "thickness": 12}
    return {"color": values, "colorscale": "Viridis", "colorbar": bar}


def _add_points(
    figure: go.Figure, points: pd.DataFrame, marker: dict, are_named: bool = False, **more: object
) -> None:
    figure.add_scatter(
        x=points["x"],
        y=points["y"],
        text=points["name"],
        mode="markers+text" if are_named else "markers",
        textposition="top center",
        textfont_size=10,
        marker=marker | {"size": 8 if are_named else 5, "opacity": 0.8},
        hovertemplate="%{text}<br>%{x:.3g}, %{y:.3g}<extra></extra>",
        **more,
    )


def _largest(sizes: Tensor, count: int) -> list[int]:
    return sorted(sizes.topk(min(count, len(sizes))).indices.tolist())


def _tokens_to_show(sizes: Tensor) -> list[int]:
    return _largest(sizes, len(sizes) if len(sizes) <= MOST_TOKENS else STRONGEST_TOKENS)


@plot.register
def _neuron(result: NeuronView) -> go.Figure:
    curve = result.by_variable
    titles = [result.reads.title, result.writes.title, f"{curve.title}: mean, and 10% to 90%"]
    figure = make_subplots(3, 1, subplot_titles=[*map(text, titles)], vertical_spacing=0.15)

    reads = result.reads.values.float().cpu()
    paths = _largest(reads.abs().amax(1), MOST_PATHS)
    tokens = _tokens_to_show(reads[paths].abs().amax(0))
    figure.add_heatmap(
        z=reads[paths][:, tokens].numpy(),
        x=ticks(result.reads.axes["token"][token] for token in tokens),
        y=ticks(result.reads.axes["path"][path] for path in paths),
        colorbar={"title": "input", "thickness": 12, "len": 0.3, "y": 1.03, "yanchor": "top"},
        **colours(reads, signed=True),
    )
    figure.update_yaxes(title="path", type="category", autorange="reversed", row=1)

    writes = result.writes.values.float().cpu()
    outputs = _tokens_to_show(writes.abs())
    words = ticks(result.writes.axes["output"][output] for output in outputs)
    figure.add_bar(x=words, y=writes[outputs].tolist(), marker_color=BLUE, row=2, col=1)
    figure.update_yaxes(title="logits", row=2)
    for row, (name, shown) in enumerate((("source token", tokens), ("output", outputs)), start=1):
        figure.update_xaxes(title=name, type="category", nticks=min(len(shown), 48), row=row)

    frame = curve.frame
    spread = error_bars(frame["low"], frame["activation"], frame["high"])
    figure.add_scatter(
        x=frame[curve.x],
        y=frame["activation"],
        error_y=spread | {"color": GREY, "thickness": 1, "width": 0},
        mode="markers",
        marker_color=BLUE,
        row=3,
        col=1,
    )
    figure.update_xaxes(title=text(curve.x), row=3).update_yaxes(title="activation", row=3)
    figure.update_layout(showlegend=False).update_annotations(font_size=12)
    return styled(figure, f"Neuron {result.name}", 820)
