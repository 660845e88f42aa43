"""Pictures: a figure for every result, attention views, graph maps, the explorer and the report.

Importing a module of figures registers them with `plot`.
"""

from interp.viz.figures import (  # noqa: F401
    attribution,
    circuit_diagram,
    failures,
    features,
    flow_diagram,
    generic,
    predictions,
    search,
    transformers,
    witness_diagram,
)
from interp.viz.figures.registry import plot

__all__ = ["plot"]
