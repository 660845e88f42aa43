"""Full QK circuits: how much a head's query at one feature scores its key at another."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix

from interp.circuits.paths import DIRECT, Path, parse_head, parse_path, require_heads
from interp.circuits.scales import Scales, measure_scales, scale_inputs
from interp.circuits.virtual import carry, dense, top_entries
from interp.errors import UnsupportedError
from interp.models.family import Model, TaskChoice
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Reader
from interp.models.transformer.pieces import SCORING, THROUGH_HEADS, checked_fold
from interp.models.vocabulary import Vocabulary
from interp.nodes import Node
from interp.results import Figure, Labelled, Result
from interp.tasks.inputs import Inputs

NO_TOKEN = -1


@dataclass(frozen=True, repr=False, eq=False)
class QKCircuits(Result):
    """Scores by (query feature, key feature). Features are the tokens, the positions and `bias`.

    `circuits["1.2"]` has both sides arrive directly; `circuits["1.2", "direct", "0.1"]` takes
    the key through head 0.1. Everything that starts from a bias is on the direct side.

    >>> import interp
    >>> circuits = full_qk_circuits(interp.load_model("first-unique"))
    >>> same, other = (circuits.at(head="0.2", query="a", key=key) for key in "ab")
    >>> bool(same > other)  # This head looks for copies of its own token.
    True

    Attributes:
        folded: The weights, with the norms folded in.
        scales: Those whose means the circuits are divided by.
        inputs: The text of the tokens.
    """

    folded: Folded
    scales: Scales
    inputs: Vocabulary

    @property
    def heads(self) -> list[str]:
        return [str(head) for head in self.folded.heads()]

    @property
    def features(self) -> list[str]:
        """The labels along both axes of a circuit."""
        return [*self.inputs, *(f"pos {p}" for p in self.scales.axes["position"]), "bias"]

    @property
    def _length(self) -> int:
        return len(self.scales.axes["position"])

    def __getitem__(self, label: str | tuple[str, ...]) -> Float[Tensor, "query key"]:
        head, *paths = label if isinstance(label, tuple) else (label,)
        return self.circuit(head, *paths).values

    def at(
        self,
        *,
        head: str | None = None,
        query: str | None = None,
        key: str | None = None,
        query_path: str = DIRECT,
        key_path: str = DIRECT,
    ) -> Tensor:
        """The slice of `[head, query, key]` at the labels given.

        Args:
            head: Such as "1.2".
            query: A feature: a token, a position such as "pos 3", or "bias".
            key: Another.
            query_path: The heads that the query's feature comes through.
            key_path: Those that the key's comes through.

        Returns:
            A tensor with the other axes.
        """
        features = {axis: x for axis, x in (("query", query), ("key", key)) if x is not None}
        if head is not None:
            return self.circuit(head, query_path, key_path).at(**features)
        return torch.stack(
            [self.circuit(x, query_path, key_path).at(**features) for x in self.heads]
        )

    def circuit(self, head: str, query: str = DIRECT, key: str = DIRECT) -> Labelled:
        """A head's circuit through two paths. Pairs of positions that cannot meet are -inf."""
        values = dense(self.factored(head, query, key), f"The circuit of {head}")
        node = parse_head(self.folded, head)
        if not parse_path(self.folded, query):
            positions = slice(len(self.inputs), -1)
            hidden = self._cannot_meet(node, parse_path(self.folded, key))
            values[positions, positions].masked_fill_(hidden, -torch.inf)
        title = f"QK circuit of {node} (query: {query}, key: {key})"
        return Labelled(title, values, {"query": self.features, "key": self.features})

    def factored(self, head: str, query: str = DIRECT, key: str = DIRECT) -> FactoredMatrix:
        """The same as two thin factors, without the mask."""
        node = parse_head(self.folded, head)
        layer = self.folded.layers[node.layer]
        queries = self._side(node, layer.q.head(node.index), query) / layer.attention_scale
        keys = self._side(node, layer.k.head(node.index), key)
        return FactoredMatrix(queries, keys.T)

    def _side(self, head: Node, reader: Reader, label: str) -> Float[Tensor, "feature d_head"]:
        """The query or key that each feature gives, once it has come along a path."""
        path = parse_path(self.folded, label, below=head.layer)
        weight = reader.W / self.scales.mean[head.layer]
        first_layer = path[0].layer if path else head.layer
        rows = []
        for features in (self.folded.W_E, self._positions(first_layer)):
            carried = carry(self.folded, self.scales, path, features)
            rows.append(carried.A @ (carried.B @ weight))
        bias = self._bias_stream(head.layer) @ weight + reader.b
        rows.append(torch.zeros_like(bias)[None] if path else bias[None])
        return torch.cat(rows)

    def _positions(self, layer: int) -> Float[Tensor, "pos d_model"]:
        """Their embeddings, resized so that a layer's mean scale acts as their own mean would."""
        relative_scale = self.scales.values[layer].nanmean(0) / self.scales.mean[layer]
        return torch.as_tensor(self.folded.W_pos)[: self._length] / relative_scale[:, None]

    def _bias_stream(self, below: int) -> Float[Tensor, " d_model"]:
        """What biases alone put in the stream. It is alike at every key, so attention keeps it."""
        stream = torch.zeros_like(self.folded.W_E[0])
        for layer in self.folded.layers[:below]:
            stream = stream + layer.write(layer.values(stream, self.scales.mean[layer.index]))
        return stream

    def _cannot_meet(self, head: Node, key_path: Path) -> Bool[Tensor, "pos pos"]:
        """For each query, the positions from which no chain of attention leads along the path."""
        toks = torch.full((1, self._length), NO_TOKEN, device=self.folded.W_E.device)
        reach = torch.eye(self._length, device=toks.device)
        for node in (head, *reversed(key_path)):
            visible = ~self.folded.hidden(node.layer, toks)[0, 0]
            reach = (reach @ visible.float()).clamp(max=1)
        return reach == 0

    def top_tokens(
        self, head: str, token: str | int, k: int = 10, query: str = DIRECT, key: str = DIRECT
    ) -> Labelled:
        """The k key tokens that a query token scores highest, the query's bias included."""
        circuit = self.factored(head, query, key)
        row = int(self.inputs.ids(token))
        scores = (circuit.A[row] + circuit.A[-1]) @ circuit.B[:, : len(self.inputs)]
        return top_entries(scores, self.inputs, k, f"Scores of {head} from {self.inputs[row]!r}")

    def plot(
        self,
        heads: str | Sequence[str] | None = None,
        query: str = DIRECT,
        key: str = DIRECT,
        features: str = "all",
    ) -> Figure:
        """A heatmap of query features against key features for each head.

        Args:
            heads: Which heads. Default: the first 12 that come after both paths.
            query: The path that the query's feature comes through.
            key: The path that the key's comes through.
            features: "all", "tokens" or "positions".
        """
        return self._figure(heads=heads, query=query, key=key, features=features)

    def summary(self) -> str:
        return (
            f"Full QK circuits of {len(self.heads)} heads, over {len(self.inputs):,} tokens, "
            f"{self._length} positions and the bias\n{self.scales.summary()}:"
        )

    def preview(self) -> pd.DataFrame:
        return self.scales.preview()

    def to_frame(self) -> pd.DataFrame:
        frames = [self.circuit(head).to_frame().assign(head=head) for head in self.heads]
        return pd.concat(frames, ignore_index=True)


