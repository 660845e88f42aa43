"""The checkpoint format: safetensors weights, with a JSON header under the key `interp`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from interp.errors import CheckpointError, InputError
from interp.files import PathLike, write_atomically
from interp.models.hooks import has_own_modules, hooked_sites
from interp.models.pair.model import PairConfig, PairModel
from interp.models.records import Record, record_of, require_model
from interp.models.running import same_predictions
from interp.models.transformer.architecture import Architecture, require_weights
from interp.models.transformer.building import build_transformer, weight_shapes
from interp.models.transformer.exporting import export_transformer
from interp.models.transformer.masks import Mask, attach_masks, masks_of
from interp.models.transformer.versions import Model
from interp.tasks import get_task

FORMAT_VERSION = 1

Header = dict[str, Any]
Weights = dict[str, Tensor]


def describe(model: Model) -> tuple[Header, Weights]:
    """Everything that a checkpoint holds."""
    record = record_of(model)
    if isinstance(model, PairModel):
        settings, weights = asdict(model.cfg), dict(model.named_parameters())
    else:
        architecture, weights = export_transformer(model)
        settings = architecture.settings()
    header = {
        "kind": "pair" if isinstance(model, PairModel) else "transformer",
        "architecture": settings,
        "masks": [asdict(mask) for mask in masks_of(model)],
        "task": record.task and record.task.settings(),
        "training": dict(record.training),
    }
    if record.assumed:
        header["assumed"] = dict(record.assumed)
    return header, {name: weight.detach().cpu() for name, weight in weights.items()}


def rebuild(header: Header, weights: Mapping[str, Tensor]) -> Model:
    """The model that `describe` described. Shapes are checked before anything is allocated."""
    model: Model
    if header["kind"] == "pair":
        config = PairConfig(**header["architecture"])
        with torch.device("meta"):
            shapes = {name: tuple(w.shape) for name, w in PairModel(config).named_parameters()}
        require_weights(weights, shapes)
        model = PairModel(config, torch.Generator()).eval()
        for name, weight in model.named_parameters():
            weight.data = weights[name].to(weights["w"].dtype, copy=True)
    elif header["kind"] == "transformer":
        architecture = Architecture(**header["architecture"])
        require_weights(weights, weight_shapes(architecture))
        model = build_transformer(architecture, weights)
        attach_masks(model, [Mask(**mask) for mask in header.get("masks", ())])
    else:
        raise CheckpointError(f"it holds an unknown kind of model, {header['kind']!r}")
    task = get_task(**header["task"]) if header.get("task") else None
    model.interp_record = Record(
        task, dict(header.get("training", {})), dict(header.get("assumed", {}))
    )
    return model


def describe_whole(model: Model) -> tuple[Header, Weights]:
    """As `describe`, but refuses a model that `rebuild` would not make the same."""
    if has_own_modules(model):
        raise CheckpointError("it has modules of your own, whose code a file cannot hold.")
    header, weights = describe(model)
    copy = rebuild(header, weights)
    if not isinstance(model, PairModel) and not same_predictions(model, copy):
        raise CheckpointError(
            "it has a feature that the format does not record: a copy gives other probabilities."
        )
    return header, weights


def write_tensors(path: PathLike, header: Header, tensors: Mapping[str, Tensor]) -> Path:
    packed = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    metadata = {"interp": json.dumps({"format": FORMAT_VERSION} | header)}
    return write_atomically(path, safetensors.torch.save(packed, metadata))


def read_tensors(path: Path) -> tuple[Header, Weights]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("interp")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"it is truncated or not a safetensors file ({error})") from error
    if text is None:
        raise CheckpointError("it is a safetensors file that interp did not write")
    header = json.loads(text)
    if header["format"] > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format {header['format']}, which is newer than the {FORMAT_VERSION} that "
            "this release reads; upgrade interp"
        )
    return header, tensors


def save_model(model: Model, path: PathLike) -> Path:
    """Write a model with its masks, task and training record, atomically.

    A model that would not come back the same is refused.
    """
    require_model(model)
    if Path(path).suffix.lower() != ".safetensors":
        raise InputError(f"A checkpoint's name ends in .safetensors, got {str(path)!r}.")
    if sites := hooked_sites(model):
        raise CheckpointError(
            f"A file cannot hold the hooks at {', '.join(sites[:3])}. Remove them with "
            "model.reset_hooks(including_permanent=True), save, and attach them after loading."
        )
    try:
        header, weights = describe_whole(model)
    except (CheckpointError, InputError) as error:
        raise CheckpointError(f"This model cannot be saved: {error}") from error
    return write_tensors(path, header, weights)
