"""Edits and simplifications of graphs, for adversarial search and shrinking."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import networkx as nx

from interp.errors import InterpError
from interp.tasks.search.question import Edge, Question

BRANCH_LENGTHS = (1, 1, 2, 3)
"""A new branch draws one of these."""


class _Candidate(NamedTuple):
    """What may become a question, if its goal can be reached."""

    edges: list[Edge]
    start: Hashable
    goal: Hashable

    def renamed(self, names: Mapping[Hashable, Hashable]) -> "_Candidate":
        edges = [(names.get(u, u), names.get(v, v)) for u, v in self.edges]
        return _Candidate(edges, names.get(self.start, self.start), names.get(self.goal, self.goal))

    def as_question(self, cycles: bool) -> Question | None:
        """None if it has no answer, or has a cycle where `cycles` allows none."""
        try:
            question = Question(self.edges, self.start, self.goal)
        except InterpError:
            return None
        if cycles or nx.is_directed_acyclic_graph(question.to_networkx()):
            return question
        return None


class _Draft:
    """A question being changed. Each edit is a method, and may leave it unanswerable."""

    def __init__(self, question: Question, size: int, rng: random.Random) -> None:
        self.rng = rng
        self.edges = list(question.edges)
        self.start = question.current
        self.goal = question.goal
        self.vertices = list(question.vertices)
        unused = sorted(set(range(1, size + 1)).difference(self.vertices))
        self.unused_names = rng.sample(unused, len(unused))

    @property
    def candidate(self) -> _Candidate:
        return _Candidate(self.edges, self.start, self.goal)

    def _take_edge(self) -> Edge:
        return self.edges.pop(self.rng.randrange(len(self.edges)))

    def _put_edge(self, source: Hashable, target: Hashable) -> None:
        self.edges.insert(self.rng.randint(0, len(self.edges)), (source, target))

    def add_edge(self) -> None:
        source, target = self.rng.sample(self.vertices, 2)
        self._put_edge(source, target)

    def remove_edge(self) -> None:
        self._take_edge()

    def reverse_edge(self) -> None:
        source, target = self._take_edge()
        self._put_edge(target, source)

    def subdivide_edge(self) -> None:
        if self.unused_names:
            source, target = self._take_edge()
            middle = self.unused_names.pop()
            self._put_edge(source, middle)
            self._put_edge(middle, target)

    def grow_branch(self) -> None:
        """Hang a short chain from any vertex, leading away from it or into it."""
        tip = self.rng.choice(self.vertices)
        leads_away = self.rng.choice((True, False))
        length = min(len(self.unused_names), self.rng.choice(BRANCH_LENGTHS))
        for _ in range(length):
            new = self.unused_names.pop()
            if leads_away:
                self._put_edge(tip, new)
            else:
                self._put_edge(new, tip)
            tip = new

    def prune_leaf(self) -> None:
        """Drop a vertex that has one edge, which makes room for another."""
        degree = Counter(vertex for edge in self.edges for vertex in edge)
        leaf_edges = [(u, v) for u, v in self.edges if degree[u] == 1 or degree[v] == 1]
        if leaf_edges:
            self.edges.remove(self.rng.choice(leaf_edges))

    def move_goal(self) -> None:
        self.goal = self.rng.choice(self.vertices)

    def swap_names(self) -> None:
        old = self.rng.choice(self.vertices)
        new = self.rng.choice([*self.vertices, *self.unused_names])
        self.edges, self.start, self.goal = self.candidate.renamed({old: new, new: old})

    def reorder(self) -> None:
        self.rng.shuffle(self.edges)


_EDIT_WEIGHTS: dict[Callable[[_Draft], None], int] = {
    _Draft.add_edge: 4,
    _Draft.remove_edge: 2,
    _Draft.reverse_edge: 1,
    _Draft.subdivide_edge: 3,
    _Draft.grow_branch: 6,
    _Draft.prune_leaf: 3,
    _Draft.move_goal: 1,
    _Draft.swap_names: 1,
    _Draft.reorder: 1,
}
"""How often each edit is tried."""


def edit_graph(question: Question, size: int, rng: random.Random, cycles: bool) -> Question:
    """A neighbour that fits the layout and whose goal can still be reached."""
    while True:
        draft = _Draft(question, size, rng)
        (edit,) = rng.choices(list(_EDIT_WEIGHTS), weights=list(_EDIT_WEIGHTS.values()))
        edit(draft)
        if len(draft.edges) > size:
            draft.prune_leaf()
        if len(draft.edges) > size:
            continue
        if edited := draft.candidate.as_question(cycles):
            return edited


def simpler_graphs(question: Question, cycles: bool) -> Iterator[Question]:
    """Every question that is one step simpler, and can still be answered."""
    for candidate in _simplifications(question):
        if simpler := candidate.as_question(cycles):
            yield simpler


def _simplifications(question: Question) -> Iterator[_Candidate]:
    """Without one vertex, without one edge, or with the two ends of an edge merged."""
    whole = _Candidate(list(question.edges), question.current, question.goal)
    for vertex in question.vertices:
        yield whole._replace(edges=[edge for edge in whole.edges if vertex not in edge])
    for dropped in whole.edges:
        yield whole._replace(edges=[edge for edge in whole.edges if edge != dropped])
    for source, target in whole.edges:
        merged = whole.renamed({target: source})
        yield merged._replace(edges=[(u, v) for u, v in merged.edges if u != v])
