"""Edits and simplifications of graphs, for adversarial search and shrinking."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

import networkx as nx

from interp.errors import InterpError
from interp.tasks.search.question import Edge, Question


class _Draft:
    """A question being changed. Each edit is a method, and may leave it unanswerable."""

    def __init__(self, question: Question, size: int, rng: random.Random) -> None:
        self.edges: list[Edge] = list(question.edges)
        self.start, self.goal, self.rng = question.current, question.goal, rng
        self.vertices = list(question.vertices)
        self.unused = rng.sample(
            unused := sorted({*range(1, size + 1)} - {*self.vertices}), len(unused)
        )

    def _take_edge(self) -> Edge:
        return self.edges.pop(self.rng.randrange(len(self.edges)))

    def _put(self, source: Hashable, target: Hashable) -> None:
        self.edges.insert(self.rng.randint(0, len(self.edges)), (source, target))

    def add_edge(self) -> None:
        self._put(*self.rng.sample(self.vertices, 2))

    def remove_edge(self) -> None:
        self._take_edge()

    def reverse_edge(self) -> None:
        self._put(*reversed(self._take_edge()))

    def subdivide_edge(self) -> None:
        if self.unused:
            (source, target), middle = self._take_edge(), self.unused.pop()
            self._put(source, middle)
            self._put(middle, target)

    def grow_branch(self) -> None:
        """Hang a short chain from any vertex, leading away from it or into it."""
        end, way = self.rng.choice(self.vertices), self.rng.choice((1, -1))
        for _ in range(min(len(self.unused), self.rng.choice((1, 1, 2, 3)))):
            new = self.unused.pop()
            self._put(*(end, new)[::way])
            end = new

    def prune_leaf(self) -> None:
        """Drop a vertex that has one edge, which makes room for another."""
        degree = Counter(vertex for edge in self.edges for vertex in edge)
        if leaves := [edge for edge in self.edges if min(degree[v] for v in edge) == 1]:
            self.edges.remove(self.rng.choice(leaves))

    def move_goal(self) -> None:
        self.goal = self.rng.choice(self.vertices)

    def rename(self) -> None:
        old, new = self.rng.choice(self.vertices), self.rng.choice(self.vertices + self.unused)
        swap = {old: new, new: old}
        self.edges = [(swap.get(u, u), swap.get(v, v)) for u, v in self.edges]
        self.start, self.goal = swap.get(self.start, self.start), swap.get(self.goal, self.goal)

    def reorder(self) -> None:
        self.rng.shuffle(self.edges)


_EDITS: dict[Callable[[_Draft], None], int] = {
    _Draft.add_edge: 4,
    _Draft.remove_edge: 2,
    _Draft.reverse_edge: 1,
    _Draft.subdivide_edge: 3,
    _Draft.grow_branch: 6,
    _Draft.prune_leaf: 3,
    _Draft.move_goal: 1,
    _Draft.rename: 1,
    _Draft.reorder: 1,
}


def _answerable(edges: Any, start: Hashable, goal: Hashable, cycles: bool) -> Question | None:
    with suppress(InterpError):
        question = Question(edges, start, goal)
        if cycles or nx.is_directed_acyclic_graph(question.to_networkx()):
            return question
    return None


def edit_graph(question: Question, size: int, rng: random.Random, cycles: bool) -> Question:
    """A neighbour that fits the layout and whose goal can still be reached."""
    while True:
        draft = _Draft(question, size, rng)
        rng.choices(list(_EDITS), list(_EDITS.values()))[0](draft)
        if len(draft.edges) > size:
            draft.prune_leaf()
        if len(draft.edges) <= size and (
            edited := _answerable(draft.edges, draft.start, draft.goal, cycles)
        ):
            return edited


def simpler_graphs(question: Question, cycles: bool) -> Iterator[Question]:
    """Without one vertex, without one edge, or with one edge contracted."""
    edges, start, goal = question.edges, question.current, question.goal
    drafts = [([e for e in edges if vertex not in e], start, goal) for vertex in question.vertices]
    drafts += [([e for e in edges if e != edge], start, goal) for edge in edges]
    for kept, gone in edges:
        merged = [tuple(kept if v == gone else v for v in edge) for edge in edges]
        ends = (kept if end == gone else end for end in (start, goal))
        drafts.append(([(u, v) for u, v in merged if u != v], next(ends), next(ends)))
    return filter(None, (_answerable(*draft, cycles) for draft in drafts))
