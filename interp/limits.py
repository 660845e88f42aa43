"""Size checks that run before the work, so that a request too large for memory fails at once."""

import psutil

from interp.errors import TooLargeError

CHUNK_ELEMENTS = 2**20
"""Numbers in the largest tensor of one chunk of work: small enough to stay in the CPU's cache."""
LOGIT_ELEMENTS = 2**25
"""Logits in one chunk. A large vocabulary fits no cache, so this only bounds the memory."""


def free_memory() -> int:
    """Bytes that this process can still take, under the machine's memory and any `ulimit -v`."""
    free = psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            free = min(free, cap - process.memory_info().vms)
    return int(free)


def require_memory(what: str, n_bytes: float, remedy: str) -> None:
    """Refuse a result that would take more than half of the free memory."""
    if n_bytes > 2**26 and n_bytes > (free := free_memory()) / 2:
        raise TooLargeError(
            f"{what} would take {n_bytes / 1e9:,.3g} GB, more than half of the "
            f"{free / 1e9:.3g} GB that is free. {remedy}"
        )


def chunk_rows(elements_per_row: int) -> int:
    """How many rows to work on at a time, given the size of the largest tensor for one row."""
    return max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
