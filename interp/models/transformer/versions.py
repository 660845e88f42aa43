"""The two kinds of TransformerLens model: `HookedTransformer`, and `TransformerBridge`.

Version 4 has only bridges. A bridge wraps a Hugging Face model, or a *native* one that
TransformerLens built from a config.
"""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from interp.errors import CheckpointError
from interp.models.transformer.interface import Transformer

HAS_HOOKED_TRANSFORMER = version("transformer-lens").startswith("3.")


def needs_version_3(fields: Mapping[str, Any]) -> CheckpointError:
    """The refusal of a model that has these config fields."""
    settings = ", ".join(f"{name}={value!r}" for name, value in fields.items())
    return CheckpointError(
        f"TransformerLens 4 cannot build this model, with {settings}; install 'transformer-lens<4'"
    )


def is_transformer(model: object) -> bool:
    """Whether it is a HookedTransformer or a bridge."""
    # On a bridge, hook_dict is slow to build, so it is looked for on the class first.
    has_hooks = hasattr(type(model), "hook_dict") or hasattr(model, "hook_dict")
    has_parts = hasattr(model, "unembed") and hasattr(model, "blocks")
    return has_hooks and has_parts and hasattr(getattr(model, "cfg", None), "attention_dir")


def is_bridge(model: object) -> bool:
    return hasattr(model, "original_model")


def is_causal(model: Transformer) -> bool:
    """Whether attention sees no later position."""
    return model.cfg.attention_dir == "causal"


def hugging_face_config(model: Transformer) -> Any:
    """The config of the Hugging Face model inside a bridge, or None for any other model."""
    if not is_bridge(model):
        return None
    config = getattr(model.original_model, "config", None)
    return config if hasattr(config, "model_type") else None
