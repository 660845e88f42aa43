"""Testing each piece of the folded weights against the model's own activations.

A piece gets the model's own input to that step, and must give the model's own output. So errors
neither pile up nor cancel, and a refusal can name the step that differs.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from interp.circuits.folded import PROBE_LENGTH, Folded, Layer, fold
from interp.errors import UnsupportedError
from interp.legacy.exactness import agree, largest_score
from interp.legacy.hooks import editing, hooked_sites, recorders, without_hooks
from interp.legacy.running import probe_tokens, run_cached
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.versions import Model

PROBED_OUTPUTS = 256

THROUGH_HEADS = (Piece.VALUES, Piece.MIXING, Piece.WRITES)
"""What a path through heads relies on."""
SCORING = (Piece.QUERIES_AND_KEYS, Piece.SCORES)
"""What a product of a query and a key relies on."""

_SITES = {
    Piece.EMBEDDING: ("hook_resid_pre",),
    Piece.QUERIES_AND_KEYS: ("hook_resid_pre", "attn.hook_q", "attn.hook_k"),
    Piece.VALUES: ("hook_resid_pre", "attn.hook_v"),
    Piece.SCORES: ("attn.hook_q", "attn.hook_k", "attn.hook_pattern"),
    Piece.MIXING: ("attn.hook_pattern", "attn.hook_v", "attn.hook_z"),
    Piece.WRITES: ("hook_resid_pre", "attn.hook_z", "hook_mlp_out", "hook_resid_post"),
    Piece.MLP: ("hook_resid_pre", "hook_attn_out", "hook_mlp_out"),
    Piece.UNEMBEDDING: ("hook_resid_post",),
}


class Comparison(NamedTuple):
    ours: Tensor
    theirs: Tensor
    score: float = 0.0
    """For an attention pattern, the size of the scores."""


def checked_fold(
    model: Model, what: str, pieces: Collection[Piece], length: int = 0, probe: int = PROBE_LENGTH
) -> Folded:
    """The folded weights, for a tool that relies on these pieces; or else a refusal.

    Args:
        model: A Transformer.
        what: The tool's result, as the subject of a refusal.
        pieces: The steps of the forward pass that the tool computes for itself.
        length: The most tokens that the tool will rotate.
        probe: The length of the random inputs that the pieces are tested on.
    """
    folded = fold(model, max(length, probe))
    if obstacle := find_obstacle(model, folded, pieces, probe):
        raise UnsupportedError(f"{what} would not be exact: {obstacle}.")
    return folded


def find_obstacle(
    model: Model, folded: Folded, pieces: Collection[Piece], probe: int = PROBE_LENGTH
) -> str | None:
    """Why the weights do not give these pieces of the model, with its hooks set aside."""
    for feature in folded.features:
        if set(feature.pieces) & set(pieces):
            return f"the model has {feature.description}"
    if not pieces:
        return None
    with without_hooks(model):
        return find_mismatch(model, folded, pieces, probe_tokens(model, probe, rows=1))


def find_mismatch(
    model: Model, folded: Folded, pieces: Collection[Piece], toks: Int[Tensor, "batch pos"]
) -> str | None:
    """The first piece that differs from the model's own run on `toks`, in words."""
    run = _Run(model, folded, pieces, toks)
    for index, layer in enumerate(folded.layers):
        for piece in Piece:
            for found in _COMPARE[piece](run, index, layer) if piece in pieces else ():
                ours, theirs, score = found
                if ours.shape != theirs.shape or not agree(model, ours, theirs, score=score):
                    return _describe(model, piece, index)
    return None


def _describe(model: Model, piece: Piece, layer: int) -> str:
    place = "" if piece in (Piece.EMBEDDING, Piece.UNEMBEDDING) else f" in layer {layer}"
    text = f"the weights do not give the model's own {piece.value}{place}"
    if sites := hooked_sites(model):
        return f"{text}; it has hooks at {', '.join(sites[:4])}"
    return text


