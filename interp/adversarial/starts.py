"""Inputs to begin a search from, where the model's family can suggest any."""

from functools import singledispatch

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.family import Family


@singledispatch
def overloading(
    family: Family, head: str, probes: int, count: int, generator: torch.Generator
) -> Int[Tensor, "batch pos"]:
    """`count` inputs that crowd one part of the model, found by running it on `probes` inputs."""
    raise UnsupportedError(f"overload names an attention head, and a {family.name} has none.")
