"""A HookedTransformer's `.pt` file, which holds its weights but not its config.

Many models share one set of shapes: nothing in the file says whether attention is causal, or what
the norm's `eps` is. So the file shows what it can (`shown_fields`), the user's config is checked
against that (`chosen_fields`), and the remaining fields are TransformerLens's defaults.
"""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp.errors import CheckpointError, InputError, unknown
from interp.models.family import Header, Weights
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import build_transformer, plain_name
from interp.models.transformer.chosen_fields import assumed_fields, choose_fields
from interp.models.transformer.config_fields import CLASSIFIED, fields_of, rare_fields
from interp.models.transformer.rotary_tables import require_same_tables, scales_angles
from interp.models.transformer.shown_fields import shown_by
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER

MAX_CONFIG_BYTES = 1_000_000
_BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")
"""How the names end of the tensors that are not weights."""
_DTYPES = {"float64", "float32", "bfloat16", "float16"}


def read_config(config: object, keywords: Mapping[str, Any]) -> dict[str, Any]:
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


def _read_json(path: Path) -> object:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"The config {path} is past the limit of 1 MB.")
        return json.loads(path.read_bytes()) or {}
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The config {path} is not JSON: {error}.") from error


def read_state_dict(path: Path, config: Mapping[str, Any] | None) -> tuple[Header, Weights]:
    """A checkpoint's header and weights. With no `config`, the header lists what was assumed."""
    stated = config or {}
    state = _read_tensors(path)
    shown = shown_by(state, stated)
    architecture = Architecture(**choose_fields(shown, stated), rare=rare_fields(stated))
    weights = {name: weight for name, weight in state.items() if not name.endswith(_BUFFERS)}
    if "dtype" in stated:
        dtype = _dtype(stated["dtype"])
        weights = {name: weight.to(dtype) for name, weight in weights.items()}
    if scales_angles(stated) and HAS_HOOKED_TRANSFORMER:
        require_same_tables(build_transformer(architecture, weights).state_dict(), state)
    header: Header = {"kind": "transformer", "architecture": architecture.settings()}
    if config is None:
        header["assumed"] = assumed_fields(architecture, shown)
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


def _dtype(given: object) -> torch.dtype:
    name = str(given).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", given, sorted(_DTYPES))
    return getattr(torch, name)
