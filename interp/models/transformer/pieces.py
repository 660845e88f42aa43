"""Testing each piece of the folded weights against the model's own activations.

A piece gets the model's own input to that step, and must give the model's own output. So errors
neither pile up nor cancel, and a refusal can name the step that differs.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.exactness import agree
from interp.models.hooks import Activations, recorders
from interp.models.transformer.attention import (
    attention_patterns,
    each_head,
    largest_score,
    mix_values,
    stack_heads,
)
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.folding import PROBE_LENGTH, fold
from interp.models.transformer.sites import SIDE_HOOKS, Hook
from interp.nodes import Kind

PROBED_OUTPUTS = 256
THROUGH_HEADS = (Piece.VALUES, Piece.MIXING, Piece.WRITES)
"""What a path through heads relies on."""
SCORING = (Piece.QUERIES_AND_KEYS, Piece.SCORES)
"""What a product of a query and a key relies on."""


def checked_fold(
    family: TransformerFamily,
    what: str,
    pieces: Collection[Piece],
    length: int = 0,
    probe: int = PROBE_LENGTH,
) -> Folded:
    """The folded weights, for a tool that relies on these pieces; or else a refusal.

    Args:
        family: A Transformer.
        what: The tool's result, as the subject of a refusal.
        pieces: The steps of the forward pass that the tool computes for itself.
        length: The most tokens that the tool will rotate.
        probe: The length of the random input that the pieces are tested on.
    """
    folded = fold(family, max(length, probe))
    refuse(what, find_obstacle(family, folded, pieces, probe))
    return folded


def refuse(what: str, obstacle: str | None) -> None:
    """Raise, if there is an obstacle."""
    if obstacle is not None:
        raise UnsupportedError(f"{what} would not be exact: {obstacle}.")


def find_obstacle(
    family: TransformerFamily, folded: Folded, pieces: Collection[Piece], probe: int = PROBE_LENGTH
) -> str | None:
    """Why the weights do not give these pieces of the model, with its hooks set aside."""
    for feature in folded.features:
        if set(feature.pieces) & set(pieces):
            return f"the model has {feature.description}"
    if not pieces:
        return None
    with family.hooks.users_set_aside():
        return find_mismatch(family, folded, pieces, family.probe_tokens(probe, rows=1))


def find_mismatch(
    family: TransformerFamily,
    folded: Folded,
    pieces: Collection[Piece],
    toks: Int[Tensor, "batch pos"],
) -> str | None:
    """The first piece that differs from the model's own run on `toks`, in words."""
    run = _OwnRun(family, folded, pieces, toks)
    in_order = [piece for piece in Piece if piece in pieces]
    for layer in folded.layers:
        for piece in in_order:
            for ours, theirs, score in _TESTS[piece].compare(run, layer):
                if ours.shape != theirs.shape or not agree(family, ours, theirs, score=score):
                    is_outside = piece in (Piece.EMBEDDING, Piece.UNEMBEDDING)
                    place = "" if is_outside else f" in layer {layer.index}"
                    return f"the weights do not give the model's own {piece.value}{place}"
    return None


class _OwnRun:
    """The model's activations as it `made` them, and as the user's hooks `passed` them on."""

    def __init__(
        self, family: TransformerFamily, folded: Folded, pieces: Collection[Piece], toks: Tensor
    ) -> None:
        self.folded = folded
        self.toks = toks
        sites = {
            hook.at(layer.index)
            for layer in folded.layers
            for piece in pieces
            for hook in _TESTS[piece].hooks
            if layer.has_mlp or hook is not Hook.MLP_OUT
        }
        self._made: Activations = {}
        early = recorders(sites, self._made, copy=True) if family.hooks.users_places else {}
        with family.hooks.editing(early, first=True):
            self.logits, self._passed = family.run(toks, sites)

    def made(self, layer: Layer, hook: Hook) -> Tensor:
        return (self._made or self._passed)[hook.at(layer.index)]

    def passed(self, layer: Layer, hook: Hook) -> Tensor:
        return self._passed[hook.at(layer.index)]


class _Comparison(NamedTuple):
    ours: Tensor
    theirs: Tensor
    score: float = 0.0
    """For an attention pattern, the size of the scores."""


_Comparisons = Iterator[_Comparison]


