"""The one place that knows TransformerLens 3 (`HookedTransformer`) from 4 (`TransformerBridge`).

Everything else sees weights in HookedTransformer's layout, and hooks that agree in both.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.HookedRootModule import HookedRootModule as HookedRootModule

from interp.errors import InputError, UnsupportedError
from interp.models.architecture import Architecture
from interp.models.masks import Mask, hidden_keys

Model = Any
"""A HookedTransformer, a TransformerBridge or a pair model."""

HAS_HOOKED_TRANSFORMER = version("transformer-lens").startswith("3.")


class Norm(NamedTuple):
    """A normalisation layer, read from the module and not from the config."""

    centres: bool
    eps: float
    weight: Tensor | None
    bias: Tensor | None


def is_transformer(model: Model) -> bool:
    return hasattr(model, "unembed") and hasattr(model, "blocks") and hasattr(model, "hook_dict")


def _is_bridge(model: Model) -> bool:
    return hasattr(model, "original_model")


def build_transformer(architecture: Architecture, weights: Mapping[str, Tensor]) -> Model:
    """A TransformerLens model on the CPU, in the weights' dtype."""
    dtype = weights["embed.W_E"].dtype
    config = asdict(architecture) | {
        "attn_only": not architecture.d_mlp,
        "act_fn": architecture.act_fn or "relu",
        "init_weights": False,
        "device": "cpu",
        "dtype": dtype,
    }
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        if HAS_HOOKED_TRANSFORMER:
            from transformer_lens import HookedTransformer, HookedTransformerConfig

            model = HookedTransformer(HookedTransformerConfig(**config))
            model.load_state_dict(model.state_dict() | dict(weights))
        else:
            from transformer_lens.config import TransformerBridgeConfig
            from transformer_lens.model_bridge import TransformerBridge
            from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

            if architecture.rotary_dim and not architecture.rotary_adjacent_pairs:
                weights = _interleave_rotary(weights, architecture)
            native = TransformerBridgeConfig(**config | {"rotary_adjacent_pairs": True})
            model = TransformerBridge.boot_native(native, dtype=dtype)
            model.load_state_dict(convert_tl_checkpoint(dict(weights), native))
    return model.eval()


def in_float64(model: Model) -> Model:
    """A copy of any model in double precision, with the user's hooks."""
    precise = copy.deepcopy(model).double()
    if hasattr(precise.cfg, "dtype"):
        precise.cfg.dtype = torch.float64
    return precise


def rounds_to_float32(model: Model) -> bool:
    """A bridge computes RMSNorm in float32, whatever its dtype."""
    return (
        _is_bridge(model)
        and (final := norm_of(model, "ln_final")) is not None
        and not final.centres
    )


def _interleave_rotary(weights: Mapping[str, Tensor], shape: Architecture) -> dict[str, Tensor]:
    """Native bridges rotate adjacent coordinates, so bring each rotated pair together."""
    order = torch.arange(shape.d_head)
    order[: shape.rotary_dim] = order[: shape.rotary_dim].view(2, -1).T.flatten()
    return {k: w[..., order] if k.endswith(("_Q", "_K")) else w for k, w in weights.items()}


def fold_and_centre(model: Model) -> None:
    """Fold norms and value biases, and centre, as far as that keeps the probabilities.

    TransformerLens does this in float32, so models of any other dtype stay as they are.
    """
    if model.embed.W_E.dtype != torch.float32:
        return
    final = norm_of(model, "ln_final")
    options = {
        "fold_ln": final is not None and final.weight is not None,
        "center_writing_weights": final is not None and final.centres,
    }
    if _is_bridge(model):
        model.enable_compatibility_mode(disable_warnings=True, **options)
    else:
        model.process_weights_(**options)


def _lookup(model: Model, path: str) -> Any:
    for step in path.split("."):
        model = model[int(step)] if step.isdigit() else getattr(model, step, None)
    return model


def weight_of(model: Model, name: str) -> Tensor | None:
    """One weight, by its HookedTransformer name and in that layout, without copying it."""
    weight = _lookup(model, name)
    return weight.detach() if isinstance(weight, Tensor) else None


