"""A task's answers as one table, so that those of an input and of its beginning can be compared."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, InterpError
from interp.tasks.base import UNSCORED, Answers, Task


class AnswerKey:
    """`table[batch, pos]` is a label, or if there can be several right answers, a row of flags."""

    def __init__(self, task: Task, toks: Int[Tensor, "batch pos"]) -> None:
        self.outputs = len(task.outputs)
        try:
            self.table = _table(task, toks)
        except InterpError:
            raise
        except Exception as error:  # Whatever the user's code raises.
            raise InputError(
                f"{task.name} fails to label some of its inputs of {toks.shape[1]} tokens "
                f"({type(error).__name__}: {error}). Have `counts` leave those positions out."
            ) from error

    def answers(self, first: int = 0) -> Answers:
        """Those from position `first` on."""
        table = self.table[:, first:]
        counts: Bool[Tensor, "batch pos"] = table != UNSCORED if table.ndim == 2 else table.any(2)
        rows, positions = counts.nonzero(as_tuple=True)
        valid = table[rows, positions]
        if table.ndim == 2:
            valid = valid[:, None] == torch.arange(self.outputs)
        return Answers(rows, positions + first, valid)

    def extends(self, parents: "AnswerKey") -> bool:
        """Whether one more token changes no earlier answer. Rows are each parent's, in turn."""
        earlier = self.table[:, :-1].unflatten(0, (-1, len(parents.table)))
        return earlier.equal(parents.table.expand_as(earlier))


def _table(task: Task, toks: Int[Tensor, "batch pos"]) -> Tensor:
    if type(task).answers is Task.answers:
        return task.scored_labels(toks)
    rows, positions, valid = task.answers(toks)
    table = torch.zeros(*toks.shape, len(task.outputs), dtype=torch.bool)
    table[rows, positions] = valid
    return table
