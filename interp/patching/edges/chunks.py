"""Measuring sets of edges, single edges and paths on one chunk of the inputs."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.requests import Part
from interp.patching.edges.runs import WiredModel, WiredRun
from interp.patching.edges.wiring import EdgeWeights, Wiring
from interp.patching.metrics import Metric
from interp.patching.sweeps import Experiment, gradients
from interp.sites import Site
from interp.tasks.batch import Batch

Edges = Sequence[str]


@dataclass(frozen=True)
class EdgeSetup:
    """Which inputs are run, which the patches come from, and what is measured."""

    wired: WiredModel
    metric: Metric
    base: Batch
    donor: Batch

    def chunk(self, parts: list[Part], edges: Edges) -> "WiredChunk":
        """Some of the inputs, ready to take any of these edges from the donor's."""
        wiring = self.wired.wiring
        sources = {wiring.written_at[wiring.edges[edge][0]] for edge in edges}
        return WiredChunk(self, parts, sources)


class WiredChunk:
    """Inputs that are measured together: one run for each length among them."""

    def __init__(self, setup: EdgeSetup, parts: list[Part], sources: Collection[Site]) -> None:
        self.wiring: Wiring = setup.wired.wiring
        self.metric = setup.metric
        self.like = setup.wired.folded.W_E
        self.runs = [
            WiredRun(setup.wired, part.of(setup.base), part.of(setup.donor), part.readout, sources)
            for part in parts
        ]
        is_clean = self.metric.is_about(setup.base)
        self.measure = self.metric.on(
            parts, [x.run.logits if is_clean else None for x in self.runs]
        )

    def value(self, weights: EdgeWeights) -> Float[Tensor, " copy"]:
        """The chunk's share of the metric, for each copy's weights on the edges."""
        return self.measure([run.logits(weights) for run in self.runs])

    def with_patched(self, sets: Sequence[Edges]) -> Float[Tensor, " set"]:
        """The same, with each set of edges patched."""
        step = min(wired.run.most_copies for wired in self.runs)
        stacks = [sets[first : first + step] for first in range(0, len(sets), step)]
        return torch.cat([self.value(self.wiring.weights(stack, self.like)) for stack in stacks])

    def unpatched(self) -> Float[Tensor, ""]:
        return self.measure([wired.run.logits for wired in self.runs])[0]

    def along(self, hops: Sequence[Edges]) -> Float[Tensor, ""]:
        """The same, once each hop of a path has passed on the change that the hop before made."""
        wiring = self.wiring
        for run in self.runs:
            run.donate(run.corrupt)
            for hop, following in itertools.pairwise(hops):
                site = wiring.written_at[wiring.edges[following[0]][0]]
                run.donate({site: run.activation(wiring.weights([hop], self.like), site)})
        return self.with_patched(hops[-1:])[0]


@dataclass(frozen=True)
class EdgeExperiment(Experiment):
    """Each cell is one of the `edges`."""

    chunk: WiredChunk
    edges: Edges

    def exact(
        self, cells: Int[Tensor, " cell"]
    ) -> tuple[Float[Tensor, ""], Float[Tensor, " cell"]]:
        unpatched = self.chunk.unpatched()
        changes = unpatched.new_empty(len(cells))
        chosen = [self.edges[cell] for cell in cells.tolist()]
        for places in self._by_site(chosen):
            changes[places] = self.chunk.with_patched([[chosen[x]] for x in places]) - unpatched
        return unpatched, changes

    def _by_site(self, edges: Edges) -> list[list[int]]:
        """Places in `edges`, grouped by where they are read. A group shares all before that."""
        wiring = self.chunk.wiring
        groups: dict[Site, list[int]] = {}
        by_writer = sorted(range(len(edges)), key=lambda place: wiring.edges[edges[place]])
        for place in by_writer:
            _, reader = wiring.edges[edges[place]]
            groups.setdefault(wiring.read_at[reader], []).append(place)
        return list(groups.values())

    def slopes(self, share: float) -> Tensor:
        wiring = self.chunk.wiring
        weights = (share * wiring.possible[None]).to(self.chunk.like).requires_grad_()
        with torch.enable_grad():
            (slopes,) = gradients(self.chunk.metric, self.chunk.value(weights), [weights])
        writers, readers = torch.tensor([wiring.edges[edge] for edge in self.edges]).T
        return slopes[0, writers, readers]
