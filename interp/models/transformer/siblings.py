"""The kernel behind `verify`: a few more tokens after each of many inputs.

The inputs so far are the *parents*, and the ways in which one may go on make *siblings*. Parents
lie along the last axis, so attention over a few keys is a few long vector operations. That is
several times faster here than `forward`, which the tests hold it to.
"""

from dataclasses import dataclass

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.extending import Extender, Past, extender_of
from interp.models.transformer.affine import affine
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer, Reader
from interp.models.transformer.forward import forward
from interp.models.transformer.trust import fast_weights

Stream = Float[Tensor, "d_model _new sibling _parent"]
"""At the new positions. The last axis is 1 while siblings are the same after every parent."""
Heads = Float[Tensor, "head d_head _new sibling _parent"]
KeysAndValues = Float[Tensor, "2 head d_head new sibling _parent"]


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
        past = self._empty_past() if past is None else past
        logits, added = self._run(past, rearrange(letters, "sibling -> 1 sibling 1"), n_finished=1)
        logits = rearrange(logits, "out 1 sibling parent -> (sibling parent) out")
        return logits, _longer(past, added) if remember else None

    def branch(
        self, stems: Int[Tensor, "stem pos"], tails: Int[Tensor, "stem tail later"], count: int
    ) -> Float[Tensor, "stem tail count out"]:
        past = self._empty_past()
        if stems.shape[1]:  # They are siblings too: those of the one empty input.
            _, added = self._run(past, rearrange(stems, "stem pos -> pos stem 1"), n_finished=1)
            past = _longer(past, added)
        logits, _ = self._run(past, rearrange(tails, "stem tail pos -> pos tail stem"), count)
        return rearrange(logits, "out pos tail stem -> stem tail pos out")

    def _empty_past(self) -> Tensor:
        heads, d_head, _ = self.folded.layers[0].W_O.shape
        return self.folded.W_E.new_empty(len(self.folded.layers), 2, heads, d_head, 0, 1)

    def _run(
        self, past: Tensor, toks: Int[Tensor, "new sibling _parent"], n_finished: int
    ) -> tuple[Float[Tensor, "out finished sibling parent"], list[Tensor]]:
        """The logits of the last few new tokens, and each layer's keys and values for them all."""
        folded = self.folded
        start = past.shape[-2]
        resid, first_qkv = _embed_and_read(folded, toks.to(past.device), start)
        any_tokens = torch.zeros(1, start + len(toks), dtype=torch.long, device=past.device)
        added = []
        for layer in folded.layers:
            n_queries = n_finished if layer is folded.layers[-1] else len(toks)
            hidden = folded.hidden(layer.index, any_tokens)[0, 0, -n_queries:]
            qkv = _read(layer.qkv, resid) if layer.index else first_qkv
            resid, keys_and_values = sibling_step(layer, resid, qkv, past[layer.index], hidden)
            added.append(keys_and_values)
        return _read(folded.unembed, resid), added


def _longer(past: Past, added: list[Tensor]) -> Tensor:
    """Each child's past: its parent's, and then its own keys and values in each layer."""
    *outer, length, parents = past.shape
    n_new, siblings, _ = added[0].shape[-3:]
    longer = past.new_empty(*outer, length + n_new, siblings, parents)
    longer[..., :length, :, :] = past[..., None, :]
    for layer, keys_and_values in enumerate(added):
        longer[layer, ..., length:, :, :] = keys_and_values
    return rearrange(longer, "... sibling parent -> ... (sibling parent)")


def _embed_and_read(
    folded: Folded, toks: Int[Tensor, "new sibling _parent"], start: int
) -> tuple[Stream, Tensor]:
    """The first stream, and the first layer's queries, keys and values.

    Both depend only on a token and its position. So with few tokens, each such pair is worked out
    once, and a product with one-hot vectors is the fastest way to hand the results out.
    """
    reader = folded.layers[0].qkv
    n_tokens, d_model = folded.W_E.shape
    if n_tokens > min(d_model, toks[0].numel() / 2):
        resid = _embed(folded, toks, start)
        return resid, _read(reader, resid)
    tokens = torch.arange(n_tokens, device=toks.device)
    each = _embed(folded, repeat(tokens, "token -> new token 1", new=len(toks)), start)
    table = rearrange(torch.cat([each, _read(reader, each)]), "out new token 1 -> new out token")
    both = table.new_empty(table.shape[1], len(toks), toks[0].numel())
    for position, own in enumerate(toks):
        one_hot = (tokens[:, None] == own.flatten()).to(table)
        torch.mm(table[position], one_hot, out=both[:, position])
    both = both.view(-1, *toks.shape)
    return both[:d_model], both[d_model:]


def _embed(folded: Folded, toks: Int[Tensor, "new sibling _parent"], start: int) -> Stream:
    by_channel = folded.W_E.T.contiguous()
    resid = by_channel.gather(1, toks.flatten().expand(len(by_channel), -1)).view(-1, *toks.shape)
    if folded.W_pos is not None:
        resid += rearrange(folded.W_pos[start : start + len(toks)], "new m -> m new 1 1")
    return resid