def norm_of(model: Model, name: str) -> Norm | None:
    """The norm at `ln_final`, `blocks.0.ln1` and so on, or None where there is none."""
    module = _lookup(model, name)
    inner = getattr(module, "original_component", module)
    if inner is None or isinstance(inner, nn.Identity):
        return None
    weight, bias = (weight_of(inner, short) for short in ("w", "b"))
    if _is_bridge(model):
        weight, bias = weight_of(inner, "weight"), weight_of(inner, "bias")
        if weight is not None and getattr(module, "uses_weight_offset", False):
            weight = weight + 1
    eps = getattr(inner, "eps", getattr(inner, "variance_epsilon", model.cfg.eps))
    return Norm("RMS" not in type(inner).__name__, float(eps), weight, bias)


def export_transformer(model: Model) -> tuple[Architecture, dict[str, Tensor]]:
    """What `build_transformer` needs in order to make this model again."""
    cfg, final = model.cfg, norm_of(model, "ln_final")
    fields = {name: getattr(cfg, name) for name in Architecture.__dataclass_fields__}
    fields["d_vocab_out"] = model.unembed.W_U.shape[1]
    fields["normalization_type"] = final and (
        ("LN" if final.centres else "RMS") + ("Pre" if final.weight is None else "")
    )
    if cfg.attn_only:
        fields |= {"d_mlp": None, "act_fn": None}
    if cfg.positional_embedding_type == "rotary":
        fields["rotary_dim"] = cfg.rotary_dim or cfg.d_head
        fields["rotary_adjacent_pairs"] = cfg.rotary_adjacent_pairs or _is_bridge(model)
    architecture = Architecture(**fields)
    weights = {}
    for name, shape in architecture.shapes().items():
        weight = weight_of(model, name)
        weights[name] = model.embed.W_E.new_zeros(shape) if weight is None else weight
    return architecture, weights


def attention_scale(model: Model, layer: int) -> float:
    """What a layer divides its query-key products by."""
    attention = model.blocks[layer].attn
    if not _is_bridge(model):
        return float(attention.attn_scale)
    inner = attention.original_component
    return float(
        getattr(inner, "scale", None) or 1 / getattr(inner, "scaling", model.cfg.d_head**-0.5)
    )


def rotate(
    model: Model, layer: int, x: Float[Tensor, "batch pos head d_head"]
) -> Float[Tensor, "batch pos head d_head"]:
    """Apply a layer's rotary embedding with the model's own tables."""
    attention = model.blocks[layer].attn
    if not _is_bridge(model):
        return attention.apply_rotary(x)
    if (rotary := getattr(attention.original_component, "rotary", None)) is None:
        raise UnsupportedError("This bridge does not expose its rotary embedding.")
    return rotary.apply_rope(x.transpose(1, 2), x.transpose(1, 2))[0].transpose(1, 2)


class _Masking:
    """Feeds a model's masks to its attention layers, ahead of any TransformerLens hook."""

    def __init__(self, masks: Sequence[Mask], causal: bool, additive: bool) -> None:
        self.masks, self.causal, self.additive = tuple(masks), causal, additive
        self.toks = torch.empty(0, 0, dtype=torch.long)

    def see_tokens(self, module: nn.Module, args: tuple) -> None:
        self.toks = args[0]

    def hide(self, layer: int, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        hidden = hidden_keys(self.masks, layer, self.toks, self.causal)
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
    masking = _Masking(masks, model.cfg.attention_dir == "causal", not _is_bridge(model))
    model.embed.register_forward_pre_hook(masking.see_tokens)
    for layer, block in enumerate(model.blocks):
        attention = getattr(block.attn, "original_component", block.attn)
        attention.register_forward_pre_hook(partial(masking.hide, layer), with_kwargs=True)
    model.interp_masks = masking.masks


def masks_of(model: Model) -> tuple[Mask, ...]:
    return getattr(model, "interp_masks", ())
