"""`explore`: a notebook widget that runs a search model live on a map of the graph."""

import html
import itertools
import random
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
from plotly.callbacks import Points

from interp.errors import InterpError
from interp.graphs.questions import Posed, search_task_of
from interp.graphs.routes import drive
from interp.models.family import Model, TaskChoice, family_of
from interp.models.pair.model import PairModel
from interp.tasks.search.question import Edge, Question
from interp.tasks.search.task import SearchTask
from interp.viz.explorers.scene import stage
from interp.viz.figures.graph_layout import Places, lay_out
from interp.viz.figures.graph_map import ARROWS, VERTICES, GraphMap, title_of
from interp.viz.figures.style import BLUE, GREY, WIDTH, colours, styled, ticks

SET_GOAL = "sets the goal"
ADD_EDGE = "adds an edge"
FIRST_LOOKAHEAD = 6
LEAST_SIZE = 5
MOST_SIZE = 1000
MOST_LOOKAHEAD = (MOST_SIZE - 1) // 2
MOST_LOGITS = 10
CHART_HEIGHT = 360


def explore(
    model: Model, question: Question | str | None = None, *, task: TaskChoice = None
) -> "Explorer":
    """Watch a search model at work on a map, while you move the goal and close or add edges.

    >>> import interp
    >>> view = explore(interp.load_model("propagator"), "E 1 2 E 2 3 E 1 4 E 4 5 Q 1 3 P 1")
    >>> view.click(5)  # Makes 5 the goal.
    >>> view.answer
    4

    Args:
        model: A pair model, or a Transformer that answers search questions.
        question: The first one to show, or its text. Default: one of the task's test questions.
        task: The search task that the model is for. Default: the model's own.

    Returns:
        A widget, which needs a running notebook kernel.
    """
    family = family_of(model, task)
    if question is None:
        search = search_task_of(family)
        lookahead = min(FIRST_LOOKAHEAD, search.possible_lookaheads[-1])
        question = search.test_set(lookahead).question()
    return Explorer(model, Posed.to(family, question).question, search_task_of(family))


