"""`verify`: run every input up to a length, and count the failures exactly.

`tree` lists the inputs, `enumeration` judges them, `shortcuts` chooses how, `shards` shares out the
work, and `progress` keeps the counts.
"""

from concurrent.futures import Executor
from dataclasses import asdict

import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.adversarial.enumeration import Enumerator, LooksAhead
from interp.adversarial.failures import Failure, Failures, judge_each
from interp.adversarial.goals import Goal
from interp.adversarial.progress import Progress, SavedProgress
from interp.adversarial.proofs import Verification
from interp.adversarial.shards import seconds_per_input, tally_in_order
from interp.adversarial.shortcuts import arbiter_of, plain_enumerator, with_shortcuts
from interp.adversarial.tallies import Tally
from interp.adversarial.tree import count_inputs
from interp.errors import InputError, TooLargeError, UnsupportedError, require_count
from interp.files import PathLike
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.tasks.base import Task

MAX_INPUTS = 10**12
SECONDS_PER_HOUR = 3600


class NothingToJudge(InputError):
    """The inputs that were asked for hold no answer, so a count of failures would prove nothing."""


def verify(
    model: Model,
    task: TaskChoice = None,
    *,
    max_len: int,
    executor: Executor | None = None,
    resume: PathLike | None = None,
    max_hours: float = 1.0,
    progress: bool = True,
) -> Verification:
    """Prove that a model is right on all short inputs, or count exactly where it is not.

    It runs every input with 1 to `max_len` tokens after the task's prefix, and judges every answer
    that counts. Where neither the model nor the task looks ahead, an input's earlier answers are
    those of shorter inputs, so it fails only if its last answer is wrong. Otherwise it fails if
    any is.

    >>> import interp
    >>> verify(interp.load_model("first-unique"), max_len=2, progress=False).failures_by_length
    {1: 0, 2: 0}

    Args:
        model: Any model.
        task: One whose inputs are free strings. Default: the model's own.
        max_len: The most tokens after the prefix.
        executor: Any `concurrent.futures` executor, to share the work out.
        resume: A file that keeps the progress, and that the same call carries on from.
        max_hours: A run that would take one worker longer is refused.
        progress: Whether to show a bar.

    Returns:
        The number of failures at each length, the worst few of them, and the smallest margin.
    """
    family = family_of(model, task)
    lengths = _lengths_to_run(family, max_len)
    arbiter = arbiter_of(family)
    plain = plain_enumerator(family, arbiter, lengths, max_len)
    quick = with_shortcuts(plain, family, arbiter, max_len)
    try:
        finished = _run(quick, family, executor, resume, max_hours, progress)
    except LooksAhead:
        finished = _run(plain, family, executor, resume, max_hours, progress)
    _require_something_judged(finished, max_len)

    rows = [{"length": length, **asdict(finished.tallies[length])} for length in lengths]
    return Verification(
        lengths=pd.DataFrame(rows).drop(columns="worst"),
        examples=_confirmed_examples(finished, arbiter),
        last_only=finished.enumerator.last_only,
        prefix=finished.tallies.get(0, Tally()),
    )


def verify_if_possible(model: Model, task: Task, max_len: int) -> Verification | None:
    """As `verify`, or None if the task has no answers in inputs that short."""
    if max_len == 0:
        return None
    try:
        return verify(model, task, max_len=max_len, progress=False)
    except NothingToJudge:
        return None


def _lengths_to_run(family: Family, max_len: int) -> tuple[int, ...]:
    """Those up to `max_len` that the model reads, and at which the task has labels."""
    task = family.require_task()
    require_count("max_len", max_len)
    if not task.alphabet:
        raise UnsupportedError(f"Inputs of {task.name} cannot be listed. Use find_adversarial.")
    room = task.seq_len - len(task.prefix)
    if max_len > room:
        raise InputError(
            f"max_len={max_len} is more than the {room} that {task.name} has room for."
        )
    if count_inputs(task, range(1, max_len + 1)) > MAX_INPUTS:
        raise TooLargeError(f"max_len={max_len} means more than {MAX_INPUTS:,} inputs. Lower it.")
    least = family.sizes.shortest - len(task.prefix)
    if max_len < least:
        raise NothingToJudge(f"The model reads no input that short. Pass max_len={least} or more.")
    lengths = tuple(length for length in task.valid_lengths(max_len) if length >= least)
    if not lengths:
        fault = task.labelling_fault(task.uniform(2, max_len, torch.Generator().manual_seed(0)))
        raise NothingToJudge(f"{fault} Pass max_len={room}.")
    return lengths


def _run(
    enumerator: Enumerator,
    family: Family,
    executor: Executor | None,
    resume: PathLike | None,
    max_hours: float,
    show_bar: bool,
) -> Progress:
    """Tally every shard that is not done already."""
    total = count_inputs(enumerator.task, enumerator.lengths)
    cost = _cost_in_words(enumerator, total, max_hours)
    so_far = Progress(enumerator) if resume is None else SavedProgress(enumerator, family, resume)
    bar = tqdm(desc=cost, total=total, initial=so_far.inputs, unit_scale=True, disable=not show_bar)
    with bar:
        for shard, tallies in tally_in_order(enumerator, so_far.remaining(), executor):
            so_far.add(shard, tallies)
            bar.update(so_far.inputs - bar.n)
    return so_far


def _cost_in_words(enumerator: Enumerator, total: int, max_hours: float) -> str:
    """How many inputs there are and how long they will take. Too long a run is refused."""
    seconds = total * seconds_per_input(enumerator)
    hours = seconds / SECONDS_PER_HOUR
    duration = f"{hours:.3g} hours" if hours > 1 else f"{seconds:.0f} s"
    cost = f"{total:,} inputs, about {duration}"
    if hours > max_hours:
        raise TooLargeError(
            f"max_len={enumerator.max_len} means {cost}. Lower it, or raise max_hours."
        )
    return cost


def _require_something_judged(finished: Progress, max_len: int) -> None:
    if not any(tally.judged for tally in finished.tallies.values()):
        raise NothingToJudge(
            f"No answer counts in any input of {finished.enumerator.task.name} up to length "
            f"{max_len}, so there is nothing to verify. Raise max_len, or check that the alphabet "
            "holds every token that an answer needs."
        )


def _confirmed_examples(finished: Progress, arbiter: Family) -> Failures:
    """The kept failures, run again. Below float64, one that rounding has tipped is left out."""
    rerun: list[Failure] = []
    for length, tally in finished.tallies.items():
        first = finished.enumerator.first_judged(length)
        goal = Goal(position=first) if first > 0 else Goal()
        rerun += judge_each(arbiter, goal, [torch.tensor(toks) for _, toks in tally.worst])

    unconfirmed = [example.text for example in rerun if example.margin > 0]
    if unconfirmed and arbiter.dtype == torch.float64:
        raise UnsupportedError(
            f"The model itself does not confirm the failure on {unconfirmed[0]}."
        )
    confirmed = [example for example in rerun if example.margin <= 0]
    confirmed.sort(key=lambda example: example.margin)
    n_failures = sum(tally.failures for tally in finished.tallies.values())
    return Failures(tuple(confirmed), finished.inputs, capped=n_failures > len(confirmed))
