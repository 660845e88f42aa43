"""Running inputs again under many edits at once, and reusing what an edit cannot change."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.folded import Folded
from interp.circuits.readout import Part, Readout
from interp.circuits.step import (
    AFTER_MIXING,
    BEFORE_MIXING,
    run_steps,
)
from interp.circuits.trust import fast_view
from interp.errors import InputError
from interp.legacy.batching import depends_on_batch, require_rows_alike
from interp.legacy.exactness import agree, largest, largest_score
from interp.legacy.hooks import Edit, editing
from interp.legacy.inputs import as_batch
from interp.legacy.records import record_of
from interp.legacy.running import forward, rows_per_chunk, run_cached
from interp.limits import require_memory
from interp.models.pair.model import PairModel
from interp.models.pair.start import find_slots
from interp.models.transformer.versions import Model
from interp.patching.metrics import Logits, Metric
from interp.patching.resuming import REUSED, Edits, Resumed, layer_of
from interp.tasks.batch import Batch
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question

EVERYWHERE = slice(0, None)


def aligned(model: Model, clean: Any, corrupt: Any) -> tuple[Batch, Batch]:
    """Two batches that can stand in for each other, place by place."""
    if isinstance(clean, Question) and isinstance(corrupt, Question):
        if {*clean.vertices} != {*corrupt.vertices}:
            raise InputError("The clean and corrupt questions must have the same vertices.")
        size = size_of(as_batch(model, max(clean, corrupt, key=lambda q: q.size)).length)
        clean, corrupt = clean.tokens(size), corrupt.renamed(clean.ids(size)).tokens(size)
    first, second = as_batch(model, clean), as_batch(model, corrupt)
    rule = "Clean and corrupt inputs must match in number and length"
    if len(first) != len(second):
        raise InputError(f"{rule}, but there are {len(first):,} and {len(second):,}.")
    if len(unequal := (first.lengths != second.lengths).nonzero()):
        row = int(unequal[0])
        raise InputError(
            f"{rule}, but pair {row} has {int(first.lengths[row])} and {int(second.lengths[row])} "
            f"tokens: {_show(model, first, row)!r:.100} and {_show(model, second, row)!r:.100}."
        )
    if isinstance(model, PairModel) and not find_slots(first.toks).names.equal(
        find_slots(second.toks).names
    ):
        raise InputError("Each clean question and its corrupt one must have the same vertices.")
    return first, second


def _show(model: Model, batch: Batch, row: int) -> str:
    toks, task = batch.toks[row, : batch.lengths[row]], record_of(model).task
    if task is not None and not isinstance(model, PairModel):
        return task.show(toks)
    tokenizer = getattr(model, "tokenizer", None)
    return " ".join(map(str, toks.tolist())) if tokenizer is None else tokenizer.decode(toks)


class Rerun:
    """Inputs of one length, run once without edits and then as often as wanted with them.

    Given `folded`, it takes the fast pass, if that gives the model's own logits and activations on
    every one of these inputs. Otherwise it calls the model.
    """

    def __init__(
        self,
        model: Model,
        folded: Folded | None,
        toks: Int[Tensor, "batch pos"],
        readout: Readout,
        names: Collection[str],
    ) -> None:
        self.model, self.toks, self.readout = model, toks, readout
        if folded is not None:
            self.final = f"blocks.{len(folded.layers) - 1}.hook_resid_post"
            names = {*names, self.final}
        logits, own = run_cached(model, toks, names)
        self.logits = self._narrow(logits)[None]
        self.own = {name: activation[None] for name, activation in own.items()}
        """The named activations of the model's own run."""
        self.cache = self.own
        """Those of the pass that reruns go through."""
        self.folded: Folded | None = None
        if folded is not None:
            self._try_fast_pass(folded, largest(logits[:, readout.positions]))

    @cached_property
    def most_copies(self) -> int:
        """How many copies of the inputs, each with its own edits, to stack in one run."""
        if self.folded is None and depends_on_batch(self.model, self.toks):
            return 1
        columns = None if self.folded is None else len(self.unembed.raw_bias)
        return max(1, rows_per_chunk(self.model, self.toks, columns) // len(self.toks))

    def _try_fast_pass(self, folded: Folded, largest_logit: float) -> None:
        layers = range(len(folded.layers))
        names = {*self.own, *(f"blocks.{i}.{site}" for i in layers for site in REUSED)}
        final, stepped = run_steps(folded, self.toks, names)
        self.unembed = folded.unembed.columns(self.readout.columns)
        logits = self.unembed(final[None, :, self.readout.positions])

        def matches(score: float) -> bool:
            pairs = ((stepped[name], own[0]) for name, own in self.own.items())
            return agree(self.model, logits, self.logits, largest_logit, score) and all(
                agree(self.model, ours, own, score=score) for ours, own in pairs
            )

        # Very large scores magnify rounding. Finding their size takes time, so it comes second.
        if matches(score=0.0) or matches(_largest_score(folded, stepped)):
            self.folded, self.logits = folded, logits
            self.cache = {name: activation[None] for name, activation in stepped.items()}
            self.hidden = [folded.hidden(layer, self.toks) for layer in layers]

    def donated_by(self, other: "Rerun") -> dict[str, Tensor]:
        """Another run's own activations, ready to be patched into this one.

        The fast pass rounds differently from the model. So it is given the difference between the
        model's two runs, which is exactly zero wherever the inputs lead to the same activation.
        """
        if self.folded is None:
            return other.own
        return {name: (x - self.own[name]).add_(self.cache[name]) for name, x in other.own.items()}

    @property
    def skips_earlier_positions(self) -> bool:
        """Whether a rerun can start at the first position that is edited."""
        return self.folded is not None and self.folded.causal

    def __call__(
        self, edits: Edits, copies: int = 1, span: slice = EVERYWHERE, early: Edits | None = None
    ) -> Logits:
        """Narrowed logits. `early` edits act before the user's hooks, and `edits` after them.

        Edits see only the positions in `span`. Only edits of one layer may stop short of the end.
        """
        if self.folded is None:
            return self._through_model(edits, copies, early or {})
        resumed = Resumed(self.folded, self.cache, self.hidden, (early or {}, edits), span)
        final = resumed.run(self._shown(span.start))
        return self._unembedded(final, span.start).expand(copies, -1, -1, -1)

    def from_final(self, edit: Callable[[Tensor], Tensor], span: slice) -> Logits:
        """The logits when only the finished stream is edited, which needs no block."""
        final = edit(self.cache[self.final][:, :, span])
        return self._unembedded(final[:, :, self._shown(span.start)], span.start)

    def _shown(self, start: int) -> slice:
        """The positions whose logits are wanted, counted from `start`."""
        wanted = range(self.toks.shape[1])[self.readout.positions]
        return slice(max(0, wanted.start - start), max(0, wanted.stop - start))

    def _unembedded(self, final: Tensor, start: int) -> Logits:
        """The logits of the shown positions, after those of any wanted ones before `start`."""
        logits, unchanged = self.unembed(final), start - (self.readout.position or 0)
        if unchanged <= 0:
            return logits
        return torch.cat([self.logits[:, :, :unchanged].expand(len(logits), -1, -1, -1), logits], 2)

    def _through_model(self, edits: Edits, copies: int, early: Edits) -> Logits:
        def stacked(edit: Edit, x: Tensor) -> Tensor | None:
            new = edit(x.unflatten(0, (copies, -1)))
            return None if new is None else new.flatten(0, 1)

        before, after = ({k: partial(stacked, e) for k, e in x.items()} for x in (early, edits))
        with editing(self.model, before, first=True), editing(self.model, after):
            logits = forward(self.model, self.toks.repeat(copies, 1))
        return self._narrow(logits).unflatten(0, (copies, -1))

    def _narrow(self, logits: Tensor) -> Tensor:
        if logits.ndim == 2:  # A pair model answers once.
            logits = logits[:, None].expand(-1, self.toks.shape[1], -1)
        return self.readout.narrow(logits)


def _largest_score(folded: Folded, cache: Mapping[str, Tensor]) -> float:
    scores = []
    for index, layer in enumerate(folded.layers):
        q, k = (cache[f"blocks.{index}.attn.hook_{side}"] for side in "qk")
        scores.append(largest_score(q, k, layer.attention_scale))
    return max(scores)


def view_for(model: Model, length: int, names: Collection[str]) -> Folded | None:
    """Folded weights, if the fast pass is allowed for the model and offers all these hooks."""
    offered = all(
        layer_of(name) >= 0 and name.split(".", 2)[2] in BEFORE_MIXING + AFTER_MIXING
        for name in names
    )
    return fast_view(model, length) if offered else None


def chunks_of(model: Model, metric: Metric) -> list[list[Part]]:
    """The inputs a few at a time. A user's own metric sees them all at once."""

    def most_rows(toks: Tensor) -> int:
        return max(1, rows_per_chunk(model, toks) // 4)

    batch = metric.request.batch
    if metric.custom is not None:
        need = 2**26 * len(batch) / most_rows(batch.toks)
        remedy = "Pass fewer inputs, or a named metric."
        require_memory("A run for your own metric", need, remedy, batch.toks.device)
    parts = list(metric.request.parts(most_rows if metric.custom is None else len))
    if len(parts) > 1:
        require_rows_alike(model, parts[0].toks)
    return [[part] for part in parts] if metric.custom is None else [parts]


def gradients(value: Float[Tensor, " copy"], weights: list[Tensor], metric: Metric) -> list[Tensor]:
    if not value.requires_grad or (metric.name == "kl" and metric.custom is None):
        raise InputError(
            f"The metric {metric.name} has no useful gradient. Try margin or a target."
        )
    return list(torch.autograd.grad(value.sum(), weights))
