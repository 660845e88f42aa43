"""A question drawn as a map, with values on its vertices and edges.

Points are complex numbers here, x + iy, so multiplying by `1j` turns through a right angle.
Lengths are in the layout's units, in which neighbours are about 1 apart, and sizes are in pixels.
"""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import plotly.graph_objects as go

from interp.errors import unknown
from interp.tasks.inputs import Inputs
from interp.tasks.search.question import Edge, Question
from interp.viz.figures.graph_layout import Places, lay_out
from interp.viz.figures.style import BLUE, GREEN, GREY, ORANGE, RED, WIDTH, styled, text

Properties = dict[str, Any]
"""Those of a plotly trace or layout."""

ARROWS = 3
VERTICES = 4
"""The places, in `GraphMap.traces`, of the two that can be clicked."""

SHADES = [[0, "#ffffff"], [1, "#6baed6"]]
HIGHLIGHTER = "rgba(224, 130, 20, 0.55)"
DARK_GREY = "#555"
LONGEST_NAME = 12

BORDER = 0.7
LONGEST_SHORT_EDGE = 1.5
"""An edge no longer than this has no room for a vertex in its way."""
END_ROOM = 0.3
"""A vertex this near to an end of an edge is not in its way."""
CLEARANCE = 0.25
"""Nor is one this far to its side."""
BOW = 0.45
ARROW_LEAD = 0.09
"""The share of an edge by which its arrow's tip is past the middle."""

MOST_PIXELS_PER_UNIT = 48
SMALLEST_NAMED_VERTEX = 12
MARGIN = {"l": 5, "r": 5, "t": 80, "b": 10}


def plot_graph(
    question: Inputs | nx.Graph,
    title: str = "",
    *,
    glow: Mapping[Hashable, float] | None = None,
    marked: Sequence[Edge] = (),
    answer: Hashable = None,
    closed: Collection[Edge] = (),
    notes: Mapping[Edge, str] | None = None,
) -> go.Figure:
    """Draw a search question as a map, with the current vertex and the goal ringed.

    >>> figure = plot_graph("E 1 2 E 2 3 E 1 4 Q 1 3 P 1", marked=[(1, 2), (2, 3)], answer=2)
    >>> figure.layout.title.text
    'From 1 to 3, lookahead 1'

    Args:
        question: A question, its text or tokens, or a graph with `start` and `goal` attributes.
        title: Default: the two ends and the lookahead.
        glow: A shade for any of the vertices, from 0 for white to 1 for blue.
        marked: Pairs of vertices to join in orange, such as a route. They need not be edges.
        answer: A vertex to ring as the model's answer: in blue if it is right, and else in red.
        closed: Edges that were taken out of the graph, to draw dotted.
        notes: HTML to add to what an edge's arrow shows when the pointer is over it.

    Returns:
        A plotly figure.
    """
    question = Question.of(question)
    for vertex in itertools.chain(*marked, *closed):
        if vertex not in question.vertices:
            raise unknown("vertex", vertex, question.vertices)
    picture = GraphMap(
        question,
        lay_out(question),
        glow=glow or {},
        marked=marked,
        answer=answer,
        closed=closed,
        notes=notes or {},
    )
    return picture.figure(title or title_of(question))


def title_of(question: Question) -> str:
    return f"From {question.current} to {question.goal}, lookahead {question.lookahead}"


