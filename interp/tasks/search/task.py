"""The search benchmark as a `Task`."""

import random
import warnings
from collections.abc import Hashable, Iterator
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
from interp.tasks.search.oracle import read_row, solve
from interp.tasks.search.question import Question

MOST_LOOKAHEADS = 24


@dataclass
class SearchTask(Task):
    """Name a child of the current vertex from which the goal can be reached.

    >>> task = SearchTask(vertices=13, lookahead=6)
    >>> task.question(seed=0).lookahead, task.sample(5).toks.shape
    (6, torch.Size([5, 44]))
    """

    vertices: int = 49
    """The size V: names, and edges, that the layout holds."""
    graphs: str = "balanced"
    """One of balanced, random, star and comb."""
    lookahead: int | None = None
    """Draw this lookahead only. For stars it is the length of the chains."""
    max_lookahead: int | None = None
    any_step: bool = False
    """Also ask steps after the first, with the path so far written out."""
    test: bool = False
    """Keep only questions with several children, exactly one of them right."""
    cycles: bool = False
    """Let edits make cycles."""

    name = "search"
    alphabet = ()
    grouped_by = "lookahead"

    def __post_init__(self) -> None:
        self.seq_len = layout.length_at(self.vertices)
        self.vocab = layout.vocabulary(self.vertices)
        if self.graphs not in KINDS:
            raise unknown("kind of graph", self.graphs, KINDS)
        least = {"balanced": 2, "random": 4, "star": 3, "comb": 4}[self.graphs] + self.test
        if not least <= self.vertices <= layout.MAX_VERTICES:
            raise InputError(
                f"These {self.graphs} graphs need from {least} to {layout.MAX_VERTICES:,} "
                f"vertices, got {self.vertices:,}."
            )
        if self.test and self.any_step:
            raise InputError("Test sets ask the first step only, so any_step must be off.")
        for name in ("lookahead", "max_lookahead"):
            if (value := getattr(self, name)) is None:
                continue
            if self.graphs == "random":
                raise InputError(f"Random graphs have no chosen lookahead, got {name}={value}.")
            require_count(name, value, least=0)
            if value not in (possible := self.possible_lookaheads):
                raise InputError(
                    f"{name}={value} is impossible: {self.graphs} {'test ' * self.test}graphs of "
                    f"{self.vertices} vertices allow {possible[0]} to {possible[-1]}."
                )

    @property
    def possible_lookaheads(self) -> range:
        chains = 3 if self.graphs == "comb" else 2
        return range(self.test or self.graphs != "balanced", (self.vertices - 1) // chains + 1)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    def draw(self, size: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        low, high = self.possible_lookaheads[0], self.possible_lookaheads[-1]
        if self.lookahead is not None:
            low = high = self.lookahead
        elif self.max_lookahead is not None:
            high = self.max_lookahead
        rng, kind = np.random.default_rng(_seed(generator)), KINDS.index(self.graphs)
        return torch.from_numpy(
            generate(rng, size, self.vertices, kind, low, high, self.any_step, self.test)
        )

    def test_set(self, lookahead: int | None) -> "SearchTask":
        """The benchmark's test distribution for one lookahead, or for random graphs if None.

        At lookahead 0 there is only one child, so there is no choice to filter for.
        """
        graphs = "random" if lookahead is None else self.graphs.replace("random", "balanced")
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
        deepest = self.possible_lookaheads[-1] if self.max_lookahead is None else self.max_lookahead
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

    def question(self, seed: int = 0) -> Question:
        return Question.from_tokens(self.sample(1, seed))

    def counts(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        positions = torch.arange(toks.shape[1], device=toks.device)
        return (positions == positions[-1]).expand_as(toks)

    def answers(self, toks: Int[Tensor, "batch pos"]) -> Answers:
        rows = torch.arange(len(toks), device=toks.device)
        return Answers(rows, torch.full_like(rows, toks.shape[1] - 1), solve(toks).valid)

    def label(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The valid answer of lowest id at the last position, and 0 before it."""
        return solve(toks).valid.byte().argmax(1, keepdim=True) * self.counts(toks)

    def check(self, toks: Int[Tensor, "batch pos"]) -> None:
        if toks.shape[1] != self.seq_len:
            raise InputError(
                f"Questions of size {self.vertices} have {self.seq_len} tokens, "
                f"got {toks.shape[1]}."
            )
        if len(stuck := (solve(toks).lookahead < 0).nonzero()):
            raise InputError(f"The goal of question {int(stuck[0])} cannot be reached.")

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        return Question.read(text).tokens(self.vertices)

    def named(self, given: Inputs) -> Question:
        return Question.of(given)

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        return " ".join(word for token in toks.tolist() if (word := self.vocab[token]) != "pad")

    def edit(
        self, toks: Int[Tensor, "batch pos"], generator: torch.Generator
    ) -> Int[Tensor, "batch pos"]:
        rng = random.Random(_seed(generator))
        edited = (
            edit_graph(Question.from_tokens(t), self.vertices, rng, self.cycles) for t in toks
        )
        return torch.cat([self.encode(question) for question in edited])

    def simplify(self, toks: Int[Tensor, " pos"]) -> Iterator[Int[Tensor, " _"]]:
        return (self.encode(q)[0] for q in simpler_graphs(Question.from_tokens(toks), self.cycles))

    def mistake(self, toks: Int[Tensor, " pos"], expected: int, predicted: int) -> str:
        edges, _ = read_row(toks.contiguous().numpy(), self.vertices)
        what = "a wrong child" if [int(toks[-1]), predicted] in edges.tolist() else "not a child"
        return f"{what}, at lookahead {int(solve(toks[None]).lookahead)}"

    def identity(self, toks: Int[Tensor, " pos"]) -> Hashable:
        """A hash of the graph's shape, the same under any names and edge order."""
        question = Question.from_tokens(toks)
        graph = question.to_networkx()
        for root in (question.current, question.goal):
            steps = nx.shortest_path_length(graph.to_undirected(as_view=True), root)
            for vertex, marks in graph.nodes.items():
                marks["place"] = f"{marks.get('place')} {steps.get(vertex)}"
        with warnings.catch_warnings(action="ignore"):  # That hashes differ between its versions.
            return nx.weisfeiler_lehman_graph_hash(graph, node_attr="place")


def _seed(generator: torch.Generator) -> int:
    return int(torch.randint(0, 2**62, (), generator=generator))
