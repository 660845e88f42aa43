"""Full QK circuits, and composition scores."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix
from transformer_lens.utilities import matrix

from interp.circuits.folded import Folded, Reader
from interp.circuits.ov import carry, dense, top_entries
from interp.circuits.paths import Node, Path, heads_of, parse_head, parse_path, require_heads
from interp.circuits.pieces import SCORING, THROUGH_HEADS, checked_fold
from interp.circuits.scales import Scales, measure_scales, scale_inputs
from interp.errors import UnsupportedError, unknown
from interp.legacy.records import on_task
from interp.legacy.vocabulary import Vocabulary
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.versions import Model
from interp.results import Labelled, Result
from interp.tasks.base import Task


def _require_position_free(folded: Folded) -> None:
    if folded.positions == "rotary":
        raise UnsupportedError(
            "A position-free QK circuit would not be exact: the model has rotary positions, so "
            "scores depend on distance; attention_by_path is exact for it."
        )


@dataclass(frozen=True, repr=False, eq=False)
class QKCircuits(Result):
    """Scores by (query feature, key feature). Features are the tokens, the positions and `bias`.

    `circuits["1.2"]` has both sides arrive directly; `circuits["1.2", "direct", "0.1"]` takes
    the key through head 0.1. Everything that starts from a bias is on the direct side.
    """

    folded: Folded
    scales: Scales
    inputs: Vocabulary

    @property
    def heads(self) -> list[str]:
        return [str(head) for head in heads_of(self.folded)]

    @property
    def features(self) -> list[str]:
        return [*self.inputs, *(f"pos {p}" for p in self.scales.axes["position"]), "bias"]

    def _bias_stream(self, below: int) -> Float[Tensor, " d_model"]:
        stream = torch.zeros_like(self.folded.W_E[0])
        for layer, scale in zip(self.folded.layers[:below], self.scales.mean, strict=False):
            v = stream / scale @ layer.v.W + layer.v.b
            stream = stream + v.flatten() @ layer.W_O.flatten(0, 1) + layer.b_O
        return stream

    def _side(self, head: Node, reader: Reader, label: str) -> Float[Tensor, "feature d_head"]:
        path, reader = parse_path(self.folded, label, head.layer), reader.head(head.unit)
        entry, length = (*path, head)[0].layer, self.scales.values.shape[2]
        at_position = self.scales.values[entry].nanmean(0) / self.scales.mean[entry]
        positions = torch.as_tensor(self.folded.W_pos)[:length] / at_position[:, None]
        weight = reader.W / self.scales.mean[head.layer]
        rows = [
            carry(self.folded, self.scales, path, part) for part in (self.folded.W_E, positions)
        ]
        bias = (self._bias_stream(head.layer) @ weight + reader.b) * (not path)
        return torch.cat([*(part.A @ (part.B @ weight) for part in rows), bias[None]])

    def factored(self, head: str, query: str = "direct", key: str = "direct") -> FactoredMatrix:
        """The circuit as two factors, without the mask."""
        node = parse_head(self.folded, head)
        layer = self.folded.layers[node.layer]
        queries = self._side(node, layer.q, query) / layer.attention_scale
        return FactoredMatrix(queries, self._side(node, layer.k, key).T)

    def circuit(self, head: str, query: str = "direct", key: str = "direct") -> Labelled:
        """The circuit with its labels. Pairs of positions that cannot meet are -inf."""
        values = dense(self.factored(head, query, key), f"The circuit of {head}")
        node = parse_head(self.folded, head)
        if not parse_path(self.folded, query):
            no_tokens = values.new_full((1, self.scales.values.shape[2]), -1, dtype=torch.long)
            hidden = self._cannot_meet(node, parse_path(self.folded, key), no_tokens)
            values[len(self.inputs) : -1, len(self.inputs) : -1].masked_fill_(hidden, -torch.inf)
        title = f"QK circuit of {node} (query: {query}, key: {key})"
        return Labelled(title, values, {"query": self.features, "key": self.features})

    def _cannot_meet(
        self, head: Node, key_path: Path, toks: Int[Tensor, "1 pos"]
    ) -> Bool[Tensor, "pos pos"]:
        """For each query, the positions from which no chain of attention leads along the path."""
        reach = torch.eye(toks.shape[1], device=toks.device)
        for node in (head, *reversed(key_path)):
            reach = (reach @ (~self.folded.hidden(node.layer, toks)[0, 0]).float()).clamp(max=1)
        return reach == 0

    def __getitem__(self, label: str | tuple[str, ...]) -> Float[Tensor, "query key"]:
        return self.circuit(*(label if isinstance(label, tuple) else (label,))).values

    def top_tokens(
        self, head: str, token: str | int, k: int = 10, query: str = "direct", key: str = "direct"
    ) -> Labelled:
        """The key tokens that a query token scores highest, the query's bias included."""
        circuit, row = self.factored(head, query, key), int(self.inputs.ids(token))
        scores = (circuit.A[row] + circuit.A[-1]) @ circuit.B[:, : len(self.inputs)]
        return top_entries(scores, self.inputs, k, f"Scores of {head} from {self.inputs[row]!r}")

    def summary(self) -> str:
        return (
            f"Full QK circuits of {len(self.heads)} heads, over {len(self.inputs):,} tokens, "
            f"{self.scales.values.shape[2]} positions and the bias\n{self.scales.summary()}:"
        )

    def preview(self) -> pd.DataFrame:
        return self.scales.preview()

    def to_frame(self) -> pd.DataFrame:
        frames = [self.circuit(head).to_frame().assign(head=head) for head in self.heads]
        return pd.concat(frames, ignore_index=True)


