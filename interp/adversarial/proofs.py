"""What `verify` returns."""

from dataclasses import dataclass

import pandas as pd

from interp.adversarial.failures import Failure, Failures
from interp.adversarial.tallies import Tally
from interp.results import Figure, Result


@dataclass(frozen=True, repr=False, eq=False)
class Verification(Result):
    """Exact counts over every input of a task, every one up to a length, or those given.

    >>> import interp
    >>> proof = interp.verify(interp.load_model("first-unique"), max_len=2, progress=False)
    >>> proof.lengths["inputs"].tolist(), proof.smallest_margin > 0, proof.worst
    ([10, 100], True, None)

    Attributes:
        lengths: For each length: its inputs, answers judged, wrong answers, failing inputs, near
            ties and smallest margin.
        examples: The worst few failures of each length, run again on the model itself.
        last_only: Whether each input was judged at its last position only, because its earlier
            answers are those of shorter inputs.
        prefix: The same counts for the answers in the task's prefix. They are judged apart if
            `last_only` holds, since no input's last position stands for them.
        covered: Which inputs were run, in words, such as "inputs up to length 5".
        greedy: Whether answers were judged by the model's own completion.
        caveat: What the counts do not rest on, if anything.
    """

    lengths: pd.DataFrame
    examples: Failures
    last_only: bool
    prefix: Tally
    covered: str
    greedy: bool = False
    caveat: str = ""

    @property
    def judged(self) -> int:
        """How many answers were compared with the task's."""
        return int(self.lengths["judged"].sum()) + self.prefix.judged

    @property
    def inputs(self) -> int:
        """How many were run."""
        return int(self.lengths["inputs"].sum())

    @property
    def failures(self) -> int:
        """How many inputs fail. It is above 0 if anything does."""
        return sum(self.failures_by_length.values())

    @property
    def failures_by_length(self) -> dict[int, int]:
        """It is never all zeros if anything fails: a failure in the prefix alone is at length 0."""
        counts = self.lengths.set_index("length")["failures"].to_dict()
        if self.prefix.failures and not any(counts.values()):
            return {0: 1} | counts
        return counts

    @property
    def smallest_margin(self) -> float:
        """That of the worst failure, or of the closest call if nothing fails."""
        return min(float(self.lengths["smallest_margin"].min()), self.prefix.smallest_margin)

    @property
    def worst(self) -> Failure | None:
        """The failure with the smallest margin."""
        return self.examples[0] if self.examples else None

    @property
    def shortest(self) -> Failure | None:
        """The worst of the shortest failures."""
        return min(self.examples, key=lambda failure: failure.toks.numel(), default=None)

    def plot(self) -> Figure:
        """Bars of the share of all inputs that fail at each length, labelled with their number."""
        return self._figure()

    def summary(self) -> str:
        inputs, failures = self.lengths[["inputs", "failures"]].sum()
        where = "each input's last" if self.last_only else "every answer that counts"
        if self.greedy:
            where = "every token of the model's own completions"
        text = (
            f"{failures:,} of all {inputs:,} {self.covered} fail, with "
            f"{self.judged:,} answers judged: {where}."
        )
        if self.prefix.failures:
            text += " But the model is already wrong in the prefix, which every input begins with."
        shortest = self.shortest if len(self.lengths) > 1 else None
        for name, failure in {"shortest": shortest, "worst": self.worst}.items():
            if failure is not None:
                mistake = f"{failure.predicted} for {failure.expected}"
                text += f" The {name} is {failure.text} ({mistake})."
        return f"{text} The smallest margin is {self.smallest_margin:.3g}. {self.caveat}".strip()

    def to_frame(self) -> pd.DataFrame:
        return self.lengths.copy()

    def measures(self) -> dict[str, float]:
        return {f"length {length}": count for length, count in self.failures_by_length.items()}
