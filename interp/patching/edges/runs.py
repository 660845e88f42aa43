"""A run of a Transformer with any of its edges patched.

A reader sees the stream plus, for each patched edge into it, the writer's corrupt output minus its
present one. Its norm is then taken afresh.
"""

from collections.abc import Callable, Collection
from functools import partial

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.exactness import require_agreement
from interp.models.hooks import Activations
from interp.models.precision import largest
from interp.models.readout import Logits, Readout
from interp.models.reruns import at_positions
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folding import fold
from interp.models.transformer.pieces import find_mismatch, find_obstacle, refuse
from interp.models.transformer.reruns import fastest_rerun
from interp.models.transformer.resuming import moved
from interp.models.transformer.sites import Hook, stream_sites
from interp.models.transformer.trust import allows_fast_pass
from interp.nodes import Kind
from interp.patching.edges.wiring import EdgeWeights, Wiring
from interp.sites import Site

READERS = (Piece.QUERIES_AND_KEYS, Piece.VALUES, Piece.MLP)
"""What edge patching computes for itself, even when the model runs the rest."""
Differences = Float[Tensor, "_copy writer batch pos d_model"]
"""What patching each of some writers would add to the stream."""


class WiredModel:
    """A Transformer whose edges can be patched, on inputs of up to `length` tokens."""

    def __init__(self, family: TransformerFamily, length: int) -> None:
        self.family = family
        self.folded = fold(family, length)
        self.wiring = Wiring(self.folded)
        self.is_fast = allows_fast_pass(family, self.folded)
        if not self.is_fast:
            refuse("Edge patching", find_obstacle(family, self.folded, (*READERS, Piece.WRITES)))

    def check_own_pass(self, base: Tensor, donor: Tensor) -> None:
        """Test, on these inputs and with the user's hooks, the two things that an edge rests on.

        Each reader, fed the unpatched stream, must give the model's own activation, so that an edge
        patched from the same input changes nothing. And between the two runs, the stream must
        differ by exactly what its writers differ by.
        """
        for toks in (base, donor):
            mismatch = find_mismatch(self.family, self.folded, READERS, toks)
            if mismatch and self.family.hooks.users_places:
                mismatch += f"; it has hooks at {self.family.hooks.in_words}"
            refuse("Edge patching", mismatch)

        befores = [Hook.RESID_PRE.at(layer.index) for layer in self.folded.layers]
        afters = [*befores[1:], stream_sites(len(befores))[-1]]
        sites = {*befores, *afters, *self.wiring.writers_at}
        ours = self.family.activations(base, sites)
        change = {site: x - ours[site] for site, x in self.family.activations(donor, sites).items()}
        for layer, before, after in zip(self.folded.layers, befores, afters, strict=True):
            expected = change[before] + layer.write(change[Hook.Z.at(layer.index)], with_bias=False)
            if layer.has_mlp:
                expected = expected + change[Hook.MLP_OUT.at(layer.index)]
            size = largest(ours[after])
            require_agreement(self.family, "Edge patching", expected, change[after], size)


class WiredRun:
    """Inputs of one length, ready to take edges from others: those that start at `sources`."""

    def __init__(
        self,
        model: WiredModel,
        base: Int[Tensor, "batch pos"],
        donor: Int[Tensor, "batch pos"],
        readout: Readout,
        sources: Collection[Site],
    ) -> None:
        self.folded = model.folded
        self.wiring = model.wiring
        fast = model.folded if model.is_fast else None
        self.run = fastest_rerun(model.family, fast, self.wiring.writers_at, base, readout)
        if not self.run.is_fast:
            model.check_own_pass(base, donor)
        self.positions = self._positions_that_can_change(base, donor)
        self.corrupt = self.run.adopted(model.family.activations(donor, sources))
        self.donate(self.corrupt)

    def _positions_that_can_change(self, base: Tensor, donor: Tensor) -> range:
        """A causal model is the same on both inputs until they first differ."""
        everywhere = range(base.shape[1])
        if not self.folded.causal:
            return everywhere
        first_difference = int((base != donor).any(0).byte().argmax())
        last_wanted = everywhere[self.run.readout.positions][-1]
        return everywhere[min(first_difference, last_wanted) :]

    def donate(self, activations: Activations) -> None:
        """Take patches from these activations from now on."""
        self.donated = activations
        self._settled: dict[tuple[Site, range], Tensor] = {}

    def differences(self, site: Site, positions: range, present: Tensor) -> Differences:
        """Those of the writers at a site, whose activation at these positions is now `present`."""
        change = at_positions(self.donated[site], positions) - present
        if site.layer is not None and site.name == Hook.Z:
            return self.folded.layers[site.layer].write_by_head(change)
        return change[:, None]

    def settled_differences(self, site: Site, positions: range) -> Differences:
        """Those of writers that no patch has changed, which many runs share."""
        if (site, positions) not in self._settled:
            unpatched = at_positions(self.run.known[site], positions)
            self._settled[site, positions] = self.differences(site, positions, unpatched)
        return self._settled[site, positions]

    def logits(self, weights: EdgeWeights) -> Logits:
        """One copy of the inputs for each set of weights on the edges."""
        if not _in_use(weights).any():
            return self.run.logits.expand(len(weights), -1, -1, -1)
        return _EdgePatches(self, weights).run()

    def activation(self, weights: EdgeWeights, site: Site) -> Tensor:
        """What the writers at one site give, once these edges into them are patched."""
        patches = _EdgePatches(self, weights)
        patches.run(also=[site])
        activation, held = patches.seen[site]
        return moved(activation, held, range(self.run.toks.shape[1]), self.run.known[site])


