"""Named attention masks: part of a model's architecture, and recorded in its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, unknown

KINDS = ("no-self-attention", "padding-keys")


@dataclass(frozen=True)
class Mask:
    """`Mask("no-self-attention", layer=0)`, or `Mask("padding-keys", token=pad_id)`.

    Without `layer` it applies to all layers. Position 0 may always attend to itself, and so may
    any position that would otherwise see nothing.
    """

    kind: str
    layer: int | None = None
    token: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("mask", self.kind, KINDS)
        if (self.kind == "padding-keys") != isinstance(self.token, int):
            raise InputError(f"A padding-keys mask, and no other, takes a token id; got {self}.")


def hidden_keys(
    masks: Sequence[Mask], layer: int, toks: Int[Tensor, "batch pos"], causal: bool
) -> Bool[Tensor, "_batch 1 pos pos"]:
    """Which keys each query of a layer cannot see. The batch axis is 1 where all rows agree."""
    position = torch.arange(toks.shape[1], device=toks.device)
    query, key = position.view(1, 1, -1, 1), position.view(1, 1, 1, -1)
    hidden = (key > query) & causal
    for mask in masks:
        if mask.layer in (None, layer):
            if mask.kind == "padding-keys":
                hidden = hidden | (toks[:, None, None, :] == mask.token)
            else:
                hidden = hidden | ((key == query) & (query > 0))
    return hidden & ~(hidden.all(-1, keepdim=True) & (key == query))
