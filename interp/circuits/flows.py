"""A flow graph: how one answer is put together from tokens, heads and neurons at their positions.

In a frozen run, a logit is a sum over routes from the embeddings. A node's *share* is the sum of
the routes through it, and an edge's is the sum of those along it. So all the edges into a node,
with what its biases add, come to exactly its share.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from interp.circuits.frozen import FrozenRun, Slopes, depth_of, through_every_mlp
from interp.circuits.sources import caveat_on, follow_backwards
from interp.circuits.terms import checked_runner, checked_total, name_of_logit
from interp.errors import InputError, TooLargeError, require_count
from interp.models.family import Model, TaskChoice
from interp.models.precision import flushing_denormals
from interp.models.requests import make_request
from interp.models.transformer.family import TransformerFamily
from interp.models.vocabulary import Tokens
from interp.nodes import Kind, Node, join_labels
from interp.results import Figure, Result, find_label
from interp.tasks.inputs import Inputs

WHAT = "The flow graph"
MOST_EDGES = 1000
REMAINDER = "remainder"


class Place(NamedTuple):
    """A node at a position.

    >>> str(Place(Node.head(1, 2), 4))
    '1.2@4'
    """

    node: Node
    position: int

    def __str__(self) -> str:
        return f"{self.node}@{self.position}"


class Edge(NamedTuple):
    writer: Place
    reader: Place
    share: float


@dataclass(frozen=True, repr=False, eq=False)
class FlowGraph(Result):
    """The heaviest edges into one answer. `graph["embed@1->0.0@3"]` is an edge's share.

    `graph["0.0@3"]` is a node's, and `graph["remainder->0.0@3"]` is what else arrives there.

    >>> import interp
    >>> graph = flow_graph(interp.load_model("maximum"), "12 60 7 33", edges=2)
    >>> [f"{edge.writer}->{edge.reader}" for edge in graph.edges]
    ['0.0@3->logits@3', 'embed@1->0.0@3']

    Attributes:
        title: Which logit it is about.
        shares: Each node's. The first is the logit itself.
        edges: Those that were kept, in the order in which they were found.
        words: The text of the input's tokens.
        caveat: What the graph does not show.
    """

    title: str
    shares: dict[Place, float]
    edges: tuple[Edge, ...]
    words: list[str]
    caveat: str

    @property
    def total(self) -> float:
        """The model's own logit, or logit difference."""
        return next(iter(self.shares.values()))

    @property
    def remainders(self) -> dict[Place, float]:
        """For each node but a token, what arrives from biases and along edges that were pruned."""
        left = {x: share for x, share in self.shares.items() if x.node.kind is not Kind.EMBED}
        for edge in self.edges:
            left[edge.reader] -= edge.share
        return left

    def __getitem__(self, label: str) -> float:
        frame = self.to_frame()
        edges = map(join_labels, frame["writer"], frame["reader"], strict=True)
        shares = {str(place): share for place, share in self.shares.items()}
        shares |= dict(zip(edges, frame["share"], strict=True))
        return list(shares.values())[find_label("node or edge", label, list(shares))]

    def plot(self) -> Figure:
        """Positions across and layers upwards, with each edge as wide as its share."""
        return self._figure()

    def summary(self) -> str:
        return f"{self.title}: {self.total:+.3g}, in {len(self.edges)} edges. {self.caveat}"

    def to_frame(self) -> pd.DataFrame:
        rows = [(str(writer), str(reader), share) for writer, reader, share in self.edges]
        rows += [(REMAINDER, str(reader), share) for reader, share in self.remainders.items()]
        return pd.DataFrame(rows, columns=["writer", "reader", "share"])


