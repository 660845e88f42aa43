"""What a report is made of: sections, each of which makes some exhibits about its subject."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import NamedTuple, Protocol

import plotly.graph_objects as go
import torch
from jaxtyping import Int
from torch import Tensor

from interp.models.family import Family, Model
from interp.tasks.base import Task

SAMPLES = 1000
SEED = 42


class ShowsItself(Protocol):
    """Whatever a notebook can show as HTML, such as any result."""

    def _repr_html_(self) -> str: ...


class Exhibit(NamedTuple):
    """One thing on the page, and how to read it."""

    content: go.Figure | ShowsItself
    caption: str


@dataclass(frozen=True)
class Subject:
    """The model that a report is about, with the inputs that its sections share."""

    family: Family

    @property
    def model(self) -> Model:
        return self.family.model

    @property
    def task(self) -> Task | None:
        return self.family.task

    @cached_property
    def toks(self) -> Int[Tensor, "batch pos"]:
        if self.task is None:
            return inputs_without_task(self.family)
        return self.task.sample(SAMPLES, SEED).toks


Section = Callable[[Subject], Iterator[Exhibit]]
"""It yields exhibits one by one, so that those made before a tool refuses are still shown."""
Sections = dict[str, Section]
"""By heading, in the order of the page."""


@singledispatch
def inputs_without_task(family: Family) -> Int[Tensor, "batch pos"]:
    """Inputs for a model with no task to draw them: none, unless its family registers some."""
    return torch.empty(0, 0, dtype=torch.long)
