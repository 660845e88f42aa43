"""Floating point: how much error is rounding, and when to work in more digits."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.errors import UnsupportedError


def tolerance(dtype: torch.dtype) -> float:
    """The relative error put down to rounding: 4e-10 in float64, and 7e-5 in float32."""
    return torch.finfo(dtype).eps ** 0.6


def largest(values: Tensor) -> float:
    """The size of the largest entry, or NaN if there is one."""
    return float(torch.maximum(values.amax(), -values.amin()))


def widened(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The values in at least float32, since sums and softmaxes lose too much in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def require_numbers(logits: Tensor) -> Tensor:
    """Refuse NaN and +∞. A logit of −∞ only rules an answer out."""
    if not logits.detach().max() < torch.inf:
        raise UnsupportedError(
            "The model's logits hold NaN or infinity. Check its weights and hooks, and in half "
            "precision try model.float()."
        )
    return logits


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def in_float64(model: nn.Module) -> nn.Module:
    """A copy in double precision, with the user's hooks. MPS has no such dtype."""
    precise = copy.deepcopy(model)
    if device_of(model).type == "mps":
        precise = precise.to("cpu")
    return precise.double()


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Saturated gates and attention give denormal numbers, which slow a CPU many times over."""
    was_flushing = bool(torch.tensor(1e-30) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
