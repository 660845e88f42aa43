"""What a Transformer's modules do, read from the modules themselves.

A bridge's config may be wrong about them: it can name a default activation, or a window that
nothing applies. So each function here asks the module that does the work. Weights come back in
HookedTransformer's layout. `circuits.pieces` tests all of this against the model's own run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from interp.models.transformer.norms import Norm
from interp.models.transformer.rotary import Rotary
from interp.models.transformer.versions import Model, hugging_face_config, is_bridge, is_causal


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def _softmax_linear_unit(x: Tensor) -> Tensor:
    return x * x.softmax(-1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": _squared_relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "solu": _softmax_linear_unit,
}
_ACTIVATION_ATTRIBUTES = ("act_fn", "act", "activation_fn", "gelu_impl")


def _lookup(model: Model, path: str) -> Any:
    """The module or weight at a dotted path, or None."""
    for step in path.split("."):
        model = model[int(step)] if step.isdigit() else getattr(model, step, None)
    return model


def _inner(model: Model, path: str) -> Any:
    """The module that does the work: in a bridge, the one that is wrapped."""
    module = _lookup(model, path)
    return getattr(module, "original_component", module)


def weight_of(model: Model, name: str) -> Tensor | None:
    """One weight by its HookedTransformer name, not copied. Shared keys are given once."""
    weight = None
    if not is_bridge(model) and not model.cfg.ungroup_grouped_query_attention:
        place, _, short = name.rpartition(".")
        weight = _lookup(model, f"{place}._{short}")
    if weight is None:
        weight = _lookup(model, name)
    return weight.detach() if isinstance(weight, Tensor) else None


def norm_of(model: Model, name: str) -> Norm | None:
    """The norm at `ln_final`, `blocks.0.ln1` and so on, or None where there is none."""
    module, inner = _lookup(model, name), _inner(model, name)
    if inner is None and name.endswith("ln2"):  # GPT-J's MLP reads the attention's norm.
        return norm_of(model, name.replace("ln2", "ln1"))
    if inner is None or isinstance(inner, nn.Identity):
        return None
    centres = "RMS" not in type(inner).__name__
    parts = ("weight", "bias") if is_bridge(model) else ("w", "b")
    weight, bias = (getattr(inner, part, None) for part in parts)
    weight, bias = (None if x is None else x.detach().clone() for x in (weight, bias))
    # Gemma stores its gain less 1. TransformerLens 4 says so on the module, and 3 in the config.
    in_config = getattr(model.cfg, "rmsnorm_uses_offset", False)
    if weight is not None and getattr(module, "uses_weight_offset", in_config):
        weight = weight + 1
    eps = getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", model.cfg.eps)
    return Norm(centres, float(eps), weight, bias)


def token_embeddings(model: Model) -> Float[Tensor, "vocab d_model"]:
    """What each token puts into the residual stream, after any scale or norm on the way."""
    table = model.embed.W_E.detach()
    if (scale := getattr(_inner(model, "embed"), "embed_scale", None)) is not None:
        table = table * scale
    if (norm := norm_of(model, "embed_ln" if is_bridge(model) else "embed.ln")) is not None:
        table = F.layer_norm(table, table.shape[1:], norm.weight, norm.bias, norm.eps)
    return table


def position_embeddings(model: Model) -> Float[Tensor, "n_ctx d_model"] | None:
    """Learned positions, if the model reads any."""
    if model.cfg.positional_embedding_type not in ("standard", "shortformer"):
        return None
    table = weight_of(model, "pos_embed.W_pos")
    unused = getattr(_inner(model, "pos_embed"), "offset", 0)  # OPT counts positions from 2.
    return None if table is None else table[unused:]


def attention_scale(model: Model, layer: int) -> float:
    """What a layer divides its query-key products by."""
    attention = _inner(model, f"blocks.{layer}.attn")
    if not is_bridge(model):
        return float(attention.attn_scale)
    if (config := hugging_face_config(model)) is None:
        return float(getattr(attention, "scale", model.cfg.d_head**0.5))
    if config.model_type == "gpt_neo":
        return 1.0
    return float(1 / getattr(attention, "scaling", model.cfg.d_head**-0.5))


def window_of(model: Model, layer: int) -> int | None:
    """How many positions a layer's query sees, its own included; or None for all of them."""
    attention = _inner(model, f"blocks.{layer}.attn")
    if not is_bridge(model):
        is_local = attention.attn_type == "local" and is_causal(model)
        return model.cfg.window_size if is_local else None
    if (config := hugging_face_config(model)) is None:
        return getattr(attention, "window", None)
    if config.model_type == "gpt_neo":
        return config.window_size if config.attention_layers[layer] == "local" else None
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


