"""A question drawn as a map, with values on its vertices and edges."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import plotly.graph_objects as go

from interp.tasks.search.question import Edge, Question
from interp.viz.figures.charts import BLUE, GREEN, GREY, ORANGE, RED, WIDTH, styled, text
from interp.viz.figures.graph_layout import Places, lay_out

ARROWS, VERTICES = 3, 4
"""The traces that can be clicked."""
SHADES = [[0, "#ffffff"], [1, "#6baed6"]]


@dataclass(frozen=True)
class GraphMap:
    question: Question
    places: Places
    glow: Mapping[Hashable, float] = field(default_factory=dict)
    """From 0 to 1."""
    marked: Sequence[Edge] = ()
    """Pairs to pick out, such as a route. They need not be edges."""
    answer: Hashable = None
    closed: Collection[Edge] = ()
    notes: Mapping[Edge, str] = field(default_factory=dict)

    @property
    def edges(self) -> list[Edge]:
        return [*self.question.edges, *self.closed]

    def _span(self, axis: int) -> tuple[float, float]:
        values = [place[axis] for place in self.places.values()]
        return min(values) - 0.7, max(values) + 0.7

    @property
    def unit(self) -> float:
        """Pixels between neighbours."""
        left, right = self._span(0)
        return min(48, WIDTH / (right - left))

    def _course(self, edge: Edge) -> list[complex]:
        """Straight, or bowed to one side where it would run through another vertex."""
        start, end = (complex(*self.places[vertex]) for vertex in edge)
        along, bow = end - start, 0j
        if abs(along) > 1.5:
            seen = (self._points - start) / along  # The edge runs from 0 to 1.
            inside = (abs(seen.real - 0.5) < 0.5 - 0.3 / abs(along)) & (
                abs(seen.imag * along) < 0.25
            )
            bow = 0.45j * along / abs(along) * bool(inside.any())
        shares = (0, 0.2, 0.5, 0.8, 1) if bow else (0, 0.5, 1)
        return [start + share * along + bow * (0 < share < 1) for share in shares]

    @cached_property
    def _points(self) -> np.ndarray:
        return np.array([complex(*place) for place in self.places.values()])

    def _segments(self, pairs: Collection[Edge], **line: Any) -> dict[str, Any]:
        points = [point for pair in pairs for point in (*self._course(pair), None)]
        x, y = (
            [None if p is None else getattr(p, part) for p in points] for part in ("real", "imag")
        )
        return {
            "x": x,
            "y": y,
            "mode": "lines",
            "line": line | {"shape": "spline"},
            "hoverinfo": "skip",
        }

    def traces(self) -> list[dict[str, Any]]:
        question, size = self.question, max(6, min(27, 0.68 * self.unit))
        courses = [self._course(edge) for edge in self.edges]
        tips = [course[len(course) // 2] + 0.09 * (course[-1] - course[0]) for course in courses]
        arrows = {
            "x": [tip.real for tip in tips],
            "y": [tip.imag for tip in tips],
            "mode": "markers",
            "marker": {
                "symbol": "arrow",
                "size": max(5, size / 2.7),
                "angle": [np.angle(1j * (course[-1] - course[0]), deg=True) for course in courses],
                "color": [RED if edge in self.closed else "#555" for edge in self.edges],
            },
            "hovertext": [
                f"{text(u)} → {text(v)}{self.notes.get((u, v), '')}" for u, v in self.edges
            ],
            "hoverinfo": "text",
        }
        right = self.answer in question.answers
        roles = {
            self.answer: BLUE if right else RED,
            question.current: ORANGE,
            question.goal: GREEN,
        }
        vertices = {
            "x": [x for x, _ in self.places.values()],
            "y": [y for _, y in self.places.values()],
            "mode": "markers+text" if size > 12 else "markers",
            "text": [text(v if len(str(v)) < 13 else f"{str(v)[:11]}…") for v in self.places],
            "textfont": {"size": max(8, min(12, round(size / 2.15))), "color": "black"},
            "hovertext": [text(vertex) for vertex in self.places],
            "hoverinfo": "text",
            "marker": {
                "size": [size + 3 * (vertex in roles) for vertex in self.places],
                "color": [self.glow.get(vertex, 0) for vertex in self.places],
                "opacity": 1,
                "colorscale": SHADES,
                "cmin": 0,
                "cmax": 1,
                "line": {
                    "color": [roles.get(vertex, GREY) for vertex in self.places],
                    "width": [3.5 if vertex in roles else 1 for vertex in self.places],
                },
            },
        }
        return [
            self._segments(self.marked, color="rgba(224, 130, 20, 0.55)", width=6),
            self._segments(question.edges, color=GREY, width=1),
            self._segments(self.closed, color=RED, width=1, dash="dot"),
            arrows,
            vertices,
        ]

    def layout(self, title: str) -> dict[str, Any]:
        (left, right), (top, bottom) = self._span(0), self._span(1)
        key = {"current vertex": ORANGE, "goal": GREEN}
        if self.answer is not None:
            key["the model's answer"] = BLUE if self.answer in self.question.answers else RED
        legend = "   ".join(
            f'<span style="color:{c}"><b>◯</b> {name}</span>' for name, c in key.items()
        )
        return {
            "title": {
                "text": text(title),
                "subtitle": {"text": legend},
                "font": {"size": 15},
                "x": 0.01,
            },
            "height": int(90 + (bottom - top) * self.unit),
            "margin": {"l": 5, "r": 5, "t": 80, "b": 10},
            "xaxis": {"visible": False, "range": [left, right]},
            "yaxis": {"visible": False, "range": [bottom, top], "scaleanchor": "x"},
            "showlegend": False,
            "hovermode": "closest",
        }

    def figure(self, title: str) -> go.Figure:
        figure = styled(go.Figure([go.Scatter(trace) for trace in self.traces()]), title)
        return figure.update_layout(self.layout(title))


def plot_graph(question: Any, title: str = "", **features: Any) -> go.Figure:
    """The map of a question, or of its text or tokens."""
    question = Question.of(question)
    title = title or f"From {question.current} to {question.goal}, lookahead {question.lookahead}"
    return GraphMap(question, lay_out(question), **features).figure(title)
