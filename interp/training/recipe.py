"""What a recipe is, and the one that trains a small Transformer on any task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import InputError, require_between, require_count, unknown
from interp.legacy.running import answer_logits, device_of
from interp.legacy.scoring import answer_loss, score
from interp.limits import require_memory
from interp.models.transformer.architecture import CHOICES, Architecture
from interp.models.transformer.building import build_transformer
from interp.models.transformer.masks import Mask, attach_masks
from interp.models.transformer.versions import Model
from interp.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """A model, its data and its schedule. Change one with `dataclasses.replace`."""

    task: Task
    steps: int = 3000
    batch_size: int = 128
    rate: float = 0.01
    weight_decay: float = 0.0
    warmup: int = 100
    decay: float = 0.6
    """The share of the steps, at the end, over which the rate falls to zero."""
    checks: tuple[tuple[int, float], ...] = ()
    """(step, least validation accuracy). A run that falls short restarts from a derived seed."""
    attempts: int = 6

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "warmup", "attempts"):
            require_count(name, getattr(self, name))
        numbers = all(isinstance(value, int | float) for value in (self.rate, self.decay))
        if not (numbers and self.rate > 0 and 0 < self.decay <= 1):
            raise InputError(f"Expected rate > 0 and 0 < decay ≤ 1, got {self.rate}, {self.decay}.")
        one_batch = 8 * self.batch_size * self.task.seq_len * len(self.task.outputs)
        require_memory("One batch", one_batch, "Lower batch_size.")
        require_between("weight_decay", self.weight_decay, 0, math.inf)

    @abstractmethod
    def build(self, generator: torch.Generator) -> Model:
        """The untrained model."""

    def helpers(self, generator: torch.Generator) -> nn.ParameterDict:
        """Weights that the loss trains, and that are dropped afterwards."""
        return nn.ParameterDict()

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        return self.task.draw(self.batch_size, generator)

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        """One step's loss, in parts that are each differentiated before the next is made."""
        toks = self.batch(step, generator)
        answers, device = self.task.answers(toks), device_of(model)
        logits = answer_logits(model, toks.to(device), answers)
        yield answer_loss(logits, answers.valid.to(device)).mean()

    def validate(self, model: Model, step: int, generator: torch.Generator) -> float:
        """Accuracy on fresh data."""
        return float(score(model, self.task, self.task.draw(2000, generator)).right.float().mean())

    def rate_at(self, step: int) -> float:
        falling = (self.steps - step) / (self.decay * self.steps)
        return self.rate * min(1, (step + 1) / self.warmup, falling)

    def settings(self) -> dict[str, Any]:
        """The recipe as plain data, for the training record."""
        return {
            field.name: _plain(getattr(self, field.name)) for field in fields(self) if field.repr
        }


def _plain(value: Any) -> Any:
    if isinstance(value, Task):
        return value.settings() or value.name
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


@dataclass(frozen=True, kw_only=True)
class TransformerRecipe(Recipe):
    """A Transformer sized for any task. The defaults are the first-unique model's."""

    n_layers: int = 2
    n_heads: int = 3
    d_model: int = 42
    d_mlp: int | None = None
    act_fn: str = "gelu"
    attention_dir: str = "causal"
    masks: tuple[Mask, ...] = ()

    @property
    def architecture(self) -> Architecture:
        require_count("n_heads", self.n_heads)
        if self.act_fn not in CHOICES["act_fn"]:
            raise unknown("act_fn", self.act_fn, filter(None, CHOICES["act_fn"]))
        require_count("d_model", self.d_model, least=self.n_heads)
        return Architecture(
            n_layers=self.n_layers,
            n_heads=self.n_heads,
            d_model=self.d_model,
            d_head=self.d_model // self.n_heads,
            d_mlp=self.d_mlp,
            act_fn=self.act_fn if self.d_mlp else None,
            attention_dir=self.attention_dir,
            d_vocab=len(self.task.vocab),
            d_vocab_out=len(self.task.outputs),
            n_ctx=self.task.seq_len,
        )

    def initial_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        weights, shapes = {}, self.architecture.shapes()
        size = 16 * sum(map(math.prod, shapes.values()))  # With gradients and optimizer state.
        require_memory("Training this model", size, "Lower d_model, d_mlp or n_layers.")
        for name, shape in shapes.items():
            kind = name.rsplit(".", 1)[1]
            if kind.startswith("W_"):
                fan_in = shape[0] * shape[1] if kind == "W_O" else shape[-2]
                std = 0.5 if kind in ("W_E", "W_pos") else 0.8 * fan_in**-0.5
                weights[name] = torch.randn(shape, generator=generator) * std
            else:
                weights[name] = torch.full(shape, float(kind == "w"))
        return weights

    def build(self, generator: torch.Generator) -> Model:
        model = build_transformer(self.architecture, self.initial_weights(generator))
        attach_masks(model, self.masks)
        return model
