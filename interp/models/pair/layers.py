"""Layers that update a state for every ordered pair of vertices.

After Mohsenvand, "Attention Is Only as Good as Its Witnesses" (2026). With t = norm(z), each does

    z += σ(t g) ⊙ join(t)
    z += gelu(norm(z) f1) f2

and they differ only in the join, the one step in which pairs read each other, as tokens do in
attention. Weights keep the paper's names. `channels` says how a state lies in memory.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.models.pair.channels import (
    EPS,
    Row,
    Rows,
    State,
    channels_first,
    channels_last,
    mix,
    norm,
    only_row,
)
from interp.models.pair.random_weights import matrix
from interp.models.precision import widened

Present = Bool[Tensor, "batch _n"]
"""Which slots hold a vertex. A small question in a batch of larger ones leaves some empty."""

LARGEST_EXPONENT = 20
"""Keeps an OR join finite where training has made one of its gains negative."""
FIRST_GATE_BIAS = -6.0
FIRST_SOURCE_BIAS = -2.0
"""An untrained propagator has its gates nearly closed, and a weak source."""


class PairLayer(nn.Module, ABC):
    """What the three layers share: the output gate, the MLP and their hooks."""

    normalises = True

    def __init__(self, d: int, d_mlp: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.g = matrix(generator, d, d)
        self.f1 = matrix(generator, d, d_mlp)
        self.f2 = matrix(generator, d_mlp, d)
        self.hook_join = HookPoint()
        self.hook_gate = HookPoint()
        self.hook_update = HookPoint()
        self.hook_mlp_hidden = HookPoint()
        self.hook_mlp_out = HookPoint()
        self.hook_state = HookPoint()

    def forward(self, z: State, present: Present | None = None, row: Row = None) -> Rows:
        """The new state.

        Args:
            z: The state before the layer, `[batch, u, v, channel]`.
            present: Which slots hold a vertex. Default: all.
            row: Make only this u's row of each question. Default: every row.
        """
        if present is None:
            present = z.new_ones(z.shape[:2], dtype=torch.bool)
        t = self.norm(z)
        return self.absorb(only_row(z, row), only_row(t, row), self.join(t, present, row))

    @abstractmethod
    def join(self, t: State, present: Present, row: Row) -> Rows:
        """What each pair learns from the others."""

    def absorb(self, z: Rows, t: Rows, joined: Rows) -> Rows:
        """Everything after the join, which treats each pair on its own."""
        gate = self.hook_gate(mix(t, self.g).sigmoid())
        z = z + self.hook_update(gate * self.hook_join(joined))
        hidden = self.hook_mlp_hidden(self.activate(mix(self.norm(z), self.f1)))
        z = z + self.hook_mlp_out(mix(hidden, self.f2))
        return self.hook_state(z)

    def activate(self, x: Float[Tensor, "*pair d_mlp"]) -> Float[Tensor, "*pair d_mlp"]:
        """The MLP's activation function."""
        return channels_last(F.gelu(channels_first(x), approximate="tanh"))

    def norm(self, z: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
        """What the join, the gate and the MLP read in place of the state itself."""
        return norm(z) if self.normalises else z

    def through_norm(
        self, z: Float[Tensor, " d"], direction: Float[Tensor, " d"]
    ) -> Float[Tensor, " d"]:
        """The direction d for which d · z = direction · norm(z), with the scale of this z."""
        if not self.normalises:
            return direction
        scale = (z.var(correction=0) + EPS).sqrt()
        return (direction - direction.mean()) / scale

    @property
    def is_hooked(self) -> bool:
        """Whether anything is attached to one of its hook points."""
        return any(point._forward_hooks or point._backward_hooks for point in self.children())


class TriangleLayer(PairLayer):
    """A join over middle vertices: Σ_k left[u, k] ⊙ right[k, v]."""

    def __init__(self, d: int = 16, d_mlp: int = 32, generator: torch.Generator | None = None):
        super().__init__(d, d_mlp, generator)
        self.a = matrix(generator, d, d)
        self.b = matrix(generator, d, d)
        self.hook_left = HookPoint()
        self.hook_right = HookPoint()
        self.hook_sum = HookPoint()

    def join(self, t: State, present: Present, row: Row) -> Rows:
        left = self.hook_left(self.squash(mix(only_row(t, row), self.a)))
        right = self.hook_right(self.squash(mix(t, self.b)))
        is_middle = present[:, None]  # [batch, 1, k]
        # [channel, batch, u, k] @ [channel, batch, k, v]
        total = (channels_first(left) * is_middle) @ channels_first(right)
        return self.finish(self.hook_sum(channels_last(total)), present)

    def squash(self, x: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
        """What is done to each factor before they are multiplied."""
        return x

    @abstractmethod
    def finish(self, total: Rows, present: Present) -> Rows:
        """From the sum over middle vertices to the join's result."""


class SummedLayer(TriangleLayer):
    """A layer that joins paths end to end, by adding up the evidence of every middle vertex k.

        join[u, v] = Σ_k (t[u, k] a) ⊙ (t[k, v] b) / √n,  for n vertices

    >>> SummedLayer()(torch.randn(2, 5, 5, 16)).shape
    torch.Size([2, 5, 5, 16])

    Args:
        d: The channels of the state.
        d_mlp: The neurons of the MLP.
        generator: Draws the weights. Default: PyTorch's own.
    """

    def finish(self, total: Rows, present: Present) -> Rows:
        n_vertices = present.sum(1).to(total.dtype)
        return total * n_vertices.rsqrt()[:, None, None, None]


class OrJoinLayer(TriangleLayer):
    """A layer that joins paths end to end, and for which one middle vertex k is enough.

        join[u, v] = (1 − exp(−om ⊙ Σ_k σ(t[u, k] a) ⊙ σ(t[k, v] b))) o

    >>> OrJoinLayer(d=8)(torch.randn(2, 5, 5, 8)).shape
    torch.Size([2, 5, 5, 8])

    Args:
        d: The channels of the state.
        d_mlp: The neurons of the MLP.
        generator: Draws the weights. Default: PyTorch's own.
    """

    def __init__(self, d: int = 16, d_mlp: int = 32, generator: torch.Generator | None = None):
        super().__init__(d, d_mlp, generator)
        self.om = nn.Parameter(torch.ones(d))
        self.o = matrix(generator, d, d)

    def squash(self, x: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
        return x.sigmoid()

    def finish(self, total: Rows, present: Present) -> Rows:
        any_witness = 1 - (total * -self.om).clamp(max=LARGEST_EXPONENT).exp()
        return mix(any_witness, self.o)


class PropagatorLayer(PairLayer):
    """A layer that follows walks of every length at once.

        X = S + S G + S G² + … = S (I − G)⁻¹
        join = [log X, 1 − exp(−X)] po

    The source S = σ(t ps + psb) says where walks begin, and the gate G[u, v], from σ(t pg + pgb),
    how much of a walk goes on from u to v. Each row of G is capped at t₀ < 1, so the sum converges
    on any graph.

    >>> PropagatorLayer()(torch.randn(2, 5, 5, 16)).shape
    torch.Size([2, 5, 5, 16])

    Args:
        d: The channels of the state.
        d_mlp: The neurons of the MLP.
        generator: Draws the weights. Default: PyTorch's own.
        channels: How many sums of walks it makes, each with its own source and gates.
    """

    t0 = 0.99
    floor = 1e-20
    """Added to X, so that its log is finite where no walk arrives."""

    def __init__(
        self,
        d: int = 16,
        d_mlp: int = 32,
        generator: torch.Generator | None = None,
        channels: int = 4,
    ):
        super().__init__(d, d_mlp, generator)
        self.pg = matrix(generator, d, channels)
        self.ps = matrix(generator, d, channels)
        self.pgb = nn.Parameter(torch.full((channels,), FIRST_GATE_BIAS))
        self.psb = nn.Parameter(torch.full((channels,), FIRST_SOURCE_BIAS))
        self.po = matrix(generator, 2 * channels, d)
        self.hook_raw_gates = HookPoint()
        self.hook_gates = HookPoint()
        self.hook_source = HookPoint()
        self.hook_walks = HookPoint()

    def join(self, t: State, present: Present, row: Row) -> Rows:
        is_pair = present[:, :, None, None] & present[:, None, :, None]  # [batch, u, v, 1]
        widest_gate = self.t0 * is_pair.to(t)
        raw_gates = self.hook_raw_gates((mix(t, self.pg) + self.pgb).sigmoid() * widest_gate)
        gates = self.hook_gates(self.cap(raw_gates))

        source = (mix(only_row(t, row), self.ps) + self.psb).sigmoid()
        source = self.hook_source(source * only_row(is_pair, row))

        walks = self.hook_walks(sum_walks(source, gates).to(t.dtype))
        return self.read(walks)

    def cap(self, raw: Float[Tensor, "*u n channel"]) -> Float[Tensor, "*u n channel"]:
        """Scale down each row of gates that adds up to more than t₀."""
        row_total = raw.sum(-2, keepdim=True)  # Over v.
        return raw * (self.t0 / row_total.clamp(min=self.t0))

    def read(self, walks: Float[Tensor, "*pair channel"]) -> Float[Tensor, "*pair d"]:
        """From the sums of walks to the join's result."""
        features = torch.cat([(walks + self.floor).log(), 1 - (-walks).exp()], dim=-1)
        return mix(features, self.po)


def sum_walks(source: Rows, gates: State) -> Rows:
    """X = S (I − G)⁻¹ in each channel, in at least float32."""
    system = -widened(channels_first(gates))  # [channel, batch, u, v]
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    # Solve (I − G)ᵀ Xᵀ = Sᵀ. That matrix is diagonally dominant by columns, so elimination never
    # pivots or cancels, and even the smallest walk sums come out with full relative precision.
    walks = torch.linalg.solve(system.mT, channels_first(source).mT.to(system.dtype)).mT
    return channels_last(walks).clamp(min=0)
