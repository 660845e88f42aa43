"""A pair model's logit, split over the start, the joins and the MLPs.

The last state is the first state plus all that the layers added to it. Once the final norm's scale
is held fixed, the read-out is linear, and so each of those parts has its own share of a logit.
"""

from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.exactness import require_sum
from interp.models.hooks import Activations
from interp.models.pair.family import PairFamily
from interp.models.pair.sites import START, PairHook
from interp.models.pair.start import find_slots
from interp.models.splits import split_logit
from interp.results import Axes, Labelled, find_label
from interp.sites import Site


class LayerSplit:
    """One question's run, from which the logit of any of its vertices can be split.

    Args:
        family: The model.
        toks: The question.

    Attributes:
        terms: The name of each term of a split.
        ids: The id of the vertex in each slot.
        logits: The model's own logit for the vertex in each slot.
    """

    def __init__(self, family: PairFamily, toks: Int[Tensor, "1 pos"]) -> None:
        slots = find_slots(toks)
        depth = family.model.depth(slots.size)
        writers = _writers(depth)
        last_state = PairHook.STATE.at(depth - 1)
        sites = [*writers.values(), last_state]
        logits, rows = _run_for_row(family, toks, sites, int(slots.current))

        self.terms = [*writers, "constant"]
        self.ids: list[int] = slots.names[0].tolist()
        self.logits = logits[self.ids]
        self._family = family
        self._written = torch.stack([rows[site] for site in writers.values()])  # [term, v, d]
        self._last_state = rows[last_state]

    def of(self, target: int, versus: int | None = None) -> Float[Tensor, " term"]:
        """The terms of the logit in the slot `target`, minus those of the slot `versus`."""
        if versus is not None:
            return self.of(target) - self.of(versus)
        model = self._family.model
        with self._family.inspecting():
            shares = self._written[:, target] @ model.logit_direction(self._last_state[target])
            terms = torch.cat([shares, shares.new_tensor([model.constant])])
            require_sum(self._family, "The split by layer", terms, self.logits[target])
        return terms


def _writers(depth: int) -> dict[str, Site]:
    """All that is added to the state, by the name of its term."""
    writers = {"start": START}
    for layer in range(depth):
        writers[f"join{layer}"] = PairHook.UPDATE.at(layer)
        writers[f"mlp{layer}"] = PairHook.MLP_OUT.at(layer)
    return writers


def _run_for_row(
    family: PairFamily, toks: Int[Tensor, "1 pos"], sites: list[Site], u: int
) -> tuple[Float[Tensor, " name"], Activations]:
    """The logits, and row u of each activation. To keep them whole would take n times the room."""
    rows: Activations = {}

    def keep_row(site: Site, activation: Tensor) -> None:
        rows[site] = activation[0, u].clone()

    with family.hooks.editing({site: partial(keep_row, site) for site in sites}):
        logits = family.run(toks).logits
    return logits[0, -1], rows


@split_logit.register(PairFamily)
def _by_layer(
    family: PairFamily, toks: Int[Tensor, "batch pos"], target: int, versus: int, position: int
) -> Labelled:
    """A pair model answers at one position only, so `position` has nothing to choose."""
    columns = []
    for question in toks.to(family.device).split(1):
        split = LayerSplit(family, question)
        target_slot = find_label("vertex", target, split.ids)
        versus_slot = find_label("vertex", versus, split.ids)
        columns.append(split.of(target_slot, versus_slot))
    axes: Axes = {"term": split.terms, "batch": range(len(toks))}
    return Labelled("Logit difference by layer", torch.stack(columns, dim=1), axes)
