"""Reading a live Transformer into `Folded` weights. The model itself is never touched."""

from dataclasses import replace

import torch
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.transformer import modules
from interp.models.transformer.config_fields import Feature, Piece, uncomputed_features
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer, Mlp, Reader
from interp.models.transformer.masks import masks_of
from interp.models.transformer.norms import Norm
from interp.nodes import SIDES

PROBE_LENGTH = 8
"""Tokens in the random input that a reading of the weights is tested on."""
SMALL_BELOW = 10**7
"""In parameters."""


def is_small(family: TransformerFamily) -> bool:
    return sum(weight.numel() for weight in family.model.parameters()) < SMALL_BELOW


def fold(
    family: TransformerFamily, length: int = PROBE_LENGTH, for_training: bool = False
) -> Folded:
    """Read a Transformer's weights, with rotary tables for inputs of up to `length` tokens.

    Only `for_training` do gradients flow from them back to the model.
    """
    with torch.set_grad_enabled(for_training):
        return _read(family, length, for_training)


def _read(family: TransformerFamily, length: int, for_training: bool) -> Folded:
    model = family.model
    if not model.embed.W_E.shape[1] == model.cfg.d_model == len(model.unembed.W_U):
        raise UnsupportedError(
            "This tool would not be exact: the model projects its embeddings to another width."
        )
    weights = _Weights(family, max(length, PROBE_LENGTH), for_training)
    layers = tuple(map(weights.layer, range(model.cfg.n_layers)))
    positions = model.cfg.positional_embedding_type
    features = uncomputed_features(model.cfg)
    if any(layer.has_mlp and layer.mlp is None for layer in layers):
        features.append(Feature("a kind of MLP that only it can run", (Piece.MLP,)))
    return Folded(
        W_E=weights.keep(modules.token_embeddings(model)),
        W_pos=weights.positions if positions == "standard" else None,
        layers=layers,
        unembed=weights.reader(modules.norm_of(model, "ln_final"), "unembed", "U"),
        n_heads=model.cfg.n_heads,
        causal=family.is_causal,
        masks=masks_of(model),
        positions=positions,
        features=tuple(features),
    )


class _Weights:
    """Takes the parts of a `Folded` from a model."""

    def __init__(self, family: TransformerFamily, length: int, for_training: bool) -> None:
        self.family = family
        self.model = family.model
        self.length = length
        self.for_training = for_training
        self.copies = not for_training and is_small(family)
        positions = modules.position_embeddings(self.model)
        self.positions = None if positions is None else self.keep(positions)

    def keep(self, weight: Tensor) -> Tensor:
        """A small model's weights are copied, so that a result outlives changes to the model."""
        if self.for_training:
            return weight
        return weight.detach().clone() if self.copies else weight.detach()

    def affine(self, place: str, letter: str) -> tuple[Tensor, Tensor]:
        """Such as `W_Q` and `b_Q`, for the letter Q. A missing bias is zero."""
        weight = modules.weight_of(self.model, f"{place}.W_{letter}")
        bias = modules.weight_of(self.model, f"{place}.b_{letter}")
        if weight is None:
            raise UnsupportedError(f"The model has no weight {place}.W_{letter}.")
        if bias is None:  # The heads share b_O, and each has its own of the others.
            bias = torch.zeros_like(weight[0, 0] if letter == "O" else weight[..., 0, :])
        return self.keep(weight), self.keep(bias)

    def reader(self, norm: Norm | None, place: str, letter: str) -> Reader:
        return Reader(norm, *self.affine(place, letter))

    def layer(self, index: int) -> Layer:
        model = self.model
        block = f"blocks.{index}"
        norm = modules.norm_of(model, f"{block}.ln1")
        W_O, b_O = self.affine(f"{block}.attn", "O")
        is_shortformer = model.cfg.positional_embedding_type == "shortformer"
        return Layer(
            index=index,
            sides={side: self.reader(norm, f"{block}.attn", side.upper()) for side in SIDES},
            W_O=W_O,
            b_O=b_O,
            attention_scale=modules.attention_scale(model, index),
            window=modules.window_of(model, index),
            rotary=modules.rotary_of(model, index, self.length),
            late_positions=self.positions if is_shortformer else None,
            has_mlp=not model.cfg.attn_only,
            mlp=None if model.cfg.attn_only else self.mlp(index, block),
            parallel=modules.is_parallel(model, index),
        )

    def mlp(self, index: int, block: str) -> Mlp | None:
        """None for a kind of MLP that `Mlp` does not compute."""
        model = self.model
        place = f"{block}.mlp"
        act_fn = modules.activation_of(model, index)
        has_weights = modules.weight_of(model, f"{place}.W_in") is not None
        if act_fn is None or model.cfg.act_fn == "solu_ln" or not has_weights:
            return None
        norm = modules.norm_of(model, f"{block}.ln2")
        inner = self.reader(norm, place, "in")
        W_out, b_out = self.affine(place, "out")
        if modules.weight_of(model, f"{place}.W_gate") is None:
            return Mlp(inner, None, act_fn, W_out, b_out)
        if not self.family.is_bridge:  # A HookedTransformer adds b_in after the gate.
            b_out = b_out + inner.raw_bias @ W_out
            inner = replace(inner, raw_bias=torch.zeros_like(inner.raw_bias))
        return Mlp(inner, self.reader(norm, place, "gate"), act_fn, W_out, b_out)
