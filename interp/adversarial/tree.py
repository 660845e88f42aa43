"""All of a task's inputs as a tree, in which an input's children have one more letter.

The tree is walked depth first, a chunk at a time, so that memory is bounded. An `Extender` carries
what the model remembers of each parent down to its children, and so runs only their last token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.limits import LOGIT_ELEMENTS, chunk_rows
from interp.models.extending import Extender, Past
from interp.tasks.base import Task

Stem = tuple[int, ...]
"""The letters that some inputs begin with, after the task's prefix."""

VECTORS_PER_TOKEN = 3
"""About how many vectors of its own width an extender holds at once, for one token."""
WIDTH_WITHOUT_EXTENDER = 16
"""Only tokens and labels are held then, since the model's runs are cut into chunks of their own."""


class Brood(NamedTuple):
    """Some inputs, each followed by each letter.

    Attributes:
        parents: The inputs.
        toks: Their children, ordered by letter and then by parent.
        last_logits: The children's logits at the new letter, if there is an extender.
    """

    parents: Int[Tensor, "parent pos"]
    toks: Int[Tensor, "child longer"]
    last_logits: Float[Tensor, "child out"] | None


@dataclass(frozen=True)
class Tree:
    """The inputs of a task, and the extender that is to run them, if there is one."""

    task: Task
    extender: Extender | None = None

    def broods(self, stem: Stem, length: int) -> Iterator[Brood]:
        """The inputs that lead down to `stem`, and all those below it of up to `length` letters."""
        empty_input = torch.empty(1, 0, dtype=torch.long)
        return self._descend(empty_input, None, token_choices(self.task, stem, length))

    def _descend(
        self, parents: Int[Tensor, "parent pos"], past: Past | None, choices: list[Tensor]
    ) -> Iterator[Brood]:
        letters, *later_choices = choices
        step = self._parents_per_chunk(len(letters), parents.shape[1])
        for first in range(0, len(parents), step):
            rows = slice(first, first + step)
            children = _followed_by(parents[rows], letters)
            logits = childrens_past = None
            if self.extender is not None:
                known = None if past is None else past[..., rows]
                logits, childrens_past = self.extender.extend(known, letters, bool(later_choices))
            yield Brood(parents[rows], children, logits)
            if later_choices:
                yield from self._descend(children, childrens_past, later_choices)

    def _parents_per_chunk(self, n_letters: int, parent_length: int) -> int:
        width = WIDTH_WITHOUT_EXTENDER if self.extender is None else self.extender.width
        by_activations = chunk_rows(VECTORS_PER_TOKEN * width * (parent_length + n_letters))
        logits_per_parent = n_letters * (parent_length + 1) * len(self.task.outputs)
        return max(1, min(by_activations, LOGIT_ELEMENTS // logits_per_parent))


def token_choices(task: Task, stem: Stem, length: int) -> list[Tensor]:
    """The tokens that each position can hold, in inputs of `length` letters under `stem`."""
    fixed = [torch.tensor([token]) for token in (*task.prefix, *stem)]
    free = [torch.tensor(task.alphabet)] * (length - len(stem))
    return fixed + free


def free_letters(task: Task, inputs: int, max_len: int) -> int:
    """How many letters can vary within about this many inputs: from 1 to `max_len`."""
    return max(1, min(max_len, task.longest_within(inputs)))


def count_inputs(task: Task, lengths: tuple[int, ...] | range) -> int:
    """How many inputs have one of these numbers of letters. The prefix alone is not an input."""
    return sum(len(task.alphabet) ** length for length in lengths if length > 0)


def _followed_by(
    parents: Int[Tensor, "parent pos"], letters: Int[Tensor, " letter"]
) -> Int[Tensor, "child longer"]:
    children = parents.new_empty(len(letters), len(parents), parents.shape[1] + 1)
    children[..., :-1] = parents
    children[..., -1] = letters[:, None]
    return rearrange(children, "letter parent pos -> (letter parent) pos")
