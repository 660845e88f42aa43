"""Other people's files, turned into a checkpoint's header and weights."""

import json
import pickle
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp.errors import CheckpointError
from interp.models.architecture import Architecture
from interp.models.checkpoints import Header, Weights
from interp.models.pair_start import NEAR_OFFSETS

_BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")
_JOINS = {None: "sum", "newton": "or", "prop": "propagator"}
_IMPLEMENTED = {"kind": "pairn", "J": 1, "t0": 0.99, "t0s": None, "learn_t0": False, "rowcap": True}
_READ = {"emb", "D", "r", "layers", "loop", "nopos", "tri", "pheads", "iters_trained"}


def read_state_dict(path: Path, **architecture: Any) -> tuple[Header, Weights]:
    """A HookedTransformer state dict. Only tensors are unpickled."""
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
    shape = Architecture.from_state_dict(state, **architecture)
    weights = {name: weight for name, weight in state.items() if not name.endswith(_BUFFERS)}
    return {"kind": "transformer", "architecture": asdict(shape)}, weights


def read_paper_export(path: Path) -> tuple[Header, Weights]:
    """A pair model in the JSON layout of Mohsenvand (2026)."""
    export = json.loads(path.read_bytes())
    meta, cfg = export["meta"], export["meta"]["cfg"]
    variants = [
        f"{key}={value!r}"
        for key, value in cfg.items()
        if key not in _READ and (key not in _IMPLEMENTED or value != _IMPLEMENTED[key])
    ]
    if cfg.get("tri") not in _JOINS:
        variants.append(f"tri={cfg['tri']!r}")
    if tuple(meta["near_offsets"]) != NEAR_OFFSETS:
        variants.append(f"near_offsets={meta['near_offsets']}")
    if variants:
        raise CheckpointError(f"it uses a variant that is not implemented: {', '.join(variants)}")
    weights = {}
    for entry in export["weights"]:
        name = ".".join(re.findall(r"\w+", entry["name"]))
        weight = torch.tensor(entry["data"], dtype=torch.float32).reshape(entry["shape"])
        name = name if name == "w" or name.startswith("blocks.") else f"start.{name}"
        weights[name] = weight.squeeze(0) if name.endswith(".om") else weight
    architecture = {
        "join": _JOINS[cfg.get("tri")],
        "layers": 1 if cfg.get("loop") else cfg["layers"],
        "looped": bool(cfg.get("loop")),
        "vertices": None if cfg.get("nopos") else meta["vertices"],
        "pool": meta.get("name_pool") or meta["vertices"],
        "d_embed": cfg["emb"],
        "d_state": cfg["D"],
        "rank": cfg["r"],
        "d_mlp": len(weights["blocks.0.f2"]),
        "channels": cfg.get("pheads", 4),
    }
    task = {"name": "search", "vertices": meta["vertices"]}
    return {"kind": "pair", "architecture": architecture, "task": task}, weights