class Explorer(widgets.VBox):
    """Every control calls a method, which a script can call too.

    Attributes:
        question: The one shown.
        scene: What the model made of it.
        picture: Where its vertices are, and which edges are closed or marked.
    """

    def __init__(self, model: Model, question: Question, task: SearchTask) -> None:
        self.model = model
        self.task = task
        self.question = question
        self.scene = stage(model, question, task)
        self.picture = GraphMap(question, lay_out(question))
        self._seeds = itertools.count(1)
        self._first_end: Hashable = None  # Of an edge that is being added.
        self._is_resetting_slider = False

        self._make_controls()
        self.map = go.FigureWidget(self.picture.figure("").update_layout(width=WIDTH))
        self.bars = _empty_bars()
        self.pairs = _empty_heatmap()
        self._draw("Click a vertex to make it the goal, or an arrow to close or reopen its edge.")
        self._listen()
        super().__init__(self._rows())

    @property
    def answer(self) -> Hashable:
        """The model's, to the question shown."""
        return self.scene.answer

    # What a user can do

    def pick(self) -> None:
        """Show a fresh test question of the chosen size and lookahead."""
        task = SearchTask(self.size.value).test_set(self.lookahead.value)
        question = task.question(next(self._seeds))
        self._ask(question, lay_out(question), closed=())
        self._draw("A new question.")

    def click(self, vertex: Hashable) -> None:
        """Make a vertex the goal, or else one end of a new edge, as `mode` says."""
        if self.mode.value == SET_GOAL:
            question = Question(self.question.edges, self.question.current, vertex)
            self._ask(question, self.picture.places, self.picture.closed)
            self._draw(f"The goal is {vertex}.")
        elif self._first_end is None:
            self._first_end = vertex
            self._say(f"Now click where the edge from {vertex} goes.")
        else:
            edge = (self._first_end, vertex)
            self._first_end = None
            self.toggle_edge(edge)

    def toggle_edge(self, edge: Edge) -> None:
        """Close an edge that is there, or add one that is not."""
        edges = [other for other in self.question.edges if other != edge]
        closed = [other for other in self.picture.closed if other != edge]
        if edge in self.question.edges:
            closed.append(edge)
            verb = "Closed"
        else:
            edges.append(edge)
            verb = "Added"
        question = Question(edges, self.question.current, self.question.goal)
        self._ask(question, self.picture.places, closed)
        self._draw(f"{verb} {edge[0]} → {edge[1]}.")

    def rename(self) -> None:
        """Deal the names out again, leaving every vertex in its place."""
        names = list(self.picture.places)
        shuffled = random.Random(next(self._seeds)).sample(names, len(names))
        new_name = dict(zip(names, shuffled, strict=True))
        same_answer = new_name[self.answer]
        places = {new_name[vertex]: place for vertex, place in self.picture.places.items()}
        closed = [(new_name[u], new_name[v]) for u, v in self.picture.closed]
        self._ask(self.question.renamed(new_name), places, closed)
        outcome = "held" if self.answer == same_answer else "changed"
        self._draw(f"Renamed. The answer {outcome}.")

    def drive(self) -> None:
        """Mark the route that the model takes when it is asked afresh at each vertex."""
        route = drive(self.model, self.question, task=self.task)
        self.picture = replace(self.picture, marked=list(itertools.pairwise(route.vertices)))
        self._draw(route.outcome)

    def _ask(self, question: Question, places: Places, closed: Collection[Edge]) -> None:
        """Run the model on a new question. If it refuses, the old one stays."""
        self.scene = stage(self.model, question, self.task)
        self.question = question
        self.picture = GraphMap(question, places, closed=closed)

    # Building the widget

    def _make_controls(self) -> None:
        fixed_size = _only_size(self.model, self.task)
        self.size = widgets.BoundedIntText(
            fixed_size or max(self.question.size, LEAST_SIZE),
            min=LEAST_SIZE,
            max=MOST_SIZE,
            description="size",
            disabled=fixed_size is not None,
            layout={"width": "170px"},
        )
        self.lookahead = widgets.BoundedIntText(
            max(1, self.question.lookahead),
            min=1,
            max=MOST_LOOKAHEAD,
            description="lookahead",
            layout={"width": "170px"},
        )
        self.buttons = {
            "New question": self._button("New question", self.pick),
            "Rename": self._button("Rename", self.rename),
            "Drive": self._button("Drive", self.drive),
        }
        self.mode = widgets.ToggleButtons(options=[SET_GOAL, ADD_EDGE], description="A click")
        self.slider = widgets.IntSlider(layout={"width": "420px"})
        self.status = widgets.HTML()

    def _button(self, label: str, action: Callable[[], None]) -> widgets.Button:
        button = widgets.Button(description=label)
        button.on_click(lambda _: self._guarded(action))
        return button

    def _rows(self) -> list[widgets.Widget]:
        sliders = [self.slider] if self.scene.slider else []
        charts = [self.bars] if self.scene.pairs is None else [self.bars, self.pairs]
        return [
            widgets.HBox([self.size, self.lookahead, *self.buttons.values()]),
            widgets.HBox([self.mode, *sliders]),
            self.status,
            self.map,
            widgets.HBox(charts),
        ]

    # Events

    def _listen(self) -> None:
        self.map.data[VERTICES].on_click(self._on_vertex_click)
        self.map.data[ARROWS].on_click(self._on_arrow_click)
        self.slider.observe(lambda _: self._on_slide(), "value")

    def _on_vertex_click(self, trace: go.Scatter, points: Points, _: object) -> None:
        if points.point_inds:  # Plotly also tells each trace about clicks on the others.
            vertices = list(self.picture.places)
            self._guarded(self.click, vertices[points.point_inds[0]])

    def _on_arrow_click(self, trace: go.Scatter, points: Points, _: object) -> None:
        if points.point_inds:
            self._guarded(self.toggle_edge, self.picture.edges[points.point_inds[0]])

    def _on_slide(self) -> None:
        if self._is_resetting_slider:
            return
        glow = self.scene.glow_at(self.slider.value)
        shades = [glow.get(vertex, 0) for vertex in self.picture.places]
        self.map.data[VERTICES].marker.color = shades
        self._draw_pairs(self.slider.value)

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        """Put a refusal in the status line, since a notebook hides an event's exceptions."""
        try:
            action(*args)
        except InterpError as error:
            self._say(f"Nothing changed. {error}")

    # Drawing

    def _draw(self, news: str) -> None:
        """Bring every part up to date, at the scene's last step."""
        self._draw_map()
        self._draw_bars()
        self._reset_slider()
        self._draw_pairs(self.scene.last_step)
        self._say(news)

    def _draw_map(self) -> None:
        glow = self.scene.glow_at(self.scene.last_step)
        picture = replace(self.picture, answer=self.answer, notes=self.scene.notes, glow=glow)
        with self.map.batch_update():
            for trace, properties in zip(self.map.data, picture.traces(), strict=True):
                trace.update(properties)
            self.map.layout.update(picture.layout(title_of(self.question)))

    def _draw_bars(self) -> None:
        vertices = self.scene.vertices
        highest = self.scene.logits.values.topk(min(MOST_LOGITS, len(vertices)))
        best = [vertices[slot] for slot in highest.indices.tolist()]
        shades = [BLUE if vertex in self.question.answers else GREY for vertex in best]
        with self.bars.batch_update():
            self.bars.data[0].update(x=ticks(best), y=highest.values.tolist(), marker_color=shades)

    def _reset_slider(self) -> None:
        self._is_resetting_slider = True
        with self.slider.hold_trait_notifications():
            self.slider.description = self.scene.slider
            self.slider.max = self.scene.last_step
            self.slider.value = self.scene.last_step
        self._is_resetting_slider = False

    def _draw_pairs(self, step: int) -> None:
        pairs = self.scene.pairs
        if pairs is None:
            return
        grid = pairs[min(step, len(pairs) - 1)].float().cpu()
        names = ticks(self.scene.vertices)
        scale = colours(grid, signed=True)
        with self.pairs.batch_update():
            self.pairs.data[0].update(z=grid.numpy(), x=names, y=names, **scale)

    def _say(self, news: str) -> None:
        verdict = "right" if self.answer in self.question.answers else "wrong"
        self.status.value = html.escape(f"{news} The model says {self.answer}, which is {verdict}.")


def _only_size(model: Model, task: SearchTask) -> int | None:
    """The one size of question that a model reads, or None if it reads any."""
    return model.cfg.vertices if isinstance(model, PairModel) else task.vertices


def _empty_bars() -> go.FigureWidget:
    figure = styled(go.Figure(go.Bar()), "The highest logits", CHART_HEIGHT)
    figure.update_layout(width=WIDTH // 2)
    figure.update_xaxes(type="category", title="next vertex")
    return go.FigureWidget(figure)


def _empty_heatmap() -> go.FigureWidget:
    figure = styled(go.Figure(go.Heatmap()), "Read-out on all pairs", CHART_HEIGHT)
    category = {"type": "category", "showgrid": False, "nticks": 14}
    figure.update_layout(width=WIDTH // 2)
    figure.update_xaxes(category, title="v")
    figure.update_yaxes(category, title="u", autorange="reversed")
    return go.FigureWidget(figure)
