"""A HookedTransformer's `.pt` file, which holds its weights but not its config.

Many models share one set of shapes: nothing in the file says whether attention is causal, or what
the norm's `eps` is. So the file tells what it can, the user's config is checked against that, and
the remaining fields are TransformerLens's defaults.
"""

import json
import math
import pickle
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import CheckpointError, InputError, unknown
from interp.models.family import Header, Weights
from interp.models.loading import STATES_DEFAULTS
from interp.models.transformer.architecture import Architecture, Number
from interp.models.transformer.building import build_transformer, plain_name
from interp.models.transformer.config_fields import (
    CLASSIFIED,
    IMPLEMENTED,
    ROTARY_SCALING,
    fields_of,
    rare_fields,
)
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER

Config = Mapping[str, Any]

MAX_CONFIG_BYTES = 1_000_000
_BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")
_DTYPES = {"float64", "float32", "bfloat16", "float16"}
_WORKED_OUT = -1
"""A config's value for a size that TransformerLens is to work out."""


def read_config(config: Any, keywords: Config) -> dict[str, Any]:
    """The fields that a user states: a config object, a dict or a JSON file, and then keywords."""
    if isinstance(config, str | Path):
        config = _read_json(Path(config).expanduser())
    elif hasattr(config, "d_model"):
        config = fields_of(config)
    if not isinstance(config, Mapping | None):
        raise InputError(
            "config must be a HookedTransformerConfig, a dict or a JSON file that holds an object, "
            f"got {type(config).__name__}."
        )
    stated = {**(config or {}), **keywords}
    for name in stated:
        if name not in CLASSIFIED:
            raise unknown("config field", name, sorted(CLASSIFIED))
    return stated


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"The config {path} is past the limit of 1 MB.")
        return json.loads(path.read_bytes()) or {}
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The config {path} is not JSON: {error}.") from error


def read_state_dict(path: Path, config: Config | None) -> tuple[Header, Weights]:
    """A checkpoint's header and weights. With no `config`, the header lists what was assumed."""
    stated = config or {}
    state = _read_tensors(path)
    told = _told_by_shapes(state) | _told_by_masks(state)
    told |= _told_by_rotary_tables(state, stated)
    chosen = _combine(told, stated)
    architecture = Architecture(**chosen, rare=rare_fields(stated))
    weights = {name: weight for name, weight in state.items() if not name.endswith(_BUFFERS)}
    if "dtype" in stated:
        weights = {name: weight.to(_dtype(stated["dtype"])) for name, weight in weights.items()}
    if architecture.rare.keys() & ROTARY_SCALING.keys() and HAS_HOOKED_TRANSFORMER:
        _require_same_tables(build_transformer(architecture, weights).state_dict(), state)
    header = {"kind": "transformer", "architecture": architecture.settings()}
    if config is None:
        header["assumed"] = _assumed(architecture, set(told))
    return header, weights


