"""The forward pass on folded weights: the fast pass behind attribution, patching and verification.

`forward` runs it from the tokens. `reruns` resumes it at a patch, and takes all that the patch
cannot change from an earlier run. That saves work in three ways:

- Nothing before the first patch is computed.
- Only the positions that a patch has reached are. Attention spreads it to the later ones.
- If the logits are wanted at one position, the last layer finishes that position alone.

`trust` decides when the pass may stand in for the model.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.family import Run
from interp.models.hooks import Activations
from interp.models.reruns import Patches, at_positions
from interp.models.transformer.attention import attention_patterns, mix_values, stack_heads
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.norms import Norm, normalise_with_scale
from interp.models.transformer.sites import FINAL_SCALE, SIDE_HOOKS, Hook
from interp.sites import Site

Stream = Float[Tensor, "_copy batch _pos d_model"]
"""Every activation has these first three axes. There is one copy until patches make them differ."""


def forward(folded: Folded, toks: Int[Tensor, "batch pos"], sites: Collection[Site] = ()) -> Run:
    """The logits, and the activations at `sites` under TransformerLens's names and shapes."""
    whole = Pass.from_tokens(folded, toks, keep=sites)
    final = whole.stream_after(folded.embed(toks)[None])
    logits = folded.unembed.after_norm(whole.normalised(FINAL_SCALE, folded.unembed.norm, final))
    return Run(logits[0], {site: x[0] for site, x in whole.kept.items()})


@dataclass
class Pass:
    """One trip through the layers."""

    folded: Folded
    penalties: Sequence[Tensor]
    """Each layer's attention mask, from `Folded.penalty`."""
    positions: range
    """Those that the stream in hand holds. At the others, it is as in the `known` run."""
    keep: Collection[Site] = ()
    kept: Activations = field(default_factory=dict)

    # For a pass that is resumed
    known: Activations = field(default_factory=dict)
    stages: Sequence[Patches] = ()
    """Where two of these patch one site, they act in this order."""
    last_position: int | None = None
    """The one position that the last layer has to finish, if not all."""
    is_new: bool = True
    """Whether the stream in hand can differ from the known one. It does from the first patch on."""

    @classmethod
    def from_tokens(
        cls, folded: Folded, toks: Int[Tensor, "batch pos"], keep: Collection[Site]
    ) -> "Pass":
        """A pass over every position, with nothing known."""
        penalties = [folded.penalty(layer.index, toks) for layer in folded.layers]
        return cls(folded, penalties, range(toks.shape[1]), frozenset(keep))

    def stream_after(self, resid: Stream, first_layer: int = 0) -> Stream:
        """From the stream before one layer to that after the last, at `positions`."""
        for layer in self.folded.layers[first_layer:]:
            resid = self._block(layer, resid)
        return resid

    def _block(self, layer: Layer, resid: Stream) -> Stream:
        before = Hook.RESID_PRE.at(layer.index)
        resid = self._visit(before, resid)
        held = self.positions

        z = self._visit(Hook.Z.at(layer.index), self._heads(layer, resid))
        resid = self._moved(before, resid, held, self.positions)
        out = resid + self._step(Hook.ATTN_OUT.at(layer.index), layer.write, z)

        if layer.mlp is not None:
            mlp_in = resid if layer.parallel else out
            out = out + self._step(Hook.MLP_OUT.at(layer.index), layer.mlp, mlp_in)
        return self._visit(Hook.RESID_POST.at(layer.index), out)

    def _heads(self, layer: Layer, resid: Stream) -> Tensor:
        """Each head's `z`. This moves `positions` on to those that attention has reached."""
        q_site, k_site, v_site = sites = [hook.at(layer.index) for hook in SIDE_HOOKS.values()]
        if self.is_new:
            q, k, v = layer.project(self.normalised(Hook.SCALE.at(layer.index), layer.norm, resid))
        elif any(site in patches for patches in self.stages for site in sites):
            q, k, v = map(self._known, sites)
        else:
            self.positions = self._needed(layer, self.positions)
            return self._known(Hook.Z.at(layer.index))

        held = self.positions
        queries, keys = self._queries_and_keys(layer)
        rotated = Hook.ROTATED_K.at(layer.index)
        k = self._visit(rotated, layer.rotate(self._visit(k_site, k), held.start))
        k = self._moved(rotated, k, held, keys)
        v = self._moved(v_site, self._visit(v_site, v), held, keys)

        self.positions = queries
        q = self._visit(q_site, self._moved(q_site, q, held, queries))
        penalty = self.penalties[layer.index][:, queries.start : queries.stop, : keys.stop]
        patterns = attention_patterns(layer, layer.rotate(q, queries.start), k, penalty)
        if (site := Hook.PATTERN.at(layer.index)) in self.keep:
            self.kept[site] = stack_heads(patterns)
        return mix_values(patterns, v)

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

    def normalised(self, site: Site, norm: Norm | None, resid: Stream) -> Stream:
        """The stream after a norm, whose scale is shown at `site`."""
        if norm is None:
            return resid
        normalised, scale = normalise_with_scale(norm, resid)
        self._visit(site, scale)
        return normalised

    def _step(self, site: Site, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The activation at a site, which is computed from `x` only if it can have changed."""
        return self._visit(site, compute(x) if self.is_new else self._known(site))

    def _visit(self, site: Site, activation: Tensor) -> Tensor:
        """Apply any patches at a site, and keep the result if it was asked for."""
        for patches in self.stages:
            patched = patches[site](activation, self.positions) if site in patches else None
            if patched is not None:
                activation = patched
                self.is_new = True
        if site in self.keep:
            self.kept[site] = activation
        return activation

    def _known(self, site: Site) -> Tensor:
        return at_positions(self.known[site], self.positions)

    def _moved(self, site: Site, activation: Tensor, held: range, wanted: range) -> Tensor:
        return activation if held == wanted else moved(activation, held, wanted, self.known[site])


def moved(new: Tensor, held: range, wanted: range, known: Tensor) -> Tensor:
    """An activation at the `wanted` positions: `new` where that has them, and otherwise `known`."""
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
