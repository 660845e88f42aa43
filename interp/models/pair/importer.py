"""Pair models in the JSON layout of their paper, turned into a checkpoint's header and weights."""

import json
import re
from pathlib import Path

import torch

from interp.errors import CheckpointError
from interp.models.family import Header, Weights
from interp.models.pair.start import NEAR_OFFSETS

_JOINS = {None: "sum", "newton": "or", "prop": "propagator"}
_IMPLEMENTED = {"kind": "pairn", "J": 1, "t0": 0.99, "t0s": None, "learn_t0": False, "rowcap": True}
_READ = {"emb", "D", "r", "layers", "loop", "nopos", "tri", "pheads", "iters_trained"}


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
