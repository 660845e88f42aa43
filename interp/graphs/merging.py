"""Path merging in a search Transformer: does each layer join paths that earlier layers found?

A vertex's relatives are the vertices that it has a path to or from. If layers merge paths, each one
lets a token name relatives up to twice as far off, and does so by attending to nearer ones.
"""

from dataclasses import dataclass

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError, require_count
from interp.graphs.questions import search_task_of
from interp.graphs.samples import FEWEST_QUESTIONS, Questions, collect_both_ways, guess_by_layer
from interp.models.family import Model, TaskChoice, family_of
from interp.models.hooks import overwrite
from interp.models.scoring import score
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.sites import Hook
from interp.results import Axes, Figure, Labelled, Result
from interp.tasks.search.layout import size_of
from interp.tasks.search.oracle import FAR, distance_matrix
from interp.tasks.search.task import SearchTask

FURTHEST_APART = {"same vertex": 0, "1 apart": 1, "2 apart": 2, "3–4 apart": 4, "5+ apart": FAR - 1}
"""The relations of two vertices that a path connects, each with the most edges that it covers."""
RELATIONS = (*FURTHEST_APART, "unconnected", "marker")
"""What a key token can be to a query token that names a vertex."""
NO_RELATION = -1
"""Where the query is a marker."""

SEEN = 0.8
FALSE_ALARMS = 0.05
"""A distance is in sight if a probe finds 80% of such relatives, at 5% false alarms."""
TRAINING_PER_HELD_OUT = 4
SHOWN_KNOCKOUTS = 10


@dataclass(frozen=True, repr=False, eq=False)
class PathMerging(Result):
    """How far a Transformer's tokens see along the graph, and which attention they need for it.

    >>> import interp
    >>> merging = path_merging(interp.load_model("search-transformer"), size=10)
    >>> merging.knockout.at(layer=0, relation="1 apart").item() < 0
    True

    Attributes:
        sight: `[layers, distance]`: the share of a vertex's relatives at that distance that a probe
            reads from its token, after that many layers.
        attention: `[layer, relation]`: the share of the name tokens' attention that goes to keys
            whose vertex is so related to their own.
        knockout: `[layer, relation]`: the change in accuracy when that attention is set to zero.
    """

    sight: Labelled
    attention: Labelled
    knockout: Labelled

    @property
    def reach(self) -> list[int]:
        """After each number of layers, the distance up to which every distance is in sight."""
        in_sight = self.sight.values >= SEEN
        all_so_far = in_sight.cummin(dim=1).values
        return all_so_far.count_nonzero(dim=1).tolist()

    def plot(self, view: str = "sight") -> Figure:
        """A heatmap of one of the three measurements.

        Args:
            view: "sight", "attention" or "knockout".
        """
        return self._figure(view=view)

    def summary(self) -> str:
        return f"After 0, 1, 2, … layers a name token sees {', '.join(map(str, self.reach))} edges."

    def to_frame(self) -> pd.DataFrame:
        frame = self.attention.to_frame().rename(columns={"value": "attention"})
        return frame.assign(knockout=self.knockout.values.flatten().tolist())

    def preview(self) -> pd.DataFrame:
        return self.to_frame().nsmallest(SHOWN_KNOCKOUTS, "knockout")

    def measures(self) -> dict[str, float]:
        return {f"after {layers} layers": reach for layers, reach in enumerate(self.reach)}


