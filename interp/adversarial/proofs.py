"""What `verify` returns."""

from dataclasses import dataclass

import pandas as pd

from interp.adversarial.enumeration import Tally
from interp.adversarial.failures import Failure, Failures
from interp.results import Result


@dataclass(frozen=True, repr=False, eq=False)
class Verification(Result):
    """Exact counts over every input up to a length."""

    lengths: pd.DataFrame
    """For each length: its inputs, answers judged, failures, near ties and smallest margin."""
    examples: Failures
    """The worst few failures of each length, run again on the model itself."""
    last_only: bool
    """Whether each input was judged at its last position, its others being shorter inputs' too."""
    prefix: Tally
    """The answers given in the task's prefix, if no input's last position stands for them."""

    @property
    def judged(self) -> int:
        """How many answers were compared with the task's."""
        return int(self.lengths["judged"].sum()) + self.prefix.judged

    @property
    def failures_by_length(self) -> dict[int, int]:
        """It is never all zeros if anything fails: a failure in the prefix alone is at length 0."""
        lengths, failures = (self.lengths[name].tolist() for name in ("length", "failures"))
        counts = dict(zip(lengths, failures, strict=True))
        return {0: 1} | counts if self.prefix.failures and not any(failures) else counts

    @property
    def smallest_margin(self) -> float:
        return min(float(self.lengths["smallest_margin"].min()), self.prefix.smallest_margin)

    @property
    def worst(self) -> Failure | None:
        return self.examples[0] if self.examples else None

    @property
    def shortest(self) -> Failure | None:
        """The worst of the shortest failures."""
        return min(self.examples, key=lambda failure: failure.toks.numel(), default=None)

    def summary(self) -> str:
        inputs, failures = self.lengths[["inputs", "failures"]].sum()
        lengths = self.lengths["length"].tolist()
        which = f"up to length {lengths[-1]}"
        if len(lengths) < lengths[-1]:
            which = f"of length {', '.join(map(str, lengths))} (the task labels no others)"
        where = "each input's last" if self.last_only else "every answer that counts"
        text = (
            f"{failures:,} of all {inputs:,} inputs {which} fail, with {self.judged:,} answers "
            f"judged: {where}."
        )
        if self.prefix.failures:
            text += " But the model is already wrong in the prefix, which every input begins with."
        for name, x in (("shortest", self.shortest), ("worst", self.worst)):
            text += f" The {name} is {x.text} ({x.predicted} for {x.expected})." if x else ""
        return f"{text} The smallest margin is {self.smallest_margin:.3g}."

    def to_frame(self) -> pd.DataFrame:
        return self.lengths.copy()

    def measures(self) -> dict[str, float]:
        return {f"length {length}": n for length, n in self.failures_by_length.items()}
