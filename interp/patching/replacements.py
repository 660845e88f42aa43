"""What an ablation puts in an activation's place."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.errors import InputError
from interp.legacy.running import rows_per_chunk, run_cached, widened
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.tasks.batch import Batch

Replacements = dict[str, Tensor]
"""For each hook, a value without a batch axis, for the longest input."""


def mean_activations(model: Model, batch: Batch, names: Sequence[str]) -> Replacements:
    """At each position, the mean over the inputs that reach it. In a pair model, over all pairs."""
    is_pair = isinstance(model, PairModel)
    sums: Replacements = {}
    counts: Replacements = {}
    for chunk in batch.chunks(lambda toks: 1 if is_pair else rows_per_chunk(model, toks)):
        for name, activation in run_cached(model, chunk.toks, names)[1].items():
            activation = widened(activation)
            total = (activation.mean((1, 2)) if is_pair else activation).sum(0)
            sums[name] = _add(sums.get(name), total)
            counts[name] = _add(counts.get(name), torch.full_like(total, len(activation)))
    # A pattern's mean is over the inputs that have its query, so that each row still sums to 1.
    return {name: total / counts[name][..., :1] for name, total in sums.items()}


def _add(earlier: Tensor | None, new: Tensor) -> Tensor:
    """Chunks come shortest first, so the earlier sum may have to grow."""
    if earlier is None:
        return new
    growth = [new.shape[axis] - earlier.shape[axis] for axis in reversed(range(new.ndim))]
    return F.pad(earlier, [side for extra in growth for side in (0, extra)]) + new


def fitted(replacement: Tensor, like: Tensor) -> Tensor:
    """A replacement cut to the length of an activation, and given its shape."""
    sizes = like.shape[like.ndim - replacement.ndim :]
    return replacement[tuple(map(slice, sizes))].to(like).expand_as(like)


def resampled(batch: Batch, pool: Batch, seed: int) -> Batch:
    """For each input, a random one of its length from `pool`; another, if that is the batch."""
    generator = torch.Generator().manual_seed(seed)
    toks = torch.zeros_like(batch.toks)
    for chunk in batch.chunks():
        candidates = pool.toks[pool.lengths == chunk.length, : chunk.length]
        if len(candidates) < (2 if pool is batch else 1):
            row = int(torch.arange(len(batch))[chunk.rows][0])
            raise InputError(
                f"Resampling input {row} needs others of its {chunk.length} tokens, passed as "
                "reference=."
            )
        order = torch.randperm(len(candidates), generator=generator)
        following = torch.empty_like(order).scatter_(0, order, order.roll(1))
        picks = following[torch.arange(len(chunk.toks)) % len(candidates)]
        toks[chunk.rows, : chunk.length] = candidates[picks]
    return Batch(toks, batch.lengths)
