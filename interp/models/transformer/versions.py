"""The two kinds of TransformerLens model: `HookedTransformer`, and `TransformerBridge`.

Version 4 has only bridges. A bridge wraps a Hugging Face model, or a *native* one that
TransformerLens built from a config.
"""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from transformer_lens.HookedRootModule import HookedRootModule as HookedRootModule

from interp.errors import CheckpointError

Model = Any
"""A HookedTransformer, a TransformerBridge or a pair model."""

HAS_HOOKED_TRANSFORMER = version("transformer-lens").startswith("3.")


def needs_version_3(fields: Mapping[str, Any]) -> CheckpointError:
    settings = ", ".join(f"{name}={value!r}" for name, value in fields.items())
    return CheckpointError(
        f"TransformerLens 4 cannot build this model, with {settings}; install 'transformer-lens<4'"
    )


def is_transformer(model: Model) -> bool:
    # On a bridge, hook_dict is slow to build, so it is looked for on the class first.
    has_hooks = hasattr(type(model), "hook_dict") or hasattr(model, "hook_dict")
    return has_hooks and hasattr(model, "unembed") and hasattr(model, "blocks")


def is_bridge(model: Model) -> bool:
    return hasattr(model, "original_model")


def is_causal(model: Model) -> bool:
    return is_transformer(model) and model.cfg.attention_dir == "causal"


def hugging_face_config(model: Model) -> Any:
    """The config of the Hugging Face model inside a bridge, or None for any other model."""
    config = getattr(model.original_model, "config", None) if is_bridge(model) else None
    return config if hasattr(config, "model_type") else None
