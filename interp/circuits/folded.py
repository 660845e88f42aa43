"""A Transformer's weights with every norm's gain, bias and centring folded into what reads it.

Whatever state the model's own weights are in, each read of the residual stream is then

    (x / scale(x)) W + b,

which is linear once the scale is known. Folding happens on first use and never touches the model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.masks import Mask
from interp.models.records import require_model
from interp.models.transformer import (
    Model,
    Norm,
    attention_scale,
    is_transformer,
    masks_of,
    norm_of,
    weight_of,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(F.gelu, approximate="tanh")
    ),
}
COPY_BELOW = 10**7
"""Models with fewer parameters are copied, so that a result outlives changes to the model."""


def normalise(norm: Norm | None, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at d_model"]:
    if norm is None:
        return x
    return (F.layer_norm if norm.centres else F.rms_norm)(x, x.shape[-1:], eps=norm.eps)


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

    def __call__(self, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at out"]:
        return F.linear(normalise(self.norm, x), self.W.T, self.b)


@dataclass(frozen=True, eq=False)
class Mlp:
    inner: Reader
    gate: Reader | None
    act_fn: str
    W_out: Tensor
    b_out: Tensor

    def __call__(self, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at d_model"]:
        activate = ACTIVATIONS[self.act_fn]
        hidden = activate(self.gate(x)) * self.inner(x) if self.gate else activate(self.inner(x))
        return F.linear(hidden, self.W_out.T, self.b_out)


@dataclass(frozen=True, eq=False)
class Layer:
    q: Reader
    k: Reader
    v: Reader
    W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, " d_model"]
    attention_scale: float
    has_mlp: bool
    mlp: Mlp | None
    """None also for an MLP of a kind that only the model itself can run."""
    parallel: bool
    """Whether the MLP reads the stream from before this layer's attention."""

    @cached_property
    def qkv(self) -> Reader:
        """Queries, keys and values of all heads as one map."""
        sides = self.q, self.k, self.v
        weight = torch.cat([side.raw_weight for side in sides]).movedim(1, 0).flatten(1)
        return Reader(self.q.norm, weight, torch.cat([side.raw_bias for side in sides]).flatten())


@dataclass(frozen=True, eq=False)
class Folded:
    W_E: Float[Tensor, "vocab d_model"]
    W_pos: Float[Tensor, "n_ctx d_model"] | None
    layers: tuple[Layer, ...]
    unembed: Reader
    n_heads: int
    causal: bool
    masks: tuple[Mask, ...]
    positions: str
    path_obstacle: str | None
    """A feature that stops the logits from being a sum over paths."""
    score_obstacle: str | None
    """A feature that stops attention scores from being a product of linear reads."""

    def require(self, what: str, *obstacles: str | None) -> None:
        if obstacle := next(filter(None, obstacles), None):
            raise UnsupportedError(f"{what} would not be exact: the model has {obstacle}.")


def fold(model: Model) -> Folded:
    require_model(model)
    if not is_transformer(model):
        raise UnsupportedError(
            "This tool is for Transformers. For a pair model, see depth_readout, "
            "logit_by_layer, witness_tree, walk_attribution and patch."
        )
    cfg = model.cfg
    small = sum(weight.numel() for weight in model.parameters()) < COPY_BELOW

    def get(name: str) -> Tensor | None:
        weight = weight_of(model, name)
        return weight.clone() if small and weight is not None else weight

    def affine(place: str, letter: str) -> tuple[Tensor, Tensor]:
        weight, bias = get(f"{place}.W_{letter}"), get(f"{place}.b_{letter}")
        if weight is None:
            raise UnsupportedError(f"The model has no weight {place}.W_{letter}.")
        if bias is None:
            bias = weight.new_zeros(weight.shape[-1] if letter == "O" else weight[..., 0, :].shape)
        if weight.ndim == 3 and len(weight) < cfg.n_heads:  # Heads that share keys and values.
            shared = cfg.n_heads // len(weight)
            return weight.repeat_interleave(shared, 0), bias.repeat_interleave(shared, 0)
        return weight, bias

    def reader(norm: str, place: str, letter: str) -> Reader:
        if (found := norm_of(model, norm)) is not None:
            gain, bias = (None if x is None else x.clone() for x in (found.weight, found.bias))
            found = found._replace(weight=gain, bias=bias)
        return Reader(found, *affine(place, letter))

    def layer(index: int) -> Layer:
        block, mlp = f"blocks.{index}", None
        if not cfg.attn_only and cfg.act_fn in ACTIVATIONS and not cfg.num_experts:
            place = f"{block}.ln2", f"{block}.mlp"
            gate = reader(*place, "gate") if cfg.gated_mlp else None
            mlp = Mlp(reader(*place, "in"), gate, cfg.act_fn, *affine(place[1], "out"))
        q, k, v = (reader(f"{block}.ln1", f"{block}.attn", side) for side in "QKV")
        W_O, b_O = affine(f"{block}.attn", "O")
        scale = attention_scale(model, index)
        return Layer(q, k, v, W_O, b_O, scale, not cfg.attn_only, mlp, cfg.parallel_attn_mlp)

    def first(features: dict[str, object]) -> str | None:
        return next((name for name, present in features.items() if present), None)

    positions = cfg.positional_embedding_type
    return Folded(
        W_E=model.embed.W_E.detach().clone() if small else model.embed.W_E.detach(),
        W_pos=get("pos_embed.W_pos") if positions == "standard" else None,
        layers=tuple(map(layer, range(cfg.n_layers))),
        unembed=reader("ln_final", "unembed", "U"),
        n_heads=cfg.n_heads,
        causal=cfg.attention_dir == "causal",
        masks=masks_of(model),
        positions=positions,
        path_obstacle=first(
            {
                "a soft cap on its logits": cfg.output_logits_soft_cap > 0,
                "a norm after each sublayer": cfg.use_normalization_before_and_after,
            }
        ),
        score_obstacle=first(
            {
                "a soft cap on its attention scores": cfg.attn_scores_soft_cap > 0,
                "a norm on its queries and keys": cfg.use_qk_norm,
                f"{positions} positions": positions not in ("standard", "rotary"),
            }
        ),
    )
