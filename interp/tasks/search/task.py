"""The search benchmark as a `Task`."""

import random
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import networkx as nx
import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, require_count, unknown
from interp.tasks.base import Answers, Dataset, Task
from interp.tasks.inputs import Inputs, NamedInput
from interp.tasks.search import layout
from interp.tasks.search.edits import edit_graph, simpler_graphs
from interp.tasks.search.generator import KINDS, generate
from interp.tasks.search.oracle import NONE, read_row, solve
from interp.tasks.search.question import Question
from interp.tasks.variables import variable

LEAST_VERTICES = {"balanced": 2, "random": 4, "star": 3, "comb": 4}
MOST_LOOKAHEADS = 24
"""How many test sets `evaluate` reports, besides that of random graphs."""


@dataclass
class SearchTask(Task):
    """Name a child of the current vertex from which the goal can be reached.

    >>> task = SearchTask(vertices=13, lookahead=6)
    >>> task.question(seed=0).lookahead, task.sample(5).toks.shape
    (6, torch.Size([5, 44]))

    Args:
        vertices: The size V: how many names, and how many edges, the layout holds.
        graphs: "balanced" has every lookahead equally often, "random" is a random graph with no
            cycles, "star" has equal chains from the start, and "comb" has two chains with an
            extra vertex pointing at each vertex of the goal's.
        lookahead: Draw this lookahead only. For stars it is the length of the chains.
        max_lookahead: Draw lookaheads up to this. Default: all that fit.
        any_step: Also ask steps after the first, with the path so far written out.
        test: Keep only questions with several children, exactly one of them right.
        cycles: Let edits make cycles.
    """

    vertices: int = 49
    graphs: str = "balanced"
    lookahead: int | None = None
    max_lookahead: int | None = None
    any_step: bool = False
    test: bool = False
    cycles: bool = False

    name = "search"
    alphabet = ()
    grouped_by = "lookahead"

    def __post_init__(self) -> None:
        self.seq_len = layout.length_at(self.vertices)
        self.vocab = layout.vocabulary(self.vertices)
        if self.graphs not in KINDS:
            raise unknown("kind of graph", self.graphs, KINDS)
        self._require_room()
        if self.test and self.any_step:
            raise InputError("Test sets ask the first step only, so any_step must be off.")
        self._require_possible("lookahead", self.lookahead)
        self._require_possible("max_lookahead", self.max_lookahead)

    def _require_room(self) -> None:
        least = LEAST_VERTICES[self.graphs]
        if self.test:
            least += 1  # For a wrong child.
        if not least <= self.vertices <= layout.MAX_VERTICES:
            raise InputError(
                f"These {self.graphs} graphs need from {least} to {layout.MAX_VERTICES:,} "
                f"vertices, got {self.vertices:,}."
            )

    def _require_possible(self, setting: str, lookahead: int | None) -> None:
        if lookahead is None:
            return
        if self.graphs == "random":
            raise InputError(f"Random graphs have no chosen lookahead, got {setting}={lookahead}.")
        require_count(setting, lookahead, least=0)
        possible = self.possible_lookaheads
        if lookahead not in possible:
            kind = f"{self.graphs} test" if self.test else self.graphs
            raise InputError(
                f"{setting}={lookahead} is impossible: {kind} graphs of {self.vertices} vertices "
                f"allow {possible[0]} to {possible[-1]}."
            )

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @variable
    def role(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """0 for a marker. For a name: 1 an edge's source, 2 its target, 3 start, 4 goal, 5 path."""
        markers = toks - layout.size_of(toks.shape[1])
        roles = torch.where(markers > 0, 0, 5)
        for role, (marker, distance) in enumerate(layout.NAMES_AFTER_MARKERS, start=1):
            roles[:, distance:].masked_fill_(markers[:, :-distance] == marker, role)
        return roles

    # Drawing questions

    @property
    def possible_lookaheads(self) -> range:
        """Those that this kind of graph can have at this size."""
        may_have_one_child = self.graphs == "balanced" and not self.test
        least = 0 if may_have_one_child else 1
        vertices_per_step = 3 if self.graphs == "comb" else 2  # Two chains, and a comb's teeth.
        most = (self.vertices - 1) // vertices_per_step
        return range(least, most + 1)

    @property
    def _drawn_lookaheads(self) -> Sequence[int]:
        """Those that the settings ask for."""
        if self.lookahead is not None:
            return [self.lookahead]
        if self.max_lookahead is not None:
            return range(self.possible_lookaheads[0], self.max_lookahead + 1)
        return self.possible_lookaheads

    def draw(self, size: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        toks = generate(
            rng=np.random.default_rng(_draw_seed(generator)),
            count=size,
            size=self.vertices,
            kind=KINDS.index(self.graphs),
            least_lookahead=self._drawn_lookaheads[0],
            most_lookahead=self._drawn_lookaheads[-1],
            any_step=self.any_step,
            test=self.test,
        )
        return torch.from_numpy(toks)

    def question(self, seed: int = 0) -> Question:
        """Draw one question. The same seed gives the same one."""
        return Question.from_tokens(self.sample(1, seed))

    # Test sets

    def test_set(self, lookahead: int | None) -> "SearchTask":
        """The benchmark's test distribution for one lookahead, or for random graphs if None.

        At lookahead 0 there is only one child, so there is no choice to filter for.
        """
        graphs = self.graphs
        if lookahead is None:
            graphs = "random"
        elif graphs == "random":
            graphs = "balanced"
        return replace(
            self,
            graphs=graphs,
            lookahead=lookahead,
            max_lookahead=None,
            any_step=False,
            test=lookahead != 0,
        )

    def tested_lookaheads(self) -> list[int]:
        """The lookaheads that the test sets cover, thinned evenly if there are many."""
        if self.lookahead is not None:
            return [self.lookahead]
        deepest = self._drawn_lookaheads[-1]
        count = max(1, min(MOST_LOOKAHEADS, deepest))
        return torch.linspace(min(1, deepest), deepest, count).round().long().tolist()

    def test_sets(self, size: int, seed: int, **choices: Any) -> dict[Hashable, Dataset]:
        """`size // 10` questions for each of `lookaheads`, and `size` random graphs."""
        for name in choices.keys() - {"lookaheads"}:
            raise unknown("argument", name, ["lookaheads"])
        lookaheads = choices.get("lookaheads")
        if lookaheads is None:
            lookaheads = [] if self.graphs == "random" else self.tested_lookaheads()
        sets: dict[Hashable, Dataset] = {}
        for lookahead in lookaheads:
            sets[lookahead] = self.test_set(lookahead).sample(max(1, size // 10), seed + lookahead)
        sets["random"] = self.test_set(None).sample(size, seed)
        return sets

    def group_of(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        return solve(toks).lookahead[:, None].expand_as(toks)

    # Right answers

    def counts(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        positions = torch.arange(toks.shape[1], device=toks.device)
        return (positions == positions[-1]).expand_as(toks)

    def answers(self, toks: Int[Tensor, "batch pos"]) -> Answers:
        rows = torch.arange(len(toks), device=toks.device)
        last_positions = torch.full_like(rows, toks.shape[1] - 1)
        return Answers(rows, last_positions, solve(toks).valid)

    def label(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The valid answer of lowest id at the last position, and 0 before it."""
        labels = torch.zeros(toks.shape, dtype=torch.long, device=toks.device)
        labels[:, -1] = solve(toks).valid.byte().argmax(dim=1)
        return labels

    # Reading and writing

    def check(self, toks: Int[Tensor, "batch pos"]) -> None:
        if toks.shape[1] != self.seq_len:
            raise InputError(
                f"Questions of size {self.vertices} have {self.seq_len} tokens, "
                f"got {toks.shape[1]}."
            )
        unanswerable = (solve(toks).lookahead == NONE).nonzero()
        if len(unanswerable):
            raise InputError(f"The goal of question {int(unanswerable[0])} cannot be reached.")

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        return Question.read(text).tokens(self.vertices)

    def named(self, given: Inputs) -> Question:
        return Question.of(given)

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        words = [self.vocab[token] for token in toks.tolist()]
        return " ".join(word for word in words if word != "pad")

    # Looking for failures

    def edit(
        self, toks: Int[Tensor, "batch pos"], generator: torch.Generator
    ) -> Int[Tensor, "batch pos"]:
        rng = random.Random(_draw_seed(generator))
        edited = []
        for row in toks:
            neighbour = edit_graph(Question.from_tokens(row), self.vertices, rng, self.cycles)
            edited.append(self.encode(neighbour))
        return torch.cat(edited)

    def simplify(self, toks: Int[Tensor, " pos"]) -> Iterator[Int[Tensor, " _"]]:
        simpler = simpler_graphs(Question.from_tokens(toks), self.cycles)
        return (self.encode(question)[0] for question in simpler)

    def mistake(self, toks: Int[Tensor, " pos"], expected: int, predicted: int) -> str:
        edges, _ = read_row(toks.contiguous().numpy(), self.vertices)
        current = int(toks[-1])
        what = "a wrong child" if [current, predicted] in edges.tolist() else "not a child"
        return f"{what}, at lookahead {int(solve(toks[None]).lookahead)}"

    def identity(self, toks: Int[Tensor, " pos"]) -> Hashable:
        """A hash of the graph's shape, the same under any names and edge order."""
        question = Question.from_tokens(toks)
        graph = question.to_networkx()
        undirected = graph.to_undirected(as_view=True)
        from_current = nx.shortest_path_length(undirected, question.current)
        from_goal = nx.shortest_path_length(undirected, question.goal)
        for vertex, attributes in graph.nodes.items():
            attributes["place"] = (from_current.get(vertex), from_goal.get(vertex))
        with warnings.catch_warnings(action="ignore"):  # That hashes differ between its versions.
            return nx.weisfeiler_lehman_graph_hash(graph, node_attr="place")


def _draw_seed(generator: torch.Generator) -> int:
    """A seed for numpy's or Python's generator, from PyTorch's."""
    return int(torch.randint(0, 2**62, (), generator=generator))
