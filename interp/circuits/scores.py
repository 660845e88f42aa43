"""Why a head looks where it does: its attention scores, split by path."""

from collections.abc import Hashable
from dataclasses import dataclass

import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.attention import queries_that_matter, visible_keys
from interp.circuits.frozen import nodes_of
from interp.circuits.paths import Path, list_paths, parse_head
from interp.circuits.splitting import term_labels
from interp.circuits.trace import Trace
from interp.limits import chunk_rows, require_memory
from interp.models.exactness import require_agreement, require_sum
from interp.models.family import Model, TaskChoice
from interp.models.hooks import Activations, recorders
from interp.models.transformer.attention import largest_score
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.pieces import SCORING, THROUGH_HEADS, checked_fold
from interp.models.transformer.sites import SIDE_HOOKS, Hook
from interp.models.transformer.trust import Runner
from interp.nodes import Kind, Node
from interp.results import Axes, Figure, Labelled
from interp.tasks.inputs import Inputs

PATH_AXES = ("query_path", "key_path")


@dataclass(frozen=True, repr=False, eq=False)
class ScoreAttribution(Labelled):
    """A head's scores by pair of paths: `[query_path, key_path, batch, query, key]`.

    They are 0 where a key is hidden.

    >>> import interp
    >>> scores = attention_by_path(interp.load_model("first-unique"), "?abac", "1.2")
    >>> scores.strength().axes["key_path"]
    ['direct', '0.0', '0.1', '0.2', 'bias']

    Attributes:
        visible: Which keys each query can see.
        counted: The queries that `strength` is over: with a task, those that can reach an answer.
    """

    visible: Bool[Tensor, "batch query key"]
    counted: Bool[Tensor, "batch query"]

    def __getitem__(self, paths: Hashable) -> Tensor:
        """The scores of one (query path, key path), or of one query path."""
        if isinstance(paths, tuple):
            return self.at(query_path=paths[0], key_path=paths[1])
        return self.at(query_path=paths)

    def strength(self) -> Labelled:
        """How much each pair of paths moves scores between keys, which is all that softmax sees."""
        keys = self.visible & self.counted[..., None]
        count = keys.sum(-1, keepdim=True)
        squares = []
        for of_query_path in self.values:  # One at a time, to save memory.
            centred = of_query_path - of_query_path.sum(-1, keepdim=True) / count.clamp(min=1)
            squares.append(centred.where(keys, 0).square().sum((1, 2, 3)))
        spread = (torch.stack(squares) / count.sum()).sqrt()
        axes = {axis: self.axes[axis] for axis in PATH_AXES}
        return Labelled(f"{self.title}: spread between keys", spread, axes)

    def plot(self) -> Figure:
        """A heatmap of `strength`, with query paths against key paths."""
        return self._figure()

    def preview(self) -> pd.DataFrame:
        return self.strength().preview()

    def measures(self) -> dict[str, float]:
        return self.strength().measures()


