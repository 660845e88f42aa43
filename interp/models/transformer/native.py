"""Building a model under TransformerLens 4, with the features that its native model ignores.

It accepts the config fields for parallel blocks, windows and unscaled attention, and then builds
the model without them. They are added here, so that a file means one model under either version.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.native.model import NativeAttention, NativeBlock

from interp.models.transformer.architecture import OFF, Architecture
from interp.models.transformer.versions import Model, needs_version_3

_SAME_ACTIVATION = {"gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}


class ParallelBlock(NativeBlock):
    """Attention and the MLP both read the block's input."""

    use_parallel_residual = True

    def forward(self, hidden_states: Tensor, **positions: Any) -> tuple[Tensor]:
        attended, _ = self.attn(self.ln1(hidden_states), **positions)
        return (hidden_states + attended + self.mlp(self.ln2(hidden_states)),)


class LocalAttention(NativeAttention):
    """A query sees only the last `window` positions, or all of them if that is None."""

    window: int | None = None

    def hidden(self, x: Tensor, mask: Tensor | None) -> Bool[Tensor, "_batch 1 query key"]:
        distance = _distances(x)
        hidden = ((distance < 0) & self.causal)[None, None]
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
        q, k, v = (
            rearrange(side(hidden_states), "batch pos (head d) -> batch head pos d", d=self.d_head)
            for side in (self.q, self.k, self.v)
        )
        k, v = (shared.repeat_interleave(self.kv_repeats, dim=1) for shared in (k, v))
        scores = q @ k.mT / self.scale
        if (cap := self.attn_scores_soft_cap) > 0:
            scores = cap * torch.tanh(scores / cap)
        slopes = 2 ** (-8 * torch.arange(1, self.n_heads + 1).to(scores) / self.n_heads)
        scores = scores - slopes[:, None, None] * _distances(hidden_states).clamp(min=0)
        hidden = self.hidden(hidden_states, attention_mask)
        pattern = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
        if pattern_hooks := options.get("pattern_fn"):
            pattern = pattern_hooks(pattern)
        return self.o(rearrange(pattern @ v, "batch head pos d -> batch pos (head d)")), pattern


def _distances(x: Float[Tensor, "batch pos d_model"]) -> Tensor:
    """How far back each key is from each query."""
    positions = torch.arange(x.shape[1], device=x.device)
    return positions[:, None] - positions


def build_bridge(
    architecture: Architecture, weights: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Model:
    """A native bridge with these weights. `config` is what a HookedTransformer would be given."""
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    _require_buildable(architecture)
    is_alibi = architecture.positional_embedding_type == "alibi"
    plain = dict(config) | {
        "act_fn": _SAME_ACTIVATION.get(config["act_fn"], config["act_fn"]),
        "attn_scale": OFF,
        "final_rms": architecture.final_rms and architecture.normalization_type is not None,
        "parallel_attn_mlp": False,
        "post_embedding_ln": False,
        "rotary_adjacent_pairs": True,
    }
    if is_alibi:
        plain["positional_embedding_type"] = "standard"
    cfg = TransformerBridgeConfig(**plain)
    cfg.rotary_base = architecture.rotary_base  # The constructor rounds it down.
    model = TransformerBridge.boot_native(cfg, dtype=config["dtype"])

    weights = _in_native_form(architecture, weights)
    for layer, block in enumerate(model.blocks):
        attention = block.attn.original_component
        attention.scale = architecture.attention_scale(layer)
        if is_alibi or architecture.window(layer) is not None:
            attention.__class__ = AlibiAttention if is_alibi else LocalAttention
            attention.window = architecture.window(layer)
        if architecture.d_mlp and architecture.parallel_attn_mlp:
            block.original_component.__class__ = ParallelBlock
            model.cfg.parallel_attn_mlp = True
        if architecture.d_mlp and architecture.gated_mlp:
            bias = nn.Parameter(weights[f"blocks.{layer}.mlp.b_out"].clone())
            block.mlp.out.original_component.bias = bias
            vars(block.mlp)["b_out"] = bias  # The bridge looked for it when there was none.
    model.load_state_dict(convert_tl_checkpoint(weights, cfg))
    if is_alibi:
        model.pos_embed.requires_grad_(False)
        model.cfg.positional_embedding_type = "alibi"
    return model


def _require_buildable(architecture: Architecture) -> None:
    unusual_inner_norm = architecture.act_fn == "solu_ln" and (
        architecture.gated_mlp or architecture.normalization_type != "LN"
    )
    if unusual_inner_norm or architecture.act_fn in ("relu2", "xielu"):
        raise needs_version_3({"act_fn": architecture.act_fn})


def _in_native_form(architecture: Architecture, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Other weights that compute the same, for the parts that a native model does differently."""
    weights = dict(given)
    if architecture.post_embedding_ln:
        gain, bias = weights.pop("embed.ln.w"), weights.pop("embed.ln.b")
        table = weights["embed.W_E"]
        weights["embed.W_E"] = F.layer_norm(table, gain.shape, gain, bias, architecture.eps)
    if architecture.positional_embedding_type == "alibi":
        weights["pos_embed.W_pos"] = torch.zeros_like(weights["pos_embed.W_pos"])
    if architecture.d_mlp and architecture.gated_mlp:  # b_in is added after the gate.
        for mlp in (f"blocks.{layer}.mlp" for layer in range(architecture.n_layers)):
            written = weights.pop(f"{mlp}.b_in") @ weights[f"{mlp}.W_out"]
            weights[f"{mlp}.b_out"] = weights[f"{mlp}.b_out"] + written
    if (
        architecture.positional_embedding_type == "rotary"
        and not architecture.rotary_adjacent_pairs
    ):
        turned = architecture.rotary_dim or architecture.d_head
        order = torch.arange(architecture.d_head)
        order[:turned] = rearrange(order[:turned], "(half pair) -> (pair half)", half=2).clone()
        for name in weights:
            if name.endswith(("_Q", "_K")):
                weights[name] = weights[name][..., order]
    return weights
