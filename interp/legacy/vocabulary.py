"""Token ids to text and back, through a model's task or tokenizer."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from interp.errors import InputError
from interp.legacy.records import record_of
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.results import find_label
from interp.tasks.batch import Batch
from interp.tasks.search.layout import size_of


class Vocabulary(Sequence[str]):
    """The text of a model's input tokens, or of its outputs. Decoded on demand."""

    def __init__(self, model: Model, toks: Tensor | None = None, outputs: bool = False) -> None:
        """A pair model's vocabulary follows the size of the questions, so it needs `toks`."""
        task = record_of(model).task
        self.words = task and (task.outputs if outputs else task.vocab)
        self.tokenizer = getattr(model, "tokenizer", None)
        if isinstance(model, PairModel) and toks is not None:
            self.words, self.size = None, size_of(toks.shape[1]) + 1
        else:
            self.size = model.unembed.W_U.shape[1] if outputs else len(model.embed.W_E)

    def words_of(self, batch: Batch) -> list[list[str]]:
        """The text of each token of each input."""
        return [[self[token] for token in toks.tolist()] for toks in batch]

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
        if self.words:
            return self.words[chosen]
        return str(chosen) if self.tokenizer is None else self.tokenizer.decode([chosen])

    def ids(self, tokens: Any) -> Tensor:
        """The ids of a token, or of a nest of tokens, each given as text or as an id."""
        if isinstance(tokens, str):
            if self.words or self.tokenizer is None:
                return torch.tensor(find_label("token", tokens, self[:]))
            pieces = self.tokenizer.encode(tokens, add_special_tokens=False)
            if len(pieces) != 1:
                raise InputError(f"Expected one token, but {tokens!r} is {len(pieces)}.")
            return torch.tensor(pieces[0])
        if isinstance(tokens, list | tuple) and tokens:
            rows = [self.ids(token) for token in tokens]
            if len({row.shape for row in rows}) > 1:
                raise InputError("Expected one token for each input, or for each of its positions.")
            return torch.stack(rows)
        ids = torch.as_tensor(tokens)
        if ids.is_floating_point() or ids.min() < 0 or ids.max() >= self.size:
            raise InputError(f"Expected token ids from 0 to {self.size - 1}, got {tokens}.")
        return ids.long()
