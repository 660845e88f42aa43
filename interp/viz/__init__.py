"""Pictures: a figure for every result, attention views, graph maps, the explorer and the report."""

from interp.viz.figures import circuit_diagram, failures, search, transformers  # noqa: F401
from interp.viz.figures.charts import plot

__all__ = ["plot"]
