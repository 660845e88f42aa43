"""A run's folder holds one run: one process at a time, one task, and one attempt's snapshots."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import filelock
import torch

from interp.errors import CheckpointError, InputError
from interp.files import require_writable
from interp.fingerprints import code_of, digest, settings_of
from interp.models.checkpoints import describe, read_tensors, write_tensors
from interp.models.family import Header, Model, Weights
from interp.tasks.base import Task
from interp.training.curves import Points
from interp.training.recipe import Recipe

LABELLED_INPUTS = 1024
"""How many of a task's inputs and answers go into its digest."""
LABELLED_AT_ONCE = 16
"""Few, since a large vocabulary makes the answers large."""
_NOT_THE_USERS = ("interp", "abc", "builtins")


@dataclass
class Counters:
    """How far a run has come. `examples` and `seconds` include those of failed attempts."""

    attempt: int = 0
    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    curves: Points = field(default_factory=dict)


@dataclass(frozen=True)
class RunFolder:
    """Where one run keeps its snapshots, and all that it needs to resume.

    Attributes:
        path: The folder.
        identity: The run's recipe, settings, hooks and seed.
        code: Its `digest_of_code`.
    """

    path: Path
    identity: dict[str, Any]
    code: str | None

    @property
    def progress_file(self) -> Path:
        return self.path / "progress.safetensors"

    def snapshot_files(self) -> list[Path]:
        return list(self.path.glob("step-*.safetensors"))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The lock goes with the process, even if that is killed."""
        lock = filelock.FileLock(require_writable(self.path / ".lock"), blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another run is training in {self.path}. Use a new folder."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def save_progress(self, counters: Counters, tensors: Weights) -> None:
        header = {"identity": self.identity, "code": self.code, **asdict(counters)}
        write_tensors(self.progress_file, header, tensors)

    def read_progress(self) -> tuple[Counters, Weights]:
        """What was last saved. In a new folder, the counters are at 0 and there are no tensors."""
        if not self.progress_file.exists():
            if self.snapshot_files():
                raise InputError(f"{self.path} holds another run's snapshots. Use a new folder.")
            return Counters(), {}
        try:
            header, tensors = read_tensors(self.progress_file)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {self.progress_file}: {error}.") from error
        self._require_same_run(header)
        counts = {
            counter.name: header[counter.name]
            for counter in fields(Counters)
            if counter.name in header
        }
        return Counters(**counts), tensors

    def _require_same_run(self, header: Header) -> None:
        if header.get("identity") != self.identity:
            raise InputError(
                f"{self.path} holds a run with another recipe or seed. Use a new folder."
            )
        if header.get("code") != self.code:
            raise InputError(
                f"{self.path} holds a run from before the task or a hook was changed. Use a new "
                "folder, or delete this one."
            )

    def save_snapshot(self, model: Model, step: int) -> None:
        write_tensors(self.path / f"step-{step:06}.safetensors", *describe(model))

    def remove_snapshots_after(self, step: int) -> None:
        """Those of an attempt that was given up, or of steps that are about to be done again."""
        for file in self.snapshot_files():
            number = file.stem.removeprefix("step-")
            if number.isdigit() and int(number) > step:
                file.unlink()


def digest_of_code(recipe: Recipe, hooks: Sequence[Callable[..., Any]]) -> str | None:
    """What a recipe's settings cannot say: the user's own code, and the data that it gives.

    The code shows an edit that changes few answers. The data shows an edit to what the code calls.
    A run with no code of the user's has no digest.
    """
    classes = [*_users_classes(recipe.task), *_users_classes(recipe)]
    if not classes and not hooks:
        return None
    parts = _sample_of(recipe.task)
    parts += [settings_of(hook) for hook in hooks]
    for function in (*_methods_of(classes), *hooks):
        parts += code_of(function)
    return digest(*parts)


def _users_classes(instance: object) -> list[type]:
    """Those of its class and its bases that the user wrote."""
    classes = type(instance).__mro__
    return [each for each in classes if each.__module__.partition(".")[0] not in _NOT_THE_USERS]


def _methods_of(classes: Sequence[type]) -> Iterator[Callable[..., Any]]:
    for each in classes:
        for _, member in sorted(vars(each).items()):
            if inspect.isfunction(member):
                yield member


def _sample_of(task: Task) -> list[object]:
    """Some fixed inputs, the task's words, and digests of the right answers."""
    toks = task.draw(LABELLED_INPUTS, torch.Generator().manual_seed(0))
    answers = [digest(*task.answers(chunk)) for chunk in toks.split(LABELLED_AT_ONCE)]
    split = [task.split_record()] if task.split_record() else []
    return [toks, list(task.vocab), list(task.outputs), *answers, *split]
