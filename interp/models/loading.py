"""`load_model`: from a shipped name or a file to a model that is ready for analysis."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from interp.errors import CheckpointError, InputError, InterpError, TooLargeError, unknown
from interp.files import PathLike
from interp.models.checkpoints import read_tensors, rebuild
from interp.models.importers import read_paper_export, read_state_dict
from interp.models.records import record_of, task_for
from interp.models.running import same_predictions
from interp.models.transformer import Model, fold_and_centre, is_transformer
from interp.tasks.base import Task

_PACKAGE = Path(__file__).parent.parent
SHIPPED = next(p for p in (_PACKAGE / "checkpoints", _PACKAGE.parent / "checkpoints") if p.exists())
"""Inside the package in a wheel, and beside it in a clone."""

MAX_FILE_BYTES = {".safetensors": 4e9, ".pt": 4e9, ".pth": 4e9, ".json": 1e8}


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
    device: str | torch.device = "cpu",
    fold: bool = True,
    **architecture: Any,
) -> Model:
    """Load a shipped model, a checkpoint, a HookedTransformer state dict or a paper's export.

    >>> load_model("first-unique").cfg.n_heads
    3

    `task` is recorded on the model, for files that name none. Transformers come back folded and
    centred unless `fold` is off. For a state dict, `architecture` gives what shapes cannot tell,
    such as `act_fn="gelu"` or `attention_dir="bidirectional"` (the default is causal).
    """
    name = str(source)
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
    if architecture and suffix in (".safetensors", ".json"):
        raise InputError(f"{path} records its architecture, so {list(architecture)} cannot be set.")
    try:
        read = {".safetensors": read_tensors, ".json": read_paper_export}.get(suffix)
        contents = read(path) if read else read_state_dict(path, **architecture)
        model = rebuild(*contents)
    except InterpError as error:
        raise CheckpointError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # A damaged file can hold anything where a field should be.
        fault = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"Cannot load {path}: it is damaged or foreign ({fault}).") from error
    if fold and is_transformer(model):
        # TransformerLens 3.9 folds a square W_in along the wrong axis, so the result is checked.
        fold_and_centre(folded := rebuild(*contents))
        model = folded if same_predictions(model, folded) else model
    if task is not None:
        model.interp_record = replace(record_of(model), task=task_for(model, task))
    return model if str(device) == "cpu" else model.to(choose_device(device))


def load_snapshots(source: PathLike, **options: Any) -> dict[int, Model]:
    """A training run's snapshots by step, from a shipped name or the run's folder."""
    shipped = {path.name: path for path in (SHIPPED / "snapshots").glob("*")}
    files = sorted(shipped.get(str(source), Path(source)).glob("step-*.safetensors"))
    if not files:
        raise CheckpointError(
            f"{source} holds no snapshots. Expected a training run's folder, or one of: "
            f"{', '.join(shipped)}."
        )
    models = [load_model(file, **options) for file in files]
    return {record_of(model).training["step"]: model for model in models}
