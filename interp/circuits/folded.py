"""A Transformer's weights with every norm's gain, bias and centring folded into what reads it.

Whatever state the model's own weights are in, each read of the residual stream is then

    (x / scale(x)) W + b,

which is linear once the scale is known. Folding happens on first use and never touches the model.
It is a reading of the model, and a tool trusts it only through `pieces.checked_fold`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.legacy.records import require_model
from interp.models.transformer import modules
from interp.models.transformer.config_fields import Feature, Piece, uncomputed_features
from interp.models.transformer.masks import Mask, hidden_keys, masks_of
from interp.models.transformer.modules import ACTIVATIONS
from interp.models.transformer.norms import Norm, normalise
from interp.models.transformer.rotary import Rotary
from interp.models.transformer.versions import Model, is_bridge, is_causal, is_transformer

PROBE_LENGTH = 8
"""Tokens in the random input that a reading of the weights is tested on."""
COPY_BELOW = 10**7
"""Models with fewer parameters are copied, so that a result outlives changes to the model."""


@dataclass(frozen=True, eq=False)
class Reader:
    """A norm and the affine map after it. Attention has a leading head axis on both weights."""

    norm: Norm | None
    raw_weight: Tensor
    raw_bias: Tensor

    @cached_property
    def W(self) -> Tensor:
        weight = self.raw_weight
        if self.norm is not None and self.norm.weight is not None:
            weight = weight * self.norm.weight[:, None]
        return weight - weight.mean(-2, keepdim=True) if self.norm and self.norm.centres else weight

    @cached_property
    def b(self) -> Tensor:
        if self.norm is None or self.norm.bias is None:
            return self.raw_bias
        return self.raw_bias + self.norm.bias @ self.raw_weight

    def head(self, index: int) -> "Reader":
        return Reader(self.norm, self.raw_weight[index], self.raw_bias[index])

    def columns(self, ids: Int[Tensor, " column"] | None) -> "Reader":
        return (
            self if ids is None else Reader(self.norm, self.raw_weight[:, ids], self.raw_bias[ids])
        )

    def for_each_head(self, n_heads: int) -> "Reader":
        """Shared keys or values, repeated for each head that uses them."""
        if (repeats := n_heads // len(self.raw_weight)) == 1:
            return self
        weight, bias = (x.repeat_interleave(repeats, 0) for x in (self.raw_weight, self.raw_bias))
        return Reader(self.norm, weight, bias)

    def after_norm(self, normalised: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at out"]:
        return F.linear(normalised, self.W.T, self.b)

    def __call__(self, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at out"]:
        return self.after_norm(normalise(self.norm, x))


@dataclass(frozen=True, eq=False)
class Mlp:
    """act(x W_in) W_out, or with a gate, (act(x W_gate) ⊙ x W_in) W_out."""

    inner: Reader
    gate: Reader | None
    act_fn: str
    W_out: Tensor
    b_out: Tensor

    def __call__(self, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at d_model"]:
        activate = ACTIVATIONS[self.act_fn]
        normalised = normalise(self.inner.norm, x)
        hidden = self.inner.after_norm(normalised)
        if self.gate is None:
            hidden = activate(hidden)
        else:
            hidden = hidden.mul_(activate(self.gate.after_norm(normalised)))
        return F.linear(hidden, self.W_out.T, self.b_out)


@dataclass(frozen=True, eq=False)
class Layer:
    sides: dict[str, Reader]
    """What makes `q`, `k` and `v`. Heads that share keys and values have one entry between them."""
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
        return len(self.sides["k"].raw_weight)

    def key_head_of(self, head: int) -> int:
        return head * self.n_key_heads // self.n_heads

    @property
    def q(self) -> Reader:
        return self.sides["q"]

    @cached_property
    def k(self) -> Reader:
        """Keys by query head: unlike `sides`, it repeats a key head for each head that uses it."""
        return self.sides["k"].for_each_head(self.n_heads)

    @cached_property
    def v(self) -> Reader:
        """Values by query head, likewise."""
        return self.sides["v"].for_each_head(self.n_heads)

    @cached_property
    def qkv(self) -> Reader:
        """Queries, keys and values as one map."""
        weights = torch.cat([side.raw_weight for side in self.sides.values()])
        biases = torch.cat([side.raw_bias for side in self.sides.values()])
        weights = rearrange(weights, "head d_model d_head -> d_model (head d_head)")
        return Reader(self.q.norm, weights, biases.flatten())

    def read(
        self,
        side: str,
        streams: Float[Tensor, "*copy _head batch pos d_model"],
        heads: Int[Tensor, " head"] | slice = slice(None),
    ) -> Float[Tensor, "*copy batch pos head d_head"]:
        """Some heads' queries, keys or values, from one stream or from a stream for each."""
        reader = self.sides[side]
        normalised = normalise(reader.norm, streams)
        made = torch.einsum("...hbpm,hmd->...bphd", normalised, reader.W[heads]) + reader.b[heads]
        if self.late_positions is None or side == "v":
            return made
        positions = self.late_positions[: streams.shape[-2]]
        return made + torch.einsum("pm,hmd->phd", positions, reader.raw_weight[heads])

    def write(self, z: Float[Tensor, "*at head d_head"]) -> Float[Tensor, "*at d_model"]:
        """What all the heads add to the stream."""
        side_by_side = z.flatten(-2).flatten(0, -2)
        written = torch.addmm(self.b_O, side_by_side, self.W_O.flatten(0, 1))
        return written.unflatten(0, z.shape[:-2])


