"""`explore`: a notebook widget that runs a search model live on a map of the graph."""

import html
import itertools
import random
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from interp.errors import InterpError
from interp.graphs.probes import search_task_for
from interp.graphs.routes import drive, pose
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.tasks.search.question import Edge, Question
from interp.tasks.search.task import SearchTask
from interp.viz.explorers.scene import stage
from interp.viz.figures.charts import BLUE, GREY, WIDTH, colours, styled, ticks
from interp.viz.figures.graph_layout import Places, lay_out
from interp.viz.figures.graph_map import ARROWS, VERTICES, GraphMap

SET_GOAL, ADD_EDGE = "sets the goal", "adds an edge"
MOST_LOGITS = 10


class Explorer(widgets.VBox):
    """Every control calls a method, which a script can call too. `question` is the one shown."""

    def __init__(self, model: Model, question: Question) -> None:
        self.model, self.seeds = model, itertools.count(1)
        self.question, self.scene = question, stage(model, question)
        self.picture = GraphMap(question, lay_out(question))
        self.first_end: Hashable = None
        self.fixed_size = (
            model.cfg.vertices
            if isinstance(model, PairModel)
            else search_task_for(model, None).vertices
        )
        narrow = {"layout": {"width": "170px"}}
        size = self.fixed_size or max(question.size, 5)
        self.size = widgets.BoundedIntText(
            size, min=5, max=1000, description="size", disabled=bool(self.fixed_size), **narrow
        )
        self.lookahead = widgets.BoundedIntText(
            max(1, question.lookahead), min=1, max=499, description="lookahead", **narrow
        )
        self.mode = widgets.ToggleButtons(options=[SET_GOAL, ADD_EDGE], description="A click")
        self.slider = widgets.IntSlider(layout={"width": "420px"})
        self.status = widgets.HTML()
        self.map = go.FigureWidget(self.picture.figure("").update_layout(width=WIDTH))
        self.bars = go.FigureWidget(styled(go.Figure(go.Bar()), "The highest logits", 360))
        self.bars.update_layout(
            width=WIDTH // 2, xaxis={"type": "category", "title": "next vertex"}
        )
        self.pairs = go.FigureWidget(styled(go.Figure(go.Heatmap()), "Read-out on all pairs", 360))
        axis = {"type": "category", "showgrid": False, "nticks": 14}
        self.pairs.update_layout(
            width=WIDTH // 2,
            xaxis=axis | {"title": "v"},
            yaxis=axis | {"title": "u", "autorange": "reversed"},
        )
        buttons = {"New question": self.pick, "Rename": self.rename, "Drive": self.drive}
        self.buttons = {label: widgets.Button(description=label) for label in buttons}
        for label, action in buttons.items():
            self.buttons[label].on_click(lambda _, action=action: self._guarded(action))
        self.map.data[VERTICES].on_click(
            self._on_click(lambda i: self.click(list(self.picture.places)[i]))
        )
        self.map.data[ARROWS].on_click(
            self._on_click(lambda i: self.toggle_edge(self.picture.edges[i]))
        )
        self._draw("Click a vertex to make it the goal, or an arrow to close or reopen its edge.")
        self.slider.observe(lambda _: self._slide(), "value")
        charts = [self.bars] if self.scene.pairs is None else [self.bars, self.pairs]
        super().__init__(
            [
                widgets.HBox([self.size, self.lookahead, *self.buttons.values()]),
                widgets.HBox([self.mode, *[self.slider] * bool(self.scene.slider)]),
                self.status,
                self.map,
                widgets.HBox(charts),
            ]
        )

    def pick(self) -> None:
        """A fresh test question of the chosen size and lookahead."""
        task = SearchTask(self.size.value).test_set(self.lookahead.value)
        question = task.question(next(self.seeds))
        self._show(question, "A new question.", lay_out(question), ())

    def click(self, vertex: Hashable) -> None:
        if self.mode.value == SET_GOAL:
            self._show(
                Question(self.question.edges, self.question.current, vertex),
                f"The goal is {vertex}.",
            )
        elif self.first_end is None:
            self.first_end = vertex
            self._say(f"Now click where the edge from {vertex} goes.")
        else:
            source, self.first_end = self.first_end, None
            self.toggle_edge((source, vertex))

    def toggle_edge(self, edge: Edge) -> None:
        """Close an edge that is there, or add one that is not."""
        closing = edge in self.question.edges
        edges = [e for e in self.question.edges if e != edge] + [edge] * (not closing)
        closed = [e for e in self.picture.closed if e != edge] + [edge] * closing
        question = Question(edges, self.question.current, self.question.goal)
        self._show(
            question, f"{'Closed' if closing else 'Added'} {edge[0]} → {edge[1]}.", closed=closed
        )

    def rename(self) -> None:
        """Deal the names out again, leaving every vertex in its place."""
        old, before = list(self.picture.places), self.answer
        names = dict(zip(old, random.Random(next(self.seeds)).sample(old, len(old)), strict=True))
        places = {names[vertex]: place for vertex, place in self.picture.places.items()}
        closed = [(names[u], names[v]) for u, v in self.picture.closed]
        self._show(self.question.renamed(names), "", places, closed)
        self._say(f"Renamed. The answer {'held' if self.answer == names[before] else 'changed'}.")

    def drive(self) -> None:
        route = drive(self.model, self.question)
        self.picture = replace(self.picture, marked=list(itertools.pairwise(route.vertices)))
        self._draw(route.outcome)

    @property
    def answer(self) -> Hashable:
        return self.scene.logits.axes["vertex"][int(self.scene.logits.values.argmax())]

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except InterpError as error:
            self._say(f"Nothing changed. {error}")

    def _on_click(self, action: Callable[[int], None]) -> Callable[..., None]:
        def clicked(trace: Any, points: Any, state: Any) -> None:
            if points.point_inds:
                self._guarded(action, points.point_inds[0])

        return clicked

    def _say(self, news: str) -> None:
        verdict = "right" if self.answer in self.question.answers else "wrong"
        self.status.value = html.escape(f"{news} The model says {self.answer}, which is {verdict}.")

    def _show(
        self, question: Question, news: str, places: Places | None = None, closed: Any = None
    ) -> None:
        self.question, self.scene = question, stage(self.model, question)
        closed = self.picture.closed if closed is None else closed
        self.picture = GraphMap(question, places or self.picture.places, closed=closed)
        self._draw(news)

    def _draw(self, news: str) -> None:
        question, names = self.question, self.scene.logits.axes["vertex"]
        picture = replace(
            self.picture, answer=self.answer, notes=self.scene.notes, glow=self._glow(-1)
        )
        with self.map.batch_update():
            for trace, features in zip(self.map.data, picture.traces(), strict=True):
                trace.update(features)
            self.map.layout.update(
                picture.layout(
                    f"From {question.current} to {question.goal}, lookahead {question.lookahead}"
                )
            )
        values, slots = self.scene.logits.values.topk(min(MOST_LOGITS, len(names)))
        best = [names[slot] for slot in slots.tolist()]
        shades = [BLUE if vertex in question.answers else GREY for vertex in best]
        with self.bars.batch_update():
            self.bars.data[0].update(x=ticks(best), y=values.tolist(), marker_color=shades)
        last, self.drawing = len(self.scene.glow) - 1, True
        with self.slider.hold_trait_notifications():
            self.slider.description, self.slider.max, self.slider.value = (
                self.scene.slider,
                last,
                last,
            )
        self.drawing = False
        self._draw_pairs(last)
        self._say(news)

    def _glow(self, step: int) -> dict[Hashable, float]:
        return dict(
            zip(self.scene.logits.axes["vertex"], self.scene.glow[step].tolist(), strict=True)
        )

    def _draw_pairs(self, step: int) -> None:
        if self.scene.pairs is not None:
            grid = self.scene.pairs[min(step, len(self.scene.pairs) - 1)].float().cpu()
            names = ticks(self.scene.logits.axes["vertex"])
            with self.pairs.batch_update():
                self.pairs.data[0].update(z=grid.numpy(), x=names, y=names, **colours(grid, True))

    def _slide(self) -> None:
        if not self.drawing:
            glow = self._glow(self.slider.value)
            self.map.data[VERTICES].marker.color = [glow.get(v, 0) for v in self.picture.places]
            self._draw_pairs(self.slider.value)


def explore(model: Model, question: Question | str | None = None) -> Explorer:
    """A live map of a search model at work. It needs a running notebook kernel."""
    if question is None:
        task = search_task_for(model, None)
        question = task.test_set(min(6, task.possible_lookaheads[-1])).question()
    return Explorer(model, pose(model, question).question)
