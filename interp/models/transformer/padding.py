"""Which of some bare ids are padding: the runs of the tokenizer's pad id at either end."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.models.transformer.interface import PaddingTokenizer


def outside_padding(
    tokenizer: PaddingTokenizer, adds_bos: bool, toks: Int[Tensor, "batch pos"]
) -> Bool[Tensor, "batch pos"]:
    """Which ids are tokens. `adds_bos` says whether the model puts a BOS before each text."""
    if tokenizer.pad_token_id is None:
        return torch.ones_like(toks, dtype=torch.bool)
    is_pad = toks == tokenizer.pad_token_id
    leading = is_pad.cummin(1).values
    trailing = is_pad.flip(1).cummin(1).values.flip(1)
    real = ~(leading | trailing)
    bos_is_pad = tokenizer.bos_token_id == tokenizer.pad_token_id
    if bos_is_pad and (adds_bos or _were_given_bos(leading)):
        rows = leading[:, 0].nonzero()[:, 0]
        last_of_run = leading[rows].sum(1) - 1
        real[rows, last_of_run] = True
    return real


def _were_given_bos(leading: Bool[Tensor, "batch pos"]) -> bool:
    """A model that adds no BOS may still be given one. Then even its longest prompt has a run."""
    shortest_run = int(leading.sum(1).min())
    if shortest_run > 1:
        raise InputError(
            "Every row begins with padding, and this model's BOS is its pad id, so it is unclear "
            'whether the prompts have a BOS. Pass {"input_ids": ..., "attention_mask": ...}.'
        )
    return shortest_run == 1