def _embedding(run: _OwnRun, layer: Layer) -> _Comparisons:
    if layer.index == 0:
        yield _Comparison(run.folded.embed(run.toks), run.made(layer, Hook.RESID_PRE))


def _read(run: _OwnRun, layer: Layer, side: Kind) -> _Comparison:
    every_head = torch.arange(len(layer.sides[side].raw_weight))
    ours = layer.read(side, run.passed(layer, Hook.RESID_PRE)[None], every_head)
    ours = rearrange(ours, "head batch pos d_head -> batch pos head d_head")
    return _Comparison(ours, run.made(layer, SIDE_HOOKS[side]))


def _queries_and_keys(run: _OwnRun, layer: Layer) -> _Comparisons:
    yield _read(run, layer, Kind.QUERY)
    yield _read(run, layer, Kind.KEY)


def _values(run: _OwnRun, layer: Layer) -> _Comparisons:
    yield _read(run, layer, Kind.VALUE)


def _scores(run: _OwnRun, layer: Layer) -> _Comparisons:
    q = layer.rotate(run.passed(layer, Hook.Q))
    k = layer.rotate(run.passed(layer, Hook.K))
    penalty = run.folded.penalty(layer.index, run.toks).to(q)
    pattern = stack_heads(attention_patterns(layer, q, k, penalty))
    yield _Comparison(pattern, run.made(layer, Hook.PATTERN), largest_score(layer, q, k))


def _mixing(run: _OwnRun, layer: Layer) -> _Comparisons:
    v = run.passed(layer, Hook.V)
    z = mix_values(each_head(run.passed(layer, Hook.PATTERN).to(v)), v)
    yield _Comparison(z, run.made(layer, Hook.Z))


def _writes(run: _OwnRun, layer: Layer) -> _Comparisons:
    after = run.passed(layer, Hook.RESID_PRE) + layer.write(run.passed(layer, Hook.Z))
    if layer.has_mlp:
        after = after + run.passed(layer, Hook.MLP_OUT)
    yield _Comparison(after, run.made(layer, Hook.RESID_POST))
    if layer.index:  # Nothing may happen between two blocks.
        previous = run.folded.layers[layer.index - 1]
        yield _Comparison(run.passed(previous, Hook.RESID_POST), run.made(layer, Hook.RESID_PRE))


def _mlp(run: _OwnRun, layer: Layer) -> _Comparisons:
    if layer.mlp is not None:
        stream = run.passed(layer, Hook.RESID_PRE)
        if not layer.parallel:
            stream = stream + run.passed(layer, Hook.ATTN_OUT)
        yield _Comparison(layer.mlp(stream), run.made(layer, Hook.MLP_OUT))


def _unembedding(run: _OwnRun, layer: Layer) -> _Comparisons:
    if layer is run.folded.layers[-1]:
        outputs = torch.arange(min(PROBED_OUTPUTS, run.logits.shape[-1]), device=run.toks.device)
        logits = run.folded.unembed.columns(outputs)(run.passed(layer, Hook.RESID_POST))
        yield _Comparison(logits, run.logits[..., outputs])


class _Test(NamedTuple):
    compare: Callable[[_OwnRun, Layer], _Comparisons]
    hooks: tuple[Hook, ...]
    """The activations that it reads."""


_TESTS = {
    Piece.EMBEDDING: _Test(_embedding, (Hook.RESID_PRE,)),
    Piece.QUERIES_AND_KEYS: _Test(_queries_and_keys, (Hook.RESID_PRE, Hook.Q, Hook.K)),
    Piece.VALUES: _Test(_values, (Hook.RESID_PRE, Hook.V)),
    Piece.SCORES: _Test(_scores, (Hook.Q, Hook.K, Hook.PATTERN)),
    Piece.MIXING: _Test(_mixing, (Hook.PATTERN, Hook.V, Hook.Z)),
    Piece.WRITES: _Test(_writes, (Hook.RESID_PRE, Hook.Z, Hook.MLP_OUT, Hook.RESID_POST)),
    Piece.MLP: _Test(_mlp, (Hook.RESID_PRE, Hook.ATTN_OUT, Hook.MLP_OUT)),
    Piece.UNEMBEDDING: _Test(_unembedding, (Hook.RESID_POST,)),
}
