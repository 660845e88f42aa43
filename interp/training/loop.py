"""The training loop: checks that restart a stall, loss curves, snapshots, and resuming."""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from interp.errors import InputError, TrainingError, require_count, unknown
from interp.files import PathLike
from interp.models.family import Model, Weights
from interp.models.loading import choose_device
from interp.models.precision import flushing_denormals
from interp.models.records import update_record
from interp.tasks.base import Task
from interp.training import curves
from interp.training.optimizer import Optimizer
from interp.training.recipe import Recipe
from interp.training.recipes import recipe_for
from interp.training.run_folders import Counters, RunFolder, digest_of_code
from interp.training.settings import with_changes

SECONDS_BETWEEN_SAVES = 10

NamedHooks = Sequence[tuple[str, Callable[..., Any]]]


def train(
    recipe: str | Task | Recipe,
    seed: int = 0,
    *,
    device: str | torch.device | None = None,
    run_dir: PathLike | None = None,
    hooks: NamedHooks = (),
    progress: bool = True,
    **changes: Any,
) -> Model:
    """Train a shipped model again, or a small new one on a task of your own.

    >>> train("first-unique", steps=5, progress=False).cfg.d_model
    42

    Args:
        recipe: The name of a shipped model, a task for the default recipe, or a `Recipe`.
        seed: On one machine, the same seed gives the same weights.
        device: Where to train. Default: CUDA if there is one, and otherwise the CPU.
        run_dir: A folder for snapshots. The same call then resumes an interrupted run.
        hooks: TransformerLens `(name, function)` pairs, which act in training and stay on the
            model.
        progress: Whether to show a progress bar.
        **changes: New values for fields of the recipe, such as `steps=500` or `n_layers=1`.
            Those of a Transformer are `n_layers`, `n_heads`, `d_model`, `d_head`, `d_mlp`,
            `act_fn`, `gated_mlp`, `normalization_type`, `positional_embedding_type`, `rotary_dim`,
            `n_key_value_heads`, `parallel_attn_mlp`, `attention_dir`, `masks`, `embedding_std` and
            `matrix_gain`. Every recipe has `steps`, `batch_size`, `rate`, `optimizer`,
            `weight_decay`, `betas`, `clip`, `warmup`, `decay` and `snapshots`.

    Returns:
        The trained model, in evaluation mode. `record_of` gives its task and how it was trained,
        and `loss_curves` how its loss fell.
    """
    require_count("seed", seed, least=0)
    chosen = with_changes(recipe_for(recipe), changes)
    if changes.get("snapshots") and run_dir is None:
        raise InputError("The snapshots need a folder to be kept in, so pass run_dir= too.")
    if "snapshots" in changes and max(chosen.snapshot_steps()) > chosen.steps:
        raise InputError(f"Some snapshots are past the last of the {chosen.steps:,} steps.")
    name = recipe if isinstance(recipe, str) else type(chosen).__name__
    identity = _identity(name, chosen, hooks, seed)
    run = _Run(chosen, identity, choose_device(device), hooks, shows_progress=progress)
    if run_dir is not None:
        code = digest_of_code(chosen, [hook for _, hook in hooks])
        run.folder = RunFolder(Path(run_dir).expanduser(), identity, code)
    lock = run.folder.held() if run.folder else nullcontext()
    with lock, flushing_denormals(), torch.enable_grad():
        return run.complete().eval()


def _identity(name: str, recipe: Recipe, hooks: NamedHooks, seed: int) -> dict[str, Any]:
    """What tells one run from another, in the form that it has when read back from a file."""
    identity = {
        "recipe": name,
        "settings": recipe.settings(),
        "hooks": [hook_name for hook_name, _ in hooks],
        "seed": seed,
    }
    return json.loads(json.dumps(identity))


class _Purpose(IntEnum):
    """What random numbers are drawn for. Each purpose has a stream of its own."""

    INITIAL_WEIGHTS = 0
    BATCH = 1
    VALIDATION = 2


class _AttemptFailed(Exception):
    """An attempt has stalled or diverged. The message says how."""


class _Learner(NamedTuple):
    """All that one attempt trains."""

    model: Model
    helpers: nn.ParameterDict
    optimizer: Optimizer


