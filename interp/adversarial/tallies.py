"""The counts that a verification keeps."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

KEPT = 20
"""Failures kept as examples for each length."""


@dataclass
class Tally:
    """What is known so far about inputs of one length.

    Attributes:
        inputs: How many were run.
        judged: How many of their answers were compared with the task's.
        failures: How many inputs had a wrong answer among those.
        near_ties: How many inputs had to be run again in double precision.
        smallest_margin: That of the closest call, or of the worst failure.
        worst: The margin and the tokens of the worst few failures, worst first.
    """

    inputs: int = 0
    judged: int = 0
    failures: int = 0
    near_ties: int = 0
    smallest_margin: float = torch.inf
    worst: list[tuple[float, list[int]]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        toks: Int[Tensor, "batch pos"],
        margins: Float[Tensor, " batch"],
        judged: int,
        near_ties: int,
    ) -> "Tally":
        """The tally of some inputs, from the smallest margin in each."""
        failing = (margins <= 0).nonzero()[:, 0]
        worst = failing[margins[failing].argsort(stable=True)[:KEPT]]
        return cls(
            inputs=len(toks),
            judged=judged,
            failures=len(failing),
            near_ties=near_ties,
            smallest_margin=float(margins.min()),
            worst=list(zip(margins[worst].tolist(), toks[worst].tolist(), strict=True)),
        )

    def add(self, other: "Tally") -> None:
        self.inputs += other.inputs
        self.judged += other.judged
        self.failures += other.failures
        self.near_ties += other.near_ties
        self.smallest_margin = min(self.smallest_margin, other.smallest_margin)
        self.worst = sorted(self.worst + other.worst)[:KEPT]
