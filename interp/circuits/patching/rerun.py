"""Running inputs again under many edits at once, and reusing what an edit cannot change."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.folded import Folded
from interp.circuits.patching.metrics import Logits, Metric
from interp.circuits.step import (
    AFTER_MIXING,
    BEFORE_MIXING,
    block_step,
    embed,
    fast_view,
    finish_step,
)
from interp.errors import InputError
from interp.limits import require_memory
from interp.models.masks import hidden_keys
from interp.models.pair_model import PairModel
from interp.models.pair_start import find_slots
from interp.models.running import (
    Edit,
    as_tokens,
    editing,
    recorders,
    require_numbers,
    rows_per_chunk,
)
from interp.models.transformer import Model
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question

Edits = Mapping[str, Edit]
"""Edits of activations [copy, batch, ...], whose first axis is 1 until the copies differ."""


def layer_of(name: str) -> int:
    """The block that a hook is in, or -1."""
    return int(match[1]) if (match := re.match(r"blocks\.(\d+)\.", name)) else -1


def aligned(model: Model, clean: Any, corrupt: Any) -> tuple[Tensor, Tensor]:
    """Two batches that can stand in for each other, place by place."""
    if isinstance(clean, Question) and isinstance(corrupt, Question):
        if {*clean.vertices} != {*corrupt.vertices}:
            raise InputError("The clean and corrupt questions must have the same vertices.")
        size = size_of(as_tokens(model, max(clean, corrupt, key=lambda q: q.size)).shape[1])
        clean, corrupt = clean.tokens(size), corrupt.renamed(clean.ids(size)).tokens(size)
    clean, corrupt = as_tokens(model, clean), as_tokens(model, corrupt)
    if clean.shape != corrupt.shape:
        raise InputError(
            f"Clean and corrupt inputs must match in number and length, but are "
            f"{list(clean.shape)} and {list(corrupt.shape)}."
        )
    if isinstance(model, PairModel) and not find_slots(clean).names.equal(
        find_slots(corrupt).names
    ):
        raise InputError("Each clean question and its corrupt one must have the same vertices.")
    return clean, corrupt


class Rerun:
    """One chunk of inputs. With `folded` it steps through blocks; without, it calls the model."""

    def __init__(
        self, model: Model, folded: Folded | None, toks: Int[Tensor, "batch pos"], metric: Metric
    ) -> None:
        self.model, self.folded, self.toks, self.readout = model, folded, toks, metric.readout
        self.cache: dict[str, Tensor] = {}
        self.most_copies = max(1, rows_per_chunk(model, toks) // len(toks))
        if folded is not None:
            self.unembed = folded.unembed.columns(self.readout.columns)
            self.hidden = [
                hidden_keys(folded.masks, index, toks, folded.causal)
                for index in range(len(folded.layers))
            ]

    def record(self, names: Collection[str]) -> "Rerun":
        """Run once without edits, keeping the logits and these activations."""
        if self.folded is not None:
            parts = ("hook_resid_pre", "attn.hook_k", "attn.hook_v", "attn.hook_z")
            names = [*names, *(f"blocks.{i}.{p}" for i in range(len(self.hidden)) for p in parts)]
            self.final = f"blocks.{len(self.hidden) - 1}.hook_resid_post"
            names.append(self.final)
            self.cache["blocks.0.hook_resid_pre"] = embed(
                self.folded, self.toks, slice(self.toks.shape[1])
            )[None]
        self.logits = require_numbers(self(recorders(names, self.cache)))
        return self

    def window(self, position: int) -> int:
        """Where a rerun can start if nothing before `position` is edited. Edits see the rest."""
        return position if self.folded is not None and self.folded.causal else 0

    def __call__(
        self, edits: Edits, copies: int = 1, start: int = 0, early: Edits | None = None
    ) -> Logits:
        """Narrowed logits. `early` edits act before the user's hooks, and `edits` after them."""
        if self.folded is None:
            return self._through_model(edits, copies, early or {})
        wanted = range(self.toks.shape[1])[self.readout.positions]
        shown = slice(max(0, wanted.start - start), max(0, wanted.stop - start))
        final = self._through_steps(self.folded, (early or {}, edits), start, shown)
        new = self.unembed(final).expand(copies, -1, -1, -1)
        if start <= wanted.start:
            return new
        return torch.cat(
            [self.logits[:, :, : start - wanted.start].expand(copies, -1, -1, -1), new], 2
        )

    def from_final(self, edit: Callable[[Tensor], Tensor]) -> Logits:
        """The logits when only the finished stream is edited, which needs no block."""
        return self.unembed(edit(self.cache[self.final])[:, :, self.readout.positions])

    def _through_steps(
        self, folded: Folded, stages: Sequence[Edits], start: int, shown: slice
    ) -> Float[Tensor, "copy batch shown d_model"]:
        def hook(layer: int, site: str, x: Tensor) -> Tensor:
            for stage in stages:
                if (edit := stage.get(f"blocks.{layer}.{site}")) and (new := edit(x)) is not None:
                    x = new
            return x

        def edited(layer: int, sites: Sequence[str]) -> bool:
            return any(f"blocks.{layer}.{site}" in stage for stage in stages for site in sites)

        def known(layer: int, site: str, positions: slice) -> Tensor:
            return self.cache[f"blocks.{layer}.{site}"][:, :, positions]

        first = min(layer_of(name) for stage in stages for name in stage)
        resid, before = known(first, "hook_resid_pre", slice(start, None)), slice(start)
        for index, layer in list(enumerate(folded.layers))[first:]:
            here, past = partial(hook, index), None
            if index == first and not edited(index, BEFORE_MIXING):
                z = here("attn.hook_z", known(index, "attn.hook_z", slice(start, None)))
                resid = finish_step(layer, resid, z.flatten(-2), here)
                continue
            if start:
                past = known(index, "attn.hook_k", before), known(index, "attn.hook_v", before)
            hidden = self.hidden[index][:, :, start:]
            if layer is folded.layers[-1] and not edited(index, AFTER_MIXING):
                return block_step(layer, resid, hidden, past, here, shown)[0]
            resid = block_step(layer, resid, hidden, past, here)[0]
        return resid[:, :, shown]

    def _through_model(self, edits: Edits, copies: int, early: Edits) -> Logits:
        def stacked(edit: Edit, x: Tensor) -> Tensor | None:
            new = edit(x.unflatten(0, (copies, -1)))
            return None if new is None else new.flatten(0, 1)

        before, after = ({k: partial(stacked, e) for k, e in x.items()} for x in (early, edits))
        with editing(self.model, before, first=True), editing(self.model, after):
            logits = self.model(self.toks.repeat(copies, 1))
        if logits.ndim == 2:
            logits = logits[:, None].expand(-1, self.toks.shape[1], -1)
        return self.readout.narrow(logits).unflatten(0, (copies, -1))


def view_for(model: Model, toks: Tensor, names: Collection[str]) -> Folded | None:
    """Folded weights, if block steps reproduce the model and offer all these hooks."""
    offered = all(
        layer_of(name) >= 0 and name.split(".", 2)[2] in BEFORE_MIXING + AFTER_MIXING
        for name in names
    )
    return fast_view(model, toks) if offered and not isinstance(model, PairModel) else None


def row_chunks(model: Model, toks: Tensor, metric: Metric) -> Iterator[slice]:
    """A user's own metric sees all rows at once."""
    step = max(1, rows_per_chunk(model, toks) // 4)
    if metric.custom is not None:
        need = 2**26 * len(toks) / step
        require_memory("A run for your own metric", need, "Pass fewer inputs, or a named metric.")
        step = len(toks)
    return (slice(first, first + step) for first in range(0, len(toks), step))


def gradient(value: Float[Tensor, " copy"], weights: Tensor, metric: Metric) -> Tensor:
    if not value.requires_grad or metric.name == "kl":
        raise InputError(
            f"The metric {metric.name} has no useful gradient. Try margin or a target."
        )
    return torch.autograd.grad(value.sum(), weights)[0]
