"""Choosing a state dict's architecture, from what its tensors show and what the user states."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from interp.errors import CheckpointError
from interp.models.loading import STATES_DEFAULTS
from interp.models.transformer.architecture import Architecture, Fields, Windows, window_fields
from interp.models.transformer.config_fields import IMPLEMENTED
from interp.models.transformer.shown_fields import Shown

MLP_WIDENING = 4
"""TransformerLens's default `d_mlp`, as a multiple of `d_model`."""

_LEFT_OPEN = {
    "n_heads": -1,
    "d_vocab": -1,
    "d_vocab_out": -1,
    "d_mlp": None,
    "rotary_dim": None,
    "n_key_value_heads": None,
}
"""The value by which a config leaves each of these sizes for TransformerLens to work out."""

_NEVER_ASSUMED = frozenset(
    {
        # The tensors show these wherever they matter.
        *("n_ctx", "n_key_value_heads", "d_mlp", "gated_mlp", "final_rms"),
        *("rotary_dim", "rotary_base", "rotary_adjacent_pairs"),
        # These only add detail to other fields.
        *("window_size", "attn_types", "attn_scale", "rare"),
    }
)


def choose_fields(shown: Shown, stated: Mapping[str, Any]) -> Fields:
    """The fields of the architecture. The file and the user must agree, and leave no gap."""
    stated = {name: value for name, value in stated.items() if not _is_left_open(name, value)}
    _require_agreement(shown.fields, stated)
    # A model with no layers shows no heads, and one with rotary positions no table of them.
    fallbacks = {"n_heads": 1, "d_head": 1, "n_ctx": shown.rotary_positions}
    chosen: Fields = {**fallbacks, **stated, **shown.fields}
    if chosen["n_ctx"] is None:
        raise CheckpointError(f"it has no table of positions, so pass n_ctx. {STATES_DEFAULTS}")
    if shown.windows is not None:
        chosen |= _local_attention_fields(shown.windows, stated, chosen["n_ctx"])
    _require_known_norm(shown.fields, stated)
    chosen |= _mlp_fields(chosen)
    if chosen.get("n_key_value_heads") == chosen["n_heads"]:
        chosen["n_key_value_heads"] = None
    return {name: value for name, value in chosen.items() if name in IMPLEMENTED}


def _is_left_open(name: str, value: object) -> bool:
    return name in _LEFT_OPEN and value == _LEFT_OPEN[name]


def _require_agreement(shown: Fields, stated: Fields) -> None:
    for name, value in shown.items():
        if name in stated and value != stated[name]:
            raise CheckpointError(f"its tensors show {name}={value!r}, not {stated[name]!r}")


def _require_known_norm(shown: Fields, stated: Fields) -> None:
    """Three kinds of norm have no weights, so only the user can say which one it is."""
    expects_weights = stated.get("normalization_type", "LN") in ("LN", "RMS")
    if expects_weights and "normalization_type" not in shown:
        raise CheckpointError(
            "it has no norm weights, so pass normalization_type: 'LNPre' if LayerNorm was folded, "
            f"'RMSPre' if RMSNorm was, or None. {STATES_DEFAULTS}"
        )


def _mlp_fields(chosen: Fields) -> Fields:
    if chosen.get("attn_only", True):
        return {"d_mlp": None, "act_fn": None, "gated_mlp": False}
    return {
        "d_mlp": chosen.get("d_mlp", MLP_WIDENING * chosen["d_model"]),
        "act_fn": chosen.get("act_fn", "relu"),
    }


def _local_attention_fields(windows: Windows, stated: Fields, n_ctx: int) -> Fields:
    """The fields that give the windows of the file's masks, unless the user's give others."""
    n_layers = len(windows)
    from_masks = window_fields(windows) if any(windows) else {}
    claimed = _windows_given_by(from_masks | stated, n_layers, n_ctx)
    if claimed[:n_layers] != windows:
        raise CheckpointError(f"its masks show the windows {windows} by layer, not {claimed}")
    return from_masks


def _windows_given_by(fields: Fields, n_layers: int, n_ctx: int) -> Windows:
    size = fields.get("window_size")
    hides_some_keys = fields.get("use_local_attn") and (size or 0) < n_ctx
    if not hides_some_keys:
        return [None] * n_layers
    kinds = fields.get("attn_types") or ()
    return [size if kind == "local" else None for kind in kinds]


def assumed_fields(architecture: Architecture, shown: Shown) -> Fields:
    """The fields that matter for this model, and that are at their defaults for want of a word."""
    settled = _NEVER_ASSUMED.union(shown.fields)
    if shown.windows is not None:
        settled |= {"use_local_attn"}
    if not architecture.d_mlp:
        settled |= {"act_fn", "parallel_attn_mlp"}
    names = [field.name for field in dataclasses.fields(architecture)]
    return {name: getattr(architecture, name) for name in names if name not in settled}
