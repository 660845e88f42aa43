"""From whatever a user passes as input to tokens that the model can read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.legacy.records import record_of, require_model
from interp.legacy.running import device_of
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.tasks.batch import Batch
from interp.tasks.inputs import is_number, require_in_range, require_text, to_tokens


def as_batch(model: Model, inputs: Any) -> Batch:
    """Text, ids, a tokenizer's output, a dataset or a list of these, checked and without padding.

    A tokenizer's `attention_mask` says which tokens are padding. In bare ids, it is the runs of
    the tokenizer's pad id at either end. A model with a task has no padding: it reads every token.
    """
    require_model(model)
    if isinstance(model, PairModel):
        return Batch.of(to_tokens(inputs, model.encode)).to(device_of(model))
    batch = _read(model, inputs)
    require_in_range(batch.toks, len(model.embed.W_E))
    if batch.length > model.cfg.n_ctx:
        raise InputError(
            f"The input has {batch.length} tokens, and the model reads at most {model.cfg.n_ctx}."
        )
    return batch.to(device_of(model))


def as_tokens(model: Model, inputs: Any) -> Int[Tensor, "batch pos"]:
    """A task's inputs of one length, checked and on the model's device. No token is padding."""
    return as_batch(
        model, Batch.of(to_tokens(inputs, lambda text: as_batch(model, text).toks))
    ).toks


def _read(model: Model, inputs: Any) -> Batch:
    if isinstance(inputs, Batch):
        return inputs
    if isinstance(inputs, Mapping):
        return _from_tokenizer_output(model, inputs)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OU":
        inputs = inputs.tolist()
    if isinstance(inputs, list | tuple) and not all(map(is_number, inputs)):
        if not _is_padded_array(inputs):
            return Batch.stack([_read(model, item) for item in inputs])
        inputs = to_tokens(inputs, None)  # type: ignore
    toks = to_tokens(inputs, lambda text: _encode(model, text))
    if isinstance(inputs, str) or hasattr(inputs, "toks") or record_of(model).task is not None:
        return Batch.of(toks)
    return Batch.masked(toks, _outside_padding(model, toks))


def _is_padded_array(rows: Sequence[Any]) -> bool:
    """Rows of ids of one length. They were padded together, so they are read together."""
    are_rows = all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in rows)
    return are_rows and all(len(row) == len(rows[0]) > 0 and is_number(row[0]) for row in rows)


def _encode(model: Model, text: Any) -> Int[Tensor, "1 pos"]:
    if (task := record_of(model).task) is not None:
        return task.encode(text)
    text = require_text(text)
    if getattr(model, "tokenizer", None) is None:
        raise InputError("This model has no task or tokenizer to read text: pass token ids.")
    if not text:
        raise InputError("The input is empty: expected at least one token.")
    return model.to_tokens(text, truncate=False)


def _from_tokenizer_output(model: Model, output: Mapping[str, Any]) -> Batch:
    if "input_ids" not in output:
        raise InputError(f"A tokenizer's output has 'input_ids', but this has {list(output)}.")
    ids, mask = output["input_ids"], output.get("attention_mask")
    if mask is None:
        return _read(model, ids)
    if isinstance(ids, list) and not all(map(is_number, ids)) and len(ids) == len(mask):
        pairs = zip(ids, mask, strict=True)  # Without padding=True, the rows differ in length.
        rows = [{"input_ids": row, "attention_mask": flags} for row, flags in pairs]
        return Batch.stack([_from_tokenizer_output(model, row) for row in rows])
    toks, mask = to_tokens(ids, None), torch.atleast_2d(torch.as_tensor(mask))  # type: ignore
    if mask.shape != toks.shape or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            f"attention_mask must hold a 0 or a 1 for each of the input_ids, {list(toks.shape)}; "
            f"it has shape {list(mask.shape)} and values from {mask.min()} to {mask.max()}."
        )
    return Batch.masked(toks, mask.bool().to(toks.device))


def _outside_padding(model: Model, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """Which tokens are not in a leading or trailing run of the pad id."""
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer is None or tokenizer.pad_token_id is None:
        return torch.ones_like(toks, dtype=torch.bool)
    is_pad = toks == tokenizer.pad_token_id
    leading = is_pad.cummin(1).values
    trailing = is_pad.flip(1).cummin(1).values.flip(1)
    real = ~(leading | trailing)
    if tokenizer.bos_token_id == tokenizer.pad_token_id and _begins_with_bos(model, leading):
        rows = leading[:, 0].nonzero()[:, 0]
        real[rows, leading[rows].sum(1) - 1] = True
    return real


def _begins_with_bos(model: Model, leading: Bool[Tensor, "batch pos"]) -> bool:
    """Where BOS is also the pad id, whether the last of each leading run is a BOS.

    A model that adds no BOS may still be given one. Then even its longest prompt has a run, of one.
    """
    shortest_run = int(leading.sum(1).min())
    if model.cfg.default_prepend_bos or shortest_run == 1:
        return True
    if shortest_run:
        raise InputError(
            "Every row begins with padding, and this model's BOS is its pad id, so it is unclear "
            'whether the prompts have a BOS. Pass {"input_ids": ..., "attention_mask": ...}.'
        )
    return False
