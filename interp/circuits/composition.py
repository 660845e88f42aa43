"""Composition scores: how much of what one head writes a later head can read."""

import torch
from einops import rearrange
from transformer_lens.FactoredMatrix import FactoredMatrix
from transformer_lens.utilities import matrix

from interp.circuits.paths import require_heads
from interp.circuits.qk import require_position_free
from interp.errors import unknown
from interp.models.family import Model, TaskChoice
from interp.models.precision import widened
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Layer
from interp.models.transformer.pieces import SCORING, THROUGH_HEADS, checked_fold
from interp.results import Labelled

KINDS = ("Q", "K", "V")


def composition_scores(model: Model, kind: str = "K", *, task: TaskChoice = None) -> Labelled:
    """Guess from the weights alone which heads feed which.

    The score is ‖A B‖ / ‖A‖ ‖B‖, where A is what one head writes and B is what a later one reads.

    >>> import interp
    >>> composition_scores(interp.load_model("first-unique"), "K").values.shape
    torch.Size([6, 6])

    Args:
        model: A Transformer.
        kind: "Q", "K" or "V": whether the later head's query, key or value reads.
        task: Only checked against the model, since no input is run.

    Returns:
        The scores by `source` head and `reader` head, and NaN where the reader is not later.
    """
    family = TransformerFamily.of(model, task)
    kind = str(kind).upper()
    if kind not in KINDS:
        raise unknown("kind of composition", kind, KINDS)
    pieces = THROUGH_HEADS if kind == "V" else (*THROUGH_HEADS, *SCORING)
    folded = checked_fold(family, f"{kind}-composition", pieces)
    require_heads(folded)
    if kind != "V":
        require_position_free(folded)

    writes = [_circuit(layer, "V") for layer in folded.layers]
    each_head = (len(folded.layers), folded.n_heads)
    scores = writes[0].A.new_full((*each_head, *each_head), torch.nan)
    for later in folded.layers:
        reads = _circuit(later, kind)
        for earlier in range(later.index):
            scores[earlier, :, later.index] = matrix.composition_scores(writes[earlier], reads)
    values = rearrange(scores, "layer source later reader -> (layer source) (later reader)")
    heads = [str(head) for head in folded.heads()]
    return Labelled(f"{kind}-composition", values, {"source": heads, "reader": heads})


def _circuit(layer: Layer, kind: str) -> FactoredMatrix:
    """Each head's OV or QK matrix, with the side that reads first. SVD has no half precision."""
    if kind == "V":
        return FactoredMatrix(widened(layer.v.W), widened(layer.W_O))
    qk = FactoredMatrix(widened(layer.q.W), widened(layer.k.W.mT))
    return qk if kind == "Q" else qk.T
