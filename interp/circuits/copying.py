"""What a token does to its own logit, through each head."""

import torch
from torch import Tensor

from interp.circuits.ov import full_ov_circuits
from interp.circuits.paths import Node, label_of
from interp.models.transformer.versions import Model
from interp.tasks.batch import Batch


def own_logits(model: Model, heads: list[Node], toks: Tensor) -> tuple[Tensor, Tensor]:
    """What a token does to its own logit through each head: alone, and at most in size."""
    circuits, own, strongest = full_ov_circuits(model, Batch.of(toks)), [], []
    for head in heads:
        paths = [(head,), *((first, head) for first in heads if first.layer < head.layer)]
        factors = [circuits.factored(label_of(path)) for path in paths]
        diagonals = torch.stack(
            [(m.A * (m.B - m.B.mean(1, keepdim=True)).T).sum(1) for m in factors]
        )
        own.append(diagonals[0])
        strongest.append(diagonals.abs().amax(0))
    return torch.stack(own).float().cpu(), torch.stack(strongest).float().cpu()