def _times(weight: Float[Tensor, "inner out"], x: Tensor) -> Tensor:
    """A linear map of the first axis."""
    return affine(weight.T.contiguous(), x.flatten(1), None).view(-1, *x.shape[1:])


def _read(reader: Reader, resid: Stream) -> Float[Tensor, "out _new sibling _parent"]:
    """As calling the reader does, but along the first axis.

    The weights do any centring. The norm's scale comes last, in one sweep with the bias.
    """
    product = _times(reader.W, resid)
    bias = rearrange(reader.b, "out -> out 1 1 1")
    if (norm := reader.norm) is None:
        return product.add_(bias)
    squares = (resid - resid.mean(0)).square_() if norm.centres else resid.square()
    return torch.addcmul(bias, product, (squares.mean(0) + norm.eps).rsqrt(), out=product)


def sibling_step(
    layer: Layer,
    resid: Stream,
    qkv: Float[Tensor, "qkv _new sibling _parent"],
    past: Float[Tensor, "2 head d_head pos parent"],
    hidden: Bool[Tensor, "query key"],
) -> tuple[Float[Tensor, "d_model query sibling parent"], KeysAndValues]:
    """One block. Gives the stream after it at the last few positions, and new keys and values.

    `hidden` says which keys those last few queries cannot see.
    """
    q, keys_and_values = _by_head(layer, qkv, start=past.shape[-2])
    k, v = keys_and_values
    past_keys, past_values = past
    resid = resid[:, -len(hidden) :]
    pattern = _pattern(layer, q[:, :, -len(hidden) :], k, past_keys, hidden)
    z = _mix(pattern, v, past_values)

    out = _times(layer.stacked_W_O, rearrange(z, "head d ... -> (head d) ..."))
    out += rearrange(layer.b_O, "d_model -> d_model 1 1 1")
    out += resid
    if layer.mlp is not None:
        as_usual = rearrange(resid if layer.parallel else out, "d_model ... -> ... d_model")
        out += rearrange(layer.mlp(as_usual.contiguous()), "... d_model -> d_model ...")
    return out, keys_and_values


def _by_head(layer: Layer, qkv: Tensor, start: int) -> tuple[Heads, KeysAndValues]:
    """The queries, and then the keys and values together, with an entry for every head."""
    qkv = qkv.view(layer.n_heads + 2 * layer.n_key_heads, -1, *qkv.shape[1:])
    if layer.rotary is not None:
        turning = slice(layer.n_heads + layer.n_key_heads)
        as_usual = rearrange(qkv[turning], "head d new sibling parent -> sibling parent new head d")
        turned = layer.rotary.turn(as_usual, start)
        qkv[turning] = rearrange(turned, "sibling parent new head d -> head d new sibling parent")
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
    hidden: Bool[Tensor, "query key"],
) -> Float[Tensor, "head key query sibling parent"]:
    """The last keys are each sibling's own."""
    heads, _, length, parents = past_keys.shape
    penalty = rearrange(torch.where(hidden, -torch.inf, 0), "query key -> key query 1 1").to(q)
    scores = penalty.repeat(heads, 1, 1, q.shape[3], parents)
    scale = 1 / layer.attention_scale
    shared = rearrange(past_keys, "head d key parent -> d head key 1 1 parent")
    own = rearrange(k, "head d key sibling parent -> d head key 1 sibling parent")
    queries = rearrange(q, "head d query sibling parent -> d head 1 query sibling parent")
    of_shared, of_own = scores.split([length, k.shape[2]], dim=1)
    for query, shared_key, own_key in zip(queries, shared, own, strict=True):  # By channel.
        of_shared.addcmul_(query, shared_key, value=scale)
        of_own.addcmul_(query, own_key, value=scale)
    return scores.softmax(dim=1)


def _mix(
    pattern: Float[Tensor, "head key query sibling parent"],
    v: Heads,
    past_values: Float[Tensor, "head d_head pos parent"],
) -> Float[Tensor, "head d_head query sibling parent"]:
    weights = rearrange(pattern, "head key query sibling parent -> key head 1 query sibling parent")
    shared = rearrange(past_values, "head d key parent -> key head d 1 1 parent")
    own = rearrange(v, "head d key sibling parent -> key head d 1 sibling parent")
    values = [*shared, *own]
    n_queries = pattern.shape[2]
    z = weights[0] * values[0]
    for key in range(1, len(values)):
        first_to_see = max(0, n_queries - (len(values) - key))  # The model is causal.
        z[:, :, first_to_see:].addcmul_(weights[key, :, :, first_to_see:], values[key])
    return z


@extender_of.register(TransformerFamily)
def _extender(family: TransformerFamily, length: int) -> Extender | None:
    folded = fast_weights(family, length)
    if folded is None or any(mask.token is not None for mask in folded.masks):
        return None  # Siblings share one mask, so it cannot depend on their tokens.
    return SiblingPass(folded)
