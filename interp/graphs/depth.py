"""A pair model layer by layer: its read-out after each, and a logit split over them."""

from collections.abc import Hashable
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from interp.graphs.questions import AnyQuestion, Posed
from interp.models.family import Model, TaskChoice
from interp.models.pair.family import PairFamily
from interp.models.pair.sites import state_sites
from interp.models.pair.splits import LayerSplit
from interp.results import Axes, Figure, Labelled
from interp.tasks.search.question import Question


@dataclass(frozen=True, repr=False, eq=False)
class DepthReadout(Labelled):
    """`values[layers, u, v]`: v's logit if the model stopped after so many layers and stood at u.

    >>> import interp
    >>> readout = depth_readout(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> readout.logits.at(layers=2).tolist()
    [-0.5, 1.5, -0.5, -0.5, -0.5]

    Attributes:
        question: The question that was asked.
    """

    question: Question

    @property
    def logits(self) -> Labelled:
        """The current vertex's row after each number of layers. The last is the model's output."""
        axes = {"layers": self.axes["layers"], "vertex": self.axes["v"]}
        return Labelled("Read-out by depth", self.at(u=self.question.current), axes)

    def plot(self, layers: int | None = None) -> Figure:
        """A heatmap of the probability of each next vertex, after each number of layers.

        Args:
            layers: Show instead the read-out on all pairs, after this many layers.
        """
        return self._figure(layers=layers)

    def preview(self) -> pd.DataFrame:
        best_slots = self.logits.values.argmax(1).tolist()
        answers = [self.axes["v"][slot] for slot in best_slots]
        right = [vertex in self.question.answers for vertex in answers]
        return pd.DataFrame({"layers": self.axes["layers"], "answer": answers, "right": right})


def depth_readout(model: Model, question: AnyQuestion, *, task: TaskChoice = None) -> DepthReadout:
    """See at which layer a pair model finds its answer, by reading out every layer's state.

    This is the logit lens: the model's own read-out, applied at the start and after each layer.

    >>> import interp
    >>> readout = depth_readout(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> readout.at(u=1, v=2).tolist()
    [-0.5, -0.5, 1.5]

    Args:
        model: A pair model.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        task: A search task that the model must fit. Default: the model's own.

    Returns:
        `values[layers, u, v]` for every pair, and in `.logits` the current vertex's row.
    """
    family = PairFamily.of(model, task)
    posed = Posed.to(family, question)
    depth = family.model.depth(posed.size)
    readouts: list[Tensor] = []

    def read_out(state: Tensor) -> None:  # During the pass, so that no state has to be kept.
        readouts.append(family.model.read_out(state[0]))

    with family.hooks.editing(dict.fromkeys(state_sites(depth), read_out)):
        family.run(posed.toks)
    axes: Axes = {"layers": range(depth + 1), "u": posed.names, "v": posed.names}
    return DepthReadout("Read-out", torch.stack(readouts), axes, posed.question)


def split_by_layer(
    family: PairFamily, question: AnyQuestion, target: Hashable, versus: Hashable
) -> Labelled:
    """The work of `interp.logit_by_layer` on a pair model."""
    posed = Posed.to(family, question)
    split = LayerSplit(family, posed.toks)
    target_slot = posed.target_slot(target, split.logits)
    axes = {"term": split.terms}
    if versus is None:
        return Labelled("Logit by layer", split.of(target_slot), axes)
    return Labelled("Logit difference by layer", split.of(target_slot, posed.slot(versus)), axes)
