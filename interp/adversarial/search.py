"""`find_adversarial`: an evolutionary search over a task's own edits."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.failures import Failure, Failures, judge_each, without_tail
from interp.adversarial.goals import Calls, Goal, make_goal
from interp.adversarial.guidance import overloading
from interp.errors import InputError, TooLargeError, require_count
from interp.legacy.batching import RUNS_PER_INPUT, require_rows_alike
from interp.legacy.evaluation import task_inputs
from interp.legacy.hooks import hooked_sites
from interp.legacy.records import task_for
from interp.models.transformer.versions import Model, is_causal
from interp.tasks.base import Task

MAX_BUDGET = 10**7
BROOD = 96
"""New inputs in each generation."""
ELITE, PER_KIND = 64, 4
"""Parents kept, and how many of them may share one pair of right and wrong answers."""
EXPLORE = 0.1
"""The share of the budget that goes on random inputs."""
PATIENCE = 30
"""Generations in a row that may bring nothing new."""


class _Entry(NamedTuple):
    distance: float
    seen: bytes
    """The part of the input that the model could see from the position."""
    kind: tuple[int, ...]
    position: int
    toks: np.ndarray


def find_adversarial(
    model: Model,
    task: Task | str | None = None,
    *,
    budget: int = 20_000,
    seed: int = 0,
    goal: str = "any",
    predicted: str | int | None = None,
    position: int | None = None,
    prefix: Any = None,
    constraint: Callable[[Tensor], Any] | None = None,
    start: Any = None,
    overload: str | None = None,
) -> Failures:
    """Search for the worst failures, running the model on at most `budget` inputs.

    >>> import interp
    >>> found = find_adversarial(interp.load_model("first-unique"), budget=3000)
    >>> found[0].margin < 0 and found[0].predicted != found[0].expected
    True

    `goal="confusion"` wants one real answer mistaken for another. `predicted` and `position` fix
    the wrong answer and where it is given. Inputs begin with `prefix`, and pass `constraint`, a
    function of one input's tokens. `start` gives inputs to begin from, and `overload` a head:
    the search then begins from inputs crowded with the tokens that it serves.

    A twentieth of the budget runs the results again as they are reported, without their tails, so
    there are at most that many. The result's `.capped` says whether more were met.
    """
    task = task_for(model, task)
    require_count("budget", budget, least=2)
    require_count("seed", seed, least=0)
    if budget > MAX_BUDGET:
        raise TooLargeError(f"budget={budget:,} is past the limit of {MAX_BUDGET:,}.")
    wanted = make_goal(task, goal, predicted, position, prefix, constraint)
    reserve = max(1, budget // 20)
    probes = 0 if overload is None else reserve // 8 + 1
    tested = task.sample(2).toks
    tests = RUNS_PER_INPUT * len(tested) if hooked_sites(model) else 0
    require_count("budget", budget, least=reserve + probes + tests + 1)
    require_rows_alike(model, tested)
    generator = torch.Generator().manual_seed(seed)
    search = _Search(model, task, wanted, budget - reserve - probes - tests, generator)
    if overload is not None:
        search.try_out(
            overloading(model, task, overload, probes, 1 + int(EXPLORE * budget), generator)
        )
    if start is not None:
        for chunk in task_inputs(model, task, start, labelled=False).chunks():
            search.try_out(search.filled(chunk.toks))
    search.explore(int(EXPLORE * budget))
    search.evolve()
    inputs, capped = search.distinct(reserve)
    judged = sorted(judge_each(model, task, wanted, inputs), key=lambda call: call.margin)
    failures: dict[Hashable, Failure] = {}
    for call in judged:
        if call.margin <= 0:
            failures.setdefault(task.identity(call.toks[0]), call)
    spent = probes + tests + len(search.seen) + len(inputs)
    return Failures(tuple(failures.values()), spent, None if failures else judged[0], capped)


class _Search:
    def __init__(
        self, model: Model, task: Task, goal: Goal, budget: int, generator: torch.Generator
    ) -> None:
        self.model, self.task, self.goal = model, task, goal
        self.budget, self.generator, self.causal = budget, generator, is_causal(model)
        self.seen: set[int] = set()
        self.elite: list[_Entry] = []
        self.failing: dict[bytes, _Entry] = {}

    def filled(self, toks: Int[Tensor, "batch _"]) -> Int[Tensor, "batch pos"]:
        """Inputs that are too short, with random tails."""
        return torch.cat([toks, self.task.draw(len(toks), self.generator)[:, toks.shape[1] :]], 1)

    def try_out(self, toks: Int[Tensor, "batch pos"]) -> int:
        """Run those inputs that are allowed and new, while the budget lasts, and count them."""
        toks = toks.clone()
        toks[:, : len(self.goal.prefix)] = toks.new_tensor(self.goal.prefix)
        toks, fresh = toks[self.goal.allows(toks)], []
        for index, row in enumerate(toks.numpy()):
            if len(self.seen) < self.budget and (key := hash(tuple(row.tolist()))) not in self.seen:
                self.seen.add(key)
                fresh.append(index)
        if fresh:
            self.admit(toks[fresh], self.goal.judge(self.model, self.task, toks[fresh]))
        return len(fresh)

    def admit(self, toks: Tensor, calls: Calls) -> None:
        entries = []
        for row, *call in zip(toks.int().numpy(), *(x.tolist() for x in calls), strict=True):
            distance, position, *kind = call
            seen_by_model = row[: position + 1] if self.causal else row
            entries.append(
                entry := _Entry(distance, seen_by_model.tobytes(), tuple(kind), position, row)
            )
            if distance <= 0:
                self.failing[entry.seen] = entry
        kinds: dict[Hashable, set[bytes]] = {}
        pool, self.elite = sorted(entries + self.elite, key=lambda entry: entry.distance), []
        for entry in pool:
            kin = kinds.setdefault(entry.kind, set())
            room = len(self.elite) < ELITE and len(kin) < PER_KIND
            if room and entry.seen not in kin and entry.distance < torch.inf:
                kin.add(entry.seen)
                self.elite.append(entry)

    def explore(self, count: int) -> None:
        idle, step = 0, min(max(count, 1), 4 * BROOD)
        while (len(self.seen) < count or not self.elite) and idle < PATIENCE:
            found = self.try_out(self.task.draw(step, self.generator))
            idle = 0 if found and self.elite else idle + 1
        if not self.elite:
            fault = "can go wrong as the goal asks" if self.seen else "meets the constraint"
            raise InputError(
                f"None of {PATIENCE * step:,} random inputs {fault}. If some input does, "
                "pass it as start=."
            )

    def evolve(self) -> None:
        idle = 0
        while len(self.seen) < self.budget and idle < PATIENCE:
            # Early on, all the elite breed alike. Later the best take over.
            greed = 1.5 * len(self.seen) / self.budget
            odds = torch.arange(1.0, len(self.elite) + 1) ** -greed
            picks = torch.multinomial(odds, BROOD, True, generator=self.generator).tolist()
            brood = torch.stack([torch.from_numpy(self.elite[pick].toks) for pick in picks]).long()
            for share in (1, 2, 6):  # One edit for all, a second for half, and a third for a few.
                brood[: BROOD // share] = self.task.edit(brood[: BROOD // share], self.generator)
            idle = 0 if self.try_out(brood) else idle + 1

    def distinct(self, most: int) -> tuple[list[Tensor], bool]:
        """The worst of each kind and then the worst of the rest, or else the closest call.

        Also says whether any failure had to be left out.
        """
        ranked = sorted(self.failing.values(), key=lambda entry: entry.distance) or self.elite[:1]
        leaders = {entry.kind: entry for entry in reversed(ranked)}
        first = sorted(leaders.values(), key=lambda entry: entry.distance)[: most // 2 + 1]
        candidates = first + ranked
        chosen: dict[Hashable, Tensor] = {}
        for *_, position, row in candidates[: 4 * most]:
            toks = torch.from_numpy(row).long()
            toks = without_tail(self.model, self.task, self.goal, toks, position)
            identity = self.task.identity(toks)
            if identity not in chosen and len(chosen) == most:
                return list(chosen.values()), True
            chosen.setdefault(identity, toks)
        looked_at = {entry.seen for entry in candidates[: 4 * most]}
        return list(chosen.values()), len(looked_at) < len(ranked)
