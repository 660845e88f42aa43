"""A Hugging Face config as plain JSON, and back.

A config can name code to import, or kernels to download. So a file is trusted by an allow-list:
it chooses one of the `MODEL_TYPES`, and sets only the fields that describe such a model.
"""

import copy
import dataclasses
import json
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from interp.errors import CheckpointError, require_count, unknown
from interp.models.transformer.architecture import MAX_LAYERS, Fields

MODEL_TYPES = (
    *("gpt2", "gptj", "gpt_neox", "opt", "bloom", "phi", "phi3", "llama", "mistral", "mixtral"),
    *("qwen2", "qwen3", "gemma", "gemma2", "olmo2", "stablelm", "granite"),
    *("cohere", "falcon", "gemma3_text", "gpt_bigcode", "gpt_oss", "granitemoe", "olmo", "olmo3"),
    *("olmoe", "qwen2_moe", "qwen3_moe", "smollm3", "starcoder2"),
)
"""Those that `transformers` builds from its own code alone, and that the tests save and load.

GPT-Neo is left out, because importing its module asks the Hugging Face Hub for a kernel.
"""

UNDECLARED_FIELDS = (
    *("head_dim", "num_key_value_heads", "max_position_embeddings", "partial_rotary_factor"),
    *("is_causal", "layer_types", "sliding_window", "attention_chunk_size", "tie_word_embeddings"),
)
"""A model or its bridge may read these even where its class of config does not list them."""


def config_to_json(config: PreTrainedConfig) -> Fields:
    """The model type, and each field that says what the model computes."""
    allowed = _allowed_fields(config.model_type)
    fields = {name: value for name, value in config.to_dict().items() if name in allowed}
    try:
        text = json.dumps({"model_type": config.model_type} | fields)
    except TypeError as error:
        raise CheckpointError(f"its Hugging Face config is not plain JSON ({error}).") from error
    return json.loads(text)


def config_from_json(stated: Fields) -> PreTrainedConfig:
    """The config that `config_to_json` described."""
    fields = copy.deepcopy(stated)  # A config changes the dicts that it is given.
    model_type = fields.pop("model_type")
    if strange := sorted(fields.keys() - _allowed_fields(model_type)):
        raise CheckpointError(
            f"its config sets {strange[0]}, which a checkpoint of a {model_type} model cannot set."
        )
    _require_few_layers(model_type, fields)
    return CONFIG_MAPPING[model_type](**fields)


def _allowed_fields(model_type: str) -> set[str]:
    """The fields that all configs share are left out: they are about labels, files and outputs."""
    if model_type not in MODEL_TYPES:
        raise unknown("model type", model_type, MODEL_TYPES)
    own_fields = _field_names(CONFIG_MAPPING[model_type]) - _field_names(PreTrainedConfig)
    return {_stored_name(model_type, name) for name in (*own_fields, *UNDECLARED_FIELDS)}


def _stored_name(model_type: str, field: str) -> str:
    """A config may keep a field under another name.

    >>> _stored_name("gpt2", "num_hidden_layers")
    'n_layer'
    """
    return CONFIG_MAPPING[model_type].attribute_map.get(field, field)


def _field_names(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


def _require_few_layers(model_type: str, fields: Fields) -> None:
    """Configs and models loop over their layers, even where the weights take no memory."""
    layers_field = _stored_name(model_type, "num_hidden_layers")
    n_layers = fields.get(layers_field, 0)
    require_count(layers_field, n_layers, least=0)
    if n_layers > MAX_LAYERS:
        raise CheckpointError(f"its {n_layers:,} layers are past the limit of {MAX_LAYERS}.")
