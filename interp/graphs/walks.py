"""The propagator's answer as a sum over walks, and the exact effect of closing each gate."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float
from torch import Tensor

from interp.errors import UnsupportedError, require_count
from interp.graphs.questions import AnyQuestion, Posed
from interp.graphs.runs import PairRun
from interp.graphs.walk_algebra import after_closing, heaviest_walks, sums_by_length
from interp.limits import chunk_rows
from interp.models.exactness import require_agreement
from interp.models.family import Model, TaskChoice
from interp.models.pair.family import PairFamily
from interp.models.pair.layers import PropagatorLayer
from interp.models.pair.model import PairModel
from interp.models.pair.sites import START, PairHook
from interp.results import Axes, Figure, Labelled, Result, find_label
from interp.sites import Site
from interp.tasks.search.question import Question

RAW_GATES = PairHook.RAW_GATES.at(0)
GATES = PairHook.GATES.at(0)
SOURCE = PairHook.SOURCE.at(0)
WALKS = PairHook.WALKS.at(0)
FOLLOWED = (START, RAW_GATES, SOURCE)
"""A user's hook at these sites does the same whichever gate is closed after it."""

NEGLIGIBLE = 1e-280
"""Walk sums are compared by their logs, but not below this, where float64 runs out of digits."""
NUMBERS_PER_GATE = 256
"""About how many the rest of the layer holds, for each gate whose effect is being found."""
LONG_WALK = r"^(.{25,}?→).{5,}(→.{25,})$"
"""Matches the text of a walk that is too long for a preview, and captures its two ends."""


class Walk(NamedTuple):
    """One term of a walk sum.

    Attributes:
        vertices: Where it goes, from its source to the target.
        weight: The source at its first vertex, times the gate of each step.
    """

    vertices: tuple[Hashable, ...]
    weight: float


