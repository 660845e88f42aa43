"""The forward pass resumed at a patch. All that the patch cannot change is taken from a first pass.

That saves work in three ways. Say that `z` is patched in layer 0, at position 7 of 20:

- Nothing before the patch is computed. That `z` is known.
- Only the positions that the patch has reached are computed. That is position 7 alone, until the
  attention of layer 1 spreads the change to positions 7 to 19.
- If the logits are wanted at one position, the last layer finishes that position alone.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from interp.models.reruns import Patches, at_positions
from interp.models.transformer.attention import attention_patterns, mix_values
from interp.models.transformer.folded import Layer
from interp.models.transformer.forward import Pass, Stream
from interp.models.transformer.sites import SIDE_HOOKS, Hook
from interp.sites import Site


class ResumedPass(Pass):
    """It has two pieces of state, which move on as it goes.

    Attributes:
        positions: Those that the stream in hand holds. At the others, it is as in the first pass.
        is_changed: Whether any patch has acted yet. Until then, activations are looked up.

    Args:
        first: A pass without patches, which has kept every activation.
        stages: The patches. Where two stages patch one site, they act in this order.
        positions: The only ones that the patches change.
        last_position: The one position that the last layer has to finish, if not all.
    """

    def __init__(
        self, first: Pass, stages: Sequence[Patches], positions: range, last_position: int | None
    ) -> None:
        super().__init__(first.folded, first.penalties)
        self.known = first.kept
        self.stages = stages
        self.last_position = last_position
        self.positions = positions
        self.is_changed = False

    def run(self) -> Stream:
        """The stream after the last layer, at `positions` as they are by then."""
        first_layer = min(site.layer or 0 for patches in self.stages for site in patches)
        return self.stream_after(self._known(Hook.RESID_PRE.at(first_layer)), first_layer)

    def visit(self, site: Site, activation: Tensor) -> Tensor:
        for patches in self.stages:
            patched = patches[site](activation, self.positions) if site in patches else None
            if patched is not None:
                activation = patched
                self.is_changed = True
        return activation

    def step(self, site: Site, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return self.visit(site, compute(x) if self.is_changed else self._known(site))

    def heads(self, layer: Layer, resid: Stream) -> tuple[Stream, Tensor]:
        held = self.positions
        sites = [hook.at(layer.index) for hook in SIDE_HOOKS.values()]
        if self.is_changed:
            z = self._attend(layer, *self.project(layer, resid))
        elif any(site in patches for patches in self.stages for site in sites):
            z = self._attend(layer, *map(self._known, sites))
        else:
            self.positions = self._needed(layer, held)
            z = self._known(Hook.Z.at(layer.index))
        return moved(resid, held, self.positions, self.known[Hook.RESID_PRE.at(layer.index)]), z

    def _attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`z` at every query that can see a position in hand. Those become the `positions`."""
        held = self.positions
        queries, keys = self._queries_and_keys(layer)

        k = layer.rotate(self.visit(Hook.K.at(layer.index), k), held.start)
        k = moved(k, held, keys, self.known[Hook.ROTATED_K.at(layer.index)])
        v = self.visit(Hook.V.at(layer.index), v)
        v = moved(v, held, keys, self.known[Hook.V.at(layer.index)])

        self.positions = queries
        q = moved(q, held, queries, self.known[Hook.Q.at(layer.index)])
        q = layer.rotate(self.visit(Hook.Q.at(layer.index), q), queries.start)
        penalty = self.penalties[layer.index][:, queries.start : queries.stop, : keys.stop]
        return mix_values(attention_patterns(layer, q, k, penalty), v)

    def _queries_and_keys(self, layer: Layer) -> tuple[range, range]:
        """The positions that can see one that is in hand, and all the positions that they see."""
        length = self.penalties[layer.index].shape[-1]
        if not self.folded.causal:
            return self._needed(layer, range(length)), range(length)
        queries = self._needed(layer, range(self.positions.start, length))
        return queries, range(queries.stop)

    def _needed(self, layer: Layer, reached: range) -> range:
        """After the last layer's attention, no position affects another."""
        if self.last_position is not None and layer is self.folded.layers[-1]:
            return range(self.last_position, self.last_position + 1)
        return reached

    def _known(self, site: Site) -> Tensor:
        return at_positions(self.known[site], self.positions)


def moved(new: Tensor, held: range, wanted: range, known: Tensor) -> Tensor:
    """An activation at the `wanted` positions: `new` where it `held` them, and else `known`."""
    if held == wanted:
        return new
    overlap = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
    if not overlap:
        return at_positions(known, wanted)
    middle = at_positions(new, overlap, held)
    if overlap == wanted:
        return middle
    before = at_positions(known, range(wanted.start, overlap.start))
    after = at_positions(known, range(overlap.stop, wanted.stop))
    parts = [part.expand(len(new), *part.shape[1:]) for part in (before, middle, after)]
    return torch.cat([part for part in parts if part.numel()], dim=2)
