"""The forward pass on folded weights: the fast pass behind attribution, patching and verification.

Each block adds to the residual stream x twice:

    q, k, v = norm(x) W_Q + b_Q,  norm(x) W_K + b_K,  norm(x) W_V + b_V
    z       = softmax(q · k / scale + mask) v                               for each head
    x      += z W_O + b_O
    x      += mlp(norm(x))

`resuming` starts this pass part-way, at a patch. `trust` says when it may stand in for the model.
"""

from collections.abc import Callable, Collection, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.family import Run
from interp.models.hooks import Activations
from interp.models.transformer.attention import attention_patterns, mix_values, stack_heads
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.norms import Norm, normalise_with_scale
from interp.models.transformer.sites import FINAL_SCALE, Hook
from interp.sites import Site

Stream = Float[Tensor, "_copy batch _pos d_model"]
"""Every activation has these first three axes. There is one copy until patches make them differ."""
USES_OF_A_TABLE = 2
"""A table pays once each of its entries is used about this often."""


def forward(folded: Folded, toks: Int[Tensor, "batch pos"], sites: Collection[Site] = ()) -> Run:
    """The logits, and the activations at `sites` under TransformerLens's names and shapes."""
    whole = Pass(folded, folded.penalties(toks), keep=sites)
    final = whole.stream_of(toks)
    logits = folded.unembed.after_norm(whole.normalised(FINAL_SCALE, folded.unembed.norm, final))
    return Run(logits[0], {site: x[0] for site, x in whole.kept.items()})


def last_logits(
    folded: Folded, toks: Int[Tensor, "batch pos"], count: int
) -> Float[Tensor, "batch count out"]:
    """Those of the last `count` positions. The last layer has no need to finish any other."""
    partial_pass = Pass(folded, folded.penalties(toks), first_finished=toks.shape[1] - count)
    final = partial_pass.stream_of(toks)
    return folded.unembed(final[0, :, -count:])


class Pass:
    """One trip through the layers.

    Args:
        folded: The weights.
        penalties: Each layer's attention mask, from `Folded.penalties`.
        keep: The sites whose activations are to be in `kept` afterwards.
        first_finished: The last layer computes only the queries from this position on.
    """

    def __init__(
        self,
        folded: Folded,
        penalties: Sequence[Tensor],
        keep: Collection[Site] = (),
        first_finished: int = 0,
    ) -> None:
        self.folded = folded
        self.penalties = penalties
        self.keep = frozenset(keep)
        self.first_finished = first_finished
        self.kept: Activations = {}
        self._table_rows: Tensor | None = None

    def stream_of(self, toks: Int[Tensor, "batch pos"]) -> Stream:
        """From the tokens to the stream after the last layer."""
        batch, length = toks.shape
        if batch >= USES_OF_A_TABLE * len(self.folded.W_E):
            self._table_rows = toks[None] * length + torch.arange(length, device=toks.device)
        return self.stream_after(self.folded.embed(toks)[None])

    def stream_after(self, resid: Stream, first_layer: int = 0) -> Stream:
        """From the stream before one layer to the stream after the last."""
        for layer in self.folded.layers[first_layer:]:
            resid = self._block(layer, resid)
        return resid

    def _block(self, layer: Layer, resid: Stream) -> Stream:
        resid = self.visit(Hook.RESID_PRE.at(layer.index), resid)
        resid, z = self.heads(layer, resid)
        z = self.visit(Hook.Z.at(layer.index), z)
        out = resid + self.step(Hook.ATTN_OUT.at(layer.index), layer.write, z)
        if layer.mlp is not None:
            mlp_in = resid if layer.parallel else out
            out = out + self.step(Hook.MLP_OUT.at(layer.index), layer.mlp, mlp_in)
        return self.visit(Hook.RESID_POST.at(layer.index), out)

    def heads(self, layer: Layer, resid: Stream) -> tuple[Stream, Tensor]:
        """The stream that the heads will add to, and each head's `z`."""
        q, k, v = self.project(layer, resid)
        q = layer.rotate(self.visit(Hook.Q.at(layer.index), q))
        k = layer.rotate(self.visit(Hook.K.at(layer.index), k))
        k = self.visit(Hook.ROTATED_K.at(layer.index), k)
        v = self.visit(Hook.V.at(layer.index), v)
        penalty = self.penalties[layer.index]
        if self.first_finished and layer is self.folded.layers[-1]:
            resid, q = (x[:, :, self.first_finished :] for x in (resid, q))
            penalty = penalty[:, self.first_finished :]
        patterns = attention_patterns(layer, q, k, penalty)
        if (site := Hook.PATTERN.at(layer.index)) in self.keep:
            self.kept[site] = stack_heads(patterns)
        return resid, mix_values(patterns, v)

    def project(self, layer: Layer, resid: Stream) -> tuple[Tensor, ...]:
        """The queries, keys and values."""
        if layer.index == 0 and self._table_rows is not None:
            return self._look_up(layer, self._table_rows)
        normalised = self.normalised(Hook.SCALE.at(layer.index), layer.norm, resid)
        return layer.apart(layer.qkv.after_norm(normalised))

    def _look_up(self, layer: Layer, rows: Int[Tensor, "1 batch pos"]) -> tuple[Tensor, ...]:
        """The first layer reads only a token and its position, and there are few such pairs."""
        tokens = torch.arange(len(self.folded.W_E), device=rows.device)
        every_pair = self.folded.embed(repeat(tokens, "token -> token pos", pos=rows.shape[-1]))
        table = rearrange(every_pair, "token pos d_model -> (token pos) d_model")
        if layer.norm is not None:
            table, scales = normalise_with_scale(layer.norm, table)
            self.visit(Hook.SCALE.at(0), F.embedding(rows, scales))
        return layer.apart(F.embedding(rows, layer.qkv.after_norm(table)))

    def normalised(self, site: Site, norm: Norm | None, resid: Stream) -> Stream:
        """The stream after a norm, whose scale is shown at `site`."""
        if norm is None:
            return resid
        normalised, scale = normalise_with_scale(norm, resid)
        self.visit(site, scale)
        return normalised

    def step(self, site: Site, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The activation at a site, which is computed from `x`."""
        return self.visit(site, compute(x))

    def visit(self, site: Site, activation: Tensor) -> Tensor:
        """Every activation goes through here, as it goes through a hook point in the model."""
        if site in self.keep:
            self.kept[site] = activation
        return activation
