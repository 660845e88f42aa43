"""LayerNorm and RMSNorm: `(x − mean) / scale × weight + bias`, where RMSNorm leaves the mean in."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.precision import widened


class Norm(NamedTuple):
    """LayerNorm if it centres, and otherwise RMSNorm."""

    centres: bool
    eps: float
    weight: Tensor | None
    bias: Tensor | None


def normalise_with_scale(
    norm: Norm, x: Float[Tensor, "*at d_model"]
) -> tuple[Float[Tensor, "*at d_model"], Float[Tensor, "*at 1"]]:
    """A norm without its weight and bias, and the scale that it divided by."""
    precise = widened(x)
    if norm.centres:
        precise = precise - precise.mean(-1, keepdim=True)
    mean_square = torch.linalg.vector_norm(precise, dim=-1, keepdim=True).square() / x.shape[-1]
    scale = (mean_square + norm.eps).sqrt()
    return (precise / scale).to(x.dtype), scale


def normalise(norm: Norm | None, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at d_model"]:
    """A norm, if there is one, without its weight and bias."""
    return x if norm is None else normalise_with_scale(norm, x)[0]
