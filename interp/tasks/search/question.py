"""One search question, under whatever vertex names its author chose."""

import itertools
import random
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, TooLargeError, unknown
from interp.tasks.inputs import Inputs, NamedInput, require_text, to_tokens
from interp.tasks.search import layout
from interp.tasks.search.oracle import Solution, read_row, solve

Edge = tuple[Hashable, Hashable]


@dataclass(frozen=True, init=False, repr=False)
class Question(NamedInput):
    """Which child of the current vertex leads to the goal?

    >>> question = Question.parse("E 1 2 E 2 3 E 1 4 Q 1 3 P 1")
    >>> question.answers, question.lookahead
    ((2,), 1)
    >>> Question([("home", "park"), ("park", "lake")], "home", "lake").answers
    ('park',)
    """

    plural = "search questions"

    edges: tuple[Edge, ...]
    start: Hashable
    goal: Hashable
    path: tuple[Hashable, ...]
    """The vertices walked so far, from the start to the current one."""

    def __init__(
        self,
        edges: Iterable[Sequence[Hashable]] | nx.Graph,
        start: Hashable,
        goal: Hashable,
        path: Sequence[Hashable] = (),
    ) -> None:
        if isinstance(edges, nx.Graph):  # An undirected edge counts both ways.
            edges = edges.to_directed(as_view=True).edges()
        pairs = tuple(dict.fromkeys(map(_pair, edges)))
        vars(self).update(edges=pairs, start=start, goal=goal, path=tuple(path) or (start,))
        if not pairs:
            raise InputError("The graph has no edges.")
        if len(self.vertices) > layout.MAX_VERTICES or len(pairs) > layout.MAX_SIZE:
            raise TooLargeError(
                f"The graph has {len(self.vertices):,} vertices and {len(pairs):,} edges; the "
                f"limits are {layout.MAX_VERTICES:,} and {layout.MAX_SIZE:,}."
            )
        for role, vertex in (("start", start), ("goal", goal)):
            if vertex not in self.vertices:
                raise unknown(f"{role} vertex", vertex, self.vertices)
        if self.path[0] != start or not set(itertools.pairwise(self.path)) <= set(pairs):
            raise InputError(f"The path {list(self.path)} does not follow edges from {start!r}.")
        if self.current == goal:
            raise InputError(f"The current vertex is already the goal, {goal!r}.")
        if not self.answers:
            raise InputError(f"The goal {goal!r} cannot be reached from {self.current!r}.")

    @property
    def current(self) -> Hashable:
        return self.path[-1]

    @cached_property
    def vertices(self) -> tuple[Hashable, ...]:
        """In order of first mention."""
        return tuple(dict.fromkeys(itertools.chain.from_iterable(self.edges)))

    @property
    def children(self) -> tuple[Hashable, ...]:
        return tuple(child for source, child in self.edges if source == self.current)

    @cached_property
    def _solution(self) -> Solution:
        return solve(self.tokens())

    @cached_property
    def answers(self) -> tuple[Hashable, ...]:
        """The children that reach the goal without coming back to the current vertex."""
        valid, ids = self._solution.valid[0].tolist(), self.ids()
        return tuple(child for child in self.children if valid[ids[child]])

    @property
    def lookahead(self) -> int:
        """How deep a breadth-first search must go to meet the goal or rule out the other steps."""
        return int(self._solution.lookahead)

    @cached_property
    def least_size(self) -> int:
        """The smallest V whose layout holds the question."""
        return max(len(self.vertices), len(self.edges) + (len(self.path) + 1) // 3)

    @cached_property
    def _largest_id(self) -> int | None:
        """The largest name, if the names can serve as token ids."""
        ids = [v for v in self.vertices if type(v) is int and 1 <= v <= layout.MAX_VERTICES]
        return max(ids) if len(ids) == len(self.vertices) else None

    @property
    def size(self) -> int:
        """The V used when none is given: the smallest that also keeps numbered names."""
        return max(self.least_size, self._largest_id or 0)

    def ids(self, vertices: int | None = None) -> dict[Hashable, int]:
        """Each vertex's token: its own number where all fit, or else its order of mention."""
        keep = self._largest_id is not None and self._largest_id <= (vertices or self.size)
        names: Any = self.vertices
        return {vertex: vertex if keep else i for i, vertex in enumerate(names, start=1)}

    def tokens(self, vertices: int | None = None) -> Int[Tensor, "1 pos"]:
        """The question in the benchmark's layout at size `vertices`."""
        size = self.size if vertices is None else vertices
        if size < self.least_size:
            raise TooLargeError(
                f"The graph has {len(self.vertices)} vertices and {len(self.edges)} edges, and "
                f"needs size {self.least_size}; this model or task holds {size} of each."
            )
        ids = self.ids(size)
        row = [token for u, v in self.edges for token in (size + layout.EDGE, ids[u], ids[v])]
        row += [size + layout.QUERY, ids[self.start], ids[self.goal], size + layout.PATH]
        row += [ids[vertex] for vertex in self.path]
        return torch.tensor([[size + layout.PAD] * (layout.length_at(size) - len(row)) + row])

    def ids_at(self, length: int) -> dict[Hashable, int]:
        return self.ids(layout.size_of(length))

    def paired_with(self, other: NamedInput, length: int) -> tuple[Tensor, Tensor]:
        if not isinstance(other, Question) or {*self.vertices} != {*other.vertices}:
            raise InputError("The clean and corrupt questions must have the same vertices.")
        size = layout.size_of(length)
        return self.tokens(size), other.renamed(self.ids(size)).tokens(size)

    @classmethod
    def read(cls, given: str | NamedInput | nx.Graph) -> "Question":
        """From a question, its text, or a graph with `start` and `goal` attributes."""
        if isinstance(given, nx.Graph):
            return cls.from_networkx(given)
        if isinstance(given, Question):
            return given
        return cls.parse(require_text(given))

    @classmethod
    def of(cls, given: Inputs | nx.Graph) -> "Question":
        """As `read`, or else from a question's tokens."""
        if isinstance(given, str | NamedInput | nx.Graph):
            return cls.read(given)
        return cls.from_tokens(given)

    @classmethod
    def from_tokens(cls, toks: Inputs) -> "Question":
        batch = to_tokens(toks, lambda item: cls.read(item).tokens())
        if len(batch) != 1:
            raise InputError(f"Expected the tokens of one question, got {len(batch)}.")
        solve(batch)  # Names a malformed row.
        row = batch[0].contiguous().cpu().numpy()
        edges, query = read_row(row, layout.size_of(len(row)))
        start, goal, _, *path = row[query + 1 :].tolist()
        return cls(edges.tolist(), start, goal, path)

    @classmethod
    def parse(cls, text: str, start: Hashable = None, goal: Hashable = None) -> "Question":
        """Read token text, with or without padding. `start` and `goal` override its own."""
        edges: list[tuple[int, ...]] = []
        groups: dict[str, list[int]] = {}
        body = re.sub(r"(?i)pad(?:[ \t]*[×x*][ \t]*\d+)?", " ", text)
        for match in re.finditer(r"(\d+|\S)((?:\s*\d+)*)", body):
            marker, numbers = match[1].upper(), [int(word[:18]) for word in match[2].split()]
            if marker == "E" and len(numbers) == 2 and not groups:
                edges.append(tuple(numbers))
            elif (marker, len(numbers), list(groups)) == ("Q", 2, []) or (
                marker == "P" and numbers and list(groups) == ["Q"]
            ):
                groups[marker] = numbers
            else:
                line = body.count("\n", 0, match.start()) + 1
                raise InputError(
                    f"Line {line}: cannot read {' '.join(match[0][:40].split())!r}. Expected edges "
                    "'E u v', then 'Q start goal', then 'P start …', with numbers as names."
                )
        if "Q" not in groups and None in (start, goal):
            raise InputError("The question has no 'Q start goal'.")
        path = groups.get("P", ()) if start is None else ()
        start, goal = (
            groups["Q"][i] if end is None else end for i, end in enumerate((start, goal))
        )
        return cls(edges, start, goal, path)

    def renamed(self, names: Mapping[Any, Hashable] | None = None, seed: int = 0) -> "Question":
        """Under new names: those given, or else a random injection into 1 to `size`."""
        if names is None:
            numbers = random.Random(seed).sample(range(1, self.size + 1), len(self.vertices))
            names = dict(zip(self.vertices, numbers, strict=True))
        new = {vertex: names.get(vertex, vertex) for vertex in self.vertices}
        if len(set(new.values())) < len(new):
            raise InputError("The new names must be distinct, and would merge two vertices.")
        edges = [(new[u], new[v]) for u, v in self.edges]
        return Question(edges, new[self.start], new[self.goal], [new[v] for v in self.path])

    def shuffled(self, seed: int = 0) -> "Question":
        """With the edges in a random order."""
        edges = random.Random(seed).sample(self.edges, len(self.edges))
        return Question(edges, self.start, self.goal, self.path)

    def to_networkx(self) -> nx.DiGraph:
        return nx.DiGraph(self.edges, start=self.start, goal=self.goal)

    @classmethod
    def from_networkx(
        cls, graph: nx.Graph, start: Hashable = None, goal: Hashable = None
    ) -> "Question":
        """An undirected edge counts both ways. Start and goal default to the graph's attributes."""
        start = graph.graph.get("start") if start is None else start
        goal = graph.graph.get("goal") if goal is None else goal
        if start is None or goal is None:
            raise InputError("A graph does not say where to go. Give a start and a goal.")
        return cls(graph, start, goal)

    def __str__(self) -> str:
        edges = " ".join(f"E {u} {v}" for u, v in self.edges)
        return f"{edges} Q {self.start} {self.goal} P {' '.join(map(str, self.path))}"

    def __repr__(self) -> str:
        return (
            f"<Question: {self.current!r} to {self.goal!r}, {len(self.vertices)} vertices, "
            f"{len(self.edges)} edges, lookahead {self.lookahead}>"
        )


def _pair(edge: Sequence[Hashable]) -> Edge:
    if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 2:
        raise InputError(f"An edge is a pair (source, target), got {edge!r}.")
    return (edge[0], edge[1]) if not hasattr(edge, "tolist") else tuple(edge.tolist())
