"""A Transformer's weights and circuits as tables with one row for each token."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor
from transformer_lens.FactoredMatrix import FactoredMatrix

from interp.circuits.ov import full_ov_circuits
from interp.circuits.paths import DIRECT
from interp.circuits.virtual import dense
from interp.errors import InputError, UnsupportedError
from interp.models.family import Family
from interp.models.precision import widened
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.pieces import checked_fold
from interp.models.vocabulary import Tokens, Vocabulary
from interp.nodes import split_label
from interp.results import Labelled

WEIGHTS = ("W_E", "W_U", "W_pos")
Source = str | Tensor | Labelled
"""A weight's name, a path, a site, or a table of the user's own."""


class Table(NamedTuple):
    """Vectors, with a label for each along every axis but the last."""

    name: str
    vectors: Float[Tensor, "... channel"]
    axes: dict[str, Sequence[Hashable]]
    variation: float | None = None
    """If each vector is a mean, the sum of squares that as many would have without averaging."""


def is_table(source: Source) -> bool:
    """Whether it is read from the weights, or given, and so needs no inputs."""
    if not isinstance(source, str):
        return True
    return source in (*WEIGHTS, DIRECT) or all(x and x.is_head for x in split_label(source))


def read_table(family: Family, source: Source, tokens: Tokens | None) -> Table:
    """On the CPU. `tokens` chooses rows: by default, the numbers in order if most tokens are."""
    if not isinstance(source, str):
        return _own_table(source, tokens)
    transformer = TransformerFamily.of(family.model, family.task)
    rows_at, words = _weight(transformer, source)
    name = source if source in WEIGHTS else f"the OV circuit {source}"
    if tokens is not None:
        ids = words.ids(_listed(tokens)).flatten().tolist()
    elif len(ids := _numbers_or_all(words)) < len(words):
        name = f"the numbers in {name}"
    axis = {"W_U": "output", "W_pos": "position"}.get(source, "token")
    return Table(name, widened(rows_at(ids)).cpu(), {axis: [words[token] for token in ids]})


def _listed(tokens: Tokens) -> Tokens:
    return list(tokens) if isinstance(tokens, range) else tokens


def _weight(
    family: TransformerFamily, name: str
) -> tuple[Callable[[list[int]], Tensor], Vocabulary]:
    """What gives some of its rows, and their labels. A whole circuit may be too large to build."""
    if name not in WEIGHTS:
        circuit = full_ov_circuits(family.model, task=family.task).factored(name)
        what = f"The circuit {name}, unless tokens= chooses some rows,"
        return lambda ids: dense(
            FactoredMatrix(circuit.A[ids], circuit.B), what
        ), family.vocabulary()
    if name == "W_U":  # With the final norm folded in, as the logits are read.
        unembed = checked_fold(family, name, [Piece.UNEMBEDDING]).unembed
        return unembed.W.T.__getitem__, family.outputs()
    folded = checked_fold(family, name, [Piece.EMBEDDING])
    if name == "W_E":
        return folded.W_E.__getitem__, family.vocabulary()
    if folded.W_pos is None:
        raise UnsupportedError(f"The model has {folded.positions} positions, and so no W_pos.")
    return folded.W_pos.__getitem__, Vocabulary(len(folded.W_pos))


def _numbers_or_all(words: Vocabulary) -> list[int]:
    """A sign such as `=` is no part of a sequence of numbers."""
    texts = enumerate(words.words or ())
    numbers = {token: int(text) for token, text in texts if re.fullmatch(r"[+-]?\d+", text)}
    if 2 * len(numbers) > len(words):
        return sorted(numbers, key=numbers.__getitem__)
    return list(range(len(words)))


def _own_table(source: Tensor | Labelled, tokens: Tokens | None) -> Table:
    if tokens is not None:
        raise InputError("tokens= is for the model's own weights. Index a tensor of yours instead.")
    if isinstance(source, Labelled):
        *axes, _ = source.axes.items()
        return Table(source.title, widened(source.values.detach()).cpu(), dict(axes))
    if not isinstance(source, Tensor) or not source.numel() or not source.isfinite().all():
        raise InputError(
            f"Expected one of {', '.join(WEIGHTS)}, a path, a site, or a tensor of finite numbers; "
            f"got {source!r:.60}."
        )
    vectors = source.detach().cpu().double()
    vectors = vectors[:, None] if vectors.ndim == 1 else vectors
    names = ["row"] if vectors.ndim == 2 else [f"axis {x}" for x in range(vectors.ndim - 1)]
    return Table("a tensor", vectors, dict(zip(names, map(range, vectors.shape), strict=False)))
