"""`harden`: train on a model's own failures, and report what that does to them."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.arguments import family_for, task_may_come_second
from interp.adversarial.failures import Failure
from interp.adversarial.search import find_adversarial
from interp.adversarial.verification import verify_if_possible
from interp.errors import InputError, UnsupportedError, require_count
from interp.models.evaluation import evaluate
from interp.models.family import Family, Model, TaskChoice
from interp.models.records import record_of, update_record
from interp.models.scoring import task_inputs
from interp.results import Figure, Result
from interp.tasks.base import Task
from interp.tasks.inputs import Inputs
from interp.training.loop import train
from interp.training.recipe import Recipe

HARD_SHARE = 0.25
"""The share of each batch that begins with a failure."""
WARMUP_STEPS = 20
VERIFIED_INPUTS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class FineTuning(Recipe):
    """Trains a copy of `model`, with the `hard` inputs mixed into its batches."""

    batch_size: int = 128
    model: Model = field(repr=False)
    hard: Sequence[Tensor] = field(repr=False)

    def build(self, generator: torch.Generator) -> Model:
        model = copy.deepcopy(self.model).eval()
        if not any(weight.requires_grad for weight in model.parameters()):
            model.requires_grad_(True)  # It was frozen for analysis.
        return model

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        """Random inputs, some of them begun by a failure, and half of those then edited."""
        toks = super().batch(step, generator)
        n_hard = int(HARD_SHARE * self.batch_size)
        picks = torch.randint(len(self.hard), (n_hard,), generator=generator)
        for row, pick in enumerate(picks.tolist()):
            beginning = self.hard[pick]
            toks[row, : len(beginning)] = beginning
        training = self.task.training
        toks = training.mend(toks)
        n_edited = n_hard // 2
        toks[:n_edited] = training.edit(toks[:n_edited], generator)
        return toks


@dataclass(frozen=True, repr=False, eq=False)
class Hardening(Result):
    """A model trained on its own failures, and how it stood up to each round's attack.

    >>> import interp
    >>> task = interp.get_task("first-unique", letters="ab", seq_len=4)
    >>> model = interp.train(task, steps=1, progress=False)
    >>> harden(model, rounds=1, steps=2, budget=50, progress=False).rounds["round"].tolist()
    [0, 1]

    Attributes:
        model: The hardened copy, or the model as given if no failure was found to train on.
        rounds: For each round: the accuracy, how many failures were found, the worst margin, and
            where inputs can be listed, how many of the shortest fail.
        stopped: Why there were fewer rounds than were asked for, if there were.
    """

    model: Model
    rounds: pd.DataFrame
    stopped: str = ""

    def plot(self) -> Figure:
        """A line of the worst margin that each round's attack found."""
        return self._figure()

    def summary(self) -> str:
        text = "Each round is attacked afresh, with a new seed. Round 0 is the model as given."
        return f"{text} {self.stopped}".strip()

    def to_frame(self) -> pd.DataFrame:
        return self.rounds.copy()


@task_may_come_second
def harden(
    model: Model,
    failures: Iterable[Failure | Inputs] = (),
    *,
    task: TaskChoice = None,
    rounds: int = 3,
    steps: int = 400,
    rate: float = 0.001,
    budget: int = 10_000,
    seed: int = 0,
    progress: bool = True,
) -> Hardening:
    """Make a model's failures milder and rarer, by training a copy on them.

    Each round attacks the model, and then trains it on all failures so far and on fresh data.
    Where inputs can be listed, each round is also verified on up to a million of them. Inputs that
    a split holds out are attacked, but never trained on.
    `harden(model, task, failures)` works too.

    >>> import interp
    >>> task = interp.get_task("first-unique", letters="ab", seq_len=4)
    >>> model = interp.train(task, steps=1, progress=False)
    >>> found = interp.find_adversarial(model, budget=50)
    >>> hardened = harden(model, found, rounds=1, steps=20, budget=50, progress=False).model
    >>> interp.evaluate(hardened).loss < interp.evaluate(model).loss
    True

    Args:
        model: Any model without hooks. It is left as it is.
        failures: Failures or inputs of your own, to train on beside those that are found.
        task: Gives the data and the answers. Default: that of the failures, or the model's own.
        rounds: How many times to attack and train.
        steps: Training steps in each round.
        rate: The learning rate.
        budget: How many inputs each attack may run, as in `find_adversarial`.
        seed: The same seed gives the same attacks and batches.
        progress: Whether to show a bar while training.

    Returns:
        The hardened copy as `.model`, and each round's measurements as `.rounds`.
    """
    failures = _as_sequence(failures)
    family = family_for(model, task, failures)
    task = family.require_task().whole
    require_count("rounds", rounds)
    _require_copyable(family)
    family.require_same_split()
    origin = record_of(model).training
    hard: list[Tensor] = []
    for given in failures:
        hard += _for_training(task, task_inputs(family, task, given, labelled=False))

    rows = []
    for done in range(rounds + 1):
        measurements, found = _attack(model, task, budget, seed + done)
        rows.append({"round": done, **measurements})
        hard += _for_training(task, (failure.toks[0] for failure in found))
        if not hard:
            cause = "every failure is held out by the split" if found or failures else "none failed"
            return Hardening(model, pd.DataFrame(rows), f"Nothing was trained, since {cause}.")
        if done == rounds:
            break
        recipe = FineTuning(
            task=task, model=model, hard=hard, steps=steps, rate=rate, warmup=WARMUP_STEPS
        )
        model = train(recipe, seed + done, device=family.device, progress=progress)
        lineage = {"round": done + 1, "hardened_from": dict(origin)}
        training = {**record_of(model).training, **lineage}
        if "split" not in origin:  # Its first training may have had the held-out inputs.
            training.pop("split", None)
        update_record(model, training=training)
    return Hardening(model, pd.DataFrame(rows))


def _for_training(task: Task, inputs: Iterable[Tensor]) -> list[Tensor]:
    """Without the held-out ones. A mere beginning is judged in each batch, once it has an end."""
    if task.split_record() is None:
        return list(inputs)

    def may_be_trained_on(toks: Tensor) -> bool:
        is_a_beginning = task.labelling_fault(toks[None]) is not None
        return is_a_beginning or len(task.training.mend(toks[None])) > 0

    return list(filter(may_be_trained_on, inputs))


def _as_sequence(failures: Iterable[Inputs]) -> Sequence[Inputs]:
    """Something that can be read twice."""
    if isinstance(failures, Sequence):
        return failures
    try:
        return list(failures)
    except TypeError as error:
        kind = type(failures).__name__
        raise InputError(f"Expected a list of failures or inputs, got {kind}.") from error


def _require_copyable(family: Family) -> None:
    if family.hooks.users_places:
        raise UnsupportedError(
            f"The copy to be trained would lack the hooks at {family.hooks.in_words}."
        )


def _attack(
    model: Model, task: Task, budget: int, seed: int
) -> tuple[dict[str, float], list[Failure]]:
    """How well a model does, and the failures that were met on the way."""
    found = find_adversarial(model, task, budget=budget, seed=seed)
    accuracy = evaluate(model, task).accuracy
    measurements = {"accuracy": accuracy, "found": len(found), **found.measures()}
    proof = verify_if_possible(model, task, VERIFIED_INPUTS)
    if proof is None:
        return measurements, list(found)
    max_len = task.longest_within(VERIFIED_INPUTS)
    measurements[f"failures to length {max_len}" if max_len else "failures in all"] = proof.failures
    return measurements, [*proof.examples, *found]