def _read_tensors(path: Path) -> Weights:
    """Only tensors are unpickled."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "it is damaged, or holds Python objects, which are never unpickled; save "
            "model.state_dict() instead"
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise CheckpointError("it is truncated or not a PyTorch file") from error
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise CheckpointError("it is not a state dict: expected names mapped to tensors")
    for key in ("embed.W_E", "unembed.W_U"):
        if key not in state or state[key].ndim != 2:
            raise CheckpointError(
                f"it is not a HookedTransformer state dict: expected a matrix {key!r}, and found "
                f"the keys {list(state)[:4]}"
            )
    return {plain_name(name): tensor.detach() for name, tensor in state.items()}


def _dtype(given: Any) -> torch.dtype:
    if (name := str(given).removeprefix("torch.")) not in _DTYPES:
        raise unknown("dtype", given, sorted(_DTYPES))
    return getattr(torch, name)


def _told_by_shapes(state: Weights) -> dict[str, Any]:
    told: dict[str, Any] = {
        "n_layers": sum(bool(re.fullmatch(r"blocks\.\d+\.attn\.W_Q", key)) for key in state),
        "d_vocab": len(state["embed.W_E"]),
        "d_model": state["embed.W_E"].shape[1],
        "d_vocab_out": state["unembed.W_U"].shape[1],
        "post_embedding_ln": "embed.ln.w" in state,
    }
    if "pos_embed.W_pos" in state:
        told["n_ctx"] = len(state["pos_embed.W_pos"])
    else:
        told["positional_embedding_type"] = "rotary"
    if "ln_final.w" in state:
        inner = "blocks.0.ln1" if told["n_layers"] else "ln_final"
        told["normalization_type"] = "LN" if f"{inner}.b" in state else "RMS"
        if told["normalization_type"] == "LN":
            told["final_rms"] = "ln_final.b" not in state
    if not told["n_layers"]:
        return told
    told["n_heads"], _, told["d_head"] = state["blocks.0.attn.W_Q"].shape
    told["n_key_value_heads"] = len(state["blocks.0.attn.W_K"])
    told["attn_only"] = not any(key.startswith("blocks.0.mlp.") for key in state)
    if "blocks.0.mlp.W_in" in state:
        told["d_mlp"] = state["blocks.0.mlp.W_in"].shape[1]
        told["gated_mlp"] = "blocks.0.mlp.W_gate" in state
    if "blocks.0.mlp.ln.w" in state:
        told["act_fn"] = "solu_ln"
    return told


def _told_by_masks(state: Weights) -> dict[str, Any]:
    """Older releases saved each layer's causal mask, whose last row shows any window."""
    masks = [mask for name, mask in state.items() if name.endswith(".mask")]
    if not masks or not all(mask.ndim == 2 and len(mask) for mask in masks):
        return {}
    n_ctx = len(masks[0])
    seen = [int(state[f"blocks.{layer}.attn.mask"][-1].sum()) for layer in range(len(masks))]
    windows = [count if count < n_ctx else None for count in seen]
    return {"n_ctx": n_ctx, "windows": windows}


