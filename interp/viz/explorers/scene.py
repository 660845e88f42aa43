"""What the explorer shows for one question, from a live run of the model. No widgets here."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.graphs.depth import DepthReadout, depth_readout
from interp.graphs.questions import Posed
from interp.graphs.routes import vertex_logits
from interp.graphs.walks import walk_attribution
from interp.models.family import Model, family_of
from interp.models.pair.model import PairModel
from interp.results import Labelled
from interp.tasks.search.question import Edge, Question
from interp.tasks.search.task import SearchTask
from interp.viz.figures.search import walk_glow

TOKENS_PER_EDGE = len(["E", "u", "v"])
QUERY_TOKENS = len(["Q", "start", "goal", "P"])


@dataclass(frozen=True)
class Scene:
    """A model's work on one question, in the steps that a slider moves through.

    Attributes:
        logits: Each vertex's, as the next one.
        slider: What the steps are. Empty if there is only one.
        glow: Each vertex's shade at each step.
        pairs: A pair model's read-out on all pairs, at each step or once for all of them.
        notes: What each edge shows when the pointer is over it.
    """

    logits: Labelled
    slider: str
    glow: Float[Tensor, "step vertex"]
    pairs: Float[Tensor, "_step vertex vertex"] | None
    notes: dict[Edge, str]

    @property
    def vertices(self) -> Sequence[Hashable]:
        return self.logits.axes["vertex"]

    @property
    def answer(self) -> Hashable:
        return self.vertices[int(self.logits.values.argmax())]

    @property
    def last_step(self) -> int:
        return len(self.glow) - 1

    def glow_at(self, step: int) -> dict[Hashable, float]:
        return dict(zip(self.vertices, self.glow[step].tolist(), strict=True))


def stage(model: Model, question: Question, task: SearchTask) -> Scene:
    """Run the model, and keep as much of its work as can be shown on a map."""
    notes = _token_notes(model, question, task)
    if not isinstance(model, PairModel):
        logits = vertex_logits(model, question, task=task)
        glow = logits.values.softmax(-1)[None]
        return Scene(logits, slider="", glow=glow, pairs=None, notes=notes)

    readout = depth_readout(model, question, task=task)
    logits = _last_logits(readout)
    if model.cfg.join != "propagator" or len(model.blocks) > 1:
        glow = readout.logits.values.softmax(-1)
        return Scene(logits, slider="layers run", glow=glow, pairs=readout.values, notes=notes)

    walks = walk_attribution(model, question, task=task)
    for edge, note in _gate_notes(question, walks.gates, walks.channel).items():
        notes[edge] += note
    glow = walk_glow(walks.by_length.values.cumsum(0))
    return Scene(logits, slider="walk length", glow=glow, pairs=readout.values[-1:], notes=notes)


def _last_logits(readout: DepthReadout) -> Labelled:
    by_depth = readout.logits
    axes = {"vertex": by_depth.axes["vertex"]}
    return Labelled("Logit of the next vertex", by_depth.values[-1], axes)


def _token_notes(model: Model, question: Question, task: SearchTask) -> dict[Edge, str]:
    """Each edge's tokens and their place. An input is padding, edges, the query and the path."""
    posed = Posed.to(family_of(model, task), question)
    token = dict(zip(posed.names, posed.ids, strict=True))
    end_of_edges = posed.toks.shape[1] - len(question.path) - QUERY_TOKENS
    position = end_of_edges - TOKENS_PER_EDGE * len(question.edges)
    notes = {}
    for u, v in question.edges:
        notes[u, v] = f"<br>tokens E {token[u]} {token[v]}, from position {position}"
        position += TOKENS_PER_EDGE
    return notes


def _gate_notes(question: Question, gates: Labelled, channel: int) -> dict[Edge, str]:
    """How open the gate along each edge is, and the one against it."""
    slot = {vertex: index for index, vertex in enumerate(gates.axes["u"])}
    values = gates.values.cpu().numpy()
    notes = {}
    for u, v in question.edges:
        along = values[slot[u], slot[v]]
        against = values[slot[v], slot[u]]
        notes[u, v] = f"<br>channel {channel} gates: {along:.2g} along, {against:.2g} against"
    return notes
