"""Rotary positions (Su et al., 2021)."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor


class Rotary(NamedTuple):
    """Rotary positions: the first coordinates of a query or key turn, in pairs, by its position."""

    cos: Float[Tensor, "pos turned"]
    sin: Float[Tensor, "pos turned"]
    adjacent: bool
    """Whether a pair is two neighbours, or else one coordinate from each half."""

    def turn(
        self, x: Float[Tensor, "*batch pos head d_head"], start: int = 0
    ) -> Float[Tensor, "*batch pos head d_head"]:
        """Rotate vectors whose first position is `start`."""
        positions = slice(start, start + x.shape[-3])
        width = self.cos.shape[1]
        turned, still = x[..., :width], x[..., width:]
        if self.adjacent:
            quarter_turn = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
        else:
            first, second = turned.chunk(2, -1)
            quarter_turn = torch.cat([-second, first], -1)
        turned = turned * self.cos[positions, None] + quarter_turn * self.sin[positions, None]
        return torch.cat([turned, still], -1) if still.shape[-1] else turned
