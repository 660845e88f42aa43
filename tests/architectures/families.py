"""Hugging Face families as bridges, tiny and with every weight random."""

import torch
import transformers
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

VOCAB, CONTEXT = 23, 16
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "intermediate_size": 24,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 4}
GPT = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
FAMILIES = {
    "GPT-2": ("gpt2", GPT),
    "GPT-Neo": (
        "gpt_neo",
        {"hidden_size": 16, "num_layers": 2, "num_heads": 4, "max_position_embeddings": CONTEXT}
        | {"attention_types": [[["global", "local"], 1]], "window_size": 3},
    ),
    "GPT-J": ("gptj", GPT | {"rotary_dim": 2}),
    "GPT-NeoX": ("gpt_neox", SIZES | {"rotary_pct": 0.5}),
    "OPT": ("opt", SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "BLOOM": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 4}),
    "Phi": ("phi", SIZES),
    "Phi-3": ("phi3", SIZES | {"num_key_value_heads": 2}),
    "Llama": ("llama", GROUPED | {"mlp_bias": True, "attention_bias": True}),
    "Mistral": ("mistral", GROUPED | {"sliding_window": 3}),
    "Mixtral": ("mixtral", GROUPED | {"num_local_experts": 3}),
    "Qwen2": ("qwen2", GROUPED),
    "Qwen3": ("qwen3", GROUPED),
    "Gemma": ("gemma", GROUPED),
    "Gemma 2": ("gemma2", GROUPED | {"sliding_window": 3}),
    "OLMo 2": ("olmo2", GROUPED),
    "StableLM": ("stablelm", GROUPED | {"partial_rotary_factor": 0.5}),
    "Granite": ("granite", GROUPED | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
}
NARROW_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ONLY_SAVED = {
    "Cohere": ("cohere", GROUPED),
    "Falcon": ("falcon", SIZES),
    "Gemma 3": ("gemma3_text", GROUPED | {"sliding_window": 3}),
    "GPT-BigCode": ("gpt_bigcode", GPT),
    "GPT-OSS": ("gpt_oss", GROUPED | {"num_local_experts": 5, "sliding_window": 3}),
    "Granite MoE": ("granitemoe", GROUPED | {"num_local_experts": 3}),
    "OLMo": ("olmo", GROUPED | {"clip_qkv": 0.5}),
    "OLMo 3": ("olmo3", GROUPED | {"sliding_window": 3}),
    "OLMoE": ("olmoe", GROUPED | {"num_experts": 3, "num_experts_per_tok": 2}),
    "Qwen2 MoE": ("qwen2_moe", GROUPED | NARROW_EXPERTS | {"shared_expert_intermediate_size": 8}),
    "Qwen3 MoE": ("qwen3_moe", GROUPED | NARROW_EXPERTS),
    "SmolLM3": ("smollm3", GROUPED | {"no_rope_layer_interval": 2}),
    "StarCoder2": ("starcoder2", GROUPED),
}
"""Families that checkpoints are tested on, and that have no row in the manual's table."""


def random_bridge(family, seed=0, dtype=torch.float32, **changes):
    kind, settings = (FAMILIES | ONLY_SAVED)[family]
    tokens = {"vocab_size": VOCAB, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **settings | tokens | changes)
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        start = weight.data if weight.ndim == 1 else 0  # A norm's gain stays near its start.
        weight.data = start + 0.3 * torch.randn(weight.shape, generator=generator)
    return build_bridge_from_module(model.to(dtype), type(model).__name__, hf_config=config).eval()
