"""One block on folded weights: the fast pass behind attribution, patching and verification.

It can start part-way, from the keys and values of positions that are already known, which is
what the last two save their time by. `trust` decides when it may stand in for the model.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.folded import Folded, Layer
from interp.models.transformer.norms import Norm, normalise

QKV = ("attn.hook_q", "attn.hook_k", "attn.hook_v")
BEFORE_MIXING = ("hook_resid_pre", *QKV)
AFTER_HEADS = ("hook_attn_out", "hook_mlp_out", "hook_resid_post")
AFTER_MIXING = ("attn.hook_z", *AFTER_HEADS)
"""The hooks that a step offers, under TransformerLens's names and shapes."""

Heads = Float[Tensor, "... head d_head"]
Past = tuple[Tensor, Tensor]
"""The keys, already rotated, and the values of earlier positions."""
Hook = Callable[[str, Tensor], Tensor]


def _unhooked(site: str, activation: Tensor) -> Tensor:
    return activation


def project(layer: Layer, resid: Float[Tensor, "... d_model"]) -> tuple[Tensor, ...]:
    """The queries, keys and values, each as [..., head, d_head]."""
    heads = [layer.n_heads, layer.n_key_heads, layer.n_key_heads]
    return layer.qkv(resid).unflatten(-1, (sum(heads), -1)).split(heads, dim=-2)


def attend(
    layer: Layer,
    qkv: Sequence[Tensor],
    hidden: Bool[Tensor, "_batch 1 new key"],
    past: Past | None = None,
    hook: Hook = _unhooked,
    wanted: slice = slice(None),
) -> tuple[Float[Tensor, "... wanted head d_head"], list[Tensor]]:
    """Each head's mix of values at the `wanted` new positions, and its attention pattern.

    The keys are those of `past` and then the new ones. Leading axes broadcast, so work that
    copies of an input have in common is done once.
    """
    q, k, v = qkv
    q, hidden = q[..., wanted, :, :], hidden[:, :, wanted]
    if layer.rotary is not None:
        start = 0 if past is None else past[0].shape[-3]
        q = layer.rotary.turn(q, start + (wanted.start or 0))
        k = layer.rotary.turn(k, start)
    k = hook("attn.hook_rot_k", k)
    lead = tuple(map(max, *(x.shape[:-3] for x in (q, k, v, *(past or ())))))

    def batched(x: Tensor) -> Tensor:
        return x.expand(*lead, *x.shape[-3:]).flatten(0, -4)

    queries, keys, values = batched(q), batched(k), batched(v)
    if past is not None:
        keys = torch.cat([batched(past[0]), keys], 1)
        values = torch.cat([batched(past[1]), values], 1)
    hidden = hidden if len(hidden) == 1 else batched(hidden)
    penalty = torch.where(hidden[:, 0], -torch.inf, 0).to(q)

    # One head at a time needs no transposed copies, and is faster on short inputs.
    patterns, mixed = [], []
    key_heads, value_heads = keys.unbind(2), values.unbind(2)
    for head, own_queries in enumerate(queries.unbind(2)):
        shared = layer.key_head_of(head)
        scores = torch.baddbmm(
            penalty, own_queries, key_heads[shared].mT, alpha=1 / layer.attention_scale
        )
        patterns.append(scores.softmax(-1))
        mixed.append(patterns[-1] @ value_heads[shared])
    return torch.stack(mixed, 2).unflatten(0, lead), patterns


def finish_step(layer: Layer, resid: Tensor, z: Heads, hook: Hook = _unhooked) -> Tensor:
    """The rest of a block: the stream after it, from the stream before it and the heads' mixes."""
    out = resid + hook("hook_attn_out", layer.write(z))
    if layer.mlp is not None:
        out = out + hook("hook_mlp_out", layer.mlp(resid if layer.parallel else out))
    return hook("hook_resid_post", out)


def sibling_step(
    layer: Layer,
    resid: Float[Tensor, "sibling _parent d_model"],
    past: Float[Tensor, "2 head d_head pos parent"],
    hidden: Bool[Tensor, " key"],
) -> tuple[Float[Tensor, "sibling parent d_model"], Float[Tensor, "2 head d_head sibling _parent"]]:
    """A block for rival tokens at one position, each after the keys and values of a parent.

    Parents lie along the last axis, so attention over a few keys is a few long vector operations.
    Returns the stream after the block, and the new keys and values with an entry for every head.
    """
    heads, d_head, length, parents = past.shape[1:]
    normalised = normalise(layer.qkv.norm, resid).flatten(0, 1)
    qkv = torch.addmm(layer.qkv.b[:, None], layer.qkv.W.T, normalised.T)
    qkv = qkv.view(-1, d_head, *resid.shape[:2])
    if layer.rotary is not None:
        turned = slice(heads + layer.n_key_heads)
        as_heads = rearrange(qkv[turned], "head d sibling parent -> sibling parent 1 head d")
        as_heads = layer.rotary.turn(as_heads, length)
        qkv[turned] = rearrange(as_heads, "sibling parent 1 head d -> head d sibling parent")
    q, keys_and_values = qkv[:heads], qkv[heads:].unflatten(0, (2, -1))
    if layer.n_key_heads < heads:
        keys_and_values = keys_and_values.repeat_interleave(heads // layer.n_key_heads, dim=1)
    k, v = keys_and_values

    scores = q.new_zeros(heads, length + 1, len(resid), parents)
    for query, keys in zip(q[:, :, None].unbind(1), past[0, :, :, :, None].unbind(1), strict=True):
        scores[:, :-1].addcmul_(query, keys)
    scores[:, -1] = (q * k).sum(1)
    for key in hidden.nonzero()[:, 0].tolist():
        scores[:, key] = -torch.inf
    *earlier, own = scores.div_(layer.attention_scale).softmax(1)[:, None].unbind(2)
    z = own * v
    for weight, values in zip(earlier, past[1, :, :, :, None].unbind(2), strict=True):
        z.addcmul_(weight, values)
    z = rearrange(z, "head d sibling parent -> sibling parent head d")
    return finish_step(layer, resid, z), keys_and_values


def run_steps(
    folded: Folded, toks: Int[Tensor, "batch pos"], names: Collection[str] = ()
) -> tuple[Float[Tensor, "batch pos d_model"], dict[str, Tensor]]:
    """The stream after the last block; and those named of the hooks, patterns and scales."""
    resid, cache = folded.embed(toks), {}

    def keep(block: str, site: str, activation: Tensor) -> Tensor:
        if f"{block}.{site}" in names:
            cache[f"{block}.{site}"] = activation
        return activation

    def keep_scale(name: str, norm: Norm | None) -> None:
        if name in names and norm is not None:
            x = resid - resid.mean(-1, keepdim=True) if norm.centres else resid
            cache[name] = (x.norm(dim=-1, keepdim=True).square() / x.shape[-1] + norm.eps).sqrt()

    for index, layer in enumerate(folded.layers):
        hook = partial(keep, f"blocks.{index}")
        keep_scale(f"blocks.{index}.ln1.hook_scale", layer.q.norm)
        qkv = [*map(hook, QKV, project(layer, hook("hook_resid_pre", resid)))]
        z, patterns = attend(layer, qkv, folded.hidden(index, toks), hook=hook)
        resid = finish_step(layer, resid, hook("attn.hook_z", z), hook)
        if (name := f"blocks.{index}.attn.hook_pattern") in names:
            cache[name] = torch.stack(patterns).transpose(0, 1)
    keep_scale("ln_final.hook_scale", folded.unembed.norm)
    return resid, cache
