"""Measuring many interventions, or *cells*: each exactly, or all at once from a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError, require_count
from interp.limits import require_memory
from interp.models.batching import require_rows_alike
from interp.models.family import Family
from interp.models.requests import Part
from interp.patching.effects import Effects
from interp.patching.metrics import Metric
from interp.results import Axes, Labelled

CHECKED_CELLS = 16
EACH_INPUT = "input"
PARTLY = 0.3
"""How far every cell is patched, for a second opinion on the slopes."""
LEAST_COPIES = 4
"""A chunk of inputs leaves room to stack this many copies of it."""
BYTES_PER_CHUNK = 2**26
"""About what a chunk's activations take."""


class Experiment(ABC):
    """A chunk of the inputs, ready to be patched. What it measures is its share of the metric."""

    @abstractmethod
    def exact(self, cells: Int[Tensor, " cell"]) -> tuple[Tensor, Float[Tensor, "cell ..."]]:
        """The unpatched metric, and the change that each cell makes to it."""

    @abstractmethod
    def slopes(self, share: float) -> Tensor:
        """The metric's derivative for patching each cell, once all are patched by `share`."""


class Chunks[Prepared]:
    """The metric's inputs, a few at a time. Each chunk is prepared only when it is reached."""

    def __init__(
        self, family: Family, metric: Metric, prepare: Callable[[list[Part]], Prepared]
    ) -> None:
        chunks = _cut_into_chunks(family, metric)
        self._count = len(chunks)
        # If there is only one chunk, going through them again then costs nothing.
        self._prepared = lru_cache(maxsize=1)(lambda index: prepare(chunks[index]))

    def __iter__(self) -> Iterator[Prepared]:
        return map(self._prepared, range(self._count))


def _cut_into_chunks(family: Family, metric: Metric) -> list[list[Part]]:
    """A chunk has one part, unless the metric has to see all the inputs at once."""
    batch = metric.request.batch

    def most_rows(toks: Tensor) -> int:
        return max(1, family.rows_per_chunk(toks) // LEAST_COPIES)

    if metric.needs_every_input:
        need = BYTES_PER_CHUNK * len(batch) / most_rows(batch.toks)
        remedy = "Pass fewer inputs, or a named metric."
        require_memory("A run for your own metric", need, remedy, batch.toks.device)
        parts = list(metric.request.parts())
        chunks = [parts]
    else:
        parts = list(metric.request.parts(most_rows))
        chunks = [[part] for part in parts]
    if len(parts) > 1:
        require_rows_alike(family, parts[0].toks)
    return chunks


def sweep(
    family: Family,
    metric: Metric,
    prepare: Callable[[list[Part]], Experiment],
    cells: Axes,
    cause: str,
    estimate: bool = False,
    check: int = 0,
) -> Effects:
    """Every cell's effect on the metric.

    Args:
        family: The model.
        metric: What is measured, and on which inputs.
        prepare: Makes the experiment for some of those inputs.
        cells: There is one cell for each combination of these labels.
        cause: What a cell does, for the title.
        estimate: Whether to take every effect from a gradient.
        check: How many of those estimates to compare with the exact effect.
    """
    require_count("check", check, least=0)
    shape = torch.Size(map(len, cells.values()))
    chunks = Chunks(family, metric, prepare)
    checked = None
    with family.inspecting():
        if estimate:
            values, chosen = _estimate(chunks, shape.numel(), check)
            baseline, exact = _exact(chunks, chosen)
            labels = Labelled(cause, values.view(shape), cells).labels_of(chosen)
            both = {"estimate": values[chosen].tolist(), "exact": exact.tolist()}
            checked = pd.DataFrame({**labels, **both})
        else:
            baseline, values = _exact(chunks, torch.arange(shape.numel()))
    title = f"Change in {metric.name} from {cause}"
    return Effects(title, values.view(shape), cells, baseline, metric.averaged.description, checked)


def sweep_each_input(
    family: Family,
    metric: Metric,
    prepare: Callable[[list[Part]], Experiment],
    cells: Axes,
    cause: str,
) -> Effects:
    """As `sweep`, for experiments that measure each input by itself. That is the last axis."""
    axes = {**cells, EACH_INPUT: range(len(metric.request.batch))}
    shape = torch.Size(map(len, axes.values()))
    require_memory("The effect on each input", 8 * shape.numel(), "Sweep fewer cells or inputs.")
    changes = torch.empty(shape[:-1].numel(), shape[-1], dtype=torch.float64)
    baselines = torch.empty_like(changes[0])
    with family.inspecting():
        for parts in _cut_into_chunks(family, metric):
            unpatched, changed = prepare(parts).exact(torch.arange(len(changes)))
            baselines[parts[0].rows] = unpatched.to(baselines)
            changes[:, parts[0].rows] = changed.to(changes)
    title = f"Change in {metric.name} from {cause}"
    baseline = float(baselines.nanmean())
    return Effects(title, changes.view(shape), axes, baseline, metric.averaged.description, None)


def _exact(chunks: Chunks[Experiment], cells: Int[Tensor, " cell"]) -> tuple[float, Tensor]:
    baselines, changes = zip(*(chunk.exact(cells) for chunk in chunks), strict=True)
    return float(torch.stack(baselines).sum()), torch.stack(changes).sum(0)


def _estimate(
    chunks: Chunks[Experiment], n_cells: int, check: int
) -> tuple[Float[Tensor, " cell"], Int[Tensor, " checked"]]:
    """Every cell's slope, and which cells to check: the largest, unless there is room to choose."""
    has_choice = 3 <= check < n_cells
    shares = [0.0, PARTLY] if has_choice else [0.0]
    by_chunk = [torch.stack([chunk.slopes(x).flatten() for x in shares]) for chunk in chunks]
    slopes = torch.stack(by_chunk).sum(0)
    ranked = slopes[0].cpu().abs().argsort(descending=True, stable=True)
    if not has_choice:
        return slopes[0], ranked[:check]
    return slopes[0], _cells_to_check(ranked, (slopes[1] - slopes[0]).abs().cpu(), check)


def _cells_to_check(
    ranked: Int[Tensor, " cell"], unsteadiness: Float[Tensor, " cell"], count: int
) -> Int[Tensor, " checked"]:
    """The largest estimates, the most suspect of the others, and an even spread over the rest.

    A saturated softmax has almost no gradient, so a small estimate can hide the largest effect. Its
    slope then changes a lot as the patch goes in, which is what makes a cell suspect.
    """
    n_spread = max(1, count // 4)
    n_suspect = (count - n_spread) // 2
    largest, others = ranked.tensor_split([count - n_spread - n_suspect])
    suspects = others[unsteadiness[others].topk(n_suspect).indices]
    rest = others[~torch.isin(others, suspects)]
    spread = rest[torch.linspace(len(rest) - 1, 0, n_spread).round().long()]
    return torch.cat([largest, suspects, spread])


def gradients(
    metric: Metric, value: Float[Tensor, " copy"], weights: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Those of a metric's value, or a refusal if they would say nothing."""
    if not (metric.has_gradient and value.requires_grad):
        raise InputError(
            f"The metric {metric.name} has no useful gradient. Try margin or a target."
        )
    return torch.autograd.grad(value.sum(), weights)
