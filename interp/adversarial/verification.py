"""`verify`: run every input, and count the failures exactly.

A `judging.Judge` says which inputs there are and judges them: `enumeration` has the one for free
strings, `prompt_judging` that for prompts, and `given_inputs` that for the user's own. `shards`
shares out the work, and `progress` keeps the counts.
"""

import itertools
import time
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from functools import cached_property

import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.adversarial.enumeration import LooksAhead
from interp.adversarial.failures import Failure, Failures
from interp.adversarial.given_inputs import judge_of_given
from interp.adversarial.judging import Exhaustive, Shard, arbiter_of
from interp.adversarial.progress import Progress, SavedProgress
from interp.adversarial.prompt_judging import PromptEnumerator
from interp.adversarial.proofs import Verification
from interp.adversarial.shards import seconds_per_input, shards_of, tally_in_order
from interp.adversarial.shortcuts import plain_enumerator, with_shortcuts
from interp.adversarial.tallies import Tally
from interp.adversarial.tree import count_inputs
from interp.errors import InputError, TooLargeError, UnsupportedError, require_count
from interp.files import PathLike
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.tasks.base import Task
from interp.tasks.inputs import Inputs
from interp.tasks.prompts import PromptTask, require_prompts

MAX_INPUTS = 10**12
SECONDS_PER_HOUR = 3600


class NothingToJudge(InputError):
    """The inputs that were asked for hold no answer, so a count of failures would prove nothing."""


def verify(
    model: Model,
    task: TaskChoice = None,
    *,
    max_len: int | None = None,
    toks: Inputs | Iterable[Inputs] | None = None,
    greedy: bool = False,
    executor: Executor | None = None,
    resume: PathLike | None = None,
    max_hours: float = 1.0,
    progress: bool = True,
) -> Verification:
    """Prove that a model is right on every input, or count exactly where it is not.

    For a `PromptTask` it runs every prompt, and for free strings every one with 1 to `max_len`
    tokens after the task's prefix. An input fails if any answer that counts is wrong. But where
    neither the model nor a task on free strings looks ahead, an input's earlier answers are those
    of shorter inputs, so it fails only if its last is wrong.

    >>> import interp
    >>> verify(interp.load_model("first-unique"), max_len=2, progress=False).failures_by_length
    {1: 0, 2: 0}
    >>> verify(interp.load_model("modular-addition"), progress=False).inputs
    12769

    Args:
        model: Any model.
        task: Default: the model's own. `task.held_out` keeps to that side of a split.
        max_len: For free strings, the most tokens after the prefix.
        toks: Your own inputs in place of all, for any task. An iterator may give them one by one
            or in batches, and is read as the work goes on.
        greedy: Whether each token of an answer follows the model's own earlier ones, as in
            `complete`, and not the right ones.
        executor: Any `concurrent.futures` executor, to share the work out.
        resume: A file that keeps the progress, and that the same call carries on from.
        max_hours: A run that would take one worker longer is refused.
        progress: Whether to show a bar.

    Returns:
        The number of failures at each length, the worst few of them, and the smallest margin.
    """
    family = family_of(model, task)
    task = family.require_task()
    run = _Run(family, executor, resume, max_hours, progress)
    if greedy:
        require_prompts(task, "greedy=True")

    if toks is not None:
        finished, covered = _verify_given(run, toks, max_len, greedy)
    elif isinstance(task, PromptTask):
        finished, covered = _verify_prompts(run, task, max_len, greedy)
    else:
        finished, covered = _verify_strings(run, task, max_len)

    prefix = finished.tallies.get(0, Tally())
    rows = [{"length": x, **asdict(tally)} for x, tally in sorted(finished.tallies.items()) if x]
    return Verification(
        lengths=pd.DataFrame(rows).drop(columns="worst"),
        examples=_confirmed_examples(finished, run.arbiter),
        last_only=isinstance(finished.judge, Exhaustive) and finished.judge.is_last_only,
        prefix=prefix,
        covered=covered,
        greedy=greedy,
        caveat=family.split_caveat if task.part and toks is None else "",
    )


def verify_if_possible(model: Model, task: Task, most_inputs: int) -> Verification | None:
    """As `verify`, on about so many inputs at most; or None if that would judge nothing."""
    if isinstance(task, PromptTask):
        return verify(model, task, progress=False) if task.format.count <= most_inputs else None
    max_len = task.longest_within(most_inputs)
    try:
        return verify(model, task, max_len=max_len, progress=False) if max_len else None
    except NothingToJudge:
        return None


