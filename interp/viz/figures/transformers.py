"""Figures of a Transformer's circuits, attention, edges and head roles."""

import itertools
from collections.abc import Hashable, Sequence

import plotly.graph_objects as go
import torch

from interp.circuits.attention import Patterns
from interp.circuits.ov import OVCircuits
from interp.circuits.paths import DIRECT, label_of, parse_path
from interp.circuits.qk import QKCircuits
from interp.circuits.scales import Scales
from interp.circuits.scores import ScoreAttribution
from interp.errors import TooLargeError, unknown
from interp.explanations.habits import HABITS
from interp.explanations.roles import HeadRoles
from interp.patching.edges.patch import EdgeEffects
from interp.results import find_label
from interp.viz.figures.charts import MOST_CELLS, Panel, bars, heatmaps
from interp.viz.figures.registry import plot
from interp.viz.figures.style import BLUE, styled

MOST_HEADS = 12
MOST_PATHS = 16
MOST_READERS = 72
PATHS_ACROSS = 4
TOO_LARGE = "These circuits are too large to draw. Plot .top_tokens instead."


def _one_or_many(given: str | Sequence[str] | None, default: Sequence[Hashable]) -> list[str]:
    return [given] if isinstance(given, str) else [str(label) for label in given or default]


@plot.register
def _ov(result: OVCircuits, paths: str | Sequence[str] | None = None) -> go.Figure:
    """With two small layers, rows are layer 0's heads and columns layer 1's."""
    folded = result.folded
    across = PATHS_ACROSS
    if paths is None and len(folded.layers) == 2 and folded.n_heads <= PATHS_ACROSS:
        first, second = ([(), *((head,) for head in layer.heads)] for layer in folded.layers)
        paths = [label_of((*a, *b)) for a in first for b in second]
        across = len(second)
    chosen = _one_or_many(paths, result.paths[:MOST_PATHS])
    if len(chosen) * len(result.inputs) * len(result.outputs) > MOST_CELLS:
        raise TooLargeError(TOO_LARGE)
    panels = [Panel(path, result[path], result.inputs[:], result.outputs[:]) for path in chosen]
    return heatmaps("Full OV circuits", panels, "source token", "output", across)


@plot.register
def _qk(
    result: QKCircuits,
    heads: str | Sequence[str] | None = None,
    query: str = DIRECT,
    key: str = DIRECT,
    features: str = "all",
) -> go.Figure:
    tokens = len(result.inputs)
    parts = {"all": slice(None), "tokens": slice(tokens), "positions": slice(tokens, -1)}
    if features not in parts:
        raise unknown("features", features, parts)
    if tokens**2 > MOST_CELLS:
        raise TooLargeError(TOO_LARGE)
    on_the_way = [*parse_path(result.folded, query), *parse_path(result.folded, key)]
    later = [x for x in result.folded.heads() if all(x.layer > y.layer for y in on_the_way)]
    part = parts[features]
    labels = result.features[part]
    panels = [
        Panel(head, result[head, query, key][part, part], labels, labels)
        for head in _one_or_many(heads, later[:MOST_HEADS])
    ]
    title = f"Full QK circuits (query: {query}, key: {key})"
    return heatmaps(title, panels, "query", "key", shared=False)


@plot.register
def _scales(result: Scales) -> go.Figure:
    ordered = result.typical.float().sort(1).values.cpu()
    places = torch.linspace(0, ordered.shape[1] - 1, 5).long()
    least, lower, median, upper, greatest = ordered[:, places].T.tolist()
    box = go.Box(
        x=list(result.axes["norm"]),
        lowerfence=least,
        q1=lower,
        median=median,
        q3=upper,
        upperfence=greatest,
        mean=result.mean.tolist(),
        line_color=BLUE,
    )
    figure = go.Figure(box)
    figure.update_xaxes(title="norm").update_yaxes(title="scale", rangemode="tozero")
    return styled(figure, f"{result.summary()}: range, quartiles and mean", 340)


@plot.register
def _patterns(
    result: Patterns, batch: int = 0, heads: str | Sequence[str] | None = None
) -> go.Figure:
    words = result.str_toks[find_label("batch", batch, result.axes["batch"])]
    real = slice(len(words))
    panels = [
        Panel(head, result.at(head=head, batch=batch)[real, real], words, words)
        for head in _one_or_many(heads, result.axes["head"][:MOST_HEADS])
    ]
    return heatmaps(result.title, panels, "query", "key")


@plot.register
def _scores(result: ScoreAttribution) -> go.Figure:
    return plot(result.strength())


@plot.register
def _edges(result: EdgeEffects) -> go.Figure:
    wiring = result.wiring
    edges = [str(edge) for edge in result.axes["edge"]]
    if len(set(edges)) < len(wiring.edges) or len(wiring.readers) > MOST_READERS:
        return bars(result.title, edges, "edge", {"change": result.values.tolist()})
    grid = torch.full(wiring.possible.shape, torch.nan)
    for edge, change in zip(edges, result.values.tolist(), strict=True):
        grid[wiring.edges[edge]] = change
    writers = [str(writer) for writer in wiring.writers]
    readers = [str(reader) for reader in wiring.readers]
    return heatmaps(result.title, [Panel("", grid, writers, readers)], "writer", "reader")


@plot.register
def _roles(result: HeadRoles) -> go.Figure:
    scores = result.scores
    heads = scores.axes["head"]
    is_measured = ~scores.values.isnan().flatten(0, 1).all(0)
    tokens = list(itertools.compress(scores.axes["token"], is_measured))
    panels = [Panel(x, scores[x][:, is_measured], heads, tokens, limit=1) for x in HABITS]
    for role, title in (("copying", "own logit"), ("serves", "strongest circuit")):
        if role in scores.axes["role"]:
            panels.append(Panel(title, scores[role][:, is_measured], heads, tokens))
    panels = [panel for panel in panels if not panel.values.isnan().all()] or panels
    return heatmaps("Head roles by token", panels, "head", "token", shared=False)
