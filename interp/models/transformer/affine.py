"""`x @ weight + bias`, which is most of the work of a forward pass."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

LEAST_PRODUCTS = 2**23
"""oneDNN compiles a kernel for each new shape, which smaller products would not repay."""
NARROWEST = 64
"""A product with fewer columns takes the default library about as long as one with this many."""
HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def affine(
    x: Float[Tensor, "*at inner"],
    weight: Float[Tensor, "inner out"],
    bias: Float[Tensor, " out"] | None,
) -> Float[Tensor, "*at out"]:
    """PyTorch ships two libraries for this, and on AMD processors its default is half as fast.

    The other, oneDNN, is what `torch.compile` calls. It works in float32, and has no gradient.
    """
    is_large = x.numel() * max(weight.shape[1], NARROWEST) >= LEAST_PRODUCTS
    if is_large and HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad:
        bias = None if bias is None else bias.contiguous()  # It would misread any other.
        return torch.ops.mkldnn._linear_pointwise(x, weight.T, bias, "none", [], "")
    return F.linear(x, weight.T, bias)
