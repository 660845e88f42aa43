"""Which logits a question is about: `target`, `versus` and `position`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.errors import InputError
from interp.legacy.vocabulary import Vocabulary
from interp.models.transformer.versions import Model
from interp.tasks.base import Task
from interp.tasks.batch import Batch, Rows
from interp.tasks.inputs import is_number


@dataclass(frozen=True)
class Readout:
    """What is asked about some inputs that have one length and one position."""

    position: int | None
    columns: Int[Tensor, " column"] | None
    """The outputs that have to be computed, or None for all."""
    picks: tuple[Tensor, ...]
    """For the target and then its rival, the column to take at each [batch, pos]."""

    @property
    def positions(self) -> slice:
        return slice(None) if self.position is None else slice(self.position, self.position + 1)

    def narrow(self, logits: Tensor) -> Tensor:
        """From all of [..., pos, out] to the positions and columns in question."""
        logits = logits[..., self.positions, :]
        return logits if self.columns is None else logits[..., self.columns]

    def pick(self, values: Tensor) -> Tensor:
        """From narrowed [..., batch, pos, column] to the target less its rival, as one column."""
        if not self.picks:
            return values
        index = [pick[:, self.positions, None] for pick in self.picks]
        target, *rival = (values.gather(-1, i.expand(*values.shape[:-1], 1)) for i in index)
        return target - rival[0] if rival else target


class Part(NamedTuple):
    """Inputs that can be run together, where they are in their batch, and what is asked."""

    rows: Rows
    toks: Int[Tensor, "row pos"]
    readout: Readout


class Averaged(NamedTuple):
    """The places that a mean is taken over."""

    places: Bool[Tensor, "batch pos"]
    description: str


@dataclass(frozen=True, eq=False)
class Request:
    """What is asked about each input of a batch."""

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

    def at(self, position: Any) -> "Request":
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
        scored = torch.zeros(self.batch.toks.shape, dtype=torch.bool)
        for chunk in self.batch.chunks():
            task.require_labels(chunk.toks.cpu())
            scored[chunk.rows, : chunk.length] = task.scored(chunk.toks.cpu())
        return scored & self.asked()

    def averaged(self, task: Task | None) -> Averaged:
        """The places in question that the task scores; or all of them, if it scores none.

        One target at a position that the user chose is about every input, whatever the task says.
        """
        if task is not None and (self.positions is None or self.varies_by_position):
            with suppress(InputError):  # These inputs need not be ones that the task can label.
                if (scored := self.scored(task)).any():
                    return Averaged(scored, describe_scored(scored, task))
        if self.positions is None:
            where = "every position"
        elif self.positions.equal(self.batch.lengths - 1):
            where = "the last position"
        else:
            where = "the chosen position"
        return Averaged(self.asked(), f"{where} of {len(self.batch):,} inputs")


def describe_scored(scored: Bool[Tensor, "batch pos"], task: Task) -> str:
    return f"the {int(scored.sum()):,} answers that {task.name} scores in {len(scored):,} inputs"


def check_position(position: int | None, length: int) -> int | None:
    """The position counted from the start."""
    if position is not None and not (
        hasattr(position, "__index__") and -length <= position < length
    ):
        raise InputError(f"Position {position!r} is outside an input of {length} tokens.")
    return None if position is None else int(position) % length


def resolve_positions(position: Any, batch: Batch) -> Int[Tensor, " batch"] | None:
    """One position, or one for each input, counted from the start. -1 is an input's own last."""
    if position is None:
        return None
    try:
        given = torch.as_tensor(position).cpu()
    except (TypeError, ValueError, RuntimeError):
        given = torch.tensor(torch.nan)
    if (
        given.is_floating_point()
        or given.dtype == torch.bool
        or given.shape not in ((), (len(batch),))
    ):
        raise InputError(
            f"position must be a whole number, or one for each of the {len(batch):,} inputs; "
            f"got {position!r:.60}."
        )
    given, lengths = given.long().expand(len(batch)), batch.lengths
    if (outside := (given < -lengths) | (given >= lengths)).any():
        row = int(outside.nonzero()[0])
        raise InputError(
            f"Position {int(given[row])} is outside input {row}, of {int(lengths[row])} tokens. "
            "Positions count from each input's own first token, without padding."
        )
    return given % lengths


def make_request(model: Model, batch: Batch, target: Any, versus: Any, position: Any) -> Request:
    """A target is one token, one for each input, or one for each position of each input."""
    positions = resolve_positions(position, batch)
    if target is None:
        if versus is not None:
            raise InputError("versus needs a target to be compared with.")
        return Request(batch, positions)
    outputs = Vocabulary(model, batch.toks, outputs=True)
    given = {"target": target} if versus is None else {"target": target, "versus": versus}
    ids = [_output_ids(name, tokens, outputs, batch) for name, tokens in given.items()]
    everywhere = [(x[:, None] if x.ndim == 1 else x).expand_as(batch.toks) for x in ids]
    columns, picks = torch.stack(everywhere).unique(return_inverse=True)
    return Request(batch, positions, columns, tuple(picks), any(x.ndim == 2 for x in ids))


def _output_ids(name: str, tokens: Any, outputs: Vocabulary, batch: Batch) -> Tensor:
    is_nested = isinstance(tokens, list | tuple) and not any(
        isinstance(item, str) or is_number(item) for item in tokens
    )
    if is_nested and [len(row) for row in tokens] == batch.lengths.tolist():
        return pad_sequence([outputs.ids(row) for row in tokens], True).to(batch.toks.device)
    ids = batch.lined_up(outputs.ids(tokens).to(batch.toks.device))
    if ids.shape not in ((), (len(batch),), batch.toks.shape):
        raise InputError(
            f"{name} must be one token, or have shape [{len(batch)}] or "
            f"{list(batch.toks.shape)}; got {list(ids.shape)}."
        )
    return ids
