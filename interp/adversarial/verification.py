"""`verify`: every input up to a length, in shards that can go to any executor and be resumed."""

import hashlib
import itertools
import json
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.adversarial.enumeration import Enumerator, Tally, near_tie
from interp.adversarial.failures import Failure, Failures, judge_each
from interp.adversarial.goals import Goal
from interp.circuits.folded import fold
from interp.circuits.trust import allows_fast_pass, matches_model
from interp.errors import InputError, TooLargeError, UnsupportedError, require_count
from interp.files import PathLike, write_atomically
from interp.models.hooks import hooked_sites
from interp.models.inputs import as_tokens
from interp.models.masks import masks_of
from interp.models.records import task_for
from interp.models.running import in_float64, run_cached
from interp.models.transformer import Model, is_causal
from interp.results import Result
from interp.tasks.base import Task
from interp.tasks.batch import Batch

MAX_INPUTS, SHARD_INPUTS, IN_FLIGHT = 10**12, 200_000, 256
Shard = tuple[tuple[int, ...], range]


@dataclass(frozen=True, repr=False, eq=False)
class Verification(Result):
    lengths: pd.DataFrame
    examples: Failures
    """The worst few failures of each length, run again on the model itself in float64."""

    @property
    def failures_by_length(self) -> dict[int, int]:
        return dict(
            zip(self.lengths["length"].tolist(), self.lengths["failures"].tolist(), strict=True)
        )

    @property
    def smallest_margin(self) -> float:
        return float(self.lengths["smallest_margin"].min())

    @property
    def worst(self) -> Failure | None:
        return self.examples[0] if self.examples else None

    @property
    def shortest(self) -> Failure | None:
        """The worst of the shortest failures."""
        return min(self.examples, key=lambda failure: failure.toks.numel(), default=None)

    def summary(self) -> str:
        inputs, failures = self.lengths[["inputs", "failures"]].sum()
        text = f"{failures:,} of all {inputs:,} inputs up to length {len(self.lengths)} fail."
        for name, x in (("shortest", self.shortest), ("worst", self.worst)):
            text += f" The {name} is {x.text} ({x.predicted} for {x.expected})." if x else ""
        return f"{text} The smallest margin is {self.smallest_margin:.3g}."

    def to_frame(self) -> pd.DataFrame:
        return self.lengths.copy()

    def measures(self) -> dict[str, float]:
        return {f"length {length}": n for length, n in self.failures_by_length.items()}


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

    A causal model is judged at each input's last position, since the others belong to shorter
    inputs; any other model wherever an answer counts. `resume` names a file that keeps the
    progress. A run that would take one worker more than `max_hours` is refused.
    """
    task = task_for(model, task)
    require_count("max_len", max_len)
    if not task.alphabet:
        raise UnsupportedError(f"Inputs of {task.name} cannot be listed. Use find_adversarial.")
    if max_len > (room := task.seq_len - len(task.prefix)):
        raise InputError(
            f"max_len={max_len} is more than the {room} that {task.name} has room for."
        )
    if (total := sum(len(task.alphabet) ** (n + 1) for n in range(max_len))) > MAX_INPUTS:
        raise TooLargeError(f"max_len={max_len} means more than {MAX_INPUTS:,} inputs. Lower it.")
    precise = _arbiter(model, task)
    enumerator = _enumerator(model, precise, task, max_len)
    seconds = total * _seconds_per_input(enumerator, max_len)
    cost = (
        f"{total:,} inputs, about {seconds / 3600:.3g} hours"
        if seconds > 3600
        else f"{total:,} inputs, about {seconds:.0f} s"
    )
    if seconds > 3600 * max_hours:
        raise TooLargeError(f"max_len={max_len} means {cost}. Lower it, or raise max_hours.")
    state = _Progress(resume, _fingerprint(model, task, max_len), max_len)
    with tqdm(
        desc=cost, total=total, initial=state.inputs, unit_scale=True, disable=not progress
    ) as bar:
        shards = itertools.islice(_shards(task, max_len), state.done, None)
        for tallies in _in_order(enumerator, shards, executor):
            state.add(tallies)
            bar.update(state.inputs - bar.n)
    examples: list[Failure] = []
    for length, tally in state.tallies.items():
        goal = Goal(position=len(task.prefix) + length - 1 if is_causal(model) else None)
        examples += judge_each(precise, task, goal, [torch.tensor(toks) for _, toks in tally.worst])
    if wrong := [x.text for x in examples if x.margin > 0]:
        raise UnsupportedError(f"The model itself does not confirm the failure on {wrong[0]}.")
    frame = pd.DataFrame([{"length": n, **asdict(t)} for n, t in state.tallies.items()])
    found = Failures(tuple(sorted(examples, key=lambda x: x.margin)), total)
    return Verification(frame.drop(columns="worst"), found)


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


def _enumerator(model: Model, precise: Model, task: Task, max_len: int) -> Enumerator:
    probe = as_tokens(model, task.sample(64).toks[:, : len(task.prefix) + max_len])
    near = near_tie(run_cached(model, probe, ())[0])
    by_token = any(mask.token is not None for mask in masks_of(model))
    if is_causal(model) and not by_token:
        view = fold(model, probe.shape[1])
        if allows_fast_pass(model, view) and matches_model(model, view, Batch.of(probe)):
            return Enumerator(task, view, fold(precise, probe.shape[1]), near)
    return Enumerator(task, model, precise, near)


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
            yield stem, range(depth + 1, last + 1)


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


def _fingerprint(model: Model, task: Task, max_len: int) -> str:
    data = task.sample(256)
    digest = hashlib.sha256(
        repr((max_len, task.vocab, masks_of(model), hooked_sites(model))).encode()
    )
    for tensor in (data.toks, data.labels, *model.parameters()):
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


class _Progress:
    """Shards finish in order, so progress is a count of them and their tallies."""

    def __init__(self, path: PathLike | None, fingerprint: str, max_len: int) -> None:
        self.path, self.fingerprint, self.done = path, fingerprint, 0
        self.tallies = {length: Tally() for length in range(1, max_len + 1)}
        if path is None or not (file := Path(path).expanduser()).exists():
            return
        try:
            saved: Any = json.loads(file.read_bytes())
            if saved["run"] != fingerprint:
                raise ValueError("it is from another model, task or max_len")
            for length, tally in saved["tallies"].items():
                self.tallies[int(length)] = Tally(
                    **tally | {"worst": [*map(tuple, tally["worst"])]}
                )
            self.done = int(saved["done"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot resume from {file}: {error}. Name a new file.") from error

    @property
    def inputs(self) -> int:
        return sum(tally.inputs for tally in self.tallies.values())

    def add(self, tallies: dict[int, Tally]) -> None:
        for length, tally in tallies.items():
            self.tallies[length].add(tally)
        self.done += 1
        if self.path is not None:
            plain = {length: asdict(tally) for length, tally in self.tallies.items()}
            saved = {"run": self.fingerprint, "done": self.done, "tallies": plain}
            write_atomically(self.path, json.dumps(saved))
