"""What a Transformer's modules do, read from the modules themselves.

A bridge's config may be wrong about them: it can name a default activation, or a window that
nothing applies. So each function here asks the module that does the work. Weights come back in
HookedTransformer's layout. `pieces` tests all of this against the model's own run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn

from interp.models.transformer.interface import Transformer
from interp.models.transformer.norms import Norm
from interp.models.transformer.rotary import Rotary
from interp.models.transformer.versions import hugging_face_config, is_bridge, is_causal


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
"""Where the libraries keep an MLP's activation function."""
_TELLING_INPUTS = (-1e3, -20, -3, -2, -1, -0.3, 0, 0.3, 1, 2, 3, 20, 1e3)
"""Wide enough to show clipping, and fine enough to tell GELU from its approximation."""


def _lookup(model: Transformer, path: str) -> Any:
    """The module or weight at a dotted path, or None."""
    found: Any = model
    for step in path.split("."):
        found = found[int(step)] if step.isdigit() else getattr(found, step, None)
    return found


def _inner(model: Transformer, path: str) -> Any:
    """The module that does the work: in a bridge, the one that is wrapped."""
    module = _lookup(model, path)
    return getattr(module, "original_component", module)


def _attention(model: Transformer, layer: int) -> Any:
    return _inner(model, f"blocks.{layer}.attn")


def weight_of(model: Transformer, name: str) -> Tensor | None:
    """One weight by its HookedTransformer name, neither copied nor detached.

    Shared keys and values are given once.
    """
    weight = None
    if not is_bridge(model) and not model.cfg.ungroup_grouped_query_attention:
        # A HookedTransformer keeps shared keys and values under `_W_K` and so on.
        owner, _, short_name = name.rpartition(".")
        weight = _lookup(model, f"{owner}._{short_name}")
    if weight is None:
        weight = _lookup(model, name)
    return weight if isinstance(weight, Tensor) else None


def norm_of(model: Transformer, name: str) -> Norm | None:
    """The norm at `ln_final`, `blocks.0.ln1` and so on, or None where there is none."""
    inner = _inner(model, name)
    if inner is None and name.endswith("ln2"):  # GPT-J's MLP reads the attention's norm.
        return norm_of(model, name.replace("ln2", "ln1"))
    if inner is None or isinstance(inner, nn.Identity):
        return None
    centres = "RMS" not in type(inner).__name__
    eps = getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", model.cfg.eps)
    gain = _copy_of(inner, "weight" if is_bridge(model) else "w")
    bias = _copy_of(inner, "bias" if is_bridge(model) else "b")
    if gain is not None and _stores_gain_minus_one(model, name):
        gain = gain + 1
    return Norm(centres, float(eps), gain, bias)


def _copy_of(module: object, name: str) -> Tensor | None:
    weight = getattr(module, name, None)
    return None if weight is None else weight.clone()


def _stores_gain_minus_one(model: Transformer, norm_name: str) -> bool:
    """As Gemma does. TransformerLens 4 says so on the module, and 3 in the config."""
    in_config = getattr(model.cfg, "rmsnorm_uses_offset", False)
    return bool(getattr(_lookup(model, norm_name), "uses_weight_offset", in_config))


def token_embeddings(model: Transformer) -> Float[Tensor, "vocab d_model"]:
    """What each token puts into the residual stream, after any scale or norm on the way."""
    table = model.embed.W_E
    scale = getattr(_inner(model, "embed"), "embed_scale", None)
    if scale is not None:
        table = table * scale
    norm = norm_of(model, "embed_ln" if is_bridge(model) else "embed.ln")
    if norm is not None:
        table = F.layer_norm(table, table.shape[1:], norm.weight, norm.bias, norm.eps)
    return table


def position_embeddings(model: Transformer) -> Float[Tensor, "n_ctx d_model"] | None:
    """Learned positions, if the model reads any."""
    if model.cfg.positional_embedding_type not in ("standard", "shortformer"):
        return None
    table = weight_of(model, "pos_embed.W_pos")
    unused = getattr(_inner(model, "pos_embed"), "offset", 0)  # OPT counts positions from 2.
    return None if table is None else table[unused:]


def attention_scale(model: Transformer, layer: int) -> float:
    """What a layer divides its query-key products by."""
    attention = _attention(model, layer)
    if not is_bridge(model):
        return float(attention.attn_scale)
    if (config := hugging_face_config(model)) is None:
        return float(getattr(attention, "scale", model.cfg.d_head**0.5))
    if config.model_type == "gpt_neo":
        return 1.0
    if type(model.blocks[layer].attn).__name__ == "JointQKVAttentionBridge":
        return _scale_of_joint_bridge(model, layer)
    return float(1 / getattr(attention, "scaling", model.cfg.d_head**-0.5))


