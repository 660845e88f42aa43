"""What the tensors of a state dict show about the config that they were made with."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from interp.models.family import Weights
from interp.models.transformer.architecture import Fields, Windows
from interp.models.transformer.rotary_tables import FIRST_SINES, rotary_fields


class Shown(NamedTuple):
    """All that a state dict shows.

    Attributes:
        fields: Those whose values are certain.
        windows: Each layer's, if the file holds attention masks.
        rotary_positions: The length of its rotary tables, if it has any. `n_ctx` is no less.
    """

    fields: Fields
    windows: Windows | None
    rotary_positions: int | None


def shown_by(state: Weights, stated: Mapping[str, Any]) -> Shown:
    """Read a state dict. What the user has `stated` only helps to read its rotary tables."""
    n_layers = len([name for name in state if re.fullmatch(r"blocks\.\d+\.attn\.W_Q", name)])
    fields = {"n_layers": n_layers} | _embedding_fields(state) | _norm_fields(state, n_layers)
    if n_layers:
        fields |= _block_fields(state)

    windows = None
    masks = [mask for name, mask in state.items() if name.endswith(".mask")]
    if masks and all(mask.ndim == 2 and len(mask) > 0 for mask in masks):
        n_ctx = len(masks[0])
        fields["n_ctx"] = n_ctx
        windows = [_window(state, layer, n_ctx) for layer in range(len(masks))]

    rotary_positions = None
    if FIRST_SINES in state:
        fields |= rotary_fields(state, stated)
        rotary_positions = len(state[FIRST_SINES])
    return Shown(fields, windows, rotary_positions)


def _embedding_fields(state: Weights) -> Fields:
    d_vocab, d_model = state["embed.W_E"].shape
    fields: Fields = {
        "d_vocab": d_vocab,
        "d_model": d_model,
        "d_vocab_out": state["unembed.W_U"].shape[1],
        "post_embedding_ln": "embed.ln.w" in state,
    }
    if "pos_embed.W_pos" in state:
        fields["n_ctx"] = len(state["pos_embed.W_pos"])
    else:
        fields["positional_embedding_type"] = "rotary"
    return fields


def _norm_fields(state: Weights, n_layers: int) -> Fields:
    """LayerNorm has a bias, and RMSNorm has none. A folded norm leaves no trace."""
    if "ln_final.w" not in state:
        return {}
    first_norm = "blocks.0.ln1" if n_layers else "ln_final"
    if f"{first_norm}.b" not in state:
        return {"normalization_type": "RMS"}
    return {"normalization_type": "LN", "final_rms": "ln_final.b" not in state}


def _block_fields(state: Weights) -> Fields:
    """All blocks have one shape, so the first speaks for them."""
    n_heads, _, d_head = state["blocks.0.attn.W_Q"].shape
    fields: Fields = {
        "n_heads": n_heads,
        "d_head": d_head,
        "n_key_value_heads": len(state["blocks.0.attn.W_K"]),
        "attn_only": not any(name.startswith("blocks.0.mlp.") for name in state),
    }
    if "blocks.0.mlp.W_in" in state:
        fields["d_mlp"] = state["blocks.0.mlp.W_in"].shape[1]
        fields["gated_mlp"] = "blocks.0.mlp.W_gate" in state
    if "blocks.0.mlp.ln.w" in state:
        fields["act_fn"] = "solu_ln"
    return fields


def _window(state: Weights, layer: int, n_ctx: int) -> int | None:
    """Older releases saved each layer's causal mask, whose last row shows any window."""
    seen_by_last_query = int(state[f"blocks.{layer}.attn.mask"][-1].sum())
    return seen_by_last_query if seen_by_last_query < n_ctx else None
