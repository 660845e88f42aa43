"""A task's answers as one table, so that those of an input and of its beginning can be compared."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.tasks.base import UNSCORED, Answers, Task


class AnswerKey:
    """`table[batch, pos]` is a label, or if there can be several right answers, a row of flags."""

    def __init__(self, task: Task, toks: Int[Tensor, "batch pos"]) -> None:
        self.outputs = len(task.outputs)
        if type(task).answers is Task.answers:
            self.table = task.scored_labels(toks)
        else:
            rows, positions, valid = task.answers(toks)
            self.table = torch.zeros(*toks.shape, self.outputs, dtype=torch.bool)
            self.table[rows, positions] = valid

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