@dataclass(frozen=True, repr=False, eq=False)
class WalkAttribution(Result):
    """One channel of a propagator on one question, in float64.

    X[current, target] is a sum over walks of source × gates. `walks` lists the heaviest of them,
    `by_length` groups them all, and `gate_effects` says which gates the answer depends on.

    >>> import interp
    >>> found = walk_attribution(interp.HandSetPropagator(), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> found.vertices, found.answer, round(found.total, 4)
    ([1, 2, 3, 4, 5], 2, 0.9801)

    Attributes:
        channel: Which of the layer's sums of walks this is.
        target: The vertex at which the walks end.
        versus: Its rival, the vertex that its logit is compared with.
        top_k: The most walks that `walks` lists.
    """

    channel: int
    target: Hashable
    versus: Hashable
    top_k: int
    _model: PairModel
    """A copy in float64."""
    _run: PairRun
    """The gates of all pairs, and the current vertex's row of the other activations."""

    @property
    def question(self) -> Question:
        """The question that was asked."""
        return self._run.posed.question

    @property
    def vertices(self) -> list[Hashable]:
        """The question's names, in the order in which they lie along every axis of vertices."""
        return list(self._run.names)

    @property
    def answer(self) -> Hashable:
        """The vertex that the model picks."""
        return self._run.names[int(self._run.logits.argmax())]

    def _in_channel(self, site: Site) -> Tensor:
        return self._run.activations[site][..., self.channel]

    @property
    def gates(self) -> Labelled:
        """`[u, v]`: the share of a walk at u that goes on to v, after the cap."""
        axes = {"u": self.vertices, "v": self.vertices}
        return Labelled(f"Gates of channel {self.channel}", self._in_channel(GATES), axes)

    @property
    def source(self) -> Labelled:
        """`[vertex]`: the weight with which walks begin there."""
        return Labelled("Source", self._in_channel(SOURCE), {"vertex": self.vertices})

    @property
    def total(self) -> float:
        """The weight of all walks that end at the target."""
        return float(self._in_channel(WALKS)[self._run.slot(self.target)])

    @cached_property
    def by_length(self) -> Labelled:
        """`[length, vertex]`: the weight of the walks of each length below n, and all "longer"."""
        sums = sums_by_length(self._in_channel(SOURCE), self._in_channel(GATES))
        ours = (sums.sum(0) + NEGLIGIBLE).log()
        theirs = (self._in_channel(WALKS) + NEGLIGIBLE).log()
        require_agreement(PairFamily(self._model), "The walk sum by length", ours, theirs)
        axes: Axes = {"length": [*range(len(self.vertices)), "longer"], "vertex": self.vertices}
        return Labelled("Walk sum by length", sums, axes)

    @cached_property
    def walks(self) -> list[Walk]:
        """The heaviest walks that end at the target, heaviest first."""
        source = self._in_channel(SOURCE).cpu()
        gates = self._in_channel(GATES).cpu()
        walks = []
        for slots, weight in heaviest_walks(source, gates, self._run.slot(self.target), self.top_k):
            walks.append(Walk(tuple(self._run.names[slot] for slot in slots), weight))
        return walks

    @property
    def remainder(self) -> float:
        """The weight of all other walks."""
        return self.total - sum(walk.weight for walk in self.walks)

    @cached_property
    def gate_effects(self) -> Labelled:
        """`[u, v]`: the change in the target's logit minus its rival's, if that gate is closed."""
        family = PairFamily(self._model)
        for place in family.hooks.users_places:
            if Site.parse(place) not in FOLLOWED:
                raise UnsupportedError(f"Gate effects cannot follow the hook at {place}.")
        ends = [self._run.slot(self.target), self._run.slot(self.versus)]
        layer = _propagator_layer(self._model)

        with family.inspecting():
            sums = after_closing(layer, self._in_channel(RAW_GATES), self._in_channel(SOURCE), ends)
            chunks = rearrange(sums, "u v end -> (u v) end").split(chunk_rows(NUMBERS_PER_GATE))
            leads = torch.cat([self._leads_given(chunk, ends) for chunk in chunks])
        target_logit, rival_logit = self._run.logits[ends]
        effects = rearrange(leads, "(u v) -> u v", u=len(sums)) - (target_logit - rival_logit)
        title = f"Change in the lead of {self.target} over {self.versus} from closing a gate"
        return Labelled(title, effects, self.gates.axes)

    def _leads_given(
        self, sums: Float[Tensor, "case 2"], ends: list[int]
    ) -> Float[Tensor, " case"]:
        """The logit difference of the two `ends`, had this channel's walk sums there been these."""
        layer = _propagator_layer(self._model)
        # The rest of the layer treats each pair on its own, so the cases can be rows of one state.
        as_rows = "end channel -> 1 case end channel"
        state = repeat(self._run.activations[START][ends], as_rows, case=len(sums))
        walks = repeat(self._run.activations[WALKS][ends], as_rows, case=len(sums)).clone()
        walks[..., self.channel] = sums
        state = layer.absorb(state, layer.norm(state), layer.read(walks))
        target_logits, rival_logits = self._model.read_out(state)[0].T
        return target_logits - rival_logits

    def gate_statistics(self) -> pd.DataFrame:
        """The capped gates of every channel, on reversed edges, forward edges and other pairs."""
        edges = _edge_matrix(self._run.posed)
        kinds = {"reversed edges": edges.T, "forward edges": edges, "non-edges": ~(edges | edges.T)}
        by_channel = rearrange(self._run.activations[GATES].cpu(), "u v channel -> channel u v")
        rows = []
        for channel, gates in enumerate(by_channel):
            for kind, pairs in kinds.items():
                if pairs.any():
                    rows.append({"channel": channel, "pairs": kind, **_spread(gates[pairs])})
        return pd.DataFrame(rows)

    def plot(self, view: str = "map") -> Figure:
        """A map of the graph, shaded by walk sum and with the heaviest walk marked.

        Args:
            view: "map"; or "lengths" for the walk sums by length at the target, its rival and the
                children; or "gates" for the median and range of the gates on each kind of pair.
        """
        return self._figure(view=view)

    def summary(self) -> str:
        return (
            f"Channel {self.channel} gives {self.target} a walk sum of {self.total:.3g}. Its rival "
            f"is {self.versus}."
        )

    def to_frame(self) -> pd.DataFrame:
        texts = [" → ".join(map(str, walk.vertices)) for walk in self.walks]
        lengths = [len(walk.vertices) - 1 for walk in self.walks]
        weights = [walk.weight for walk in self.walks]
        return pd.DataFrame(
            {
                "walk": [*texts, "remainder"],
                "length": pd.Series([*lengths, None], dtype=object),
                "weight": [*weights, self.remainder],
            }
        )

    def preview(self) -> pd.DataFrame:
        return self.to_frame().replace({"walk": LONG_WALK}, {"walk": r"\1 … \2"}, regex=True)


