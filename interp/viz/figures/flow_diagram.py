"""A flow graph, with positions across and layers upwards."""

import plotly.graph_objects as go

from interp.circuits.flows import FlowGraph, Place
from interp.nodes import Kind
from interp.viz.figures.registry import plot
from interp.viz.figures.style import BLUE, GREY, RED, styled, text

Point = tuple[float, float]
ROW_HEIGHT = 36
LARGE_SHARE = 10
BOW = 0.35
"""How far an edge within one position swings aside, in positions."""


@plot.register
def _flow(result: FlowGraph) -> go.Figure:
    points, rows = _layout(list(result.shares))
    figure = go.Figure()
    _draw_edges(figure, result, points)
    _draw_nodes(figure, result, points)
    positions = range(len(result.words))
    figure.update_xaxes(
        title="position and token",
        tickvals=list(positions),
        ticktext=[f"{position}<br>{text(result.words[position])}" for position in positions],
        range=[-0.5 - len(positions) / 10, len(positions) + 0.2],
        zeroline=False,
    )
    figure.update_yaxes(
        title="component", tickvals=list(range(len(rows))), ticktext=rows, zeroline=False
    )
    figure.update_layout(legend_title="share, in logits")
    return styled(figure, f"{result.title}: {result.total:+.3g}", 190 + ROW_HEIGHT * len(rows))


def _layout(places: list[Place]) -> tuple[dict[Place, Point], list[str]]:
    """Each component has a row of its own, in the order in which they act."""
    nodes = {place.node for place in places}
    ordered = sorted(nodes, key=lambda node: (node.kind is Kind.LOGITS, node.depth, node.index))
    points = {place: (float(place.position), float(ordered.index(place.node))) for place in places}
    return points, [str(node) for node in ordered]


def _draw_edges(figure: go.Figure, result: FlowGraph, points: dict[Place, Point]) -> None:
    heaviest = max([1e-12, *(abs(edge.share) for edge in result.edges)])
    for edge in sorted(result.edges, key=lambda edge: abs(edge.share)):
        (x0, y0), (x1, y1) = points[edge.writer], points[edge.reader]
        swing = BOW * min(2, (y1 - y0 - 1) / 3) if x0 == x1 else 0
        figure.add_scatter(
            x=[x0, (x0 + x1) / 2 + swing, x1],
            y=[y0, (y0 + y1) / 2, y1],
            mode="lines",
            line={
                "color": BLUE if edge.share > 0 else RED,
                "width": 0.7 + 7 * abs(edge.share) / heaviest,
                "shape": "spline",
            },
            opacity=0.65,
            hovertemplate=f"{edge.writer} → {edge.reader}: {edge.share:+.3g}<extra></extra>",
            showlegend=False,
        )
    for name, colour in (("raises", BLUE), ("lowers", RED)):
        figure.add_scatter(x=[None], y=[None], mode="lines", line_color=colour, name=name)


def _draw_nodes(figure: go.Figure, result: FlowGraph, points: dict[Place, Point]) -> None:
    remainders = result.remainders
    decimals = 1 if max(map(abs, result.shares.values())) > LARGE_SHARE else 2
    labels = []
    for place, share in result.shares.items():
        rest = round(remainders.get(place, 0), decimals)
        label = f"{share:+.{decimals}f}"
        labels.append(f"{label} ({rest:+.{decimals}f}) " if rest else f"{label} ")
    x, y = zip(*(points[place] for place in result.shares), strict=True)
    figure.add_scatter(
        x=x,
        y=y,
        mode="markers+text",
        text=labels,
        textposition=["bottom center" if height == 0 else "middle left" for height in y],
        textfont_size=10,
        marker={"size": 10, "color": "white", "line": {"color": GREY, "width": 2}},
        customdata=[str(place) for place in result.shares],
        hovertemplate="%{customdata}: %{text}<extra></extra>",
        name="node (remainder)",
        cliponaxis=False,
    )
