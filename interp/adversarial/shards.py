"""Timing a verification beforehand, and handing its shards to workers."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future

from interp.adversarial.judging import Exhaustive, Judge, Shard
from interp.adversarial.tallies import Tally

SHARD_INPUTS = 200_000
"""The most inputs of one length in a shard."""
IN_FLIGHT = 256
"""The most shards that an executor holds at once."""

TIMED_INPUTS = (1_000, 100_000)
"""The sizes of the pieces that are timed, until one takes long enough to measure."""
MEASURABLE_SECONDS = 0.01


def shards_of(judge: Exhaustive) -> Iterator[Shard]:
    """Every input once, in a fixed order."""
    return judge.shards(SHARD_INPUTS)


def tally_in_order(
    judge: Judge, shards: Iterable[Shard], executor: Executor | None
) -> Iterator[tuple[Shard, dict[int, Tally]]]:
    """Each shard with its tallies by length, in the order given, whichever finishes first."""
    if executor is None:
        for shard in shards:
            yield shard, judge(*shard)
        return

    waiting: deque[tuple[Shard, Future]] = deque()
    try:
        for shard in shards:
            waiting.append((shard, executor.submit(judge, *shard)))
            while len(waiting) >= IN_FLIGHT or _oldest_is_done(waiting):
                yield _take_oldest(waiting)
        while waiting:
            yield _take_oldest(waiting)
    finally:
        for _, future in waiting:
            future.cancel()


def _oldest_is_done(waiting: deque[tuple[Shard, Future]]) -> bool:
    if not waiting:
        return False
    _, future = waiting[0]
    return future.done()


def _take_oldest(waiting: deque[tuple[Shard, Future]]) -> tuple[Shard, dict[int, Tally]]:
    shard, future = waiting.popleft()
    return shard, future.result()


def seconds_per_input(judge: Exhaustive) -> float:
    """How long one worker takes over one input, from timing a few of them."""
    for size in (1, *TIMED_INPUTS):
        shard = judge.trial_shard(size)
        started = time.perf_counter()
        judge(*shard)
        seconds = time.perf_counter() - started

        is_warm_up = size not in TIMED_INPUTS  # A task may compile its labelling on first use.
        if size >= judge.total or (seconds > MEASURABLE_SECONDS and not is_warm_up):
            break
    return seconds / judge.size_of(*shard)
