"""From an architecture and its weights to a TransformerLens model, under either version."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from interp.errors import CheckpointError, unknown
from interp.models.transformer.architecture import OFF, Architecture, Shapes
from interp.models.transformer.config_fields import RARE
from interp.models.transformer.interface import Transformer
from interp.models.transformer.modules import norm_of
from interp.models.transformer.versions import (
    HAS_HOOKED_TRANSFORMER,
    is_bridge,
    needs_version_3,
)

MAX_EXPERTS = 1024


def plain_name(name: str) -> str:
    """A HookedTransformer marks shared keys and values with an underscore. Our files do not.

    >>> plain_name("blocks.0.attn._W_K")
    'blocks.0.attn.W_K'
    """
    return re.sub(r"\._([Wb]_[KV])$", r".\1", name)


def build_transformer(architecture: Architecture, weights: Mapping[str, Tensor]) -> Transformer:
    """A model on the CPU, in the weights' dtype."""
    config = _config(architecture, weights["embed.W_E"].dtype)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        if not HAS_HOOKED_TRANSFORMER:
            from interp.models.transformer.native import build_bridge

            return build_bridge(architecture, weights, config).eval()
        model = _hooked_transformer(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[plain_name(name)])
    return model.eval()


def weight_shapes(architecture: Architecture) -> Shapes:
    """As `Architecture.shapes`, but asks TransformerLens about a model with rare features."""
    if not architecture.rare:
        return architecture.shapes()
    for name in architecture.rare:
        if name not in RARE:
            raise unknown("config field", name, RARE)
    if not HAS_HOOKED_TRANSFORMER:
        raise needs_version_3(architecture.rare)
    if architecture.rare.get("num_experts", 0) > MAX_EXPERTS:
        raise CheckpointError(f"it has more than the limit of {MAX_EXPERTS:,} experts")
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        empty = _hooked_transformer(_config(architecture, torch.float32))
    return {plain_name(name): tuple(weight.shape) for name, weight in empty.named_parameters()}


def _config(architecture: Architecture, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of a `HookedTransformerConfig` for this architecture."""
    fields = asdict(architecture)
    fields |= fields.pop("rare")
    return fields | {
        "attn_only": not architecture.d_mlp,
        "act_fn": architecture.act_fn or "relu",
        "init_weights": False,
        "device": "cpu",
        "dtype": dtype,
    }


def _hooked_transformer(config: Mapping[str, Any]) -> Transformer:
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    return HookedTransformer(HookedTransformerConfig(**config), move_to_device=False)


def can_fold(architecture: Architecture, dtype: torch.dtype) -> bool:
    """Whether TransformerLens's folding and centring are meant for this model."""
    return (
        dtype == torch.float32  # It works in float32, whatever it is given.
        and not architecture.rare
        and architecture.positional_embedding_type != "shortformer"
        and architecture.output_logits_soft_cap == OFF
        and architecture.act_fn != "solu_ln"
        and not (architecture.final_rms or architecture.post_embedding_ln or architecture.gated_mlp)
    )


def fold_and_centre(model: Transformer) -> None:
    """Fold norms and value biases, and centre, as far as that keeps the probabilities."""
    final = norm_of(model, "ln_final")
    options = {
        "fold_ln": final is not None and final.weight is not None,
        "center_writing_weights": final is not None and final.centres,
    }
    if is_bridge(model):
        model.enable_compatibility_mode(disable_warnings=True, **options)
    else:
        model.process_weights_(**options)
