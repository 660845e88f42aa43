"""What a token does to its own logit, through each head."""

from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.circuits.ov import OVCircuits
from interp.circuits.paths import Path, label_of


class OwnLogits(NamedTuple):
    """Each is compared with the token's mean effect over all the outputs."""

    alone: Float[Tensor, "head token"]
    """Through the head by itself."""
    strongest: Float[Tensor, "head token"]
    """The largest in size, over the paths of one or two heads that end in the head."""


def own_logits(circuits: OVCircuits) -> OwnLogits:
    """For a model whose outputs are its tokens. The result is on the CPU."""
    alone = []
    strongest = []
    for head in circuits.folded.heads():
        paths = [(head,), *((first, head) for first in circuits.folded.heads(below=head.layer))]
        diagonals = torch.stack([_diagonal(circuits, path) for path in paths])
        alone.append(diagonals[0])
        strongest.append(diagonals.abs().amax(0))
    return OwnLogits(torch.stack(alone).float().cpu(), torch.stack(strongest).float().cpu())


def _diagonal(circuits: OVCircuits, path: Path) -> Float[Tensor, " token"]:
    circuit = circuits.factored(label_of(path))
    centred = circuit.B - circuit.B.mean(1, keepdim=True)
    return einsum(circuit.A, centred, "token inner, inner token -> token")
