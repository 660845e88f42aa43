"""Full OV circuits: what a token does to the logits if a path's heads all attend to it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix

from interp.circuits.folded import Folded
from interp.circuits.paths import Path, count_paths, heads_of, label_of, list_paths, parse_path
from interp.circuits.pieces import THROUGH_HEADS, checked_fold
from interp.circuits.scales import Scales, measure_scales, scale_inputs
from interp.errors import TooLargeError, UnsupportedError
from interp.legacy.records import on_task
from interp.legacy.vocabulary import Vocabulary
from interp.limits import require_memory
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.versions import Model
from interp.results import Labelled, Result
from interp.tasks.base import Task

MOST_LISTED = 10_000
MOST_DENSE_BYTES = 10**9


def carry(
    folded: Folded, scales: Scales, path: Path, rows: Float[Tensor, "row d_model"]
) -> FactoredMatrix:
    """Rows of the stream taken through a path's heads at mean scales, kept as two factors."""
    if not path:
        return FactoredMatrix(rows, torch.eye(rows.shape[1]).to(rows))
    inner = rows
    for previous, head in zip((None, *path), path, strict=False):
        weight = folded.layers[head.layer].v.head(head.unit).W / scales.mean[head.layer]
        if previous is not None:
            weight = folded.layers[previous.layer].W_O[previous.unit] @ weight
        inner = inner @ weight
    return FactoredMatrix(inner, folded.layers[path[-1].layer].W_O[path[-1].unit])


def dense(matrix: FactoredMatrix, what: str) -> Float[Tensor, "row column"]:
    size = matrix.ldim * matrix.rdim * matrix.A.element_size()
    if size > MOST_DENSE_BYTES:
        raise TooLargeError(
            f"{what} would take {size / 1e9:.3g} GB as one matrix. Use .factored or .top_tokens."
        )
    return matrix.AB


def top_entries(row: Float[Tensor, " token"], words: Vocabulary, k: int, title: str) -> Labelled:
    """The k largest entries, or for negative k the most negative."""
    values, ids = row.topk(min(abs(k), len(row)), largest=k > 0)
    return Labelled(title, values, {"token": [words[token] for token in ids.tolist()]})


@dataclass(frozen=True, repr=False, eq=False)
class OVCircuits(Result):
    """`circuits["0.1->1.2"]` is a matrix [source token, output token], built when asked for."""

    folded: Folded
    scales: Scales
    inputs: Vocabulary
    outputs: Vocabulary

    @cached_property
    def paths(self) -> list[str]:
        """All paths, or in a deep model the shorter ones. Any path can be looked up."""
        heads, lengths = heads_of(self.folded), range(len(self.folded.layers) + 1)
        longest = max(n for n in lengths if n < 2 or count_paths(heads, n) <= MOST_LISTED)
        return [label_of(path) for path in list_paths(heads, longest)]

    def _from_rows(self, label: str, rows: Tensor) -> FactoredMatrix:
        path = parse_path(self.folded, label)
        if not path:
            return FactoredMatrix(rows / self.scales.mean[-1], self.folded.unembed.W)
        carried = carry(self.folded, self.scales, path, rows)
        return FactoredMatrix(carried.A / self.scales.mean[-1], carried.B @ self.folded.unembed.W)

    def factored(self, label: str) -> FactoredMatrix:
        return self._from_rows(label, self.folded.W_E)

    def __getitem__(self, label: str) -> Float[Tensor, "source output"]:
        return dense(self.factored(label), f"The circuit {label}")

    def stacked(self, paths: list[str] | None = None) -> Labelled:
        """The circuits as one tensor [path, source, output]."""
        paths = paths or self.paths
        size = 8 * len(paths) * len(self.inputs) * len(self.outputs)
        require_memory(
            f"{len(paths):,} circuits",
            size,
            "Use .factored or .top_tokens.",
            self.folded.W_E.device,
        )
        axes = {"path": paths, "source": self.inputs, "output": self.outputs}
        return Labelled("Full OV circuits", torch.stack([self[path] for path in paths]), axes)

    def top_tokens(self, label: str, source: str | int, k: int = 10) -> Labelled:
        """The outputs that a source token raises most, or for negative k lowers most."""
        token = int(self.inputs.ids(source))
        row = self._from_rows(label, self.folded.W_E[token, None]).AB[0]
        return top_entries(row, self.outputs, k, f"Logits from {self.inputs[token]!r} via {label}")

    def copying_score(self, label: str) -> float:
        """Σλ / Σ|λ| over the circuit's eigenvalues: 1 copies tokens, and −1 suppresses them."""
        if len(self.inputs) != len(self.outputs):
            raise UnsupportedError("Copying needs the outputs to be the input tokens.")
        circuit = self.factored(label)
        eigenvalues = torch.linalg.eigvals(circuit.BA.cpu().double())
        return float(eigenvalues.sum().real / eigenvalues.abs().sum())

    def summary(self) -> str:
        return (
            f"Full OV circuits [{len(self.inputs):,} source tokens, {len(self.outputs):,} outputs]"
            f": {', '.join(self.paths[:16])}{', …' * (len(self.paths) > 16)}\n"
            f"{self.scales.summary()}:"
        )

    def preview(self) -> pd.DataFrame:
        return self.scales.preview()

    def to_frame(self) -> pd.DataFrame:
        return self.stacked().to_frame()

    def measures(self) -> dict[str, float]:
        return {path: self.copying_score(path) for path in self.paths}


def full_ov_circuits(
    model: Model, toks: Any = None, *, task: Task | str | None = None
) -> OVCircuits:
    """W_E, then ÷ scale × W_V W_O for each head of a path, then ÷ final scale × W_U.

    >>> import interp
    >>> full_ov_circuits(interp.load_model("first-unique"))["0.1->1.2"].shape
    torch.Size([11, 11])

    Each scale is a mean over `toks`, or else over samples of `task`, which defaults to the model's
    own. The result's `.scales` says how much they vary.
    """
    with on_task(model, task):
        batch, source = scale_inputs(model, toks)
        pieces = (Piece.EMBEDDING, *THROUGH_HEADS, Piece.UNEMBEDDING)
        folded = checked_fold(model, "An OV circuit", pieces, batch.length)
        scales = measure_scales(model, folded, batch, source)
        return OVCircuits(folded, scales, Vocabulary(model), Vocabulary(model, outputs=True))
