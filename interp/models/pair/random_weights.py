"""The weights with which a pair model starts its training."""

import torch
from torch import nn


def normal(generator: torch.Generator | None, *shape: int, std: float) -> nn.Parameter:
    """Independent normal entries, with mean zero."""
    return nn.Parameter(torch.randn(shape, generator=generator) * std)


def matrix(generator: torch.Generator | None, fan_in: int, fan_out: int) -> nn.Parameter:
    """A linear map whose outputs are about as large as its inputs."""
    return normal(generator, fan_in, fan_out, std=fan_in**-0.5)
