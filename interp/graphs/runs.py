"""One question through a pair model, with the activations that a tool asked for."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from interp.graphs.questions import Posed
from interp.limits import require_memory
from interp.models.hooks import Activations
from interp.models.pair.family import PairFamily
from interp.sites import Site


class PairRun(NamedTuple):
    """What a pair model computed on one question.

    Attributes:
        posed: The question.
        logits: The logit of the vertex in each slot.
        activations: `[u, v, channel]` at each site, with no axis for the batch.
    """

    posed: Posed
    logits: Float[Tensor, " slot"]
    activations: Activations

    @classmethod
    def of(
        cls, family: PairFamily, posed: Posed, sites: Sequence[Site], one_row: bool = False
    ) -> "PairRun":
        """Run the model, if there is room for those activations. `one_row` is the model's own."""
        state_bytes = len(posed.names) ** 2 * family.model.w.nbytes
        require_memory(
            f"{len(sites)} pair states",
            2 * len(sites) * state_bytes,  # An MLP's neurons take the room of two states.
            "Ask about a smaller graph.",
            family.device,
        )
        logits, activations = family.run(posed.toks, sites, one_row=one_row)
        unbatched = {site: activation[0] for site, activation in activations.items()}
        return cls(posed, logits[0, -1, posed.ids], unbatched)

    @property
    def names(self) -> list[Hashable]:
        """The question's own name for the vertex in each slot."""
        return self.posed.names

    def slot(self, vertex: Hashable) -> int:
        """The slot of the vertex with this name."""
        return self.posed.slot(vertex)