def path_merging(
    model: Model, task: TaskChoice = None, *, size: int = 128, seed: int = 0
) -> PathMerging:
    """Test whether a search Transformer merges paths, with probes and by cutting attention.

    The probes show how far along the graph each name token sees after each layer. The cuts show
    which attention carries that.

    >>> import interp
    >>> reach = path_merging(interp.load_model("search-transformer"), size=10).reach
    >>> reach[0] == 0 < reach[-1]
    True

    Args:
        model: A Transformer for graph search.
        task: The search task from which questions are drawn. Default: the model's own.
        size: Every figure is from this many questions. The probes are fitted on 4 times as many.
        seed: The same seed draws the same questions.

    Returns:
        The `sight` of each token, the `attention` by relation, and the effect of its `knockout`.
    """
    family = family_of(model, task)
    task = search_task_of(family)
    require_count("size", size, least=FEWEST_QUESTIONS)
    if not isinstance(family, TransformerFamily):
        raise UnsupportedError("Path merging is a test of Transformers. Try depth_readout.")
    n_training = TRAINING_PER_HELD_OUT * size
    held_out, training = task.sample(size + n_training, seed).toks.split([size, n_training])

    sight = _sight(family, training, held_out, furthest=task.possible_lookaheads[-1])
    chunks = held_out.split(family.rows_per_chunk(held_out))
    attention = torch.stack([_attention_by_relation(family, chunk) for chunk in chunks]).sum(0)
    gained = torch.stack([_gained_by_cutting(family, task, chunk) for chunk in chunks]).sum(0)

    axes: Axes = {"layer": range(family.model.cfg.n_layers), "relation": RELATIONS}
    return PathMerging(
        sight,
        Labelled("Attention by relation", attention / attention.sum(1, keepdim=True), axes),
        Labelled("Change in accuracy without that attention", gained / size, axes),
    )


def _sight(
    family: TransformerFamily, training_toks: Tensor, held_out_toks: Tensor, furthest: int
) -> Labelled:
    """Fit probes to tell a token's relatives from other vertices, and count those they find."""
    training = collect_both_ways(family, training_toks)
    held_out = collect_both_ways(family, held_out_toks)
    (guesses,) = guess_by_layer(training, [training.distances < FAR], held_out)

    for_unconnected = guesses[:, held_out.distances == FAR]  # [layers, guess]
    threshold = for_unconnected.quantile(1 - FALSE_ALARMS, dim=1, keepdim=True)
    distances = range(1, furthest + 1)
    shares = []
    for distance in distances:
        is_found = guesses[:, held_out.distances == distance] > threshold
        shares.append(is_found.float().mean(1))
    axes = {"layers": range(len(guesses)), "distance": distances}
    return Labelled("Relatives in sight", torch.stack(shares, dim=1), axes)


def _attention_by_relation(
    family: TransformerFamily, toks: Questions
) -> Float[Tensor, "layer relation"]:
    """The attention weights of each relation, added up over questions, heads and tokens."""
    sites = [Hook.PATTERN.at(layer) for layer in range(family.model.cfg.n_layers)]
    patterns = family.run(toks.to(family.device), sites).activations
    totals = torch.zeros(len(sites), len(RELATIONS))
    for relation, is_related in enumerate(_masks(family, toks)):
        for layer, site in enumerate(sites):
            totals[layer, relation] = float((patterns[site] * is_related).sum())
    return totals


def _gained_by_cutting(
    family: TransformerFamily, task: SearchTask, toks: Questions
) -> Float[Tensor, "layer relation"]:
    """How many more answers are right when one layer's attention to one relation is zero."""
    n_layers = family.model.cfg.n_layers
    right_before = score(family, task, toks).right.sum()
    gained = torch.zeros(n_layers, len(RELATIONS))
    for relation, is_related in enumerate(_masks(family, toks)):
        for layer in range(n_layers):
            with family.hooks.editing({Hook.PATTERN.at(layer): overwrite(is_related)}):
                gained[layer, relation] = score(family, task, toks).right.sum() - right_before
    return gained


def _masks(family: TransformerFamily, toks: Questions) -> list[Tensor]:
    """For each of `RELATIONS`, where it holds in an attention pattern. All heads are alike."""
    relations = rearrange(_relations(toks), "batch query key -> batch 1 query key")
    return [relations.to(family.device) == relation for relation in range(len(RELATIONS))]


def _relations(toks: Questions) -> Int[Tensor, "batch query key"]:
    """The index in `RELATIONS` of each pair of tokens, or `NO_RELATION`."""
    is_name = toks <= size_of(toks.shape[1])
    names = toks.where(is_name, 0)
    one_way = distance_matrix(toks)
    either_way = one_way.minimum(one_way.mT)
    rows = torch.arange(len(toks))
    apart = either_way[rows[:, None, None], names[:, :, None], names[:, None, :]]

    # A distance past the last of these bounds gets the next index, which is "unconnected".
    relations = torch.bucketize(apart, torch.tensor(list(FURTHEST_APART.values())))
    key_is_name = is_name[:, None, :]
    query_is_name = is_name[:, :, None]
    return relations.where(key_is_name, RELATIONS.index("marker")).where(query_is_name, NO_RELATION)
