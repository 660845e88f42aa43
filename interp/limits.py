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
UNCHECKED_BYTES = 2**26
"""A result up to this size is allowed without asking how much memory is free."""

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# Work in chunks frees its tensors and asks for the same again. Linux's allocator hands the memory
# back each time, and refetching it can take a third of the run. Once it has seen a block of nearly
# 32 MB come and go, it keeps up to twice that in hand. This block is never touched, so it is free.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def free_memory(device: torch.device | None = None) -> int:
    """Bytes that this process can still take: on a GPU, or else under every limit on its memory."""
    if device is not None and device.type == "cuda":
        free, _total = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(free + cached)
    rooms = [psutil.virtual_memory().available, *_free_in_containers()]
    if device is not None and device.type == "mps":  # It shares the machine's memory.
        rooms.append(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if hasattr(psutil, "RLIMIT_AS"):  # The limit that `ulimit -v` sets.
        process = psutil.Process()
        limit, _hard_limit = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            rooms.append(limit - process.memory_info().vms)
    return int(min(rooms))


def _free_in_containers() -> Iterator[int]:
    """The room under each Linux control group that holds this process."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            with suppress(OSError, ValueError):  # The group is not visible here, or has no limit.
                if not controllers:  # Version 2.
                    yield _free_in_group(CGROUP_ROOT / group, "memory.max", "memory.current")
                elif "memory" in controllers.split(","):  # Version 1.
                    folder = CGROUP_ROOT / "memory" / group
                    yield _free_in_group(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")


def _free_in_group(folder: Path, limit_file: str, usage_file: str) -> int:
    limit = int((folder / limit_file).read_text())
    used = int((folder / usage_file).read_text())
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    droppable_cache = int(statistics.get("inactive_file", 0))
    return limit - used + droppable_cache


def require_memory(
    what: str, n_bytes: float, remedy: str, device: torch.device | None = None
) -> None:
    """Refuse a result that would take more than half of the free memory where it is to be held."""
    if n_bytes <= UNCHECKED_BYTES:
        return
    free = free_memory(device)
    if n_bytes > free / 2:
        raise TooLargeError(
            f"{what} would take {n_bytes / 1e9:,.3g} GB, more than half of the "
            f"{free / 1e9:.3g} GB that is free. {remedy}"
        )


def chunk_rows(elements_per_row: int) -> int:
    """How many rows to work on at a time, given the size of the largest tensor for one row."""
    return max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
