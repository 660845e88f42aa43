"""Full OV circuits: what a token does to the logits if a path's heads all attend to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix

from interp.circuits.paths import count_paths, label_of, list_paths, parse_path
from interp.circuits.scales import Scales, measure_scales, scale_inputs
from interp.circuits.virtual import carry, dense, top_entries
from interp.errors import UnsupportedError
from interp.limits import require_memory
from interp.models.family import Model, TaskChoice
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.pieces import THROUGH_HEADS, checked_fold
from interp.models.vocabulary import Vocabulary
from interp.results import Figure, Labelled, Result
from interp.tasks.inputs import Inputs

MOST_LISTED = 10_000
SHOWN_PATHS = 16


@dataclass(frozen=True, repr=False, eq=False)
class OVCircuits(Result):
    """`circuits["0.1->1.2"]` is a matrix [source token, output token], built when asked for.

    >>> import interp
    >>> circuits = full_ov_circuits(interp.load_model("first-unique"))
    >>> bool(circuits.at(path="0.2->1.1", source="h", output="h") < 0)  # It suppresses h.
    True

    Attributes:
        folded: The weights, with the norms folded in.
        scales: Those whose means the circuits are divided by.
        inputs: The text of the source tokens.
        outputs: The text of the outputs.
    """

    folded: Folded
    scales: Scales
    inputs: Vocabulary
    outputs: Vocabulary

    @cached_property
    def paths(self) -> list[str]:
        """All paths, or in a deep model the shorter ones. Any path can be looked up."""
        heads = self.folded.heads()
        longest = len(self.folded.layers)
        while longest > 1 and count_paths(heads, longest) > MOST_LISTED:
            longest -= 1
        return [label_of(path) for path in list_paths(heads, longest)]

    def _from_rows(self, label: str, rows: Float[Tensor, "row d_model"]) -> FactoredMatrix:
        path = parse_path(self.folded, label)
        W_U = self.folded.unembed.W
        if not path:
            return FactoredMatrix(rows / self.scales.mean[-1], W_U)
        carried = carry(self.folded, self.scales, path, rows)
        return FactoredMatrix(carried.A / self.scales.mean[-1], carried.B @ W_U)

    def factored(self, label: str) -> FactoredMatrix:
        """A path's circuit as two thin factors, which fit in memory for any vocabulary."""
        return self._from_rows(label, self.folded.W_E)

    def __getitem__(self, label: str) -> Float[Tensor, "source output"]:
        return dense(self.factored(label), f"The circuit {label}")

    def at(
        self,
        *,
        path: str | None = None,
        source: str | int | None = None,
        output: str | int | None = None,
    ) -> Tensor:
        """The slice of `[path, source, output]` at the labels given.

        Args:
            path: Such as "0.1->1.2".
            source: A source token, as text or as an id.
            output: An output, likewise.

        Returns:
            A tensor with the other axes.
        """
        if path is None:
            return torch.stack([self.at(path=x, source=source, output=output) for x in self.paths])
        if source is None:
            circuit = self.factored(path)
        else:
            circuit = self._from_rows(path, self.folded.W_E[self.inputs.ids(source), None])
        if output is not None:
            circuit = FactoredMatrix(circuit.A, circuit.B[:, self.outputs.ids(output), None])
        values = dense(circuit, f"The circuit {path}")
        return values[slice(None) if source is None else 0, slice(None) if output is None else 0]

    def stacked(self, paths: Sequence[str] | None = None) -> Labelled:
        """Some paths' circuits, by default all, as one tensor [path, source, output]."""
        paths = paths or self.paths
        size = 8 * len(paths) * len(self.inputs) * len(self.outputs)
        remedy = "Use .factored or .top_tokens."
        require_memory(f"{len(paths):,} circuits", size, remedy, self.folded.W_E.device)
        axes = {"path": paths, "source": self.inputs, "output": self.outputs}
        return Labelled("Full OV circuits", torch.stack([self[path] for path in paths]), axes)

    def top_tokens(self, label: str, source: str | int, k: int = 10) -> Labelled:
        """The k outputs that a source token raises most along a path; with −k, lowers most."""
        title = f"Logits from {self.inputs[int(self.inputs.ids(source))]!r} via {label}"
        return top_entries(self.at(path=label, source=source), self.outputs, k, title)

    def copying_score(self, label: str) -> float:
        """Σλ / Σ|λ| over the circuit's eigenvalues: 1 copies tokens, and −1 suppresses them."""
        if len(self.inputs) != len(self.outputs):
            raise UnsupportedError("Copying needs the outputs to be the input tokens.")
        eigenvalues = torch.linalg.eigvals(self.factored(label).BA.cpu().double())
        return float(eigenvalues.sum().real / eigenvalues.abs().sum())

    def plot(self, paths: str | Sequence[str] | None = None) -> Figure:
        """A heatmap of source tokens against outputs for each path, on one colour scale.

        Args:
            paths: Which paths. Default: the first 16, or for two small layers, all in a grid.
        """
        return self._figure(paths=paths)

    def summary(self) -> str:
        listed = ", ".join(self.paths[:SHOWN_PATHS])
        if len(self.paths) > SHOWN_PATHS:
            listed += ", …"
        return (
            f"Full OV circuits [{len(self.inputs):,} source tokens, {len(self.outputs):,} outputs]"
            f": {listed}\n{self.scales.summary()}:"
        )

    def preview(self) -> pd.DataFrame:
        return self.scales.preview()

    def to_frame(self) -> pd.DataFrame:
        return self.stacked().to_frame()

    def measures(self) -> dict[str, float]:
        return {path: self.copying_score(path) for path in self.paths}


def full_ov_circuits(
    model: Model, toks: Inputs | None = None, *, task: TaskChoice = None
) -> OVCircuits:
    """See what each token does to each output, if a path's heads all attend to it.

    A circuit is W_E, then ÷ scale × W_V W_O for each head of the path, then ÷ final scale × W_U.
    Each norm's scale is taken at its mean, so a circuit is a summary.

    >>> import interp
    >>> full_ov_circuits(interp.load_model("first-unique"))["0.1->1.2"].shape
    torch.Size([11, 11])

    Args:
        model: A Transformer.
        toks: The inputs to take the mean scales over. Default: as in `norm_scales`.
        task: Names the tokens and gives the samples. Default: the model's own.

    Returns:
        The circuits by path. Their `.scales` says how much the real scales vary.
    """
    family = TransformerFamily.of(model, task)
    batch, source = scale_inputs(family, toks)
    pieces = (Piece.EMBEDDING, *THROUGH_HEADS, Piece.UNEMBEDDING)
    folded = checked_fold(family, "An OV circuit", pieces, batch.length)
    scales = measure_scales(family, folded, batch, source)
    return OVCircuits(folded, scales, family.vocabulary(), family.outputs())
