"""One block on folded weights: the forward pass behind attribution, patching and verification.

It can start part-way, from the keys and values of positions that are already known, which is
what the last two save their time by. `fast_view` hands it out only if it matches the model.
"""

from collections.abc import Callable, Collection
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.exactness import agree
from interp.circuits.folded import Folded, Layer, fold, normalise
from interp.errors import UnsupportedError
from interp.models.masks import hidden_keys
from interp.models.running import (
    flushing_denormals,
    hooked_sites,
    require_numbers,
    rows_per_chunk,
    run_cached,
)
from interp.models.transformer import Model, Norm

BEFORE_MIXING = ("hook_resid_pre", "attn.hook_q", "attn.hook_k", "attn.hook_v")
AFTER_MIXING = ("attn.hook_z", "hook_attn_out", "hook_mlp_out", "hook_resid_post")
"""The hooks that a step offers, under TransformerLens's names and shapes."""

Heads = Float[Tensor, "... head d_head"]
Past = tuple[Heads, Heads]
Hook = Callable[[str, Tensor], Tensor]
Runner = Callable[[Tensor, Collection[str]], tuple[Tensor, dict[str, Tensor]]]
"""From tokens and the names of hooks to the logits and those activations."""


def _unhooked(site: str, activation: Tensor) -> Tensor:
    return activation


def embed(folded: Folded, toks: Int[Tensor, "*at"], positions: slice) -> Tensor:
    return folded.W_E[toks] + torch.as_tensor(folded.W_pos)[positions]


def block_step(
    layer: Layer,
    resid: Float[Tensor, "... new d_model"],
    hidden: Bool[Tensor, "_batch 1 new key"],
    past: Past | None = None,
    hook: Hook = _unhooked,
    wanted: slice = slice(None),
) -> tuple[Float[Tensor, "... wanted d_model"], list[Tensor]]:
    """The stream after the block at the `wanted` new positions, and each head's attention pattern.

    The keys are those of `past` and then the new ones. Leading axes broadcast, so work that
    copies of an input have in common is done once.
    """
    resid = hook("hook_resid_pre", resid)
    qkv = layer.qkv(resid).unflatten(-1, (3, len(layer.W_O), -1)).unbind(-3)
    q, k, v = (hook(f"attn.hook_{side}", x) for side, x in zip("qkv", qkv, strict=True))
    resid, q, hidden = resid[..., wanted, :], q[..., wanted, :, :], hidden[:, :, wanted]
    lead = tuple(map(max, *(x.shape[:-3] for x in (q, k, v, *(past or ())))))

    def batched(x: Tensor) -> Tensor:
        return x.expand(*lead, *x.shape[-3:]).flatten(0, -4)

    keys, values = batched(k), batched(v)
    if past is not None:
        keys, values = (
            torch.cat([batched(past[0]), keys], 1),
            torch.cat([batched(past[1]), values], 1),
        )
    penalty = torch.where(hidden if len(hidden) == 1 else batched(hidden), -torch.inf, 0)[:, 0].to(
        q
    )
    patterns = [  # One head at a time needs no transposed copies, and is faster on short inputs.
        torch.baddbmm(penalty, queries, own.mT, alpha=1 / layer.attention_scale).softmax(-1)
        for queries, own in zip(batched(q).unbind(2), keys.unbind(2), strict=True)
    ]
    z = torch.stack([p @ own for p, own in zip(patterns, values.unbind(2), strict=True)], 2)
    z = hook("attn.hook_z", z.unflatten(0, lead))
    return finish_step(layer, resid, z.flatten(-2), hook), patterns


