"""The kernel behind `verify`: one more token after each of many inputs.

The inputs so far are the *parents*, and the tokens that may follow one make *siblings*. Parents lie
along the last axis, so attention over a few keys is a few long vector operations. That is several
times faster here than `forward`, which the tests hold it to.
"""

from dataclasses import dataclass

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.extending import Extender, Past, extender_of
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.forward import forward
from interp.models.transformer.norms import normalise
from interp.models.transformer.trust import fast_weights

Stream = Float[Tensor, "sibling _parent d_model"]
"""Before the first attention, siblings are the same after every parent, and that axis is 1."""
Heads = Float[Tensor, "head d_head sibling _parent"]


@dataclass(frozen=True)
class SiblingPass(Extender):
    """Its past is the keys and values so far: `[layer, 2, head, d_head, pos, parent]`."""

    folded: Folded

    @property
    def width(self) -> int:
        return self.folded.W_E.shape[1]

    def logits(self, toks: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos out"]:
        return forward(self.folded, toks.to(self.folded.W_E.device)).logits

    def extend(
        self, past: Past | None, letters: Int[Tensor, " letter"], remember: bool
    ) -> tuple[Float[Tensor, "child out"], Tensor | None]:
        folded = self.folded
        if past is None:
            heads, d_head, _ = folded.layers[0].W_O.shape
            past = folded.W_E.new_empty(len(folded.layers), 2, heads, d_head, 0, 1)
        position = past.shape[-2]
        letters = letters.to(past.device)

        resid = folded.embed(letters[:, None], position)
        any_tokens = letters.new_zeros(1, position + 1)  # No mask here depends on them.
        added = []
        for layer in folded.layers:
            hidden = folded.hidden(layer.index, any_tokens)[0, 0, position]
            resid, keys_and_values = sibling_step(layer, resid, past[layer.index], hidden)
            added.append(keys_and_values)
        logits = rearrange(folded.unembed(resid), "sibling parent out -> (sibling parent) out")
        return logits, _longer(past, added) if remember else None


def _longer(past: Past, added: list[Tensor]) -> Tensor:
    """Each child's past: its parent's, and then its own keys and values in each layer."""
    *outer, length, parents = past.shape
    siblings = added[0].shape[-2]
    longer = past.new_empty(*outer, length + 1, siblings, parents)
    longer[..., :length, :, :] = past[..., None, :]
    for layer, keys_and_values in enumerate(added):
        longer[layer, ..., length, :, :] = keys_and_values
    return rearrange(longer, "... sibling parent -> ... (sibling parent)")


def sibling_step(
    layer: Layer,
    resid: Stream,
    past: Float[Tensor, "2 head d_head pos parent"],
    hidden: Bool[Tensor, " key"],
) -> tuple[Float[Tensor, "sibling parent d_model"], Float[Tensor, "2 head d_head sibling _parent"]]:
    """One block. Returns the stream after it, and the new keys and values for every head."""
    q, keys_and_values = _project(layer, resid, position=past.shape[-2])
    k, v = keys_and_values
    past_keys, past_values = past
    pattern = _pattern(layer, q, k, past_keys, hidden)

    z = pattern[:, None, -1] * v
    for key in range(past.shape[-2]):
        z.addcmul_(pattern[:, None, key], past_values[:, :, key, None])

    out = resid + layer.write(rearrange(z, "head d sibling parent -> sibling parent head d"))
    if layer.mlp is not None:
        out = out + layer.mlp(resid if layer.parallel else out)
    return out, keys_and_values


def _project(layer: Layer, resid: Stream, position: int) -> tuple[Heads, Tensor]:
    """The queries, and then the keys and values together, with an entry for every head."""
    reader = layer.qkv
    normalised = rearrange(normalise(reader.norm, resid), "sibling parent m -> m (sibling parent)")
    qkv = torch.addmm(reader.b[:, None], reader.W.T, normalised)
    qkv = qkv.view(layer.n_heads + 2 * layer.n_key_heads, -1, *resid.shape[:2])
    if layer.rotary is not None:
        turning = slice(layer.n_heads + layer.n_key_heads)
        as_usual = rearrange(qkv[turning], "head d sibling parent -> sibling parent 1 head d")
        turned = layer.rotary.turn(as_usual, position)
        qkv[turning] = rearrange(turned, "sibling parent 1 head d -> head d sibling parent")
    keys_and_values = repeat(
        qkv[layer.n_heads :],
        "(side shared) ... -> side (shared user) ...",
        side=2,
        user=layer.n_heads // layer.n_key_heads,
    )
    return qkv[: layer.n_heads], keys_and_values


def _pattern(
    layer: Layer,
    q: Heads,
    k: Heads,
    past_keys: Float[Tensor, "head d_head pos parent"],
    hidden: Bool[Tensor, " key"],
) -> Float[Tensor, "head key sibling parent"]:
    """The last key is each sibling's own."""
    heads, d_head, length, parents = past_keys.shape
    scores = q.new_zeros(heads, length + 1, q.shape[2], parents)
    earlier = scores[:, :length]
    for channel in range(d_head):
        earlier.addcmul_(q[:, channel, None], past_keys[:, channel, :, None])
    scores[:, length] = (q * k).sum(dim=1)
    for key in hidden.nonzero()[:, 0].tolist():
        scores[:, key] = -torch.inf
    return scores.div_(layer.attention_scale).softmax(dim=1)


@extender_of.register(TransformerFamily)
def _extender(family: TransformerFamily, length: int) -> Extender | None:
    folded = fast_weights(family, length)
    if folded is None or any(mask.token is not None for mask in folded.masks):
        return None  # Siblings share one mask, so it cannot depend on their tokens.
    return SiblingPass(folded)