def full_qk_circuits(
    model: Model, toks: Any = None, *, task: Task | str | None = None
) -> QKCircuits:
    """Each head's attention score by query and key feature: (x W_Q + b_Q) · (y W_K + b_K) / √d.

    >>> import interp
    >>> full_qk_circuits(interp.load_model("first-unique"))["1.2", "direct", "0.1"].shape
    torch.Size([32, 32])

    Tokens are divided by a norm's mean scale over `toks`, and positions by their own mean scale.
    Without `toks`, the means are over samples of `task`, which defaults to the model's own.
    """
    with on_task(model, task):
        batch, source = scale_inputs(model, toks)
        pieces = (Piece.EMBEDDING, *SCORING, *THROUGH_HEADS)
        # The probe is as long as the circuit, so that it meets any window that the circuit would.
        folded = checked_fold(model, "A QK circuit", pieces, probe=batch.length)
        require_heads(folded)
        _require_position_free(folded)
        return QKCircuits(folded, measure_scales(model, folded, batch, source), Vocabulary(model))


def composition_scores(model: Model, kind: str = "K") -> Labelled:
    """‖A B‖ / ‖A‖ ‖B‖ from each head's OV into a later head's Q, K or V; NaN where none can be."""
    kind = str(kind).upper()
    if kind not in ("Q", "K", "V"):
        raise unknown("kind of composition", kind, "QKV")
    pieces = THROUGH_HEADS if kind == "V" else (*THROUGH_HEADS, *SCORING)
    folded = checked_fold(model, f"{kind}-composition", pieces)
    require_heads(folded)
    if kind != "V":
        _require_position_free(folded)
    heads, layers = [*map(str, heads_of(folded))], folded.layers
    dtype = torch.promote_types(folded.W_E.dtype, torch.float32)  # SVD has no half precision.
    scores = folded.W_E.new_full((len(layers), folded.n_heads) * 2, torch.nan, dtype=dtype)
    writes = [FactoredMatrix(layer.v.W.to(dtype), layer.W_O.to(dtype)) for layer in layers]
    for later, layer in enumerate(layers):
        qk = FactoredMatrix(layer.q.W.to(dtype), layer.k.W.mT.to(dtype))
        reads = {"Q": qk, "K": qk.T, "V": writes[later]}[kind]
        for earlier in range(later):
            scores[earlier, :, later] = matrix.composition_scores(writes[earlier], reads)
    values = scores.view(len(heads), len(heads))
    return Labelled(f"{kind}-composition", values, {"source": heads, "reader": heads})
