"""Atomic writes: a reader sees the earlier file or the whole new one, never a part."""

import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from interp.errors import InputError

PathLike = str | os.PathLike[str]


def require_writable(
    path: PathLike, *suffixes: str, inputs: Iterable[PathLike | None] = ()
) -> Path:
    """Test an output before the work, so that a slip costs neither the run nor an input.

    Args:
        path: The file to be written. Its folder need not exist yet.
        *suffixes: The endings that its name may have. Default: any.
        inputs: Files that it must not replace.

    Returns:
        The path, with `~` expanded.
    """
    target = Path(path).expanduser()
    if suffixes and target.suffix.lower() not in suffixes:
        raise InputError(
            f"The name of this output must end in {' or '.join(suffixes)}, got {path}."
        )
    try:
        for given in filter(None, inputs):
            if Path(given).expanduser().resolve() == target.resolve():
                raise InputError(f"The output {path} would replace the input {given}.")
        if target.is_dir():
            raise InputError(f"Cannot write {target}: it is a folder.")
        nearest_folder = next(folder for folder in target.absolute().parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest_folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error
    return target


def write_atomically(path: PathLike, content: str | bytes) -> Path:
    """Write beside `path`, flush to disk, then rename over it."""
    target = Path(path).expanduser()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error
    return target
