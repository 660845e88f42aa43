"""Figures of predictions, circuits, attribution and head roles."""

from collections.abc import Sequence

import plotly.graph_objects as go
import torch

from interp.circuits.attention import Patterns, ScoreAttribution
from interp.circuits.attribution import Attribution
from interp.circuits.ov import OVCircuits
from interp.circuits.qk import QKCircuits
from interp.circuits.scales import Scales
from interp.errors import TooLargeError, unknown
from interp.explanations.roles import HABITS, HeadRoles
from interp.models.predicting import Predictions
from interp.patching.edges import EdgeEffects
from interp.results import find_label
from interp.viz.figures.charts import BLUE, MOST_CELLS, ORANGE, Panel, bars, heatmaps, plot, styled

MOST_OUTPUTS = 12


@plot.register
def _predictions(result: Predictions, batch: int = 0) -> go.Figure:
    """Rings mark the right answers."""
    values, positions = result[batch], torch.tensor(result.axes["position"]).tolist()
    text = result.str_toks[batch]
    words = [text[position] for position in positions if position < len(text)]
    panel = Panel("", values[: len(words)].T, result.axes["output"], words)
    figure = heatmaps(
        "Probability of each answer, with the right ones ringed", [panel], "answer", "input"
    )
    position, output = result.valid[batch].nonzero().T.tolist()
    return figure.add_scatter(
        x=[figure.data[0].x[i] for i in position],
        y=[figure.data[0].y[i] for i in output],
        mode="markers",
        marker={"symbol": "circle-open", "color": ORANGE, "size": 10, "line_width": 2},
        hoverinfo="skip",
    ).update_layout(showlegend=False)


@plot.register
def _ov(result: OVCircuits, paths: Sequence[str] | None = None) -> go.Figure:
    """With two layers, rows are layer 0's heads and columns layer 1's."""
    heads, across = range(result.folded.n_heads), 4
    if paths is None and len(result.folded.layers) == 2 and len(heads) <= 4:
        first, second = (["", *(f"{layer}.{head}" for head in heads)] for layer in (0, 1))
        paths = [f"{a}->{b}" if a and b else a + b or "direct" for a in first for b in second]
        across = len(second)
    paths = [paths] if isinstance(paths, str) else paths or result.paths[:16]
    if len(paths) * len(result.inputs) * len(result.outputs) > MOST_CELLS:
        raise TooLargeError("These circuits are too large to draw. Plot .top_tokens instead.")
    panels = [Panel(path, result[path], result.inputs[:], result.outputs[:]) for path in paths]
    return heatmaps("Full OV circuits", panels, "source token", "output", across)


@plot.register
def _qk(
    result: QKCircuits,
    heads: Sequence[str] | None = None,
    query: str = "direct",
    key: str = "direct",
    features: str = "all",
) -> go.Figure:
    """`features` is all, tokens or positions."""
    tokens = len(result.inputs)
    parts = {"all": slice(None), "tokens": slice(tokens), "positions": slice(tokens, -1)}
    if features not in parts:
        raise unknown("features", features, parts)
    if tokens**2 > MOST_CELLS:
        raise TooLargeError("These circuits are too large to draw. Plot .top_tokens instead.")
    after = max(
        (int(s.split("->")[-1].split(".")[0]) for s in (query, key) if s[0].isdigit()), default=-1
    )
    later = [head for head in result.heads if int(head.split(".")[0]) > after][:12]
    part, labels = parts[features], result.features[parts[features]]
    panels = [
        Panel(head, result[head, query, key][part, part], labels, labels)
        for head in ([heads] if isinstance(heads, str) else heads or later)
    ]
    title = f"Full QK circuits (query: {query}, key: {key})"
    return heatmaps(title, panels, "query", "key", shared=False)


@plot.register
def _scales(result: Scales) -> go.Figure:
    ordered = result.typical.float().sort(1).values.cpu()
    places = torch.linspace(0, ordered.shape[1] - 1, 5).long()
    quartiles = dict(
        zip(
            ("lowerfence", "q1", "median", "q3", "upperfence"),
            ordered[:, places].T.tolist(),
            strict=True,
        )
    )
    box = go.Box(
        x=list(result.axes["norm"]), mean=result.mean.tolist(), line_color=BLUE, **quartiles
    )
    figure = (
        go.Figure(box).update_yaxes(title="scale", rangemode="tozero").update_xaxes(title="norm")
    )
    return styled(figure, f"{result.summary()}: range, quartiles and mean", 340)


@plot.register
def _attribution(
    result: Attribution, batch: int = 0, outputs: Sequence[str] | None = None
) -> go.Figure:
    """One input. With a single number for each path and input, the mean over the inputs."""
    axes, paths = result.axes, result.paths
    if len(axes) == 2:
        return bars(result.title, paths, "path", {"mean logits": [*result.measures().values()]})
    values = result.at(batch=batch)
    if "output" in axes:
        if outputs is None:
            top = result.total[batch].reshape(-1, values.shape[-1]).amax(0)
            ids = sorted(top.topk(min(MOST_OUTPUTS, len(top))).indices.tolist())
        else:
            ids = [find_label("output", word, axes["output"][:]) for word in outputs]
        values, names = values[..., ids], [axes["output"][i] for i in ids]
    if "position" not in axes:
        return heatmaps(result.title, [Panel("", values, paths, names)], "path", "output")
    words = result.vocabulary.words_of(result.inputs[torch.tensor([batch])])[0]
    values = values[:, : len(words)]
    if "output" not in axes:
        return heatmaps(result.title, [Panel("", values, paths, words)], "path", "input")
    panels = [Panel(f"output {name}", values[..., i], paths, words) for i, name in enumerate(names)]
    return heatmaps(result.title, panels, "path", "input")


@plot.register
def _patterns(result: Patterns, batch: int = 0, heads: Sequence[str] | None = None) -> go.Figure:
    words = result.str_toks[find_label("batch", batch, result.axes["batch"])]
    chosen = [heads] if isinstance(heads, str) else heads or result.axes["head"][:12]
    real = slice(len(words))
    panels = [
        Panel(str(x), result.at(head=x, batch=batch)[real, real], words, words) for x in chosen
    ]
    return heatmaps(result.title, panels, "query", "key")


@plot.register
def _scores(result: ScoreAttribution) -> go.Figure:
    return plot(result.strength())


@plot.register
def _edges(result: EdgeEffects) -> go.Figure:
    """Writers against readers; or bars, where there are few edges or very many."""
    wiring, edges = result.wiring, result.axes["edge"]
    if len(edges) < len(wiring.edges) or len(wiring.readers) > 72:
        return bars(result.title, edges, "edge", {"change": result.values.tolist()})
    grid = torch.full(wiring.possible.shape, torch.nan)
    grid.T[wiring.possible.T] = result.values.float().cpu()
    return heatmaps(
        result.title, [Panel("", grid, wiring.writers, wiring.readers)], "writer", "reader"
    )


@plot.register
def _roles(result: HeadRoles) -> go.Figure:
    scores, (_, heads, tokens) = result.scores, result.scores.axes.values()
    names = {"copying": "own logit", "serves": "strongest circuit"}
    panels = [Panel(habit, scores[habit], heads, tokens, limit=1) for habit in HABITS]
    panels += [Panel(names[x], scores[x], heads, tokens) for x in names if x in scores.axes["role"]]
    return heatmaps("Head roles by token", panels, "head", "token", shared=False)
