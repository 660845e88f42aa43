"""`x @ weight + bias`, which is most of the work of a forward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

LEAST_PRODUCTS = 2**23
"""oneDNN compiles a kernel for each new shape, which smaller products would not repay."""
NARROWEST = 64
"""A product with fewer columns takes the default library about as long as one with this many."""
HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
USES_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


def affine(
    x: Float[Tensor, "*at inner"],
    weight: Float[Tensor, "inner out"],
    bias: Float[Tensor, " out"] | None,
) -> Float[Tensor, "*at out"]:
    """PyTorch ships two libraries for this, and its default leaves out AVX-512 on AMD processors.

    The other, oneDNN, is then twice as fast. `torch.compile` calls it too. It works in float32.
    """
    is_large = x.numel() * max(weight.shape[1], NARROWEST) >= LEAST_PRODUCTS
    if not (is_large and USES_ONEDNN and x.is_cpu and x.dtype == torch.float32):
        return F.linear(x, weight.T, bias)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return _WithGradient.apply(x, weight, bias)
    return _by_onednn(x, weight, bias)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # It would misread any other.
    return torch.ops.mkldnn._linear_pointwise(x, weight.T, bias, "none", [], "")


class _WithGradient(torch.autograd.Function):
    """oneDNN's product has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _by_onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        by_row = upstream.reshape(-1, weight.shape[1])
        return (
            _by_onednn(upstream, weight.T) if needs_x else None,
            _by_onednn(x.reshape(-1, len(weight)).T, by_row) if needs_weight else None,
            by_row.sum(0) if needs_bias else None,
        )