@dataclass
class _Run:
    """One call of `train`: attempts, each from new initial weights, until one passes its checks."""

    recipe: Recipe
    identity: dict[str, Any]
    device: torch.device
    hooks: NamedHooks
    shows_progress: bool
    folder: RunFolder | None = None
    counters: Counters = field(default_factory=Counters)

    def complete(self) -> Model:
        """The trained model, going on from the folder's progress if it holds any."""
        saved: Weights = {}
        if self.folder:
            self.counters, saved = self.folder.read_progress()
        while True:
            try:
                return self.make_attempt(saved)
            except _AttemptFailed as fault:
                if self.counters.attempt + 1 >= self.recipe.attempts:
                    raise TrainingError(
                        f"All {self.recipe.attempts} attempts failed; in the last, {fault}. "
                        "Try another seed, a lower rate or more steps."
                    ) from None
            self.counters.attempt += 1
            self.counters.step = 0
            self.counters.curves = {}
            saved = {}

    def make_attempt(self, saved: Weights) -> Model:
        """Train one model to the last step, or raise `_AttemptFailed`."""
        learner = self.new_learner()
        if saved:
            learner.optimizer.restore(saved)
        self.save_progress(learner)
        if self.folder:
            self.folder.remove_snapshots_after(self.counters.step)
        with self.progress_bar() as bar:
            try:
                self.take_remaining_steps(learner, bar)
            except _AttemptFailed as fault:
                bar.set_postfix_str(str(fault))
                raise
        self.save_progress(learner)
        return learner.model

    def new_learner(self) -> _Learner:
        generator = self.generator(_Purpose.INITIAL_WEIGHTS, step=0)
        model = self.recipe.build(generator)
        helpers = self.recipe.helpers(generator).to(self.device)
        if self.device.type != "cpu":
            model = model.to(self.device)
        _attach_hooks(model, self.hooks)
        update_record(model, task=self.recipe.task.whole)
        weights = [*model.parameters(), *helpers.values()]
        hidden = self.recipe.hidden_matrices(model)
        return _Learner(model, helpers, Optimizer(self.recipe, weights, hidden))

    def take_remaining_steps(self, learner: _Learner, bar: tqdm) -> None:
        last_save = time.monotonic()
        self.check_and_record(learner.model)
        while self.counters.step < self.recipe.steps:
            loss = self.take_step(learner)
            if time.monotonic() - last_save > SECONDS_BETWEEN_SAVES:
                self.save_progress(learner)
                last_save = time.monotonic()
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update()
            self.check_and_record(learner.model)

    def take_step(self, learner: _Learner) -> float:
        """Learn from one batch, and give its loss."""
        started = time.monotonic()
        step = self.counters.step
        generator = self.generator(_Purpose.BATCH, step)
        loss = 0.0
        for part in self.recipe.losses(learner.model, learner.helpers, step, generator):
            part.backward()
            loss += part.item()
        self.counters.examples += self.recipe.inputs_per_step
        if not math.isfinite(loss):
            raise _AttemptFailed(f"the loss was {loss} at step {step}")
        if self.recipe.task.split_record() is None and curves.is_due(step, self.recipe.steps):
            curves.add_point(self.counters.curves, step, {"training loss": loss})
        learner.optimizer.step(self.recipe.rate_at(step))
        self.counters.step += 1
        self.counters.seconds += time.monotonic() - started
        return loss

    def check_and_record(self, model: Model) -> None:
        """Do whatever is due at this step: add to the curves, validate, and take a snapshot."""
        step = self.counters.step
        task = self.recipe.task.whole
        split = task.split_record()
        if split and curves.is_due(step, self.recipe.steps):
            curves.add_point(self.counters.curves, step, curves.measure_both_parts(model, task))
        validation = self.validate_if_due(model)
        if step not in self.snapshot_steps:  # The first and the last are among them.
            return
        training = self.identity | asdict(self.counters) | validation
        if split:
            training["split"] = split
        update_record(model, task=task, training=training, assumed={})
        if self.folder:
            self.folder.save_snapshot(model, step)

    def validate_if_due(self, model: Model) -> dict[str, float]:
        """What the record gets from a check at this step. Falling short fails the attempt."""
        step = self.counters.step
        checks = dict(self.recipe.checks)
        if step not in checks and step != self.recipe.steps:
            return {}
        accuracy = self.recipe.validate(model, step, self.generator(_Purpose.VALIDATION, step))
        least = checks.get(step, 0)
        if accuracy < least:
            raise _AttemptFailed(f"accuracy at step {step} was {accuracy:.2%}, under {least:.2%}")
        return {"validation_accuracy": accuracy}

    @cached_property
    def snapshot_steps(self) -> set[int]:
        return self.recipe.snapshot_steps()

    def generator(self, purpose: _Purpose, step: int) -> torch.Generator:
        """Each step is seeded afresh, so that a resumed run repeats an unbroken one."""
        key = [self.identity["seed"], self.counters.attempt, step, purpose.value]
        (seed,) = np.random.SeedSequence(key).generate_state(1)
        return torch.Generator().manual_seed(int(seed))

    def save_progress(self, learner: _Learner) -> None:
        if self.folder:
            self.folder.save_progress(self.counters, learner.optimizer.tensors())

    def progress_bar(self) -> tqdm:
        title = self.identity["recipe"]
        if self.counters.attempt > 0:
            title += f" (attempt {self.counters.attempt + 1})"
        return tqdm(
            desc=title,
            total=self.recipe.steps,
            initial=self.counters.step,
            disable=not self.shows_progress,
        )


def _attach_hooks(model: Model, hooks: NamedHooks) -> None:
    """Make the user's hooks a lasting part of the model."""
    hooked: Any = model  # TransformerLens's hooked models share no base class.
    for name, hook in hooks:
        if name not in hooked.hook_dict:
            raise unknown("hook", name, hooked.hook_dict)
        hooked.add_perma_hook(name, hook)
