"""A discovered circuit, drawn beside its faithfulness curve."""

import math
from typing import NamedTuple

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from interp.nodes import SIDES, Kind, Node, split_label
from interp.patching.edges.discovery import Circuit
from interp.viz.figures.registry import plot
from interp.viz.figures.style import BLUE, GREEN, GREY, ORANGE, RED, styled

Place = tuple[float, float]
POINTS_ON_A_CURVE = 9


class _Style(NamedTuple):
    name: str
    colour: str
    shift: float = 0.0
    """How far to the side of its node an edge arrives."""


_INTO_A_HEAD = {
    Kind.QUERY: _Style("query", ORANGE, -0.12),
    Kind.KEY: _Style("key", RED),
    Kind.VALUE: _Style("value", BLUE, 0.12),
}
_OTHER = _Style("output", GREEN)


class _Arrow(NamedTuple):
    label: str
    start: Node
    end: Node
    style: _Style
    lost: float


@plot.register
def _circuit(result: Circuit) -> go.Figure:
    arrows = [_arrow(label, lost) for label, lost in result.edges.items()]
    ends = {node for arrow in arrows for node in (arrow.start, arrow.end)}
    places = _places({Node(Kind.EMBED), Node(Kind.LOGITS), *ends})

    figure = make_subplots(1, 2, column_widths=[0.6, 0.4], horizontal_spacing=0.1)
    _draw_diagram(figure, arrows, places)
    _draw_curves(figure, result)
    rows = 1 + max(y for _, y in places.values())
    return styled(figure, result.summary().partition(". ")[0], max(440, 55 * (rows + 1)))


def _arrow(label: str, lost: float) -> _Arrow:
    writer, reader = filter(None, split_label(label))
    end = Node.head(reader.layer, reader.index) if reader.kind in SIDES else reader
    return _Arrow(label, writer, end, _INTO_A_HEAD.get(reader.kind, _OTHER), lost)


def _level(node: Node) -> float:
    """Each layer's heads share a row, with its MLP above them."""
    outside = {Kind.EMBED: -math.inf, Kind.LOGITS: math.inf}
    return outside.get(node.kind, node.layer if node.is_head else node.layer + 0.5)


def _places(nodes: set[Node]) -> dict[Node, Place]:
    places: dict[Node, Place] = {}
    for height, level in enumerate(sorted({*map(_level, nodes)})):
        row = sorted(node for node in nodes if _level(node) == level)
        spacing = 1.35 if height % 2 else 1  # Rows of unlike width keep long edges clear of nodes.
        for column, node in enumerate(row):
            places[node] = spacing * (column - (len(row) - 1) / 2), height
    return places


def _draw_diagram(figure: go.Figure, arrows: list[_Arrow], places: dict[Node, Place]) -> None:
    heaviest = max([1e-9, *(arrow.lost for arrow in arrows)])
    for arrow in reversed(arrows):  # The heaviest go on top.
        weight = max(0, arrow.lost) / heaviest
        x, y = _course(places[arrow.start], places[arrow.end], arrow.style.shift)
        figure.add_scatter(
            x=x,
            y=y,
            mode="lines",
            line={"color": arrow.style.colour, "width": 0.7 + 5 * weight, "shape": "spline"},
            opacity=0.35 + 0.5 * weight,
            hovertemplate=f"{arrow.label}: {arrow.lost:.1%} lost without it<extra></extra>",
            legendgroup=arrow.style.name,
            showlegend=False,
        )
    for name, colour, _ in dict.fromkeys(arrow.style for arrow in reversed(arrows)):
        figure.add_scatter(
            x=[None], y=[None], mode="lines", line_color=colour, name=name, legendgroup=name
        )
    box = {"showarrow": False, "bgcolor": "white", "bordercolor": "#444", "borderpad": 5}
    for node, (across, up) in places.items():
        figure.add_annotation(x=across, y=up, text=str(node), **box)
    figure.update_xaxes(visible=False, col=1).update_yaxes(visible=False, col=1)


def _course(start: Place, end: Place, shift: float) -> tuple[list[float], list[float]]:
    """Straight to the next row, and bowed to one side past any others."""
    across = end[0] + shift - start[0]
    up = end[1] - start[1]
    bow = math.copysign(2, across) if up > 1 else 0
    shares = [step / (POINTS_ON_A_CURVE - 1) for step in range(POINTS_ON_A_CURVE)]
    x = [start[0] + across * share + bow * share * (1 - share) for share in shares]
    y = [start[1] + up * share for share in shares]
    return x, y


def _draw_curves(figure: go.Figure, result: Circuit) -> None:
    for name, colour in (("found", "black"), ("random", GREY)):
        figure.add_scatter(
            x=result.curve["edges"],
            y=result.curve[name],
            name=name,
            line_color=colour,
            row=1,
            col=2,
        )
    figure.add_vline(len(result.edges), line={"dash": "dot", "width": 1}, row=1, col=2)
    figure.update_xaxes(title="edges kept", col=2)
    figure.update_yaxes(title="held-out faithfulness", col=2)
