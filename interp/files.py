"""Atomic writes: a reader sees the earlier file or the whole new one, never a part."""

import os
import uuid
from pathlib import Path

from interp.errors import InputError

PathLike = str | os.PathLike[str]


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