class _Run:
    """The model's activations as it made them, and as the user's hooks passed them on."""

    def __init__(
        self, model: Model, folded: Folded, pieces: Collection[Piece], toks: Tensor
    ) -> None:
        self.folded, self.toks = folded, toks
        names = {
            f"blocks.{index}.{site}"
            for index, layer in enumerate(folded.layers)
            for piece in pieces
            for site in _SITES[piece]
            if layer.has_mlp or site != "hook_mlp_out"
        }
        self._made: dict[str, Tensor] = {}
        early = recorders(names, self._made, copy=True) if hooked_sites(model) else {}
        with editing(model, early, first=True):
            self.logits, self._passed = run_cached(model, toks, names)

    def made(self, layer: int, site: str) -> Tensor:
        return (self._made or self._passed)[f"blocks.{layer}.{site}"]

    def passed(self, layer: int, site: str) -> Tensor:
        return self._passed[f"blocks.{layer}.{site}"]


def _embedding(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
    if index == 0:
        yield Comparison(run.folded.embed(run.toks), run.made(0, "hook_resid_pre"))


def _reads(sides: str) -> Callable[[_Run, int, Layer], Iterator[Comparison]]:
    def compare(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
        stream = run.passed(index, "hook_resid_pre")
        for side in sides:
            yield Comparison(layer.read(side, stream[None]), run.made(index, f"attn.hook_{side}"))

    return compare


def _scores(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
    q, k = run.passed(index, "attn.hook_q"), run.passed(index, "attn.hook_k")
    if layer.rotary is not None:
        q, k = layer.rotary.turn(q), layer.rotary.turn(k)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, repeat_shared(k, layer)) / layer.attention_scale
    pattern = scores.masked_fill(run.folded.hidden(index, run.toks), -torch.inf).softmax(-1)
    yield Comparison(
        pattern, run.made(index, "attn.hook_pattern"), largest_score(q, k, layer.attention_scale)
    )


def _mixing(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
    pattern, v = run.passed(index, "attn.hook_pattern"), run.passed(index, "attn.hook_v")
    z = torch.einsum("bhqk,bkhd->bqhd", pattern.to(v), repeat_shared(v, layer))
    yield Comparison(z, run.made(index, "attn.hook_z"))


def _writes(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
    before = run.passed(index, "hook_resid_pre")
    after = before + layer.write(run.passed(index, "attn.hook_z"))
    if layer.has_mlp:
        after = after + run.passed(index, "hook_mlp_out")
    yield Comparison(after, run.made(index, "hook_resid_post"))
    if index:
        yield Comparison(
            run.passed(index - 1, "hook_resid_post"), run.made(index, "hook_resid_pre")
        )


def _mlp(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
    if layer.mlp is not None:
        stream = run.passed(index, "hook_resid_pre")
        if not layer.parallel:
            stream = stream + run.passed(index, "hook_attn_out")
        yield Comparison(layer.mlp(stream), run.made(index, "hook_mlp_out"))


def _unembedding(run: _Run, index: int, layer: Layer) -> Iterator[Comparison]:
    if layer is run.folded.layers[-1]:
        outputs = torch.arange(min(PROBED_OUTPUTS, run.logits.shape[-1]), device=run.toks.device)
        logits = run.folded.unembed.columns(outputs)(run.passed(index, "hook_resid_post"))
        yield Comparison(logits, run.logits[..., outputs])


def repeat_shared(shared: Tensor, layer: Layer) -> Tensor:
    """Keys or values [..., key head, d_head], repeated for each head that uses them."""
    return shared.repeat_interleave(layer.n_heads // shared.shape[-2], dim=-2)


_COMPARE = {
    Piece.EMBEDDING: _embedding,
    Piece.QUERIES_AND_KEYS: _reads("qk"),
    Piece.VALUES: _reads("v"),
    Piece.SCORES: _scores,
    Piece.MIXING: _mixing,
    Piece.WRITES: _writes,
    Piece.MLP: _mlp,
    Piece.UNEMBEDDING: _unembedding,
}
