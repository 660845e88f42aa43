"""A head's attention: the patterns themselves, and its scores split by path."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.circuits.exactness import require_agreement, require_sum
from interp.circuits.folded import fold
from interp.circuits.paths import heads_of, label_of, list_paths, parse_head
from interp.circuits.step import runner
from interp.circuits.trace import Trace, nodes_of
from interp.limits import chunk_rows, require_memory
from interp.models.masks import hidden_keys
from interp.models.running import as_tokens, rows_per_chunk
from interp.models.transformer import Model, rotate
from interp.models.vocabulary import Vocabulary
from interp.results import Labelled


@dataclass(frozen=True, repr=False, eq=False)
class Patterns(Labelled):
    """`values[head, batch, query, key]`."""

    str_toks: list[list[str]]
    causal: bool


def attention_patterns(model: Model, toks: Any, *, info_weighted: bool = False) -> Patterns:
    """Every head's attention. Info-weighted, each key also counts by how much it would write.

    That weight is ‖v W_O‖ at the key over the largest such norm for the head in that sequence.
    """
    folded, toks = fold(model), as_tokens(model, toks)
    run = runner(model, toks)
    heads, (batch, length) = heads_of(folded), toks.shape
    require_memory("The patterns", 4 * len(heads) * batch * length**2, "Pass fewer sequences.")
    values = folded.W_E.new_empty(len(folded.layers), folded.n_heads, batch, length, length)
    names = [f"blocks.{i}.attn.hook_{x}" for i in range(len(values)) for x in ("pattern", "v")]
    for first in range(0, batch, step := rows_per_chunk(model, toks)):
        cache = run(toks[first : first + step], names)[1]
        for index, layer in enumerate(folded.layers):
            pattern, v = (cache[f"blocks.{index}.attn.hook_{x}"] for x in ("pattern", "v"))
            if info_weighted:
                v = v.repeat_interleave(folded.n_heads // v.shape[2], dim=2).transpose(1, 2)
                size = (v @ (layer.W_O @ layer.W_O.mT) * v).sum(-1).clamp(min=0).sqrt()
                pattern = pattern * (size / size.amax(-1, keepdim=True)).nan_to_num()[:, :, None]
            values[index, :, first : first + step] = pattern.transpose(0, 1)
    axes: dict[str, Any] = {"head": [*map(str, heads)], "batch": range(batch)}
    axes |= {"query": range(length), "key": range(length)}
    title = "Info-weighted attention" if info_weighted else "Attention"
    return Patterns(
        title, values.flatten(0, 1), axes, Vocabulary(model, toks).words_of(toks), folded.causal
    )


@dataclass(frozen=True, repr=False, eq=False)
class ScoreAttribution(Labelled):
    """`values[query_path, key_path, batch, query, key]`, which is 0 where a key is hidden."""

    visible: Bool[Tensor, "batch query key"]

    def __getitem__(self, paths: Any) -> Tensor:
        """The scores of one (query path, key path), or of one query path."""
        if isinstance(paths, tuple):
            return self.at(query_path=paths[0], key_path=paths[1])
        return self.at(query_path=paths)

    def strength(self) -> Labelled:
        """How much each pair of paths moves scores between keys, which is all that softmax sees."""
        count = self.visible.sum(-1, keepdim=True)
        spread = [
            ((row - row.sum(-1, keepdim=True) / count) * self.visible).square().sum((1, 2, 3))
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
    model: Model, toks: Any, head: str, *, max_length: int | None = None
) -> ScoreAttribution:
    """Split a head's attention scores exactly by the paths into its query and into its key.

    >>> import interp
    >>> scores = attention_by_path(interp.load_model("first-unique"), "?abac", "1.2")
    >>> scores["direct", "0.1"].shape
    torch.Size([1, 5, 5])
    """
    folded, toks = fold(model), as_tokens(model, toks)
    run = runner(model, toks)
    folded.require("Splitting attention scores", folded.score_obstacle)
    node, (batch, length) = parse_head(folded, head), toks.shape
    layer, site = folded.layers[node.layer], f"blocks.{node.layer}.attn"
    paths = list_paths(nodes_of(model, folded, node.layer), max_length)
    labels = [*map(label_of, paths), *["remainder"] * (max_length is not None), "bias"]
    per_row = (len(labels) * length) ** 2
    require_memory(
        f"Scores for {len(labels) ** 2:,} pairs of paths",
        (batch + 2) * per_row * folded.W_E.element_size(),
        "Pass max_length= or fewer sequences.",
    )
    values = folded.W_E.new_empty(len(labels), len(labels), batch, length, length)
    hidden = hidden_keys(folded.masks, node.layer, toks, folded.causal)[:, 0].expand(batch, -1, -1)
    for first in range(0, batch, step := min(rows_per_chunk(model, toks), chunk_rows(per_row))):
        rows = slice(first, first + step)
        trace, sides = (
            Trace(model, folded, run, toks[rows], [f"{site}.hook_q", f"{site}.hook_k"]),
            [],
        )
        for name, reader in (("q", layer.q.head(node.unit)), ("k", layer.k.head(node.unit))):
            terms = trace.split(node.layer, reader.W, paths) / trace.scales[node.layer]
            terms[len(labels) - 1] = terms[-1] + reader.b
            terms, own = terms[: len(labels)], trace.cache[f"{site}.hook_{name}"]
            own = own[:, :, node.unit * own.shape[2] // folded.n_heads]
            require_sum(model, f"The paths into {node}.{name}", terms, own)
            terms = terms.movedim(0, 2)
            sides.append(
                rotate(model, node.layer, terms) if folded.positions == "rotary" else terms
            )
        scores = torch.einsum("bqid,bkjd->ijbqk", sides[0] / layer.attention_scale, sides[1])
        values[:, :, rows] = scores.masked_fill_(hidden[rows], 0)
        total, pattern = scores.sum((0, 1)), trace.cache[f"{site}.hook_pattern"][:, node.unit]
        ours = total.masked_fill(pattern == 0, -torch.inf).softmax(-1).nan_to_num()
        require_agreement(
            model, f"The attention of {node}", ours, pattern, float(total.abs().max())
        )
    axes: dict[str, Any] = {"query_path": labels, "key_path": labels, "batch": range(batch)}
    axes |= {"query": range(length), "key": range(length)}
    return ScoreAttribution(f"Scores of head {node} by path", values, axes, ~hidden)
