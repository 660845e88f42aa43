"""From a live Transformer back to an architecture and weights that would build it again."""

from typing import Any

from torch import Tensor

from interp.errors import CheckpointError
from interp.models.transformer.architecture import OFF, Architecture
from interp.models.transformer.building import plain_name
from interp.models.transformer.config_fields import (
    CLASSIFIED,
    FAMILIES,
    IMPLEMENTED,
    fields_of,
    rare_fields,
)
from interp.models.transformer.modules import (
    Norm,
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
from interp.models.transformer.versions import Model, hugging_face_config, is_bridge

Export = tuple[Architecture, dict[str, Tensor]]


def export_transformer(model: Model) -> Export:
    """What `build_transformer` needs. For a bridge it is a reading that has yet to be tested."""
    stated = fields_of(model.cfg)
    if strange := sorted(stated.keys() - CLASSIFIED):
        raise CheckpointError(f"it sets {strange[0]}, which this release does not know.")
    fields = {name: stated[name] for name in IMPLEMENTED}
    fields |= _norm_fields(model) | _scale_fields(model) | _window_fields(model)
    fields["d_vocab_out"] = model.unembed.W_U.shape[1]
    if fields["n_key_value_heads"] == fields["n_heads"]:
        fields["n_key_value_heads"] = None
    if model.cfg.attn_only:
        fields |= {"d_mlp": None, "act_fn": None, "gated_mlp": False, "parallel_attn_mlp": False}
    if is_bridge(model):
        return _export_bridge(model, fields)
    weights = {plain_name(name): weight.detach() for name, weight in model.named_parameters()}
    return Architecture(**fields, rare=rare_fields(stated)), weights


def _norm_kind(norm: Norm | None) -> str | None:
    if norm is None:
        return None
    kind = "LN" if norm.centres else "RMS"
    return f"{kind}Pre" if norm.weight is None else kind


def _norm_fields(model: Model) -> dict[str, Any]:
    final = norm_of(model, "ln_final")
    inner = norm_of(model, "blocks.0.ln1") if model.cfg.n_layers else final
    fields: dict[str, Any] = {"normalization_type": _norm_kind(inner), "final_rms": False}
    if inner is not None and final is not None:
        fields |= {"final_rms": inner.centres and not final.centres, "eps": final.eps}
    return fields


def _scale_fields(model: Model) -> dict[str, Any]:
    scales = [attention_scale(model, layer) for layer in range(model.cfg.n_layers)]
    usual = not scales or abs(scales[0] / model.cfg.d_head**0.5 - 1) < 1e-12
    return {
        "use_attn_scale": True,
        "attn_scale": OFF if usual else scales[0],
        "scale_attn_by_inverse_layer_idx": len(set(scales)) > 1,
    }


def _window_fields(model: Model) -> dict[str, Any]:
    windows = [window_of(model, layer) for layer in range(model.cfg.n_layers)]
    size = next(filter(None, windows), None)
    kinds = ["global" if window is None else "local" for window in windows]
    return {"use_local_attn": bool(size), "window_size": size, "attn_types": size and kinds}


def _rotary_fields(model: Model) -> dict[str, Any]:
    if (rotary := rotary_of(model, 0, 1)) is None:
        raise CheckpointError("its rotary embedding cannot be read.")
    fields = {"rotary_dim": rotary.cos.shape[1], "rotary_adjacent_pairs": rotary.adjacent}
    if (config := hugging_face_config(model)) is None:
        scaling = getattr(model.cfg, "rope_scaling", None) or {}
        base = model.cfg.rotary_base
    else:
        scaling = getattr(config, "rope_parameters", None) or {}
        base = scaling.get("rope_theta", 10_000)
    if (kind := scaling.get("rope_type", scaling.get("type", "default"))) != "default":
        raise CheckpointError(f"the format does not record its {kind} scaling of rotary angles.")
    return fields | {"rotary_base": base}


def _export_bridge(model: Model, fields: dict[str, Any]) -> Export:
    if (family := getattr(hugging_face_config(model), "model_type", None)) not in (None, *FAMILIES):
        raise CheckpointError(f"the format does not record {family} models.")
    fields["post_embedding_ln"] = False  # `token_embeddings` has applied it.
    if fields["positional_embedding_type"] == "rotary":
        fields |= _rotary_fields(model)
    if fields["d_mlp"] and fields["n_layers"]:
        if (W_in := weight_of(model, "blocks.0.mlp.W_in")) is None:
            raise CheckpointError("the format does not record its kind of MLP.")
        fields["d_mlp"] = W_in.shape[1]
        fields["parallel_attn_mlp"] = is_parallel(model, 0)
        if fields["act_fn"] != "solu_ln":
            fields["act_fn"] = activation_of(model, 0)
    architecture = Architecture(**fields)
    weights = {}
    for name, shape in architecture.shapes().items():
        weight = _bridge_weight(model, name)
        weights[name] = model.embed.W_E.new_zeros(shape) if weight is None else weight
    return architecture, weights


def _bridge_weight(model: Model, name: str) -> Tensor | None:
    place, _, short = name.rpartition(".")
    if short == "W_E":
        return token_embeddings(model)
    if short == "W_pos":
        return position_embeddings(model)
    if short in ("w", "b"):
        norm = norm_of(model, place)
        return None if norm is None else norm.weight if short == "w" else norm.bias
    return weight_of(model, name)
