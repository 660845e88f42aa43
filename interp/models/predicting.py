"""`predict` and `predictions`: what a model answers."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.limits import require_memory
from interp.models.family import Model, TaskChoice, family_of
from interp.models.scoring import by_length, run_task, task_inputs
from interp.models.vocabulary import Vocabulary
from interp.results import Axes, Figure, Labelled
from interp.tasks.base import Task
from interp.tasks.inputs import Inputs

BYTES_PER_PREDICTION = 14
"""A probability, its flag, and the logits that it is made from."""


def predict(model: Model, toks: Inputs, *, task: TaskChoice = None) -> Hashable:
    """Get the model's answer to one input: at its end, or at the last position that counts.

    >>> import interp
    >>> predict(interp.load_model("first-unique"), "?abac")
    'b'

    Args:
        model: Any model.
        toks: One input.
        task: Reads text and names the answers. Default: the model's own.

    Returns:
        The likeliest output, as text. For an input with names of its own, the likeliest of those.
    """
    family = family_of(model, task)
    batch = family.read(toks)
    if len(batch) != 1:
        raise InputError(f"predict takes one input, got {len(batch):,}. Use predictions for many.")
    from_the_end = _last_answer(family.task, batch.toks.cpu()) - batch.length
    logits = family.run(batch.toks).logits[0, from_the_end]

    named = family.task.named(toks) if family.task else None
    if named is None:
        return family.outputs(batch.length)[int(logits.argmax())]
    names = {token: name for name, token in named.ids_at(batch.length).items()}
    ids = sorted(names)
    return names[ids[int(logits[ids].argmax())]]


def _last_answer(task: Task | None, toks: Int[Tensor, "1 pos"]) -> int:
    last = toks.shape[1] - 1
    if task is None or toks.shape[1] != task.seq_len:  # A prompt asks for what follows its end.
        return last
    return max(task.scored(toks)[0].nonzero()[:, 0].tolist(), default=last)


@dataclass(frozen=True, repr=False, eq=False)
class Predictions(Labelled):
    """Probabilities `values[batch, position, output]`, at the positions that count in any input.

    >>> import interp
    >>> found = predictions(interp.load_model("first-unique"), "?aba")
    >>> bool(found.at(batch=0, position=3, output="b") > 0.9)
    True

    Attributes:
        valid: Which of those outputs are right.
        str_toks: The text of each input's tokens.
    """

    valid: Bool[Tensor, "batch position out"]
    str_toks: list[list[str]]

    def plot(self, batch: int = 0) -> Figure:
        """One input's probabilities, with the right answers ringed.

        Args:
            batch: Which input.
        """
        return self._figure(batch=batch)


def predictions(model: Model, toks: Inputs, task: TaskChoice = None) -> Predictions:
    """See the model's probabilities beside the right answers, position by position.

    >>> import interp
    >>> predictions(interp.load_model("first-unique"), ["?aba", "?ccd"]).values.shape
    torch.Size([2, 4, 11])

    Args:
        model: Any model.
        toks: The inputs, of any lengths.
        task: Reads text and gives the answers. Default: the model's own.

    Returns:
        The probabilities, which are NaN where an input has no answer.
    """
    family = family_of(model, task)
    task = family.require_task()
    batch = task_inputs(family, task, toks)
    positions = batch.each_length(task.scored, torch.bool).any(0).nonzero()[:, 0]
    shape = torch.Size((len(batch), len(positions), len(task.outputs)))
    require_memory("The predictions", BYTES_PER_PREDICTION * shape.numel(), "Pass fewer.")

    values = torch.full(shape, torch.nan, dtype=family.dtype)
    valid = torch.zeros(shape, dtype=torch.bool)
    for chunk in by_length(family, batch):
        answers, logits = run_task(family, task, chunk.toks)
        rows = batch.row_numbers(chunk.rows)[answers.rows]
        columns = torch.searchsorted(positions, answers.positions.contiguous())
        values[rows, columns] = logits.softmax(-1).to(values)
        valid[rows, columns] = answers.valid

    axes: Axes = {
        "batch": range(len(batch)),
        "position": positions.tolist(),
        "output": task.outputs,
    }
    words = Vocabulary(len(task.vocab), task.vocab).words_of(batch)
    return Predictions("Probability", values, axes, valid, words)
