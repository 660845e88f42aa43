"""The two steps of attention: where each head looks, and what it fetches from there.

Both go one head at a time, which needs no transposed copies and is faster on short inputs. Leading
axes broadcast, so work that copies of an input have in common is done once.
"""

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.models.transformer.folded import Layer


def attention_pattern(
    layer: Layer,
    q: Float[Tensor, "*#batch query head d_head"],
    k: Float[Tensor, "*#batch key _key_head d_head"],
    penalty: Float[Tensor, "_batch key query"],
) -> Float[Tensor, "*#batch head query key"]:
    """softmax(q · k / scale + penalty) over the keys, which have already been rotated."""
    batch = _common_batch(q, k)
    queries = _by_head(q, batch)
    keys = _by_head(k, batch)
    if len(penalty) > 1:  # Each input has its own mask, which each copy of it needs too.
        penalty = penalty.repeat(batch.numel() // len(penalty), 1, 1)
    scores = [
        torch.baddbmm(
            penalty, keys[layer.key_head_of(head)], own.mT, alpha=1 / layer.attention_scale
        )
        for head, own in enumerate(queries)
    ]
    # The keys go first, because a softmax along a short last axis is several times slower.
    by_key = torch.stack([each.transpose(0, 1) for each in scores], dim=1).softmax(dim=0)
    pattern = rearrange(by_key, "key head batch query -> batch head query key")
    return pattern.view(*batch, *pattern.shape[1:])


def mix_values(
    pattern: Float[Tensor, "*#batch head query key"],
    v: Float[Tensor, "*#batch key _key_head d_head"],
) -> Float[Tensor, "*#batch query head d_head"]:
    """`z`: each head's mean of the values, weighted by its attention."""
    batch = _common_batch(pattern, v)
    patterns = _as_one_batch(pattern, batch).unbind(dim=1)
    values = _by_head(v, batch)
    users = len(patterns) // len(values)
    mixed = [torch.bmm(own, values[head // users]) for head, own in enumerate(patterns)]
    z = torch.stack(mixed, dim=-2)
    return z.view(*batch, *z.shape[1:])


def largest_score(layer: Layer, q: Tensor, k: Tensor) -> float:
    """A bound on the scores between queries and keys [..., d_head], and on their terms."""
    longest = q.float().norm(dim=-1).max() * k.float().norm(dim=-1).max()
    return float(longest) / layer.attention_scale


def _common_batch(first: Tensor, second: Tensor) -> torch.Size:
    """What the axes before their last three broadcast to."""
    return torch.Size(map(max, first.shape[:-3], second.shape[:-3]))


def _as_one_batch(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand(*batch, *x.shape[-3:]).reshape(-1, *x.shape[-3:])


def _by_head(x: Tensor, batch: torch.Size) -> tuple[Tensor, ...]:
    """From [..., pos, head, d_head] to a [batch, pos, d_head] for each head."""
    return _as_one_batch(x, batch).unbind(dim=-2)