@dataclass(frozen=True, eq=False)
class Folded:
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
    features: tuple[Feature, ...]
    """What the model is known to have, and these weights leave out."""

    def embed(self, toks: Int[Tensor, "*batch pos"], start: int = 0) -> Tensor:
        """The stream before the first layer, for tokens whose first position is `start`."""
        if self.W_pos is None:
            return self.W_E[toks]
        return self.W_E[toks] + self.W_pos[start : start + toks.shape[-1]]

    def hidden(
        self, layer: int, toks: Int[Tensor, "batch pos"]
    ) -> Bool[Tensor, "_batch 1 pos pos"]:
        """Which keys each query of a layer cannot see."""
        return hidden_keys(self.masks, layer, toks, self.causal, self.layers[layer].window)


def fold(model: Model, length: int = PROBE_LENGTH) -> Folded:
    """Read a Transformer's weights, with rotary tables for inputs of up to `length` tokens."""
    require_model(model)
    if not is_transformer(model):
        raise UnsupportedError(
            "This tool is for Transformers. For a pair model, see depth_readout, "
            "logit_by_layer, witness_tree, walk_attribution and patch."
        )
    if not model.embed.W_E.shape[1] == model.cfg.d_model == len(model.unembed.W_U):
        raise UnsupportedError(
            "This tool would not be exact: the model projects its embeddings to another width."
        )
    weights = _Weights(model)
    layers = tuple(
        weights.layer(index, max(length, PROBE_LENGTH)) for index in range(model.cfg.n_layers)
    )
    positions = model.cfg.positional_embedding_type
    features = uncomputed_features(model.cfg)
    if any(layer.has_mlp and layer.mlp is None for layer in layers):
        features.append(Feature("a kind of MLP that only it can run", (Piece.MLP,)))
    return Folded(
        W_E=weights.keep(modules.token_embeddings(model)),
        W_pos=weights.positions if positions == "standard" else None,
        layers=layers,
        unembed=weights.reader("ln_final", "unembed", "U"),
        n_heads=model.cfg.n_heads,
        causal=is_causal(model),
        masks=masks_of(model),
        positions=positions,
        features=tuple(features),
    )


class _Weights:
    """Takes the parts of a `Folded` from a model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.is_small = sum(weight.numel() for weight in model.parameters()) < COPY_BELOW
        positions = modules.position_embeddings(model)
        self.positions = None if positions is None else self.keep(positions)

    def keep(self, weight: Tensor) -> Tensor:
        return weight.clone() if self.is_small else weight

    def affine(self, place: str, letter: str) -> tuple[Tensor, Tensor]:
        weight, bias = (modules.weight_of(self.model, f"{place}.{x}_{letter}") for x in "Wb")
        if weight is None:
            raise UnsupportedError(f"The model has no weight {place}.W_{letter}.")
        if bias is None:
            bias = torch.zeros_like(weight[0, 0] if letter == "O" else weight[..., 0, :])
        return self.keep(weight), self.keep(bias)

    def reader(self, norm: str, place: str, letter: str) -> Reader:
        return Reader(modules.norm_of(self.model, norm), *self.affine(place, letter))

    def layer(self, index: int, length: int) -> Layer:
        model, block = self.model, f"blocks.{index}"
        norm = modules.norm_of(model, f"{block}.ln1")
        W_O, b_O = self.affine(f"{block}.attn", "O")
        is_shortformer = model.cfg.positional_embedding_type == "shortformer"
        return Layer(
            sides={x: Reader(norm, *self.affine(f"{block}.attn", x.upper())) for x in "qkv"},
            W_O=W_O,
            b_O=b_O,
            attention_scale=modules.attention_scale(model, index),
            window=modules.window_of(model, index),
            rotary=modules.rotary_of(model, index, length),
            late_positions=self.positions if is_shortformer else None,
            has_mlp=not model.cfg.attn_only,
            mlp=None if model.cfg.attn_only else self.mlp(index),
            parallel=modules.is_parallel(model, index),
        )

    def mlp(self, index: int) -> Mlp | None:
        model, norm, place = self.model, f"blocks.{index}.ln2", f"blocks.{index}.mlp"
        act_fn = modules.activation_of(model, index)
        has_weights = modules.weight_of(model, f"{place}.W_in") is not None
        if act_fn is None or model.cfg.act_fn == "solu_ln" or not has_weights:
            return None
        inner = self.reader(norm, place, "in")
        W_out, b_out = self.affine(place, "out")
        if modules.weight_of(model, f"{place}.W_gate") is None:
            return Mlp(inner, None, act_fn, W_out, b_out)
        if not is_bridge(model):  # A HookedTransformer adds b_in after the gate.
            b_out = b_out + inner.raw_bias @ W_out
            inner = replace(inner, raw_bias=torch.zeros_like(inner.raw_bias))
        return Mlp(inner, self.reader(norm, place, "gate"), act_fn, W_out, b_out)
