"""Pair models in the JSON layout of their paper, turned into a checkpoint's header and weights."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from interp.errors import CheckpointError
from interp.models.family import Header, Weights
from interp.models.pair.model import PairConfig
from interp.models.pair.start import NEAR_OFFSETS

Json = dict[str, Any]

_JOINS = {None: "sum", "newton": "or", "prop": "propagator"}
"""Our name for each value of the setting `tri`."""
_FIXED = {"kind": "pairn", "J": 1, "t0": 0.99, "t0s": None, "learn_t0": False, "rowcap": True}
"""The settings of which only this one value is implemented."""
_FREE = {"emb", "D", "r", "layers", "loop", "nopos", "tri", "pheads", "iters_trained"}
"""The settings that may vary."""


def read_paper_export(path: Path) -> tuple[Header, Weights]:
    """A pair model in the JSON layout of Mohsenvand (2026)."""
    export = json.loads(path.read_bytes())
    meta = export["meta"]
    _require_implemented(meta)
    weights = _weights(export["weights"])
    header = {
        "kind": "pair",
        "architecture": _architecture(meta, weights),
        "task": {"name": "search", "vertices": meta["vertices"]},
    }
    return header, weights


def _require_implemented(meta: Json) -> None:
    cfg = meta["cfg"]
    variants = []
    for key, value in cfg.items():
        if key not in _FREE and (key, value) not in _FIXED.items():
            variants.append(f"{key}={value!r}")
    if cfg.get("tri") not in _JOINS:
        variants.append(f"tri={cfg['tri']!r}")
    if tuple(meta["near_offsets"]) != NEAR_OFFSETS:
        variants.append(f"near_offsets={meta['near_offsets']}")
    if variants:
        raise CheckpointError(f"it uses a variant that is not implemented: {', '.join(variants)}")


def _weights(entries: list[Json]) -> Weights:
    weights = {}
    for entry in entries:
        name = _our_name(entry["name"])
        weight = torch.tensor(entry["data"], dtype=torch.float32).reshape(entry["shape"])
        if name.endswith(".om"):  # The export gives it a leading axis with one entry.
            weight = weight.squeeze(0)
        weights[name] = weight
    return weights


def _our_name(exported: str) -> str:
    """The name of a weight in a `PairModel`.

    >>> _our_name("['blocks'][0]['f1']"), _our_name("['tok']")
    ('blocks.0.f1', 'start.tok')
    """
    name = ".".join(re.findall(r"\w+", exported))
    if name == "w" or name.startswith("blocks."):
        return name
    return f"start.{name}"


def _architecture(meta: Json, weights: Weights) -> Json:
    """The fields of a `PairConfig`."""
    cfg = meta["cfg"]
    looped = bool(cfg.get("loop"))
    return {
        "join": _JOINS[cfg.get("tri")],
        "layers": 1 if looped else cfg["layers"],
        "looped": looped,
        "vertices": None if cfg.get("nopos") else meta["vertices"],
        "pool": meta.get("name_pool") or meta["vertices"],
        "d_embed": cfg["emb"],
        "d_state": cfg["D"],
        "rank": cfg["r"],
        "d_mlp": len(weights["blocks.0.f2"]),
        "channels": cfg.get("pheads", PairConfig.channels),
    }
