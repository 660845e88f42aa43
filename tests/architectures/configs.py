"""Models with unusual config fields, and a forward pass that shares no code with anything."""

import torch
import torch.nn.functional as F

from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import build_transformer
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER

BASE = {"n_layers": 2, "n_heads": 4, "d_model": 16, "d_head": 4, "n_ctx": 8, "d_vocab": 23}
BASE |= {"d_vocab_out": 23, "d_mlp": 20, "act_fn": "gelu"}
ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 4}
LOCAL = {"use_local_attn": True, "window_size": 2, "attn_types": ["global", "local"]}

FEATURES = {
    "Bidirectional attention": {"attention_dir": "bidirectional"},
    "RMSNorm": {"normalization_type": "RMS"},
    "No norm": {"normalization_type": None},
    "Folded norms": {"normalization_type": "LNPre"},
    "A final RMSNorm": {"final_rms": True},
    "Another eps": {"eps": 0.3},
    "A norm after the embedding": {"post_embedding_ln": True},
    "Rotary positions": ROTARY | {"rotary_base": 7},
    "Partial rotary, in adjacent pairs": ROTARY | {"rotary_dim": 2, "rotary_adjacent_pairs": True},
    "Shortformer positions": {"positional_embedding_type": "shortformer"},
    "ALiBi": {"positional_embedding_type": "alibi"},
    "Grouped keys": {"n_key_value_heads": 2},
    "A local window": LOCAL,
    "Unscaled attention": {"use_attn_scale": False},
    "Attention scaled by layer": {"attn_scale": 1.5, "scale_attn_by_inverse_layer_idx": True},
    "Gated MLPs": {"gated_mlp": True, "act_fn": "silu"},
    "SoLU with its norm": {"act_fn": "solu_ln"},
    "Parallel blocks": {"parallel_attn_mlp": True},
    "Soft-capped scores": {"attn_scores_soft_cap": 1.5},
    "Soft-capped logits": {"output_logits_soft_cap": 2.0},
}
ONLY_IN_VERSION_3 = {
    "YaRN": ROTARY | {"use_yarn_rope": True, "yarn_factor": 4.0, "yarn_attention_factor": 1.3},
    "A norm on queries and keys": {"use_qk_norm": True},
    "Clipped queries, keys and values": {"clip_qkv": 0.8},
    "Attention sinks": {"use_attention_sinks": True},
    "Norms after each sublayer": {
        "use_normalization_before_and_after": True,
        "normalization_type": "RMS",
    },
    "A mixture of experts": {"num_experts": 3, "experts_per_token": 2, "gated_mlp": True},
    "Per-head inputs and results": {
        "use_split_qkv_input": True,
        "use_attn_result": True,
        "use_hook_mlp_in": True,
    },
    "Grouped keys, ungrouped": {"n_key_value_heads": 2, "ungroup_grouped_query_attention": True},
}
BUILDABLE = FEATURES | ONLY_IN_VERSION_3 if HAS_HOOKED_TRANSFORMER else FEATURES


def _random(name, shape, generator):
    return 0.35 * torch.randn(shape, generator=generator) + name.endswith(".w")


def random_state(config, seed=0):
    """A state dict in HookedTransformer's layout, with every gain and bias random."""
    generator = torch.Generator().manual_seed(seed)
    shapes = Architecture(**BASE | config).shapes()
    return {name: _random(name, shape, generator) for name, shape in shapes.items()}


def configured(config, dtype=torch.float32, seed=0):
    """A user's own HookedTransformer where there is such a class, and otherwise a bridge."""
    if not HAS_HOOKED_TRANSFORMER:
        weights = {name: x.to(dtype) for name, x in random_state(config, seed).items()}
        return build_transformer(Architecture(**BASE | config), weights)
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    with torch.random.fork_rng(devices=[]):
        model = HookedTransformer(
            HookedTransformerConfig(**BASE | config, device="cpu", dtype=dtype)
        )
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        weight.data = _random(name, weight.shape, generator).to(dtype)
    return model.eval()


