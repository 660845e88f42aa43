"""From a live Transformer back to an architecture and weights that would build it again."""

import math

from torch import Tensor

from interp.errors import CheckpointError
from interp.models.family import Weights
from interp.models.transformer.architecture import OFF, Architecture, Fields, window_fields
from interp.models.transformer.building import plain_name
from interp.models.transformer.config_fields import (
    CLASSIFIED,
    FAMILIES,
    IMPLEMENTED,
    fields_of,
    rare_fields,
)
from interp.models.transformer.interface import Transformer
from interp.models.transformer.modules import (
    activation_of,
    attention_scale,
    is_parallel,
    norm_of,
    position_embeddings,
    rotary_of,
    token_embeddings,
    weight_of,
    window_of,
)
from interp.models.transformer.norms import Norm
from interp.models.transformer.versions import hugging_face_config, is_bridge


def export_transformer(model: Transformer) -> tuple[Architecture, Weights]:
    """What `build_transformer` needs. For a bridge it is a reading that has yet to be tested."""
    stated = known_fields(model)
    fields = _common_fields(model, stated)
    if is_bridge(model):
        architecture = _bridge_architecture(model, fields)
        return architecture, _bridge_weights(model, architecture)
    weights = {plain_name(name): weight.detach() for name, weight in model.named_parameters()}
    return Architecture(**fields, rare=rare_fields(stated)), weights


def known_fields(model: Transformer) -> Fields:
    """The fields of its config. A model that sets an unclassified one is refused."""
    stated = fields_of(model.cfg)
    if strange := sorted(stated.keys() - CLASSIFIED):
        raise CheckpointError(f"it sets {strange[0]}, which this release does not know.")
    return stated


def _common_fields(model: Transformer, stated: Fields) -> Fields:
    """The config's fields, corrected by what the modules do."""
    fields = {name: stated[name] for name in IMPLEMENTED}
    fields |= _norm_fields(model)
    fields |= _scale_fields(model)
    fields |= window_fields([window_of(model, layer) for layer in range(model.cfg.n_layers)])
    fields["d_vocab_out"] = model.unembed.W_U.shape[1]
    if fields["n_key_value_heads"] == fields["n_heads"]:
        fields["n_key_value_heads"] = None
    if model.cfg.attn_only:
        fields |= {"d_mlp": None, "act_fn": None, "gated_mlp": False, "parallel_attn_mlp": False}
    return fields


def _norm_fields(model: Transformer) -> Fields:
    final = norm_of(model, "ln_final")
    inner = norm_of(model, "blocks.0.ln1") if model.cfg.n_layers else final
    fields: Fields = {"normalization_type": _norm_kind(inner), "final_rms": False}
    if inner is not None and final is not None:
        fields["final_rms"] = inner.centres and not final.centres
        fields["eps"] = final.eps
    return fields


def _norm_kind(norm: Norm | None) -> str | None:
    if norm is None:
        return None
    kind = "LN" if norm.centres else "RMS"
    is_folded = norm.weight is None
    return f"{kind}Pre" if is_folded else kind


def _scale_fields(model: Transformer) -> Fields:
    scales = [attention_scale(model, layer) for layer in range(model.cfg.n_layers)]
    is_usual = not scales or math.isclose(scales[0], model.cfg.d_head**0.5, rel_tol=1e-12)
    return {
        "use_attn_scale": True,
        "attn_scale": OFF if is_usual else scales[0],
        "scale_attn_by_inverse_layer_idx": len(set(scales)) > 1,
    }


def _bridge_architecture(model: Transformer, common: Fields) -> Architecture:
    model_type = getattr(hugging_face_config(model), "model_type", None)
    if model_type not in (None, *FAMILIES):
        raise CheckpointError(f"the format does not record {model_type} models.")
    fields: Fields = {**common, "post_embedding_ln": False}  # `token_embeddings` applies it.
    if fields["positional_embedding_type"] == "rotary":
        fields |= _rotary_fields(model)
    if fields["d_mlp"] and fields["n_layers"]:
        fields |= _mlp_fields(model)
    return Architecture(**fields)


def _rotary_fields(model: Transformer) -> Fields:
    rotary = rotary_of(model, layer=0, length=1)
    if rotary is None:
        raise CheckpointError("its rotary embedding cannot be read.")
    config = hugging_face_config(model)
    if config is None:
        scaling = getattr(model.cfg, "rope_scaling", None) or {}
        base = model.cfg.rotary_base
    else:
        scaling = getattr(config, "rope_parameters", None) or {}
        base = scaling.get("rope_theta", Architecture.rotary_base)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind != "default":
        raise CheckpointError(f"the format does not record its {kind} scaling of rotary angles.")
    return {
        "rotary_dim": rotary.cos.shape[1],
        "rotary_adjacent_pairs": rotary.adjacent,
        "rotary_base": base,
    }


def _mlp_fields(model: Transformer) -> Fields:
    W_in = weight_of(model, "blocks.0.mlp.W_in")
    if W_in is None:
        raise CheckpointError("the format does not record its kind of MLP.")
    fields: Fields = {"d_mlp": W_in.shape[1], "parallel_attn_mlp": is_parallel(model, 0)}
    if model.cfg.act_fn != "solu_ln":  # Calling the function would not show the norm after it.
        fields["act_fn"] = activation_of(model, 0)
    return fields


def _bridge_weights(model: Transformer, architecture: Architecture) -> Weights:
    """One that the bridge lacks, such as a bias, is all zeros."""
    weights = {}
    for name, shape in architecture.shapes().items():
        weight = _bridge_weight(model, name)
        weights[name] = model.embed.W_E.new_zeros(shape) if weight is None else weight
    return weights


def _bridge_weight(model: Transformer, name: str) -> Tensor | None:
    owner, _, short_name = name.rpartition(".")
    if short_name == "W_E":
        return token_embeddings(model)
    if short_name == "W_pos":
        return position_embeddings(model)
    if short_name not in ("w", "b"):
        return weight_of(model, name)
    norm = norm_of(model, owner)
    if norm is None:
        return None
    return norm.weight if short_name == "w" else norm.bias
