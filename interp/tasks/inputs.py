"""From whatever a user passes as inputs to token ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.batch import Batch

EMPTY = "The input is empty: expected at least one token."
_LISTS = (list, tuple, range)


class NamedInput(ABC):
    """One input whose answers have names of its author's choosing, such as the towns on a map."""

    plural: ClassVar[str]
    """What messages call such inputs."""

    @abstractmethod
    def ids_at(self, length: int) -> dict[Hashable, int]:
        """The output id of each name, once the input is written as this many tokens."""

    @abstractmethod
    def paired_with(self, other: "NamedInput", length: int) -> tuple[Tensor, Tensor]:
        """The tokens of this input and of another, with each name given one id in both."""


@runtime_checkable
class HasTokens(Protocol):
    """Such as a dataset or a failure."""

    @property
    def toks(self) -> Tensor: ...


Inputs = str | Tensor | np.ndarray | HasTokens | NamedInput | Mapping[str, Any] | Sequence[Any]
"""Text, ids, a dataset, a tokenizer's output, or a list of any of these."""
Encode = Callable[[str | NamedInput], Int[Tensor, "1 pos"]]
"""Gives the ids of one input that is not ids already."""
FindTokens = Callable[[Int[Tensor, "batch pos"]], Bool[Tensor, "batch pos"]]
"""Says which of some bare ids are tokens, and not padding."""


def to_tokens(inputs: Inputs, encode: Encode) -> Int[Tensor, "batch pos"]:
    """Inputs of one length, as one tensor. No token is taken for padding."""
    given: Any = getattr(inputs, "toks", inputs)
    if isinstance(given, Tensor | np.ndarray):
        toks = torch.as_tensor(given)
    elif not isinstance(given, _LISTS):
        toks = encode(given)  # It refuses what it cannot read.
    elif all(map(is_number, given)):
        toks = torch.tensor(given)
    else:
        items: Sequence[Any] = given
        batch = Batch.stack([Batch.of(to_tokens(item, encode)) for item in items])
        require_one_length(batch)
        toks = batch.toks
    _require_ids(toks)
    return torch.atleast_2d(toks.long())


def to_batch(inputs: Inputs, encode: Encode, find_tokens: FindTokens | None = None) -> Batch:
    """Inputs of any lengths, without their padding.

    A tokenizer's `attention_mask` says which ids are padding. For bare ids, `find_tokens` does.
    """
    if isinstance(inputs, Batch):
        return inputs
    if isinstance(inputs, Mapping):
        return _from_tokenizer_output(inputs, encode, find_tokens)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OU":  # Objects or strings.
        inputs = inputs.tolist()
    if isinstance(inputs, list | tuple) and not _is_array(inputs):
        return Batch.stack([to_batch(item, encode, find_tokens) for item in inputs])
    toks = to_tokens(inputs, encode)
    are_bare_ids = isinstance(inputs, (Tensor, np.ndarray, *_LISTS))
    if find_tokens is None or not are_bare_ids:
        return Batch.of(toks)
    return Batch.masked(toks, find_tokens(toks))


def _is_array(items: Sequence[Any]) -> bool:
    """Ids, or rows of ids of one length. Those were padded together, so they are read together."""
    if all(map(is_number, items)):
        return True
    are_rows = all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in items)
    return are_rows and all(len(row) == len(items[0]) > 0 and is_number(row[0]) for row in items)


def _from_tokenizer_output(
    output: Mapping[str, Any], encode: Encode, find_tokens: FindTokens | None
) -> Batch:
    if "input_ids" not in output:
        raise InputError(f"A tokenizer's output has 'input_ids', but this has {list(output)}.")
    ids = output["input_ids"]
    mask = output.get("attention_mask")
    if mask is None:
        return to_batch(ids, encode, find_tokens)
    if isinstance(ids, list) and not all(map(is_number, ids)) and len(ids) == len(mask):
        # Without padding=True, the rows differ in length.
        return Batch.stack([_masked(*pair, encode) for pair in zip(ids, mask, strict=True)])
    return _masked(ids, mask, encode)


def _masked(ids: Inputs, attention_mask: Any, encode: Encode) -> Batch:
    toks = to_tokens(ids, encode)
    mask = torch.atleast_2d(torch.as_tensor(attention_mask))
    if mask.shape != toks.shape or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            f"attention_mask must hold a 0 or a 1 for each of the input_ids, {list(toks.shape)}; "
            f"it has shape {list(mask.shape)} and values from {mask.min()} to {mask.max()}."
        )
    return Batch.masked(toks, mask.bool().to(toks.device))


def is_number(item: object) -> bool:
    """Whether it is one number, of Python's, numpy's or PyTorch's."""
    return isinstance(item, int | float | np.number) or getattr(item, "ndim", None) == 0


def require_text(given: object) -> str:
    """For an `Encode` that reads only text."""
    if isinstance(given, NamedInput):
        raise InputError(f"This model or task does not answer {given.plural}.")
    if not isinstance(given, str):
        raise InputError(f"Expected tokens, text or a dataset, got {type(given).__name__}.")
    return given


def require_one_length(batch: Batch) -> None:
    if batch.is_ragged:
        lengths = batch.lengths.unique().tolist()
        raise InputError(f"Inputs in one batch must have one length, got {lengths}.")


def _require_ids(toks: Tensor) -> None:
    if toks.numel() == 0:
        raise InputError(EMPTY)
    if toks.is_floating_point() or toks.is_complex() or toks.dtype == torch.bool:
        raise InputError(f"Tokens must be integers, got {toks.dtype}.")
    if toks.ndim not in (1, 2):
        raise InputError(f"Tokens must have shape [batch, pos] or [pos], got {list(toks.shape)}.")


def require_in_range(toks: Int[Tensor, "batch pos"], vocab_size: int) -> None:
    """Name the first token that is outside the vocabulary."""
    if toks.min() < 0 or toks.max() >= vocab_size:
        row, position = ((toks < 0) | (toks >= vocab_size)).nonzero()[0].tolist()
        raise InputError(
            f"Token {toks[row, position]} (sequence {row}, position {position}) is out of range: "
            f"expected ids from 0 to {vocab_size - 1}."
        )
