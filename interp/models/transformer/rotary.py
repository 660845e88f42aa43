"""Rotary positions (Su et al., 2021)."""

from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor


class Rotary(NamedTuple):
    """The first coordinates of a query or key turn, in pairs, by angles that grow with position."""

    cos: Float[Tensor, "pos turned"]
    sin: Float[Tensor, "pos turned"]
    adjacent: bool
    """Whether a pair is two neighbours, or else one coordinate from each half."""

    def turn(
        self, x: Float[Tensor, "*batch pos head d_head"], start: int = 0
    ) -> Float[Tensor, "*batch pos head d_head"]:
        """Rotate vectors whose first position is `start`."""
        positions = slice(start, start + x.shape[-3])
        cos = self.cos[positions, None]
        sin = self.sin[positions, None]
        width = cos.shape[-1]
        turning = x[..., :width]
        turned = turning * cos + self._quarter_turn(turning) * sin
        if width == x.shape[-1]:
            return turned
        return torch.cat([turned, x[..., width:]], -1)

    def _quarter_turn(self, x: Float[Tensor, "*at turned"]) -> Float[Tensor, "*at turned"]:
        """Each pair (a, b) becomes (−b, a)."""
        if self.adjacent:
            pairs = torch.stack([-x[..., 1::2], x[..., ::2]], -1)
            return rearrange(pairs, "... pair two -> ... (pair two)")
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)
