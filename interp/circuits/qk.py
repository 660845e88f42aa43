"""Full QK circuits, and composition scores."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix
from transformer_lens.utilities import matrix

from interp.circuits.folded import Folded, Reader, fold
from interp.circuits.ov import carry, dense, top_entries
from interp.circuits.paths import Node, heads_of, parse_head, parse_path
from interp.circuits.scales import Scales, measure_scales
from interp.errors import unknown
from interp.models.masks import hidden_keys
from interp.models.transformer import Model
from interp.models.vocabulary import Vocabulary
from interp.results import Labelled, Result


def _require_position_free(folded: Folded) -> None:
    rotary = "rotary positions, so scores depend on distance; attention_by_path is exact for it"
    folded.require(
        "A position-free QK circuit", rotary * (folded.positions == "rotary"), folded.score_obstacle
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
        at_position = self.scales.values[entry].mean(0) / self.scales.mean[entry]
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
            masks = () if parse_path(self.folded, key) else self.folded.masks
            no_tokens = values.new_full((1, self.scales.values.shape[2]), -1, dtype=torch.long)
            hidden = hidden_keys(masks, node.layer, no_tokens, self.folded.causal)[0, 0]
            values[len(self.inputs) : -1, len(self.inputs) : -1].masked_fill_(hidden, -torch.inf)
        title = f"QK circuit of {node} (query: {query}, key: {key})"
        return Labelled(title, values, {"query": self.features, "key": self.features})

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


def full_qk_circuits(model: Model, toks: Any = None) -> QKCircuits:
    """Each head's attention score by query and key feature: (x W_Q + b_Q) · (y W_K + b_K) / √d.

    >>> import interp
    >>> full_qk_circuits(interp.load_model("first-unique"))["1.2", "direct", "0.1"].shape
    torch.Size([32, 32])

    Tokens are divided by a norm's mean scale over `toks`, and positions by their own mean scale.
    """
    _require_position_free(folded := fold(model))
    return QKCircuits(folded, measure_scales(model, folded, toks), Vocabulary(model))


def composition_scores(model: Model, kind: str = "K") -> Labelled:
    """‖A B‖ / ‖A‖ ‖B‖ from each head's OV into a later head's Q, K or V; NaN where none can be."""
    folded, kind = fold(model), str(kind).upper()
    if kind not in ("Q", "K", "V"):
        raise unknown("kind of composition", kind, "QKV")
    if kind != "V":
        _require_position_free(folded)
    heads, layers = [*map(str, heads_of(folded))], folded.layers
    scores = folded.W_E.new_full((len(layers), folded.n_heads) * 2, torch.nan)
    writes = [FactoredMatrix(layer.v.W, layer.W_O) for layer in layers]
    for later, layer in enumerate(layers):
        qk = FactoredMatrix(layer.q.W, layer.k.W.mT)
        reads = {"Q": qk, "K": qk.T, "V": writes[later]}[kind]
        for earlier in range(later):
            scores[earlier, :, later] = matrix.composition_scores(writes[earlier], reads)
    return Labelled(
        f"{kind}-composition", scores.view(len(heads), -1), {"source": heads, "reader": heads}
    )
