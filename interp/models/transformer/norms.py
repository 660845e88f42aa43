"""LayerNorm and RMSNorm."""

from typing import NamedTuple

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor


class Norm(NamedTuple):
    """LayerNorm if it centres, and otherwise RMSNorm."""

    centres: bool
    eps: float
    weight: Tensor | None
    bias: Tensor | None


def normalise(norm: Norm | None, x: Float[Tensor, "*at d_model"]) -> Float[Tensor, "*at d_model"]:
    """A norm without its weight and bias."""
    if norm is None:
        return x
    if norm.centres:  # On a narrow stream, these two steps are faster than F.layer_norm.
        x = x - x.mean(-1, keepdim=True)
    return F.rms_norm(x, x.shape[-1:], eps=norm.eps)
