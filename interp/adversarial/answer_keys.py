"""A task's answers as one table, so that those of an input and of its beginning can be compared."""

import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, InterpError
from interp.tasks.base import Answers, Task


class AnswerKey:
    """`table[batch, pos]` is a label, or if there can be several right answers, a row of flags."""

    def __init__(self, task: Task, toks: Int[Tensor, "batch pos"]) -> None:
        self.task = task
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
        if self.task.has_one_answer:
            rows, positions, valid = Answers.from_labels(table, len(self.task.outputs))
        else:
            rows, positions = table.any(-1).nonzero(as_tuple=True)
            valid = table[rows, positions]
        return Answers(rows, positions + first, valid)

    def extends(self, parents: "AnswerKey") -> bool:
        """Whether one more token changes no earlier answer. Rows are by letter, then by parent."""
        earlier = by_parent(self.table[:, :-1], len(parents.table))
        return earlier.equal(parents.table.expand_as(earlier))


def by_parent(children: Tensor, n_parents: int) -> Tensor:
    """Values of the children, arranged so that they broadcast against those of their parents."""
    return rearrange(children, "(letter parent) ... -> letter parent ...", parent=n_parents)


def _table(task: Task, toks: Int[Tensor, "batch pos"]) -> Tensor:
    if task.has_one_answer:
        return task.scored_labels(toks)
    rows, positions, valid = task.answers(toks)
    table = torch.zeros(*toks.shape, len(task.outputs), dtype=torch.bool)
    table[rows, positions] = valid
    return table
