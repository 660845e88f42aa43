"""Which logits are wanted from one run."""

from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

Logits = Float[Tensor, "copy batch pos column"]
"""Narrowed by a `Readout`, for each copy of the inputs."""


@dataclass(frozen=True)
class Readout:
    """What is asked about some inputs that have one length and one position. By default, all."""

    position: int | None = None
    columns: Int[Tensor, " column"] | None = None
    """The outputs that have to be computed."""
    picks: tuple[Tensor, ...] = ()
    """For the target and then its rival, the column to take at each [batch, pos]."""

    @property
    def positions(self) -> slice:
        return slice(None) if self.position is None else slice(self.position, self.position + 1)

    def narrow(self, logits: Tensor) -> Tensor:
        """From all of [..., pos, out] to the positions and columns in question."""
        logits = logits[..., self.positions, :]
        return logits if self.columns is None else logits[..., self.columns]

    def pick(self, values: Tensor) -> Tensor:
        """From narrowed [..., batch, pos, column] to the target minus its rival, as one column."""
        if not self.picks:
            return values
        target = self._picked(values, self.picks[0])
        if len(self.picks) == 1:
            return target
        return target - self._picked(values, self.picks[1])

    def _picked(self, values: Tensor, columns: Int[Tensor, "batch pos"]) -> Tensor:
        index = columns[:, self.positions, None].expand(*values.shape[:-1], 1)
        return values.gather(-1, index)