def _in_use(weights: EdgeWeights) -> Bool[Tensor, "copy writer reader"]:
    """The edges that are patched. For a gradient, all are, even those with a weight of 0."""
    return torch.ones_like(weights, dtype=torch.bool) if weights.requires_grad else weights != 0


class _EdgePatches:
    """The patches of one run, and the activations that they have seen so far."""

    def __init__(self, inputs: WiredRun, weights: EdgeWeights) -> None:
        self.inputs = inputs
        self.wiring = wiring = inputs.wiring
        self.weights = weights
        self.in_use = _in_use(weights) & wiring.possible.to(weights.device)
        used = self.in_use.any(0).cpu()
        used_readers = used.any(0).nonzero()[:, 0].tolist()

        self.sources: dict[Site, list[Site]] = {}
        """For each site with a patched reader, those of the writers that are patched into it."""
        for site in dict.fromkeys(wiring.read_at[reader] for reader in used_readers):
            writers = used[:, wiring.readers_at[site]].any(1).nonzero()[:, 0].tolist()
            self.sources[site] = list(dict.fromkeys(wiring.written_at[x] for x in writers))
        self.settled = set(wiring.written_at[: wiring.upstream[used_readers[0]]])
        """The sites of writers that come before every patched reader, and so are unchanged."""
        self.seen: dict[Site, tuple[Tensor, range]] = {}
        self._differences: dict[tuple[Site, range], Tensor] = {}

    def run(self, also: Collection[Site] = ()) -> Logits:
        """A reader is patched before any hook of the user's on it, and a writer is noted after."""
        patches = {site: partial(self._patch, site) for site in self.sources}
        notes = {site: partial(self._note, site) for site in {*self._needed(), *also}}
        return self.inputs.run(notes, len(self.weights), self.inputs.positions, early=patches)

    def _needed(self) -> set[Site]:
        """The sites whose present values the patches read."""
        needed = set()
        for site, sources in self.sources.items():
            needed |= set(sources) - self.settled
            needed |= {Hook.RESID_PRE.at(site.layer), Hook.ATTN_OUT.at(site.layer)}
        return needed

    def _note(self, site: Site, activation: Tensor, positions: range) -> None:
        kept = activation.clone() if self.inputs.run.family.may_overwrite else activation
        self.seen[site] = kept, positions

    def _present(self, site: Site, positions: range) -> Tensor:
        activation, held = self.seen[site]
        return at_positions(activation, positions, held)

    def _patch(self, site: Site, own: Tensor, positions: range) -> Tensor:
        """What the readers at a site give with their edges patched, where they gave `own`."""
        readers = self.wiring.readers_at[site]
        first = self.wiring.readers[readers.start]
        chosen = self._patched_readers(readers)
        change = self._change_of_input(site, readers.start + chosen, positions)
        if first.kind is Kind.LOGITS:
            return own + change[:, 0]

        layer = self.inputs.folded.layers[first.layer]
        stream = self._present(Hook.RESID_PRE.at(layer.index), positions)
        if first.kind is Kind.MLP and layer.mlp is not None:
            if not layer.parallel:
                stream = stream + self._present(Hook.ATTN_OUT.at(layer.index), positions)
            return self._reread(layer.mlp, own, stream, change[:, 0])

        # Each copy replaces its own `chosen` heads, and keeps the others.
        by_head = rearrange(own, "copy batch pos head d_head -> copy head batch pos d_head")
        by_head = by_head.expand(len(chosen), -1, -1, -1, -1)
        places = self._copies(), chosen
        read = partial(layer.read, first.kind, heads=chosen)
        new = by_head.index_put(
            places, self._reread(read, by_head[places], stream[:, None], change)
        )
        return rearrange(new, "copy head batch pos d_head -> copy batch pos head d_head")

    def _copies(self) -> Int[Tensor, "copy 1"]:
        return torch.arange(len(self.weights), device=self.weights.device)[:, None]

    def _patched_readers(self, readers: slice) -> Int[Tensor, "copy reader"]:
        """For each copy, which of these readers to compute again.

        Copies have equally many, so some have unpatched ones among theirs, which stay as they are.
        """
        is_patched = self.in_use[:, :, readers].any(dim=1)
        patched_first = is_patched.argsort(dim=1, descending=True, stable=True)
        return patched_first[:, : int(is_patched.sum(1).max())]

    def _change_of_input(
        self, site: Site, readers: Int[Tensor, "copy reader"], positions: range
    ) -> Float[Tensor, "copy reader batch pos d_model"]:
        shares = self.weights.mT[self._copies(), readers]
        parts = []
        for source in self.sources[site]:
            differences = self._differences_at(source, positions)
            flat = rearrange(differences, "copy writer batch pos m -> copy writer (batch pos m)")
            parts.append(shares[:, :, self.wiring.writers_at[source]] @ flat)
        return sum(parts[1:], parts[0]).view(*readers.shape, *differences.shape[2:])

    def _differences_at(self, site: Site, positions: range) -> Differences:
        if site in self.settled:
            return self.inputs.settled_differences(site, positions)
        if (site, positions) not in self._differences:
            present = self._present(site, positions)
            self._differences[site, positions] = self.inputs.differences(site, positions, present)
        return self._differences[site, positions]

    def _reread(
        self, read: Callable[[Tensor], Tensor], own: Tensor, stream: Tensor, change: Tensor
    ) -> Tensor:
        """What a reader gives once its input is changed, where it gave `own` before."""
        if self.inputs.run.is_fast:
            return read(stream + change)
        # The model rounds in its own way. Adding the difference keeps that out of the effect.
        return own + (read(stream + change) - read(stream))
