"""Building a model under TransformerLens 4, with the features that its native model ignores.

It accepts the config fields for parallel blocks, windows and unscaled attention, and then builds
the model without them. They are added here, so that a file means one model under either version.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.native.model import NativeAttention, NativeBlock

from interp.models.family import Weights
from interp.models.transformer.architecture import OFF, Architecture
from interp.models.transformer.interface import Transformer
from interp.models.transformer.versions import needs_version_3

_SAME_ACTIVATION = {"gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}


class ParallelBlock(NativeBlock):
    """Attention and the MLP both read the block's input."""

    use_parallel_residual = True

    def forward(self, hidden_states: Tensor, **positions: Any) -> tuple[Tensor]:
        attn_out, _ = self.attn(self.ln1(hidden_states), **positions)
        mlp_out = self.mlp(self.ln2(hidden_states))
        return (hidden_states + attn_out + mlp_out,)


class LocalAttention(NativeAttention):
    """A query sees only the last `window` positions, or all of them if that is None."""

    window: int | None = None

    def hidden(self, x: Tensor, mask: Tensor | None) -> Bool[Tensor, "_batch 1 query key"]:
        """The keys that a query cannot see: later ones, far ones, and those in `mask`."""
        distance = rearrange(_distances(x), "query key -> 1 1 query key")
        hidden = distance < 0 if self.causal else torch.zeros_like(distance, dtype=torch.bool)
        if self.window is not None:
            hidden = hidden | (distance >= self.window)
        return hidden if mask is None else self._combine_attention_mask(hidden, mask, batch=len(x))

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(hidden_states, attention_mask)
        return super().forward(hidden_states, attention_mask=hidden, **options)


class AlibiAttention(LocalAttention):
    """Each head lowers a key's score in proportion to how far back it is (Press et al., 2022)."""

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        q = self._by_head(self.q(hidden_states))
        k = self._by_head(self.k(hidden_states), copies=self.kv_repeats)
        v = self._by_head(self.v(hidden_states), copies=self.kv_repeats)
        scores = q @ k.mT / self.scale
        if (cap := self.attn_scores_soft_cap) > 0:
            scores = cap * torch.tanh(scores / cap)
        scores = scores - self._slopes(scores) * _distances(hidden_states).clamp(min=0)
        hidden = self.hidden(hidden_states, attention_mask)
        pattern = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        pattern = pattern.masked_fill(hidden, 0)  # A query that sees nothing would have NaN.
        if pattern_hooks := options.get("pattern_fn"):
            pattern = pattern_hooks(pattern)
        z = rearrange(pattern @ v, "batch head pos d -> batch pos (head d)")
        return self.o(z), pattern

    def _by_head(self, x: Tensor, copies: int = 1) -> Float[Tensor, "batch head pos d_head"]:
        """Split a projection by head, with a copy for each head that shares it."""
        return repeat(
            x, "batch pos (head d) -> batch (head copy) pos d", d=self.d_head, copy=copies
        )

    def _slopes(self, like: Tensor) -> Float[Tensor, "head 1 1"]:
        """They fall by one ratio from each head to the next, and end at 2⁻⁸."""
        head_numbers = torch.arange(1, self.n_heads + 1).to(like)
        return rearrange(2 ** (-8 * head_numbers / self.n_heads), "head -> head 1 1")


def _distances(x: Float[Tensor, "batch pos d_model"]) -> Int[Tensor, "pos pos"]:
    """How far back each key is from each query."""
    positions = torch.arange(x.shape[1], device=x.device)
    return positions[:, None] - positions


