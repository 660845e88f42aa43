"""`verify`: every input up to a length, in shards that can go to any executor and be resumed."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import asdict, replace

import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.adversarial.enumeration import Enumerator, LooksAhead, Tally
from interp.adversarial.failures import Failure, Failures, judge_each
from interp.adversarial.goals import Goal
from interp.adversarial.progress import Progress, SavedProgress, Shard
from interp.adversarial.proofs import Verification
from interp.circuits.folded import fold
from interp.circuits.trust import fast_view
from interp.errors import InputError, TooLargeError, UnsupportedError, require_count
from interp.files import PathLike
from interp.legacy.batching import require_rows_alike
from interp.legacy.exactness import agree, largest
from interp.legacy.inputs import as_tokens
from interp.legacy.records import task_for
from interp.legacy.running import in_float64, run_cached, tolerance
from interp.models.transformer.masks import masks_of
from interp.models.transformer.versions import Model, is_causal
from interp.tasks.base import Task

MAX_INPUTS, SHARD_INPUTS, IN_FLIGHT = 10**12, 200_000, 256
CHECKED_STEMS, CHECKED_SIBLINGS = 3, 32
"""How much of the tree the fast pass is compared with the model on, at each length."""


class NothingToJudge(InputError):
    """The inputs that were asked for hold no answer, so a count of failures would prove nothing."""


def verify(
    model: Model,
    task: Task | str | None = None,
    *,
    max_len: int,
    executor: Executor | None = None,
    resume: PathLike | None = None,
    max_hours: float = 1.0,
    progress: bool = True,
) -> Verification:
    """Run every input with 1 to `max_len` tokens after the task's prefix.

    >>> import interp
    >>> verify(interp.load_model("first-unique"), max_len=2, progress=False).failures_by_length
    {1: 0, 2: 0}

    Every answer that counts is judged. Where neither the model nor the task looks ahead, an input's
    earlier answers are those of shorter inputs, so it fails only if its last answer is wrong.
    Otherwise it fails if any is.

    Args:
        model: A Transformer.
        task: One whose inputs are free strings. Default: the model's own.
        max_len: The most tokens after the prefix.
        executor: Any `concurrent.futures` executor, to share the work out.
        resume: A file that keeps the progress, and that the same call carries on from.
        max_hours: A run that would take one worker longer is refused.
        progress: Whether to show a bar.
    """
    task = task_for(model, task)
    lengths = _lengths(task, max_len)
    precise = _arbiter(model, task)
    own = Enumerator(task, lengths, False, model, precise, _near(model, precise, task, max_len))

    def run(enumerator: Enumerator) -> Progress:
        total = sum(len(task.alphabet) ** length for length in lengths)
        cost = _state_cost(enumerator, total, max_hours)
        return _run(enumerator, model, executor, resume, cost, total, progress)

    has_every_length = len(lengths) == max_len
    try:
        state = run(_sharing_prefixes(own) if is_causal(model) and has_every_length else own)
    except LooksAhead:
        state = run(own)
    if not any(tally.judged for tally in state.tallies.values()):
        raise NothingToJudge(
            f"No answer counts in any input of {task.name} up to length {max_len}, so there is "
            "nothing to verify. Raise max_len, or check that the alphabet holds every token that "
            "an answer needs."
        )
    rows = [{"length": length, **asdict(state.tallies[length])} for length in lengths]
    return Verification(
        lengths=pd.DataFrame(rows).drop(columns="worst"),
        examples=_confirmed(state, precise),
        last_only=state.enumerator.last_only,
        prefix=state.tallies.get(0, Tally()),
    )


def verify_if_possible(model: Model, task: Task, max_len: int) -> Verification | None:
    """As `verify`, or None if the task has no answers in inputs that short."""
    try:
        return verify(model, task, max_len=max_len, progress=False) if max_len else None
    except NothingToJudge:
        return None


def _lengths(task: Task, max_len: int) -> tuple[int, ...]:
    """Those up to `max_len` at which the task has labels."""
    require_count("max_len", max_len)
    if not task.alphabet:
        raise UnsupportedError(f"Inputs of {task.name} cannot be listed. Use find_adversarial.")
    if max_len > (room := task.seq_len - len(task.prefix)):
        raise InputError(
            f"max_len={max_len} is more than the {room} that {task.name} has room for."
        )
    if sum(len(task.alphabet) ** (n + 1) for n in range(max_len)) > MAX_INPUTS:
        raise TooLargeError(f"max_len={max_len} means more than {MAX_INPUTS:,} inputs. Lower it.")
    generator = torch.Generator().manual_seed(0)
    faults = {n: task.labelling_fault(task.uniform(2, n, generator)) for n in range(1, max_len + 1)}
    if all(faults.values()):
        raise NothingToJudge(f"{faults[max_len]} Pass max_len={room}.")
    return tuple(length for length, fault in faults.items() if fault is None)


def _arbiter(model: Model, task: Task) -> Model:
    """What settles a near tie: a copy in float64, with the user's hooks.

    In half precision, rounding is a large part of what the model does, so it speaks for itself. So
    does a model that cannot run in float64, because of its kernels or its hooks.
    """
    if next(model.parameters()).dtype != torch.float32:
        return model
    try:
        precise = in_float64(model)
        run_cached(precise, as_tokens(precise, task.sample(2)), ())
    except (RuntimeError, TypeError):
        return model
    return precise


def _near(model: Model, precise: Model, task: Task, max_len: int) -> float:
    """How close to zero a margin can be brought by rounding, if anything can settle it."""
    probe = as_tokens(model, task.uniform(16, max_len, torch.Generator().manual_seed(0)))
    require_rows_alike(model, probe)
    logits = run_cached(model, probe, ())[0]
    return 0.0 if precise is model else max(1e-3, tolerance(logits.dtype) * largest(logits))


def _sharing_prefixes(own: Enumerator) -> Enumerator:
    """Last positions only; and through the fast pass, if that gives the model's own logits."""
    model, task, longest = own.ours, own.task, own.lengths[-1]
    slow = replace(own, last_only=True)
    has_prefix_labels = task.prefix and not task.labelling_fault(torch.tensor([task.prefix]))
    if has_prefix_labels:
        slow = replace(slow, lengths=(0, *own.lengths))
    view = fast_view(model, len(task.prefix) + longest)
    if view is None or any(mask.token is not None for mask in masks_of(model)):
        return slow
    fast = replace(slow, ours=view, precise=fold(own.precise, len(task.prefix) + longest))
    fixed = longest - _levels(task, CHECKED_SIBLINGS**2, longest)
    stems = task.uniform(CHECKED_STEMS if fixed else 1, fixed, torch.Generator().manual_seed(0))
    for stem in stems[:, len(task.prefix) :].tolist():
        for _, toks, logits in fast.broods(tuple(stem), longest):
            rows = torch.linspace(0, len(toks) - 1, CHECKED_SIBLINGS).long().unique()
            theirs = run_cached(model, as_tokens(model, toks[rows]), ())[0][:, -1]
            if logits is None or not agree(model, logits[rows], theirs):
                return slow
    return fast


