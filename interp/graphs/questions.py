"""A user's question as a model reads it, with the way back to the user's own names."""

from collections.abc import Hashable
from typing import NamedTuple

import networkx as nx
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.models.family import Family
from interp.results import find_label
from interp.tasks.inputs import Inputs
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question
from interp.tasks.search.task import SearchTask

type AnyQuestion = Inputs | nx.Graph
"""A `Question`, its text or its tokens, or a graph with `start` and `goal` attributes."""


def search_task_of(family: Family) -> SearchTask:
    """The family's task, which must be graph search."""
    task = family.require_task()
    if not isinstance(task, SearchTask):
        raise InputError(f"This tool is for graph search, not {task.name}.")
    return task


class Posed(NamedTuple):
    """A question as one model reads it. A vertex's slot is its place in rising order of id.

    Attributes:
        question: The question itself.
        toks: Its tokens, on the model's device.
        names: The question's own name for the vertex in each slot.
        ids: The token id of the vertex in each slot.
    """

    question: Question
    toks: Int[Tensor, "1 pos"]
    names: list[Hashable]
    ids: list[int]

    @classmethod
    def to(cls, family: Family, given: AnyQuestion) -> "Posed":
        """Write a question in the tokens of a model that answers search questions."""
        if not isinstance(family.task, SearchTask):
            raise InputError("This model does not answer search questions. Try 'propagator'.")
        if isinstance(given, nx.Graph):
            given = Question.of(given)
        toks = family.read(given).toks
        question = Question.of(given)
        id_of = question.ids_at(toks.shape[1])
        names = sorted(id_of, key=id_of.__getitem__)
        return cls(question, toks, names, [id_of[name] for name in names])

    @property
    def size(self) -> int:
        """The V of its layout."""
        return size_of(self.toks.shape[1])

    @property
    def current(self) -> int:
        """The slot of the current vertex."""
        return self.slot(self.question.current)

    def slot(self, vertex: Hashable) -> int:
        """The slot of the vertex with this name."""
        return find_label("vertex", vertex, self.names)

    def target_slot(self, target: Hashable, logits: Float[Tensor, " slot"]) -> int:
        """The slot of `target`, or if that is None, of the right answer with the highest logit."""
        if target is None:
            target = next(v for v in self._ranked(logits) if v in self.question.answers)
        return self.slot(target)

    def rival_slot(self, versus: Hashable, target: int, logits: Float[Tensor, " slot"]) -> int:
        """The slot of `versus`, or if that is None, of the best wrong answer beside the target."""
        if versus is None:
            ruled_out = (*self.question.answers, self.names[target])
            versus = next((v for v in self._ranked(logits) if v not in ruled_out), None)
        if versus is None:
            raise InputError("No vertex is left to compare the target with. Name one as versus.")
        return self.slot(versus)

    def _ranked(self, logits: Float[Tensor, " slot"]) -> list[Hashable]:
        return [self.names[slot] for slot in logits.argsort(descending=True).tolist()]
