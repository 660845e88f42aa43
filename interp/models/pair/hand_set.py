"""Pair models whose circuits are known, as ground truth for the analysis tools.

They run the trained models' layers and hooks on an unnormalised state that is built straight from
the question's edges. A logit is positive exactly where the model finds an answer.
"""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.pair.channels import Rows, State
from interp.models.pair.layers import PairLayer, Present, PropagatorLayer, SummedLayer
from interp.models.pair.model import PairConfig, PairModel
from interp.models.pair.start import Slots
from interp.tasks.search import layout

# The channels of the state at (u, v), and what each holds at the start
REACH = 0  # u → v is an edge, or u is v
REACHED_BY = 1  # The same for v → u
EDGE = 2  # u → v is an edge
GOAL = 3  # v is the goal
FOUND = 4  # Nothing: the last layer writes its answer here
N_CHANNELS = 5

UNDO_GATE = 2
"""A layer's output gate is σ(0) = ½, so whatever passes through it is doubled first."""
SATURATED = 1000
"""A sigmoid is exactly 1 here, and exactly 0 at minus this."""
CHILD_BONUS = 1000
"""More than the whole range of log X, so that only a child's logit can be positive."""

DOUBLED = ((REACH, REACH), (REACHED_BY, REACHED_BY), (GOAL, REACHED_BY))
"""For each (left, right), a doubling layer adds Σ_k left[u, k] right[k, v] to the left channel."""
ANSWER_NEURON = len(DOUBLED)
"""The neurons before it each clip one of those channels."""
N_NEURONS = ANSWER_NEURON + 1


class _GraphStart(nn.Module):
    """Reads the edges and the goal off the tokens, into the channels above."""

    def __init__(self) -> None:
        super().__init__()
        self.one = nn.Parameter(torch.ones(()))  # It gives the state a dtype and a gradient.

    def forward(self, toks: Int[Tensor, "batch pos"], slots: Slots) -> State:
        slot = slots.of_token
        z = self.one.new_zeros(len(toks), slots.n, slots.n, N_CHANNELS)

        row, marker = (toks == slots.size + layout.EDGE).nonzero(as_tuple=True)  # E u v
        z[row, slot[row, marker + 1], slot[row, marker + 2], EDGE] = 1
        z[..., REACH] = z[..., EDGE].maximum(torch.eye(slots.n, device=toks.device))
        z[..., REACHED_BY] = z[..., REACH].mT

        row, marker = (toks == slots.size + layout.QUERY).nonzero(as_tuple=True)  # Q start goal
        z[row, :, slot[row, marker + 2], GOAL] = 1
        return z * self.one


def _set_to_zero(layer: PairLayer) -> None:
    for weight in layer.parameters():
        weight.zero_()


def _along(channel: int) -> Float[Tensor, " d"]:
    """The direction that reads one channel."""
    return torch.eye(N_CHANNELS)[channel].clone()


class _DoublingLayer(SummedLayer):
    """Squares both reachability relations, carries the goal back along one, and clips to 1."""

    normalises = False

    @torch.no_grad()
    def __init__(self, last: bool) -> None:
        super().__init__(N_CHANNELS, N_NEURONS, torch.Generator())
        _set_to_zero(self)
        self.f1b = nn.Parameter(torch.zeros(N_NEURONS))
        for neuron, (left, right) in enumerate(DOUBLED):
            self.a[left, left] = UNDO_GATE
            self.b[right, left] = 1
            self._clip(left, neuron)
        if last:
            self._answer()

    def _clip(self, channel: int, neuron: int) -> None:
        """x − relu(x − 1) is the lesser of x and 1."""
        self.f1[channel, neuron] = 1
        self.f1b[neuron] = -1
        self.f2[neuron, channel] = -1

    def _answer(self) -> None:
        """FOUND = relu(GOAL + veto × (EDGE − 1)): v leads to the goal, and is a child of u."""
        veto = layout.MAX_VERTICES + 1  # More than the goal channel can hold before its clip.
        self.f1[GOAL, ANSWER_NEURON] = 1
        self.f1[EDGE, ANSWER_NEURON] = veto
        self.f1b[ANSWER_NEURON] = -veto
        self.f2[ANSWER_NEURON, FOUND] = 1

    def finish(self, total: Rows, present: Present) -> Rows:
        return total

    def activate(self, x: Float[Tensor, "*pair d_mlp"]) -> Float[Tensor, "*pair d_mlp"]:
        return (x + self.f1b).relu()


class _BackwardWalkLayer(PropagatorLayer):
    """Gates open on reversed edges only, the source sits on the goal, and FOUND gets log X."""

    normalises = False
    floor = 1e-300

    @torch.no_grad()
    def __init__(self) -> None:
        super().__init__(N_CHANNELS, d_mlp=1, generator=torch.Generator(), channels=1)
        _set_to_zero(self)
        self.pgb[0] = -SATURATED
        self.pg[REACHED_BY] = 2 * SATURATED
        self.pg[REACH] = -2 * SATURATED  # Closes (u, u), which is in both relations.
        self.psb[0] = -SATURATED
        self.ps[GOAL] = 2 * SATURATED
        self.po[0, FOUND] = UNDO_GATE


class HandSetDepthLaw(PairModel):
    """A pair model with weights set by hand, in which each layer doubles the length of its paths.

    It finds the children that reach the goal within 2^layers − 1 edges, and no others.

    >>> chain = "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1"
    >>> [HandSetDepthLaw(layers)(chain)[0, 2].item() > 0 for layers in (1, 2)]
    [False, True]

    Args:
        layers: How many layers.
    """

    constant = -0.5
    """FOUND is 0, or else at least 1."""

    def __init__(self, layers: int) -> None:
        config = PairConfig("sum", layers, d_state=N_CHANNELS, d_mlp=N_NEURONS)
        super().__init__(config, torch.Generator())
        self.w = nn.Parameter(_along(FOUND))

    def build_start(self, generator: torch.Generator | None) -> nn.Module:
        return _GraphStart()

    def build_blocks(self, generator: torch.Generator | None) -> Sequence[PairLayer]:
        earlier = [_DoublingLayer(last=False) for _ in range(self.cfg.layers - 1)]
        return [*earlier, _DoublingLayer(last=True)]


class HandSetPropagator(PairModel):
    """A propagator with weights set by hand, which walks backward from the goal.

    On an acyclic graph it finds the children that reach the goal. It works in float64.

    >>> logits = HandSetPropagator()("E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> (logits[0] > 0).nonzero().item()
    2
    """

    constant = -math.log(_BackwardWalkLayer.floor) - (CHILD_BONUS + 1)
    """A child at which no walk arrives gets a logit of −1."""

    def __init__(self) -> None:
        config = PairConfig("propagator", d_state=N_CHANNELS, d_mlp=1, channels=1)
        super().__init__(config, torch.Generator())
        self.w = nn.Parameter(_along(FOUND) + CHILD_BONUS * _along(EDGE))
        self.double()

    def build_start(self, generator: torch.Generator | None) -> nn.Module:
        return _GraphStart()

    def build_blocks(self, generator: torch.Generator | None) -> Sequence[PairLayer]:
        return [_BackwardWalkLayer()]
