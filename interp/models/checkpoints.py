"""The checkpoint format: safetensors weights, with a JSON header under the key `interp`."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from interp.errors import CheckpointError, InputError
from interp.files import PathLike, write_atomically
from interp.models.copies import same_predictions
from interp.models.family import FAMILIES, Family, Header, Model, TaskChoice, Weights, family_of
from interp.models.records import record_of, update_record
from interp.tasks import get_task

FORMAT_VERSION = 2
"""The newest format that this release reads."""
LATER_KEYS = {"hugging_face": 2}
"""The keys of a header that format 1 lacks, each with the format that brought it."""
RESERVED_KEYS = {"format", "kind", "task", "training", "assumed"}


def save_model(model: Model, path: PathLike, *, task: TaskChoice = None) -> Path:
    """Write a model to a file, with its task and its training record.

    A model that would not come back the same is refused, and the write is atomic.

    >>> import interp, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = save_model(interp.load_model("first-unique"), f"{folder}/mine.safetensors")
    ...     interp.record_of(interp.load_model(file)).task.name
    'first-unique'

    Args:
        model: Any model without hooks.
        path: Where to write. It ends in `.safetensors`.
        task: The task to record, if it is a built-in one. Default: the model's own.

    Returns:
        The file, which `load_model` reads.
    """
    family = family_of(model, task)
    if Path(path).suffix.lower() != ".safetensors":
        raise InputError(f"A checkpoint's name ends in .safetensors, got {str(path)!r}.")
    if family.hooks.users_places:
        raise CheckpointError(
            f"A file cannot hold the hooks at {family.hooks.in_words}. Remove them with "
            "model.reset_hooks(including_permanent=True), save, and attach them after loading."
        )
    try:
        header, weights = describe_whole(family)
    except (CheckpointError, InputError) as error:
        raise CheckpointError(f"This model cannot be saved: {error}") from error
    if task is not None:
        header["task"] = family.require_task().settings()
    return write_tensors(path, header, weights)


def describe(model: Model) -> tuple[Header, Weights]:
    """Everything that a checkpoint holds: the family's part, and the model's record."""
    family = family_of(model)
    record = record_of(model)
    own_part, weights = family.describe()
    for key in own_part.keys() & RESERVED_KEYS:
        raise CheckpointError(f"its family describes it under {key!r}, which the format uses.")
    header = {
        "kind": family.checkpoint_kind,
        **own_part,
        "task": record.task.settings() if record.task else None,
        "training": dict(record.training),
    }
    if record.assumed:
        header["assumed"] = dict(record.assumed)
    return header, {name: weight.detach().cpu() for name, weight in weights.items()}


def rebuild(header: Header, weights: Weights) -> Model:
    """The model that `describe` described."""
    by_kind = {family.checkpoint_kind: family for family in FAMILIES if family.checkpoint_kind}
    if header["kind"] not in by_kind:
        raise CheckpointError(f"it holds an unknown kind of model, {header['kind']!r}")
    model = by_kind[header["kind"]].rebuild(header, weights)
    update_record(
        model,
        task=get_task(**header["task"]) if header.get("task") else None,
        training=dict(header.get("training", {})),
        assumed=dict(header.get("assumed", {})),
    )
    return model


def describe_whole(family: Family) -> tuple[Header, Weights]:
    """As `describe`, but refuses a model that `rebuild` would not make the same."""
    header, weights = describe(family.model)
    rebuilt = family_of(rebuild(header, weights))
    if family.hooks.users_classes() != rebuilt.hooks.users_classes():
        raise CheckpointError("it has modules of your own, whose code a file cannot hold.")
    if rebuilt.dtype != family.dtype:
        raise CheckpointError(f"its family rebuilds it in {rebuilt.dtype}, not {family.dtype}.")
    if not same_predictions(family, rebuilt):
        raise CheckpointError(
            "it has a feature that the format does not record: a copy gives other probabilities."
        )
    return header, weights


def write_tensors(path: PathLike, header: Header, tensors: Mapping[str, Tensor]) -> Path:
    """Write a file of this format, atomically."""
    packed = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    metadata = {"interp": json.dumps({"format": _oldest_format(header)} | header)}
    return write_atomically(path, safetensors.torch.save(packed, metadata))


def _oldest_format(header: Header) -> int:
    """The first format that holds this header, so that every release that can read it will."""
    return max((LATER_KEYS[key] for key in header if key in LATER_KEYS), default=1)


def read_tensors(path: Path) -> tuple[Header, Weights]:
    """What `write_tensors` wrote, in this release or an earlier one."""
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
