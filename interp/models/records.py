"""What a model knows about its origin."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from interp.tasks.base import Task


@dataclass(frozen=True)
class Record:
    """What came with a model, besides its weights.

    Attributes:
        task: The task that tools use when they are given none.
        training: The recipe, seed, step and validation accuracy, if `interp.train` made the model.
        assumed: For a state dict that came with no config, the fields taken to be the defaults.
    """

    task: Task | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    assumed: Mapping[str, Any] = field(default_factory=dict)


def record_of(model: nn.Module) -> Record:
    """Find out which task a model is for, and how it was trained.

    >>> import interp
    >>> record = record_of(interp.load_model("first-unique"))
    >>> record.task.name, record.training["step"]
    ('first-unique', 3000)

    Args:
        model: Any model.

    Returns:
        Its `task`, `training` and `assumed`. All are empty for a model that you built yourself.
    """
    return getattr(model, "interp_record", Record())


def update_record(model: nn.Module, **changes: Any) -> None:
    """Replace some fields of a model's record."""
    vars(model)["interp_record"] = replace(record_of(model), **changes)
