"""One Transformer block on folded weights: the forward pass behind patching and verification.

It can start part-way, from the keys and values of positions that are already known, which is
what both tools save their time by. `fast_view` hands it out only if it matches the model.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.exactness import agree
from interp.circuits.folded import Folded, Layer, fold, normalise
from interp.errors import UnsupportedError
from interp.models.masks import hidden_keys
from interp.models.running import hooked_sites, run_cached
from interp.models.transformer import Model

SITES = (
    "hook_resid_pre",
    *(f"attn.hook_{part}" for part in "qkvz"),
    "hook_attn_out",
    "hook_mlp_out",
    "hook_resid_post",
)
"""The hooks that a step offers, under TransformerLens's names and shapes."""

Heads = Float[Tensor, "... head d_head"]
Past = tuple[Heads, Heads]
Hook = Callable[[str, Tensor], Tensor]


def _unhooked(site: str, activation: Tensor) -> Tensor:
    return activation


def embed(folded: Folded, toks: Int[Tensor, "*at"], positions: slice | Tensor) -> Tensor:
    return folded.W_E[toks] + torch.as_tensor(folded.W_pos)[positions]


def block_step(
    layer: Layer,
    resid: Float[Tensor, "... new d_model"],
    hidden: Bool[Tensor, "_batch 1 new key"],
    past: Past | None = None,
    hook: Hook = _unhooked,
) -> tuple[Float[Tensor, "... new d_model"], Past]:
    """The stream after the block at the new positions, and their keys and values.

    The keys are those of `past` and then the new ones. Leading axes broadcast, so work that
    copies of an input have in common is done once.
    """
    resid = hook("hook_resid_pre", resid)
    qkv = layer.qkv(resid).unflatten(-1, (3, len(layer.W_O), -1)).unbind(-3)
    q, k, v = (hook(f"attn.hook_{side}", x) for side, x in zip("qkv", qkv, strict=True))
    lead = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v, *(past or ()))))

    def batched(x: Tensor) -> Tensor:
        return x.expand(*lead, *x.shape[-3:]).flatten(0, -4)

    keys, values = batched(k), batched(v)
    if past is not None:
        keys, values = (
            torch.cat([batched(past[0]), keys], 1),
            torch.cat([batched(past[1]), values], 1),
        )
    q, keys, values = (x.transpose(1, 2) for x in (batched(q), keys, values))
    visible = ~hidden if len(hidden) == 1 else batched(~hidden)
    z = F.scaled_dot_product_attention(q, keys, values, visible, scale=1 / layer.attention_scale)
    z = hook("attn.hook_z", z.transpose(1, 2).unflatten(0, lead))
    return _finish(layer, resid, z.flatten(-2), hook), (k, v)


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
    return _finish(layer, resid, z.flatten(0, 1).movedim(0, -1), _unhooked), qkv[1:]


def _finish(layer: Layer, resid: Tensor, z: Float[Tensor, "... heads"], hook: Hook) -> Tensor:
    written = torch.addmm(layer.b_O, z.flatten(0, -2), layer.W_O.flatten(0, 1))
    out = resid + hook("hook_attn_out", written.unflatten(0, z.shape[:-1]))
    if layer.mlp is not None:
        out = out + hook("hook_mlp_out", layer.mlp(resid if layer.parallel else out))
    return hook("hook_resid_post", out)


def fast_view(model: Model, toks: Int[Tensor, "batch pos"]) -> Folded | None:
    """Folded weights, if stepping through them gives the model's own logits on a few inputs."""
    if hooked_sites(model):
        return None
    try:
        folded = fold(model)
    except UnsupportedError:
        return None
    if folded.W_pos is None or folded.path_obstacle or folded.score_obstacle:
        return None
    own = run_cached(model, toks[:4], ())[0]
    return folded if agree(model, folded.unembed(final_stream(folded, toks[:4])), own) else None


def final_stream(folded: Folded, toks: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d"]:
    resid = embed(folded, toks, slice(toks.shape[1]))
    for index, layer in enumerate(folded.layers):
        resid, _ = block_step(layer, resid, hidden_keys(folded.masks, index, toks, folded.causal))
    return resid
