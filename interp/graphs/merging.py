"""Path merging in a search Transformer: does each layer join paths that earlier layers found?"""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError, require_count
from interp.graphs.probes import collect, search_task_for
from interp.legacy.hooks import editing, overwrite
from interp.legacy.inputs import as_tokens
from interp.legacy.running import rows_per_chunk, run_cached
from interp.legacy.scoring import score
from interp.models.transformer.versions import Model, is_transformer
from interp.results import Labelled, Result
from interp.tasks.base import Task
from interp.tasks.search.layout import size_of
from interp.tasks.search.oracle import FAR, distance_matrix

RELATIONS = ("same vertex", "1 apart", "2 apart", "3–4 apart", "5+ apart", "unconnected", "marker")
FALSE_ALARMS, SEEN = 0.05, 0.8
"""A distance is in sight if a probe finds 80% of such vertices, at 5% false alarms."""


@dataclass(frozen=True, repr=False, eq=False)
class PathMerging(Result):
    sight: Labelled
    """`[layers run, distance]`: the share of a vertex's relatives that its token's state names."""
    attention: Labelled
    """`[layer, relation]`: the attention of name tokens, by how the key's vertex is related."""
    knockout: Labelled
    """`[layer, relation]`: the change in accuracy when those attention weights are set to zero."""

    @property
    def reach(self) -> list[int]:
        """How far a token sees after each number of layers."""
        return (self.sight.values >= SEEN).cumprod(1).sum(1).tolist()

    def summary(self) -> str:
        return f"After 0, 1, 2, … layers a name token sees {', '.join(map(str, self.reach))} edges."

    def to_frame(self) -> pd.DataFrame:
        frame = self.attention.to_frame().rename(columns={"value": "attention"})
        return frame.assign(knockout=self.knockout.values.flatten().tolist())

    def preview(self) -> pd.DataFrame:
        return self.to_frame().nsmallest(10, "knockout")

    def measures(self) -> dict[str, float]:
        return {f"after {layers} layers": reach for layers, reach in enumerate(self.reach)}


def path_merging(
    model: Model, task: Task | str | None = None, *, size: int = 128, seed: int = 0
) -> PathMerging:
    """Probe how far each name token sees after each layer, and cut the attention that carries it.

    Probes are fitted on 4 × `size` questions. Every figure is from `size` others.
    """
    task = search_task_for(model, task)
    require_count("size", size, least=10)
    if not is_transformer(model):
        raise UnsupportedError("Path merging is a test of Transformers. Try depth_readout.")
    toks, rest = task.sample(5 * size, seed).toks.split([size, 4 * size])
    fit, held = (collect(model, some, to_goal=False, back=True) for some in (rest, toks))
    guesses, distances = (
        held.guesses(fit, fit.distances < FAR),
        range(1, task.possible_lookaheads[-1] + 1),
    )
    bar = guesses[:, held.distances == FAR].quantile(1 - FALSE_ALARMS, dim=1, keepdim=True)
    sight = torch.stack(
        [(guesses[:, held.distances == d] > bar).float().mean(1) for d in distances], 1
    )

    hooks = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    attention, knockout = torch.zeros(2, len(hooks), len(RELATIONS))
    for chunk in toks.split(rows_per_chunk(model, toks)):
        on_device = as_tokens(model, chunk)
        relation, cache = (
            _relations(chunk).to(on_device.device),
            run_cached(model, on_device, hooks)[1],
        )
        right = score(model, task, chunk).right.sum()
        for layer, hook in enumerate(hooks):
            for index in range(len(RELATIONS)):
                cut = (relation == index)[:, None]
                attention[layer, index] += float((cache[hook] * cut).sum())
                with editing(model, {hook: overwrite(cut)}):
                    knockout[layer, index] += (score(model, task, chunk).right.sum() - right) / size
    axes: dict[str, Any] = {"layer": range(len(hooks)), "relation": RELATIONS}
    return PathMerging(
        Labelled("Relatives in sight", sight, {"layers": range(len(sight)), "distance": distances}),
        Labelled("Attention by relation", attention / attention.sum(1, keepdim=True), axes),
        Labelled("Change in accuracy without that attention", knockout, axes),
    )


def _relations(toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch query key"]:
    """The index in `RELATIONS` of each pair of tokens, or −1 where the query is a marker."""
    size, far = size_of(toks.shape[1]), distance_matrix(toks)
    names, rows = toks.where(toks <= size, 0), torch.arange(len(toks))[:, None, None]
    apart = far.minimum(far.mT)[rows, names[:, :, None], names[:, None, :]]
    relation = torch.bucketize(apart, torch.tensor([0, 1, 2, 4, FAR - 1]))
    return relation.where(names[:, None, :] > 0, len(RELATIONS) - 1).where(
        names[:, :, None] > 0, -1
    )
