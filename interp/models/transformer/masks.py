"""Named attention masks: part of a model's architecture, and recorded in its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interp.errors import InputError, unknown
from interp.models.transformer.modules import window_of
from interp.models.transformer.versions import Model, is_bridge, is_causal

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
    masks: Sequence[Mask],
    layer: int,
    toks: Int[Tensor, "batch pos"],
    causal: bool,
    window: int | None,
) -> Bool[Tensor, "_batch 1 pos pos"]:
    """Which keys each query of a layer cannot see. The batch axis is 1 where all rows agree."""
    position = torch.arange(toks.shape[1], device=toks.device)
    query, key = position.view(1, 1, -1, 1), position.view(1, 1, 1, -1)
    hidden = (key > query) & causal
    if window is not None:
        hidden = hidden | (key <= query - window)
    for mask in masks:
        if mask.layer in (None, layer):
            if mask.kind == "padding-keys":
                hidden = hidden | (toks[:, None, None, :] == mask.token)
            else:
                hidden = hidden | ((key == query) & (query > 0))
    return hidden & ~(hidden.all(-1, keepdim=True) & (key == query))


class _Masking:
    """Feeds a model's masks to its attention layers, ahead of any TransformerLens hook."""

    def __init__(self, model: Model, masks: Sequence[Mask]) -> None:
        self.masks = tuple(masks)
        self.causal = is_causal(model)
        self.windows = [window_of(model, layer) for layer in range(model.cfg.n_layers)]
        self.additive = not is_bridge(model)
        self.toks = torch.empty(0, 0, dtype=torch.long)

    def see_tokens(self, module: nn.Module, args: tuple) -> None:
        self.toks = args[0]

    def hide(self, layer: int, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        hidden = hidden_keys(self.masks, layer, self.toks, self.causal, self.windows[layer])
        if self.additive:
            penalty = torch.where(hidden, -torch.inf, 0.0)
            return args, kwargs | {"additive_attention_mask": penalty}
        return args, kwargs | {"attention_mask": hidden}


def attach_masks(model: Model, masks: Sequence[Mask]) -> None:
    """Make the masks part of a freshly built model."""
    if not masks:
        return
    layers = range(model.cfg.n_layers)
    for mask in masks:
        if mask.layer not in (None, *layers):
            raise InputError(f"{mask} names a layer that a {len(layers)}-layer model lacks.")
    masking = _Masking(model, masks)
    model.embed.register_forward_pre_hook(masking.see_tokens)
    for layer, block in enumerate(model.blocks):
        attention = getattr(block.attn, "original_component", block.attn)
        attention.register_forward_pre_hook(partial(masking.hide, layer), with_kwargs=True)
    model.interp_masks = masking.masks


def masks_of(model: Model) -> tuple[Mask, ...]:
    return getattr(model, "interp_masks", ())
