"""The allow-list: what each field of a TransformerLens config means for this package.

A field is in exactly one of three places. It is a field of `Architecture`; or it is in `RARE`,
because it changes the model but is left to TransformerLens to build; or it is `IRRELEVANT`.
A field that is in none of them, and is set, makes every tool distrust its own calculation.
"""

import inspect
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from interp.models.transformer.architecture import Architecture


class Piece(Enum):
    """A step of the forward pass that a tool may rely on. The value names it in a message."""

    EMBEDDING = "embedding"
    QUERIES_AND_KEYS = "queries and keys"
    VALUES = "values"
    SCORES = "attention pattern"
    MIXING = "mix of values"
    WRITES = "additions to the residual stream"
    MLP = "MLP output"
    UNEMBEDDING = "logits"


class Feature(NamedTuple):
    """Something in a model that this package does not compute, and the pieces that it changes."""

    description: str
    pieces: tuple[Piece, ...]


class Rare(NamedTuple):
    """A field that few models set: its value when it is not set, and what setting it adds."""

    default: Any
    feature: Feature | None = None
    """None for a field whose effect is read from the model, or that only tunes another field."""


_EVERY_PIECE = tuple(Piece)


def _in_scores(description: str) -> Feature:
    return Feature(description, (Piece.SCORES,))


ROTARY_SCALING = {
    "rotary_base_local": Rare(None),
    "rotary_scaling_factor": Rare(1.0),
    "use_NTK_by_parts_rope": Rare(False),
    "NTK_by_parts_low_freq_factor": Rare(1.0),
    "NTK_by_parts_high_freq_factor": Rare(4.0),
    "NTK_by_parts_factor": Rare(8.0),
    "NTK_original_ctx_len": Rare(8192),
    "use_yarn_rope": Rare(False),
    "yarn_factor": Rare(1.0),
    "yarn_attention_factor": Rare(1.0),
    "yarn_beta_fast": Rare(32.0),
    "yarn_beta_slow": Rare(1.0),
    "yarn_original_max_position_embeddings": Rare(4096),
    "yarn_truncate": Rare(True),
    "yarn_global_attn_only": Rare(False),
}
"""These only change the tables of sines and cosines, which the tools take from the model."""

_NOT_A_TEXT_DECODER = Feature("parts other than a Transformer on tokens", _EVERY_PIECE)

RARE: dict[str, Rare] = ROTARY_SCALING | {
    "use_qk_norm": Rare(False, _in_scores("a norm on its queries and keys")),
    "qk_norm_after_rope": Rare(False, _in_scores("a norm on its queries and keys")),
    "use_logn_attn": Rare(False, _in_scores("queries that are scaled by their position")),
    "use_dynamic_ntk_rope": Rare(False, _in_scores("rotary angles that depend on the length")),
    "train_seq_length": Rare(None),
    "use_attention_sinks": Rare(False, _in_scores("attention sinks")),
    "relative_attention_max_distance": Rare(None),
    "relative_attention_num_buckets": Rare(None, _in_scores("a bias for relative positions")),
    "clip_qkv": Rare(None, Feature("clipped queries and values", (Piece.SCORES, Piece.MIXING))),
    "use_normalization_before_and_after": Rare(
        False, Feature("a norm after each sublayer", (Piece.WRITES, Piece.MLP))
    ),
    "num_experts": Rare(None, Feature("a mixture of experts", (Piece.MLP,))),
    "experts_per_token": Rare(None),
    "norm_topk_prob": Rare(False),
    "original_architecture": Rare(None),
    "load_in_4bit": Rare(False, Feature("quantised weights", _EVERY_PIECE)),
    "quantization_method": Rare(None, Feature("quantised weights", _EVERY_PIECE)),
    "per_layer_head_dim": Rare(None, Feature("heads of several sizes", _EVERY_PIECE)),
    "per_layer_num_key_value_heads": Rare(None, Feature("heads of several sizes", _EVERY_PIECE)),
    "is_audio_model": Rare(False, _NOT_A_TEXT_DECODER),
    "is_audio_seq2seq": Rare(False, _NOT_A_TEXT_DECODER),
    "is_visual_model": Rare(False, _NOT_A_TEXT_DECODER),
    "is_multimodal": Rare(False, _NOT_A_TEXT_DECODER),
    "is_stateful": Rare(False, _NOT_A_TEXT_DECODER),
}