def flow_graph(
    model: Model,
    toks: Inputs,
    *,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: int = -1,
    edges: int = 25,
    task: TaskChoice = None,
) -> FlowGraph:
    """See how one answer flows from the tokens, through heads and neurons, to the logit.

    It holds fixed what `dla_by_token` does, so it too shows what was moved, and not why. The graph
    grows from the logit: each time, the heaviest edge into any of its nodes is added.

    >>> import interp
    >>> graph = flow_graph(interp.load_model("first-unique"), "?abac", target="b", versus="a")
    >>> len(graph.edges), graph.total > 0
    (25, True)

    Args:
        model: A Transformer.
        toks: One input.
        target: The logit to follow. Default: the model's own answer.
        versus: A logit to subtract from the target's.
        position: Where the answer is given.
        edges: How many to keep.
        task: Reads text. Default: the model's own.

    Returns:
        The nodes and edges with their exact shares, and a remainder for each node.
    """
    require_count("edges", edges)
    if edges > MOST_EDGES:
        raise TooLargeError(f"edges={edges:,} is past the limit of {MOST_EDGES:,}.")
    if position is None:
        raise InputError("A flow graph is for one answer, so give its position.")
    family = TransformerFamily.of(model, task)
    batch = family.read(toks)
    if len(batch) > 1:
        raise InputError(f"A flow graph is for one input, and there are {len(batch):,}.")
    (anything,) = make_request(family, batch, None, None, position).parts()
    run = checked_runner(family, batch, WHAT, through_mlps=True)

    with flushing_denormals():
        frozen = FrozenRun(run, batch.toks, through=through_every_mlp(run.folded))
        if target is None:
            target = int(anything.readout.narrow(frozen.logits).argmax())
        request = make_request(family, batch, target, versus, position)
        (part,) = request.parts()
        terms, slopes = follow_backwards(frozen, part.readout)
        total = float(checked_total(family, WHAT, terms, frozen.logits, part.readout))
        end = Place(Node(Kind.LOGITS), part.readout.positions.start)
        shares, kept = _grow(frozen, slopes, end, total, edges)

    outputs = family.outputs()
    names = [outputs[int(outputs.ids(x).flatten()[0])] for x in (target, versus) if x is not None]
    title = f"Flow of the {name_of_logit(request)} {' minus '.join(map(repr, names))}"
    (words,) = family.vocabulary().words_of(batch)
    return FlowGraph(title, shares, tuple(kept), words, caveat_on(run.folded))


def _grow(
    frozen: FrozenRun, slopes: Slopes, end: Place, total: float, n_edges: int
) -> tuple[dict[Place, float], list[Edge]]:
    """Best first from the logit, so that every node leads there."""
    shares = {end: total}
    queue: list[tuple[float, Edge]] = []

    def queue_edges_into(reader: Place, slope: Tensor, reach: int) -> None:
        for writer, share in _heaviest_writers(frozen, slope, reach, n_edges):
            heapq.heappush(queue, (-abs(share), Edge(writer, reader, share)))

    queue_edges_into(end, slopes.after[frozen.final_depth - 1], frozen.final_depth)
    kept: list[Edge] = []
    while queue and len(kept) < n_edges:
        _, edge = heapq.heappop(queue)
        kept.append(edge)
        if edge.writer not in shares:
            shares[edge.writer], slope = _open(frozen, slopes, edge.writer)
            if slope is not None:
                queue_edges_into(edge.writer, slope, frozen.steps[edge.writer.node.depth].reach)
    return shares, kept


def _open(frozen: FrozenRun, slopes: Slopes, place: Place) -> tuple[float, Tensor | None]:
    """A node's share; and unless it is a source, the logit's slope along its input alone."""
    node, position = place
    after = slopes.after[node.depth]
    if node.kind not in (Kind.HEAD, Kind.NEURON):
        source = frozen.sources[() if node.kind is Kind.EMBED else (node,)]
        return float(source[0, position] @ after[0, position]), None
    step = frozen.steps[node.depth]
    own = slice(node.index * step.unit_width, (node.index + 1) * step.unit_width)
    alone = torch.zeros_like(step.inner)
    alone[0, position, own] = step.W_out[own] @ after[0, position]
    before, _ = step.back_to_stream(alone)
    return float((alone * step.inner).sum()), before


def _heaviest_writers(
    frozen: FrozenRun, slope: Tensor, reach: int, count: int
) -> Iterator[tuple[Place, float]]:
    """Of all that a reader with this slope can see: up to `count` from each source and step."""
    for start, stream in frozen.sources.items():
        if depth_of(start) < reach:
            node = start[0] if start else Node(Kind.EMBED)
            for position, _, share in _heaviest((stream * slope).sum(-1, keepdim=True), count):
                yield Place(node, position), share
    for depth, step in frozen.steps.items():
        if depth < reach:
            for position, unit, share in _heaviest(step.shares(step.back_to_inner(slope)), count):
                yield Place(step.unit(unit), position), share


def _heaviest(shares: Tensor, count: int) -> Iterator[tuple[int, int, float]]:
    """From `[1, pos, unit]`: the position, unit and value of the largest, leaving out zeros."""
    flat = shares.flatten()
    chosen = flat.abs().topk(min(count, len(flat))).indices
    for index, share in zip(chosen.tolist(), flat[chosen].tolist(), strict=True):
        if share:
            yield *divmod(index, shares.shape[-1]), share