def full_qk_circuits(
    model: Model, toks: Inputs | None = None, *, task: TaskChoice = None
) -> QKCircuits:
    """See which tokens and positions each head prefers to attend to, from its weights.

    The score of a query feature x for a key feature y is (x W_Q + b_Q) · (y W_K + b_K) / √d. Tokens
    are divided by a norm's mean scale, and positions by their own mean scale.

    >>> import interp
    >>> full_qk_circuits(interp.load_model("first-unique"))["1.2", "direct", "0.1"].shape
    torch.Size([32, 32])

    Args:
        model: A Transformer without rotary positions.
        toks: The inputs to take the mean scales over. Default: as in `norm_scales`.
        task: Names the tokens and gives the samples. Default: the model's own.

    Returns:
        The circuits by head, and by the paths into its query and key.
    """
    family = TransformerFamily.of(model, task)
    batch, source = scale_inputs(family, toks)
    pieces = (Piece.EMBEDDING, *SCORING, *THROUGH_HEADS)
    # The probe is as long as the circuit, so that it meets any window that the circuit would.
    folded = checked_fold(family, "A QK circuit", pieces, probe=batch.length)
    require_heads(folded)
    require_position_free(folded)
    return QKCircuits(folded, measure_scales(family, folded, batch, source), family.vocabulary())


def require_position_free(folded: Folded) -> None:
    if folded.positions == "rotary":
        raise UnsupportedError(
            "A position-free QK circuit would not be exact: the model has rotary positions, so "
            "scores depend on distance; attention_by_path is exact for it."
        )
