"""`from_pytorch`: a Transformer written in plain PyTorch, as a model for every tool.

The user's tensors are renamed and laid out (`weight_names`), and a model is built from them. It is
returned only if it gives the logits of the user's own code (`own_forward`). If it does not,
`likely_fields` looks for the cause.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from interp.errors import CheckpointError, InputError, UnsupportedError, require_count
from interp.models.family import Model, TaskChoice, Weights
from interp.models.records import update_record
from interp.models.transformer.architecture import MAX_CONTEXT, Architecture, Fields
from interp.models.transformer.building import build_transformer, weight_shapes
from interp.models.transformer.chosen_fields import choose_fields
from interp.models.transformer.config_fields import rare_fields
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.likely_fields import disagreement
from interp.models.transformer.own_forward import Forward, agrees, collect_examples, evaluating
from interp.models.transformer.shown_fields import shown_by
from interp.models.transformer.state_dicts import read_config
from interp.models.transformer.weight_names import (
    Entries,
    Names,
    mapped_weights,
    read_names,
    their_names,
)
from interp.models.weights import LISTED_FAULTS, require_weights
from interp.tasks import get_task
from interp.tasks.base import Task

ONLY_PRE_NORM = (
    "A HookedTransformer has a norm before each attention layer, each MLP and the unembedding, or "
    "has none. It cannot express a norm after each addition to the residual stream (post-norm)."
)


def from_pytorch(
    source: nn.Module | Mapping[str, Tensor],
    names: Names,
    *,
    forward: Forward | None = None,
    task: TaskChoice = None,
    config: object = None,
    **fields: Any,
) -> Model:
    """Convert a Transformer that was written in plain PyTorch, so that every tool works on it.

    The result is compared with your own forward function, on inputs of several lengths, and is
    refused if its logits differ. Your module is left as it was.

    >>> class Tiny(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
    ...         self.attn = nn.MultiheadAttention(8, num_heads=2, batch_first=True)
    ...     def forward(self, toks):
    ...         x = self.embed(toks)
    ...         return self.head(x + self.attn(x, x, x)[0])
    >>> names = {
    ...     "embed.W_E": "embed.weight",
    ...     "blocks.0.attn.W_QKV": ("attn.in_proj_weight", "(qkv head d_head) d_model"),
    ...     "blocks.0.attn.W_O": ("attn.out_proj.weight", "d_model (head d_head)"),
    ...     "unembed.W_U": ("head.weight", "d_vocab d_model"),
    ... }
    >>> config = dict(n_heads=2, n_ctx=6, attention_dir="bidirectional", normalization_type=None)
    >>> from_pytorch(Tiny(), names, config=config).cfg.d_head
    4

    Args:
        source: Your module, or a state dict.
        names: From each HookedTransformer weight to the name of your tensor, with `{layer}` for
            the layer's number. Where your axes differ, give `(name, layout)`, with the layout
            written as in einops. `W_QKV` stands for queries, keys and values in one tensor. A
            `bias` beside a mapped `weight` comes with it, and any other unmapped bias is zero.
        forward: Your function from token ids `[batch, pos]` to logits, for every position or for
            the last. It may return a tuple that starts with them. Default: the module.
        task: Recorded on the model.
        config: What shapes cannot show, as a TransformerLens config, a dict or a JSON file. The
            fields left unnamed are TransformerLens's defaults.
        **fields: Fields of the config, such as `n_heads=4` or `act_fn="gelu"`.

    Returns:
        A TransformerLens model in evaluation mode, on your weights' device and in their dtype.
        Nothing is folded or centred.
    """
    stated = read_config(config, fields)
    task = get_task(task) if isinstance(task, str) else task
    tensors = _tensors_of(source)
    forward = _forward_of(source, forward)
    modules = _modules_among(source, forward)
    _refuse_post_norm(modules)

    entries = read_names(names, tensors)
    weights = mapped_weights(entries, tensors, stated)
    _require_all_used(entries, tensors, modules)
    _require_main_weights(weights)

    def build(changes: Fields) -> TransformerFamily:
        return TransformerFamily(_build(weights, stated | changes, task), task)

    family = build({})
    device = tensors[entries["embed.W_E"].theirs].device
    with evaluating(modules):
        examples = collect_examples(forward, family, device)
    if not agrees(family, examples):
        raise disagreement(family, examples, build)

    update_record(family.model, task=family.task)
    return family.model if device.type == "cpu" else family.model.to(device)


# What the user gave


def _tensors_of(source: object) -> Weights:
    """A module's include tied weights under each name, and buffers that are never saved."""
    if isinstance(source, nn.Module):
        parameters = source.named_parameters(remove_duplicate=False)
        buffers = source.named_buffers(remove_duplicate=False)
        return {**dict(parameters), **dict(buffers)}
    if not isinstance(source, Mapping):
        raise InputError(f"Expected an nn.Module or a state dict, got {type(source).__name__}.")
    for name, value in source.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise InputError(
                f"Expected a state dict, from names to tensors, but {name!r} holds a "
                f"{type(value).__name__}."
            )
    return dict(source)


def _forward_of(source: object, forward: object) -> Forward:
    chosen = source if forward is None else forward
    if not callable(chosen):
        raise InputError(
            "The model is checked against your own code, so pass forward=: your module, or a "
            "function from token ids to logits."
        )
    return chosen


def _modules_among(source: object, forward: object) -> list[nn.Module]:
    owner_of_method = getattr(forward, "__self__", None)
    return [each for each in (source, forward, owner_of_method) if isinstance(each, nn.Module)]


def _refuse_post_norm(modules: list[nn.Module]) -> None:
    """It is the default of PyTorch's own layer. One written by hand is caught by later checks."""
    for module in modules:
        for name, part in module.named_modules():
            if isinstance(part, nn.TransformerEncoderLayer) and not part.norm_first:
                raise UnsupportedError(f"Your layer {name} has norm_first=False. {ONLY_PRE_NORM}")


def _require_all_used(entries: Entries, tensors: Weights, modules: list[nn.Module]) -> None:
    """Tensors are told apart by their memory, so a tied weight needs only one of its names."""
    mapped = [tensors[name] for entry in entries.values() for name in their_names(entry, tensors)]
    used = {(tensor.data_ptr(), tensor.shape) for tensor in mapped}
    buffers = {
        name for module in modules for name, _ in module.named_buffers(remove_duplicate=False)
    }
    unused = [
        name
        for name, tensor in tensors.items()
        if tensor.is_floating_point()
        and name not in buffers
        and (tensor.data_ptr(), tensor.shape) not in used
    ]
    if unused:
        listed = ", ".join(unused[:LISTED_FAULTS])
        if len(unused) > LISTED_FAULTS:
            listed += f" and {len(unused) - LISTED_FAULTS} more"
        raise InputError(
            f"These weights of yours are not mapped: {listed}. Add them to names. If they are not "
            "weights, or are never read, pass a state dict without them, with forward=. A part "
            "with no HookedTransformer name cannot be expressed. A bias on either input matrix of "
            "a gated MLP is one."
        )


def _require_main_weights(weights: Weights) -> None:
    """Those from which the sizes and the kind of norm are read."""
    has_blocks = any(name.startswith("blocks.") for name in weights)
    needed = ["unembed.W_U"]
    if has_blocks:
        needed += ["blocks.0.attn.W_Q", "blocks.0.attn.W_K"]
    if "blocks.0.mlp.W_out" in weights:
        needed += ["blocks.0.mlp.W_in"]
    for name in needed:
        if name not in weights:
            raise InputError(f"names must say which tensor is {name}.")

    norms = ("blocks.0.ln1.w", "ln_final.w")
    missing = [name for name in norms if name not in weights]
    if has_blocks and len(missing) == 1:
        raise UnsupportedError(
            f"The model has some norms, but no {missing[0]}. {ONLY_PRE_NORM} If that norm is "
            "there and has no gain, map a tensor of ones, in a state dict passed with forward=."
        )


# Building


def _build(mapped: Weights, stated: Fields, task: TaskChoice) -> Model:
    """The model that these weights and fields describe, with zeros for the biases that it lacks."""
    _require_same_dtype(mapped["embed.W_E"].dtype, stated)
    stated = stated | {"n_ctx": _context_length(mapped, stated, task)}
    weights = _zero_norm_biases(mapped, stated) | mapped | _positions(mapped, stated)
    try:
        chosen = choose_fields(shown_by(weights, stated), stated)
        architecture = Architecture(**chosen, rare=rare_fields(stated))
        shapes = weight_shapes(architecture)
        for name, shape in shapes.items():
            if name not in weights and re.search(r"\.b(_\w+)?$", name):
                weights[name] = weights["embed.W_E"].new_zeros(shape)
        require_weights(weights, shapes)
        return build_transformer(architecture, weights)
    except CheckpointError as error:
        raise InputError(f"Cannot convert this model: {error}.") from error


def _require_same_dtype(dtype: torch.dtype, stated: Fields) -> None:
    wanted = str(stated.get("dtype", dtype)).removeprefix("torch.")
    if f"torch.{wanted}" != str(dtype):
        raise InputError(
            f"The model keeps the dtype of your weights, {dtype}. For {wanted}, convert your "
            "module first, with module.to(dtype)."
        )


def _context_length(weights: Weights, stated: Fields, task: TaskChoice) -> int:
    if "n_ctx" in stated:
        require_count("n_ctx", stated["n_ctx"])
        if stated["n_ctx"] > MAX_CONTEXT:
            raise InputError(f"n_ctx must be at most {MAX_CONTEXT}, got {stated['n_ctx']}.")
        return stated["n_ctx"]
    if "pos_embed.W_pos" in weights:
        return len(weights["pos_embed.W_pos"])
    if isinstance(task, Task):
        return task.seq_len
    raise InputError(
        "No shape shows how many tokens the model reads. Map pos_embed.W_pos, or if the model has "
        "no table of positions, pass n_ctx or task."
    )


def _positions(weights: Weights, stated: Fields) -> Weights:
    """The first `n_ctx` rows of the user's table. With no table and no rotation, they are zeros."""
    if "pos_embed.W_pos" in weights:
        return {"pos_embed.W_pos": weights["pos_embed.W_pos"][: stated["n_ctx"]]}
    if stated.get("positional_embedding_type") == "rotary":
        return {}
    embedding = weights["embed.W_E"]
    return {"pos_embed.W_pos": embedding.new_zeros(stated["n_ctx"], embedding.shape[1])}


def _zero_norm_biases(weights: Weights, stated: Fields) -> Weights:
    """A LayerNorm may have no bias. Without one of zeros, it would be read as an RMSNorm."""
    if stated.get("normalization_type", "LN") != "LN":
        return {}
    norms = [name.removesuffix(".w") for name in weights if name.endswith(".w")]
    if stated.get("final_rms"):
        norms = [norm for norm in norms if norm != "ln_final"]
    return {f"{norm}.b": torch.zeros_like(weights[f"{norm}.w"]) for norm in norms}
