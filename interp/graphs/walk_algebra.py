"""Calculations on one channel of a propagator: its heaviest walks, and closing its gates."""

import heapq

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.models.pair.layers import PropagatorLayer, sum_walks

CANCELLED = 1e-9
"""If closing a gate leaves less than this share of a walk sum, rounding swamps the update."""


def heaviest_walks(
    source: Float[Tensor, " u"], gates: Float[Tensor, "u v"], end: int, count: int
) -> list[tuple[list[int], float]]:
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


def after_closing(
    layer: PropagatorLayer, raw: Float[Tensor, "u v"], source: Float[Tensor, " u"], pair: list[int]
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
