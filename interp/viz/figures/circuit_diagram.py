"""A discovered circuit, drawn beside its faithfulness curve."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from interp.patching.discovery import Circuit
from interp.viz.figures.charts import BLUE, GREEN, GREY, ORANGE, RED, plot, styled

KINDS = {"q": ("query", ORANGE), "k": ("key", RED), "v": ("value", BLUE), "": ("output", GREEN)}


def _level(node: str) -> float:
    if node in ("embed", "logits"):
        return -1 if node == "embed" else float("inf")
    return int(node[3:]) + 0.5 if node.startswith("mlp") else int(node.split(".")[0])


@plot.register
def _circuit(result: Circuit) -> go.Figure:
    edges = []
    for label, lost in result.edges.items():
        writer, reader = label.split("->")
        side = reader[-1] if reader.count(".") == 2 else ""
        edges.append((writer, reader.removesuffix(f".{side}"), side, lost, label))
    nodes = sorted({"embed", "logits", *(node for edge in edges for node in edge[:2])})
    place: dict[str, tuple[float, float]] = {}
    for height, level in enumerate(sorted({*map(_level, nodes)})):
        row = [node for node in nodes if _level(node) == level]
        spread = 1 + 0.35 * (height % 2)  # Rows of unlike width keep long edges clear of nodes.
        place |= {node: (spread * (i - (len(row) - 1) / 2), height) for i, node in enumerate(row)}
    figure = make_subplots(1, 2, column_widths=[0.6, 0.4], horizontal_spacing=0.1)
    named = set()
    for writer, reader, side, lost, label in reversed(edges):
        (x0, y0), (x1, y1), (name, colour) = place[writer], place[reader], KINDS[side]
        x1 += {"q": -0.12, "v": 0.12}.get(side, 0)
        bow, steps = 0.5 * (y1 - y0 > 1) * (1 if x1 >= x0 else -1), [i / 8 for i in range(9)]
        weight = max(0, lost) / max(1e-9, *result.edges.values())
        figure.add_scatter(
            x=[x0 + (x1 - x0) * t + bow * 4 * t * (1 - t) for t in steps],
            y=[y0 + (y1 - y0) * t for t in steps],
            mode="lines",
            line={"color": colour, "width": 0.7 + 5 * weight, "shape": "spline"},
            opacity=0.35 + 0.5 * weight,
            hovertemplate=f"{label}: {lost:.1%} lost without it<extra></extra>",
            legendgroup=name,
            showlegend=False,
        )
        if name not in named:
            named.add(name)
            figure.add_scatter(
                x=[None], y=[None], mode="lines", line_color=colour, name=name, legendgroup=name
            )
    for node, (x, y) in place.items():
        figure.add_annotation(
            x=x, y=y, text=node, showarrow=False, bgcolor="white", bordercolor="#444", borderpad=5
        )
    for name, colour in (("found", "black"), ("random", GREY)):
        figure.add_scatter(
            x=result.curve["edges"],
            y=result.curve[name],
            name=name,
            line_color=colour,
            row=1,
            col=2,
        )
    figure.add_vline(len(result.edges), line={"dash": "dot", "width": 1}, row=1, col=2)
    figure.update_xaxes(visible=False, col=1).update_yaxes(visible=False, col=1)
    figure.update_xaxes(title="edges kept", col=2).update_yaxes(
        title="held-out faithfulness", col=2
    )
    title = result.summary().partition(". ")[0]
    return styled(figure, title, max(440, 55 * (height + 2)))
