"""Patching single edges, and whole paths."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from interp.circuits.patching.effects import Effects, sweep
from interp.circuits.patching.metrics import Measure, Metric, make_metric
from interp.circuits.patching.rerun import aligned, gradient, row_chunks
from interp.circuits.patching.wiring import WiredRun, Wiring
from interp.errors import InputError, LabelError
from interp.models.running import inspecting
from interp.models.transformer import Model
from interp.results import plain_label

Chunk = tuple[WiredRun, Measure]


def wired_chunks(
    wiring: Wiring, clean: Tensor, corrupt: Tensor, metric: Metric, denoise: bool = False
) -> Iterator[Chunk]:
    base, donor = (corrupt, clean) if denoise else (clean, corrupt)
    WiredRun(wiring, base[:2], donor[:2], metric).check()
    for rows in row_chunks(wiring.model, clean, metric):
        wired = WiredRun(wiring, base[rows], donor[rows], metric)
        yield wired, metric.on(rows, (wired.other if denoise else wired.run).logits)


def measure_sets(chunk: Chunk, sets: Sequence[list[str]]) -> Tensor:
    """The metric with each set of edges patched."""
    wired, measure = chunk
    step = wired.run.most_copies
    batches = (wired.wiring.weights(list(sets[i : i + step])) for i in range(0, len(sets), step))
    return torch.cat([measure(wired(weights)[0]) for weights in batches])


def _slopes(chunk: Chunk, metric: Metric) -> Tensor:
    """The metric's derivative for patching each edge."""
    wired, measure = chunk
    weights = wired.wiring.weights([[]]).requires_grad_()
    with torch.enable_grad():
        return gradient(measure(wired(weights)[0]), weights, metric)[0].T[wired.wiring.possible.T]


def patch_edges(
    model: Model,
    clean: Any,
    corrupt: Any,
    edges: Sequence[str] | None = None,
    *,
    denoise: bool = False,
    estimate: bool = False,
    **metric: Any,
) -> Effects:
    """The effect of each edge into a query, key, value, MLP or the logits, patched alone.

    >>> import interp
    >>> effects = patch_edges(interp.load_model("first-unique"), "?abac", "?abbc")
    >>> len(effects.values), effects.axes["edge"][9:11]
    (52, ['embed->1.0.q', '0.0->1.0.q'])

    The other arguments are those of `patch`.
    """
    clean, corrupt = aligned(model, clean, corrupt)
    wiring, chosen = Wiring(model, clean), make_metric(model, clean, **metric)
    asked = [edges] if isinstance(edges, str) else edges
    labels = [*wiring.edges] if asked is None else [e for name in asked for e in wiring.find(name)]
    if not labels:
        raise InputError("edges is empty. Leave it out to patch every edge.")

    def exact(wanted: Tensor) -> tuple[float, Tensor]:
        parts, singles = [], [labels[i] for i in wanted.tolist()]
        for chunk in wired_chunks(wiring, clean, corrupt, chosen, denoise):
            # Edges into one reader share a run. On a few inputs, so do those into a layer's heads.
            few = chunk[0].run.most_copies >= 12 * wiring.folded.n_heads
            places = [wiring.edges[edge][1] for edge in singles]
            keys = [(wiring.upstream[r], wiring.readers[r][-1]) if few else r for r in places]
            by_reader = itertools.groupby(singles, key=dict(zip(singles, keys, strict=True)).get)
            groups: list[list[list[str]]] = [[[]], *([[e] for e in some] for _, some in by_reader)]
            parts.append(torch.cat([measure_sets(chunk, group) for group in groups]))
        total = torch.stack(parts).sum(0)
        return float(total[0]), total[1:] - total[0]

    def first_order() -> Tensor:
        chunks = wired_chunks(wiring, clean, corrupt, chosen, denoise)
        slopes = torch.stack([_slopes(chunk, chosen) for chunk in chunks]).sum(0)
        place = {edge: index for index, edge in enumerate(wiring.edges)}
        return slopes[[place[edge] for edge in labels]]

    with inspecting(model):
        title = f"Change in {chosen.name} from patching each edge"
        found = sweep(title, {"edge": labels}, exact, first_order if estimate else None)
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
    **metric: Any,
) -> Effects:
    """Let the corrupt input through along each path alone, such as `0.1->1.2.k->logits`.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> patch_path(model, "?abac", "?abbc", ["0.1->1.2", "embed->0.1.k->1.2.v"]).values.shape
    torch.Size([2])

    Each hop passes on only the change that the hop before it made. After the last hop, the change
    spreads freely.
    """
    clean, corrupt = aligned(model, clean, corrupt)
    wiring, chosen = Wiring(model, clean), make_metric(model, clean, **metric)
    paths = [paths] if isinstance(paths, str) else list(paths)
    routes: list[list[list[str]]] = [[[]]]  # The first patches nothing.
    for path in paths:
        stops = plain_label(path).split("->")
        hops = [f"{re.sub(r'[.][qkv]$', '', a)}->{b}" for a, b in itertools.pairwise(stops)]
        routes.append([wiring.find(hop) for hop in hops or [path]])

    def follow(chunk: Chunk, route: list[list[str]]) -> Tensor:
        wired = chunk[0]
        wired.donate(wired.other.cache)
        for hop, following in itertools.pairwise(route):
            writer = wiring.edges[following[0]][0]
            hook = next(h for h, some in wiring.written.items() if some.start <= writer < some.stop)
            wired.donate(wired(wiring.weights([hop]), keep=hook)[1])
        return measure_sets(chunk, route[-1:])

    with inspecting(model):
        chunks = wired_chunks(wiring, clean, corrupt, chosen, denoise)
        parts = [torch.cat([follow(chunk, route) for route in routes]) for chunk in chunks]
    total, title = torch.stack(parts).sum(0), f"Change in {chosen.name} from patching each path"
    return Effects(title, total[1:] - total[0], {"path": paths}, float(total[0]), None)
