"""One search question, under whatever vertex names its author chose."""

import itertools
import math
import random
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
from interp.tasks.search.token_text import parse_token_text

Edge = tuple[Hashable, Hashable]


@dataclass(frozen=True, init=False, repr=False)
class Question(NamedInput):
    """A directed graph, in which to find a child of the current vertex that leads to the goal.

    Every question has an answer: one whose goal cannot be reached is refused. Any tool that takes
    a search model's inputs takes a question, and gives its results under the question's names.

    >>> question = Question([("home", "mall"), ("home", "park"), ("park", "lake")], "home", "lake")
    >>> question.children, question.answers, question.lookahead
    (('mall', 'park'), ('park',), 1)

    Args:
        edges: Pairs `(source, target)`, or a networkx graph, whose undirected edges count both
            ways. A name can be anything hashable. A repeated edge is kept once.
        start: The vertex to start from.
        goal: The vertex to reach.
        path: The vertices walked so far, from the start to the current one. Default: the start.
    """

    plural = "search questions"

    edges: tuple[Edge, ...]
    start: Hashable
    goal: Hashable
    path: tuple[Hashable, ...]

    def __init__(
        self,
        edges: Iterable[Sequence[Hashable]] | nx.Graph,
        start: Hashable,
        goal: Hashable,
        path: Sequence[Hashable] = (),
    ) -> None:
        if isinstance(edges, nx.Graph):
            edges = edges.to_directed(as_view=True).edges()
        distinct_edges = tuple(dict.fromkeys(map(_as_edge, edges)))
        path = tuple(path) or (start,)
        # The class is frozen, so its fields cannot be assigned in the usual way.
        vars(self).update(edges=distinct_edges, start=start, goal=goal, path=path)
        self._require_size()
        self._require_answer()

    def _require_size(self) -> None:
        if not self.edges:
            raise InputError("The graph has no edges.")
        if len(self.vertices) > layout.MAX_VERTICES or len(self.edges) > layout.MAX_SIZE:
            raise TooLargeError(
                f"The graph has {len(self.vertices):,} vertices and {len(self.edges):,} edges; the "
                f"limits are {layout.MAX_VERTICES:,} and {layout.MAX_SIZE:,}."
            )

    def _require_answer(self) -> None:
        if self.start not in self.vertices:
            raise unknown("start vertex", self.start, self.vertices)
        if self.goal not in self.vertices:
            raise unknown("goal vertex", self.goal, self.vertices)
        steps = set(itertools.pairwise(self.path))
        if self.path[0] != self.start or not steps.issubset(self.edges):
            raise InputError(
                f"The path {list(self.path)} does not follow edges from {self.start!r}."
            )
        if self.current == self.goal:
            raise InputError(f"The current vertex is already the goal, {self.goal!r}.")
        if not self.answers:
            raise InputError(f"The goal {self.goal!r} cannot be reached from {self.current!r}.")

    # The graph and its answers

    @property
    def current(self) -> Hashable:
        """The vertex from which the next step is asked for."""
        return self.path[-1]

    @cached_property
    def vertices(self) -> tuple[Hashable, ...]:
        """Every vertex, in order of first mention."""
        return tuple(dict.fromkeys(itertools.chain.from_iterable(self.edges)))

    @property
    def children(self) -> tuple[Hashable, ...]:
        """The vertices that the current one has an edge to."""
        return tuple(child for source, child in self.edges if source == self.current)

    @cached_property
    def _solution(self) -> Solution:
        return solve(self.tokens())

    @cached_property
    def answers(self) -> tuple[Hashable, ...]:
        """The children that reach the goal without coming back to the current vertex."""
        is_valid = self._solution.valid[0].tolist()
        ids = self.ids()
        return tuple(child for child in self.children if is_valid[ids[child]])

    @property
    def lookahead(self) -> int:
        """How deep a breadth-first search must go to meet the goal or rule out the other steps."""
        return int(self._solution.lookahead)

    # As tokens

    @cached_property
    def least_size(self) -> int:
        """The smallest V whose layout holds the question."""
        steps_taken = len(self.path) - 1
        room_for_path = math.ceil(steps_taken / layout.EDGE_TOKENS)  # In unused edges.
        return max(len(self.vertices), len(self.edges) + room_for_path)

    @cached_property
    def _own_ids(self) -> dict[Hashable, int]:
        """Each name as its own token id, or nothing if some name cannot be one."""
        ids: dict[Hashable, int] = {}
        for vertex in self.vertices:
            if type(vertex) is not int or not 1 <= vertex <= layout.MAX_VERTICES:
                return {}
            ids[vertex] = vertex
        return ids

    @cached_property
    def size(self) -> int:
        """The V used when none is given: the smallest that also keeps numbered names."""
        return max([self.least_size, *self._own_ids.values()])

    def ids(self, vertices: int | None = None) -> dict[Hashable, int]:
        """Give each vertex a token id: its own number where all fit, or else its order of mention.

        >>> question = Question([(9, 4), (4, 7)], 9, 7)
        >>> question.ids(), question.ids(vertices=3)
        ({9: 9, 4: 4, 7: 7}, {9: 1, 4: 2, 7: 3})

        Args:
            vertices: The size V of the layout. Default: `size`.

        Returns:
            The id of each name, from 1 to V.
        """
        if self._own_ids and max(self._own_ids.values()) <= (vertices or self.size):
            return dict(self._own_ids)
        return {vertex: place for place, vertex in enumerate(self.vertices, start=1)}

    def tokens(self, vertices: int | None = None) -> Int[Tensor, "1 pos"]:
        """Write the question as a model reads it: `PAD … E u v … Q start goal P start …`.

        >>> Question([(1, 2)], 1, 2).tokens()
        tensor([[5, 5, 5, 4, 1, 2, 6, 1, 2, 3, 1]])

        Args:
            vertices: The size V of the layout. Default: `size`.

        Returns:
            A batch of one row, of 3V + 5 token ids.
        """
        size = self.size if vertices is None else vertices
        if size < self.least_size:
            raise TooLargeError(
                f"The graph has {len(self.vertices)} vertices and {len(self.edges)} edges, and "
                f"needs size {self.least_size}; this model or task holds {size} of each."
            )
        ids = self.ids(size)
        row = []
        for source, target in self.edges:
            row += [size + layout.EDGE, ids[source], ids[target]]
        row += [size + layout.QUERY, ids[self.start], ids[self.goal], size + layout.PATH]
        row += [ids[vertex] for vertex in self.path]
        padding = [size + layout.PAD] * (layout.length_at(size) - len(row))
        return torch.tensor([padding + row])

    def ids_at(self, length: int) -> dict[Hashable, int]:
        return self.ids(layout.size_of(length))

    def paired_with(self, other: NamedInput, length: int) -> tuple[Tensor, Tensor]:
        if not isinstance(other, Question) or set(self.vertices) != set(other.vertices):
            raise InputError("The clean and corrupt questions must have the same vertices.")
        size = layout.size_of(length)
        return self.tokens(size), other.renamed(self.ids(size)).tokens(size)

    # From other forms

    @classmethod
    def of(cls, given: Inputs | nx.Graph) -> "Question":
        """Make a question from any of its forms.

        >>> question = Question.of("E 1 2 E 2 3 Q 1 3")
        >>> Question.of(question.tokens()) == question
        True

        Args:
            given: Anything that `read` or `from_tokens` takes.

        Returns:
            The question.
        """
        if isinstance(given, str | NamedInput | nx.Graph):
            return cls.read(given)
        return cls.from_tokens(given)

    @classmethod
    def read(cls, given: str | NamedInput | nx.Graph) -> "Question":
        """Make a question from any form but token ids.

        >>> Question.read(nx.DiGraph(["ab", "bc"], start="a", goal="c")).answers
        ('b',)

        Args:
            given: A question, token text, or a graph with `start` and `goal` attributes.

        Returns:
            The question.
        """
        if isinstance(given, nx.Graph):
            return cls.from_networkx(given)
        if isinstance(given, Question):
            return given
        return cls.parse(require_text(given))

    @classmethod
    def from_tokens(cls, toks: Inputs) -> "Question":
        """Read a question back from a model's input.

        >>> print(Question.from_tokens([5, 5, 5, 4, 1, 2, 6, 1, 2, 3, 1]))
        E 1 2 Q 1 2 P 1

        Args:
            toks: The token ids of one question, or something that has them, such as a failure.

        Returns:
            The question, with the ids as its names.
        """
        batch = to_tokens(toks, lambda item: cls.read(item).tokens())
        if len(batch) != 1:
            raise InputError(f"Expected the tokens of one question, got {len(batch)}.")
        solve(batch)  # It refuses a malformed row.
        row = batch[0].contiguous().cpu().numpy()
        edges, query_at = read_row(row, layout.size_of(len(row)))
        _query_marker, start, goal, _path_marker, *path = row[query_at:].tolist()
        return cls(edges.tolist(), start, goal, path)

    @classmethod
    def parse(cls, text: str, start: Hashable = None, goal: Hashable = None) -> "Question":
        """Read the benchmark's token text, which is also what `str(question)` gives.

        >>> text = "E 1 2 E 2 3 E 1 4 Q 1 3 P 1"
        >>> Question.parse(text).answers, Question.parse(text, goal=4).answers
        ((2,), (4,))

        Args:
            text: Edges `E u v`, then `Q start goal`, and perhaps a path `P start …`. Names are
                numbers. Padding may be left out.
            start: Overrides the text's own start, and with it the path.
            goal: Overrides the text's own goal.

        Returns:
            The question.
        """
        edges, query, path = parse_token_text(text)
        if not query and (start is None or goal is None):
            raise InputError("The question has no 'Q start goal'.")
        if goal is None:
            _, goal = query
        if start is not None:
            return cls(edges, start, goal)
        start, _ = query
        return cls(edges, start, goal, path)

    @classmethod
    def from_networkx(
        cls, graph: nx.Graph, start: Hashable = None, goal: Hashable = None
    ) -> "Question":
        """Ask a question of a networkx graph.

        >>> Question.from_networkx(nx.path_graph("abc"), start="c", goal="a").answers
        ('b',)

        Args:
            graph: An undirected edge counts both ways.
            start: The vertex to start from. Default: the graph's `start` attribute.
            goal: The vertex to reach. Default: the graph's `goal` attribute.

        Returns:
            The question.
        """
        if start is None:
            start = graph.graph.get("start")
        if goal is None:
            goal = graph.graph.get("goal")
        if start is None or goal is None:
            raise InputError("A graph does not say where to go. Give a start and a goal.")
        return cls(graph, start, goal)

    # To other forms

    def to_networkx(self) -> nx.DiGraph:
        """Hand the graph to networkx.

        >>> nx.shortest_path(Question.parse("E 1 2 E 2 3 Q 1 3").to_networkx(), 1, 3)
        [1, 2, 3]

        Returns:
            A directed graph with `start` and `goal` attributes. The path is left out.
        """
        return nx.DiGraph(self.edges, start=self.start, goal=self.goal)

    def renamed(self, names: Mapping[Any, Hashable] | None = None, seed: int = 0) -> "Question":
        """Ask the same question under other names, to see whether a model depends on them.

        >>> print(Question.parse("E 1 2 E 2 3 Q 1 3").renamed({2: 7}))
        E 1 7 E 7 3 Q 1 3 P 1

        Args:
            names: The new name of each vertex that is to change. Default: distinct random
                numbers from 1 to `size`.
            seed: The same seed gives the same random names.

        Returns:
            A new question, with its edges in the same order.
        """
        if names is None:
            numbers = random.Random(seed).sample(range(1, self.size + 1), len(self.vertices))
            names = dict(zip(self.vertices, numbers, strict=True))
        new = {vertex: names.get(vertex, vertex) for vertex in self.vertices}
        if len(set(new.values())) < len(new):
            raise InputError("The new names must be distinct, and would merge two vertices.")
        edges = [(new[source], new[target]) for source, target in self.edges]
        path = [new[vertex] for vertex in self.path]
        return Question(edges, new[self.start], new[self.goal], path)

    def shuffled(self, seed: int = 0) -> "Question":
        """List the edges in a random order, to see whether a model depends on it.

        >>> print(Question.parse("E 1 2 E 2 3 Q 1 3").shuffled())
        E 2 3 E 1 2 Q 1 3 P 1

        Args:
            seed: The same seed gives the same order.

        Returns:
            A new question, with the same names.
        """
        edges = random.Random(seed).sample(self.edges, len(self.edges))
        return Question(edges, self.start, self.goal, self.path)

    def __str__(self) -> str:
        edges = " ".join(f"E {source} {target}" for source, target in self.edges)
        path = " ".join(map(str, self.path))
        return f"{edges} Q {self.start} {self.goal} P {path}"

    def __repr__(self) -> str:
        return (
            f"<Question: {self.current!r} to {self.goal!r}, {len(self.vertices)} vertices, "
            f"{len(self.edges)} edges, lookahead {self.lookahead}>"
        )


def _as_edge(edge: Sequence[Hashable]) -> Edge:
    if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 2:
        raise InputError(f"An edge is a pair (source, target), got {edge!r}.")
    if hasattr(edge, "tolist"):  # A row of an array or a tensor.
        edge = edge.tolist()
    return edge[0], edge[1]
