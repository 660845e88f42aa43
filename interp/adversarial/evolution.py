"""The evolutionary search behind `find_adversarial`.

The inputs that come closest to failing are the elite. Each generation edits copies of them at
random, runs those on the model, and keeps the closest again.
"""

from collections import defaultdict
from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.failures import without_tail
from interp.adversarial.goals import Goal
from interp.errors import InputError
from interp.models.family import Family

BROOD = 96
"""New inputs in each generation."""
EDITED = (BROOD, BROOD // 2, BROOD // 6)
"""How many of those get a first edit, a second and a third."""
RANDOM_BATCH = 4 * BROOD
"""The most random inputs that are drawn at once."""
ELITE = 64
"""Parents kept."""
PER_KIND = 4
"""How many parents may share one pair of right and wrong answers."""
FINAL_GREED = 1.5
"""By the end, the parent of rank r breeds in proportion to 1 / r ** FINAL_GREED."""
PATIENCE = 30
"""Generations in a row that may bring nothing new."""
CANDIDATES_PER_RESULT = 4
"""How many failures are looked at for each that can be reported, since some turn out the same."""


class _Entry(NamedTuple):
    """One input that has been run, with its closest call.

    Attributes:
        distance: How far it is from the goal. At most 0 for a failure.
        visible: The part of the input that the model could see from the position.
        kind: The right answer and the wrong one.
        position: Where the call is.
        toks: The whole input.
    """

    distance: float
    visible: bytes
    kind: tuple[int, int]
    position: int
    toks: np.ndarray


_by_distance = attrgetter("distance")


class Population:
    """The inputs that have been tried, those of them that fail, and those that may breed."""

    def __init__(self, family: Family, goal: Goal, budget: int, generator: torch.Generator) -> None:
        self.family = family
        self.task = family.require_task()
        self.goal = goal
        self.budget = budget
        self.generator = generator
        self.tried: set[int] = set()
        """A hash of each input that has been run."""
        self.elite: list[_Entry] = []
        self.failing: dict[bytes, _Entry] = {}

    @property
    def spent(self) -> int:
        return len(self.tried)

    def try_out(self, toks: Int[Tensor, "batch pos"]) -> int:
        """Run those inputs that are allowed and new, while the budget lasts, and count them."""
        if self.goal.prefix:
            toks = toks.clone()
            toks[:, : len(self.goal.prefix)] = toks.new_tensor(self.goal.prefix)
            toks = self.task.mend(toks)
        toks = self._spend_on_new(toks[self.goal.allows(toks)])
        if len(toks):
            entries = self._run(toks)
            self.failing |= {entry.visible: entry for entry in entries if entry.distance <= 0}
            self.elite = _choose_elite(entries + self.elite)
        return len(toks)

    def try_beginnings(self, beginnings: Int[Tensor, "batch length"]) -> None:
        """As `try_out`, after giving random tails to inputs that are too short."""
        tails = self.task.draw(len(beginnings), self.generator)[:, beginnings.shape[1] :]
        self.try_out(self.task.mend(torch.cat([beginnings, tails], dim=1)))

    def explore(self, count: int) -> None:
        """Try random inputs, until `count` have been run in all and there is one to breed from."""
        step = min(max(count, 1), RANDOM_BATCH)
        idle = 0
        while (self.spent < count or not self.elite) and idle < PATIENCE:
            n_new = self.try_out(self.task.draw(step, self.generator))
            idle = 0 if n_new and self.elite else idle + 1
        if not self.elite:
            fault = "can go wrong as the goal asks" if self.tried else "meets the constraint"
            raise InputError(
                f"None of {PATIENCE * step:,} random inputs {fault}. If some input does, "
                "pass it as start=."
            )

    def evolve(self) -> None:
        """Breed from the elite, until the budget is spent or nothing new turns up."""
        idle = 0
        while self.spent < self.budget and idle < PATIENCE:
            brood = self._pick_parents()
            for count in EDITED:
                brood[:count] = self.task.edit(brood[:count], self.generator)
            idle = 0 if self.try_out(brood) else idle + 1

    def distinct(self, most: int) -> tuple[list[Tensor], bool]:
        """The worst of each kind and then the worst of the rest, or else the closest call.

        Also says whether any failure had to be left out.
        """
        ranked = sorted(self.failing.values(), key=_by_distance) or self.elite[:1]
        leaders = _worst_of_each_kind(ranked)[: most // 2 + 1]
        candidates = (leaders + ranked)[: CANDIDATES_PER_RESULT * most]
        chosen: dict[Hashable, Tensor] = {}
        for entry in candidates:
            whole = torch.from_numpy(entry.toks).long()
            toks = without_tail(self.family, self.goal, whole, entry.position)
            identity = self.task.identity(toks)
            if identity not in chosen and len(chosen) == most:
                return list(chosen.values()), True
            chosen.setdefault(identity, toks)
        looked_at = {entry.visible for entry in candidates}
        return list(chosen.values()), len(looked_at) < len(ranked)

    def _spend_on_new(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "new pos"]:
        """Those that have not been tried and that the budget covers. They now count as tried."""
        new_rows = []
        for row, tokens in enumerate(toks.tolist()):
            key = hash(tuple(tokens))
            if self.spent < self.budget and key not in self.tried:
                self.tried.add(key)
                new_rows.append(row)
        return toks[new_rows]

    def _run(self, toks: Int[Tensor, "batch pos"]) -> list[_Entry]:
        calls = self.goal.judge(self.family, toks)
        columns = [column.tolist() for column in calls]
        is_causal = self.family.is_causal
        entries = []
        for row, distance, position, right, wrong in zip(toks.int().numpy(), *columns, strict=True):
            visible = row[: position + 1] if is_causal else row
            entries.append(_Entry(distance, visible.tobytes(), (right, wrong), position, row))
        return entries

    def _pick_parents(self) -> Int[Tensor, "batch pos"]:
        """Early on, all the elite breed alike. Later the best take over."""
        greed = FINAL_GREED * self.spent / self.budget
        ranks = torch.arange(1.0, len(self.elite) + 1)
        picks = torch.multinomial(ranks**-greed, BROOD, replacement=True, generator=self.generator)
        parents = np.stack([self.elite[pick].toks for pick in picks.tolist()])
        return torch.from_numpy(parents).long()


def _choose_elite(entries: list[_Entry]) -> list[_Entry]:
    """The closest calls, but only a few of each kind, so that several kinds are pursued at once."""
    elite: list[_Entry] = []
    by_kind: dict[tuple[int, int], set[bytes]] = defaultdict(set)
    for entry in sorted(entries, key=_by_distance):
        kin = by_kind[entry.kind]
        has_room = len(elite) < ELITE and len(kin) < PER_KIND
        if has_room and entry.visible not in kin and entry.distance < torch.inf:
            kin.add(entry.visible)
            elite.append(entry)
    return elite


def _worst_of_each_kind(ranked: list[_Entry]) -> list[_Entry]:
    """From entries that are worst first, and in that order."""
    worst = {entry.kind: entry for entry in reversed(ranked)}  # The last one written stays.
    return sorted(worst.values(), key=_by_distance)
