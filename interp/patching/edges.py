"""Patching single edges, and whole paths."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from interp.errors import InputError, LabelError
from interp.legacy.records import on_task
from interp.legacy.running import inspecting
from interp.models.transformer.versions import Model
from interp.patching.effects import CHECKED_CELLS, Effects, sweep
from interp.patching.metrics import (
    Measure,
    Metric,
    MetricOptions,
    make_metric,
    task_option,
)
from interp.patching.rerun import aligned, chunks_of, gradients
from interp.patching.wired_runs import WiredRun
from interp.patching.wiring import Wiring
from interp.results import plain_label
from interp.tasks.batch import Batch


class WiredChunk(NamedTuple):
    """Inputs that are measured together: one run for each length among them."""

    wiring: Wiring
    runs: list[WiredRun]
    measure: Measure

    @property
    def most_copies(self) -> int:
        return min(wired.run.most_copies for wired in self.runs)

    def value(self, weights: Tensor) -> Tensor:
        """The chunk's share of the metric, for each copy's weights on the edges."""
        return self.measure([wired(weights)[0] for wired in self.runs])


def wired_chunks(
    wiring: Wiring, corrupt: Batch, metric: Metric, denoise: bool = False
) -> Iterator[WiredChunk]:
    """The metric's clean inputs and these corrupt ones, a few at a time."""
    for parts in chunks_of(wiring.model, metric):
        runs = []
        for part in parts:
            pair = part.toks, corrupt.toks[part.rows, : part.toks.shape[1]]
            base, donor = reversed(pair) if denoise else pair
            runs.append(WiredRun(wiring, base, donor, part.readout))
        of_clean = [(wired.other if denoise else wired.run).logits for wired in runs]
        yield WiredChunk(wiring, runs, metric.on(parts, of_clean))


def measure_sets(chunk: WiredChunk, sets: Sequence[list[str]]) -> Tensor:
    """The metric with each set of edges patched."""
    step = chunk.most_copies
    batches = (list(sets[first : first + step]) for first in range(0, len(sets), step))
    return torch.cat([chunk.value(chunk.wiring.weights(some)) for some in batches])


def _slopes(chunk: WiredChunk, metric: Metric, share: float) -> Tensor:
    """The metric's derivative for patching each edge, once all are patched by `share`."""
    weights = (share * chunk.wiring.possible[None]).to(chunk.wiring.folded.W_E).requires_grad_()
    with torch.enable_grad():
        (slopes,) = gradients(chunk.value(weights), [weights], metric)
    return slopes[0].T[chunk.wiring.possible.T]


def _prepare(
    model: Model, clean: Any, corrupt: Any, measured: MetricOptions
) -> tuple[Wiring, Batch, Metric]:
    with on_task(model, task_option(measured)):
        batch, other = aligned(model, clean, corrupt)
        return Wiring(model, batch.length), other, make_metric(model, batch, measured)


