"""A head's attention: the patterns themselves, and its scores split by path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.folded import Folded, Layer
from interp.circuits.paths import (
    Node,
    Path,
    heads_of,
    label_of,
    list_paths,
    parse_head,
    require_heads,
)
from interp.circuits.pieces import SCORING, THROUGH_HEADS, checked_fold, repeat_shared
from interp.circuits.trace import Trace, nodes_of
from interp.circuits.trust import runner
from interp.legacy.exactness import largest_score, require_agreement, require_sum
from interp.legacy.hooks import editing, hooked_sites, recorders
from interp.legacy.inputs import as_batch
from interp.legacy.records import on_task
from interp.legacy.running import rows_per_chunk, run_cached
from interp.legacy.vocabulary import Vocabulary
from interp.limits import chunk_rows, require_memory
from interp.models.transformer.versions import Model, is_bridge
from interp.results import Labelled
from interp.tasks.base import Task


@dataclass(frozen=True, repr=False, eq=False)
class Patterns(Labelled):
    """`values[head, batch, query, key]`, which is 0 past the end of a shorter input."""

    str_toks: list[list[str]]
    causal: bool


def attention_patterns(
    model: Model, toks: Any, *, info_weighted: bool = False, task: Task | str | None = None
) -> Patterns:
    """Every head's attention.

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        info_weighted: Whether each key also counts by how much it would write: by ‖v W_O‖ there,
            over the largest such norm for that head and input.
        task: Reads text. Default: the model's own.
    """
    with on_task(model, task):
        batch = as_batch(model, toks)
        words = Vocabulary(model, batch.toks).words_of(batch)
    title = "Info-weighted attention" if info_weighted else "Attention"
    folded = checked_fold(model, title, THROUGH_HEADS if info_weighted else (), batch.length)
    require_heads(folded)
    heads, square = heads_of(folded), (batch.length, batch.length)
    size = folded.W_E.itemsize * len(heads) * len(batch) * batch.length**2
    require_memory("The patterns", size, "Pass fewer sequences.", batch.toks.device)

    values = folded.W_E.new_zeros(len(folded.layers), folded.n_heads, len(batch), *square)
    sites = ("pattern", "v") if info_weighted else ("pattern",)
    names = [f"blocks.{i}.attn.hook_{site}" for i in range(len(values)) for site in sites]
    run = runner(model, folded, batch)
    for chunk in batch.chunks(lambda some: rows_per_chunk(model, some)):
        cache = run(chunk.toks, names)[1]
        for index, layer in enumerate(folded.layers):
            pattern = cache[f"blocks.{index}.attn.hook_pattern"]
            if info_weighted:
                pattern = pattern * _relative_writes(layer, cache[f"blocks.{index}.attn.hook_v"])
            by_head = pattern.transpose(0, 1).to(values)
            values[index][:, chunk.rows, : chunk.length, : chunk.length] = by_head
    axes: dict[str, Any] = {"head": [*map(str, heads)], "batch": range(len(batch))}
    axes |= {"query": range(batch.length), "key": range(batch.length)}
    return Patterns(title, values.flatten(0, 1), axes, words, folded.causal)


def _relative_writes(
    layer: Layer, v: Float[Tensor, "batch key _head d_head"]
) -> Float[Tensor, "batch head 1 key"]:
    v = rearrange(repeat_shared(v, layer), "batch key head d_head -> batch head key d_head")
    size = (v @ (layer.W_O @ layer.W_O.mT) * v).sum(-1).clamp(min=0).sqrt()
    return (size / size.amax(-1, keepdim=True)).nan_to_num()[:, :, None]


def queries_that_matter(
    folded: Folded, task: Task | None, toks: Int[Tensor, "batch pos"], layer: int
) -> Bool[Tensor, "batch pos"]:
    """The positions at which a layer's attention can reach an answer that the task scores.

    In the last layer those are the scored ones. Before it, they are all that a scored one can see.
    """
    everywhere = torch.ones_like(toks, dtype=torch.bool)
    if task is None or task.labelling_fault(toks.cpu()):
        return everywhere
    scored = task.scored(toks.cpu()).to(toks.device)
    if layer == len(folded.layers) - 1:
        return scored
    if folded.causal:
        return scored.flip(1).cummax(1).values.flip(1)
    return everywhere & scored.any(1, keepdim=True)


def visible_keys(
    model: Model, folded: Folded, toks: Int[Tensor, "batch pos"]
) -> list[Bool[Tensor, "batch head pos pos"]]:
    """For each layer, the keys that each query can see.

    A hook or a bridge may hide keys that no config speaks of, so then they are measured: with its
    queries at zero, a head attends to every key that it can see.
    """
    layers = range(len(folded.layers))
    if not (is_bridge(model) or hooked_sites(model)):
        shape = len(toks), folded.n_heads, -1, -1
        return [~folded.hidden(layer, toks).expand(shape) for layer in layers]
    with editing(model, {f"blocks.{layer}.attn.hook_q": torch.zeros_like for layer in layers}):
        return [pattern > 0 for pattern in _patterns_before_hooks(model, toks, layers)]


def _patterns_before_hooks(
    model: Model, toks: Int[Tensor, "batch pos"], layers: Sequence[int]
) -> list[Float[Tensor, "batch head pos pos"]]:
    """Straight from the softmax, before any hook of the user's on them."""
    names, cache = [f"blocks.{layer}.attn.hook_pattern" for layer in layers], dict[str, Tensor]()
    with editing(model, recorders(names, cache, copy=True), first=True):
        run_cached(model, toks, ())
    return [cache[name] for name in names]


