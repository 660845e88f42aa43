"""The propagator's answer as a sum over walks, and the exact effect of closing each gate."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import UnsupportedError, require_count
from interp.graphs.depth import PairRun
from interp.graphs.walk_algebra import after_closing, heaviest_walks
from interp.legacy.exactness import require_agreement
from interp.legacy.hooks import hooked_sites
from interp.legacy.running import in_float64, inspecting
from interp.limits import chunk_rows
from interp.models.pair.layers import PropagatorLayer, sum_walks
from interp.models.transformer.versions import Model
from interp.results import Labelled, Result, find_label
from interp.tasks.search.question import Question

HOOKS = ["hook_start", *(f"blocks.0.hook_{x}" for x in ("raw_gates", "gates", "source", "walks"))]


class Walk(NamedTuple):
    vertices: tuple[Hashable, ...]
    weight: float


@dataclass(frozen=True, repr=False, eq=False)
class WalkAttribution(Result):
    """X[current, target] = Σ over walks of source × gates, in one channel, in float64."""

    run: PairRun
    cache: dict[str, Tensor]
    """The gates of all pairs, and the current vertex's row of the other activations."""
    channel: int
    target: Hashable
    versus: Hashable
    top_k: int

    @property
    def question(self) -> Question:
        return self.run.question

    def _part(self, name: str) -> Tensor:
        return self.cache[f"blocks.0.hook_{name}"][..., self.channel]

    @property
    def gates(self) -> Labelled:
        names = self.run.names
        return Labelled(
            f"Gates of channel {self.channel}", self._part("gates"), {"u": names, "v": names}
        )

    @property
    def source(self) -> Labelled:
        return Labelled("Source", self._part("source"), {"vertex": self.run.names})

    @property
    def total(self) -> float:
        return float(self._part("walks")[self.run.slot(self.target)])

    @cached_property
    def by_length(self) -> Labelled:
        """`[length, vertex]`: S Gᵐ for each m below n, and then all longer walks together."""
        rows, gates = [self.source.values], self.gates.values
        for _ in gates:
            rows.append(rows[-1] @ gates)
        rows[-1] = sum_walks(rows[-1][None, None, :, None], gates[None, ..., None]).flatten()
        values, own = torch.stack(rows), self._part("walks")
        logs = ((x + 1e-280).log() for x in (values.sum(0), own))
        require_agreement(self.run.model, "The walk sum by length", next(logs), next(logs))
        axes: dict[str, Any] = {"length": [*range(len(gates)), "longer"], "vertex": self.run.names}
        return Labelled("Walk sum by length", values, axes)

    @cached_property
    def walks(self) -> list[Walk]:
        """The heaviest walks that end at the target, heaviest first."""
        end = self.run.slot(self.target)
        found = heaviest_walks(self.source.values.cpu(), self.gates.values.cpu(), end, self.top_k)
        return [Walk(tuple(self.run.names[slot] for slot in walk), w) for walk, w in found]

    @property
    def remainder(self) -> float:
        """The weight of all other walks."""
        return self.total - sum(walk.weight for walk in self.walks)

    @cached_property
    def gate_effects(self) -> Labelled:
        """`[u, v]`: the change in the target's lead over its rival if that gate is closed."""
        run, layer = self.run, self.run.model.blocks[0]
        if sites := set(hooked_sites(run.model)) - {*HOOKS[:2], HOOKS[3]}:
            raise UnsupportedError(f"Gate effects cannot follow the hook at {sites.pop()}.")
        pair = [run.slot(self.target), run.slot(self.versus)]
        z, now = (self.cache[name][pair] for name in (HOOKS[0], HOOKS[-1]))

        def lead(sums: Float[Tensor, "case 2"]) -> Float[Tensor, " case"]:
            walks, state = now.repeat(1, len(sums), 1, 1), z.expand(1, len(sums), -1, -1)
            walks[..., self.channel] = sums
            logits = run.model.read_out(layer.absorb(state, layer.norm(state), layer.read(walks)))[
                0
            ]
            return logits[:, 0] - logits[:, 1]

        with inspecting(run.model):
            sums = after_closing(layer, self._part("raw_gates"), self.source.values, pair)
            leads = torch.cat([lead(some) for some in sums.flatten(0, 1).split(chunk_rows(256))])
        effects = leads.view(len(sums), -1) - (run.logits[pair[0]] - run.logits[pair[1]])
        title = f"Change in the lead of {self.target} over {self.versus} from closing a gate"
        return Labelled(title, effects, self.gates.axes)

    def gate_statistics(self) -> pd.DataFrame:
        """The capped gates of every channel, on reversed edges, forward edges and other pairs."""
        gates = self.cache[HOOKS[2]].cpu()
        edges = torch.zeros(gates.shape[:2], dtype=torch.bool)
        slots = {name: slot for slot, name in enumerate(self.run.names)}
        edges[tuple(torch.tensor([[slots[u], slots[v]] for u, v in self.question.edges]).T)] = True
        kinds = {"reversed edges": edges.T, "forward edges": edges, "non-edges": ~(edges | edges.T)}
        rows = [
            (channel, kind, *map(float, (x.median(), x.min(), x.max())))
            for channel in range(gates.shape[2])
            for kind, pairs in kinds.items()
            if len(x := gates[..., channel][pairs])
        ]
        return pd.DataFrame(rows, columns=["channel", "pairs", "median", "least", "greatest"])

    def summary(self) -> str:
        return (
            f"Channel {self.channel} gives {self.target} a walk sum of {self.total:.3g}. Its rival "
            f"is {self.versus}."
        )

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (" → ".join(map(str, w.vertices)), len(w.vertices) - 1, w.weight) for w in self.walks
        ]
        rows.append(("remainder", -1, self.remainder))
        return pd.DataFrame(rows, columns=["walk", "length", "weight"]).replace(
            {"length": {-1: None}}
        )

    def preview(self) -> pd.DataFrame:
        return self.to_frame().replace(
            {"walk": r"^(.{25,}?→).{5,}(→.{25,})$"}, {"walk": r"\1 … \2"}, regex=True
        )


def walk_attribution(
    model: Model,
    question: Any,
    *,
    target: Hashable = None,
    versus: Hashable = None,
    channel: int | None = None,
    top_k: int = 5,
) -> WalkAttribution:
    """Open up a propagator's answer. Each part of the result is computed when first read.

    >>> import interp
    >>> found = walk_attribution(interp.HandSetPropagator(), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> found.walks[0].vertices
    (4, 3, 2)

    `target` and `versus` default to the best right answer and the best wrong one. The default
    channel is the one where log X favours the target most over the wrong children.
    """
    require_count("top_k", top_k)
    PairRun(model, question)
    if len(model.blocks) != 1 or not isinstance(model.blocks[0], PropagatorLayer):
        raise UnsupportedError("Walks are for a one-layer propagator. Try witness_tree.")
    run = PairRun(in_float64(model), question)
    cache = run.record(HOOKS, one_row=not hooked_sites(model))
    for name in (HOOKS[0], *HOOKS[3:]):
        cache[name] = cache[name][run.current % len(cache[name])].clone()
    ours, rival = run.contest(target, versus)
    logs = (cache[HOOKS[-1]] + model.blocks[0].floor).log()
    wrong = set(run.question.children) - {*run.question.answers, run.names[ours]}
    leads = logs[ours] - logs[[*map(run.slot, wrong)] or [rival]].amax(0)
    chosen = (
        int(leads.argmax())
        if channel is None
        else find_label("channel", channel, range(len(leads)))
    )
    return WalkAttribution(run, cache, chosen, run.names[ours], run.names[rival], top_k)
