"""Running some inputs once as they are, and then again under many patches at once.

The inputs are stacked, one *copy* for each patch. So activations here are `[copy, batch, ...]`,
where the first axis is 1 as long as the copies agree.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial, singledispatch
from typing import ClassVar

from einops import rearrange
from jaxtyping import Int
from torch import Tensor

from interp.models.batching import depends_on_batch
from interp.models.family import Family
from interp.models.hooks import Activations, Edits
from interp.models.precision import largest
from interp.models.readout import Logits, Readout
from interp.sites import Site

Patch = Callable[[Tensor, range], Tensor | None]
"""Gets an activation and the positions that it holds, and may return another to take its place."""
Patches = Mapping[Site, Patch]


def at_positions(x: Tensor, wanted: range, held: range | None = None) -> Tensor:
    """Some positions of an activation `[copy, batch, pos, ...]`, which holds `held` or else all."""
    first = 0 if held is None else held.start
    return x[:, :, wanted.start - first : wanted.stop - first]


class Rerun(ABC):
    """Inputs of one length, whose unpatched `logits` and activations are `known`."""

    is_fast: ClassVar[bool] = False
    """Whether it is a pass of our own, which skips the positions that no patch has reached."""

    def __init__(
        self,
        family: Family,
        toks: Int[Tensor, "batch pos"],
        readout: Readout,
        logits: Tensor,
        known: Activations,
    ) -> None:
        self.family = family
        self.toks = toks
        self.readout = readout
        self.logits = logits
        self.known = known

    @cached_property
    @abstractmethod
    def most_copies(self) -> int:
        """How many copies of the inputs to stack in one run."""

    def adopted(self, donated: Activations) -> Activations:
        """The model's own activations on other inputs, ready to be patched into this run."""
        return {site: activation[None] for site, activation in donated.items()}

    @abstractmethod
    def __call__(
        self,
        patches: Patches,
        copies: int = 1,
        positions: range | None = None,
        early: Patches | None = None,
    ) -> Logits:
        """The logits under some patches.

        Args:
            patches: They act after the user's hooks.
            copies: How many copies of the inputs the patches tell apart.
            positions: The only ones that the patches change, if that is known.
            early: Patches that act before the user's hooks.
        """


class HookedRerun(Rerun):
    """Through the model itself, with each patch as a hook."""

    def __init__(
        self,
        family: Family,
        sites: Collection[Site],
        toks: Int[Tensor, "batch pos"],
        readout: Readout,
    ) -> None:
        logits, activations = family.run(toks, sites)
        logits = at_every_position(logits, toks.shape[1])
        self.largest_logit = largest(logits[:, readout.positions])
        known = {site: activation[None] for site, activation in activations.items()}
        super().__init__(family, toks, readout, readout.narrow(logits)[None], known)

    @cached_property
    def most_copies(self) -> int:
        if depends_on_batch(self.family, self.toks):
            return 1
        return max(1, self.family.rows_per_chunk(self.toks) // len(self.toks))

    def __call__(
        self,
        patches: Patches,
        copies: int = 1,
        positions: range | None = None,
        early: Patches | None = None,
    ) -> Logits:
        hooks = self.family.hooks
        with (
            hooks.editing(self._as_edits(early or {}, copies), first=True),
            hooks.editing(self._as_edits(patches, copies)),
        ):
            logits = self.family.logits(self.toks.repeat(copies, 1))
        logits = self.readout.narrow(at_every_position(logits, self.toks.shape[1]))
        return rearrange(logits, "(copy batch) ... -> copy batch ...", copy=copies)

    def _as_edits(self, patches: Patches, copies: int) -> Edits:
        everywhere = range(self.toks.shape[1])

        def edit(patch: Patch, stacked: Tensor) -> Tensor | None:
            by_copy = rearrange(stacked, "(copy batch) ... -> copy batch ...", copy=copies)
            new = patch(by_copy, everywhere)
            return None if new is None else rearrange(new, "copy batch ... -> (copy batch) ...")

        return {site: partial(edit, patch) for site, patch in patches.items()}


def at_every_position(logits: Tensor, length: int) -> Tensor:
    """A model that answers once has its logits repeated, and only the last are ever read."""
    return logits.expand(-1, length, -1)


StartRerun = Callable[[Int[Tensor, "batch pos"], Readout], Rerun]


@singledispatch
def rerunner(family: Family, sites: Collection[Site], length: int) -> StartRerun:
    """The fastest way to patch these sites, on inputs of up to `length` tokens."""
    return partial(HookedRerun, family, sites)
