"""`load_model`: from a shipped name or a file to a model that is ready for analysis."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from interp.errors import CheckpointError, InputError, InterpError, TooLargeError, unknown
from interp.files import PathLike
from interp.models.checkpoints import Header, Weights, read_tensors, rebuild
from interp.models.pair.importer import read_paper_export
from interp.models.records import record_of, task_for
from interp.models.running import same_predictions
from interp.models.scoring import score
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import can_fold, fold_and_centre
from interp.models.transformer.state_dicts import (
    STATES_DEFAULTS,
    Config,
    read_config,
    read_state_dict,
)
from interp.models.transformer.versions import Model
from interp.tasks.base import Task

_PACKAGE = Path(__file__).parent.parent
SHIPPED = next(p for p in (_PACKAGE / "checkpoints", _PACKAGE.parent / "checkpoints") if p.exists())
"""Inside the package in a wheel, and beside it in a clone."""

MAX_FILE_BYTES = {".safetensors": 4e9, ".pt": 4e9, ".pth": 4e9, ".json": 1e8}
RUN_IDENTITY = ("recipe", "settings", "hooks", "seed")
LEAST_ACCURACY = 0.95
"""What a state dict with no config must score on its task, for the defaults to be believed."""


def shipped_models() -> list[str]:
    """The names that `load_model` knows."""
    return sorted(path.stem for path in SHIPPED.glob("*.safetensors"))


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, or else CUDA if there is one. MPS is used only on request."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=chosen)
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        raise InputError(f"Cannot use device {device!r}: {str(error).splitlines()[0]}") from error
    return chosen


def load_model(
    source: PathLike,
    *,
    task: Task | str | None = None,
    config: Any = None,
    device: str | torch.device = "cpu",
    fold: bool = True,
    **fields: Any,
) -> Model:
    """Load a shipped model, a checkpoint, a HookedTransformer state dict or a paper's export.

    >>> load_model("first-unique").cfg.n_heads
    3

    Args:
        source: A shipped model's name, or a `.safetensors`, `.pt`, `.pth` or `.json` file.
        task: Recorded on the model, for files that name none.
        config: For a state dict, its `HookedTransformerConfig`, or a dict or JSON file of its
            fields. This, or any of `fields`, states that the fields left unnamed are
            TransformerLens's defaults, so `config={}` states them all. With neither, the file is
            refused unless it scores at least 95% on `task`.
        device: Where the model is put.
        fold: Whether a Transformer comes back with its norms folded and its weights centred.
        **fields: Fields of the config, such as `attention_dir="bidirectional"`.
    """
    path = _find(str(source))
    is_state_dict = path.suffix.lower() in (".pt", ".pth")
    is_stated = config is not None or bool(fields)
    if is_stated and not is_state_dict:
        names = ", ".join(fields) or "config"
        raise InputError(f"{path} records its architecture, so {names} cannot be set.")
    header, weights, model = _read(path, read_config(config, fields) if is_stated else None)
    if task is not None:
        model.interp_record = replace(record_of(model), task=task_for(model, task))
    if is_state_dict and not is_stated:
        _require_defaults_to_fit(path, model)
    if fold and header["kind"] == "transformer":
        model = _folded(model, header, weights)
    return model if str(device) == "cpu" else model.to(choose_device(device))


def _find(name: str) -> Path:
    path = SHIPPED / f"{name}.safetensors" if name in shipped_models() else Path(name).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix or len(path.parts) > 1:
            raise CheckpointError(f"There is no file {path}.")
        raise unknown("model", name, shipped_models())
    if suffix not in MAX_FILE_BYTES:
        raise CheckpointError(f"Cannot load {path}: expected one of {', '.join(MAX_FILE_BYTES)}.")
    if path.stat().st_size > MAX_FILE_BYTES[suffix]:
        raise TooLargeError(f"{path} is past the limit of {MAX_FILE_BYTES[suffix] / 1e6:,.0f} MB.")
    return path


def _read(path: Path, stated: Config | None) -> tuple[Header, Weights, Model]:
    try:
        if path.suffix.lower() == ".safetensors":
            header, weights = read_tensors(path)
        elif path.suffix.lower() == ".json":
            header, weights = read_paper_export(path)
        else:
            header, weights = read_state_dict(path, stated)
        return header, weights, rebuild(header, weights)
    except InterpError as error:
        raise CheckpointError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # A damaged file can hold anything where a field should be.
        fault = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"Cannot load {path}: it is damaged or foreign ({fault}).") from error


def _require_defaults_to_fit(path: Path, model: Model) -> None:
    """With no word from the user, only a high score on the task speaks for the defaults."""
    record = record_of(model)
    evidence = ""
    if record.task is not None:
        right = score(model, record.task, record.task.sample(1000, seed=42).toks).right
        if (accuracy := float(right.double().mean())) >= LEAST_ACCURACY:
            return
        evidence = (
            f" With the defaults it scores {accuracy:.1%} on {record.task.name}, short of the "
            f"{LEAST_ACCURACY:.0%} that would speak for them."
        )
    raise CheckpointError(
        f"Cannot load {path}: a state dict does not record {', '.join(record.assumed)}.{evidence} "
        "Pass its config as config= (--config on the command line), or the fields that differ as "
        f"keywords (--shape). {STATES_DEFAULTS}."
    )


def _folded(model: Model, header: Header, weights: Weights) -> Model:
    """A folded copy, or the model itself if folding would change its probabilities."""
    if not can_fold(Architecture(**header["architecture"]), weights["embed.W_E"].dtype):
        return model
    fold_and_centre(folded := rebuild(header, weights))
    folded.interp_record = record_of(model)
    # TransformerLens 3.9 folds a square W_in along the wrong axis, so the result is checked.
    return folded if same_predictions(model, folded) else model


def load_snapshots(source: PathLike, **options: Any) -> dict[int, Model]:
    """A training run's snapshots by step, from a shipped name or the run's folder."""
    shipped = {path.name: path for path in (SHIPPED / "snapshots").glob("*")}
    files = sorted(shipped.get(str(source), Path(source).expanduser()).glob("step-*.safetensors"))
    if not files:
        raise CheckpointError(
            f"{source} holds no snapshots. Expected a training run's folder, or one of: "
            f"{', '.join(shipped)}."
        )
    models = [load_model(file, **options) for file in files]
    runs = {str([record_of(model).training.get(x) for x in RUN_IDENTITY]) for model in models}
    if len(runs) > 1:
        raise CheckpointError(
            f"{source} holds snapshots of {len(runs)} runs, with different recipes or seeds. "
            "Move each run's to a folder of its own."
        )
    return {record_of(model).training["step"]: model for model in models}
