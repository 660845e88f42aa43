"""`harden`: train on a model's own failures, and report what that does to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.search import find_adversarial
from interp.adversarial.verification import verify_if_possible
from interp.errors import CheckpointError, UnsupportedError, require_count
from interp.legacy.evaluation import task_inputs
from interp.legacy.hooks import hooked_sites
from interp.legacy.records import record_of, task_for
from interp.legacy.running import device_of
from interp.models.checkpoints import describe, describe_whole, rebuild
from interp.models.evaluation import evaluate
from interp.models.family import family_of
from interp.models.transformer.versions import Model
from interp.results import Result
from interp.tasks.base import Task
from interp.training.loop import train
from interp.training.recipe import Recipe

HARD_SHARE = 0.25
VERIFIED_INPUTS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class _FineTuning(Recipe):
    model: Model = field(repr=False)
    hard: Sequence[Tensor] = field(repr=False)

    def build(self, generator: torch.Generator) -> Model:
        return rebuild(*describe(self.model))

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        """Random inputs, some of them begun by a failure, and half of those then edited."""
        toks, count = super().batch(step, generator), int(HARD_SHARE * self.batch_size)
        for row, pick in enumerate(torch.randint(len(self.hard), (count,), generator=generator)):
            toks[row, : len(self.hard[pick])] = self.hard[pick]
        toks[: count // 2] = self.task.edit(toks[: count // 2], generator)
        return toks


@dataclass(frozen=True, repr=False, eq=False)
class Hardening(Result):
    model: Model
    """The hardened copy."""
    rounds: pd.DataFrame

    def summary(self) -> str:
        return "Each round is attacked afresh, with a new seed. Round 0 is the model as given."

    def to_frame(self) -> pd.DataFrame:
        return self.rounds.copy()


def harden(
    model: Model,
    task: Task | str | None = None,
    failures: Sequence[Any] = (),
    *,
    rounds: int = 3,
    steps: int = 400,
    rate: float = 0.001,
    budget: int = 10_000,
    seed: int = 0,
    progress: bool = True,
) -> Hardening:
    """Attack a copy of the model, train it on all failures so far and on fresh data, and repeat.

    `failures` adds failures or inputs of your own. Where inputs can be listed, each round is also
    verified on the million shortest.
    """
    task, origin = task_for(model, task), record_of(model).training
    require_count("rounds", rounds)
    if sites := hooked_sites(model):
        raise UnsupportedError(f"The copy to be trained would lack the hooks at {sites[0]}.")
    try:
        describe_whole(family_of(model))
    except CheckpointError as error:
        raise UnsupportedError(f"This model cannot be copied for training: {error}") from error
    hard, rows = (
        [row for given in failures for row in task_inputs(model, task, given, labelled=False)],
        [],
    )
    max_len = task.longest_within(VERIFIED_INPUTS)
    for done in range(rounds + 1):
        found = find_adversarial(model, task, budget=budget, seed=seed + done)
        row = {"round": done, "accuracy": evaluate(model, task).accuracy, "found": len(found)}
        rows.append(row | found.measures())
        if (proof := verify_if_possible(model, task, max_len)) is not None:
            rows[-1][f"failures to length {max_len}"] = sum(proof.failures_by_length.values())
            hard += [failure.toks[0] for failure in proof.examples]
        hard += [failure.toks[0] for failure in found]
        if done == rounds or not hard:
            break
        recipe = _FineTuning(task=task, model=model, hard=hard, steps=steps, rate=rate, warmup=20)
        model = train(recipe, seed + done, device=device_of(model), progress=progress)
        training = {**record_of(model).training, "round": done + 1, "hardened_from": dict(origin)}
        model.interp_record = replace(record_of(model), training=training)
    return Hardening(model, pd.DataFrame(rows))
