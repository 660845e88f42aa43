"""Which logits a question is about: `target`, `versus` and `position`."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError
from interp.models.transformer import Model
from interp.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class Readout:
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

    def pick(self, values: Tensor, rows: slice) -> Tensor:
        """From narrowed [..., batch, pos, column] to what was asked, dropping fixed axes."""
        if self.picks:
            index = [pick[rows, self.positions, None] for pick in self.picks]
            target, *rival = (values.gather(-1, i.expand(*values.shape[:-1], 1)) for i in index)
            values = target - rival[0] if rival else target
        values = values if self.position is None else values.squeeze(-2)
        return values.squeeze(-1) if self.picks else values


def check_position(position: int | None, length: int) -> int | None:
    """The position counted from the start."""
    if position is not None and not (
        hasattr(position, "__index__") and -length <= position < length
    ):
        raise InputError(f"Position {position!r} is outside an input of {length} tokens.")
    return None if position is None else int(position) % length


def make_readout(
    model: Model, toks: Int[Tensor, "batch pos"], target: Any, versus: Any, position: int | None
) -> Readout:
    """A target is one token, one per sequence, or one per position of each sequence."""
    position = check_position(position, toks.shape[1])
    if target is None:
        if versus is not None:
            raise InputError("versus needs a target to be compared with.")
        return Readout(position, None, ())
    outputs, wanted = Vocabulary(model, toks, outputs=True), []
    for name, given in (("target", target), ("versus", versus))[: 1 + (versus is not None)]:
        ids = outputs.ids(given).to(toks.device)
        if ids.shape not in ((), toks.shape[:1], toks.shape):
            raise InputError(
                f"{name} must be one token, or have shape {list(toks.shape[:1])} or "
                f"{list(toks.shape)}; got {list(ids.shape)}."
            )
        wanted.append((ids[:, None] if ids.ndim == 1 else ids).expand_as(toks))
    columns, picks = torch.stack(wanted).unique(return_inverse=True)
    return Readout(position, columns, tuple(picks))
