"""Token ids to text and back, through a task's words or a tokenizer."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol, overload, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from interp.errors import InputError
from interp.results import find_label
from interp.tasks.batch import Batch

Tokens = Hashable | Tensor | np.ndarray | Sequence[Any]
"""One token, as text or as an id, or a list of them, or a list of such lists."""


@runtime_checkable
class Tokenizer(Protocol):
    """What this package uses of a Hugging Face tokenizer."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class Vocabulary(Sequence[str]):
    """The text of a model's input tokens, or of its outputs, decoded on demand.

    With neither words nor a tokenizer, a token's text is its id.

    >>> Vocabulary(3, words="abc").ids(["c", 0]).tolist(), Vocabulary(3)[:]
    ([2, 0], ['0', '1', '2'])
    """

    def __init__(
        self, size: int, words: Sequence[str] | None = None, tokenizer: Tokenizer | None = None
    ) -> None:
        self.size = size
        self.words = words
        self.tokenizer = tokenizer if words is None else None

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, token: int) -> str: ...
    @overload
    def __getitem__(self, token: slice) -> list[str]: ...
    def __getitem__(self, token: int | slice) -> str | list[str]:
        chosen = range(self.size)[token]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        if self.words is not None:
            return self.words[chosen]
        if self.tokenizer is not None:
            return self.tokenizer.decode([chosen])
        return str(chosen)

    def words_of(self, batch: Batch) -> list[list[str]]:
        """The text of each token of each input."""
        used, places = batch.toks.cpu().unique(return_inverse=True)
        words = np.array([self[token] for token in used.tolist()], dtype=object)
        rows = words[places.numpy()].tolist()
        return [row[:length] for row, length in zip(rows, batch.lengths.tolist(), strict=True)]

    def ids(self, tokens: Tokens) -> Tensor:
        """The ids of some tokens, in the shape in which they were given."""
        if isinstance(tokens, str):
            return torch.tensor(self._id_of(tokens))
        if isinstance(tokens, list | tuple) and tokens:
            rows = [self.ids(token) for token in tokens]
            if len({row.shape for row in rows}) > 1:
                raise InputError("Expected one token for each input, or for each of its positions.")
            return torch.stack(rows)
        ids = torch.as_tensor(tokens)
        if ids.is_floating_point() or ids.min() < 0 or ids.max() >= self.size:
            raise InputError(f"Expected token ids from 0 to {self.size - 1}, got {tokens}.")
        return ids.long()

    def _id_of(self, word: str) -> int:
        if self.tokenizer is None:
            return find_label("token", word, self[:])
        pieces = self.tokenizer.encode(word, add_special_tokens=False)
        if len(pieces) != 1:
            raise InputError(f"Expected one token, but {word!r} is {len(pieces)}.")
        return pieces[0]
