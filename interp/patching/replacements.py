"""What a patch or an ablation puts in an activation's place."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.errors import InputError
from interp.models.family import Family
from interp.models.hooks import Activations
from interp.models.precision import widened
from interp.models.requests import Part
from interp.models.reruns import Rerun
from interp.sites import Site
from interp.tasks.batch import Batch

Donor = Callable[[Rerun, Part], Activations]
"""For the run of one part of the inputs, the activations that are to take the place of its own."""
SiteAxes = Mapping[Site, tuple[str, ...]]


def from_inputs(others: Batch, sites: SiteAxes) -> Donor:
    """Each input gets the activations of the one in the same row of `others`."""
    return lambda run, part: run.adopted(run.family.activations(part.of(others), sites))


def from_constants(values: Activations) -> Donor:
    """Each input gets the same values, which have no batch axis, cut to its length."""

    def fitted(value: Tensor, like: Tensor) -> Tensor:
        sizes = like.shape[like.ndim - value.ndim :]
        return value[tuple(map(slice, sizes))].to(like).expand_as(like)

    return lambda run, part: {site: fitted(x, run.known[site]) for site, x in values.items()}


def mean_activations(family: Family, batch: Batch, sites: SiteAxes) -> Activations:
    """The mean at each position, over the inputs that reach it, and along any private axes."""

    def most_rows(toks: Tensor) -> int:
        return 1 if family.private_axes else family.rows_per_chunk(toks)  # Those differ in size.

    sums: Activations = {}
    counts: Activations = {}
    for chunk in batch.chunks(most_rows):
        for site, activation in family.activations(chunk.toks, sites).items():
            total = widened(activation).sum(0)
            if private := [sites[site].index(axis) for axis in family.private_axes]:
                total = total.mean(private)
            sums[site] = _add(sums.get(site), total)
            counts[site] = _add(counts.get(site), torch.full_like(total, len(activation)))
    # A pattern's mean is over the inputs that have its query, so that each row still sums to 1.
    return {site: total / counts[site][..., :1] for site, total in sums.items()}


def _add(earlier: Tensor | None, new: Tensor) -> Tensor:
    """Chunks come shortest first, so the earlier sum may have to grow."""
    if earlier is None:
        return new
    growth = [new.shape[axis] - earlier.shape[axis] for axis in reversed(range(new.ndim))]
    return F.pad(earlier, [side for extra in growth for side in (0, extra)]) + new


def resampled(batch: Batch, pool: Batch, seed: int) -> Batch:
    """For each input, a random one of its length from `pool`; another, if that is the batch."""
    generator = torch.Generator().manual_seed(seed)
    needed = 2 if pool is batch else 1
    toks = torch.zeros_like(batch.toks)
    for chunk in batch.chunks():
        candidates = pool.toks[pool.lengths == chunk.length, : chunk.length]
        if len(candidates) < needed:
            raise InputError(
                f"Resampling input {int(batch.row_numbers(chunk.rows)[0])} needs others of its "
                f"{chunk.length} tokens, passed as reference=."
            )
        # Each candidate points to another, around one random cycle.
        cycle = torch.randperm(len(candidates), generator=generator)
        following = torch.empty_like(cycle)
        following[cycle] = cycle.roll(1)
        picks = following[torch.arange(len(chunk.toks)) % len(candidates)]
        toks[chunk.rows, : chunk.length] = candidates[picks]
    return Batch(toks, batch.lengths)
