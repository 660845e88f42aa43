"""A Transformer's weights with every norm's gain, bias and centring folded into what reads it.

Whatever state the model's own weights are in, each read of the residual stream is then

    (x / scale(x)) W + b,

which is linear once the scale is known. `folding.fold` makes these from a model.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.transformer.affine import affine
from interp.models.transformer.config_fields import Feature
from interp.models.transformer.masks import Mask, hidden_keys
from interp.models.transformer.modules import ACTIVATIONS
from interp.models.transformer.norms import Norm, normalise
from interp.models.transformer.rotary import Rotary
from interp.nodes import Kind, Node


@dataclass(frozen=True, eq=False)
class Reader:
    """A norm and the affine map after it. In attention, both weights have a leading head axis.

    `W` and `b` are the folded map. They are worked out on first use.
    """

    norm: Norm | None
    raw_weight: Float[Tensor, "*head d_model out"]
    raw_bias: Float[Tensor, "*head out"]

    @cached_property
    def W(self) -> Float[Tensor, "*head d_model out"]:
        weight = self.raw_weight
        if self.norm is not None and self.norm.weight is not None:
            weight = weight * self.norm.weight[:, None]
        if self.norm is not None and self.norm.centres:
            weight = weight - weight.mean(-2, keepdim=True)
        return weight

    @cached_property
    def b(self) -> Float[Tensor, "*head out"]:
        if self.norm is None or self.norm.bias is None:
            return self.raw_bias
        return self.raw_bias + self.norm.bias @ self.raw_weight

    @property
    def n_outputs(self) -> int:
        return self.raw_bias.shape[-1]

    def head(self, index: int) -> "Reader":
        """One head's part."""
        return Reader(self.norm, self.raw_weight[index], self.raw_bias[index])

    def columns(self, ids: Int[Tensor, " column"] | None) -> "Reader":
        """Some of the outputs, or with None, all of them."""
        if ids is None:
            return self
        return Reader(self.norm, self.raw_weight[:, ids], self.raw_bias[ids])

    def for_each_head(self, n_heads: int) -> "Reader":
        """Shared keys or values, repeated for each head that uses them."""
        users = n_heads // len(self.raw_weight)
        if users == 1:
            return self
        weight = repeat(self.raw_weight, "shared ... -> (shared user) ...", user=users)
        bias = repeat(self.raw_bias, "shared ... -> (shared user) ...", user=users)
        return Reader(self.norm, weight, bias)

    def after_norm(self, normalised: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at out"]:
        return affine(normalised, self.W, self.b)

    def __call__(self, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at out"]:
        return self.after_norm(normalise(self.norm, x))


@dataclass(frozen=True, eq=False)
class Mlp:
    """act(x W_in) W_out, or with a gate, (act(x W_gate) ⊙ x W_in) W_out."""

    inner: Reader
    gate: Reader | None
    act_fn: str
    W_out: Float[Tensor, "d_mlp d_model"]
    b_out: Float[Tensor, " d_model"]

    def __call__(self, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at d_model"]:
        activate = ACTIVATIONS[self.act_fn]
        normalised = normalise(self.inner.norm, x)
        neurons = self.inner.after_norm(normalised)
        if self.gate is None:
            neurons = activate(neurons)
        else:
            neurons = neurons * activate(self.gate.after_norm(normalised))
        return affine(neurons, self.W_out, self.b_out)


@dataclass(frozen=True, eq=False)
class Layer:
    """One block: attention, and perhaps an MLP."""

    index: int
    sides: dict[Kind, Reader]
    """What makes the queries, keys and values. Heads that share keys and values share an entry."""
    W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, " d_model"]
    attention_scale: float
    window: int | None
    rotary: Rotary | None
    late_positions: Float[Tensor, "n_ctx d_model"] | None
    """A shortformer's positions, which join its queries and keys after the norm."""
    has_mlp: bool
    mlp: Mlp | None
    """None also for an MLP of a kind that only the model itself can run."""
    parallel: bool
    """Whether the MLP reads the stream from before this layer's attention."""

    @property
    def n_heads(self) -> int:
        return len(self.W_O)

    @property
    def n_key_heads(self) -> int:
        return len(self.sides[Kind.KEY].raw_weight)

    @cached_property
    def heads(self) -> list[Node]:
        return [Node.head(self.index, index) for index in range(self.n_heads)]

    def key_head_of(self, head: int) -> int:
        """Which keys and values a head uses."""
        return head * self.n_key_heads // self.n_heads

    @property
    def norm(self) -> Norm | None:
        """The one before attention."""
        return self.q.norm

    @property
    def q(self) -> Reader:
        return self.sides[Kind.QUERY]

    @cached_property
    def k(self) -> Reader:
        """Keys by query head: unlike `sides`, it repeats a key head for each head that uses it."""
        return self.sides[Kind.KEY].for_each_head(self.n_heads)

    @cached_property
    def v(self) -> Reader:
        """Values by query head, likewise."""
        return self.sides[Kind.VALUE].for_each_head(self.n_heads)

    @cached_property
    def qkv(self) -> Reader:
        """Queries, keys and values as one map, which is faster than three."""
        return _side_by_side(*self.sides.values())

    @cached_property
    def _all_values(self) -> Reader:
        return _side_by_side(self.v)

    def apart(self, together: Float[Tensor, "*at qkv"]) -> tuple[Tensor, ...]:
        """What `qkv` gave as the queries, keys and values, each [..., head, d_head]."""
        heads = [self.n_heads, self.n_key_heads, self.n_key_heads]
        return together.view(*together.shape[:-1], sum(heads), -1).split(heads, dim=-2)

    def values(
        self,
        stream: Float[Tensor, "*#at d_model"],
        scale: Float[Tensor, "..."],
        with_bias: bool = True,
    ) -> Float[Tensor, "... head d_head"]:
        """Each head's values, with the norm's scale given and not worked out from the stream."""
        read = stream @ self._all_values.W
        together = torch.addcdiv(self._all_values.b, read, scale) if with_bias else read / scale
        return rearrange(together, "... (head d_head) -> ... head d_head", head=self.n_heads)

    def read(
        self,
        side: Kind,
        streams: Float[Tensor, "*#reader batch pos d_model"],
        heads: Int[Tensor, "*#reader"],
    ) -> Float[Tensor, "*#reader batch pos d_head"]:
        """The queries, keys or values of some heads, each from a stream of its own."""
        reader = self.sides[side]
        batch = streams.shape[-3]
        normalised = rearrange(normalise(reader.norm, streams), "... b pos m -> ... (b pos) m")
        made = normalised @ reader.W[heads] + reader.b[heads, None]
        made = rearrange(made, "... (b pos) d_head -> ... b pos d_head", b=batch)
        if self.late_positions is None or side is Kind.VALUE:
            return made
        positions = self.late_positions[: streams.shape[-2]]
        return made + positions @ reader.raw_weight[heads, None]

    def pull_back(self, head: int, direction: Float[Tensor, "d_model ..."]) -> Tensor:
        """What to read from the normalised stream, to know a head's output along a direction."""
        return self.v.W[head] @ (self.W_O[head] @ direction)

    def rotate(self, x: Tensor, start: int = 0) -> Tensor:
        """Queries or keys [..., pos, head, d_head], turned if the model has rotary positions."""
        return x if self.rotary is None else self.rotary.turn(x, start)

    @cached_property
    def stacked_W_O(self) -> Tensor:
        return rearrange(self.W_O, "head d_head d_model -> (head d_head) d_model")

    def write(
        self, z: Float[Tensor, "*at head d_head"], with_bias: bool = True
    ) -> Float[Tensor, "*at d_model"]:
        """What all the heads add to the stream."""
        side_by_side = z.reshape(-1, len(self.stacked_W_O))
        written = affine(side_by_side, self.stacked_W_O, self.b_O if with_bias else None)
        return written.view(*z.shape[:-2], -1)

    def write_by_head(
        self, z: Float[Tensor, "copy batch pos head d_head"]
    ) -> Float[Tensor, "copy head batch pos d_model"]:
        """What each head adds to the stream."""
        heads_first = rearrange(z, "copy batch pos head d -> copy head (batch pos) d")
        written = heads_first @ self.W_O
        return rearrange(written, "copy head (b pos) m -> copy head b pos m", b=z.shape[1])


def _side_by_side(*readers: Reader) -> Reader:
    """One map that makes every head's output, one after another."""
    weights = torch.cat([reader.raw_weight for reader in readers])
    biases = torch.cat([reader.raw_bias for reader in readers])
    weights = rearrange(weights, "head d_model d_head -> d_model (head d_head)")
    return Reader(readers[0].norm, weights, biases.flatten())


@dataclass(frozen=True, eq=False)
class Folded:
    """A whole Transformer. It is a reading of the model, which `pieces` tests before use."""

    W_E: Float[Tensor, "vocab d_model"]
    """What each token puts into the stream, after any scale or norm on the way."""
    W_pos: Float[Tensor, "n_ctx d_model"] | None
    """What each position puts into the stream, if it puts anything."""
    layers: tuple[Layer, ...]
    unembed: Reader
    n_heads: int
    causal: bool
    masks: tuple[Mask, ...]
    positions: str
    """The kind of position embedding."""
    features: tuple[Feature, ...]
    """What the model is known to have, and these weights leave out."""

    def heads(self, below: int | None = None) -> list[Node]:
        """Those of every layer, or of the layers under `below`."""
        return [head for layer in self.layers[:below] for head in layer.heads]

    def embed(
        self, toks: Int[Tensor, "*batch pos"], start: int = 0
    ) -> Float[Tensor, "*batch pos d_model"]:
        """The stream before the first layer, for tokens whose first position is `start`."""
        stream = F.embedding(toks, self.W_E)
        if self.W_pos is not None:
            stream += self.W_pos[start : start + toks.shape[-1]]
        return stream

    def hidden(
        self, layer: int, toks: Int[Tensor, "batch pos"]
    ) -> Bool[Tensor, "_batch 1 pos pos"]:
        """Which keys each query of a layer cannot see. The batch axis is 1 where all rows agree."""
        return hidden_keys(self.masks, layer, toks, self.causal, self.layers[layer].window)

    def penalty(
        self, layer: int, toks: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "_batch pos pos"]:
        """What is added to a layer's scores `[query, key]`: −∞ where the key is hidden."""
        return torch.where(self.hidden(layer, toks)[:, 0], -torch.inf, 0).to(self.W_E)

    def penalties(self, toks: Int[Tensor, "batch pos"]) -> list[Tensor]:
        """Every layer's `penalty`."""
        return [self.penalty(layer.index, toks) for layer in self.layers]