BUILT_BY_NAME = {
    "OlmoeForCausalLM": _in_scores("a norm on its queries and keys"),
    "Olmo2ForCausalLM": Feature("its norms after each sublayer", _EVERY_PIECE),
    "Olmo3ForCausalLM": Feature("its norms after each sublayer", _EVERY_PIECE),
    "GptOssForCausalLM": Feature("a mixture of experts", (Piece.MLP,)),
}
"""The only values of `original_architecture` that change what a HookedTransformer computes."""

FAMILIES = (
    *("gpt2", "gpt_neo", "gptj", "gpt_neox", "opt", "bloom", "phi", "phi3"),
    *("llama", "mistral", "qwen2", "gemma", "stablelm"),
)
"""The Hugging Face model types that are known to do nothing beyond what `modules` reads."""

_NAMES_AND_ORIGIN = """model_name architecture from_checkpoint checkpoint_index checkpoint_value
    checkpoint_label_type trust_remote_code n_params tie_word_embeddings"""
_INITIALISATION = "seed init_mode init_weights initializer_range"
_TOKENIZER = """tokenizer_name tokenizer_prepends_bos tokenizer_appends_eos default_prepend_bos
    default_padding_side decoder_start_token_id"""
_EXTRA_HOOKS = """use_attn_result use_split_qkv_input use_attn_in use_hook_mlp_in use_hook_tokens
    ungroup_grouped_query_attention"""
_PLACEMENT = "device n_devices dtype attn_implementation"
_READ_FROM_THE_MODULES = """attn_only uses_rms_norm rmsnorm_uses_offset layer_norm_folding
    scale_embedding rotary_interleaved_cos_sin"""
_SIZES_OF_A_VISION_MODEL = """vision_hidden_size vision_num_layers vision_num_heads
    mm_tokens_per_image"""

IRRELEVANT = frozenset(
    name
    for group in (
        _NAMES_AND_ORIGIN,
        _INITIALISATION,
        _TOKENIZER,
        _EXTRA_HOOKS,
        _PLACEMENT,
        _READ_FROM_THE_MODULES,
        _SIZES_OF_A_VISION_MODEL,
    )
    for name in group.split()
)
IMPLEMENTED = frozenset(Architecture.__dataclass_fields__) - {"rare"}
CLASSIFIED = IMPLEMENTED | RARE.keys() | IRRELEVANT


@cache
def declared_fields(config_class: type) -> dict[str, Any]:
    """Each field that a config class or one of its bases takes, with its default."""
    defaults: dict[str, Any] = {}
    classes = [base for base in config_class.__mro__ if base is not object]
    for base in reversed(classes):  # A subclass's default replaces its base's.
        for name, parameter in inspect.signature(base).parameters.items():
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                defaults[name] = parameter.default
    return defaults


def fields_of(config: object) -> dict[str, Any]:
    """A config object's fields, without the unclassified ones that are at their defaults."""
    config_class: type = config.__class__
    values = {}
    for name, default in declared_fields(config_class).items():
        value = getattr(config, name, default)
        if name in CLASSIFIED or value != default:
            values[name] = value
    return values


def rare_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `RARE` that are set."""
    found = {name: fields[name] for name in RARE if name in fields}
    if found.get("original_architecture") not in BUILT_BY_NAME:
        found["original_architecture"] = None
    return {name: value for name, value in found.items() if value != RARE[name].default}


def uncomputed_features(config: object) -> list[Feature]:
    """Everything that a config states and that only the model's own forward pass computes."""
    fields = fields_of(config)
    return [*_unknown_features(fields), *_rare_features(fields), *_architecture_features(fields)]


def _unknown_features(fields: Mapping[str, Any]) -> Iterator[Feature]:
    for name, value in fields.items():
        if name not in CLASSIFIED:
            description = f"{name}={value!r}, a setting that this release does not know"
            yield Feature(description, _EVERY_PIECE)


def _rare_features(fields: Mapping[str, Any]) -> Iterator[Feature]:
    for name, value in rare_fields(fields).items():
        feature = BUILT_BY_NAME[value] if name == "original_architecture" else RARE[name].feature
        if feature is not None:
            yield feature


def _architecture_features(fields: Mapping[str, Any]) -> Iterator[Feature]:
    """Those that an `Architecture` records, and that the tools still leave to the model."""
    if (fields["output_logits_soft_cap"] or 0) > 0:
        yield Feature("a soft cap on its logits", (Piece.UNEMBEDDING,))
    if (fields["attn_scores_soft_cap"] or 0) > 0:
        yield _in_scores("a soft cap on its attention scores")
    if fields["positional_embedding_type"] not in ("standard", "rotary"):
        yield _in_scores(f"{fields['positional_embedding_type']} positions")
