"""The house style: colours, margins, and labels that plotly shows as they are written."""

import html
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import plotly.graph_objects as go
from torch import Tensor

BLUE = "#2166ac"
RED = "#b2182b"
GREY = "#9aa0a6"
GREEN = "#1b7837"
ORANGE = "#e08214"

WIDTH = 960
"""In pixels, as are all sizes in figures."""
ZERO_WIDTH_SPACE = "\u200b"


def text(value: object) -> str:
    """Plotly reads some HTML and TeX in labels. This makes it show them as they are."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def ticks(labels: Iterable[Hashable]) -> list[str]:
    """Labels for a category axis. Repeats get invisible suffixes, or plotly would merge them."""
    seen: Counter[str] = Counter()
    unique = []
    for label in map(text, labels):
        unique.append(label + ZERO_WIDTH_SPACE * seen[label])
        seen[label] += 1
    return unique


def styled(figure: go.Figure, title: str, height: float = 420) -> go.Figure:
    """The same figure, with its title and in the house style."""
    figure.update_layout(
        title={"text": text(title), "font_size": 15, "x": 0.01},
        template="none",
        autotypenumbers="strict",
        height=int(height),
        margin={"l": 60, "r": 30, "t": 70, "b": 50},
        font_size=12,
    )
    figure.update_xaxes(automargin=True, title_standoff=8)
    figure.update_yaxes(automargin=True, title_standoff=8)
    return figure


def colours(values: Tensor, signed: bool, limit: float = 0.0) -> dict[str, Any]:
    """A heatmap's scale: red through white to blue if `signed`, and otherwise white to blue.

    White is zero. The scale ends at `limit`, or else at the largest finite value.
    """
    if not limit:
        finite = values.nan_to_num(nan=0, posinf=0, neginf=0)
        limit = float(finite.abs().max()) or 1.0
    if signed:
        return {"colorscale": "RdBu", "zmin": -limit, "zmax": limit}
    return {"colorscale": "Blues", "zmin": 0, "zmax": limit}
