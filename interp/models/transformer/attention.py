"""The two steps of attention: where each head looks, and what it fetches from there.

Both go one head at a time, which needs no transposed copies and stays in the CPU's cache. Leading
axes broadcast (`*#batch`), so work that copies of an input have in common is done once.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.transformer.folded import Layer

Pattern = Float[Tensor, "... query key"]
"""One head's attention."""


def attention_patterns(
    layer: Layer,
    q: Float[Tensor, "*#batch query head d_head"],
    k: Float[Tensor, "*#batch key _key_head d_head"],
    penalty: Float[Tensor, "_batch query key"],
) -> list[Pattern]:
    """Each head's softmax(q · k / scale + penalty).

    The penalty is the mask: −∞ where a key is hidden, and else 0. Any rotation has been applied.
    """
    batch = _common_batch(q.shape[:-3], k.shape[:-3])
    keys = _by_head(k, batch)
    if len(penalty) > 1:  # Each input has its own mask, which each copy of it needs too.
        penalty = penalty.repeat(batch.numel() // len(penalty), 1, 1)
    patterns = []
    for head, queries in enumerate(_by_head(q, batch)):
        own_keys = keys[layer.key_head_of(head)]
        scores = torch.baddbmm(penalty, queries, own_keys.mT, alpha=1 / layer.attention_scale)
        patterns.append(scores.softmax(-1).view(*batch, *scores.shape[1:]))
    return patterns


def mix_values(
    patterns: Sequence[Pattern], v: Float[Tensor, "... key _key_head d_head"]
) -> Float[Tensor, "... query head d_head"]:
    """`z`: each head's mean of the values, weighted by its attention."""
    values = v.unbind(dim=-2)
    group = len(patterns) // len(values)  # This many heads in a row share one set of values.
    mixed = [pattern @ values[head // group] for head, pattern in enumerate(patterns)]
    return torch.stack(mixed, dim=-2)


def stack_heads(patterns: Sequence[Pattern]) -> Float[Tensor, "... head query key"]:
    """The patterns as TransformerLens shows them."""
    return torch.stack([*patterns], dim=-3)


def each_head(stacked: Float[Tensor, "... head query key"]) -> list[Pattern]:
    """The reverse of `stack_heads`."""
    return list(stacked.unbind(dim=-3))


def largest_score(layer: Layer, q: Tensor, k: Tensor) -> float:
    """A bound on the scores between queries and keys [..., d_head], and on their terms."""
    longest = q.float().norm(dim=-1).max() * k.float().norm(dim=-1).max()
    return float(longest) / layer.attention_scale


def _common_batch(first: torch.Size, second: torch.Size) -> torch.Size:
    return torch.Size(map(max, first, second, strict=True))


def _by_head(x: Float[Tensor, "... pos head d_head"], batch: torch.Size) -> tuple[Tensor, ...]:
    """A `[batch, pos, d_head]` for each head, with the leading axes broadcast and made one."""
    own = x.shape[-3:]
    return x.expand(*batch, *own).reshape(-1, *own).unbind(dim=-2)
