"""Asking a search model about a user's own graph: one step, or the whole route."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError
from interp.graphs.questions import AnyQuestion, Posed
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.results import Figure, Labelled, Result
from interp.tasks.search.question import Question


def logits_by_slot(family: Family, posed: Posed) -> Float[Tensor, " slot"]:
    """The model's logit for each of the question's vertices."""
    return family.run(posed.toks).logits[0, -1, posed.ids]


def vertex_logits(model: Model, question: AnyQuestion, *, task: TaskChoice = None) -> Labelled:
    """See how a model rates each vertex as the next step, under the question's own names.

    >>> import interp
    >>> roads = [("home", "mall"), ("home", "park"), ("park", "lake")]
    >>> logits = vertex_logits(interp.HandSetDepthLaw(1), interp.Question(roads, "home", "lake"))
    >>> logits["park"].item(), logits["mall"].item()
    (0.5, -0.5)

    Args:
        model: A pair model, or a Transformer for graph search.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        task: The search task whose tokens the model reads. Default: the model's own.

    Returns:
        `values[vertex]`, the logits.
    """
    family = family_of(model, task)
    posed = Posed.to(family, question)
    logits = logits_by_slot(family, posed)
    return Labelled("Logit of the next vertex", logits, {"vertex": posed.names})


class Step(NamedTuple):
    """A model's answer to one question.

    Attributes:
        vertex: The vertex with the highest logit.
        probability: Its probability among the question's vertices.
        right: Whether it is a child from which the goal can be reached.
    """

    vertex: Hashable
    probability: float
    right: bool


def ask(model: Model, question: AnyQuestion, *, task: TaskChoice = None) -> Step:
    """Ask a model for the next step towards the goal, and check its answer.

    >>> import interp
    >>> step = ask(interp.load_model("propagator"), "E 1 2 E 2 3 E 1 4 Q 1 3 P 1")
    >>> step.vertex, step.right
    (2, True)

    Args:
        model: A pair model, or a Transformer for graph search.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        task: The search task whose tokens the model reads. Default: the model's own.

    Returns:
        The `vertex` that it picks, the `probability` that it gives it, and whether it is `right`.
    """
    return _next_step(family_of(model, task), question)


def _next_step(family: Family, question: AnyQuestion) -> Step:
    posed = Posed.to(family, question)
    probabilities = logits_by_slot(family, posed).cpu().double().softmax(0)
    best = int(probabilities.argmax())
    vertex = posed.names[best]
    return Step(vertex, float(probabilities[best]), vertex in posed.question.answers)


@dataclass(frozen=True, repr=False, eq=False)
class Route(Result):
    """Where a model goes when each of its answers is followed.

    >>> import interp
    >>> route = drive(interp.HandSetPropagator(), "E 1 2 E 2 3 E 1 4 Q 1 3 P 1")
    >>> route.vertices, route.arrived
    ([1, 2, 3], True)

    Attributes:
        question: The first question.
        steps: The model's answer at each vertex on the way.
        outcome: How the route ended, in words.
    """

    question: Question
    steps: tuple[Step, ...]
    outcome: str

    @property
    def vertices(self) -> list[Hashable]:
        """The first question's current vertex, and then every answer."""
        return [self.question.current, *(step.vertex for step in self.steps)]

    @property
    def arrived(self) -> bool:
        """Whether it reached the goal along edges of the graph."""
        last = self.steps[-1]
        return last.right and last.vertex == self.question.goal

    def plot(self) -> Figure:
        """A map of the graph, with the route marked on it."""
        return self._figure()

    def summary(self) -> str:
        return f"{' → '.join(map(str, self.vertices))}\n{self.outcome}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.steps)


def drive(model: Model, question: AnyQuestion, *, task: TaskChoice = None) -> Route:
    """Follow a model to the goal, asking afresh from each vertex that it reaches.

    >>> import interp
    >>> print(drive(interp.load_model("propagator"), "E 1 2 E 2 3 E 1 4 Q 1 3 P 1").summary())
    1 → 2 → 3
    Arrived in 2 steps.

    Args:
        model: A pair model, or a Transformer for graph search.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        task: The search task whose tokens the model reads. Default: the model's own.

    Returns:
        The route. It ends at the goal, or where the model leaves the edges, comes back to a
        vertex, or enters a dead end.
    """
    family = family_of(model, task)
    first = Posed.to(family, question).question
    here = first
    steps: list[Step] = []
    visited: list[Hashable] = []
    while True:
        visited.append(here.current)
        steps.append(_next_step(family, here))
        vertex = steps[-1].vertex
        if outcome := _ending(here, vertex, visited):
            break
        try:
            here = Question(first.edges, vertex, first.goal)
        except InputError:
            outcome = f"Did not arrive: {first.goal} cannot be reached from {vertex}."
            break
    return Route(first, tuple(steps), outcome)


def _ending(here: Question, vertex: Hashable, visited: Sequence[Hashable]) -> str | None:
    """Why a step to this vertex ends the route, if it does."""
    if vertex not in here.children:
        return f"Did not arrive: there is no edge from {here.current} to {vertex}."
    if vertex == here.goal:
        return "Arrived in 1 step." if len(visited) == 1 else f"Arrived in {len(visited)} steps."
    if vertex in visited:
        return f"Did not arrive: the route came back to {vertex}."
    return None
