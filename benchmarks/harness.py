"""Timing one piece of work in a process of its own, with its peak memory."""

import multiprocessing
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

Work = Callable[[], Any]


class Case(NamedTuple):
    name: str
    size: str
    ours: Work
    against: str = ""
    baseline: Work | None = None
    share: float = 1
    """The part of the job that a slow baseline is timed on."""


def _repeat(work: Work, pipe: Any) -> None:
    times = []
    while not times or (sum(times) < 2 and len(times) < 5):
        started = time.perf_counter()
        own = work()
        times.append(own.seconds if isinstance(own, Timed) else time.perf_counter() - started)
        del own
    pipe.send(min(times))


class Timed(NamedTuple):
    """Returned by work that has timed its own relevant part."""

    seconds: float


def measure(work: Work) -> tuple[float, float]:
    """The best of up to five runs in seconds, and the most memory added in MB."""
    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_repeat, args=(work, there))
    child.start()
    process = psutil.Process(child.pid)
    start = peak = process.memory_info().rss
    while child.is_alive() and not here.poll(0.01):
        try:
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(True))))
        except psutil.NoSuchProcess:
            continue
    child.join()
    if not here.poll():
        raise SystemExit("The work failed.")
    return here.recv(), (peak - start) / 1e6


def table(title: str, cases: Any, only: str) -> None:
    print(f"\n### {title}\n\n| Work | Size | Seconds | Peak MB | Baseline | Its seconds | Ratio |")
    print("|---|---|--:|--:|---|--:|--:|", flush=True)
    for case in cases:
        if only in case.name:
            (seconds, memory), comparison = measure(case.ours), " | "
            if case.baseline is not None:
                theirs = measure(case.baseline)[0] / case.share
                comparison = f"{theirs:.3g} | {theirs / seconds:.3g}"
            row = case.name, case.size, f"{seconds:.3g}", f"{memory:.0f}", case.against, comparison
            print(f"| {' | '.join(row)} |", flush=True)
