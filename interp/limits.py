"""Size checks that run before the work, so that a request too large for memory fails at once."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from interp.errors import TooLargeError

CHUNK_ELEMENTS = 2**20
"""Numbers in the largest tensor of one chunk of work: small enough to stay in the CPU's cache."""
LOGIT_ELEMENTS = 2**24
"""Logits in one chunk. A large vocabulary fits no cache, so this only bounds the memory."""


CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_memory(device: torch.device | None = None) -> int:
    """Bytes that this process can still take: on a GPU, or else under every limit on its memory."""
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    limits = [psutil.virtual_memory().available, *_free_in_containers()]
    if device is not None and device.type == "mps":  # It shares the machine's memory.
        limits.append(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(cap - process.memory_info().vms)
    return int(min(limits))


def _free_in_containers() -> Iterator[int]:
    """The room under each Linux control group that holds this process, of version 2 or 1."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers:
            root, names = CGROUP_ROOT, ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            root, names = CGROUP_ROOT / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        for group in (Path(own.lstrip("/")), *Path(own.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # The group is not visible here, or has no limit.
                limit, used = (int((root / group / name).read_text()) for name in names)
                stats = dict(
                    map(str.split, (root / group / "memory.stat").read_text().splitlines())
                )
                yield (
                    limit - used + int(stats.get("inactive_file", 0))
                )  # That cache can be dropped.


def require_memory(
    what: str, n_bytes: float, remedy: str, device: torch.device | None = None
) -> None:
    """Refuse a result that would take more than half of the free memory where it is to be held."""
    if n_bytes > 2**26 and n_bytes > (free := free_memory(device)) / 2:
        raise TooLargeError(
            f"{what} would take {n_bytes / 1e9:,.3g} GB, more than half of the "
            f"{free / 1e9:.3g} GB that is free. {remedy}"
        )


def chunk_rows(elements_per_row: int) -> int:
    """How many rows to work on at a time, given the size of the largest tensor for one row."""
    return max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
