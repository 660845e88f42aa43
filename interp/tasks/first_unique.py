"""First unique character: Callum McDougall's ARENA challenge of August 2023."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, require_count
from interp.tasks.base import Dataset, Task
from interp.tasks.compiling import compiled
from interp.tasks.inputs import require_in_range
from interp.tasks.variables import variable

START = "?"


class FirstUnique(Task):
    """At each position, name the first letter seen exactly once so far, or `?` if there is none.

    >>> "".join(FirstUnique().dataset("?abacb").str_tok_labels[0])
    '?aabbc'

    Args:
        letters: The text of each letter. `?` is added as the last token, and opens every input.
        seq_len: Tokens in a sampled input, the `?` included.
    """

    name = "first-unique"

    def __init__(self, letters: Sequence[str] = "abcdefghij", seq_len: int = 20) -> None:
        require_count("seq_len", seq_len, least=2)
        self.vocab = [*letters, START]
        are_texts = all(isinstance(letter, str) and letter for letter in letters)
        if not letters or not are_texts or len(set(self.vocab)) < len(self.vocab):
            raise InputError(f"Expected distinct letters other than {START!r}, got {letters!r}.")
        self.seq_len = seq_len
        start = self.vocab.index(START)
        self.prefix = (start,)
        self.no_answer = start

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "letters": list(self.vocab[:-1]), "seq_len": self.seq_len}

    def label(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        require_in_range(toks, len(self.vocab))
        (start,) = self.prefix
        labels = _first_unique(toks.long().contiguous().cpu().numpy(), start)
        return torch.from_numpy(labels).to(toks.device)

    @variable
    def count(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """How often this token has occurred, up to and including here."""
        return _same_token(toks).tril().sum(-1)

    @variable
    def repeated(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Whether this token has occurred before."""
        return self.count(toks) > 1

    @variable
    def first_occurrence(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The position where this token first occurred."""
        return _same_token(toks).byte().argmax(-1)


def _same_token(toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos other"]:
    return toks[:, :, None] == toks[:, None, :]


class UniqueCharDataset(Dataset):
    """A sample of the first-unique task, under the name and signature that ARENA's readers know.

    >>> data = UniqueCharDataset(size=2, vocab=list("abc"), seq_len=6, seed=42)
    >>> "".join(data.str_toks[0]), "".join(data.str_tok_labels[0])
    ('?acbba', '?aaaac')

    Args:
        size: How many inputs to draw.
        vocab: The letters. `?` is added as the last token, and opens every input.
        seq_len: Tokens in each input, the `?` included.
        seed: The same seed draws the same inputs.
    """

    def __init__(self, size: int, vocab: Sequence[str], seq_len: int, seed: int = 42) -> None:
        task = FirstUnique(vocab, seq_len)
        super().__init__(task, task.sample(size, seed).toks)


@compiled
def _first_unique(toks: np.ndarray, start: int) -> np.ndarray:
    """The labels of a batch. `start` is the id of `?`, which is the largest."""
    n_rows, length = toks.shape
    labels = np.empty_like(toks)
    times_seen = np.zeros(start + 1, np.int64)
    for row in range(n_rows):
        times_seen[:] = 0
        times_seen[start] = 2  # As if it were repeated, so that it never counts as unique.
        answer_at = 0
        for position in range(length):
            times_seen[toks[row, position]] += 1
            # A repeated letter never becomes unique again, so the answer only moves right.
            while answer_at <= position and times_seen[toks[row, answer_at]] > 1:
                answer_at += 1
            labels[row, position] = toks[row, answer_at] if answer_at <= position else start
    return labels
