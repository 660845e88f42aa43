"""A witness tree, drawn with its root at the top and its leaves one unit apart."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import plotly.graph_objects as go

from interp.graphs.witnesses import Witness, WitnessTree
from interp.viz.figures.registry import plot
from interp.viz.figures.style import GREY, styled, text

ROOT_HEIGHT = 190
LEVEL_HEIGHT = 62


class Box(NamedTuple):
    """Where a pair is drawn."""

    pair: Witness
    x: float
    level: int
    children_x: list[float]


@plot.register
def _witnesses(result: WitnessTree) -> go.Figure:
    boxes = _place(result.root, level=0, free_columns=itertools.count())
    figure = go.Figure()
    for box in boxes:
        _draw(figure, box)
    rightmost = max(box.x for box in boxes)
    deepest = max(box.level for box in boxes)
    figure.update_xaxes(visible=False, range=[-1, rightmost + 1])
    figure.update_yaxes(visible=False, range=[deepest + 0.4, -0.4])
    figure.update_layout(showlegend=False)
    title = "Each pair, and the two pairs that its heaviest witness joins"
    return styled(figure, title, ROOT_HEIGHT + LEVEL_HEIGHT * deepest)


def _place(pair: Witness, level: int, free_columns: Iterator[int]) -> list[Box]:
    """The boxes of everything below a pair, and last its own, midway between its children."""
    boxes: list[Box] = []
    children_x = []
    for child in pair.children:
        boxes += _place(child, level + 1, free_columns)
        children_x.append(boxes[-1].x)
    x = sum(children_x) / len(children_x) if children_x else next(free_columns)
    return [*boxes, Box(pair, x, level, children_x)]


def _draw(figure: go.Figure, box: Box) -> None:
    pair = box.pair
    label = f"{text(pair.u)}, {text(pair.v)}"
    if pair.children:
        label += f"<br><sub>layer {pair.layer}, via {text(pair.middle)}</sub>"
        left, right = box.children_x
        figure.add_scatter(
            x=[left, box.x, right],
            y=[box.level + 1, box.level, box.level + 1],
            mode="lines",
            line={"color": GREY, "width": 1},
            hoverinfo="skip",
        )
    figure.add_annotation(
        x=box.x, y=box.level, text=label, showarrow=False, bgcolor="white", bordercolor=GREY
    )
