"""A run's folder holds one run: one process at a time, one task, and one attempt's snapshots."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from interp.errors import InputError
from interp.files import require_writable
from interp.fingerprints import code_of, digest, settings_of
from interp.training.recipe import Recipe

LABELLED_INPUTS = 1024
"""How many of a task's inputs and answers go into its digest."""


@contextmanager
def holding(folder: Path | None) -> Iterator[None]:
    """Keep other runs out of a folder. The lock goes with the process, even if that is killed."""
    if folder is None:
        yield
        return
    lock = filelock.FileLock(require_writable(folder / ".lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(f"Another run is training in {folder}. Use a new folder.") from error
    try:
        yield
    finally:
        lock.release()


def remove_snapshots_after(folder: Path, step: int) -> None:
    """Those of an attempt that has been given up, or of steps that are about to be done again."""
    for file in folder.glob("step-*.safetensors"):
        number = file.stem.removeprefix("step-")
        if number.isdigit() and int(number) > step:
            file.unlink()


def digest_of_code(recipe: Recipe, hooks: Sequence[Callable[..., Any]]) -> str | None:
    """What a recipe's settings cannot say: the user's own code, and the data that it gives.

    The code shows an edit that changes few answers. The data shows an edit to what the code calls.
    """
    classes = [*type(recipe.task).__mro__, *type(recipe).__mro__]
    own = [x for x in classes if x.__module__.split(".")[0] not in ("interp", "abc", "builtins")]
    if not own and not hooks:
        return None
    methods = [x for each in own for _, x in sorted(vars(each).items()) if inspect.isfunction(x)]
    toks = recipe.task.draw(LABELLED_INPUTS, torch.Generator().manual_seed(0))
    data: list[Any] = [toks, [*recipe.task.vocab], [*recipe.task.outputs]]
    for some in toks.split(16):  # A large vocabulary makes the answers large.
        data.append(digest(*recipe.task.answers(some)))
    data += [settings_of(hook) for hook in hooks]
    return digest(*data, *(part for function in (*methods, *hooks) for part in code_of(function)))
