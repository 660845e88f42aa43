"""Named attention masks: part of a model's architecture, and recorded in its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interp.errors import InputError, unknown
from interp.models.transformer.interface import Transformer
from interp.models.transformer.modules import window_of
from interp.models.transformer.versions import is_bridge, is_causal

KINDS = ("no-self-attention", "padding-keys")


@dataclass(frozen=True)
class Mask:
    """Hide some keys from a Transformer's attention, in training and ever after.

    Pass masks to `train` as `masks=`. Position 0 may always attend to itself, and so may any
    position that would otherwise see nothing.

    >>> import interp
    >>> masks = [Mask("no-self-attention", layer=0)]
    >>> masks_of(interp.train("first-unique", masks=masks, steps=1, progress=False))
    (Mask(kind='no-self-attention', layer=0, token=None),)

    Attributes:
        kind: "no-self-attention" hides each position from itself, and "padding-keys" hides every
            position that holds `token`.
        layer: The layer that it applies to. Default: all of them.
        token: The id of the padding, for "padding-keys" only.
    """

    kind: str
    layer: int | None = None
    token: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("mask", self.kind, KINDS)
        needs_token = self.kind == "padding-keys"
        has_token = isinstance(self.token, int)
        if needs_token != has_token:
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
    query = rearrange(position, "query -> 1 1 query 1")
    key = rearrange(position, "key -> 1 1 1 key")
    is_own = key == query
    hidden = key > query if causal else torch.zeros_like(is_own)
    if window is not None:
        hidden = hidden | (key <= query - window)
    for mask in masks:
        if mask.layer not in (None, layer):
            continue
        if mask.kind == "padding-keys":
            hidden = hidden | rearrange(toks == mask.token, "batch key -> batch 1 1 key")
        else:
            hidden = hidden | (is_own & (query > 0))
    sees_nothing = hidden.all(-1, keepdim=True)
    return hidden & ~(sees_nothing & is_own)


class _Masking:
    """Feeds a model's masks to its attention layers, ahead of any TransformerLens hook."""

    def __init__(self, model: Transformer, masks: Sequence[Mask]) -> None:
        self.masks = tuple(masks)
        self.causal = is_causal(model)
        self.windows = [window_of(model, layer) for layer in range(model.cfg.n_layers)]
        self.is_bridge = is_bridge(model)
        self.toks = torch.empty(0, 0, dtype=torch.long)

    def see_tokens(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        """Runs before the embedding, since attention is not given the tokens."""
        self.toks = args[0]

    def hide(
        self, layer: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Runs before a layer's attention, and adds the mask to its arguments."""
        hidden = hidden_keys(self.masks, layer, self.toks, self.causal, self.windows[layer])
        if self.is_bridge:
            return args, kwargs | {"attention_mask": hidden}
        penalty = torch.where(hidden, -torch.inf, 0.0)
        return args, kwargs | {"additive_attention_mask": penalty}


def attach_masks(model: Transformer, masks: Sequence[Mask]) -> None:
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
    vars(model)["interp_masks"] = masking.masks


def masks_of(model: object) -> tuple[Mask, ...]:
    """Those that `attach_masks` gave the model."""
    return getattr(model, "interp_masks", ())