def plain_logits(config, state, toks):
    """What a HookedTransformer with these weights gives, for any one of `FEATURES`."""
    cfg, w = {"normalization_type": "LN", "eps": 1e-5} | BASE | config, state
    kind, length = cfg.get("positional_embedding_type", "standard"), toks.shape[1]
    back = torch.arange(length)[:, None] - torch.arange(length)

    def norm(x, name, style=cfg["normalization_type"]):
        if style is None:
            return x
        x = x - x.mean(-1, keepdim=True) if style.startswith("LN") else x
        x = x / (x.square().mean(-1, keepdim=True) + cfg["eps"]).sqrt()
        return x * w.get(f"{name}.w", 1) + w.get(f"{name}.b", 0)

    def capped(x, field):
        return cfg[field] * (x / cfg[field]).tanh() if field in cfg else x

    def rotated(x):
        x, pairs = x.clone(), cfg["rotary_dim"] // 2
        for i in range(pairs):
            a, b = (2 * i, 2 * i + 1) if cfg.get("rotary_adjacent_pairs") else (i, i + pairs)
            angle = torch.arange(length) * cfg.get("rotary_base", 10_000) ** (-i / pairs)
            turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angle)
            x[..., a], x[..., b] = turned.real, turned.imag
        return x

    def head(x, layer, h):
        at, shared = f"blocks.{layer}.attn", h * cfg.get("n_key_value_heads", 4) // 4
        placed = x + w["pos_embed.W_pos"][:length] if kind == "shortformer" else x
        q = placed @ w[f"{at}.W_Q"][h] + w[f"{at}.b_Q"][h]
        k = placed @ w[f"{at}.W_K"][shared] + w[f"{at}.b_K"][shared]
        q, k = (rotated(q), rotated(k)) if kind == "rotary" else (q, k)
        scale = cfg.get("attn_scale", 2) if cfg.get("use_attn_scale", True) else 1
        scale *= layer + 1 if cfg.get("scale_attn_by_inverse_layer_idx") else 1
        scores = capped(q @ k.mT / scale, "attn_scores_soft_cap")
        if kind == "alibi":
            scores = scores - back.clamp(min=0) / 4 ** (h + 1)
        if cfg.get("attention_dir", "causal") == "causal":
            scores = scores.masked_fill(back < 0, -torch.inf)
            if cfg.get("use_local_attn") and cfg["attn_types"][layer] == "local":
                scores = scores.masked_fill(back >= cfg["window_size"], -torch.inf)
        v = x @ w[f"{at}.W_V"][shared] + w[f"{at}.b_V"][shared]
        return scores.softmax(-1) @ v @ w[f"{at}.W_O"][h]

    def mlp(x, at):
        inner = x @ w[f"{at}.W_in"]
        if cfg.get("gated_mlp"):
            hidden = F.silu(x @ w[f"{at}.W_gate"]) * inner + w[f"{at}.b_in"]
        elif cfg["act_fn"] == "solu_ln":
            inner = inner + w[f"{at}.b_in"]
            hidden = norm(inner * inner.softmax(-1), f"{at}.ln")
        else:
            hidden = F.gelu(inner + w[f"{at}.b_in"])
        return hidden @ w[f"{at}.W_out"] + w[f"{at}.b_out"]

    x = w["embed.W_E"][toks]
    x = norm(x, "embed.ln", "LN") if cfg.get("post_embedding_ln") else x
    x = x + w["pos_embed.W_pos"][:length] if kind == "standard" else x
    for layer in range(cfg["n_layers"]):
        block = f"blocks.{layer}"
        heads = sum(head(norm(x, f"{block}.ln1"), layer, h) for h in range(4))
        middle = x + heads + w[f"{block}.attn.b_O"]
        read = x if cfg.get("parallel_attn_mlp") else middle
        x = middle + mlp(norm(read, f"{block}.ln2"), f"{block}.mlp")
    x = norm(x, "ln_final", "RMS") if cfg.get("final_rms") else norm(x, "ln_final")
    return capped(x @ w["unembed.W_U"] + w["unembed.b_U"], "output_logits_soft_cap")