@dataclass(frozen=True)
class GraphMap:
    """A question whose vertices have their places. The other fields are as in `plot_graph`."""

    question: Question
    places: Places
    glow: Mapping[Hashable, float] = field(default_factory=dict)
    marked: Sequence[Edge] = ()
    answer: Hashable = None
    closed: Collection[Edge] = ()
    notes: Mapping[Edge, str] = field(default_factory=dict)

    @property
    def edges(self) -> list[Edge]:
        """One for each arrow, in their order."""
        return [*self.question.edges, *self.closed]

    def figure(self, title: str) -> go.Figure:
        figure = go.Figure([go.Scatter(trace) for trace in self.traces()])
        return styled(figure, title).update_layout(self.layout(title))

    def traces(self) -> list[Properties]:
        """What is drawn, from the back to the front."""
        return [
            self._lines(self.marked, color=HIGHLIGHTER, width=6),
            self._lines(self.question.edges, color=GREY, width=1),
            self._lines(self.closed, color=RED, width=1, dash="dot"),
            self._arrows(),
            self._vertices(),
        ]

    def layout(self, title: str) -> Properties:
        left, right = _span(self._points.real)
        top, bottom = _span(self._points.imag)
        return {
            "title": {
                "text": text(title),
                "subtitle": {"text": self._legend()},
                "font": {"size": 15},
                "x": 0.01,
            },
            "height": int(MARGIN["t"] + MARGIN["b"] + (bottom - top) * self._pixels_per_unit),
            "margin": MARGIN,
            "xaxis": {"visible": False, "range": [left, right]},
            "yaxis": {"visible": False, "range": [bottom, top], "scaleanchor": "x"},
            "showlegend": False,
            "hovermode": "closest",
        }

    # Geometry

    @cached_property
    def _points(self) -> np.ndarray:
        return np.array([complex(x, y) for x, y in self.places.values()])

    @property
    def _pixels_per_unit(self) -> float:
        left, right = _span(self._points.real)
        return min(MOST_PIXELS_PER_UNIT, WIDTH / (right - left))

    @property
    def _vertex_size(self) -> float:
        return _clamp(0.68 * self._pixels_per_unit, least=6, most=27)

    def _course(self, edge: Edge) -> list[complex]:
        """Points along an edge, which bows to one side if it would run through another vertex."""
        source, target = edge
        start = complex(*self.places[source])
        along = complex(*self.places[target]) - start
        if not self._is_blocked(start, along):
            return [start, start + along / 2, start + along]
        aside = BOW * 1j * along / abs(along)
        bend = [start + share * along + aside for share in (0.2, 0.5, 0.8)]
        return [start, *bend, start + along]

    def _is_blocked(self, start: complex, along: complex) -> bool:
        """Whether a vertex lies on the straight line from `start` to `start + along`."""
        length = abs(along)
        if length <= LONGEST_SHORT_EDGE:
            return False
        # Turned and scaled, so that the line runs along the real axis from 0 to 1.
        points = (self._points - start) / along
        is_between_ends = abs(points.real - 0.5) < 0.5 - END_ROOM / length
        is_close = abs(points.imag) * length < CLEARANCE
        return bool((is_between_ends & is_close).any())

    # Traces

    def _lines(self, edges: Collection[Edge], **style: str | int) -> Properties:
        x: list[float | None] = []
        y: list[float | None] = []
        for edge in edges:
            for point in self._course(edge):
                x.append(point.real)
                y.append(point.imag)
            x.append(None)  # Plotly lifts its pen here.
            y.append(None)
        line = style | {"shape": "spline"}
        return {"x": x, "y": y, "mode": "lines", "line": line, "hoverinfo": "skip"}

    def _arrows(self) -> Properties:
        tips = []
        angles = []
        for edge in self.edges:
            course = self._course(edge)
            middle = course[len(course) // 2]
            along = course[-1] - course[0]
            tips.append(middle + ARROW_LEAD * along)
            angles.append(np.angle(1j * along, deg=True))  # At 0, an arrow points up the page.
        return {
            "x": [tip.real for tip in tips],
            "y": [tip.imag for tip in tips],
            "mode": "markers",
            "marker": {
                "symbol": "arrow",
                "size": max(5, self._vertex_size / 2.7),
                "angle": angles,
                "color": [RED if edge in self.closed else DARK_GREY for edge in self.edges],
            },
            "hovertext": [self._about(edge) for edge in self.edges],
            "hoverinfo": "text",
        }

    def _about(self, edge: Edge) -> str:
        source, target = edge
        return f"{text(source)} → {text(target)}{self.notes.get(edge, '')}"

    def _vertices(self) -> Properties:
        size = self._vertex_size
        rings = {
            self.answer: self._answer_colour,
            self.question.current: ORANGE,
            self.question.goal: GREEN,
        }
        return {
            "x": [x for x, _ in self.places.values()],
            "y": [y for _, y in self.places.values()],
            "mode": "markers+text" if size > SMALLEST_NAMED_VERTEX else "markers",
            "text": [text(_short_name(vertex)) for vertex in self.places],
            "textfont": {"size": _clamp(round(size / 2.15), least=8, most=12), "color": "black"},
            "hovertext": [text(vertex) for vertex in self.places],
            "hoverinfo": "text",
            "marker": {
                "size": [size + 3 if vertex in rings else size for vertex in self.places],
                "color": [self.glow.get(vertex, 0) for vertex in self.places],
                "opacity": 1,
                "colorscale": SHADES,
                "cmin": 0,
                "cmax": 1,
                "line": {
                    "color": [rings.get(vertex, GREY) for vertex in self.places],
                    "width": [3.5 if vertex in rings else 1 for vertex in self.places],
                },
            },
        }

    @property
    def _answer_colour(self) -> str:
        return BLUE if self.answer in self.question.answers else RED

    def _legend(self) -> str:
        rings = {"current vertex": ORANGE, "goal": GREEN}
        if self.answer is not None:
            rings["the model's answer"] = self._answer_colour
        return "   ".join(
            f'<span style="color:{colour}"><b>◯</b> {meaning}</span>'
            for meaning, colour in rings.items()
        )


def _span(coordinates: np.ndarray) -> tuple[float, float]:
    """The range of an axis that shows them all."""
    return float(coordinates.min()) - BORDER, float(coordinates.max()) + BORDER


def _clamp(value: float, least: float, most: float) -> float:
    return max(least, min(most, value))


def _short_name(vertex: Hashable) -> str:
    name = str(vertex)
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"
