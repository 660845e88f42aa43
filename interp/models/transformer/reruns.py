"""Patched runs of a Transformer through the fast pass."""

from collections.abc import Collection
from functools import cached_property, partial

from jaxtyping import Int
from torch import Tensor

from interp.models.exactness import agree
from interp.models.hooks import Activations
from interp.models.readout import Logits, Readout
from interp.models.reruns import HookedRerun, Patches, Rerun, StartRerun, rerunner
from interp.models.transformer.attention import largest_score
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.forward import Pass
from interp.models.transformer.resuming import ResumedPass, moved
from interp.models.transformer.sites import BY_NEURON, Hook
from interp.models.transformer.trust import fast_weights
from interp.sites import Site

RESUMABLE = frozenset(Hook) - {Hook.SCALE, Hook.PATTERN, *BY_NEURON}
"""The hooks at which the fast pass can be patched. It has to know them all to be resumed."""


class FastRerun(Rerun):
    """Stands in for the model's `own` run, if it `matches` that on every one of these inputs."""

    is_fast = True

    def __init__(self, own: HookedRerun, folded: Folded) -> None:
        self.own = own
        self.folded = folded
        self.unembed = folded.unembed.columns(own.readout.columns)
        sites = [hook.at(layer.index) for layer in folded.layers for hook in RESUMABLE]
        self.first_pass = Pass(folded, folded.penalties(own.toks), keep=sites)
        final = self.first_pass.stream_of(own.toks)
        logits = self.unembed(final[:, :, own.readout.positions])
        super().__init__(own.family, own.toks, own.readout, logits, self.first_pass.kept)

    def matches(self) -> bool:
        """Whether the logits, and every activation that the model's own run kept, agree."""
        # Very large scores magnify rounding. Finding their size takes time, so it comes second.
        return self._agrees(score=0.0) or self._agrees(self._largest_score())

    def _agrees(self, score: float) -> bool:
        if not agree(self.family, self.logits, self.own.logits, self.own.largest_logit, score):
            return False
        return all(
            agree(self.family, self.known[site], theirs, score=score)
            for site, theirs in self.own.known.items()
        )

    def _largest_score(self) -> float:
        return max(
            largest_score(x, self.known[Hook.Q.at(x.index)], self.known[Hook.K.at(x.index)])
            for x in self.folded.layers
        )

    @cached_property
    def most_copies(self) -> int:
        rows = self.family.rows_per_chunk(self.toks, self.unembed.n_outputs)
        return max(1, rows // len(self.toks))

    def adopted(self, donated: Activations) -> Activations:
        """The fast pass rounds differently from the model.

        So it is given the difference between the model's two runs, which is exactly zero wherever
        the inputs lead to the same activation.
        """
        return {
            site: (theirs - self.own.known[site]).add_(self.known[site])
            for site, theirs in donated.items()
        }

    def __call__(
        self,
        patches: Patches,
        copies: int = 1,
        positions: range | None = None,
        early: Patches | None = None,
    ) -> Logits:
        everywhere = range(self.toks.shape[1])
        positions = positions or everywhere
        wanted = everywhere[self.readout.positions]
        if self.folded.causal and positions.start >= wanted.stop:  # No answer can see the patch.
            return self.logits.expand(copies, -1, -1, -1)

        resumed = ResumedPass(
            self.first_pass, [early or {}, patches], positions, self.readout.position
        )
        final = resumed.run()
        logits = moved(self.unembed(final), resumed.positions, wanted, self.logits)
        return logits.expand(copies, -1, -1, -1)


def fastest_rerun(
    family: TransformerFamily,
    folded: Folded | None,
    sites: Collection[Site],
    toks: Int[Tensor, "batch pos"],
    readout: Readout,
) -> Rerun:
    """Through the fast pass on `folded`, if that gives the model's own numbers on these inputs."""
    if folded is None:
        return HookedRerun(family, sites, toks, readout)
    final = Hook.RESID_POST.at(len(folded.layers) - 1)
    own = HookedRerun(family, {*sites, final}, toks, readout)
    fast = FastRerun(own, folded)
    return fast if fast.matches() else own


@rerunner.register(TransformerFamily)
def _rerunner(family: TransformerFamily, sites: Collection[Site], length: int) -> StartRerun:
    is_resumable = all(site.name in RESUMABLE for site in sites)
    folded = fast_weights(family, length) if is_resumable else None
    return partial(fastest_rerun, family, folded, sites)
