"""The fast pass resumed at an edit, with everything that the edit cannot change taken as known."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.folded import Folded
from interp.circuits.step import (
    AFTER_HEADS,
    AFTER_MIXING,
    BEFORE_MIXING,
    QKV,
    attend,
    finish_step,
    project,
)
from interp.legacy.hooks import Edit

Edits = Mapping[str, Edit]
"""Edits of activations [copy, batch, ...], whose first axis is 1 until the copies differ."""

REUSED = (*BEFORE_MIXING, "attn.hook_rot_k", "attn.hook_z")
"""What must be known of each layer, so that a run can be resumed anywhere."""


def layer_of(name: str) -> int:
    """The block that a hook is in, or -1."""
    return int(match[1]) if (match := re.match(r"blocks\.(\d+)\.", name)) else -1


class Resumed:
    """One run under some edits. It saves work in three ways.

    Layers before the first edit, and positions before `span`, are not run. Until attention spreads
    the change, only the positions in `span` are. And the last layer works out only the positions
    whose logits are wanted.
    """

    def __init__(
        self,
        folded: Folded,
        known: Mapping[str, Tensor],
        hidden: Sequence[Tensor],
        stages: Sequence[Edits],
        span: slice,
    ) -> None:
        self.folded, self.known, self.hidden, self.stages = folded, known, hidden, stages
        self.span = span
        """The positions that the stream in hand holds."""

    def run(self, shown: slice) -> Float[Tensor, "copy batch shown d_model"]:
        """The stream after the last layer, at `shown`, which counts from the start of the span."""
        layers = self.folded.layers
        first = min(layer_of(name) for stage in self.stages for name in stage)
        resid = unedited = self._known(first, "hook_resid_pre", self.span)
        for index, layer in list(enumerate(layers))[first:]:
            is_last, edit = layer is layers[-1], partial(self._edit, index)
            resid = edit("hook_resid_pre", resid)
            if resid is unedited and not self._has_edit(index, QKV):
                z = self._known(index, "attn.hook_z", self.span)  # No edit has come before it.
            else:
                qkv = self._queries_keys_values(index, None if resid is unedited else resid)
                resid = self._to_end(index, "hook_resid_pre", resid)
                self.span = slice(self.span.start, None)  # Attention now spreads the change.
                if is_last and not self._has_edit(index, AFTER_MIXING):
                    return finish_step(layer, resid[:, :, shown], self._attend(index, qkv, shown))
                z = self._attend(index, qkv, slice(None))
            z = edit("attn.hook_z", z)
            if is_last and self.span.stop is None and not self._has_edit(index, AFTER_HEADS):
                return finish_step(layer, resid[:, :, shown], z[:, :, shown])
            resid = finish_step(layer, resid, z, edit)
        return self._to_end(len(layers) - 1, "hook_resid_post", resid)[:, :, shown]

    def _queries_keys_values(self, layer: int, changed_stream: Tensor | None) -> list[Tensor]:
        """With their edits, at every position from the start of the span."""
        if changed_stream is None:
            made = tuple(self._known(layer, site, self.span) for site in QKV)
        else:
            made = project(self.folded.layers[layer], changed_stream)
        edited = [self._edit(layer, site, x) for site, x in zip(QKV, made, strict=True)]
        return [self._to_end(layer, site, x) for site, x in zip(QKV, edited, strict=True)]

    def _known(self, layer: int, site: str, positions: slice) -> Tensor:
        return self.known[f"blocks.{layer}.{site}"][:, :, positions]

    def _has_edit(self, layer: int, sites: Sequence[str]) -> bool:
        return any(f"blocks.{layer}.{site}" in stage for stage in self.stages for site in sites)

    def _edit(self, layer: int, site: str, activation: Tensor) -> Tensor:
        for stage in self.stages:
            edit = stage.get(f"blocks.{layer}.{site}")
            if edit is not None and (new := edit(activation)) is not None:
                activation = new
        return activation

    def _to_end(self, layer: int, site: str, changed: Tensor) -> Tensor:
        """An activation on the span, followed by its known value at each later position."""
        if self.span.stop is None:
            return changed
        later = self._known(layer, site, slice(self.span.stop, None))
        return torch.cat([changed, later.expand(len(changed), *later.shape[1:])], 2)

    def _attend(self, layer: int, qkv: Sequence[Tensor], wanted: slice) -> Tensor:
        earlier, past = slice(self.span.start), None
        if self.span.start:
            keys = self._known(layer, "attn.hook_rot_k", earlier)
            past = keys, self._known(layer, "attn.hook_v", earlier)
        hidden = self.hidden[layer][:, :, self.span.start :]
        return attend(self.folded.layers[layer], qkv, hidden, past, wanted=wanted)[0]
