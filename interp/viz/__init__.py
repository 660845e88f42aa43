"""Pictures: a figure for every result, attention views, graph maps, the explorer and the report."""

from interp.viz import circuit_diagram, failure_plots, search_plots, transformer_plots  # noqa: F401
from interp.viz.charts import plot

__all__ = ["plot"]
