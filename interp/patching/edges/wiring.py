"""A Transformer as a graph: what writes to the residual stream, and what reads it later."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.errors import LabelError, UnsupportedError
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.sites import SIDE_HOOKS, Hook
from interp.nodes import SIDES, Kind, Node, join_labels, split_label
from interp.sites import Site

EdgeWeights = Float[Tensor, "copy writer reader"]
"""How far each edge is patched, from 0 to 1."""


class Wiring:
    """An edge runs from a writer to any later reader, and is known by a label such as `0.1->1.2.k`.

    Where heads share keys and values, the readers `1.0.k` and `1.0.v` count the key heads.

    Attributes:
        writers: The embedding, the heads and the MLPs, in order.
        readers: Each head's queries, keys and values, the MLPs, and the logits, in order.
        written_at: For each writer, the site that shows its output.
        read_at: For each reader, the site that shows what it made of its input.
        upstream: For each reader, how many writers come before it.
    """

    def __init__(self, folded: Folded) -> None:
        if not folded.layers:
            raise UnsupportedError("A model with no layers has no edges to patch.")
        self.layers = folded.layers
        self.writers: list[Node] = []
        self.readers: list[Node] = []
        self.written_at: list[Site] = []
        self.read_at: list[Site] = []
        self.upstream: list[int] = []

        self._add_writer(Node(Kind.EMBED), Hook.RESID_PRE.at(0))
        for layer in folded.layers:
            self._add_layer(layer)
        final = Hook.RESID_POST.at(folded.layers[-1].index)
        self._add_reader(Node(Kind.LOGITS), final, upstream=len(self.writers))

    def _add_layer(self, layer: Layer) -> None:
        before_attention = len(self.writers)
        for side, hook in SIDE_HOOKS.items():
            for head in range(len(layer.sides[side].raw_weight)):
                self._add_reader(
                    Node(side, layer.index, head), hook.at(layer.index), before_attention
                )
        for node in layer.heads:
            self._add_writer(node, Hook.Z.at(layer.index))
        if layer.has_mlp:
            mlp = Node(Kind.MLP, layer.index)
            upstream = before_attention if layer.parallel else len(self.writers)
            self._add_reader(mlp, Hook.MLP_OUT.at(layer.index), upstream)
            self._add_writer(mlp, Hook.MLP_OUT.at(layer.index))

    def _add_writer(self, node: Node, site: Site) -> None:
        self.writers.append(node)
        self.written_at.append(site)

    def _add_reader(self, node: Node, site: Site, upstream: int) -> None:
        self.readers.append(node)
        self.read_at.append(site)
        self.upstream.append(upstream)

    @cached_property
    def writers_at(self) -> dict[Site, slice]:
        """The writers whose output is at each site."""
        return _runs_of(self.written_at)

    @cached_property
    def readers_at(self) -> dict[Site, slice]:
        """The readers that are patched at each site."""
        return _runs_of(self.read_at)

    @cached_property
    def possible(self) -> Bool[Tensor, "writer reader"]:
        return torch.arange(len(self.writers))[:, None] < torch.tensor(self.upstream)

    @cached_property
    def edges(self) -> dict[str, tuple[int, int]]:
        """Each edge's place among the writers and among the readers, in order of reader."""
        writers = [str(writer) for writer in self.writers]
        return {
            join_labels(writers[w], reader): (w, r)
            for r, reader in enumerate(map(str, self.readers))
            for w in range(self.upstream[r])
        }

    def weights(self, sets: Sequence[Sequence[str]], like: Tensor) -> EdgeWeights:
        """One copy for each set of edges, in which just those are patched."""
        places = [(copy, *self.edges[edge]) for copy, edges in enumerate(sets) for edge in edges]
        copies, writers, readers = torch.tensor(places, dtype=torch.long).view(-1, 3).T
        weights = like.new_zeros(len(sets), *self.possible.shape)
        weights[copies, writers, readers] = 1
        return weights

    def find(self, label: str) -> list[str]:
        """The edges that a label names. A head without `.q`, `.k` or `.v` stands for all three."""
        stops = split_label(label)
        if len(stops) != 2:
            raise self._unknown(label)
        return self._edges_between([stops[0]], stops[1], label)

    def hops(self, path: str) -> list[list[str]]:
        """The edges of each hop of a path, such as `0.1->1.2.k->logits`."""
        stops = split_label(path)
        if len(stops) < 2:
            raise self._unknown(path)
        return [
            self._edges_between(self._writers_of(here), there, path)
            for here, there in itertools.pairwise(stops)
        ]

    def _edges_between(
        self, writers: Sequence[Node | None], stop: Node | None, label: str
    ) -> list[str]:
        edges = []
        for writer, reader in itertools.product(writers, self._readers_of(stop)):
            if writer not in self.writers or reader not in self.readers:
                raise self._unknown(label)
            edges.append(join_labels(writer, reader))
            if edges[-1] not in self.edges:
                raise LabelError(
                    f"The edge {edges[-1]!r} cannot exist: {reader} reads before {writer} writes."
                )
        return edges

    def _readers_of(self, stop: Node | None) -> list[Node | None]:
        """What a stop reads through: for a head, its query, and the key and value that it uses."""
        if stop is None or not stop.is_head or stop not in self.writers:
            return [stop]
        shared = self.layers[stop.layer].key_head_of(stop.index)
        query = Node(Kind.QUERY, stop.layer, stop.index)
        return [query, Node(Kind.KEY, stop.layer, shared), Node(Kind.VALUE, stop.layer, shared)]

    def _writers_of(self, stop: Node | None) -> Sequence[Node | None]:
        """What a stop writes through. Shared keys and values feed every head that uses them."""
        if stop is None or stop.kind not in SIDES or stop not in self.readers:
            return [stop]
        layer = self.layers[stop.layer]
        if stop.kind is Kind.QUERY:
            return [layer.heads[stop.index]]
        return [head for head in layer.heads if layer.key_head_of(head.index) == stop.index]

    def _unknown(self, label: str) -> LabelError:
        message = (
            f"Unknown edge {label!r}. Expected a writer ({self.writers[0]} to {self.writers[-1]}), "
            f"'->', and a later reader ({self.readers[0]} to logits)."
        )
        first = self.layers[0]
        if first.n_key_heads < first.n_heads:
            message += f" Keys and values count the {first.n_key_heads} key heads."
        return LabelError(message)


def _runs_of(sites: Sequence[Site]) -> dict[Site, slice]:
    """Where each site stands in a list that has equal ones side by side."""
    runs: dict[Site, slice] = {}
    for place, site in enumerate(sites):
        runs[site] = slice(runs[site].start if site in runs else place, place + 1)
    return runs
