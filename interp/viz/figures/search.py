"""Figures of routes, walks, read-outs and path merging."""

import itertools

import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from interp.errors import unknown
from interp.graphs.depth import DepthReadout
from interp.graphs.merging import PathMerging
from interp.graphs.routes import Route
from interp.graphs.walks import WalkAttribution
from interp.results import Curves, Labelled
from interp.viz.figures.charts import error_bars, lines
from interp.viz.figures.graph_map import plot_graph
from interp.viz.figures.registry import plot
from interp.viz.figures.style import styled

DECADES = 8
"""How many powers of ten below the largest walk sum a vertex is still shaded."""
MOST_CHILDREN = 6


def walk_glow(sums: Float[Tensor, "*length vertex"]) -> Float[Tensor, "*length vertex"]:
    """Walk sums as shades from 0 to 1, on a logarithmic scale."""
    decades_below = -(sums / sums.max()).log10()
    return (1 - decades_below / DECADES).nan_to_num().clamp(min=0)


@plot.register
def _route(result: Route) -> go.Figure:
    """The map, with the model's route marked."""
    route = list(itertools.pairwise(result.vertices))
    return plot_graph(result.question, result.outcome, marked=route, answer=result.steps[0].vertex)


@plot.register
def _walks(result: WalkAttribution, view: str = "map") -> go.Figure:
    views = {"map": _walks_on_the_map, "lengths": _walks_by_length, "gates": _gates_by_kind}
    if view not in views:
        raise unknown("view", view, views)
    return views[view](result)


def _walks_on_the_map(result: WalkAttribution) -> go.Figure:
    glow = walk_glow(result.by_length.values.sum(0))
    heaviest = result.walks[0].vertices if result.walks else ()
    return plot_graph(
        result.question,
        f"Walk sums in channel {result.channel}, and the heaviest walk to {result.target}",
        glow=dict(zip(result.vertices, glow.tolist(), strict=True)),
        marked=list(itertools.pairwise(heaviest)),
        answer=result.answer,
    )


def _walks_by_length(result: WalkAttribution) -> go.Figure:
    shown = {result.target, result.versus, *result.question.children[:MOST_CHILDREN]}
    frame = result.by_length.to_frame().rename(columns={"value": "walk sum"})
    frame = frame[frame["vertex"].isin(shown) & (frame["length"] != "longer")]
    figure = lines(Curves("Walk sum by length", frame, x="length", y="walk sum", series="vertex"))
    figure.update_yaxes(type="log", exponentformat="power")
    return figure.update_layout(legend_title="ends at")


def _gates_by_kind(result: WalkAttribution) -> go.Figure:
    figure = go.Figure()
    for kind, rows in result.gate_statistics().groupby("pairs", sort=False):
        figure.add_scatter(
            x=rows["channel"],
            y=rows["median"],
            error_y=error_bars(rows["least"], rows["median"], rows["greatest"]),
            name=kind,
            mode="markers",
            marker_size=9,
        )
    figure.update_layout(scattermode="group")
    figure.update_xaxes(title="channel", type="category")
    figure.update_yaxes(title="gate", type="log", exponentformat="power")
    return styled(figure, "Gates by kind of pair: median and range")


@plot.register
def _readout(result: DepthReadout, layers: int | None = None) -> go.Figure:
    """The probability of each next vertex by depth; or all pairs after that many `layers`."""
    if layers is not None:
        return plot(Labelled(result.title, result.values, result.axes), layers=layers)
    logits = result.logits
    right = ", ".join(map(str, result.question.answers))
    title = f"Probability of each next vertex (right: {right})"
    return plot(Labelled(title, logits.values.softmax(-1), logits.axes))


@plot.register
def _merging(result: PathMerging, view: str = "sight") -> go.Figure:
    views = {"sight": result.sight, "attention": result.attention, "knockout": result.knockout}
    if view not in views:
        raise unknown("view", view, views)
    return plot(views[view])