def patch_edges(
    model: Model,
    clean: Any,
    corrupt: Any,
    edges: Sequence[str] | None = None,
    *,
    denoise: bool = False,
    estimate: bool = False,
    check: int = CHECKED_CELLS,
    **measured: Unpack[MetricOptions],
) -> Effects:
    """The effect of each edge into a query, key, value, MLP or the logits, patched alone.

    >>> import interp
    >>> effects = patch_edges(interp.load_model("first-unique"), "?abac", "?abbc")
    >>> len(effects.values), effects.axes["edge"][9:11]
    (52, ['embed->1.0.q', '0.0->1.0.q'])

    `edges` names the edges to patch, by default all. The other arguments are those of `patch`.
    """
    wiring, other, metric = _prepare(model, clean, corrupt, measured)
    asked = [edges] if isinstance(edges, str) else edges
    labels = [*wiring.edges] if asked is None else [e for name in asked for e in wiring.find(name)]
    if not labels:
        raise InputError("edges is empty. Leave it out to patch every edge.")

    def exact(wanted: Tensor) -> tuple[float, Tensor]:
        parts, singles = [], [labels[i] for i in wanted.tolist()]
        for chunk in wired_chunks(wiring, other, metric, denoise):
            # Edges into one reader share a run. On a few inputs, so do those into a layer's heads.
            few = chunk.most_copies >= 12 * wiring.folded.n_heads
            places = [wiring.edges[edge][1] for edge in singles]
            keys = [(wiring.upstream[r], wiring.readers[r][-1]) if few else r for r in places]
            by_reader = itertools.groupby(singles, key=dict(zip(singles, keys, strict=True)).get)
            groups: list[list[list[str]]] = [[[]], *([[e] for e in some] for _, some in by_reader)]
            parts.append(torch.cat([measure_sets(chunk, group) for group in groups]))
        total = torch.stack(parts).sum(0)
        return float(total[0]), total[1:] - total[0]

    def first_order(share: float) -> Tensor:
        chunks = wired_chunks(wiring, other, metric, denoise)
        slopes = torch.stack([_slopes(chunk, metric, share) for chunk in chunks]).sum(0)
        place = {edge: index for index, edge in enumerate(wiring.edges)}
        return slopes[[place[edge] for edge in labels]]

    with inspecting(model):
        title = f"Change in {metric.name} from patching each edge"
        found = sweep(
            title, metric, {"edge": labels}, exact, first_order if estimate else None, check
        )
    return EdgeEffects(**vars(found), wiring=wiring)


@dataclass(frozen=True, repr=False, eq=False)
class EdgeEffects(Effects):
    """`effects["0.1->1.2.k"]`. An edge that cannot exist is an error, and never a zero."""

    wiring: Wiring

    def __getitem__(self, label: Any) -> Tensor:
        if len(self.wiring.find(label)) > 1:
            raise LabelError(f"Add .q, .k or .v to {label!r}, or use patch_path for all three.")
        return super().__getitem__(label)


def patch_path(
    model: Model,
    clean: Any,
    corrupt: Any,
    paths: str | Sequence[str],
    *,
    denoise: bool = False,
    **measured: Unpack[MetricOptions],
) -> Effects:
    """Let the corrupt input through along each path alone, such as `0.1->1.2.k->logits`.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> patch_path(model, "?abac", "?abbc", ["0.1->1.2", "embed->0.1.k->1.2.v"]).values.shape
    torch.Size([2])

    Each hop passes on only the change that the hop before it made. After the last hop, the change
    spreads freely.
    """
    wiring, other, metric = _prepare(model, clean, corrupt, measured)
    paths = [paths] if isinstance(paths, str) else list(paths)
    routes: list[list[list[str]]] = [[[]]]  # The first patches nothing.
    routes += [_hops(wiring, path) for path in paths]
    with inspecting(model):
        chunks = wired_chunks(wiring, other, metric, denoise)
        parts = [torch.cat([_follow(chunk, route) for route in routes]) for chunk in chunks]
    total = torch.stack(parts).sum(0)
    title = f"Change in {metric.name} from patching each path"
    changes, averaged = total[1:] - total[0], metric.averaged.description
    return Effects(title, changes, {"path": paths}, float(total[0]), averaged, None)


def _hops(wiring: Wiring, path: str) -> list[list[str]]:
    """The edges of each hop of a path."""
    stops = plain_label(path).split("->")
    if len(stops) < 2:
        return [wiring.find(path)]
    return [
        [edge for writer in wiring.writers_of(here) for edge in wiring.find(f"{writer}->{there}")]
        for here, there in itertools.pairwise(stops)
    ]


def _follow(chunk: WiredChunk, route: list[list[str]]) -> Tensor:
    """The metric once each hop has passed on the change that the hop before it made."""
    wiring = chunk.wiring
    for wired in chunk.runs:
        wired.donate(wired.corrupt)
        for hop, following in itertools.pairwise(route):
            writer = wiring.edges[following[0]][0]
            hook = next(h for h, some in wiring.written.items() if some.start <= writer < some.stop)
            wired.donate(wired(wiring.weights([hop]), keep=hook)[1])
    return measure_sets(chunk, route[-1:])
