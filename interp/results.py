"""What every analysis returns: frozen data that carries its labels and can show itself."""

import html
import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from interp.errors import InputError, unknown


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

    def plot(self, *args: Any, **options: Any) -> Any:
        """A plotly figure of this result."""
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

    >>> import torch
    >>> grid = Labelled("effect", torch.eye(2), {"head": ["0.0", "0.1"], "token": "ab"})
    >>> grid["0.1"].tolist(), grid.at(token="a", head="0.0").item()
    ([0.0, 1.0], 1.0)
    """

    title: str
    values: Tensor
    axes: Mapping[str, Sequence[Hashable]]

    def __getitem__(self, label: Hashable) -> Tensor:
        """The slice at one label of the first axis."""
        return self.at(**{next(iter(self.axes)): label})

    def at(self, **labels: Hashable) -> Tensor:
        """The slice at one label of each named axis."""
        for axis in labels:
            if axis not in self.axes:
                raise unknown("axis", axis, self.axes)
        index = tuple(
            find_label(axis, labels[axis], list(known)) if axis in labels else slice(None)
            for axis, known in self.axes.items()
        )
        return self.values[index]

    def summary(self) -> str:
        shape = ", ".join(f"{axis}: {len(labels)}" for axis, labels in self.axes.items())
        return f"{self.title} [{shape}]"

    def to_frame(self) -> pd.DataFrame:
        index = pd.MultiIndex.from_product(map(list, self.axes.values()), names=list(self.axes))
        values = self.values.detach().flatten().cpu().double().numpy()
        return pd.DataFrame({"value": values}, index=index).reset_index()

    def measures(self) -> dict[str, float]:
        labels = itertools.product(*self.axes.values())
        names = (", ".join(map(str, parts)) or self.title for parts in labels)
        return dict(zip(names, self.values.flatten().tolist(), strict=True))

    def preview(self) -> pd.DataFrame:
        """The entries of largest size."""
        flat = self.values.detach().flatten()
        largest = flat.nan_to_num(0, 0, 0).abs().topk(min(8, len(flat))).indices
        columns: dict[str, list[Any]] = {}
        stride = len(flat)
        for axis, labels in self.axes.items():
            stride //= len(labels)
            columns[axis] = [labels[i // stride % len(labels)] for i in largest.tolist()]
        return pd.DataFrame({**columns, "value": flat[largest].tolist()})


@dataclass(frozen=True, repr=False, eq=False)
class Curves(Result):
    """Measurements of the column `y` against the column `x`, one curve per value of `series`."""

    title: str
    frame: pd.DataFrame
    x: str
    y: str
    series: str
    log_x: bool = False

    def __getitem__(self, label: Hashable) -> pd.Series:
        """One curve, indexed by `x`."""
        labels = list(self.frame[self.series].unique())
        chosen = labels[find_label(self.series, label, labels)]
        return self.frame[self.frame[self.series] == chosen].set_index(self.x)[self.y]

    def summary(self) -> str:
        return self.title

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()