@dataclass(frozen=True, repr=False, eq=False)
class ScoreAttribution(Labelled):
    """`values[query_path, key_path, batch, query, key]`, which is 0 where a key is hidden."""

    visible: Bool[Tensor, "batch query key"]
    counted: Bool[Tensor, "batch query"]
    """The queries that `strength` is over: those that can reach an answer, if there is a task."""

    def __getitem__(self, paths: Any) -> Tensor:
        """The scores of one (query path, key path), or of one query path."""
        if isinstance(paths, tuple):
            return self.at(query_path=paths[0], key_path=paths[1])
        return self.at(query_path=paths)

    def strength(self) -> Labelled:
        """How much each pair of paths moves scores between keys, which is all that softmax sees."""
        keys = self.visible & self.counted[..., None]
        count = keys.sum(-1, keepdim=True)
        divisor = count.clamp(min=1)
        spread = [
            ((row - row.sum(-1, keepdim=True) / divisor) * keys).square().sum((1, 2, 3))
            for row in self.values
        ]
        axes = {axis: self.axes[axis] for axis in ("query_path", "key_path")}
        rms = (torch.stack(spread) / count.sum()).sqrt()
        return Labelled(f"{self.title}: spread between keys", rms, axes)

    def preview(self) -> pd.DataFrame:
        return self.strength().preview()

    def measures(self) -> dict[str, float]:
        return self.strength().measures()


def attention_by_path(
    model: Model,
    toks: Any,
    head: str,
    *,
    max_length: int | None = None,
    task: Task | str | None = None,
) -> ScoreAttribution:
    """Split a head's attention scores exactly by the paths into its query and into its key.

    >>> import interp
    >>> scores = attention_by_path(interp.load_model("first-unique"), "?abac", "1.2")
    >>> scores["direct", "0.1"].shape
    torch.Size([1, 5, 5])

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        head: Such as "1.2", for head 2 of layer 1.
        max_length: Keep only the paths through at most this many heads. The rest is `remainder`.
        task: Reads text. Default: the model's own.
    """
    with on_task(model, task) as chosen:
        batch = as_batch(model, toks)
    pieces = (*SCORING, *THROUGH_HEADS)
    folded = checked_fold(model, "Splitting attention scores", pieces, batch.length)
    node = parse_head(folded, head)
    paths = list_paths(nodes_of(model, folded, node.layer), max_length)
    labels = [label_of(path) for path in paths]
    labels += ["bias"] if max_length is None else ["remainder", "bias"]
    one_input = (len(labels) * batch.length) ** 2
    require_memory(
        f"Scores for {len(labels) ** 2:,} pairs of paths",
        (len(batch) + 2) * one_input * folded.W_E.itemsize,
        "Pass max_length= or fewer sequences.",
        batch.toks.device,
    )

    values = folded.W_E.new_zeros(len(labels), len(labels), len(batch), batch.length, batch.length)
    visible = torch.zeros_like(values[0, 0], dtype=torch.bool)
    counted = torch.zeros_like(batch.real)
    site, run = f"blocks.{node.layer}.attn", runner(model, folded, batch)
    for chunk in batch.chunks(lambda x: min(rows_per_chunk(model, x), chunk_rows(one_input))):
        trace = Trace(model, folded, run, chunk.toks, [f"{site}.hook_q", f"{site}.hook_k"])
        q, k = (_side_by_path(model, trace, node, side, paths, len(labels)) for side in "qk")
        seen = visible_keys(model, folded, chunk.toks)[node.layer][:, node.unit]
        scale = folded.layers[node.layer].attention_scale
        scores = torch.einsum("bqid,bkjd->ijbqk", q / scale, k).masked_fill_(~seen, 0)

        total = scores.sum((0, 1))
        pattern = total.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
        own = trace.cache[f"{site}.hook_pattern"][:, node.unit]
        if hooked_sites(model):
            own = _patterns_before_hooks(model, chunk.toks, [node.layer])[0][:, node.unit]
        size = largest_score(q.abs().sum(2), k.abs().sum(2), scale)
        require_agreement(model, f"The attention of {node}", pattern, own, score=size)
        values[:, :, chunk.rows, : chunk.length, : chunk.length] = scores
        visible[chunk.rows, : chunk.length, : chunk.length] = seen
        counted[chunk.rows, : chunk.length] = queries_that_matter(
            folded, chosen, chunk.toks, node.layer
        )
    axes: dict[str, Any] = {"query_path": labels, "key_path": labels, "batch": range(len(batch))}
    axes |= {"query": range(batch.length), "key": range(batch.length)}
    counted = counted if counted.any() else batch.real
    return ScoreAttribution(f"Scores of head {node} by path", values, axes, visible, counted)


def _side_by_path(
    model: Model, trace: Trace, head: Node, side: str, paths: list[Path], n_terms: int
) -> Float[Tensor, "batch pos term d_head"]:
    """A head's query or key split by path, checked against the model's own and then rotated."""
    layer = trace.folded.layers[head.layer]
    unit = head.unit if side == "q" else layer.key_head_of(head.unit)
    reader = layer.sides[side].head(unit)
    terms = trace.split(head.layer, reader.W, paths) / trace.scales[head.layer]
    terms[n_terms - 1] = terms[-1] + reader.b  # With no remainder, the bias takes its place.
    own = trace.cache[f"blocks.{head.layer}.attn.hook_{side}"][:, :, unit]
    require_sum(model, f"The paths into {head}.{side}", terms[:n_terms], own)
    terms = rearrange(terms[:n_terms], "term batch pos d_head -> batch pos term d_head")
    return terms if layer.rotary is None else layer.rotary.turn(terms)
