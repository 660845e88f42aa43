"""`load_model`: from a shipped name or a file to a model that is ready for analysis."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from interp.errors import CheckpointError, InputError, InterpError, TooLargeError, unknown
from interp.files import PathLike
from interp.models.checkpoints import read_tensors, rebuild
from interp.models.family import FAMILIES, Family, Header, Model, TaskChoice, Weights, family_of
from interp.models.records import record_of, update_record
from interp.models.scoring import score

_PACKAGE = Path(__file__).parent.parent
SHIPPED = next(p for p in (_PACKAGE / "checkpoints", _PACKAGE.parent / "checkpoints") if p.exists())
"""Inside the package in a wheel, and beside it in a clone."""
MAX_FILE_BYTES = 4e9
MAX_JSON_BYTES = 1e8
RUN_IDENTITY = ("recipe", "settings", "hooks", "seed")
"""The entries of a training record that all the snapshots of one run share."""
LEAST_ACCURACY = 0.95
"""What a file with no config must score on its task, for the defaults to be believed."""
STATES_DEFAULTS = (
    "A config or a keyword states that the fields it does not name are TransformerLens's defaults, "
    "so config={} states the defaults"
)


def shipped_models() -> list[str]:
    """List the trained models that come with the package.

    >>> "first-unique" in shipped_models()
    True

    Returns:
        The names that `load_model` knows.
    """
    return sorted(path.stem for path in SHIPPED.glob("*.safetensors"))


def load_model(
    source: PathLike,
    *,
    task: TaskChoice = None,
    config: object = None,
    device: str | torch.device = "cpu",
    fold: bool = True,
    **fields: Any,
) -> Model:
    """Load a shipped model, a checkpoint, a TransformerLens state dict or a paper's export.

    >>> load_model("first-unique").cfg.n_heads
    3

    Args:
        source: A shipped model's name, or a `.safetensors`, `.pt`, `.pth` or `.json` file.
        task: Recorded on the model, for files that name none.
        config: For a state dict, its TransformerLens config, or a dict or JSON file of its
            fields. This, or any of `fields`, states that the fields left unnamed are
            TransformerLens's defaults, so `config={}` states them all. With neither, the file is
            refused unless it scores at least 95% on `task`.
        device: Where the model is put.
        fold: Whether norms are folded into the weights, and those centred, where that is exact.
        **fields: Fields of the config, such as `attention_dir="bidirectional"`.

    Returns:
        The model, in evaluation mode.
    """
    path = _find(str(source))
    header, weights = _read(path, config, fields)
    with blaming(path):
        model = rebuild(header, weights)
        family = family_of(model)
    if task is not None:
        family = family_of(model, task)
        update_record(model, task=family.task)
    if "assumed" in header and path.suffix.lower() != ".safetensors":
        _require_defaults_to_fit(path, family)
    if fold:
        folded = family.folded(header, weights)
        update_record(folded, **vars(record_of(model)))
        model = folded
    if str(device) != "cpu":
        model = model.to(choose_device(device))
    return model


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, or else CUDA if there is one. MPS is used only on request."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=chosen)
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        raise InputError(f"Cannot use device {device!r}: {str(error).splitlines()[0]}") from error
    return chosen


def _readers() -> dict[str, type[Family]]:
    """The family that reads each kind of file, other than a checkpoint."""
    return {suffix: family for family in FAMILIES for suffix in family.suffixes}


def _find(name: str) -> Path:
    path = SHIPPED / f"{name}.safetensors" if name in shipped_models() else Path(name).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix or len(path.parts) > 1:
            raise CheckpointError(f"There is no file {path}.")
        raise unknown("model", name, shipped_models())
    known = [".safetensors", *_readers()]
    if suffix not in known:
        raise CheckpointError(f"Cannot load {path}: expected one of {', '.join(known)}.")
    limit = MAX_JSON_BYTES if suffix == ".json" else MAX_FILE_BYTES
    if path.stat().st_size > limit:
        raise TooLargeError(f"{path} is past the limit of {limit / 1e6:,.0f} MB.")
    return path


def _read(path: Path, config: object, fields: Mapping[str, Any]) -> tuple[Header, Weights]:
    reader = _readers().get(path.suffix.lower())
    stated = None
    if config is not None or fields:
        stated = reader.read_config(config, fields) if reader else None
        if stated is None:
            names = ", ".join(fields) or "config"
            raise InputError(f"{path} records its architecture, so {names} cannot be set.")
    with blaming(path):
        return reader.read_file(path, stated) if reader else read_tensors(path)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong inside a block into an error that names the file."""
    try:
        yield
    except InterpError as error:
        raise CheckpointError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # A damaged file can hold anything where a field should be.
        fault = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"Cannot load {path}: it is damaged or foreign ({fault}).") from error


def _require_defaults_to_fit(path: Path, family: Family) -> None:
    """With no word from the user, only a high score on the task speaks for the defaults."""
    evidence = ""
    if (task := family.task) is not None:
        right = score(family, task, task.sample(1000, seed=42).toks).right
        accuracy = float(right.double().mean())
        if accuracy >= LEAST_ACCURACY:
            return
        evidence = (
            f" With the defaults it scores {accuracy:.1%} on {task.name}, short of the "
            f"{LEAST_ACCURACY:.0%} that would speak for them."
        )
    assumed = ", ".join(record_of(family.model).assumed)
    raise CheckpointError(
        f"Cannot load {path}: a state dict does not record {assumed}.{evidence} "
        "Pass its config as config= (--config on the command line), or the fields that differ as "
        f"keywords (--shape). {STATES_DEFAULTS}."
    )


def load_snapshots(source: PathLike, **options: Any) -> dict[int, Model]:
    """Load a model as it was at several steps of its training.

    >>> steps = list(load_snapshots("first-unique"))
    >>> steps[0], steps[-1]
    (0, 3000)

    Args:
        source: A shipped model's name, or the `run_dir` of a run.
        **options: Passed to `load_model` for each snapshot, such as `task=`.

    Returns:
        The models by step.
    """
    shipped = {path.name: path for path in (SHIPPED / "snapshots").glob("*")}
    folder = shipped.get(str(source), Path(source).expanduser())
    files = sorted(folder.glob("step-*.safetensors"))
    if not files:
        raise CheckpointError(
            f"{source} holds no snapshots. Expected a training run's folder, or one of: "
            f"{', '.join(shipped)}."
        )
    models = [load_model(file, **options) for file in files]
    records = [record_of(model).training for model in models]
    runs = {str([record.get(entry) for entry in RUN_IDENTITY]) for record in records}
    if len(runs) > 1:
        raise CheckpointError(
            f"{source} holds snapshots of {len(runs)} runs, with different recipes or seeds. "
            "Move each run's to a folder of its own."
        )
    return {record["step"]: model for record, model in zip(records, models, strict=True)}
