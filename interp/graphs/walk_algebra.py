"""Calculations on one channel of a propagator: its heaviest walks, and closing its gates.

A walk's weight is the source at its first vertex times the gate of each of its steps. With the
source S and the gates G, the weights of all walks that end at each vertex add up to S (I − G)⁻¹.
"""

import heapq
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.models.pair.layers import PropagatorLayer, sum_walks

CANCELLED = 1e-9
"""If closing a gate leaves less than this share of a walk sum, rounding swamps the update."""

Source = Float[Tensor, " n"]
Gates = Float[Tensor, "n n"]


def walk_sums(source: Float[Tensor, "*rows n"], gates: Gates) -> Float[Tensor, "*rows n"]:
    """S (I − G)⁻¹, for one source or for several."""
    rows = rearrange(torch.atleast_2d(source), "rows v -> 1 rows v 1")
    return sum_walks(rows, rearrange(gates, "u v -> 1 u v 1")).reshape(source.shape)


def sums_by_length(source: Source, gates: Gates) -> Float[Tensor, "n+1 n"]:
    """S Gᵐ for each length m below n, and then all longer walks together."""
    rows = []
    of_this_length = source
    for _ in range(len(source)):
        rows.append(of_this_length)
        of_this_length = of_this_length @ gates
    return torch.stack([*rows, walk_sums(of_this_length, gates)])


# The heaviest walks


class _Beginning(NamedTuple):
    """The first steps of a walk. The least of these in sorted order is the one to go on with.

    Attributes:
        loss: The log weight by which its best ending falls short of the heaviest walk.
        minus_steps: Of equally good beginnings, this puts the longest first.
        slots: Where it has been.
    """

    loss: float
    minus_steps: int
    slots: list[int]


def heaviest_walks(
    source: Source, gates: Gates, end: int, count: int
) -> list[tuple[list[int], float]]:
    """The slots and the weight of the `count` heaviest walks to `end`, heaviest first.

    This is A* search. The best way on from each vertex is known exactly, so whole walks leave the
    queue in order of weight.

    >>> gates = torch.tensor([[0, 0.5, 0.125], [0, 0, 0.5], [0, 0, 0]])
    >>> [slots for slots, _ in heaviest_walks(torch.tensor([1.0, 0, 0]), gates, end=2, count=5)]
    [[0, 1, 2], [0, 2]]
    """
    outside = len(source)
    steps = _log_steps(source, gates, end)
    # For each vertex, its best few steps, and the log weight of the best way on through each.
    prospects, choices = (steps + _best_way_on(steps)).topk(min(count, len(steps)))

    queue = [_Beginning(0.0, 0, [outside])]
    found: list[tuple[list[int], float]] = []
    while queue and len(found) < count:
        loss, _, slots = heapq.heappop(queue)
        here = slots[-1]
        if len(slots) > 1 and here == outside:
            weight = steps[slots[:-1], slots[1:]].sum().exp()
            found.append((slots[1:-1], float(weight)))
            continue
        from_here = prospects[here].tolist()
        for prospect, choice in zip(from_here, choices[here].tolist(), strict=True):
            if prospect > -torch.inf:
                shortfall = from_here[0] - prospect
                heapq.heappush(queue, _Beginning(loss + shortfall, -len(slots), [*slots, choice]))
    return found


def _log_steps(source: Source, gates: Gates, end: int) -> Float[Tensor, "n+1 n+1"]:
    """The log weight of each step, with one more vertex, outside, where walks begin and end."""
    outside = len(source)
    steps = gates.new_full((outside + 1, outside + 1), -torch.inf)
    steps[:outside, :outside] = gates.log()
    steps[outside, :outside] = source.log()
    steps[end, outside] = 0
    return steps


def _best_way_on(steps: Float[Tensor, "place place"]) -> Float[Tensor, " place"]:
    """The log weight of the heaviest way from each vertex to the outside, by Bellman–Ford."""
    outside = len(steps) - 1
    best = steps.new_full((len(steps),), -torch.inf)
    best[outside] = 0
    improved = torch.tensor([outside])
    while len(improved):
        via_improved = (steps[:outside, improved] + best[improved]).amax(1)
        improved = (via_improved > best[:outside]).nonzero().flatten()
        best[improved] = via_improved[improved]
    return best


# Closing a gate


def after_closing(
    layer: PropagatorLayer, raw: Gates, source: Source, ends: list[int]
) -> Float[Tensor, "n n end"]:
    """`[u, v, end]`: the walk sum at each of a few `ends`, if the raw gate (u, v) alone is closed.

    Closing it caps row u afresh, which scales the row's other gates by some α. So that row changes
    by Δ = (α − 1) G[u] − α G[u, v] e_v. For a change to one row, the Sherman–Morrison formula gives
    the new sums from the old ones x, with no new inverse:

        x + x_u r / (1 − r_u),  where r = Δ M and M = (I − G)⁻¹
    """
    gates = _capped(layer, raw)
    M = walk_sums(torch.eye(len(raw)).to(raw), gates)
    GM = gates @ M
    x = source @ M

    row_total = raw.sum(1, keepdim=True)
    alpha = row_total.clamp(min=layer.t0) / (row_total - raw).clamp(min=layer.t0)  # [u, v]
    growth = alpha - 1
    removed = alpha * gates
    # For the gate (u, v), r_w = growth[u, v] GM[u, w] − removed[u, v] M[v, w].
    r_u = growth * GM.diagonal()[:, None] - removed * M.T
    r_ends = growth[..., None] * GM[:, None, ends] - removed[..., None] * M[None, :, ends]
    sums = x[ends] + (x[:, None] / (1 - r_u))[..., None] * r_ends

    is_swamped = sums + layer.floor < CANCELLED * x[ends]
    for u, v in is_swamped.any(-1).nonzero().tolist():
        closed = raw.clone()
        closed[u, v] = 0
        sums[u, v] = walk_sums(source, _capped(layer, closed))[ends]
    return sums.clamp(min=0)


def _capped(layer: PropagatorLayer, raw: Gates) -> Gates:
    as_one_channel = raw[..., None]
    return layer.cap(as_one_channel)[..., 0]
