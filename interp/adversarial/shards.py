"""Cutting a verification into shards, timing it beforehand, and handing the shards to workers."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple

from interp.adversarial.enumeration import Enumerator
from interp.adversarial.tallies import Tally
from interp.adversarial.tree import Stem, free_letters

SHARD_INPUTS = 200_000
"""The most inputs of one length in a shard."""
IN_FLIGHT = 256
"""The most shards that an executor holds at once."""

TIMED_INPUTS = (1_000, 100_000)
"""The sizes of the pieces that are timed, until one takes long enough to measure."""
MEASURABLE_SECONDS = 0.01


class Shard(NamedTuple):
    """The inputs of some lengths that begin with the same letters."""

    stem: Stem
    lengths: range


def shards_of(enumerator: Enumerator) -> Iterator[Shard]:
    """Every input once, in a fixed order that has the shortest first.

    The tree is cut across into bands of a few lengths, counted back from the longest. A shard is
    the part of a band that lies under one stem.
    """
    task = enumerator.task
    band = free_letters(task, SHARD_INPUTS, enumerator.max_len)
    for longest in reversed(range(enumerator.max_len, 0, -band)):
        stem_length = max(0, longest - band)
        shortest = stem_length + 1 if stem_length else 0  # The top band has the prefix too.
        for stem in itertools.product(task.alphabet, repeat=stem_length):
            yield Shard(stem, range(shortest, longest + 1))


def tally_in_order(
    enumerator: Enumerator, shards: Iterable[Shard], executor: Executor | None
) -> Iterator[tuple[Shard, dict[int, Tally]]]:
    """Each shard with its tallies by length, in the order given, whichever finishes first."""
    if executor is None:
        for shard in shards:
            yield shard, enumerator(*shard)
        return

    waiting: deque[tuple[Shard, Future]] = deque()
    try:
        for shard in shards:
            waiting.append((shard, executor.submit(enumerator, *shard)))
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


def seconds_per_input(enumerator: Enumerator) -> float:
    """How long one worker takes over one of the longest inputs, from timing a few of them."""
    max_len = enumerator.max_len
    for size in (1, *TIMED_INPUTS):
        stem_length = max_len - free_letters(enumerator.task, size, max_len)
        stem = (enumerator.task.alphabet[0],) * stem_length
        started = time.perf_counter()
        tallies = enumerator(stem, range(max_len, max_len + 1))
        seconds = time.perf_counter() - started

        is_warm_up = size not in TIMED_INPUTS  # A task may compile its labelling on first use.
        covered_everything = stem_length == 0
        if covered_everything or (seconds > MEASURABLE_SECONDS and not is_warm_up):
            break
    return seconds / tallies[max_len].inputs
