"""Pair models whose circuits are known, as ground truth for the analysis tools.

They run the trained models' layers and hooks on an unnormalised state that is built straight from
the question's edges. A logit is positive exactly where the model finds an answer.
"""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.pair.layers import (
    PairLayer,
    Present,
    PropagatorLayer,
    Rows,
    State,
    SummedLayer,
)
from interp.models.pair.model import PairConfig, PairModel
from interp.models.pair.start import Slots
from interp.tasks.search import layout

REACH, REACHED_BY, EDGE, GOAL, FOUND = range(5)
"""The state's channels. At the start: u→v or u = v; its transpose; u→v; v is the goal; zero."""


class _GraphStart(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.one = nn.Parameter(torch.ones(()))

    def forward(self, toks: Int[Tensor, "batch pos"], slots: Slots) -> State:
        (batch, n), slot = slots.names.shape, slots.of_token
        z = self.one.new_zeros(batch, n, n, 5)
        row, at = (toks == slots.size + layout.EDGE).nonzero(as_tuple=True)
        z[row, slot[row, at + 1], slot[row, at + 2], EDGE] = 1
        z[..., REACH] = z[..., EDGE].maximum(torch.eye(n, device=toks.device))
        z[..., REACHED_BY] = z[..., REACH].mT
        row, at = (toks == slots.size + layout.QUERY).nonzero(as_tuple=True)
        z[row, :, slot[row, at + 2], GOAL] = 1
        return z * self.one


def _zeroed(layer: PairLayer) -> None:
    for weight in layer.parameters():
        weight.zero_()


class _DoublingLayer(SummedLayer):
    """Squares both reachability relations, carries the goal back along one, and clips to 1."""

    normalises = False

    @torch.no_grad()
    def __init__(self, last: bool) -> None:
        super().__init__(5, 4, torch.Generator())
        _zeroed(self)
        self.f1b = nn.Parameter(torch.tensor([-1.0, -1.0, -1.0, 0.0]))
        for unit, (channel, right) in enumerate(
            [(REACH, REACH), (REACHED_BY, REACHED_BY), (GOAL, REACHED_BY)]
        ):
            self.a[channel, channel], self.b[right, channel] = 2, 1  # The output gate is ½.
            self.f1[channel, unit], self.f2[unit, channel] = 1, -1
        if last:
            veto = layout.MAX_VERTICES + 1  # More than the goal channel can hold before its clip.
            self.f1[GOAL, 3], self.f1[EDGE, 3], self.f1b[3], self.f2[3, FOUND] = 1, veto, -veto, 1

    def finish(self, total: Rows, present: Present) -> Rows:
        return total

    def activate(self, x: Float[Tensor, "*pair d_mlp"]) -> Float[Tensor, "*pair d_mlp"]:
        return (x + self.f1b).relu()


class _BackwardWalkLayer(PropagatorLayer):
    """Gates open on reversed edges only, and the source sits on the goal."""

    normalises = False
    floor = 1e-300

    @torch.no_grad()
    def __init__(self) -> None:
        super().__init__(5, 1, torch.Generator(), channels=1)
        _zeroed(self)
        self.pg[REACHED_BY], self.pg[REACH], self.ps[GOAL] = 2000, -2000, 2000
        self.pgb[0] = self.psb[0] = -1000
        self.po[0, FOUND] = 2


class HandSetDepthLaw(PairModel):
    """Finds the children that reach the goal within 2^layers − 1 edges, and no others.

    >>> chain = "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1"
    >>> [HandSetDepthLaw(layers)(chain)[0, 2].item() > 0 for layers in (1, 2)]
    [False, True]
    """

    constant = -0.5

    def __init__(self, layers: int) -> None:
        super().__init__(PairConfig("sum", layers, d_state=5, d_mlp=4), torch.Generator())
        self.w = nn.Parameter(torch.eye(5)[FOUND].clone())

    def build(self, generator: torch.Generator | None) -> tuple[nn.Module, Sequence[PairLayer]]:
        layers = range(self.cfg.layers)
        return _GraphStart(), [_DoublingLayer(layer == layers[-1]) for layer in layers]


class HandSetPropagator(PairModel):
    """Walks backward from the goal on an acyclic graph, in float64, and reads only children."""

    constant = -math.log(_BackwardWalkLayer.floor) - 1001

    def __init__(self) -> None:
        config = PairConfig("propagator", d_state=5, d_mlp=1, channels=1)
        super().__init__(config, torch.Generator())
        self.w = nn.Parameter(torch.eye(5)[FOUND] + 1000 * torch.eye(5)[EDGE])
        self.double()

    def build(self, generator: torch.Generator | None) -> tuple[nn.Module, Sequence[PairLayer]]:
        return _GraphStart(), [_BackwardWalkLayer()]
