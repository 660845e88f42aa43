"""What a task is. Every generic tool reads a task through this class and nothing else."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, require_count, unknown
from interp.limits import require_memory
from interp.tasks.edits import edit_sequences, simpler_sequences

UNSCORED = -1
"""In place of a label, where no answer counts."""


class Answers(NamedTuple):
    """The positions of a batch that count, in reading order, and the right answers at each."""

    rows: Int[Tensor, " answer"]
    positions: Int[Tensor, " answer"]
    valid: Bool[Tensor, "answer out"]


class Task(ABC):
    """A rule that gives the right answer for any input.

    A subclass sets `vocab` and `seq_len` and writes `label`. The rest has defaults for inputs
    that are free strings over the vocabulary.

    >>> class Largest(Task):
    ...     vocab, seq_len = "0123", 5
    ...     def label(self, toks):
    ...         return toks.cummax(dim=1).values
    >>> Largest().dataset("1032").str_tok_labels
    [['1', '1', '3', '3']]
    """

    vocab: Sequence[str]
    """The text of each input token, by id."""
    seq_len: int
    """Tokens in a sampled input, the prefix included."""
    prefix: Sequence[int] = ()
    """Ids that open every input and occur nowhere else."""
    no_answer: int | None = None
    """The id of the output that means "there is none", if the task has one."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @cached_property
    def outputs(self) -> Sequence[str]:
        """The text of each answer, by id."""
        return self.vocab

    @cached_property
    def alphabet(self) -> Sequence[int]:
        """Ids that may follow the prefix. Empty if inputs are not free strings."""
        return [token for token in range(len(self.vocab)) if token not in self.prefix]

    def settings(self) -> dict[str, Any] | None:
        """Arguments of `get_task` that rebuild this task. None for a user's own class."""
        return None

    @abstractmethod
    def label(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """A right answer at every position that counts."""

    def counts(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Which positions are scored."""
        return torch.ones_like(toks, dtype=torch.bool)

    def scored(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Where there is an answer, whether a subclass says so in `counts` or in `answers`."""
        if type(self).answers is Task.answers or type(self).counts is not Task.counts:
            return self.counts(toks).bool()
        rows, positions, _ = self.answers(toks)
        scored = torch.zeros_like(toks, dtype=torch.bool)
        scored[rows, positions] = True
        return scored

    def answers(self, toks: Int[Tensor, "batch pos"]) -> Answers:
        """All right answers. Override this where a position can have more than one."""
        labels = self.scored_labels(toks)
        rows, positions = (labels != UNSCORED).nonzero(as_tuple=True)
        outputs = torch.arange(len(self.outputs), device=toks.device)
        return Answers(rows, positions, labels[rows, positions, None] == outputs)

    def scored_labels(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """`label` once it is checked, with `UNSCORED` wherever an answer does not count."""
        labels = self.label(toks).long()
        counts = None if type(self).counts is Task.counts else self.counts(toks).bool()
        shapes = labels.shape, toks.shape if counts is None else counts.shape
        if shapes != (toks.shape, toks.shape):
            raise InputError(
                f"{self.name}.label and .counts must give one entry per token, "
                f"{list(toks.shape)}, but gave {list(shapes[0])} and {list(shapes[1])}."
            )
        counted = labels if counts is None else labels[counts]
        if counted.numel():
            least, greatest = counted.aminmax()
            if least < 0 or greatest >= len(self.outputs):
                raise InputError(
                    f"{self.name}.label gave ids from {least} to {greatest}, "
                    f"but the task has {len(self.outputs)} outputs."
                )
        return labels if counts is None else labels.where(counts, UNSCORED)

    def labelling_fault(self, toks: Int[Tensor, "batch pos"]) -> str | None:
        """Why inputs this short have no labels, if `label` is written for full-length ones."""
        if toks.shape[1] >= self.seq_len:
            return None
        try:
            self.answers(toks[:2])
        except Exception as error:  # Whatever the user's code raises.
            return (
                f"{self.name} cannot label inputs of {toks.shape[1]} tokens, where its own have "
                f"{self.seq_len} ({type(error).__name__}: {error})."
            )
        return None

    def require_labels(self, toks: Int[Tensor, "batch pos"]) -> None:
        if fault := self.labelling_fault(toks):
            raise InputError(fault)

    def draw(self, size: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        """Random inputs."""
        if not self.alphabet:
            raise InputError(f"{self.name} has an empty alphabet, so it must write its own draw.")
        return self.uniform(size, self.seq_len - len(self.prefix), generator)

    def uniform(
        self, size: int, length: int, generator: torch.Generator
    ) -> Int[Tensor, "batch pos"]:
        """The prefix and then `length` letters of the alphabet, each equally likely."""
        picks = torch.randint(0, len(self.alphabet), (size, length), generator=generator)
        prefix = torch.tensor(self.prefix, dtype=torch.long).expand(size, -1)
        return torch.cat([prefix, torch.tensor(self.alphabet)[picks]], dim=1)

    def edit(
        self, toks: Int[Tensor, "batch pos"], generator: torch.Generator
    ) -> Int[Tensor, "batch pos"]:
        """One random, valid neighbour of each input. With no alphabet, a fresh input."""
        if not self.alphabet:
            return self.draw(len(toks), generator)
        return edit_sequences(toks, len(self.prefix), torch.tensor(self.alphabet), generator)

    def simplify(self, toks: Int[Tensor, " pos"]) -> Iterator[Int[Tensor, " _"]]:
        """Every input that is one step simpler. No chain of such steps may be endless."""
        if not self.alphabet:
            return iter(())
        return simpler_sequences(toks, len(self.prefix), self.alphabet)

    def identity(self, toks: Int[Tensor, " pos"]) -> Hashable:
        """A key shared by inputs that should be reported as one."""
        return tuple(toks.tolist())

    def longest_within(self, inputs: int) -> int:
        """The greatest length after the prefix that has at most this many inputs; 0 if none has."""
        lengths = range(1, self.seq_len - len(self.prefix) + 1) if self.alphabet else ()
        return sum(len(self.alphabet) ** length <= inputs for length in lengths[:64])

    def mistake(self, toks: Int[Tensor, " pos"], expected: int, predicted: int) -> str:
        """The name under which like failures are grouped."""
        return f"{self.outputs[predicted]} for {self.outputs[expected]}"

    def check(self, toks: Int[Tensor, "batch pos"]) -> None:
        """Refuse inputs that are not this task's."""
        require_in_range(toks, len(self.vocab))
        prefix = toks.new_tensor(self.prefix)
        head, body = toks[:, : len(prefix)], toks[:, len(prefix) :]
        if head.shape[1] < len(prefix) or (head != prefix).any() or torch.isin(body, prefix).any():
            raise InputError(
                f"Inputs of {self.name} start with {self.show(prefix)!r} and have it nowhere else."
            )

    def encode(self, text: str) -> Int[Tensor, "1 pos"]:
        """Tokens of a text. Spaces between tokens and the prefix may be left out."""
        ids = {word: token for token, word in enumerate(self.vocab)}
        longest_first = sorted(ids, key=len, reverse=True)
        words = re.findall("|".join([*map(re.escape, longest_first), r"\S"]), text)
        if not words:
            raise InputError("The input is empty: expected at least one token.")
        for word in words:
            if word not in ids:
                raise unknown("token", word, self.vocab)
        toks = [ids[word] for word in words]
        has_prefix = toks[: len(self.prefix)] == list(self.prefix)
        return torch.tensor([toks if has_prefix else [*self.prefix, *toks]])

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        """The text that `encode` reads back."""
        space = "" if all(len(word) == 1 for word in self.vocab) else " "
        return space.join(self.vocab[token] for token in toks.tolist())

    def sample(self, size: int, seed: int = 0) -> "Dataset":
        """`size` random inputs with their labels. The same seed gives the same inputs."""
        require_count("size", size)
        require_memory(f"{size:,} samples", 24 * size * self.seq_len, "Ask for a smaller size.")
        return Dataset(self, self.draw(size, torch.Generator().manual_seed(seed)))

    def dataset(self, inputs: Any) -> "Dataset":
        """Your own inputs, as text or tokens, with their labels."""
        toks = to_tokens(inputs, self.encode)
        self.check(toks)
        return Dataset(self, toks)


@dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """Inputs of a task with their labels. Indexing gives `(toks, labels)`."""

    task: Task
    toks: Int[Tensor, "batch pos"]

    @cached_property
    def labels(self) -> Int[Tensor, "batch pos"]:
        return self.task.label(self.toks)

    @property
    def vocab(self) -> list[str]:
        return list(self.task.vocab)

    @cached_property
    def str_toks(self) -> list[list[str]]:
        return np.array(self.vocab, dtype=object)[self.toks.cpu().numpy()].tolist()

    @cached_property
    def str_tok_labels(self) -> list[list[str]]:
        """The text of each label, empty at positions that do not count."""
        words = np.array([*self.task.outputs, ""], dtype=object)
        return words[
            self.labels.where(self.task.scored(self.toks), UNSCORED).cpu().numpy()
        ].tolist()

    def __len__(self) -> int:
        return len(self.toks)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.toks[index], self.labels[index]

    def __repr__(self) -> str:
        return f"{len(self):,} inputs of {self.task.name}, such as {self.task.show(self.toks[0])}"


def to_tokens(inputs: Any, encode: Any) -> Int[Tensor, "batch pos"]:
    """A batch from a dataset, ids in any container, or things that `encode` turns into ids."""
    inputs = getattr(inputs, "toks", inputs)
    if isinstance(inputs, Tensor | np.ndarray):
        toks = torch.as_tensor(inputs)
    elif not isinstance(inputs, list | tuple | range):
        if not (isinstance(inputs, str) or hasattr(inputs, "tokens")):
            raise InputError(f"Expected tokens, text or a dataset, got {type(inputs).__name__}.")
        toks = encode(inputs)
    elif all(map(is_number, inputs)):
        toks = torch.tensor(inputs)
    else:
        rows = [to_tokens(item, encode) for item in inputs]
        if len(lengths := {row.shape[1] for row in rows}) > 1:
            raise InputError(f"Inputs in one batch must have one length, got {sorted(lengths)}.")
        toks = torch.cat(rows)
    if toks.numel() == 0:
        raise InputError("The input is empty: expected at least one token.")
    if toks.is_floating_point() or toks.is_complex() or toks.dtype == torch.bool:
        raise InputError(f"Tokens must be integers, got {toks.dtype}.")
    if toks.ndim not in (1, 2):
        raise InputError(f"Tokens must have shape [batch, pos] or [pos], got {list(toks.shape)}.")
    return torch.atleast_2d(toks.long())


def is_number(item: Any) -> bool:
    return isinstance(item, int | float | np.number) or getattr(item, "ndim", None) == 0


def require_in_range(toks: Int[Tensor, "batch pos"], vocab_size: int) -> None:
    """Name the first token that is outside the vocabulary."""
    if toks.min() < 0 or toks.max() >= vocab_size:
        row, position = ((toks < 0) | (toks >= vocab_size)).nonzero()[0].tolist()
        raise InputError(
            f"Token {toks[row, position]} (sequence {row}, position {position}) is out of range: "
            f"expected ids from 0 to {vocab_size - 1}."
        )