def _state_cost(enumerator: Enumerator, total: int, max_hours: float) -> str:
    """The size of the run in words, unless it is too long."""
    longest = enumerator.lengths[-1]
    seconds = total * _seconds_per_input(enumerator, longest)
    duration = f"{seconds / 3600:.3g} hours" if seconds > 3600 else f"{seconds:.0f} s"
    cost = f"{total:,} inputs, about {duration}"
    if seconds > 3600 * max_hours:
        raise TooLargeError(f"max_len={longest} means {cost}. Lower it, or raise max_hours.")
    return cost


def _run(
    enumerator: Enumerator,
    model: Model,
    executor: Executor | None,
    resume: PathLike | None,
    cost: str,
    total: int,
    progress: bool,
) -> Progress:
    def shards(first: int = 0) -> Iterator[Shard]:
        return itertools.islice(_shards(enumerator.task, enumerator.lengths[-1]), first, None)

    state = (
        Progress(enumerator)
        if resume is None
        else SavedProgress(enumerator, model, resume, shards())
    )
    results = _in_order(enumerator, shards(state.done), executor)
    with tqdm(
        desc=cost, total=total, initial=state.inputs, unit_scale=True, disable=not progress
    ) as bar:
        for shard, tallies in zip(shards(state.done), results, strict=True):
            state.add(shard, tallies)
            bar.update(state.inputs - bar.n)
    return state


def _confirmed(state: Progress, precise: Model) -> Failures:
    """The kept failures, run again. Below float64, one that rounding has tipped is left out."""
    examples: list[Failure] = []
    for length, tally in state.tallies.items():
        goal = Goal(position=state.enumerator.first_judged(length) or None)
        inputs = [torch.tensor(toks) for _, toks in tally.worst]
        examples += judge_each(precise, state.enumerator.task, goal, inputs)
    is_exact = next(precise.parameters()).dtype == torch.float64
    if is_exact and (wrong := [x.text for x in examples if x.margin > 0]):
        raise UnsupportedError(f"The model itself does not confirm the failure on {wrong[0]}.")
    failing = sorted((x for x in examples if x.margin <= 0), key=lambda x: x.margin)
    total = sum(tally.failures for tally in state.tallies.values())
    return Failures(tuple(failing), state.inputs, capped=total > len(failing))


def _levels(task: Task, inputs: int, max_len: int) -> int:
    """How many letters can vary within about this many inputs."""
    return min(max_len, task.longest_within(inputs)) or 1


def _seconds_per_input(enumerator: Enumerator, max_len: int) -> float:
    for inputs in (1, 1_000, 100_000):  # The first call also compiles the oracle.
        levels, started = _levels(enumerator.task, inputs, max_len), time.perf_counter()
        stem = (enumerator.task.alphabet[0],) * (max_len - levels)
        count = enumerator(stem, range(max_len, max_len + 1))[max_len].inputs
        if ((spent := time.perf_counter() - started) > 0.01 and inputs > 1) or not stem:
            break
    return spent / count


def _shards(task: Task, max_len: int) -> Iterator[Shard]:
    levels = _levels(task, SHARD_INPUTS, max_len)
    for last in reversed(range(max_len, 0, -levels)):
        depth = max(0, last - levels)
        for stem in itertools.product(task.alphabet, repeat=depth):
            yield stem, range(depth + 1 if depth else 0, last + 1)


def _in_order(
    enumerator: Enumerator, shards: Iterator[Shard], executor: Executor | None
) -> Iterator[dict[int, Tally]]:
    if executor is None:
        yield from itertools.starmap(enumerator, shards)
        return
    waiting: deque[Future] = deque()
    try:
        for shard in shards:
            waiting.append(executor.submit(enumerator, *shard))
            while waiting and (len(waiting) >= IN_FLIGHT or waiting[0].done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
