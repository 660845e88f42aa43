"""From a user's tensors to a HookedTransformer's weights, by a mapping of names and layouts.

A *layout* names the axes of a tensor as einops does. The weight of an `nn.Linear` that makes the
queries of all heads has the layout `"(head d_head) d_model"`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from einops import EinopsError, rearrange
from torch import Tensor

from interp.errors import InputError, require_count, unknown
from interp.models.family import Weights
from interp.models.transformer.architecture import Fields

Names = Mapping[str, str | tuple[str, str]]
"""From each of our names to the user's, or to the user's and its layout."""

LAYOUTS = {
    "embed.W_E": "d_vocab d_model",
    "pos_embed.W_pos": "pos d_model",
    "blocks.{layer}.ln1.w": "d_model",
    "blocks.{layer}.ln1.b": "d_model",
    "blocks.{layer}.attn.W_QKV": "qkv head d_model d_head",
    "blocks.{layer}.attn.b_QKV": "qkv head d_head",
    "blocks.{layer}.attn.W_Q": "head d_model d_head",
    "blocks.{layer}.attn.b_Q": "head d_head",
    "blocks.{layer}.attn.W_K": "head d_model d_head",
    "blocks.{layer}.attn.b_K": "head d_head",
    "blocks.{layer}.attn.W_V": "head d_model d_head",
    "blocks.{layer}.attn.b_V": "head d_head",
    "blocks.{layer}.attn.W_O": "head d_head d_model",
    "blocks.{layer}.attn.b_O": "d_model",
    "blocks.{layer}.ln2.w": "d_model",
    "blocks.{layer}.ln2.b": "d_model",
    "blocks.{layer}.mlp.W_gate": "d_model d_mlp",
    "blocks.{layer}.mlp.W_in": "d_model d_mlp",
    "blocks.{layer}.mlp.b_in": "d_mlp",
    "blocks.{layer}.mlp.W_out": "d_mlp d_model",
    "blocks.{layer}.mlp.b_out": "d_model",
    "ln_final.w": "d_model",
    "ln_final.b": "d_model",
    "unembed.W_U": "d_model d_vocab",
    "unembed.b_U": "d_vocab",
}
"""Every name that can be mapped, and how a HookedTransformer lays it out."""


class Entry(NamedTuple):
    """Where one of our weights comes from.

    Attributes:
        theirs: The name of the user's tensor. With `{head}` in it, that of one for each head.
        layout: The axes of one such tensor.
    """

    theirs: str
    layout: str


Entries = dict[str, Entry]
"""By our name, with the layer's number filled in."""


# Reading the mapping


def read_names(names: Names, tensors: Weights) -> Entries:
    """One entry for each weight of each layer, and for the bias that lies beside it."""
    if not isinstance(names, Mapping):
        raise InputError(f"names must be a dict from our names to yours, got {names!r}.")
    entries: Entries = {}
    for ours, given in names.items():
        for name, entry in _in_each_layer(ours, _read_entry(ours, given), tensors):
            if name in entries:
                raise InputError(f"names gives {name} twice.")
            entries[name] = entry
    return dict(_biases_beside(entries, tensors)) | entries


def _our_layout(ours: str) -> str:
    in_any_layer = re.sub(r"^blocks\.\d+\.", "blocks.{layer}.", str(ours))
    if in_any_layer not in LAYOUTS:
        raise unknown("HookedTransformer weight", ours, LAYOUTS)
    return LAYOUTS[in_any_layer]


def _axes(layout: str) -> list[str]:
    """The names in a layout, in order.

    >>> _axes("1 (head d_head) d_model")
    ['head', 'd_head', 'd_model']
    """
    return re.findall(r"[^\W\d]\w*", layout)


def _read_entry(ours: str, given: object) -> Entry:
    our_layout = _our_layout(ours)
    match given:
        case str(theirs) if "{head}" in theirs:
            return Entry(theirs, our_layout.removeprefix("head "))
        case str(theirs):
            return Entry(theirs, our_layout)
        case (str(theirs), str(layout)):
            return Entry(theirs, layout)
    raise InputError(
        f"Expected a name, or a name and a layout, for {ours}, got {type(given).__name__}. To map "
        "a tensor that you compute, put it in a state dict and pass that, with forward=."
    )


def _in_each_layer(ours: str, entry: Entry, tensors: Weights) -> Iterator[tuple[str, Entry]]:
    if ("{layer}" in ours) != ("{layer}" in entry.theirs):
        raise InputError(
            f"Expected {{layer}} in both {ours!r} and {entry.theirs!r}, or in neither. To map one "
            "layer, write its number, as in 'blocks.0.attn.W_Q'."
        )
    if "{layer}" not in ours:
        yield ours, entry
        return
    for layer, their_number in enumerate(_numbers("layer", entry.theirs, tensors)):
        theirs = entry.theirs.replace("{layer}", their_number)
        yield ours.replace("{layer}", str(layer)), Entry(theirs, entry.layout)


def _matches(template: str, tensors: Weights) -> list[re.Match[str]]:
    """The names that a template fits, with a number for each `{layer}` and `{head}`."""
    pattern = re.escape(template)
    for placeholder in ("layer", "head"):
        written = re.escape(f"{{{placeholder}}}")
        pattern = pattern.replace(written, rf"(?P<{placeholder}>\d+)", 1)
        pattern = pattern.replace(written, f"(?P={placeholder})")
    return [match for name in tensors if (match := re.fullmatch(pattern, name))]


