"""The house style, the few chart forms that every figure uses, and the plots of generic results."""

import html
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go
import torch
from plotly.colors import qualitative
from plotly.subplots import make_subplots
from torch import Tensor

from interp.errors import InputError, TooLargeError, UnsupportedError
from interp.models.evaluation import Evaluation
from interp.results import Curves, Labelled, Result

BLUE, RED, GREY, GREEN, ORANGE = "#2166ac", "#b2182b", "#9aa0a6", "#1b7837", "#e08214"
SYMBOLS = ("circle-open", "square-open", "x-thin-open", "diamond-open", "cross-thin-open")
"""Open shapes, so that curves which coincide can both be seen."""
WIDTH, MOST_CELLS, MOST_PANELS, MOST_BARS = 960, 2_000_000, 64, 24


def text(value: object) -> str:
    """Plotly reads some HTML and TeX in labels. This makes it show them as they are."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def ticks(labels: Iterable[Hashable]) -> list[str]:
    """Labels for a category axis. Repeats get invisible suffixes, or plotly would merge them."""
    seen: Counter[str] = Counter()
    unique = []
    for label in map(text, labels):
        unique.append(label + "\u200b" * seen[label])
        seen[label] += 1
    return unique


def styled(figure: go.Figure, title: str, height: float = 420) -> go.Figure:
    return (
        figure.update_layout(
            title={"text": text(title), "font_size": 15, "x": 0.01},
            template="none",
            autotypenumbers="strict",
            height=int(height),
            margin={"l": 60, "r": 30, "t": 70, "b": 50},
            font_size=12,
        )
        .update_xaxes(automargin=True, title_standoff=8)
        .update_yaxes(automargin=True, title_standoff=8)
    )


def colours(values: Tensor, signed: bool, limit: float = 0.0) -> dict[str, Any]:
    """Red through white to blue, centred on zero; or white to blue where nothing is negative."""
    limit = limit or float(values.nan_to_num(0, 0, 0).abs().max()) or 1.0
    return {"colorscale": "RdBu" if signed else "Blues", "zmin": -limit * signed, "zmax": limit}


class Panel(NamedTuple):
    title: str
    values: Tensor
    rows: Sequence[Hashable]
    columns: Sequence[Hashable]
    limit: float = 0.0
    """The end of its own colour scale, if that is not to be its largest value."""


def heatmaps(
    title: str, panels: Sequence[Panel], y: str, x: str, across: int = 3, shared: bool = True
) -> go.Figure:
    """A grid of heatmaps. Without a `shared` scale, each panel's title gives its own range."""
    if len(panels) > MOST_PANELS or sum(panel.values.numel() for panel in panels) > MOST_CELLS:
        raise TooLargeError(
            f"A figure holds {MOST_PANELS} panels and {MOST_CELLS:,} cells. Choose a part to plot."
        )
    values = [panel.values.detach().cpu().float().nan_to_num(*[torch.nan] * 3) for panel in panels]
    everything = torch.cat([grid.flatten() for grid in values])
    signed = bool((everything < 0).any())
    scales = [
        colours(everything if shared else grid, signed, panel.limit)
        for panel, grid in zip(panels, values, strict=True)
    ]
    across = min(across, len(panels))
    down, rows = -(-len(panels) // across), max(len(panel.rows) for panel in panels)
    each = min(max(15 * rows, 110), 620 if len(panels) == 1 else 330)
    titles = [
        text(panel.title) + f"  (±{scale['zmax']:.3g})" * (not shared)
        for panel, scale in zip(panels, scales, strict=True)
    ]
    height = down * (each + 70)
    figure = make_subplots(
        down,
        across,
        subplot_titles=titles,
        vertical_spacing=70 / height,
        horizontal_spacing=0.2 / (across + 1),
    )
    for index, (panel, grid, scale) in enumerate(zip(panels, values, scales, strict=True)):
        row, column = divmod(index, across)
        place = {"row": row + 1, "col": column + 1}
        heatmap = go.Heatmap(
            z=grid.numpy(),
            x=ticks(panel.columns),
            y=ticks(panel.rows),
            showscale=shared and not index,
            colorbar={"thickness": 12, "len": min(1, 300 / height), "y": 1, "yanchor": "top"},
            hovertemplate=f"{text(y)}: %{{y}}<br>{text(x)}: %{{x}}<br>%{{z:.3g}}<extra></extra>",
            hoverongaps=False,
            texttemplate="%{z:.2~f}" if len(everything) <= 48 and grid.isfinite().all() else None,
            **scale,
        )
        figure.add_trace(heatmap, **place)
        axis = {"type": "category", "showgrid": False, "tickfont_size": 10}
        same_rows = all(other.rows == panel.rows for other in panels)
        figure.update_xaxes(
            axis | {"dtick": -(-len(panel.columns) * across // 72)},
            title=text(x) if index >= len(panels) - across else None,
            **place,
        )
        figure.update_yaxes(
            axis | {"dtick": -(-len(panel.rows) * 10 // each), "autorange": "reversed"},
            title=None if column else text(y),
            showticklabels=not (column and same_rows and max(map(len, heatmap.y)) > 3),
            **place,
        )
    return styled(figure.update_annotations(font_size=12), title, height + 70)


def bars(
    title: str, labels: Sequence[Hashable], y: str, series: Mapping[str, Sequence[float]]
) -> go.Figure:
    """Horizontal bars: all of them in order, or else the longest."""
    table = pd.DataFrame(series, index=ticks(labels)).replace([torch.inf, -torch.inf], torch.nan)
    if len(table) > MOST_BARS:
        table = table.loc[table.abs().max(axis=1).nlargest(MOST_BARS).index]
        title += f" (the largest {MOST_BARS} of {len(labels):,})"
    figure = go.Figure()
    for (name, values), colour in zip(table.items(), (RED, GREY), strict=False):
        shade = colour if len(series) > 1 else [BLUE if value >= 0 else RED for value in values]
        figure.add_bar(
            y=table.index, x=values, name=text(name), orientation="h", marker_color=shade
        )
    figure.update_yaxes(
        type="category", autorange="reversed", title=text(y), dtick=1, ticklabelstandoff=4
    )
    figure.update_xaxes(title=text(next(iter(series))) if len(series) == 1 else "logits")
    return styled(figure, title, 150 + len(table) * (12 + 6 * len(series)))


def lines(curves: Curves) -> go.Figure:
    """Columns `low` and `high` are drawn as intervals, and `limit` as a dotted vertical line."""
    figure, frame = go.Figure(), curves.frame
    for index, (name, rows) in enumerate(frame.groupby(curves.series, sort=False)):
        colour, y = qualitative.D3[index % 10], rows[curves.y]
        x = rows[curves.x].clip(lower=1) if curves.log_x else rows[curves.x]
        line = {"color": colour, "dash": ("solid", "dash", "dot")[index // 10 % 3]}
        marker = {"symbol": SYMBOLS[index % len(SYMBOLS)], "size": 8, "line_width": 1.5}
        figure.add_scatter(
            x=x, y=y, name=text(name), mode="lines+markers", line=line, marker=marker
        )
        if "low" in rows:
            spread = {"array": rows["high"] - y, "arrayminus": y - rows["low"]}
            figure.data[-1].error_y = spread | {"thickness": 1, "width": 2}
        if "limit" in rows and (limit := rows["limit"].iloc[0]) <= frame[curves.x].max():
            figure.add_vline(limit + 0.5, line={"color": colour, "dash": "dot", "width": 1.5})
    figure.update_xaxes(
        title=text(curves.x), type="log" if curves.log_x else "linear", zeroline=False
    )
    if curves.log_x:
        figure.update_xaxes(dtick="D2", minorloglabels="complete")
    elif frame[curves.x].nunique() < 12 and frame[curves.x].diff().max() == 1:
        figure.update_xaxes(dtick=1)
    figure.update_yaxes(title=text(curves.y), zeroline=False)
    return styled(figure.update_layout(showlegend=len(figure.data) > 1), curves.title)


@singledispatch
def plot(result: Result, *args: Any, **options: Any) -> go.Figure:
    raise UnsupportedError(f"A {type(result).__name__} has no figure. Try .to_frame().")


plot.register(Curves, lines)


@plot.register
def _labelled(result: Labelled, **chosen: Hashable) -> go.Figure:
    """Bars, a heatmap or a grid of heatmaps, after fixing the `chosen` axes."""
    values = result.at(**chosen)
    axes = [(axis, labels) for axis, labels in result.axes.items() if axis not in chosen]
    title = result.title + "".join(f", {axis} {label}" for axis, label in chosen.items())
    if len(axes) > 3:
        raise InputError(f"Fix {len(axes) - 3} of the axes to plot this, as in {axes[0][0]}=….")
    if len(axes) < 2:
        axis, labels = axes[0] if axes else ("", [""])
        return bars(title, labels, axis, {"value": values.flatten().tolist()})
    *outer, (y, rows), (x, columns) = axes
    names = [f"{outer[0][0]} {label}" for label in outer[0][1]] if outer else [""]
    grids = values.reshape(-1, len(rows), len(columns))
    panels = [Panel(name, grid, rows, columns) for name, grid in zip(names, grids, strict=True)]
    return heatmaps(title, panels, y, x, across=2 if len(panels) in (2, 4) else 3)


@plot.register
def _evaluation(result: Evaluation) -> go.Figure:
    groups, title = result.groups, f"Accuracy by {result.by}, with 95% intervals"
    random = groups[result.by] == "random"
    frame = groups.assign(set="test sets")
    frame.loc[random, [result.by, "set"]] = 0, "random graphs"
    return lines(Curves(title, frame, result.by, "accuracy", "set"))
