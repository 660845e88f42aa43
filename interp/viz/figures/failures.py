"""Figures of failures, their explanations, verification and hardening."""

import plotly.graph_objects as go

from interp.adversarial.explanation import Explanation
from interp.adversarial.failures import Failures
from interp.adversarial.hardening import Hardening
from interp.adversarial.proofs import Verification
from interp.results import Curves
from interp.viz.figures.charts import bars, lines
from interp.viz.figures.registry import plot
from interp.viz.figures.style import RED, styled


@plot.register
def _failures(result: Failures) -> go.Figure:
    """How many there are of each kind. If there are none, only a title that says so."""
    if not result:
        return styled(go.Figure(), result.summary(), height=120)
    groups = result.groups()
    return bars("Failures by kind", list(groups["kind"]), "kind", {"count": list(groups["count"])})


@plot.register
def _explanation(result: Explanation) -> go.Figure:
    """Each part of the logit difference, on the failure and on the nearest correct input."""
    rows = result.to_frame()
    series = {"failure": list(rows["failure"]), "nearest correct input": list(rows["nearest"])}
    return bars(f"{result.title}, by path", list(rows["path"]), "path", series)


@plot.register
def _verification(result: Verification) -> go.Figure:
    """The share of each length's inputs that fail, with their number above the bar."""
    rows = result.lengths
    figure = go.Figure()
    figure.add_bar(
        x=rows["length"],
        y=rows["failures"] / rows["inputs"],
        text=[f"{failures:,}" for failures in rows["failures"]],
        textposition="outside",
        marker_color=RED,
        cliponaxis=False,
    )
    figure.update_xaxes(title="length", dtick=1)
    figure.update_yaxes(title="share of all inputs", tickformat="~%", rangemode="nonnegative")
    return styled(figure, "Failures by length, over every input", height=340)


@plot.register
def _hardening(result: Hardening) -> go.Figure:
    """The worst margin that a fresh attack finds in each round."""
    frame = result.rounds.assign(attack="fresh")
    title = "The worst failure found"
    return lines(Curves(title, frame, x="round", y="worst margin", series="attack"))
