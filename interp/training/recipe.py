"""What a recipe is: all that the training loop knows about a model and its data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import singledispatch
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import InputError, require_between, require_count
from interp.limits import require_memory
from interp.models.family import Family, Model, family_of
from interp.models.scoring import answer_logits, answer_loss, score
from interp.tasks.base import Task

VALIDATION_INPUTS = 2000
BYTES_PER_LOGIT = 8
"""With its gradient."""


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """A model, its data and its schedule. Change one with `dataclasses.replace`.

    A subclass needs only `build`.

    Attributes:
        task: Draws the inputs and gives their right answers.
        steps: How many batches to learn from.
        batch_size: The inputs in one batch.
        rate: The learning rate at its peak.
        weight_decay: For the hidden matrices.
        warmup: The steps, at the start, over which the rate rises.
        decay: The share of the steps, at the end, over which the rate falls to zero.
        checks: Pairs of a step and the least validation accuracy there. A run that falls short
            restarts from a derived seed.
        attempts: How many starts to make before giving up.
    """

    task: Task
    steps: int = 3000
    batch_size: int = 128
    rate: float = 0.01
    weight_decay: float = 0.0
    warmup: int = 100
    decay: float = 0.6
    checks: tuple[tuple[int, float], ...] = ()
    attempts: int = 6

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "warmup", "attempts"):
            require_count(name, getattr(self, name))
        are_numbers = isinstance(self.rate, int | float) and isinstance(self.decay, int | float)
        if not (are_numbers and self.rate > 0 and 0 < self.decay <= 1):
            raise InputError(f"Expected rate > 0 and 0 < decay ≤ 1, got {self.rate}, {self.decay}.")
        n_logits = self.batch_size * self.task.seq_len * len(self.task.outputs)
        require_memory("One batch", BYTES_PER_LOGIT * n_logits, "Lower batch_size.")
        require_between("weight_decay", self.weight_decay, 0, math.inf)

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
        return self.task.draw(self.batch_size, generator)

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        """One step's loss, in parts that are each differentiated before the next is made."""
        family = family_of(model, self.task)
        toks = self.batch(step, generator)
        answers = self.task.answers(toks)
        logits = answer_logits(family, toks, answers)
        yield answer_loss(logits, answers.valid.to(family.device)).mean()

    def validate(self, model: Model, step: int, generator: torch.Generator) -> float:
        """Accuracy on fresh data."""
        return fresh_accuracy(model, self.task, VALIDATION_INPUTS, generator)

    def rate_at(self, step: int) -> float:
        """The learning rate rises, holds, and then falls to zero."""
        rising = (step + 1) / self.warmup
        falling = (self.steps - step) / (self.decay * self.steps)
        return self.rate * min(rising, 1, falling)

    def settings(self) -> dict[str, Any]:
        """The recipe as plain data, for the training record."""
        names = [field.name for field in fields(self) if field.repr]
        return {name: _as_plain_data(getattr(self, name)) for name in names}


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
