"""Layers that update a state for every ordered pair of vertices.

After Mohsenvand, "Attention Is Only as Good as Its Witnesses" (2026). With t = norm(z), each does

    z += σ(t g) ⊙ join(t);    z += gelu(norm(z) f1) f2

and they differ only in the join. Weights keep the paper's names.

States have shape [batch, u, v, channel] but lie in memory channel by channel, which makes the
joins plain matrix products and the norm a few vector operations.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

State = Float[Tensor, "batch n n d"]
Rows = Float[Tensor, "batch _rows n d"]
Present = Bool[Tensor, "batch _n"]
Row = Int[Tensor, " batch"] | None

EPS = 1e-6


def norm(x: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
    """Layer norm without parameters. With channels first, that is what batch norm computes."""
    first = x.movedim(-1, 0)
    normed = F.batch_norm(first.reshape(len(first), -1), None, None, training=True, eps=EPS)
    return normed.view(first.shape).movedim(0, -1)


def mix(x: Float[Tensor, "*pair d"], weight: Float[Tensor, "d e"]) -> Float[Tensor, "*pair e"]:
    """`x @ weight`, with the result laid out channel by channel."""
    mixed = weight.T @ x.movedim(-1, 0).reshape(len(weight), -1)
    return mixed.view(-1, *x.shape[:-1]).movedim(0, -1)


def normal(generator: torch.Generator | None, *shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, generator=generator) * std)


def matrix(generator: torch.Generator | None, fan_in: int, fan_out: int) -> nn.Parameter:
    return normal(generator, fan_in, fan_out, std=fan_in**-0.5)


def only_row(x: Shaped[Tensor, "batch n n d"], row: Row) -> Shaped[Tensor, "batch _rows n d"]:
    if row is None:
        return x
    return x.movedim(-1, 0)[:, torch.arange(len(x), device=x.device), row, None].movedim(0, -1)


class PairLayer(nn.Module, ABC):
    """What the three layers share: the output gate, the MLP and their hooks."""

    normalises = True

    def __init__(self, d: int, d_mlp: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.g = matrix(generator, d, d)
        self.f1, self.f2 = matrix(generator, d, d_mlp), matrix(generator, d_mlp, d)
        self.hook_join, self.hook_gate, self.hook_update = HookPoint(), HookPoint(), HookPoint()
        self.hook_mlp_hidden, self.hook_mlp_out = HookPoint(), HookPoint()
        self.hook_state = HookPoint()

    def norm(self, z: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
        return norm(z) if self.normalises else z

    def activate(self, x: Float[Tensor, "*pair d_mlp"]) -> Float[Tensor, "*pair d_mlp"]:
        return F.gelu(x.movedim(-1, 0), approximate="tanh").movedim(0, -1)

    @abstractmethod
    def join(self, t: State, present: Present, row: Row) -> Rows: ...

    def forward(self, z: State, present: Present | None = None, row: Row = None) -> Rows:
        """The new state. `present` marks the slots in use; with `row`, only that row is made."""
        if present is None:
            present = z.new_ones(z.shape[:2], dtype=torch.bool)
        t = self.norm(z)
        return self.absorb(only_row(z, row), only_row(t, row), self.join(t, present, row))

    def absorb(self, z: Rows, t: Rows, joined: Rows) -> Rows:
        """Everything after the join, which treats each pair on its own."""
        z = z + self.hook_update(self.hook_gate(mix(t, self.g).sigmoid()) * self.hook_join(joined))
        hidden = self.hook_mlp_hidden(self.activate(mix(self.norm(z), self.f1)))
        return self.hook_state(z + self.hook_mlp_out(mix(hidden, self.f2)))


class TriangleLayer(PairLayer):
    """A join over middle vertices: Σ_k left[u, k] ⊙ right[k, v]."""

    def __init__(self, d: int = 16, d_mlp: int = 32, generator: torch.Generator | None = None):
        super().__init__(d, d_mlp, generator)
        self.a, self.b = matrix(generator, d, d), matrix(generator, d, d)
        self.hook_left, self.hook_right, self.hook_sum = HookPoint(), HookPoint(), HookPoint()

    def squash(self, x: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
        return x

    @abstractmethod
    def finish(self, total: Rows, present: Present) -> Rows:
        """From the sum over middle vertices to the join's result."""

    def join(self, t: State, present: Present, row: Row) -> Rows:
        left = self.hook_left(self.squash(mix(only_row(t, row), self.a)))
        right = self.hook_right(self.squash(mix(t, self.b)))
        total = (left.movedim(-1, 0) * present[:, None]) @ right.movedim(-1, 0)
        return self.finish(self.hook_sum(total.movedim(0, -1)), present)