@dataclass(frozen=True)
class _Run:
    """How the work is to be done. The fields are arguments of `verify`."""

    family: Family
    executor: Executor | None
    resume: PathLike | None
    max_hours: float
    shows_bar: bool

    @cached_property
    def arbiter(self) -> Family:
        return arbiter_of(self.family)

    def exhaust(self, judge: Exhaustive, remedy: str) -> Progress:
        """Tally every shard that is not done already, unless that would take too long."""
        seconds = judge.total * seconds_per_input(judge)
        hours = seconds / SECONDS_PER_HOUR
        duration = f"{hours:.3g} hours" if hours > 1 else f"{seconds:.0f} s"
        cost = f"{judge.total:,} inputs, about {duration}"
        if hours > self.max_hours:
            raise TooLargeError(f"That means {cost}. {remedy}, or raise max_hours.")

        so_far = Progress(judge)
        if self.resume is not None:
            so_far = SavedProgress(judge, self.family, self.resume)
        remaining = itertools.islice(shards_of(judge), so_far.done, None)
        return self.tally(so_far, remaining, title=cost, total=judge.total)

    def tally(
        self, so_far: Progress, shards: Iterable[Shard], title: str, total: int | None = None
    ) -> Progress:
        bar = tqdm(
            desc=title,
            total=total,
            initial=so_far.covered,
            unit_scale=True,
            disable=not self.shows_bar,
        )
        with bar:
            for shard, tallies in tally_in_order(so_far.judge, shards, self.executor):
                so_far.add(shard, tallies)
                bar.update(so_far.covered - bar.n)
        return so_far


def _verify_given(
    run: _Run, toks: Inputs | Iterable[Inputs], max_len: int | None, greedy: bool
) -> tuple[Progress, str]:
    if max_len is not None or run.resume is not None:
        raise InputError("max_len and resume are for all of a task's inputs, and not for toks.")
    judge, shards = judge_of_given(run.family, run.arbiter, toks, greedy)
    deadline = time.monotonic() + run.max_hours * SECONDS_PER_HOUR

    def in_time() -> Iterable[Shard]:
        """An iterator does not say how long it is, and may have no end."""
        for shard in shards:
            if time.monotonic() > deadline:
                raise TooLargeError(f"The inputs have not ended after max_hours={run.max_hours}.")
            yield shard

    finished = run.tally(Progress(judge), in_time(), title="inputs")
    _require_something_judged(finished, "of these inputs", "")
    return finished, "inputs given"


def _verify_prompts(
    run: _Run, task: PromptTask, max_len: int | None, greedy: bool
) -> tuple[Progress, str]:
    if max_len is not None and max_len < len(task.format):
        raise NothingToJudge(
            f"Every prompt of {task.name} has {len(task.format)} tokens. Leave max_len out."
        )
    remedy = "Pass some inputs as toks=, use find_adversarial"
    if task.format.count > MAX_INPUTS:
        raise TooLargeError(
            f"{task.name} has {task.format.count:.2g} prompts, past the limit of {MAX_INPUTS:.0g}. "
            f"{remedy}, or make the task smaller."
        )
    if task.part is not None:
        run.family.require_same_split()
    finished = run.exhaust(PromptEnumerator.of(run.family, run.arbiter, task, greedy), remedy)
    return finished, f"{task.part or ''} inputs of {task.name}".strip()


def _verify_strings(run: _Run, task: Task, max_len: int | None) -> tuple[Progress, str]:
    if not task.alphabet:
        raise UnsupportedError(
            f"Inputs of {task.name} cannot be listed. Pass some as toks=, or use find_adversarial."
        )
    if max_len is None:
        raise InputError(f"Inputs of {task.name} are strings of any length, so give max_len.")
    lengths = _lengths_to_run(run.family, max_len)
    plain = plain_enumerator(run.family, run.arbiter, lengths)
    try:
        finished = run.exhaust(with_shortcuts(plain, run.family, max_len), "Lower max_len")
    except LooksAhead:
        finished = run.exhaust(plain, "Lower max_len")
    remedy = "Raise max_len, or check that the alphabet holds every token that an answer needs."
    _require_something_judged(finished, f"input of {task.name} up to length {max_len}", remedy)
    if len(lengths) == lengths[-1]:
        return finished, f"inputs up to length {lengths[-1]}"
    return finished, f"inputs of length {', '.join(map(str, lengths))} (no others can be judged)"


def _lengths_to_run(family: Family, max_len: int) -> tuple[int, ...]:
    """Those up to `max_len` that the model reads, and at which the task has labels."""
    task = family.require_task()
    require_count("max_len", max_len)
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


def _require_something_judged(finished: Progress, inputs: str, remedy: str) -> None:
    if not any(tally.judged for tally in finished.tallies.values()):
        text = f"No answer counts in any {inputs}, so there is nothing to verify. {remedy}"
        raise NothingToJudge(text.strip())


def _confirmed_examples(finished: Progress, arbiter: Family) -> Failures:
    """The kept failures, run again. Below float64, one that rounding has tipped is left out."""
    rerun: list[Failure] = []
    for length, tally in sorted(finished.tallies.items()):
        inputs = [torch.tensor(toks) for _, toks in tally.worst]
        rerun += finished.judge.examples(arbiter, length, inputs)

    unconfirmed = [example.text for example in rerun if example.margin > 0]
    if unconfirmed and arbiter.dtype == torch.float64:
        raise UnsupportedError(
            f"The model itself does not confirm the failure on {unconfirmed[0]}."
        )
    confirmed = [example for example in rerun if example.margin <= 0]
    confirmed.sort(key=lambda example: example.margin)
    n_inputs = sum(tally.inputs for length, tally in finished.tallies.items() if length > 0)
    n_failures = sum(tally.failures for tally in finished.tallies.values())
    return Failures(tuple(confirmed), n_inputs, capped=n_failures > len(confirmed))
