"""What a task is. Every generic tool reads a task through this class and nothing else."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, require_count, unknown
from interp.limits import require_memory
from interp.tasks.edits import edit_sequences, simpler_sequences
from interp.tasks.inputs import EMPTY, Inputs, NamedInput, require_in_range, require_text, to_tokens
from interp.tasks.variables import Variables

UNSCORED = -1
"""In place of a label, where no answer counts."""


class Part(StrEnum):
    """One side of a train/test split."""

    TRAINING = "training"
    HELD_OUT = "held-out"


class Answers(NamedTuple):
    """The positions of a batch that count, in reading order, and the right answers at each."""

    rows: Int[Tensor, " answer"]
    positions: Int[Tensor, " answer"]
    valid: Bool[Tensor, "answer out"]

    @classmethod
    def from_labels(cls, labels: Int[Tensor, "batch pos"], n_outputs: int) -> "Answers":
        """One right answer at each position whose label is not `UNSCORED`."""
        rows, positions = (labels != UNSCORED).nonzero(as_tuple=True)
        outputs = torch.arange(n_outputs, device=labels.device)
        return cls(rows, positions, labels[rows, positions, None] == outputs)


class Task(ABC):
    """A rule that gives the right answer for any input. Subclass it to study a task of your own.

    Set `vocab` and `seq_len`, and write `label`. That is enough to train a model on the task, to
    explain the model, and to search for its failures. For a prompt that is followed by its answer,
    subclass `PromptTask`.

    >>> class Largest(Task):
    ...     vocab = "0123"
    ...     seq_len = 5
    ...
    ...     def label(self, toks):  # Ids, [batch, pos], to the right id at each position.
    ...         return toks.cummax(dim=1).values
    >>> Largest().dataset("1032").str_tok_labels
    [['1', '1', '3', '3']]

    The defaults take any string over the vocabulary as an input, and score one answer at every
    position. Override a member where your task differs:

    - The answers are not input tokens: set `outputs`.
    - Every input opens with the same tokens: set `prefix`.
    - Only some positions are scored: write `counts`.
    - A position can have several right answers: write `answers`.
    - Inputs should not be uniformly random: write `draw`.
    - Only some strings are valid: set `alphabet = ()` and write `draw`. Add `edit` so that
      `find_adversarial` can do better than guess, `simplify` for `shrink`, and `check`.
    - Text is not just the tokens in a row: write `encode` and `show`.
    - Results should be grouped in another way: write `group_of` and `grouped_by` for
      `evaluate`, and `mistake` and `identity` for failures.
    - A fact about the input is worth looking for in a model: mark its method as a `variable`.

    Attributes:
        vocab: The text of each input token, by id. A string gives one token for each character.
        seq_len: Tokens in a sampled input, the prefix included.
        outputs: The text of each answer, by id. Default: `vocab`.
        prefix: Ids that open every input and occur nowhere else. Default: none.
        alphabet: Ids that may follow the prefix, simplest first. Default: all the others.
        no_answer: The id of the output that means "there is none", if the task has one.
        name: What messages and reports call the task. Default: the name of its class.
        grouped_by: What the groups of `group_of` are. Default: "position".
    """

    vocab: Sequence[str]
    seq_len: int
    prefix: Sequence[int] = ()
    no_answer: int | None = None
    grouped_by: str = "position"
    part: Part | None = None
    """The side of the split that the task keeps to, if it came from `training` or `held_out`."""

    @property
    def name(self) -> str:
        """What messages and reports call the task."""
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
        """A right answer at every position that counts, as an id of `outputs`.

        Tools also pass inputs shorter than `seq_len`. If this raises on those, they keep to
        full-length ones.
        """

    def counts(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Which positions are scored. Default: all."""
        return torch.ones_like(toks, dtype=torch.bool)

    @property
    def has_one_answer(self) -> bool:
        """Whether `label` is all there is to know, because the task has no `answers` of its own."""
        return type(self).answers is Task.answers

    @property
    def _has_own_counts(self) -> bool:
        return type(self).counts is not Task.counts

    def scored(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Where there is an answer, whether a subclass says so in `counts` or in `answers`."""
        if self.has_one_answer or self._has_own_counts:
            return self.counts(toks).bool()
        rows, positions, _ = self.answers(toks)
        scored = torch.zeros_like(toks, dtype=torch.bool)
        scored[rows, positions] = True
        return scored

    def answers(self, toks: Int[Tensor, "batch pos"]) -> Answers:
        """All right answers. Override this where a position can have more than one."""
        return Answers.from_labels(self.scored_labels(toks), len(self.outputs))

    def scored_labels(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """`label` once it is checked, with `UNSCORED` wherever an answer does not count."""
        labels = self.label(toks).long()
        if not self._has_own_counts:
            self._require_shapes(toks, labels, toks)
            self.require_outputs(labels)
            return labels
        counts = self.counts(toks).bool()
        self._require_shapes(toks, labels, counts)
        self.require_outputs(labels[counts])
        return labels.where(counts, UNSCORED)

    def _require_shapes(self, toks: Tensor, labels: Tensor, counts: Tensor) -> None:
        if not toks.shape == labels.shape == counts.shape:
            raise InputError(
                f"{self.name}.label and .counts must give one entry per token, "
                f"{list(toks.shape)}, but gave {list(labels.shape)} and {list(counts.shape)}."
            )

    def require_outputs(self, labels: Tensor, source: str = "label") -> None:
        """Refuse ids that are no outputs. `source` is the method that gave them."""
        if not labels.numel():
            return
        least, greatest = labels.aminmax()
        if least < 0 or greatest >= len(self.outputs):
            raise InputError(
                f"{self.name}.{source} gave ids from {least} to {greatest}, "
                f"but the task has {len(self.outputs)} outputs."
            )

    @property
    def shows_answers(self) -> bool:
        """Whether an input holds an answer after the position that asks for it."""
        return False

    def advice_on_sizes(self, positions: int) -> str:
        """A sentence to add when a model that reads so many tokens does not fit, or none."""
        return ""

    @property
    def variables(self) -> Variables:
        """Named functions of the tokens: "token", "position", and each method that is a `variable`.

        >>> import interp
        >>> interp.get_task("first-unique").variables["repeated"]("?abab")
        tensor([[False, False, False,  True,  True]])
        """
        return Variables(self)

    @property
    def training(self) -> Self:
        """The task on the inputs that training may use. With no split, those are all of them."""
        return self

    @property
    def held_out(self) -> Self:
        """The task on the inputs that training may not use. With no split, on fresh draws."""
        return self

    @property
    def whole(self) -> Self:
        """The task on both sides of its split."""
        return self

    def split_record(self) -> dict[str, Any] | None:
        """What a checkpoint records of the split, if there is one."""
        return None

    def group_of(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The group under which `evaluate` counts each answer. `grouped_by` says what that is."""
        return torch.arange(toks.shape[1]).expand_as(toks)

    def test_sets(self, size: int, seed: int, **choices: Any) -> "dict[Hashable, Dataset]":
        """A benchmark's own test sets by name, which `evaluate` reports in place of the groups.

        `choices` are the keywords that `evaluate` was given beyond its own.
        """
        for name in choices:
            raise InputError(f"{name} chooses among test sets, and {self.name} has none.")
        return {}

    def valid_lengths(self, longest: int) -> tuple[int, ...]:
        """The numbers of tokens after the prefix, up to `longest`, at which there are labels."""
        generator = torch.Generator().manual_seed(0)
        return tuple(
            length
            for length in range(1, longest + 1)
            if self.labelling_fault(self.uniform(2, length, generator)) is None
        )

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
        """Refuse inputs that are too short to be labelled."""
        if fault := self.labelling_fault(toks):
            raise InputError(fault)

    def draw(self, size: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        """`size` random inputs. Draw only from `generator`, so that a seed repeats them."""
        if not self.alphabet:
            raise InputError(f"{self.name} has an empty alphabet, so it must write its own draw.")
        return self.uniform(size, self.seq_len - len(self.prefix), generator)

    def sample_to_judge(self, size: int, seed: int) -> Int[Tensor, "batch pos"]:
        """Inputs to measure a model on. A task that has few gives each at most once."""
        return self.sample(size, seed).toks

    def every_input(self) -> Int[Tensor, "batch pos"] | None:
        """All the inputs, for a task that has few enough to hold."""
        return None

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

    @property
    def takes_beginnings(self) -> bool:
        """Whether inputs are edited token by token, so that a search can fix how they begin."""
        return bool(self.alphabet)

    def simplify(self, toks: Int[Tensor, " pos"]) -> Iterator[Int[Tensor, " _"]]:
        """Every input that is one step simpler. No chain of such steps may be endless."""
        if not self.alphabet:
            return iter(())
        return simpler_sequences(toks, len(self.prefix), self.alphabet)

    def mend(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "kept pos"]:
        """Inputs whose beginnings were overwritten, made valid again or else dropped."""
        return toks

    def finish(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch whole"]:
        """A user's inputs, with anything added that follows from them, such as their answers."""
        return toks

    def identity(self, toks: Int[Tensor, " pos"]) -> Hashable:
        """A key shared by inputs that should be reported as one."""
        return tuple(toks.tolist())

    def longest_within(self, inputs: int) -> int:
        """The greatest length after the prefix that has at most this many inputs; 0 if none has."""
        length = 0
        room = min(64, self.seq_len - len(self.prefix))
        while self.alphabet and length < room and len(self.alphabet) ** (length + 1) <= inputs:
            length += 1
        return length

    def mistake(self, toks: Int[Tensor, " pos"], expected: int, predicted: int) -> str:
        """The name under which like failures are grouped."""
        return f"{self.outputs[predicted]} for {self.outputs[expected]}"

    def check(self, toks: Int[Tensor, "batch pos"]) -> None:
        """Refuse inputs that are not this task's."""
        require_in_range(toks, len(self.vocab))
        prefix = toks.new_tensor(self.prefix)
        opening = toks[:, : len(prefix)]
        body = toks[:, len(prefix) :]
        has_prefix = opening.shape[1] == len(prefix) and bool((opening == prefix).all())
        if not has_prefix or torch.isin(body, prefix).any():
            raise InputError(
                f"Inputs of {self.name} start with {self.show(prefix)!r} and have it nowhere else."
            )

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        """Tokens of a text. Spaces between tokens and the prefix may be left out."""
        ids = {word: token for token, word in enumerate(self.vocab)}
        longest_first = sorted(ids, key=len, reverse=True)
        words = re.findall("|".join([*map(re.escape, longest_first), r"\S"]), require_text(text))
        if not words:
            raise InputError(EMPTY)
        for word in words:
            if word not in ids:
                raise unknown("token", word, self.vocab)
        toks = [ids[word] for word in words]
        has_prefix = toks[: len(self.prefix)] == list(self.prefix)
        return torch.tensor([toks if has_prefix else [*self.prefix, *toks]])

    def named(self, given: Inputs) -> NamedInput | None:
        """One input under the names that its author chose, if this task's inputs have any."""
        return None

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        """The text that `encode` reads back."""
        space = "" if all(len(word) == 1 for word in self.vocab) else " "
        return space.join(self.vocab[token] for token in toks.tolist())

    def sample(self, size: int, seed: int = 0) -> "Dataset":
        """Draw random inputs with their labels.

        >>> import interp
        >>> interp.get_task("first-unique").sample(4).toks.shape
        torch.Size([4, 20])

        Args:
            size: How many.
            seed: The same seed gives the same inputs.

        Returns:
            A dataset, with `.toks` and `.labels`.
        """
        require_count("size", size)
        require_memory(f"{size:,} samples", 24 * size * self.seq_len, "Ask for a smaller size.")
        return Dataset(self, self.draw(size, torch.Generator().manual_seed(seed)))

    def dataset(self, toks: Inputs) -> "Dataset":
        """Label inputs of your own.

        >>> import interp
        >>> interp.get_task("first-unique").dataset("?aba").str_tok_labels
        [['?', 'a', 'a', 'b']]

        Args:
            toks: Text or token ids, all of one length.

        Returns:
            A dataset, with `.toks` and `.labels`.
        """
        toks = to_tokens(toks, self.encode)
        self.check(toks)
        return Dataset(self, self.finish(toks))


@dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """Inputs of a task with their labels. Any tool takes one in place of its tokens.

    `Task.sample` and `Task.dataset` make one. Indexing gives `(toks, labels)`.

    >>> import interp
    >>> data = interp.get_task("first-unique").dataset(["?aba", "?abb"])
    >>> len(data), data[0]
    (2, (tensor([10,  0,  1,  0]), tensor([10,  0,  0,  1])))

    Attributes:
        task: Gives the labels, when they are first asked for.
        toks: The token ids, `[batch, pos]`.
    """

    task: Task
    toks: Int[Tensor, "batch pos"]

    @cached_property
    def labels(self) -> Int[Tensor, "batch pos"]:
        """A right answer at every position that counts, as an id of the task's `outputs`."""
        return self.task.label(self.toks)

    @property
    def vocab(self) -> list[str]:
        """The text of each input token, by id."""
        return list(self.task.vocab)

    @cached_property
    def str_toks(self) -> list[list[str]]:
        """The text of each token of each input."""
        return _as_text(self.toks, self.vocab)

    @cached_property
    def str_tok_labels(self) -> list[list[str]]:
        """The text of each label, empty at positions that do not count."""
        words = [*self.task.outputs, ""]
        labels = self.labels.where(self.task.scored(self.toks), UNSCORED)
        return _as_text(labels, words)  # UNSCORED is -1, so it picks the last word.

    def __len__(self) -> int:
        return len(self.toks)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.toks[index], self.labels[index]

    def __repr__(self) -> str:
        first = self.task.show(self.toks[0])
        if len(self) == 1:
            return f"An input of {self.task.name}: {first}"
        return f"{len(self):,} inputs of {self.task.name}, such as {first}"


def _as_text(ids: Int[Tensor, "batch pos"], words: Sequence[str]) -> list[list[str]]:
    return np.array(words, dtype=object)[ids.cpu().numpy()].tolist()
