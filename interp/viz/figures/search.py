"""Figures of routes, walks, read-outs, witnesses and path merging."""

import itertools

import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from interp.errors import unknown
from interp.graphs.depth import DepthReadout
from interp.graphs.merging import PathMerging
from interp.graphs.routes import Route
from interp.graphs.walks import WalkAttribution
from interp.graphs.witnesses import Witness, WitnessTree
from interp.results import Curves, Labelled
from interp.viz.figures.charts import GREY, lines, plot, styled, text
from interp.viz.figures.graph_map import plot_graph

DECADES = 8
"""How far below the largest walk sum a vertex is still shaded."""


def walk_glow(sums: Float[Tensor, "*length vertex"]) -> Float[Tensor, "*length vertex"]:
    return (1 + (sums / sums.max()).log10() / DECADES).nan_to_num().clamp(min=0)


@plot.register
def _route(result: Route) -> go.Figure:
    route = list(itertools.pairwise(result.vertices))
    return plot_graph(result.question, result.outcome, marked=route, answer=result.steps[0].vertex)


@plot.register
def _walks(result: WalkAttribution, view: str = "map") -> go.Figure:
    """`view` is map, lengths or gates."""
    if view == "map":
        glow = walk_glow(result.by_length.values.sum(0)).tolist()
        return plot_graph(
            result.question,
            f"Walk sums in channel {result.channel}, and the heaviest walk to {result.target}",
            glow=dict(zip(result.run.names, glow, strict=True)),
            marked=list(itertools.pairwise(result.walks[0].vertices)) if result.walks else [],
            answer=result.run.names[int(result.run.logits.argmax())],
        )
    if view == "lengths":
        frame = result.by_length.to_frame().rename(columns={"value": "walk sum"})
        shown = {result.target, result.versus, *result.question.children[:6]}
        frame = frame[frame["vertex"].isin(shown) & (frame["length"] != "longer")]
        figure = lines(Curves("Walk sum by length", frame, "length", "walk sum", "vertex"))
        return figure.update_yaxes(type="log", exponentformat="power").update_layout(
            legend_title="ends at"
        )
    if view != "gates":
        raise unknown("view", view, ("map", "lengths", "gates"))
    figure = go.Figure()
    for kind, rows in result.gate_statistics().groupby("pairs", sort=False):
        spread = {
            "array": rows["greatest"] - rows["median"],
            "arrayminus": rows["median"] - rows["least"],
        }
        figure.add_scatter(
            x=rows["channel"],
            y=rows["median"],
            error_y=spread,
            name=kind,
            mode="markers",
            marker_size=9,
        )
    figure.update_layout(scattermode="group").update_xaxes(title="channel", type="category")
    figure.update_yaxes(title="gate", type="log", exponentformat="power")
    return styled(figure, "Gates by kind of pair: median and range")


@plot.register
def _readout(result: DepthReadout, layers: int | None = None) -> go.Figure:
    """The probability of each next vertex by depth; or all pairs after that many `layers`."""
    if layers is not None:
        return plot(Labelled(result.title, result.values, result.axes), layers=layers)
    logits = result.logits
    title = (
        f"Probability of each next vertex (right: {', '.join(map(str, result.question.answers))})"
    )
    return plot(Labelled(title, logits.values.softmax(1), logits.axes))


@plot.register
def _witnesses(result: WitnessTree) -> go.Figure:
    figure, leaves, nodes = go.Figure(), itertools.count(), []

    def place(node: Witness, level: int) -> float:
        below = [place(child, level + 1) for child in node.children]
        x = sum(below) / 2 if below else next(leaves)
        if below:
            line = {"color": GREY, "width": 1}
            figure.add_scatter(
                x=[below[0], x, below[1]],
                y=[level + 1, level, level + 1],
                mode="lines",
                line=line,
                hoverinfo="skip",
            )
        nodes.append((x, level, node))
        return x

    place(result.root, 0)
    for x, level, node in nodes:
        via = f"<br><sub>layer {node.layer}, via {text(node.middle)}</sub>" * bool(node.children)
        label = f"{text(node.u)}, {text(node.v)}{via}"
        figure.add_annotation(
            x=x, y=level, text=label, showarrow=False, bgcolor="white", bordercolor=GREY
        )
    deepest = max(level for _, level, _ in nodes)
    figure.update_xaxes(visible=False, range=[-1, next(leaves)]).update_layout(showlegend=False)
    figure.update_yaxes(visible=False, range=[deepest + 0.4, -0.4])
    return styled(
        figure, "Each pair, and the two pairs that its heaviest witness joins", 190 + 62 * deepest
    )


@plot.register
def _merging(result: PathMerging, view: str = "sight") -> go.Figure:
    """`view` is sight, attention or knockout."""
    views = {"sight": result.sight, "attention": result.attention, "knockout": result.knockout}
    if view not in views:
        raise unknown("view", view, views)
    return plot(views[view])
