"""Figures of failures, their explanations, verification and hardening."""

import plotly.graph_objects as go

from interp.adversarial.explanation import Explanation
from interp.adversarial.failures import Failures
from interp.adversarial.hardening import Hardening
from interp.adversarial.proofs import Verification
from interp.results import Curves
from interp.viz.figures.charts import RED, bars, lines, plot, styled


@plot.register
def _failures(result: Failures) -> go.Figure:
    if not result:
        return styled(go.Figure(), result.summary(), 120)
    groups = result.groups()
    return bars("Failures by kind", [*groups["kind"]], "kind", {"count": [*groups["count"]]})


@plot.register
def _explanation(result: Explanation) -> go.Figure:
    rows = result.to_frame()
    series = {"failure": [*rows["failure"]], "nearest correct input": [*rows["nearest"]]}
    return bars(f"{result.title}, by path", [*rows["path"]], "path", series)


@plot.register
def _verification(result: Verification) -> go.Figure:
    rows = result.lengths
    counts = [f"{failures:,}" for failures in rows["failures"]]
    share = rows["failures"] / rows["inputs"]
    bar = go.Bar(
        x=rows["length"],
        y=share,
        text=counts,
        textposition="outside",
        marker_color=RED,
        cliponaxis=False,
    )
    figure = go.Figure(bar).update_xaxes(title="length", dtick=1)
    figure.update_yaxes(title="share of all inputs", tickformat="~%", rangemode="nonnegative")
    return styled(figure, "Failures by length, over every input", 340)


@plot.register
def _hardening(result: Hardening) -> go.Figure:
    frame = result.rounds.assign(attack="fresh")
    return lines(Curves("The worst failure found", frame, "round", "worst margin", "attack"))