class SummedLayer(TriangleLayer):
    """join[u, v] = Σ_k (t[u, k] a) ⊙ (t[k, v] b) / √n.

    >>> SummedLayer()(torch.randn(2, 5, 5, 16)).shape
    torch.Size([2, 5, 5, 16])
    """

    def finish(self, total: Rows, present: Present) -> Rows:
        return total * present.sum(1).to(total.dtype).rsqrt()[:, None, None, None]


class OrJoinLayer(TriangleLayer):
    """join[u, v] = (1 − exp(−om ⊙ Σ_k σ(t[u, k] a) ⊙ σ(t[k, v] b))) o: one witness is enough."""

    def __init__(self, d: int = 16, d_mlp: int = 32, generator: torch.Generator | None = None):
        super().__init__(d, d_mlp, generator)
        self.om, self.o = nn.Parameter(torch.ones(d)), matrix(generator, d, d)

    def squash(self, x: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
        return x.sigmoid()

    def finish(self, total: Rows, present: Present) -> Rows:
        return mix(1 - (total * -self.om).clamp(max=20).exp(), self.o)


class PropagatorLayer(PairLayer):
    """join = [log X, 1 − exp(−X)] po, where X = S (I − G)⁻¹ sums walks of every length.

    Each row of the gates G is capped at t₀ < 1, so the sum converges on any graph.
    """

    t0 = 0.99
    floor = 1e-20

    def __init__(
        self,
        d: int = 16,
        d_mlp: int = 32,
        generator: torch.Generator | None = None,
        channels: int = 4,
    ):
        super().__init__(d, d_mlp, generator)
        self.pg, self.ps = matrix(generator, d, channels), matrix(generator, d, channels)
        self.pgb = nn.Parameter(torch.full((channels,), -6.0))
        self.psb = nn.Parameter(torch.full((channels,), -2.0))
        self.po = matrix(generator, 2 * channels, d)
        self.hook_raw_gates, self.hook_gates = HookPoint(), HookPoint()
        self.hook_source, self.hook_walks = HookPoint(), HookPoint()

    def cap(self, raw: Float[Tensor, "*u n channel"]) -> Float[Tensor, "*u n channel"]:
        return raw * (self.t0 / raw.sum(-2, keepdim=True).clamp(min=self.t0))

    def join(self, t: State, present: Present, row: Row) -> Rows:
        both = (present[:, :, None] & present[:, None, :])[..., None]
        raw = self.hook_raw_gates((mix(t, self.pg) + self.pgb).sigmoid() * (self.t0 * both.to(t)))
        gates = self.hook_gates(self.cap(raw))
        source = (mix(only_row(t, row), self.ps) + self.psb).sigmoid() * only_row(both, row)
        return self.read(self.hook_walks(sum_walks(self.hook_source(source), gates).to(t.dtype)))

    def read(self, walks: Float[Tensor, "*pair channel"]) -> Float[Tensor, "*pair d"]:
        features = torch.cat([(walks + self.floor).log(), 1 - (-walks).exp()], dim=-1)
        return mix(features, self.po)


def sum_walks(source: Rows, gates: State) -> Rows:
    """S (I − G)⁻¹ in each channel, in at least float32."""
    dtype = torch.promote_types(gates.dtype, torch.float32)
    system = -gates.movedim(-1, 0).to(dtype)
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    # The transpose is diagonally dominant by columns, so elimination never pivots or cancels, and
    # even the smallest walk sums come out with full relative precision.
    walks = torch.linalg.solve(system.mT, source.movedim(-1, 0).mT.to(dtype))
    return walks.mT.movedim(0, -1).clamp(min=0)