def _edge_matrix(posed: Posed) -> Bool[Tensor, "n n"]:
    """Whether there is an edge from the vertex in each slot to that in each other."""
    slot_of = {name: slot for slot, name in enumerate(posed.names)}
    tails = [slot_of[u] for u, _ in posed.question.edges]
    heads = [slot_of[v] for _, v in posed.question.edges]
    edges = torch.zeros(len(slot_of), len(slot_of), dtype=torch.bool)
    edges[tails, heads] = True
    return edges


def _spread(values: Float[Tensor, " value"]) -> dict[str, float]:
    return {
        "median": float(values.median()),
        "least": float(values.min()),
        "greatest": float(values.max()),
    }


def walk_attribution(
    model: Model,
    question: AnyQuestion,
    *,
    target: Hashable = None,
    versus: Hashable = None,
    channel: int | None = None,
    top_k: int = 5,
    task: TaskChoice = None,
) -> WalkAttribution:
    """Explain a propagator's answer by the walks that lead to it, and the gates that it needs.

    >>> import interp
    >>> found = walk_attribution(interp.HandSetPropagator(), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> found.walks[0].vertices
    (4, 3, 2)

    Args:
        model: A propagator with one layer.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        target: The vertex to explain. Default: the right answer with the highest logit.
        versus: The vertex that it is compared with. Default: the best wrong answer.
        channel: Which of the layer's sums of walks. Default: the one whose log favours the target
            most over the wrong children.
        top_k: How many of the heaviest walks to list.
        task: A search task that the model must fit. Default: the model's own.

    Returns:
        The `walks`, their sums `by_length`, the `gates` and the `gate_effects`. Each is computed
        when it is first read.
    """
    require_count("top_k", top_k)
    family = PairFamily.of(model, task)
    posed = Posed.to(family, question)
    layer = _propagator_layer(family.model)
    precise = family.in_float64()
    run = _run_propagator(precise, posed)

    target_slot = posed.target_slot(target, run.logits)
    rival_slot = posed.rival_slot(versus, target_slot, run.logits)
    if channel is None:
        channel = _clearest_channel(layer, run, target_slot, rival_slot)
    return WalkAttribution(
        channel=find_label("channel", channel, range(run.activations[WALKS].shape[-1])),
        target=posed.names[target_slot],
        versus=posed.names[rival_slot],
        top_k=top_k,
        _model=precise.model,
        _run=run,
    )


def _propagator_layer(model: PairModel) -> PropagatorLayer:
    layer = model.blocks[0]
    if len(model.blocks) != 1 or not isinstance(layer, PropagatorLayer):
        raise UnsupportedError("Walks are for a one-layer propagator. Try witness_tree.")
    return layer


def _run_propagator(family: PairFamily, posed: Posed) -> PairRun:
    """A run that keeps the gates of all pairs, and only the current vertex's row of the rest."""
    one_row = not family.hooks.users_places  # A hook of the user's expects every row.
    run = PairRun.of(family, posed, [START, RAW_GATES, GATES, SOURCE, WALKS], one_row)
    for site in (START, SOURCE, WALKS):
        rows = run.activations[site]
        current_row = rows[0] if len(rows) == 1 else rows[posed.current]
        run.activations[site] = current_row.clone()
    return run


def _clearest_channel(layer: PropagatorLayer, run: PairRun, target: int, rival: int) -> int:
    """Where log X puts the target furthest above all wrong children, or else above its rival."""
    question = run.posed.question
    wrong_children = set(question.children) - {*question.answers, run.names[target]}
    others = [run.slot(child) for child in wrong_children] or [rival]
    logs = (run.activations[WALKS] + layer.floor).log()  # [vertex, channel]
    leads = logs[target] - logs[others].amax(0)
    return int(leads.argmax())