def sibling_step(
    layer: Layer,
    resid: Float[Tensor, "sibling _parent d_model"],
    past: Float[Tensor, "2 head d_head pos parent"],
    sees_itself: bool,
) -> tuple[Float[Tensor, "sibling parent d_model"], Float[Tensor, "2 head d_head sibling _parent"]]:
    """`block_step` for rival tokens at one position, each after the keys and values of a parent.

    Parents lie along the last axis, so attention over a few keys is a few long vector operations.
    """
    normed = normalise(layer.qkv.norm, resid).flatten(0, 1)
    qkv = torch.addmm(layer.qkv.b[:, None], layer.qkv.W.T, normed.T)
    qkv = qkv.view(3, len(layer.W_O), -1, *resid.shape[:2])
    (q, k, v), (heads, _, length, parents) = qkv, past.shape[1:]
    scores = q.new_zeros(heads, length + 1, len(resid), parents)
    for query, keys in zip(q[:, :, None].unbind(1), past[0, :, :, :, None].unbind(1), strict=True):
        scores[:, :-1].addcmul_(query, keys)
    scores[:, -1] = (q * k).sum(1) if sees_itself else -torch.inf
    *earlier, own = scores.div_(layer.attention_scale).softmax(1)[:, None].unbind(2)
    z = own * v
    for weight, values in zip(earlier, past[1, :, :, :, None].unbind(2), strict=True):
        z.addcmul_(weight, values)
    return finish_step(layer, resid, z.flatten(0, 1).movedim(0, -1), _unhooked), qkv[1:]


def finish_step(layer: Layer, resid: Tensor, z: Float[Tensor, "... heads"], hook: Hook) -> Tensor:
    """The rest of a block, from its heads' results side by side."""
    written = torch.addmm(layer.b_O, z.flatten(0, -2), layer.W_O.flatten(0, 1))
    out = resid + hook("hook_attn_out", written.unflatten(0, z.shape[:-1]))
    if layer.mlp is not None:
        out = out + hook("hook_mlp_out", layer.mlp(resid if layer.parallel else out))
    return hook("hook_resid_post", out)


def fast_view(model: Model, toks: Int[Tensor, "batch pos"]) -> Folded | None:
    """Folded weights, if steps through them give the model's own logits on a few inputs."""
    if hooked_sites(model):
        return None
    try:
        folded = fold(model)
    except UnsupportedError:
        return None
    if folded.W_pos is None or folded.path_obstacle or folded.score_obstacle:
        return None
    own = run_cached(model, toks[:4], ())[0]
    return folded if agree(model, run_steps(folded, toks[:4])[0], own) else None


def runner(model: Model, toks: Int[Tensor, "batch pos"]) -> Runner:
    """Block steps for a batch that is large enough to repay checking them, or else the model."""
    large = len(toks) > max(32, rows_per_chunk(model, toks)) and model.cfg.n_layers
    view = fast_view(model, toks) if large else None

    def stepped(chunk: Tensor, names: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
        if view is None:
            return run_cached(model, chunk, names)
        with flushing_denormals():
            logits, cache = run_steps(view, chunk, names)
        return require_numbers(logits), cache

    return stepped


def run_steps(
    folded: Folded, toks: Int[Tensor, "batch pos"], names: Collection[str] = ()
) -> tuple[Float[Tensor, "batch pos out"], dict[str, Tensor]]:
    """As `run_cached`, for a step's hooks, the patterns, and the scales that paths meet."""
    resid, cache = embed(folded, toks, slice(toks.shape[1])), {}

    def keep(block: str, site: str, activation: Tensor) -> Tensor:
        if f"{block}.{site}" in names:
            cache[f"{block}.{site}"] = activation
        return activation

    def keep_scale(name: str, norm: Norm | None) -> None:
        if name in names and norm is not None:
            x = resid - resid.mean(-1, keepdim=True) if norm.centres else resid
            cache[name] = (x.norm(dim=-1, keepdim=True).square() / x.shape[-1] + norm.eps).sqrt()

    for index, layer in enumerate(folded.layers):
        block, hidden = f"blocks.{index}", hidden_keys(folded.masks, index, toks, folded.causal)
        keep_scale(f"{block}.ln1.hook_scale", layer.v.norm)
        resid, patterns = block_step(layer, resid, hidden, hook=partial(keep, block))
        if (name := f"{block}.attn.hook_pattern") in names:
            cache[name] = torch.stack(patterns).transpose(0, 1)
    keep_scale("ln_final.hook_scale", folded.unembed.norm)
    return folded.unembed(resid), cache
