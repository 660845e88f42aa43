"""The counts that a verification keeps."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

KEPT = 20
"""Failures kept as examples for each length."""


class Verdicts(NamedTuple):
    """How the model did on each of some inputs.

    Attributes:
        margin: The smallest of the input's answers, and infinite if none counts.
        closest: How near any of them comes to a tie.
        judged: How many answers the input has.
        wrong: How many of those are wrong.
    """

    margin: Float[Tensor, " batch"]
    closest: Float[Tensor, " batch"]
    judged: Int[Tensor, " batch"]
    wrong: Int[Tensor, " batch"]

    @classmethod
    def of(
        cls, margins: Float[Tensor, " answer"], rows: Int[Tensor, " answer"], n_inputs: int
    ) -> "Verdicts":
        """From each answer's margin, and the input that it belongs to."""
        margins = margins.double()
        none = margins.new_full((n_inputs,), torch.inf)
        return cls(
            margin=none.scatter_reduce(0, rows, margins, "amin"),
            closest=none.scatter_reduce(0, rows, margins.abs(), "amin"),
            judged=rows.bincount(minlength=n_inputs),
            wrong=rows[margins <= 0].bincount(minlength=n_inputs),
        )

    @classmethod
    def of_table(
        cls, margins: Float[Tensor, "batch answer"], counts: Bool[Tensor, "batch answer"]
    ) -> "Verdicts":
        """Where every input has as many places for an answer. Only some may count."""
        if not counts.all():
            return cls.of(margins[counts], counts.nonzero()[:, 0], len(margins))
        by_answer = margins.T.contiguous()  # Reducing a few long rows is several times faster.
        return cls(
            margin=by_answer.amin(0).double(),
            closest=by_answer.abs().amin(0).double(),
            judged=torch.full((len(margins),), len(by_answer)),
            wrong=(by_answer <= 0).sum(0),
        )

    def overrule(self, rows: Bool[Tensor, " batch"], others: "Verdicts") -> None:
        """Replace the verdicts on some inputs."""
        for ours, theirs in zip(self, others, strict=True):
            ours[rows] = theirs


@dataclass
class Tally:
    """What is known so far about inputs of one length.

    Attributes:
        inputs: How many were run.
        judged: How many of their answers were compared with the task's.
        wrong: How many of those were wrong.
        failures: How many inputs had a wrong one.
        near_ties: How many inputs had to be run again in double precision.
        smallest_margin: That of the closest call, or of the worst failure.
        worst: The margin and the tokens of the worst few failures, worst first.
    """

    inputs: int = 0
    judged: int = 0
    wrong: int = 0
    failures: int = 0
    near_ties: int = 0
    smallest_margin: float = torch.inf
    worst: list[tuple[float, list[int]]] = field(default_factory=list)

    @classmethod
    def of(cls, toks: Int[Tensor, "batch pos"], verdicts: Verdicts, near_ties: int) -> "Tally":
        """The tally of some inputs."""
        margins = verdicts.margin
        failing = (margins <= 0).nonzero()[:, 0]
        worst = failing[margins[failing].argsort(stable=True)[:KEPT]]
        return cls(
            inputs=len(toks),
            judged=int(verdicts.judged.sum()),
            wrong=int(verdicts.wrong.sum()),
            failures=len(failing),
            near_ties=near_ties,
            smallest_margin=float(margins.min()),
            worst=list(zip(margins[worst].tolist(), toks[worst].tolist(), strict=True)),
        )

    def add(self, other: "Tally") -> None:
        self.inputs += other.inputs
        self.judged += other.judged
        self.wrong += other.wrong
        self.failures += other.failures
        self.near_ties += other.near_ties
        self.smallest_margin = min(self.smallest_margin, other.smallest_margin)
        self.worst = sorted(self.worst + other.worst)[:KEPT]
