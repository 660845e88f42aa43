"""Splitting a task's prompts, for good, into those for training and those held out.

Each prompt's tokens are hashed to a *key*, which decides its side. So a split needs no list, serves
10³⁶ prompts as it does a hundred, and is the same on every machine. Checkpoints rely on that: the
keys must never change.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, UInt64
from torch import Tensor

from interp.errors import InputError
from interp.fingerprints import digest
from interp.tasks.formats import Prompts

N_KEYS = 2**64
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))
"""The constants of the SplitMix64 generator."""


def keys_of(prompts: Prompts, seed: int) -> UInt64[np.ndarray, " batch"]:
    """A number for each prompt that is as good as random."""
    keys = np.full(len(prompts), seed % N_KEYS, dtype=np.uint64)
    for tokens in prompts.cpu().numpy().T.astype(np.uint64):
        keys = _scrambled(keys + _STEP) ^ tokens
    return _scrambled(keys + _STEP)


def _scrambled(keys: np.ndarray) -> np.ndarray:
    for shift, factor in _MIXERS:
        keys = (keys ^ (keys >> shift)) * factor
    return keys ^ (keys >> 31)


class Split(ABC):
    """Says of any prompt whether it is for training."""

    @abstractmethod
    def is_training(self, prompts: Prompts) -> Bool[Tensor, " batch"]:
        """On the CPU."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Plain data for a checkpoint, which differs between any two splits that differ."""


class RandomSplit(Split):
    """The prompts with the lowest keys are for training.

    Args:
        share: How many of them, from 0 to 1.
        seed: Another gives other keys.
        every_prompt: If they are few enough to be listed, the share is exact, rounded down.
    """

    def __init__(self, share: float, seed: int, every_prompt: Prompts | None) -> None:
        self.share = share
        self.seed = seed
        if every_prompt is None:
            self.least_held_out = int(share * N_KEYS)
            return
        n_training = int(round(share * len(every_prompt), 6))  # 0.29 × 100 is just under 29.
        if not 0 < n_training < len(every_prompt):
            raise InputError(
                f"train_share={share} of {len(every_prompt):,} prompts leaves one side empty. "
                "Change it, or set it to 1 to hold none out."
            )
        self.least_held_out = int(np.partition(keys_of(every_prompt, seed), n_training)[n_training])

    def is_training(self, prompts: Prompts) -> Bool[Tensor, " batch"]:
        return torch.from_numpy(keys_of(prompts, self.seed) < np.uint64(self.least_held_out))

    def record(self) -> dict[str, Any]:
        return {
            "train_share": self.share,
            "split_seed": self.seed,
            "digest": f"{self.least_held_out:016x}",
        }


class ListedSplit(Split):
    """The `prompts` that the user listed are for training."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts.unique(dim=0)
        self.keys = np.sort(keys_of(self.prompts, seed=0))

    def is_training(self, prompts: Prompts) -> Bool[Tensor, " batch"]:
        keys = keys_of(prompts, seed=0)
        nearest = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return torch.from_numpy(self.keys[nearest] == keys)

    def record(self) -> dict[str, Any]:
        return {"train_prompts": len(self.keys), "digest": digest(self.keys.tolist())[:16]}
