"""Where each head looks: the attention patterns, and which keys and queries count."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.paths import require_heads
from interp.limits import require_memory
from interp.models.family import Model, TaskChoice
from interp.models.hooks import Activations, recorders
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.pieces import THROUGH_HEADS, checked_fold
from interp.models.transformer.sites import Hook
from interp.models.transformer.trust import Runner
from interp.results import Axes, Figure, Labelled
from interp.tasks.base import Task
from interp.tasks.inputs import Inputs


@dataclass(frozen=True, repr=False, eq=False)
class Patterns(Labelled):
    """Attention weights `[head, batch, query, key]`, which are 0 past the end of a shorter input.

    >>> import interp
    >>> attention_patterns(interp.load_model("first-unique"), "?aba").at(head="0.2", batch=0).shape
    torch.Size([4, 4])

    Attributes:
        str_toks: The text of each input's tokens.
        causal: Whether a query sees only itself and earlier keys.
    """

    str_toks: list[list[str]]
    causal: bool

    def plot(self, batch: int = 0, heads: str | Sequence[str] | None = None) -> Figure:
        """A heatmap of queries against keys for each head, on one input.

        Args:
            batch: Which input.
            heads: Which heads, such as "0.1". Default: the first 12.
        """
        return self._figure(batch=batch, heads=heads)


def attention_patterns(
    model: Model, toks: Inputs, *, info_weighted: bool = False, task: TaskChoice = None
) -> Patterns:
    """See where every head looks.

    >>> import interp
    >>> attention_patterns(interp.load_model("first-unique"), ["?aba", "?cd"]).values.shape
    torch.Size([6, 2, 4, 4])

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        info_weighted: Whether each key also counts by how much it would write: by ‖v W_O‖ there,
            over the largest such norm for that head and input.
        task: Reads text. Default: the model's own.

    Returns:
        The weights, by head, input, query and key.
    """
    family = TransformerFamily.of(model, task)
    batch = family.read(toks)
    title = "Info-weighted attention" if info_weighted else "Attention"
    folded = checked_fold(family, title, THROUGH_HEADS if info_weighted else (), batch.length)
    require_heads(folded)

    positions = range(batch.length)
    heads = [str(head) for head in folded.heads()]
    axes: Axes = {"head": heads, "batch": range(len(batch)), "query": positions, "key": positions}
    shape = torch.Size(map(len, axes.values()))
    size = shape.numel() * folded.W_E.itemsize
    require_memory("The patterns", size, "Pass fewer sequences.", family.device)

    values = folded.W_E.new_zeros(shape)
    run = Runner(family, folded, batch)
    for chunk in batch.chunks(family.rows_per_chunk):
        patterns = patterns_by_layer(run, chunk.toks, info_weighted)
        for of_layer, pattern in zip(values.split(folded.n_heads), patterns, strict=True):
            of_layer[:, chunk.rows, : chunk.length, : chunk.length] = pattern.to(values)
    return Patterns(title, values, axes, family.vocabulary().words_of(batch), folded.causal)


def patterns_by_layer(
    run: Runner, toks: Int[Tensor, "batch pos"], info_weighted: bool = False
) -> list[Float[Tensor, "head batch pos pos"]]:
    """Each layer's attention on one chunk of inputs."""
    hooks = [Hook.PATTERN, Hook.V] if info_weighted else [Hook.PATTERN]
    activations = run(toks, [x.at(layer.index) for layer in run.folded.layers for x in hooks])[1]
    patterns = []
    for layer in run.folded.layers:
        pattern = activations[Hook.PATTERN.at(layer.index)]
        if info_weighted:
            pattern = pattern * _relative_writes(layer, activations[Hook.V.at(layer.index)])
        patterns.append(rearrange(pattern, "batch head query key -> head batch query key"))
    return patterns


def _relative_writes(
    layer: Layer, v: Float[Tensor, "batch key _head d_head"]
) -> Float[Tensor, "batch head 1 key"]:
    users = layer.n_heads // v.shape[2]
    v = repeat(v, "batch key shared d -> batch (shared user) key d", user=users)
    squared_norm = (v @ (layer.W_O @ layer.W_O.mT) * v).sum(-1)  # It never goes through d_model.
    size = squared_norm.clamp(min=0).sqrt()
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
    family: TransformerFamily, folded: Folded, toks: Int[Tensor, "batch pos"]
) -> list[Bool[Tensor, "batch head pos pos"]]:
    """For each layer, the keys that each query can see.

    A hook or a bridge may hide keys that no config speaks of, so then they are measured: with its
    queries at zero, a head attends to every key that it can see.
    """
    layers = range(len(folded.layers))
    if not (family.is_bridge or family.hooks.users_places):
        return [~folded.hidden(x, toks).expand(len(toks), folded.n_heads, -1, -1) for x in layers]
    sites = [Hook.PATTERN.at(layer) for layer in layers]
    patterns: Activations = {}
    with (
        family.hooks.editing({Hook.Q.at(layer): torch.zeros_like for layer in layers}),
        family.hooks.editing(recorders(sites, patterns, copy=True), first=True),
    ):
        family.run(toks)
    return [patterns[site] > 0 for site in sites]
