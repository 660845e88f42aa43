"""The three forms of chart that most figures are made of: heatmaps, bars and lines."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.colors import qualitative
from plotly.subplots import make_subplots
from torch import Tensor

from interp.errors import TooLargeError
from interp.results import Curves
from interp.viz.figures.style import BLUE, GREY, RED, colours, styled, text, ticks

# Heatmaps

MOST_CELLS = 2_000_000
MOST_PANELS = 64
MOST_PRINTED_CELLS = 48
"""In a figure this small, each cell also shows its number."""
MOST_TICKS_ACROSS = 72
SHORT_LABEL = 3
"""Row labels of at most so many characters fit between panels."""
ROW_HEIGHT = 15
TICK_FONT = 10
SHORTEST_PANEL = 110
TALLEST_PANEL = 330
TALLEST_LONE_PANEL = 620
TITLE_HEIGHT = 70
COLOUR_BAR_HEIGHT = 300


class Panel(NamedTuple):
    """One heatmap of a grid, with a label for each of its rows and columns."""

    title: str
    values: Float[Tensor, "row column"]
    rows: Sequence[Hashable]
    columns: Sequence[Hashable]
    limit: float = 0.0
    """The end of its own colour scale, if that is not to be its largest value."""


def heatmaps(
    title: str,
    panels: Sequence[Panel],
    y: str,
    x: str,
    across: int = 3,
    shared: bool = True,
    unit: str = "",
) -> go.Figure:
    """A grid of heatmaps.

    Args:
        title: That of the whole figure.
        panels: In reading order.
        y: What the rows of a panel are.
        x: What its columns are.
        across: The most panels side by side.
        shared: Whether they have one colour scale. If not, each title gives its panel's range.
        unit: The title of the colour bar.
    """
    if len(panels) > MOST_PANELS or sum(panel.values.numel() for panel in panels) > MOST_CELLS:
        raise TooLargeError(
            f"A figure holds {MOST_PANELS} panels and {MOST_CELLS:,} cells. Choose a part to plot."
        )
    across = min(across, len(panels))
    down = math.ceil(len(panels) / across)
    height = down * (_panel_height(panels) + TITLE_HEIGHT)

    traces = _heatmap_traces(panels, y, x, shared, height)
    titles = [text(panel.title) for panel in panels]
    if not shared:
        titles = [
            f"{name}  (±{trace.zmax:.3g})" for name, trace in zip(titles, traces, strict=True)
        ]
    figure = make_subplots(
        down,
        across,
        subplot_titles=titles,
        vertical_spacing=TITLE_HEIGHT / height,
        horizontal_spacing=0.2 / (across + 1),
    )
    for index, trace in enumerate(traces):
        figure.add_trace(trace, **_subplot(index, across))
    if unit:
        figure.update_traces(colorbar_title={"text": text(unit), "side": "right"})
    _label_axes(figure, panels, y, x, across)
    figure.update_annotations(font_size=12)
    return styled(figure, title, height + TITLE_HEIGHT)


def _panel_height(panels: Sequence[Panel]) -> int:
    rows = max(len(panel.rows) for panel in panels)
    tallest = TALLEST_LONE_PANEL if len(panels) == 1 else TALLEST_PANEL
    return min(max(ROW_HEIGHT * rows, SHORTEST_PANEL), tallest)


def _subplot(index: int, across: int) -> dict[str, int]:
    """Where a panel goes. Plotly counts from 1."""
    row, column = divmod(index, across)
    return {"row": row + 1, "col": column + 1}


def _with_gaps(values: Float[Tensor, "row column"]) -> Float[Tensor, "row column"]:
    """NaN, which is left blank, in place of each infinity."""
    values = values.detach().cpu().float()
    return values.nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)


def _heatmap_traces(
    panels: Sequence[Panel], y: str, x: str, shared: bool, height: int
) -> list[go.Heatmap]:
    grids = [_with_gaps(panel.values) for panel in panels]
    everything = torch.cat([grid.flatten() for grid in grids])
    signed = bool((everything < 0).any())
    bar_length = min(1, COLOUR_BAR_HEIGHT / height)
    traces = []
    for index, (panel, grid) in enumerate(zip(panels, grids, strict=True)):
        prints_numbers = len(everything) <= MOST_PRINTED_CELLS and grid.isfinite().all()
        trace = go.Heatmap(
            z=grid.numpy(),
            x=ticks(panel.columns),
            y=ticks(panel.rows),
            showscale=shared and index == 0,
            colorbar={"thickness": 12, "len": bar_length, "y": 1, "yanchor": "top"},
            hovertemplate=f"{text(y)}: %{{y}}<br>{text(x)}: %{{x}}<br>%{{z:.3g}}<extra></extra>",
            hoverongaps=False,
            texttemplate="%{z:.2~f}" if prints_numbers else None,
            **colours(everything if shared else grid, signed, panel.limit),
        )
        traces.append(trace)
    return traces


def _label_axes(figure: go.Figure, panels: Sequence[Panel], y: str, x: str, across: int) -> None:
    """Axes are named along the left and the bottom, and ticks are thinned until they fit."""
    category = {"type": "category", "showgrid": False, "tickfont_size": TICK_FONT}
    panel_height = _panel_height(panels)
    same_rows = all(panel.rows == panels[0].rows for panel in panels)
    for index, panel in enumerate(panels):
        is_leftmost = index % across == 0
        is_lowest = index >= len(panels) - across
        has_short_labels = all(len(label) <= SHORT_LABEL for label in figure.data[index].y)
        figure.update_xaxes(
            category,
            dtick=math.ceil(len(panel.columns) * across / MOST_TICKS_ACROSS),
            title=text(x) if is_lowest else None,
            **_subplot(index, across),
        )
        figure.update_yaxes(
            category,
            dtick=math.ceil(len(panel.rows) * TICK_FONT / panel_height),
            autorange="reversed",
            title=text(y) if is_leftmost else None,
            showticklabels=is_leftmost or has_short_labels or not same_rows,
            **_subplot(index, across),
        )


# Bars

MOST_BARS = 24
BARS_MARGIN = 150
BAR_THICKNESS = 6
BAR_GAP = 12


def bars(
    title: str, labels: Sequence[Hashable], y: str, series: Mapping[str, Sequence[float]]
) -> go.Figure:
    """Horizontal bars: all of them in order, or else the longest.

    Args:
        title: That of the figure.
        labels: One for each bar, from the top.
        y: What the labels are.
        series: The bars' lengths, under their name. One series is coloured by sign. Two are
            taken to be logits, and drawn side by side.
    """
    table = pd.DataFrame(series, index=ticks(labels)).replace([torch.inf, -torch.inf], torch.nan)
    if len(table) > MOST_BARS:
        longest = table.abs().max(axis=1).nlargest(MOST_BARS)
        table = table.loc[longest.index]
        title += f" (the largest {MOST_BARS} of {len(labels):,})"
    is_comparison = len(series) > 1
    figure = go.Figure()
    for (name, values), colour in zip(table.items(), (RED, GREY), strict=False):
        by_sign = [BLUE if value >= 0 else RED for value in values]
        figure.add_bar(
            y=table.index,
            x=values,
            name=text(name),
            orientation="h",
            marker_color=colour if is_comparison else by_sign,
        )
    figure.update_yaxes(
        type="category", autorange="reversed", title=text(y), dtick=1, ticklabelstandoff=4
    )
    figure.update_xaxes(title="logits" if is_comparison else text(table.columns[0]))
    row_height = BAR_GAP + BAR_THICKNESS * len(series)
    return styled(figure, title, BARS_MARGIN + len(table) * row_height)


# Lines

PALETTE = qualitative.D3
DASHES = ("solid", "dash", "dot")
"""The next is used each time that the palette runs out."""
SYMBOLS = ("circle-open", "square-open", "x-thin-open", "diamond-open", "cross-thin-open")
"""Open shapes, so that curves which coincide can both be seen."""
MOST_WHOLE_TICKS = 11
MOST_MARKERS = 50


def lines(curves: Curves) -> go.Figure:
    """Columns `low` and `high` are drawn as intervals, and `limit` as a dotted vertical line."""
    figure = go.Figure()
    for index, (name, points) in enumerate(curves.frame.groupby(curves.series, sort=False)):
        _add_curve(figure, curves, points, name, index)

    all_x = curves.frame[curves.x]
    figure.update_xaxes(title=text(curves.x), type="linear", zeroline=False)
    if curves.log_x:
        figure.update_xaxes(type="log", dtick="D2", minorloglabels="complete")
    elif all_x.nunique() <= MOST_WHOLE_TICKS and (all_x.nunique() == 1 or all_x.diff().max() == 1):
        figure.update_xaxes(dtick=1)
    figure.update_yaxes(title=text(curves.y), zeroline=False)
    if curves.log_y:
        figure.update_yaxes(type="log", dtick=1, exponentformat="power")
    figure.update_layout(showlegend=len(figure.data) > 1)
    return styled(figure, curves.title)


def _add_curve(
    figure: go.Figure, curves: Curves, points: pd.DataFrame, name: Hashable, index: int
) -> None:
    laps, shade = divmod(index, len(PALETTE))
    colour = PALETTE[shade]
    x = points[curves.x]
    y = points[curves.y]
    figure.add_scatter(
        x=x.clip(lower=1) if curves.log_x else x,
        y=y,
        name=text(name),
        mode="lines+markers" if len(points) <= MOST_MARKERS else "lines",
        line={"color": colour, "dash": DASHES[laps % len(DASHES)]},
        marker={"symbol": SYMBOLS[index % len(SYMBOLS)], "size": 8, "line_width": 1.5},
    )
    if "low" in points:
        interval = error_bars(points["low"], y, points["high"])
        figure.data[-1].error_y = interval | {"thickness": 1, "width": 2}
    if "limit" in points:
        limit = points["limit"].iloc[0]
        if limit <= curves.frame[curves.x].max():
            figure.add_vline(limit + 0.5, line={"color": colour, "dash": "dot", "width": 1.5})


def error_bars(low: pd.Series, middle: pd.Series, high: pd.Series) -> dict[str, pd.Series]:
    """Intervals as plotly takes them: by how far they reach above and below each point."""
    return {"array": high - middle, "arrayminus": middle - low}
