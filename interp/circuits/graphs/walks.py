"""The propagator's answer as a sum over walks, and the exact effect of closing each gate."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.circuits.exactness import require_agreement
from interp.circuits.graphs.depth import PairRun
from interp.errors import UnsupportedError, require_count
from interp.limits import chunk_rows
from interp.models.pair_layers import PropagatorLayer, sum_walks
from interp.models.running import hooked_sites, inspecting
from interp.models.transformer import Model, in_float64
from interp.results import Labelled, Result, find_label
from interp.tasks.search.question import Question

HOOKS = ["hook_start", *(f"blocks.0.hook_{x}" for x in ("raw_gates", "gates", "source", "walks"))]
CANCELLED = 1e-9
"""If closing a gate leaves less than this share of a walk sum, rounding swamps the update."""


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
        found = _heaviest(self.source.values.cpu(), self.gates.values.cpu(), end, self.top_k)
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
            sums = _after_closing(layer, self._part("raw_gates"), self.source.values, pair)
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


def _heaviest(source: Tensor, gates: Tensor, end: int, count: int) -> list[tuple[list[int], float]]:
    """Best first, by how much each step loses against the best way on to the end."""
    n = len(source)
    stop = torch.where(torch.arange(n) == end, 0, -torch.inf).to(gates)
    # Row n is the start, whose steps are the source. Column n is stopping, only at the end.
    steps = torch.cat(
        [
            torch.cat([gates.log(), stop[:, None]], 1),
            F.pad(source.log(), (0, 1), value=-torch.inf)[None],
        ]
    )
    best, changed = F.pad(torch.full_like(source, -torch.inf), (0, 1)), torch.tensor([n])
    while len(changed):
        better = (steps[:n, changed] + best[changed]).amax(1).maximum(best[:n])
        changed, best[:n] = (better > best[:n]).nonzero()[:, 0], better
    ahead, choices = (steps + best).topk(min(count, n + 1))
    queue, found = [(0.0, 0, [n])], list[tuple[list[int], float]]()
    while queue and len(found) < count:
        lost, _, walk = heapq.heappop(queue)
        if len(walk) > 1 and walk[-1] == n:
            found.append((walk[1:-1], float(steps[walk[:-1], walk[1:]].sum().exp())))
            continue
        values = ahead[walk[-1]].tolist()
        for value, step in zip(values, choices[walk[-1]].tolist(), strict=True):
            if value > -torch.inf:
                heapq.heappush(queue, (lost + (values[0] - value), -len(walk), [*walk, step]))
    return found


def _after_closing(
    layer: PropagatorLayer, raw: Tensor, source: Tensor, pair: list[int]
) -> Float[Tensor, "u v 2"]:
    """Two walk sums with each gate closed in turn: x + x_u r / (1 − r_u), where r = Δ (I − G)⁻¹.

    Closing (u, v) re-caps row u by a factor α, so Δ = (α − 1) G[u] − α G[u, v] e_v.
    """
    gates, eye = layer.cap(raw[..., None]), torch.eye(len(raw)).to(raw)
    M, gates = sum_walks(eye[None, ..., None], gates[None])[0, ..., 0], gates[..., 0]
    x, GM, total = source @ M, gates @ M, raw.sum(1, keepdim=True)
    alpha = total.clamp(min=layer.t0) / (total - raw).clamp(min=layer.t0)
    r_u = (alpha - 1) * GM.diagonal()[:, None] - alpha * gates * M.T
    r = (alpha - 1)[..., None] * GM[:, None, pair] - (alpha * gates)[..., None] * M[:, pair]
    sums = x[pair] + (x[:, None] / (1 - r_u))[..., None] * r
    lost = sums + layer.floor < CANCELLED * x[pair]
    for u, v in lost.any(-1).nonzero().tolist():
        closed = raw.clone()
        closed[u, v] = 0
        sums[u, v] = sum_walks(
            source[None, None, :, None], layer.cap(closed[None, ..., None])
        ).flatten()[pair]
    return sums.clamp(min=0)