def build_bridge(
    architecture: Architecture, weights: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Transformer:
    """A native bridge with these weights. `config` is what a HookedTransformer would be given."""
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    _require_buildable(architecture)
    cfg = _plain_config(architecture, config)
    model = TransformerBridge.boot_native(cfg, dtype=config["dtype"])
    weights = _in_native_form(architecture, weights)
    for layer, block in enumerate(model.blocks):
        _adapt_attention(block.attn.original_component, architecture, layer)
        if architecture.d_mlp and architecture.parallel_attn_mlp:
            block.original_component.__class__ = ParallelBlock
            model.cfg.parallel_attn_mlp = True
        if architecture.d_mlp and architecture.gated_mlp:
            _add_output_bias(block.mlp, weights[f"blocks.{layer}.mlp.b_out"])
    model.load_state_dict(convert_tl_checkpoint(weights, cfg))
    if architecture.positional_embedding_type == "alibi":
        model.pos_embed.requires_grad_(False)
        model.cfg.positional_embedding_type = "alibi"
    return model


def _require_buildable(architecture: Architecture) -> None:
    unusual_inner_norm = architecture.act_fn == "solu_ln" and (
        architecture.gated_mlp or architecture.normalization_type != "LN"
    )
    if unusual_inner_norm or architecture.act_fn in ("relu2", "xielu"):
        raise needs_version_3({"act_fn": architecture.act_fn})


def _plain_config(architecture: Architecture, config: Mapping[str, Any]) -> TransformerBridgeConfig:
    """The config without the features that are added afterwards, or put into the weights."""
    plain = dict(config) | {
        "act_fn": _SAME_ACTIVATION.get(config["act_fn"], config["act_fn"]),
        "attn_scale": OFF,
        "final_rms": architecture.final_rms and architecture.normalization_type is not None,
        "parallel_attn_mlp": False,
        "post_embedding_ln": False,
        "rotary_adjacent_pairs": True,
    }
    if architecture.positional_embedding_type == "alibi":
        plain["positional_embedding_type"] = "standard"
    cfg = TransformerBridgeConfig(**plain)
    cfg.rotary_base = architecture.rotary_base  # The constructor rounds it down.
    return cfg


def _adapt_attention(attention: NativeAttention, architecture: Architecture, layer: int) -> None:
    """Give a layer its scale, and any window or ALiBi."""
    attention.scale = architecture.attention_scale(layer)
    is_alibi = architecture.positional_embedding_type == "alibi"
    window = architecture.window(layer)
    if is_alibi or window is not None:
        attention.__class__ = AlibiAttention if is_alibi else LocalAttention
        attention.window = window


def _add_output_bias(mlp: Any, b_out: Float[Tensor, " d_model"]) -> None:
    """A native gated MLP is built without one."""
    bias = nn.Parameter(b_out.clone())
    mlp.out.original_component.bias = bias
    vars(mlp)["b_out"] = bias  # The bridge looked for it when there was none.


def _in_native_form(architecture: Architecture, given: Mapping[str, Tensor]) -> Weights:
    """Other weights that compute the same, for the parts that a native model does differently."""
    weights = dict(given)
    positions = architecture.positional_embedding_type
    if architecture.post_embedding_ln:
        _apply_embedding_norm(weights, architecture.eps)
    if positions == "alibi":
        weights["pos_embed.W_pos"] = torch.zeros_like(weights["pos_embed.W_pos"])
    if architecture.d_mlp and architecture.gated_mlp:
        for layer in range(architecture.n_layers):
            _move_input_bias(weights, f"blocks.{layer}.mlp")
    if positions == "rotary" and not architecture.rotary_adjacent_pairs:
        _make_pairs_adjacent(weights, architecture)
    return weights


def _apply_embedding_norm(weights: Weights, eps: float) -> None:
    """The norm reads one token's embedding alone, so it can be applied to the table."""
    gain = weights.pop("embed.ln.w")
    bias = weights.pop("embed.ln.b")
    weights["embed.W_E"] = F.layer_norm(weights["embed.W_E"], gain.shape, gain, bias, eps)


def _move_input_bias(weights: Weights, mlp: str) -> None:
    """A gated MLP adds `b_in` after its gate, so what that writes is a constant."""
    written = weights.pop(f"{mlp}.b_in") @ weights[f"{mlp}.W_out"]
    weights[f"{mlp}.b_out"] = weights[f"{mlp}.b_out"] + written


def _make_pairs_adjacent(weights: Weights, architecture: Architecture) -> None:
    """Reorder queries and keys alike, so that coordinates that turn together are neighbours."""
    coordinates = torch.arange(architecture.d_head)
    n_turned = architecture.rotary_dim or architecture.d_head
    paired = rearrange(coordinates[:n_turned], "(half pair) -> (pair half)", half=2)
    order = torch.cat([paired, coordinates[n_turned:]])
    for name in weights:
        if name.endswith(("_Q", "_K")):
            weights[name] = weights[name][..., order]
