"""`plot`: the figure of a result, chosen by its type. Add one with `@plot.register`."""

from functools import singledispatch
from typing import Any

import plotly.graph_objects as go

from interp.errors import UnsupportedError
from interp.results import Result


@singledispatch
def plot(result: Result, *args: Any, **options: Any) -> go.Figure:
    """What `result.plot(...)` draws."""
    raise UnsupportedError(f"A {type(result).__name__} has no figure. Try .to_frame().")