def rotary_of(model: Model, layer: int, length: int) -> Rotary | None:
    """A layer's rotation for this many positions, from the model's own tables if it has any."""
    if model.cfg.positional_embedding_type != "rotary":
        return None
    length, attention = min(length, model.cfg.n_ctx), _inner(model, f"blocks.{layer}.attn")
    found: Rotary | None
    if not is_bridge(model):
        found = _hooked_rotary(attention, length)
    elif hugging_face_config(model) is None:
        found = Rotary(attention.rotary.cos_cached, attention.rotary.sin_cached, adjacent=True)
    else:
        found = _hugging_face_rotary(model, attention, length)
    if found is None:
        return None
    cos, sin = (table[:length].to(model.embed.W_E) for table in (found.cos, found.sin))
    return Rotary(cos, sin, found.adjacent)


def _hooked_rotary(attention: Any, length: int) -> Rotary:
    cfg, sin, cos = attention.cfg, attention.rotary_sin, attention.rotary_cos
    if len(cos) < length:  # It keeps only the start of a long table.
        base = attention._rotary_base()
        sin, cos = attention.calculate_sin_cos_rotary(cfg.rotary_dim, length, base, cos.dtype)
    return Rotary(cos, sin, bool(cfg.rotary_adjacent_pairs))


def _hugging_face_rotary(model: Model, attention: Any, length: int) -> Rotary | None:
    shared = _inner(model, "rotary_emb") or _lookup(model, "original_model.transformer.rotary_emb")
    for owner in (attention, shared):  # GPT-J has one table, in one place or the other.
        if (both := getattr(owner, "embed_positions", None)) is not None:
            sin, cos = both.repeat_interleave(2, -1).chunk(2, -1)
            return Rotary(cos, sin, adjacent=True)
    if not isinstance(getattr(shared, "rope_type", None), str):
        return None
    like = model.embed.W_E[:1].detach()
    cos, sin = shared(like, torch.arange(length, device=like.device)[None])
    return Rotary(cos[0], sin[0], adjacent=False)


def is_parallel(model: Model, layer: int) -> bool:
    """Whether a layer's MLP reads the stream from before its attention."""
    if not is_bridge(model):
        return bool(model.cfg.parallel_attn_mlp)
    stated = hugging_face_config(model) is not None and model.cfg.parallel_attn_mlp
    return bool(getattr(_inner(model, f"blocks.{layer}"), "use_parallel_residual", stated))


def activation_of(model: Model, layer: int) -> str | None:
    """The name in `ACTIVATIONS` of the function that an MLP applies, found by calling it."""
    owners = _inner(model, f"blocks.{layer}.mlp"), _inner(model, f"blocks.{layer}")
    found = (getattr(owner, name, None) for owner in owners for name in _ACTIVATION_ATTRIBUTES)
    function = next(filter(callable, found), None)
    if function is None or (isinstance(function, nn.Module) and list(function.parameters())):
        return None
    # Wide enough to show clipping, and fine enough to tell GELU from its approximation.
    x = torch.tensor(
        [[[-1e3, -20, -3, -2, -1, -0.3, 0, 0.3, 1, 2, 3, 20, 1e3]]], dtype=torch.float64
    )
    x = torch.cat([x, x / 1e3], 1)
    theirs: Any = function(x.clone())
    for name, ours in ACTIVATIONS.items():
        if torch.allclose(ours(x), theirs, rtol=1e-7, atol=1e-7):
            return name
    return None


def rounds_to_float32(model: Model) -> bool:
    """Whether some step is computed in float32, whatever the dtype of the weights."""
    if not is_bridge(model):
        return getattr(model.cfg, "dtype", None) == torch.float32
    if hugging_face_config(model) is not None:
        return True
    return model.cfg.normalization_type not in ("LN", None) or model.cfg.final_rms
