"""Patching only part of a vector: the part that lies along some directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError

DEPENDENT_BELOW = 1e-6
"""Directions are not told apart if they differ by less than this share of their size."""


@dataclass(frozen=True, eq=False, repr=False)
class Subspace:
    """Some directions of an activation, to patch or ablate along.

    A patch moves the activation along the `write` directions, until the `read` directions give what
    they do for the new one. If the two are the same, that is the usual orthogonal projection.

    Attributes:
        read: `[direction, channel]`.
        write: As many. A probe's are the ways in which the activation varies with its variable.
        site: The hook that they belong to, if that is known.
        at: The position or head that they belong to, as `patch` takes it.
    """

    read: Float[Tensor, "direction channel"]
    write: Float[Tensor, "direction channel"]
    site: str | None = None
    at: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        places = "".join(f", {axis} {label}" for axis, label in self.at.items())
        rank = int(torch.linalg.matrix_rank(self.read, rtol=DEPENDENT_BELOW))
        return f"A subspace of dimension {rank} at {self.site}{places}"

    def factors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The projection as a product, `[channel, direction]` by `[direction, channel]`.

        A change d has the readings d Rᵀ. A move c W has the same if c = d Rᵀ (W Rᵀ)⁻¹.
        """
        if like.shape[-1] != self.read.shape[1]:
            raise InputError(
                f"along has directions of {self.read.shape[1]} numbers, but the last axis of this "
                f"site has {like.shape[-1]}."
            )
        read = self.read.cpu().double()
        write = self.write.cpu().double()
        readings_to_moves = torch.linalg.pinv(write @ read.T, rtol=DEPENDENT_BELOW**2)
        return read.T.to(like), (readings_to_moves @ write).to(like)


Along = Subspace | Tensor | np.ndarray | None
"""A subspace, one direction, several as `[direction, channel]`, or None for all."""


def as_subspace(along: Along) -> Subspace | None:
    if along is None or isinstance(along, Subspace):
        return along
    try:
        vectors = torch.stack([torch.as_tensor(entry) for entry in along]).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"along must be a vector, a matrix of them, or one probe's .direction(); got "
            f"{along!r:.60}."
        ) from error
    vectors = torch.atleast_2d(vectors)
    if vectors.ndim > 2 or not vectors.isfinite().all() or not vectors.any():
        raise InputError("along must be [channel] or [direction, channel], finite and not all 0.")
    _, sizes, directions = torch.linalg.svd(vectors, full_matrices=False)
    basis = directions[sizes > DEPENDENT_BELOW * sizes[0]]
    return Subspace(basis, basis)