def _told_by_rotary_tables(state: Weights, stated: Config) -> dict[str, Any]:
    if "blocks.0.attn.rotary_sin" not in state:
        return {}
    sin, cos = state["blocks.0.attn.rotary_sin"], state["blocks.0.attn.rotary_cos"]
    told: dict[str, Any] = {"rotary_dim": sin.shape[1], "least_n_ctx": len(sin)}
    if len(sin) < 2 or sin.shape[1] < 4:  # One pair turns by one radian, whatever the settings.
        return told
    adjacent = told["rotary_adjacent_pairs"] = sin[:, ::2].equal(sin[:, 1::2])
    if rare_fields(stated).keys() & ROTARY_SCALING.keys():
        return told
    pairs = slice(None, None, 2) if adjacent else slice(sin.shape[1] // 2)
    tables = [table[:, pairs] for name, table in state.items() if name.endswith("rotary_sin")]
    slowest = math.atan2(sin[1, -1], cos[1, -1])
    estimate = slowest ** (-sin.shape[1] / (sin.shape[1] - 2)) if slowest > 0 else 10_000
    rounded = [float(f"{estimate:.{digits}g}") for digits in range(1, 13)]
    for base in (stated.get("rotary_base", 10_000), *rounded):
        if isinstance(base, int | float) and all(_has_base(table, base) for table in tables):
            return told | {"rotary_base": base}
    raise CheckpointError(
        "its rotary angles are scaled, so pass the config that it was made with. " + STATES_DEFAULTS
    )


def _has_base(sines: Float[Tensor, "pos pair"], base: Number) -> bool:
    """Whether pair i turns by base^(−i / pairs) at each position, to within rounding."""
    positions, pairs = (torch.arange(size, dtype=torch.float64) for size in sines.shape)
    angles = positions[:, None] * base ** (-pairs / len(pairs))
    stored = torch.finfo(sines.dtype)
    allowed = 1e-6 * angles + stored.eps * angles.sin().abs() + stored.tiny * stored.eps
    return bool(((angles.sin() - sines).abs() <= allowed).all())


def _require_same_tables(built: Weights, state: Weights) -> None:
    for name, theirs in state.items():
        if name.endswith("rotary_sin"):
            length = min(len(theirs), len(built[name]))
            if not torch.allclose(built[name][:length].to(theirs), theirs[:length], atol=1e-3):
                raise CheckpointError(f"its {name} is not what the config's rotary settings give")


def _combine(told: Config, stated: Config) -> dict[str, Any]:
    """The fields of the architecture, from the file and the user, who must agree."""
    stated = {
        name: value
        for name, value in stated.items()
        if not (name in ("n_heads", "d_vocab", "d_vocab_out") and value == _WORKED_OUT)
        and not (name in ("d_mlp", "rotary_dim", "n_key_value_heads") and value is None)
    }
    for name in told.keys() & stated.keys():
        if told[name] != stated[name]:
            raise CheckpointError(f"its tensors show {name}={told[name]!r}, not {stated[name]!r}")
    chosen = {"n_heads": 1, "d_head": 1, "n_ctx": told.get("least_n_ctx"), **stated, **told}
    if chosen["n_ctx"] is None:
        raise CheckpointError(f"it has no table of positions, so pass n_ctx. {STATES_DEFAULTS}")
    chosen |= _windows(told, stated)
    if "normalization_type" not in told and stated.get("normalization_type", "LN") in ("LN", "RMS"):
        raise CheckpointError(
            "it has no norm weights, so pass normalization_type: 'LNPre' if LayerNorm was folded, "
            f"'RMSPre' if RMSNorm was, or None. {STATES_DEFAULTS}"
        )
    if chosen.get("attn_only", True):
        chosen |= {"d_mlp": None, "act_fn": None, "gated_mlp": False}
    else:
        chosen = {"act_fn": "relu", "d_mlp": 4 * told["d_model"]} | chosen
    if chosen.get("n_key_value_heads") == chosen["n_heads"]:
        chosen["n_key_value_heads"] = None
    return {name: value for name, value in chosen.items() if name in IMPLEMENTED}


def _windows(told: Config, stated: Config) -> dict[str, Any]:
    """The fields for local attention that the masks show, if the user's do not contradict them."""
    windows = told.get("windows")
    if windows is None:
        return {}
    size = next(filter(None, windows), None)
    kinds = ["global" if window is None else "local" for window in windows]
    shown = {"use_local_attn": True, "window_size": size, "attn_types": kinds} if size else {}
    both = {**shown, **stated}
    claimed = [None] * len(windows)
    if both.get("use_local_attn") and (both.get("window_size") or 0) < told["n_ctx"]:
        local = [kind == "local" for kind in both.get("attn_types") or ()]
        claimed = [both.get("window_size") if is_local else None for is_local in local]
    if claimed[: len(windows)] != windows:
        raise CheckpointError(f"its masks show the windows {windows} by layer, not {claimed}")
    return shown


def _assumed(architecture: Architecture, settled: set[str]) -> dict[str, Any]:
    """The fields that matter for this model, and that are at their defaults for want of a word."""
    moot = {"rare", "window_size", "attn_types", "attn_scale", "n_key_value_heads", "n_ctx"}
    moot |= {
        "d_mlp",
        "gated_mlp",
        "final_rms",
        "rotary_dim",
        "rotary_base",
        "rotary_adjacent_pairs",
    }
    if "windows" in settled:
        moot.add("use_local_attn")
    if not architecture.d_mlp:
        moot |= {"act_fn", "parallel_attn_mlp"}
    names = [each.name for each in fields(architecture)]
    return {name: getattr(architecture, name) for name in names if name not in moot | settled}
