"""Running a causal model a little further, so that inputs share the work on a common beginning."""

from abc import ABC, abstractmethod
from functools import singledispatch

from jaxtyping import Float, Int
from torch import Tensor

from interp.models.family import Family

Past = Float[Tensor, "... parent"]
"""What a model remembers of some inputs, which lie along the last axis."""


class Extender(ABC):
    """A fast stand-in for a model, which can be pickled. Compare it with the model before use."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The numbers that it holds for each token."""

    @abstractmethod
    def logits(self, toks: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos out"]:
        """Those of whole inputs."""

    @abstractmethod
    def extend(
        self, past: Past | None, letters: Int[Tensor, " letter"], remember: bool
    ) -> tuple[Float[Tensor, "child out"], Tensor | None]:
        """Follow each parent by each letter. Children are ordered by letter, and then by parent.

        Args:
            past: That of the parents, or None for the one empty input.
            letters: The tokens to try next.
            remember: Whether the children will be extended in their turn.

        Returns:
            The children's last logits, and their past if it was asked for.
        """

    @abstractmethod
    def branch(
        self, stems: Int[Tensor, "stem pos"], tails: Int[Tensor, "stem tail later"], count: int
    ) -> Float[Tensor, "stem tail count out"]:
        """The logits at the last `count` positions, of each stem followed by each of its tails."""


@singledispatch
def extender_of(family: Family, length: int) -> Extender | None:
    """One for inputs of up to `length` tokens, or None if the model itself has to be run."""
    return None
