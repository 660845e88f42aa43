"""What OV and QK circuits share: taking embeddings through heads at the norms' mean scales."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix

from interp.circuits.paths import Path
from interp.circuits.scales import Scales
from interp.errors import TooLargeError
from interp.models.transformer.folded import Folded
from interp.results import Labelled

MOST_DENSE_BYTES = 10**9


def carry(
    folded: Folded, scales: Scales, path: Path, rows: Float[Tensor, "row d_model"]
) -> FactoredMatrix:
    """Rows of the stream taken through a path's heads, as two thin factors."""
    inner = rows
    to_stream = None
    for head in path:
        layer = folded.layers[head.layer]
        reads = layer.v.head(head.index).W / scales.mean[head.layer]
        inner = inner @ (reads if to_stream is None else to_stream @ reads)
        to_stream = layer.W_O[head.index]
    if to_stream is None:
        to_stream = torch.eye(rows.shape[1]).to(rows)
    return FactoredMatrix(inner, to_stream)


def dense(matrix: FactoredMatrix, what: str) -> Float[Tensor, "row column"]:
    """The product of the factors, unless that is too large."""
    size = matrix.ldim * matrix.rdim * matrix.A.element_size()
    if size > MOST_DENSE_BYTES:
        raise TooLargeError(
            f"{what} would take {size / 1e9:.3g} GB as one matrix. Use .factored or .top_tokens."
        )
    return matrix.AB


def top_entries(row: Float[Tensor, " token"], words: Sequence[str], k: int, title: str) -> Labelled:
    """The k largest entries, or for negative k the most negative."""
    values, ids = row.topk(min(abs(k), len(row)), largest=k > 0)
    return Labelled(title, values, {"token": [words[token] for token in ids.tolist()]})