def attention_by_path(
    model: Model,
    toks: Inputs,
    head: str,
    *,
    max_length: int | None = None,
    task: TaskChoice = None,
) -> ScoreAttribution:
    """See why a head attends as it does, by splitting its scores exactly over pairs of paths.

    A score is a query times a key. Each of those is a sum over the paths that lead into it.

    >>> import interp
    >>> scores = attention_by_path(interp.load_model("first-unique"), "?abac", "1.2")
    >>> scores["direct", "0.1"].shape
    torch.Size([1, 5, 5])

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        head: Such as "1.2", for head 2 of layer 1.
        max_length: Keep only the paths through at most this many heads. The rest is `remainder`.
        task: Reads text, and says which queries summaries are over. Default: the model's own.

    Returns:
        The scores for each path into the query and each path into the key.
    """
    family = TransformerFamily.of(model, task)
    batch = family.read(toks)
    pieces = (*SCORING, *THROUGH_HEADS)
    folded = checked_fold(family, "Splitting attention scores", pieces, batch.length)
    node = parse_head(folded, head)
    paths = list_paths(nodes_of(family, folded, node.layer), max_length)
    labels = term_labels(paths, with_remainder=max_length is not None)

    one_input = (len(labels) * batch.length) ** 2
    size = (len(batch) + 2) * one_input * folded.W_E.itemsize
    what = f"Scores for {len(labels) ** 2:,} pairs of paths"
    require_memory(what, size, "Pass max_length= or fewer sequences.", family.device)

    splitter = _ScoreSplitter(Runner(family, folded, batch), node, paths, max_length is not None)
    values = folded.W_E.new_zeros(len(labels), len(labels), len(batch), batch.length, batch.length)
    visible = torch.zeros_like(values[0, 0], dtype=torch.bool)
    counted = torch.zeros_like(batch.real)
    for rows, some in batch.chunks(lambda x: min(family.rows_per_chunk(x), chunk_rows(one_input))):
        own = slice(some.shape[1])
        values[:, :, rows, own, own], visible[rows, own, own] = splitter(some)
        counted[rows, own] = queries_that_matter(folded, family.task, some, node.layer)

    positions = range(batch.length)
    axes: Axes = {
        **dict.fromkeys(PATH_AXES, labels),
        "batch": range(len(batch)),
        "query": positions,
        "key": positions,
    }
    counted = counted if counted.any() else batch.real
    return ScoreAttribution(f"Scores of head {node} by path", values, axes, visible, counted)


class _ScoreSplitter:
    """Splits one head's scores, a chunk of inputs at a time."""

    def __init__(self, run: Runner, head: Node, paths: list[Path], with_remainder: bool) -> None:
        self.run = run
        self.family = run.family
        self.head = head
        self.layer = run.folded.layers[head.layer]
        self.paths = paths
        self.with_remainder = with_remainder

    def __call__(
        self, toks: Int[Tensor, "batch pos"]
    ) -> tuple[Float[Tensor, "term term batch pos pos"], Bool[Tensor, "batch pos pos"]]:
        """The scores, which are checked to give the head's own pattern; and the visible keys."""
        trace, own_pattern = self._trace(toks)
        q = self._by_path(trace, Kind.QUERY, self.head.index)
        k = self._by_path(trace, Kind.KEY, self.layer.key_head_of(self.head.index))
        seen = visible_keys(self.family, self.run.folded, toks)[self.head.layer][:, self.head.index]
        scores = einsum(q / self.layer.attention_scale, k, "b q i d, b k j d -> i j b q k")
        scores.masked_fill_(~seen, 0)

        pattern = scores.sum((0, 1)).masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
        size = largest_score(self.layer, q.abs().sum(2), k.abs().sum(2))
        what = f"The attention of {self.head}"
        require_agreement(self.family, what, pattern, own_pattern, score=size)
        return scores, seen

    def _trace(self, toks: Int[Tensor, "batch pos"]) -> tuple[Trace, Tensor]:
        """The run, and the head's pattern straight from the softmax, before any hook on it."""
        site = Hook.PATTERN.at(self.head.layer)
        before_hooks: Activations = {}
        early = recorders([site], before_hooks, copy=True) if self.family.hooks.users_places else {}
        with self.family.hooks.editing(early, first=True):
            trace = Trace(self.run, toks, [Hook.Q.at(site.layer), Hook.K.at(site.layer)])
        return trace, (before_hooks or trace.activations)[site][:, self.head.index]

    def _by_path(
        self, trace: Trace, side: Kind, index: int
    ) -> Float[Tensor, "batch pos term d_head"]:
        """A query or key split by path, checked against the model's own and then rotated."""
        layer = self.layer
        reader = layer.sides[side].head(index)
        terms = trace.split(layer.index, reader, self.paths, self.with_remainder)
        own = trace.activations[SIDE_HOOKS[side].at(layer.index)][:, :, index]
        require_sum(self.family, f"The paths into {self.head}.{side}", terms, own)
        return layer.rotate(rearrange(terms, "term batch pos d_head -> batch pos term d_head"))
