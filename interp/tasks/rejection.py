"""Rejection sampling: draw more than are needed, and keep those that pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from interp.errors import InputError

MOST_AT_ONCE = 2**16
RAREST = 100_000
"""Sampling is given up if fewer than one in this many passes."""


class TooRare(InputError):
    """Next to nothing that was drawn has passed."""


def draw_accepted(
    some_accepted: Callable[[int], Tensor], size: int, wanted: str, remedy: str
) -> Tensor:
    """`size` rows that pass.

    Args:
        some_accepted: Draws so many rows, and gives those that pass.
        size: How many are needed.
        wanted: What a prompt does if it passes, in words.
        remedy: What the user can do if too few do.
    """
    found = [some_accepted(max(size, 1))]
    n_drawn = max(size, 1)
    n_found = len(found[0])
    while n_found < size:
        if n_drawn > RAREST * (n_found + 2):
            raise TooRare(f"Of {n_drawn:,} random prompts, {n_found} {wanted}. {remedy}")
        draws_for_each = (n_drawn + 1) / (n_found + 1)
        count = min(MOST_AT_ONCE, int(1.25 * draws_for_each * (size - n_found)) + 16)
        found.append(some_accepted(count))
        n_drawn += count
        n_found += len(found[-1])
    return torch.cat(found)[:size]
