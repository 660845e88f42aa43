"""What the explorer shows for one question, from a live run of the model. No widgets here."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.graphs.depth import depth_readout
from interp.graphs.routes import pose, vertex_logits
from interp.graphs.walks import walk_attribution
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.results import Labelled
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Edge, Question
from interp.viz.figures.search import walk_glow


@dataclass(frozen=True)
class Scene:
    logits: Labelled
    slider: str
    glow: Float[Tensor, "step vertex"]
    """Each vertex's shade at each place of the slider."""
    pairs: Float[Tensor, "_step vertex vertex"] | None
    """The all-pairs read-out, for each place of the slider or for all of them."""
    notes: dict[Edge, str]


def stage(model: Model, question: Question) -> Scene:
    _, toks, names, ids = pose(model, question)
    token, slot = dict(zip(names, ids, strict=True)), {name: i for i, name in enumerate(names)}
    first = 3 * (size_of(toks.shape[1]) - len(question.edges)) + 1 - len(question.path)
    notes = {
        (u, v): f"<br>tokens E {token[u]} {token[v]}, from position {first + 3 * index}"
        for index, (u, v) in enumerate(question.edges)
    }
    if not isinstance(model, PairModel):
        logits = vertex_logits(model, question)
        return Scene(logits, "", logits.values.softmax(0)[None], None, notes)
    readout = depth_readout(model, question)
    rows = readout.logits.values
    logits = Labelled("Logit of the next vertex", rows[-1], {"vertex": names})
    if model.cfg.join != "propagator" or len(model.blocks) > 1:
        return Scene(logits, "layers run", rows.softmax(1), readout.values, notes)
    walks = walk_attribution(model, question)
    ends = [[slot[edge[end]] for edge in question.edges] for end in (0, 1)]
    forward, backward = (
        g[ends[0], ends[1]].tolist() for g in (walks.gates.values, walks.gates.values.T)
    )
    for edge, along, against in zip(question.edges, forward, backward, strict=True):
        notes[edge] += (
            f"<br>channel {walks.channel} gates: {along:.2g} along, {against:.2g} against"
        )
    glow = walk_glow(walks.by_length.values.cumsum(0))
    return Scene(logits, "walk length", glow, readout.values[-1:], notes)