def _scale_of_joint_bridge(model: Transformer, layer: int) -> float:
    """GPT-2's bridge computes the scores itself, and never calls the attention that it wraps.

    It divides by √d_head even if the Hugging Face config has `scale_attn_weights=False`.
    """
    scale = float(model.cfg.d_head**0.5)
    if model.cfg.scale_attn_by_inverse_layer_idx:
        scale *= layer + 1
    return scale


def window_of(model: Transformer, layer: int) -> int | None:
    """How many positions a layer's query sees, its own included; or None for all of them."""
    attention = _attention(model, layer)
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


def rotary_of(model: Transformer, layer: int, length: int) -> Rotary | None:
    """A layer's rotation for this many positions, from the model's own tables if it has any."""
    if model.cfg.positional_embedding_type != "rotary":
        return None
    length = min(length, model.cfg.n_ctx)
    attention = _attention(model, layer)
    found: Rotary | None
    if not is_bridge(model):
        found = _hooked_rotary(attention, length)
    elif hugging_face_config(model) is None:
        found = Rotary(attention.rotary.cos_cached, attention.rotary.sin_cached, adjacent=True)
    else:
        found = _hugging_face_rotary(model, attention, length)
    if found is None:
        return None
    cos = found.cos[:length].to(model.embed.W_E)
    sin = found.sin[:length].to(model.embed.W_E)
    return Rotary(cos, sin, found.adjacent)


def _hooked_rotary(attention: Any, length: int) -> Rotary:
    cfg = attention.cfg
    sin = attention.rotary_sin
    cos = attention.rotary_cos
    if len(cos) < length:  # It keeps only the start of a long table.
        base = attention._rotary_base()
        sin, cos = attention.calculate_sin_cos_rotary(cfg.rotary_dim, length, base, cos.dtype)
    return Rotary(cos, sin, bool(cfg.rotary_adjacent_pairs))


def _hugging_face_rotary(model: Transformer, attention: Any, length: int) -> Rotary | None:
    shared = _inner(model, "rotary_emb") or _lookup(model, "original_model.transformer.rotary_emb")
    for owner in (attention, shared):  # GPT-J has one table, in one place or the other.
        table = getattr(owner, "embed_positions", None)
        if table is not None:
            sin, cos = repeat(table, "pos (wave pair) -> wave pos (pair two)", wave=2, two=2)
            return Rotary(cos, sin, adjacent=True)
    if not isinstance(getattr(shared, "rope_type", None), str):
        return None
    example = model.embed.W_E[:1].detach()  # The module takes its dtype and device from this.
    positions = torch.arange(length, device=example.device)
    cos, sin = shared(example, positions[None])
    return Rotary(cos[0], sin[0], adjacent=False)


def is_parallel(model: Transformer, layer: int) -> bool:
    """Whether a layer's MLP reads the stream from before its attention."""
    if not is_bridge(model):
        return bool(model.cfg.parallel_attn_mlp)
    # A native bridge accepts the config's field and ignores it.
    in_config = hugging_face_config(model) is not None and model.cfg.parallel_attn_mlp
    block = _inner(model, f"blocks.{layer}")
    return bool(getattr(block, "use_parallel_residual", in_config))


def activation_of(model: Transformer, layer: int) -> str | None:
    """The name in `ACTIVATIONS` of the function that an MLP applies, found by calling it."""
    function = _activation_function(model, layer)
    has_weights = isinstance(function, nn.Module) and bool(list(function.parameters()))
    if function is None or has_weights:
        return None
    wide = torch.tensor(_TELLING_INPUTS, dtype=torch.float64)
    narrow = wide / wide.max()  # A softmax over the wide ones would be all at one place.
    x = rearrange([wide, narrow], "pos neuron -> 1 pos neuron")
    theirs = function(x.clone())
    for name, ours in ACTIVATIONS.items():
        if torch.allclose(ours(x), theirs, rtol=1e-7, atol=1e-7):
            return name
    return None


def _activation_function(model: Transformer, layer: int) -> Callable[[Tensor], Tensor] | None:
    """It is on the MLP, or on the block where the MLP is not a module of its own."""
    for path in (f"blocks.{layer}.mlp", f"blocks.{layer}"):
        owner = _inner(model, path)
        for attribute in _ACTIVATION_ATTRIBUTES:
            function = getattr(owner, attribute, None)
            if callable(function):
                return function
    return None


def rounds_to_float32(model: Transformer) -> bool:
    """Whether some step is computed in float32, whatever the dtype of the weights."""
    if not is_bridge(model):
        return getattr(model.cfg, "dtype", None) == torch.float32
    if hugging_face_config(model) is not None:
        return True
    return model.cfg.normalization_type not in ("LN", None) or model.cfg.final_rms
