"""A bridge in Hugging Face's terms, for one that an `Architecture` cannot describe.

The weights are those of the wrapped model, under its own names, and those that the bridge adds:
a bias for the unembedding, and the parts of any matrix that it splits, such as a joint W_QKV.
"""

import copy
import warnings
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module
from transformers import AutoModelForCausalLM, PreTrainedConfig

from interp.errors import CheckpointError, unknown
from interp.limits import require_memory
from interp.models.family import Header, Weights
from interp.models.transformer.architecture import Shapes
from interp.models.transformer.exporting import known_fields
from interp.models.transformer.hugging_face_configs import (
    MODEL_TYPES,
    config_from_json,
    config_to_json,
)
from interp.models.transformer.interface import Transformer
from interp.models.transformer.versions import hugging_face_config
from interp.models.weights import require_weights

WRAPPER = "._original_component"
"""What a bridge puts into the name of each module that it wraps."""
EXPERT_KERNELS = (None, "eager", "grouped_mm", "batched_mm")
"""PyTorch's own ways to run a mixture of experts, which round differently. None is the default."""


def can_export(model: Transformer) -> bool:
    """Whether it is a bridge around one of the `MODEL_TYPES`."""
    return getattr(hugging_face_config(model), "model_type", None) in MODEL_TYPES


def export_bridge(bridge: Transformer) -> tuple[Header, Weights]:
    """What `build_bridge` needs. It is a reading that has yet to be tested."""
    known_fields(bridge)
    config = config_to_json(hugging_face_config(bridge))
    config["tie_word_embeddings"] = _has_tied_embeddings(bridge)
    own_names = _shapes_of(_outline(config_from_json(config)))
    weights = _weights_of(bridge, own_names)
    description = {
        "config": config,
        "experts": _expert_kernel(bridge),
        "converted_buffers": _has_converted_buffers(bridge),
    }
    return description, {name: weight.detach() for name, weight in weights.items()}


def build_bridge(description: Header, weights: Weights) -> Transformer:
    """A bridge on the CPU, in the weights' dtype. Sizes are checked before memory is taken."""
    config = config_from_json(description["config"])
    outline = _outline(config)
    own_shapes = _shapes_of(outline)
    require_weights({name: weights[name] for name in own_shapes if name in weights}, own_shapes)
    _require_room_for_buffers(outline)

    dtype = weights[next(iter(own_shapes))].dtype
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        model = _random_model(config, dtype, description["experts"])
        if description["converted_buffers"]:
            model.to(dtype)
        _add_biases(model, weights)
        bridge = build_bridge_from_module(model, type(model).__name__, hf_config=config)

    parameters = _weights_of(bridge, own_shapes)
    require_weights(weights, {name: tuple(each.shape) for name, each in parameters.items()})
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
    return bridge.eval()


def _has_tied_embeddings(bridge: Transformer) -> bool:
    """The config may be out of date: processing a bridge's weights unties them."""
    return bridge.embed.weight is bridge.unembed.weight


def _expert_kernel(bridge: Transformer) -> str | None:
    """The model's own if a file may name it, and otherwise the default."""
    kernel = getattr(hugging_face_config(bridge), "_experts_implementation", None)
    return kernel if kernel in EXPERT_KERNELS else None


def _has_converted_buffers(bridge: Transformer) -> bool:
    """`model.half()` rounds the rotary frequencies too, and loading in half precision does not."""
    buffers = [each for each in bridge.original_model.buffers() if each.is_floating_point()]
    return all(buffer.dtype == bridge.embed.W_E.dtype for buffer in buffers)


def _weights_of(bridge: Transformer, own_names: Collection[str]) -> Weights:
    """Each weight once. A bridge lists it under several names, and Hugging Face's is preferred."""
    model = bridge.original_model
    listed: list[tuple[str, Tensor]] = [*model.named_parameters(remove_duplicate=False)]
    # TransformerLens 4 gives the unembedding its bias as a buffer, and 3 as a weight.
    listed += [(name, x) for name, x in model.named_buffers() if x is bridge.unembed.b_U]
    by_any_name = {name.replace(WRAPPER, ""): weight for name, weight in listed}
    if missing := [name for name in own_names if name not in by_any_name]:
        raise CheckpointError(f"it lacks {missing[0]}, which its Hugging Face config calls for.")
    weights = {name: by_any_name[name] for name in own_names}
    seen = set(weights.values())
    for name, weight in by_any_name.items():
        if weight not in seen:
            weights[name] = weight
            seen.add(weight)
    return weights


def _outline(config: PreTrainedConfig) -> nn.Module:
    """The model on the meta device, where tensors have shapes and take no memory."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return _random_model(copy.deepcopy(config), torch.float32, experts="eager")


def _shapes_of(model: nn.Module) -> Shapes:
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def _require_room_for_buffers(outline: nn.Module) -> None:
    """Masks and tables of angles are not in the file, so its size does not bound theirs."""
    n_bytes = sum(buffer.nbytes for buffer in outline.buffers())
    require_memory("Its masks and position tables", n_bytes, "Its context is too long.")


def _random_model(config: PreTrainedConfig, dtype: torch.dtype, experts: str | None) -> nn.Module:
    """One of the classes that come with `transformers`, computed in plain PyTorch."""
    if experts not in EXPERT_KERNELS:
        raise unknown("way to run experts", experts, EXPERT_KERNELS)
    with warnings.catch_warnings(action="ignore"):
        return AutoModelForCausalLM.from_config(
            config,
            dtype=dtype,
            trust_remote_code=False,
            attn_implementation="eager",
            experts_implementation=experts,
        )


def _add_biases(model: nn.Module, names: Collection[str]) -> None:
    """Folding a norm or a value bias can give a bias to a layer that is built without one."""
    unembedding = cast(Any, model).get_output_embeddings()  # The bridge gives that one itself.
    for name, layer in model.named_modules():
        if layer is unembedding:
            continue
        if isinstance(layer, nn.Linear) and layer.bias is None and f"{name}.bias" in names:
            layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features))
