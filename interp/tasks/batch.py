"""Inputs of any lengths.

Padding never reaches a model. Inputs of one length are run together, so each gets exactly what it
would get alone, whatever the model does with positions and masks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from interp.errors import InputError

Rows = slice | Tensor
"""Some rows of a batch: a slice where they are neighbours, because that copies nothing."""


class Chunk(NamedTuple):
    """Inputs of one length, and where they are in their batch."""

    rows: Rows
    toks: Int[Tensor, "row pos"]

    @property
    def length(self) -> int:
        return self.toks.shape[1]


@dataclass(frozen=True, eq=False)
class Batch:
    """Each input starts at position 0 of its row. What follows its end is filler.

    >>> batch = Batch.stack([Batch.of(torch.tensor([row])) for row in ([1, 2], [3], [4, 5])])
    >>> [chunk.toks.tolist() for chunk in batch.chunks()]
    [[[3]], [[1, 2], [4, 5]]]
    """

    toks: Int[Tensor, "batch pos"]
    lengths: Int[Tensor, " batch"]
    """On the CPU."""
    given_mask: Bool[Tensor, "batch given"] | None = None
    """Where the tokens stood in the padded array that the user passed, if there was one."""

    @classmethod
    def of(cls, toks: Int[Tensor, "batch pos"]) -> "Batch":
        """Inputs of one length."""
        return cls(toks, torch.tensor(toks.shape[1]).expand(len(toks)))

    @classmethod
    def masked(cls, toks: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]) -> "Batch":
        """The tokens marked as `real`, moved to the start of their rows."""
        if real.all():
            return cls.of(toks)
        lengths = real.sum(1).cpu()
        if not lengths.all():
            raise InputError(f"Input {int(lengths.argmin())} is empty: it holds only padding.")
        return cls(_moved_left(toks, real), lengths, real)

    @classmethod
    def stack(cls, batches: Sequence["Batch"]) -> "Batch":
        """All the inputs of several batches."""
        length = max(batch.length for batch in batches)
        toks = torch.cat([F.pad(batch.toks, (0, length - batch.length)) for batch in batches])
        masks = [batch.real if batch.given_mask is None else batch.given_mask for batch in batches]
        given_mask = torch.cat(masks) if len({mask.shape[1] for mask in masks}) == 1 else None
        return cls(toks, torch.cat([batch.lengths for batch in batches]), given_mask)

    def __len__(self) -> int:
        return len(self.toks)

    def __getitem__(self, rows: Rows) -> "Batch":
        lengths = self.lengths[rows]
        return Batch(self.toks[rows, : int(lengths.max())], lengths)

    def __iter__(self) -> Iterator[Int[Tensor, " _"]]:
        """Each input's own tokens."""
        return (row[:length] for row, length in zip(self.toks, self.lengths.tolist(), strict=True))

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(self.toks.to(device), self.lengths, self.given_mask)

    @property
    def length(self) -> int:
        """That of the longest input."""
        return self.toks.shape[1]

    @cached_property
    def is_ragged(self) -> bool:
        return int(self.lengths.min()) < self.length

    @cached_property
    def real(self) -> Bool[Tensor, "batch pos"]:
        """Which places hold a token, and not filler."""
        return (torch.arange(self.length) < self.lengths[:, None]).to(self.toks.device)

    def lined_up(self, values: Tensor) -> Tensor:
        """Values for each token of the user's padded array, moved as those tokens were."""
        if self.given_mask is None or values.shape != self.given_mask.shape:
            return values
        return _moved_left(values, self.given_mask.to(values.device))

    def chunks(
        self, most_rows: Callable[[Tensor], int] = len, apart: Int[Tensor, " batch"] | None = None
    ) -> Iterator[Chunk]:
        """Every input once, shortest first.

        `most_rows` gives the size of a chunk for the tokens of one length. Inputs whose entries in
        `apart` differ never share a chunk.
        """
        if not self.is_ragged and (apart is None or bool((apart == apart[0]).all())):
            n_chunks = math.ceil(len(self) / most_rows(self.toks))
            step = math.ceil(len(self) / n_chunks)  # They come out equally large.
            for first in range(0, len(self), step):
                yield Chunk(slice(first, first + step), self.toks[first : first + step])
            return
        keys = self.lengths[:, None] if apart is None else torch.stack([self.lengths, apart], 1)
        _, group, sizes = keys.unique(dim=0, return_inverse=True, return_counts=True)
        for members in group.argsort(stable=True).split(sizes.tolist()):
            length = int(self.lengths[members[0]])
            for rows in members.split(most_rows(self.toks[members, :length])):
                yield Chunk(rows, self.toks[rows, :length])

    def row_numbers(self, rows: Rows) -> Int[Tensor, " row"]:
        """Some rows as numbers, even if they were given as a slice."""
        return torch.arange(len(self))[rows]

    def each_length(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> Shaped[Tensor, "batch pos"]:
        """A function's value for each token, on the CPU, and zero past the end of an input."""
        values = torch.zeros(self.toks.shape, dtype=dtype)
        for chunk in self.chunks():
            values[chunk.rows, : chunk.length] = function(chunk.toks.cpu()).to(dtype)
        return values

    def changed(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Each input after a function, which gets those of one length and may give another."""
        chunks = list(self.chunks())
        parts = [Batch.of(function(chunk.toks)) for chunk in chunks]
        in_order = torch.cat([self.row_numbers(chunk.rows) for chunk in chunks]).argsort()
        return Batch.stack(parts)[in_order] if self.is_ragged else parts[0]

    def spread(self, count: int) -> Int[Tensor, " chosen"]:
        """About `count` rows, evenly spaced, with at least one of each length."""
        chosen = []
        for length in self.lengths.unique():
            members = (self.lengths == length).nonzero()[:, 0]
            share = min(len(members), max(1, count * len(members) // len(self)))
            chosen.append(members[torch.linspace(0, len(members) - 1, share).round().long()])
        return torch.cat(chosen)


def _moved_left(values: Tensor, real: Bool[Tensor, "batch pos"]) -> Tensor:
    lengths = real.sum(1)
    moved = values.new_zeros(len(values), int(lengths.max()))
    moved[torch.arange(moved.shape[1], device=real.device) < lengths[:, None]] = values[real]
    return moved
