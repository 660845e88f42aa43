"""What a recipe is: all that the training loop knows about a model and its data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cached_property, singledispatch
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import InputError, require_between, require_count, unknown
from interp.limits import require_memory
from interp.models.family import Family, Model, family_of
from interp.models.scoring import answer_logits, answer_loss, score
from interp.tasks.base import Answers, Part, Task

VALIDATION_INPUTS = 2000
BYTES_PER_LOGIT = 8
"""With its gradient."""
OPTIMIZERS = ("muon", "adamw", "adam", "sgd")
SNAPSHOTS = 12
"""How many are taken after step 0 by default, at most."""
SNAPSHOT_RATIO = 0.6
"""Each one's step, as a share of the next one's. Most happens early."""


def optional(default: Any) -> Any:
    """A field that a training record leaves out while it has its default, which never changes."""
    return field(default=default, metadata={"optional": True})


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """A model, its data and its schedule. Change one with `dataclasses.replace`.

    A subclass needs only `build`.

    Attributes:
        task: Draws the inputs and gives their right answers.
        steps: How many batches to learn from.
        batch_size: The inputs in one batch, or "all" for every training input in every step.
        rate: The learning rate at its peak.
        optimizer: "muon" is Muon on the hidden matrices and AdamW on the rest. "adamw", "adam" and
            "sgd", with momentum 0.9, are PyTorch's on every weight.
        weight_decay: With "muon" for the hidden matrices, and otherwise for every weight.
        betas: Those of Adam and AdamW.
        clip: The largest norm of a gradient, or None for no limit.
        warmup: The steps, at the start, over which the rate rises.
        decay: The share of the steps, at the end, over which the rate falls to zero.
        snapshots: The steps at which a run's folder gets the model, or a number of evenly spaced
            ones. The first and the last are always taken. Default: 12, spaced by ratio.
        checks: Pairs of a step and the least validation accuracy there. A run that falls short
            restarts from a derived seed.
        attempts: How many starts to make before giving up.
    """

    task: Task
    steps: int = 3000
    batch_size: int | Literal["all"] = 128
    rate: float = 0.01
    weight_decay: float = 0.0
    warmup: int = 100
    decay: float = 0.6
    checks: tuple[tuple[int, float], ...] = ()
    attempts: int = 6
    optimizer: str = optional("muon")
    betas: tuple[float, float] = optional((0.9, 0.98))
    clip: float | None = optional(1.0)
    snapshots: int | tuple[int, ...] | None = optional(None)

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("attempts", self.attempts)
        require_count("warmup", self.warmup, least=0)
        are_numbers = isinstance(self.rate, int | float) and isinstance(self.decay, int | float)
        if not (are_numbers and self.rate > 0 and 0 <= self.decay <= 1):
            raise InputError(f"Expected rate > 0 and 0 ≤ decay ≤ 1, got {self.rate}, {self.decay}.")
        self._check_optimizer()
        self.snapshot_steps()
        if self.task.part is Part.HELD_OUT:
            raise InputError("Held-out inputs are not for training. Pass the task itself.")
        if self.batch_size != "all":
            require_count("batch_size", self.batch_size)
            self.require_room(self.batch_size)

    def _check_optimizer(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise unknown("optimizer", self.optimizer, OPTIMIZERS)
        require_between("weight_decay", self.weight_decay, 0, math.inf)
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must each be at least 0 and under 1, got {self.betas}.")
        if self.clip is not None and not self.clip > 0:
            raise InputError(f"clip must be above 0, or None for no limit; got {self.clip}.")

    def require_room(self, inputs: int) -> None:
        """Refuse a batch of so many inputs, if it cannot fit in memory."""
        n_logits = inputs * self.task.seq_len * len(self.task.outputs)
        require_memory("One batch", BYTES_PER_LOGIT * n_logits, "Lower batch_size.")

    @cached_property
    def full_batch(self) -> Int[Tensor, "batch pos"]:
        """Every training input."""
        toks = self.task.training.every_input()
        if toks is None:
            raise InputError(
                f"batch_size='all' needs a PromptTask with few enough prompts to list, and "
                f"{self.task.name} is not one. Give a number."
            )
        self.require_room(len(toks))
        return toks

    @property
    def inputs_per_step(self) -> int:
        return len(self.full_batch) if self.batch_size == "all" else self.batch_size

    @abstractmethod
    def build(self, generator: torch.Generator) -> Model:
        """The untrained model."""

    def helpers(self, generator: torch.Generator) -> nn.ParameterDict:
        """Weights that the loss trains, and that are dropped afterwards. AdamW updates them."""
        return nn.ParameterDict()

    def hidden_matrices(self, model: Model) -> list[nn.Parameter]:
        """The weights that Muon updates: matrices that map one hidden state to another."""
        family = family_of(model)
        return [
            weight
            for name, weight in model.named_parameters()
            if weight.ndim >= 2 and is_hidden_matrix(family, name)
        ]

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        """One step's inputs."""
        if self.batch_size == "all":
            return self.full_batch
        return self.task.training.draw(self.batch_size, generator)

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        """One step's loss, in parts that are each differentiated before the next is made."""
        family = family_of(model, self.task)
        toks = self.batch(step, generator)
        answers = self.task.answers(toks)
        logits = training_logits(family, toks, answers)
        if self.batch_size == "all" and family.device.type != "mps":
            logits = logits.double()  # A batch that is learnt by heart has a loss under 1e-7.
        yield answer_loss(logits, answers.valid.to(family.device)).mean()

    def validate(self, model: Model, step: int, generator: torch.Generator) -> float:
        """Accuracy on fresh data, which is held out if the task has a split."""
        return fresh_accuracy(model, self.task.held_out, VALIDATION_INPUTS, generator)

    def rate_at(self, step: int) -> float:
        """The learning rate rises, holds, and then falls to zero."""
        rising = (step + 1) / max(self.warmup, 1)
        falling = (self.steps - step) / (self.decay * self.steps) if self.decay else 1
        return self.rate * min(rising, 1, falling)

    def snapshot_steps(self) -> set[int]:
        """Those at which a run's folder gets the model."""
        if self.snapshots is None:
            chosen = [round(self.steps * SNAPSHOT_RATIO**i) for i in range(SNAPSHOTS)]
        elif isinstance(self.snapshots, tuple):
            chosen = list(self.snapshots)
        else:
            require_count("snapshots", self.snapshots, least=0)
            count = min(self.snapshots, self.steps)
            chosen = [round(self.steps * i / count) for i in range(count)]
        for step in chosen:
            require_count("each of snapshots", step, least=0)
        return {0, *chosen, self.steps}

    def settings(self) -> dict[str, Any]:
        """The recipe as plain data, for the training record."""
        settings = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.repr and not (each.metadata.get("optional") and value == each.default):
                settings[each.name] = _as_plain_data(value)
        return settings


@singledispatch
def training_logits(
    family: Family, toks: Int[Tensor, "batch pos"], answers: Answers
) -> Float[Tensor, "answer out"]:
    """The logits that a loss is made from. A family may register a faster way to them.

    That of Transformers is in `fast_steps`.
    """
    return answer_logits(family, toks, answers)


@singledispatch
def is_hidden_matrix(family: Family, name: str) -> bool:
    """Whether a weight with several axes is hidden: not an embedding, a read-out or a bias.

    Each family registers a rule for its own names, beside its recipe.
    """
    return "embed" not in name


def fresh_accuracy(model: Model, task: Task, size: int, generator: torch.Generator) -> float:
    """The share of right answers on so many new inputs."""
    scores = score(family_of(model, task), task, task.draw(size, generator))
    return float(scores.right.float().mean())


def _as_plain_data(value: object) -> object:
    if isinstance(value, Task):
        return value.settings() or value.name
    if isinstance(value, tuple):
        return [_as_plain_data(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value
