"""The training loop: fresh data at every step, checks that restart a stall, snapshots, resume."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from interp.errors import CheckpointError, InputError, TrainingError, require_count, unknown
from interp.files import PathLike
from interp.legacy.records import Record
from interp.legacy.running import flushing_denormals
from interp.models.checkpoints import describe, read_tensors, write_tensors
from interp.models.loading import choose_device
from interp.models.transformer.versions import Model
from interp.tasks.base import Task
from interp.training.optimizer import Optimizer
from interp.training.recipe import Recipe, TransformerRecipe
from interp.training.recipes import RECIPES
from interp.training.run_folders import digest_of_code, holding, remove_snapshots_after
from interp.training.settings import checked_setting

SECONDS_BETWEEN_SAVES = 10
_INITIAL, _BATCH, _VALIDATION = range(3)

Hooks = Sequence[tuple[str, Callable[..., Any]]]


def train(
    recipe: str | Task | Recipe,
    seed: int = 0,
    *,
    device: str | torch.device | None = None,
    run_dir: PathLike | None = None,
    hooks: Hooks = (),
    progress: bool = True,
    **changes: Any,
) -> Model:
    """Train a shipped recipe by name, a small Transformer on your task, or your own recipe.

    >>> train("first-unique", steps=5, progress=False).cfg.d_model
    42

    `changes` replace fields of the recipe. `hooks` are TransformerLens `(name, function)` pairs,
    which act in training and stay on the model. With `run_dir`, snapshots go there and the same
    call resumes an interrupted run.
    """
    require_count("seed", seed, least=0)
    chosen = _resolve(recipe, changes)
    identity = {
        "recipe": recipe if isinstance(recipe, str) else type(chosen).__name__,
        "settings": chosen.settings(),
        "hooks": [name for name, _ in hooks],
        "seed": seed,
    }
    folder = None if run_dir is None else Path(run_dir).expanduser()
    run = _Run(chosen, json.loads(json.dumps(identity)), choose_device(device), folder, hooks)
    with holding(folder), flushing_denormals(), torch.enable_grad():
        saved = run.read_progress()
        while run.attempt < chosen.attempts:
            if (model := run.make_attempt(saved, progress)) is not None:
                return model.eval()
            run.attempt, run.step, saved = run.attempt + 1, 0, None
    raise TrainingError(
        f"All {chosen.attempts} attempts failed; in the last, {run.fault}. "
        "Try another seed, a lower rate or more steps."
    )


def _resolve(recipe: str | Task | Recipe, changes: dict[str, Any]) -> Recipe:
    if isinstance(recipe, Task):
        recipe = TransformerRecipe(task=recipe)
    elif not isinstance(recipe, Recipe):
        if recipe not in RECIPES:
            raise unknown("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    for name in changes:
        if name not in (known := [field.name for field in fields(recipe)]):
            raise unknown("recipe setting", name, known)
    if changes.keys() - {"attempts"}:  # The checks were set for the recipe as it stands.
        changes = {"checks": ()} | changes
    return replace(
        recipe, **{name: checked_setting(recipe, name, x) for name, x in changes.items()}
    )


def snapshot_steps(steps: int) -> set[int]:
    """Spaced by ratio, since most happens early."""
    return {0, *(round(steps * 0.6**i) for i in range(12))}


@dataclass
class _Run:
    recipe: Recipe
    identity: dict[str, Any]
    device: torch.device
    folder: Path | None
    hooks: Hooks
    attempt: int = 0
    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    fault: str = "a check failed"

    def generator(self, purpose: int) -> torch.Generator:
        """Randomness depends on the step alone, so a resumed run repeats an unbroken one."""
        key = [self.identity["seed"], self.attempt, self.step * (purpose != _INITIAL), purpose]
        return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))

    @cached_property
    def code(self) -> str | None:
        return digest_of_code(self.recipe, [hook for _, hook in self.hooks])

    def counters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("attempt", "step", "examples", "seconds")}

    def read_progress(self) -> dict[str, torch.Tensor] | None:
        if self.folder is None:
            return None
        if not (path := self.folder / "progress.safetensors").exists():
            if any(self.folder.glob("step-*.safetensors")):
                raise InputError(f"{self.folder} holds another run's snapshots. Use a new folder.")
            return None
        try:
            header, tensors = read_tensors(path)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {path}: {error}.") from error
        if header.get("identity") != self.identity:
            raise InputError(
                f"{self.folder} holds a run with another recipe or seed. Use a new folder."
            )
        if header.get("code") != self.code:
            raise InputError(
                f"{self.folder} holds a run from before the task or a hook was changed. Use a new "
                "folder, or delete this one."
            )
        vars(self).update({name: header[name] for name in self.counters()})
        return tensors

    def save_progress(self, optimizer: Optimizer) -> None:
        if self.folder is not None:
            header = {"identity": self.identity, "code": self.code, **self.counters()}
            write_tensors(self.folder / "progress.safetensors", header, optimizer.tensors())

    def make_attempt(self, saved: dict[str, torch.Tensor] | None, progress: bool) -> Model | None:
        """The trained model, or None if it fails a check."""
        recipe, initial = self.recipe, self.generator(_INITIAL)
        model, helpers = recipe.build(initial), recipe.helpers(initial).to(self.device)
        if self.device.type != "cpu":
            model = model.to(self.device)
        for name, hook in self.hooks:
            if name not in model.hook_dict:
                raise unknown("hook", name, model.hook_dict)
            model.add_perma_hook(name, hook)
        weights = [*model.named_parameters(), *helpers.items()]
        optimizer = Optimizer({k: w for k, w in weights if w.requires_grad}, recipe.weight_decay)
        if saved:
            optimizer.restore(saved)
        self.save_progress(optimizer)
        if self.folder is not None:
            remove_snapshots_after(self.folder, self.step)
        title = self.identity["recipe"] + f" (attempt {self.attempt + 1})" * bool(self.attempt)
        last_save = time.monotonic()
        with tqdm(desc=title, total=recipe.steps, initial=self.step, disable=not progress) as bar:
            while self.reach_step(model):
                if self.step == recipe.steps:
                    self.save_progress(optimizer)
                    return model
                started, loss = time.monotonic(), 0.0
                for part in recipe.losses(model, helpers, self.step, self.generator(_BATCH)):
                    part.backward()
                    loss += part.item()
                self.examples += recipe.batch_size
                if not math.isfinite(loss):
                    self.fault = f"the loss was {loss} at step {self.step}"
                    break
                optimizer.step(recipe.rate_at(self.step))
                self.step, self.seconds = self.step + 1, self.seconds + time.monotonic() - started
                if started - last_save > SECONDS_BETWEEN_SAVES:
                    self.save_progress(optimizer)
                    last_save = started
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update()
            bar.set_postfix_str(self.fault)
        return None

    def reach_step(self, model: Model) -> bool:
        """Record, snapshot and check the model as it stands. False means a stall."""
        record = self.identity | self.counters()
        least = dict(self.recipe.checks).get(self.step)
        if least is not None or self.step == self.recipe.steps:
            accuracy = self.recipe.validate(model, self.step, self.generator(_VALIDATION))
            record["validation_accuracy"] = accuracy
            if accuracy < (least or 0):
                self.fault = f"accuracy at step {self.step} was {accuracy:.2%}, under {least:.2%}"
                return False
        model.interp_record = Record(self.recipe.task, record)
        if self.folder is not None and self.step in snapshot_steps(self.recipe.steps):
            write_tensors(self.folder / f"step-{self.step:06}.safetensors", *describe(model))
        return True
