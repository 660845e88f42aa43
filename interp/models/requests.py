"""Which logits a user's question is about: `target`, `versus` and `position`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.errors import InputError
from interp.models.family import Family
from interp.models.readout import Readout
from interp.models.vocabulary import Tokens, Vocabulary
from interp.tasks.base import Task
from interp.tasks.batch import Batch, Rows
from interp.tasks.inputs import is_number

Positions = int | Tensor | np.ndarray | Sequence[int]
"""One position, or one for each input. A negative one counts from each input's own end."""


class Part(NamedTuple):
    """Inputs that can be run together, where they are in their batch, and what is asked."""

    rows: Rows
    toks: Int[Tensor, "row pos"]
    readout: Readout

    @property
    def length(self) -> int:
        return self.toks.shape[1]

    def of(self, batch: Batch) -> Int[Tensor, "row pos"]:
        """The same rows of another batch, whose inputs have the same lengths."""
        return batch.toks[self.rows, : self.length]


class Averaged(NamedTuple):
    """The places that a mean is taken over."""

    places: Bool[Tensor, "batch pos"]
    description: str

    @classmethod
    def answers(cls, scored: Bool[Tensor, "batch pos"], task: Task) -> "Averaged":
        count = int(scored.sum())
        return cls(
            scored, f"the {count:,} answers that {task.name} scores in {len(scored):,} inputs"
        )


@dataclass(frozen=True, eq=False)
class Request:
    """What is asked about each input of a batch. `Readout` describes `columns` and `picks`."""

    batch: Batch
    positions: Int[Tensor, " batch"] | None = None
    """Counted from each input's start. None asks about every position."""
    columns: Int[Tensor, " column"] | None = None
    picks: tuple[Tensor, ...] = ()
    varies_by_position: bool = False
    """Whether the target was given for each position."""

    def __getitem__(self, rows: Rows) -> "Request":
        batch = self.batch[rows]
        positions = None if self.positions is None else self.positions[rows]
        picks = tuple(pick[rows, : batch.length] for pick in self.picks)
        return replace(self, batch=batch, positions=positions, picks=picks)

    def at(self, position: Positions) -> "Request":
        return replace(self, positions=resolve_positions(position, self.batch))

    def parts(self, most_rows: Callable[[Tensor], int] = len) -> Iterator[Part]:
        """Every input once. `most_rows` gives the size of a part for the tokens of one length."""
        for chunk in self.batch.chunks(most_rows, apart=self.positions):
            position = None if self.positions is None else int(self.positions[chunk.rows][0])
            picks = tuple(pick[chunk.rows, : chunk.length] for pick in self.picks)
            yield Part(chunk.rows, chunk.toks, Readout(position, self.columns, picks))

    def asked(self) -> Bool[Tensor, "batch pos"]:
        """The places in question, on the CPU."""
        if self.positions is None:
            return self.batch.real.cpu()
        return torch.arange(self.batch.length) == self.positions[:, None]

    def scored(self, task: Task) -> Bool[Tensor, "batch pos"]:
        """Those of the places in question at which the task has an answer."""
        for chunk in self.batch.chunks():
            task.require_labels(chunk.toks.cpu())
        return self.batch.each_length(task.scored, torch.bool) & self.asked()

    def averaged(self, task: Task | None) -> Averaged:
        """The places in question that the task scores; or all of them, if it scores none.

        One target at a position that the user chose is about every input, whatever the task says.
        """
        if task is not None and (self.positions is None or self.varies_by_position):
            with suppress(InputError):  # These inputs need not be ones that the task can label.
                scored = self.scored(task)
                if scored.any():
                    return Averaged.answers(scored, task)
        if self.positions is None:
            where = "every position"
        elif self.positions.equal(self.batch.lengths - 1):
            where = "the last position"
        else:
            where = "the chosen position"
        return Averaged(self.asked(), f"{where} of {len(self.batch):,} inputs")


def make_request(
    family: Family,
    batch: Batch,
    target: Tokens | None,
    versus: Tokens | None,
    position: Positions | None,
) -> Request:
    """A target is one token, one for each input, or one for each position of each input."""
    positions = None if position is None else resolve_positions(position, batch)
    if target is None:
        if versus is not None:
            raise InputError("versus needs a target to be compared with.")
        return Request(batch, positions)
    outputs = family.outputs(batch.length)
    ids = [_output_ids("target", target, outputs, batch)]
    if versus is not None:
        ids.append(_output_ids("versus", versus, outputs, batch))
    at_every_place = torch.stack([_at_every_place(each, batch) for each in ids])
    columns, picks = at_every_place.unique(return_inverse=True)
    varies_by_position = any(each.ndim == 2 for each in ids)
    return Request(batch, positions, columns, tuple(picks), varies_by_position)


def _output_ids(name: str, tokens: Tokens, outputs: Vocabulary, batch: Batch) -> Tensor:
    if isinstance(tokens, list | tuple) and _has_a_row_for_each(tokens, batch):
        rows = [outputs.ids(row) for row in tokens]
        return pad_sequence(rows, batch_first=True).to(batch.toks.device)
    ids = batch.lined_up(outputs.ids(tokens).to(batch.toks.device))
    if ids.shape not in ((), (len(batch),), batch.toks.shape):
        raise InputError(
            f"{name} must be one token, or have shape [{len(batch)}] or "
            f"{list(batch.toks.shape)}; got {list(ids.shape)}."
        )
    return ids


def _has_a_row_for_each(rows: Sequence, batch: Batch) -> bool:
    """Whether these are lists of tokens, each as long as its input."""
    if any(isinstance(row, str) or is_number(row) for row in rows):
        return False
    return [len(row) for row in rows] == batch.lengths.tolist()


def _at_every_place(ids: Tensor, batch: Batch) -> Int[Tensor, "batch pos"]:
    is_one_for_each_input = ids.ndim == 1
    return (ids[:, None] if is_one_for_each_input else ids).expand_as(batch.toks)


def resolve_positions(position: Positions, batch: Batch) -> Int[Tensor, " batch"]:
    """Each input's position, counted from its start."""
    given = _whole_numbers(position)
    if given is None or given.shape not in ((), (len(batch),)):
        raise InputError(
            f"position must be a whole number, or one for each of the {len(batch):,} inputs; "
            f"got {position!r:.60}."
        )
    given = given.expand(len(batch))
    outside = (given < -batch.lengths) | (given >= batch.lengths)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise InputError(
            f"Position {int(given[row])} is outside input {row}, of {int(batch.lengths[row])} "
            "tokens. Positions count from each input's own first token, without padding."
        )
    return given % batch.lengths


def is_from_the_end(position: Positions) -> bool:
    """Whether it is one negative number."""
    return is_number(position) and bool(torch.as_tensor(position) < 0)


def _whole_numbers(given: object) -> Tensor | None:
    try:
        numbers = torch.as_tensor(given).cpu()
    except TypeError, ValueError, RuntimeError:
        return None
    return None if numbers.is_floating_point() or numbers.dtype == torch.bool else numbers.long()
