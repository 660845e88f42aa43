"""What every analysis returns: frozen data that carries its labels and can show itself."""

import html
import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, unknown

Figure = Any
"""A plotly figure. Plotly is not imported until one is drawn."""

Axes = Mapping[str, Sequence[Hashable]]
"""The labels along each axis of a tensor, by the axis's name."""


def plain_label(label: Hashable) -> str:
    """The spelling under which a label is looked up.

    >>> plain_label("0.1 → 1.2")
    '0.1->1.2'
    """
    return str(label).replace("→", "->").replace(" ", "")


def find_label(kind: str, label: Hashable, labels: Sequence[Hashable]) -> int:
    """The index of `label`, spelt exactly or as `plain_label` allows."""
    if label in labels:
        return labels.index(label)
    plain = [plain_label(known) for known in labels]
    if plain_label(label) not in plain:
        raise unknown(kind, label, labels)
    return plain.index(plain_label(label))


class Result(ABC):
    """Base of all results."""

    @abstractmethod
    def summary(self) -> str:
        """What this is, in a line or two."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The data as a tidy table."""

    def preview(self) -> pd.DataFrame:
        """The few rows that a notebook shows under the summary."""
        return self.to_frame().head(12)

    def measures(self) -> dict[str, float]:
        """The named numbers that `over_training` follows."""
        raise InputError(
            f"A {type(self).__name__} has no numbers to follow. Return a dict of them."
        )

    def plot(self, *args: Any, **options: Any) -> Figure:
        """A plotly figure. Each kind of result says what its own shows, and lists its options."""
        return self._figure(*args, **options)

    def _figure(self, *args: Any, **options: Any) -> Figure:
        """The figure that `viz` has registered for this kind of result."""
        from interp.viz import plot

        return plot(self, *args, **options)

    def __repr__(self) -> str:
        rows = self.preview()
        table = rows.to_string(index=False, float_format="{:.4g}".format) if len(rows) else ""
        return f"{self.summary()}\n{table}".strip()

    def _repr_html_(self) -> str:
        rows = self.preview()
        table = rows.to_html(index=False, float_format="{:.4g}".format) if len(rows) else ""
        return f'<p style="white-space: pre-line">{html.escape(self.summary())}</p>{table}'


@dataclass(frozen=True, repr=False, eq=False)
class Labelled(Result):
    """A tensor whose axes have names, and whose entries along each axis have labels.

    Wrap a tensor of your own in one to look it up by label, tabulate it and plot it.

    >>> import torch
    >>> grid = Labelled("effect", torch.eye(2), {"head": ["0.0", "0.1"], "token": "ab"})
    >>> grid["0.1"].tolist(), grid.at(token="a", head="0.0").item()
    ([0.0, 1.0], 1.0)

    Attributes:
        title: What the values are.
        values: The tensor.
        axes: The labels along each axis, by the axis's name, in the tensor's order.
    """

    title: str
    values: Tensor
    axes: Axes

    def __getitem__(self, label: Hashable) -> Tensor:
        """The slice at one label of the first axis."""
        return self.at(**{next(iter(self.axes)): label})

    def at(self, **labels: Hashable) -> Tensor:
        """The slice at one label of each named axis.

        Args:
            **labels: A label for each axis to fix, such as `head="0.1"`.

        Returns:
            A tensor with the other axes.
        """
        for axis in labels:
            if axis not in self.axes:
                raise unknown("axis", axis, self.axes)
        index = tuple(
            find_label(axis, labels[axis], list(known)) if axis in labels else slice(None)
            for axis, known in self.axes.items()
        )
        return self.values[index]

    def plot(self, *args: Any, **labels: Any) -> Figure:
        """Bars for one axis, a heatmap for two, and a grid of heatmaps for three.

        Args:
            *args: None here. A subclass with a figure of its own has other options.
            **labels: A label for each axis to fix first, as in `at`.
        """
        return self._figure(*args, **labels)

    def summary(self) -> str:
        shape = ", ".join(f"{axis}: {len(labels)}" for axis, labels in self.axes.items())
        return f"{self.title} [{shape}]" if shape else self.title

    def to_frame(self) -> pd.DataFrame:
        values = self.values.detach().flatten().cpu().double().numpy()
        if not self.axes:
            return pd.DataFrame({"value": values})
        index = pd.MultiIndex.from_product(map(list, self.axes.values()), names=list(self.axes))
        return pd.DataFrame({"value": values}, index=index).reset_index()

    def labels_of(self, entries: Int[Tensor, " entry"]) -> dict[str, list[Hashable]]:
        """For each axis, the labels of some entries, which are counted through the flat values."""
        places = np.unravel_index(entries.cpu().numpy(), self.values.shape) if self.axes else ()
        return {
            axis: [labels[index] for index in indices.tolist()]
            for (axis, labels), indices in zip(self.axes.items(), places, strict=True)
        }

    def measures(self) -> dict[str, float]:
        labels = itertools.product(*self.axes.values())
        names = (", ".join(map(str, parts)) or self.title for parts in labels)
        return dict(zip(names, self.values.flatten().tolist(), strict=True))

    def preview(self) -> pd.DataFrame:
        """The entries of largest size."""
        flat = self.values.detach().flatten()
        sizes = flat.nan_to_num(nan=0, posinf=0, neginf=0).abs()
        largest = sizes.topk(min(8, len(flat))).indices
        columns = self.labels_of(largest)
        return pd.DataFrame({**columns, "value": flat[largest].tolist()})


@dataclass(frozen=True, repr=False, eq=False)
class Curves(Result):
    """One measurement against another, as several named curves.

    >>> frame = pd.DataFrame({"step": [0, 1], "loss": [2.0, 1.0], "run": "a"})
    >>> Curves("Loss", frame, x="step", y="loss", series="run")["a"].tolist()
    [2.0, 1.0]

    Attributes:
        title: What was measured.
        frame: One row for each point. Columns `low` and `high`, if there, are an interval.
        x: The column along the horizontal axis.
        y: The column along the vertical axis.
        series: The column that names each point's curve.
        log_x: Whether `x` is drawn on a logarithmic scale.
        log_y: Likewise for `y`.
    """

    title: str
    frame: pd.DataFrame
    x: str
    y: str
    series: str
    log_x: bool = False
    log_y: bool = False

    def __getitem__(self, label: Hashable) -> pd.Series:
        """One curve, indexed by `x`."""
        labels = list(self.frame[self.series].unique())
        chosen = labels[find_label(self.series, label, labels)]
        return self.frame[self.frame[self.series] == chosen].set_index(self.x)[self.y]

    def plot(self) -> Figure:
        """One line for each curve, with any intervals."""
        return self._figure()

    def summary(self) -> str:
        return self.title

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()