def _numbers(placeholder: str, template: str, tensors: Weights) -> list[str]:
    """The numbers that a placeholder stands for, in order."""
    matches = _matches(template, tensors)
    if not matches:
        raise unknown("tensor", template, tensors)
    return sorted({match[placeholder] for match in matches}, key=int)


def their_names(entry: Entry, tensors: Weights) -> list[str]:
    """The tensors that an entry reads: one, or one for each head."""
    if "{head}" in entry.theirs:
        heads = _numbers("head", entry.theirs, tensors)
        return [entry.theirs.replace("{head}", head) for head in heads]
    if entry.theirs not in tensors:
        raise unknown("tensor", entry.theirs, tensors)
    return [entry.theirs]


def _biases_beside(entries: Entries, tensors: Weights) -> Iterator[tuple[str, Entry]]:
    """PyTorch keeps `x.bias` beside `x.weight`, laid out like the weight's outputs."""
    for ours, entry in entries.items():
        if not entry.theirs.endswith("weight") or not _takes_bias(ours, entries):
            continue
        their_bias = entry.theirs.removesuffix("weight") + "bias"
        if _matches(their_bias, tensors):
            our_bias = re.sub(r"\.w$", ".b", ours).replace(".W_", ".b_")
            outputs = _axes(_our_layout(our_bias))
            kept = [axis for axis in _axes(entry.layout) if axis in outputs]
            yield our_bias, Entry(their_bias, f"({' '.join(kept)})")


def _takes_bias(ours: str, entries: Entries) -> bool:
    if ours.endswith(".W_in"):  # A gated MLP adds `b_in` after its gate, unlike an nn.Linear.
        return ours.replace("W_in", "W_gate") not in entries
    return ours.endswith((".w", ".W_QKV", ".W_Q", ".W_K", ".W_V", ".W_O", ".W_out", ".W_U"))


# Laying the tensors out


def mapped_weights(entries: Entries, tensors: Weights, stated: Fields) -> Weights:
    """The user's tensors, under our names and in our layouts."""
    if "embed.W_E" not in entries:
        raise InputError("names must say which tensor is embed.W_E, the table of tokens.")
    embedding = _laid_out("embed.W_E", entries["embed.W_E"], tensors, {})
    sizes = {"qkv": 3, "d_model": embedding.shape[1]}
    sizes |= _head_width(entries, tensors, sizes, stated)

    weights: Weights = {}
    for ours, entry in entries.items():
        weight = _laid_out(ours, entry, tensors, sizes).to("cpu", embedding.dtype)
        for name, part in _unfused(ours, weight):
            if name in weights:
                raise InputError(f"names gives {name} twice: alone, and as a part of QKV.")
            weights[name] = part
    return weights


def _head_width(
    entries: Entries, tensors: Weights, sizes: dict[str, int], stated: Fields
) -> dict[str, int]:
    """Heads that lie side by side are split by `d_head`, which the first queries show."""
    for ours in ("blocks.0.attn.W_QKV", "blocks.0.attn.W_Q"):
        if ours in entries:
            entry = entries[ours]
            side_by_side = re.search(r"\([^)]*\bhead\b", entry.layout)
            known = _stated_head_size(stated) if side_by_side else {}
            return {"d_head": _laid_out(ours, entry, tensors, sizes | known).shape[-1]}
    return {}


def _stated_head_size(stated: Fields) -> dict[str, int]:
    for field, axis in (("d_head", "d_head"), ("n_heads", "head")):
        if field in stated:
            require_count(field, stated[field])
            return {axis: stated[field]}
    raise InputError("The heads lie side by side, so no shape shows how many: pass n_heads.")


def _laid_out(ours: str, entry: Entry, tensors: Weights, sizes: Mapping[str, int]) -> Tensor:
    """One weight in our layout. The `sizes` split the user's axes, and check them."""
    our_layout = _our_layout(ours)
    parts = [tensors[name].detach() for name in their_names(entry, tensors)]
    tensor = parts[0]
    layout = entry.layout
    if "{head}" in entry.theirs:
        if len({part.shape for part in parts}) > 1:
            raise InputError(f"Expected one shape for every head of {entry.theirs!r}.")
        tensor = torch.stack(parts)
        layout = f"head {layout}"

    if sorted(_axes(layout)) != sorted(_axes(our_layout)):
        raise InputError(
            f"The layout of {ours} must name each of the axes {our_layout!r} once, in your "
            f"tensor's order, got {layout!r}."
        )
    known = {axis: size for axis, size in sizes.items() if axis in _axes(our_layout)}
    try:
        return rearrange(tensor, f"{layout} -> {our_layout}", **known)
    except EinopsError as error:
        with_sizes = "".join(f", {axis}={size}" for axis, size in known.items())
        raise InputError(
            f"For {ours}, {entry.theirs!r} has shape {list(parts[0].shape)}, which does not fit "
            f"the layout {entry.layout!r}{with_sizes}. Map it as (name, layout), with the axes in "
            "your tensor's order. An nn.Linear has its outputs first, and heads that lie side by "
            "side are '(head d_head)'."
        ) from error


def _unfused(ours: str, weight: Tensor) -> list[tuple[str, Tensor]]:
    """`W_QKV` as `W_Q`, `W_K` and `W_V`, and likewise its bias. Any other weight stays whole."""
    if not ours.endswith("_QKV"):
        return [(ours, weight)]
    return [(ours.replace("QKV", side), part) for side, part in zip("QKV", weight, strict=True)]
