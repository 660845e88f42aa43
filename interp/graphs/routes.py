"""Asking a search model about a user's own graph: one step, or the whole route."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError
from interp.legacy.inputs import as_tokens
from interp.legacy.records import record_of, require_model
from interp.legacy.running import run_cached
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.results import Labelled, Result
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question
from interp.tasks.search.task import SearchTask


class Posed(NamedTuple):
    """A question as one model reads it."""

    question: Question
    toks: Int[Tensor, "1 pos"]
    names: list[Hashable]
    """The question's own names, in the order of the model's slots."""
    ids: list[int]


def pose(model: Model, question: Question | str | Tensor | nx.Graph) -> Posed:
    require_model(model)
    if not (isinstance(model, PairModel) or isinstance(record_of(model).task, SearchTask)):
        raise InputError("This model does not answer search questions. Try 'propagator'.")
    toks = as_tokens(model, Question.of(question) if isinstance(question, nx.Graph) else question)
    question = Question.of(question)
    by_id = {token: name for name, token in question.ids(size_of(toks.shape[1])).items()}
    return Posed(question, toks, [by_id[token] for token in sorted(by_id)], sorted(by_id))


def vertex_logits(model: Model, question: Question | str | nx.Graph) -> Labelled:
    """The logit of each vertex as the next step, under the question's own names."""
    posed = pose(model, question)
    logits = run_cached(model, posed.toks, ())[0][0]
    logits = logits[-1] if logits.ndim == 2 else logits
    return Labelled("Logit of the next vertex", logits[posed.ids], {"vertex": posed.names})


class Step(NamedTuple):
    vertex: Hashable
    probability: float
    right: bool
    """Whether the goal can be reached that way, by the oracle."""


def ask(model: Model, question: Question | str | nx.Graph) -> Step:
    """The model's next step, with its probability among the question's vertices."""
    logits = vertex_logits(model, question)
    probability, best = logits.values.cpu().double().softmax(0).max(0)
    vertex = logits.axes["vertex"][int(best)]
    return Step(vertex, float(probability), vertex in Question.of(question).answers)


@dataclass(frozen=True, repr=False, eq=False)
class Route(Result):
    question: Question
    steps: tuple[Step, ...]
    outcome: str

    @property
    def vertices(self) -> list[Hashable]:
        return [self.question.current, *(step.vertex for step in self.steps)]

    @property
    def arrived(self) -> bool:
        return self.steps[-1].right and self.steps[-1].vertex == self.question.goal

    def summary(self) -> str:
        return f"{' → '.join(map(str, self.vertices))}\n{self.outcome}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.steps)


def drive(model: Model, question: Question | str | nx.Graph) -> Route:
    """Follow the model to the goal, asking afresh from each vertex that it reaches."""
    first = here = pose(model, question).question
    steps: list[Step] = []
    while True:
        steps.append(step := ask(model, here))
        if step.vertex not in here.children:
            outcome = f"Did not arrive: there is no edge from {here.current} to {step.vertex}."
        elif step.vertex == first.goal:
            outcome = f"Arrived in {len(steps)} step{'s' * (len(steps) > 1)}."
        elif step.vertex in (first.current, *(earlier.vertex for earlier in steps[:-1])):
            outcome = f"Did not arrive: the route came back to {step.vertex}."
        else:
            try:
                here = Question(first.edges, step.vertex, first.goal)
                continue
            except InputError:
                outcome = f"Did not arrive: {first.goal} cannot be reached from {step.vertex}."
        return Route(first, tuple(steps), outcome)
