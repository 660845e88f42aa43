"""What a sweep of interventions returns."""

from dataclasses import dataclass

import pandas as pd

from interp.results import Labelled


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Labelled):
    """The change in a metric under each intervention, taken one at a time.

    >>> import interp
    >>> effects = interp.patch_path(interp.load_model("first-unique"), "?abac", "?abbc", "0.2->1.2")
    >>> effects.baseline > 0, effects["0.2->1.2"].shape
    (True, torch.Size([]))

    Attributes:
        baseline: The metric with nothing patched.
        averaged: What the metric is a mean over, in words.
        checked: For a gradient estimate, the cells that were also patched exactly, with both
            values. Otherwise None.
    """

    baseline: float
    averaged: str
    checked: pd.DataFrame | None

    @property
    def error(self) -> float | None:
        """An estimate's largest error on the checked cells. Another cell's may be larger."""
        if self.checked is None or self.checked.empty:
            return None
        return float((self.checked["exact"] - self.checked["estimate"]).abs().max())

    def summary(self) -> str:
        text = (
            f"{super().summary()}\nWithout a patch the metric is {self.baseline:.4g}, "
            f"over {self.averaged}."
        )
        if self.checked is None:
            return text
        count = len(self.checked)
        if count == 0:
            return f"{text} These are estimates, and none was checked."
        if count == self.values.numel():
            return f"{text} These are estimates. The worst is off by {self.error:.3g}."
        return (
            f"{text} These are estimates. A sample of {count} of the {self.values.numel():,} "
            f"is off by up to {self.error:.3g}; the unchecked ones may be off by more."
        )
