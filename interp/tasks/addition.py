"""Addition: one of Callum McDougall's monthly ARENA challenges."""

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import require_between, require_count
from interp.tasks.built_in import BuiltInPromptTask
from interp.tasks.formats import Prompts
from interp.tasks.inputs import Inputs
from interp.tasks.variables import variable

DIGITS = "0123456789"
MOST_DIGITS = 18
"""Larger numbers would overflow a tensor."""


class Addition(BuiltInPromptTask):
    """Add two numbers, highest digit first. Each is under 5,000, so that the sum has four digits.

    >>> Addition().dataset("2764+1504=")
    An input of addition: 2764+1504=4268

    Args:
        digits: Those of each number and of the sum.
        train_share: The share of the prompts that training may use.
        split_seed: Another gives another split.
        train_prompts: The prompts for training, in place of a random share.
    """

    name = "addition"
    vocab = DIGITS + "+="

    def __init__(
        self,
        digits: int = 4,
        train_share: float = 0.8,
        split_seed: int = 0,
        train_prompts: Inputs | None = None,
    ) -> None:
        require_count("digits", digits)
        require_between("digits", digits, 1, MOST_DIGITS)
        super().__init__(train_share, split_seed, train_prompts, digits=digits)
        number = [DIGITS[:5]] + [DIGITS] * (digits - 1)
        self.prompt = [*number, "+", *number, "="]
        self.answer_length = digits

    def complete(self, prompts: Prompts) -> Int[Tensor, "batch digit"]:
        sums = self._column_sums(prompts)
        return (sums + _carries(sums)) % 10

    @variable
    def column_sum(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The two digits in the column that is asked for, added up. It is 0 elsewhere."""
        return self.where_asked(toks, self._column_sums)

    @variable
    def carry(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """1 if something is carried into the column that is asked for. It is 0 elsewhere."""
        return self.where_asked(toks, lambda prompts: _carries(self._column_sums(prompts)))

    def _column_sums(self, prompts: Prompts) -> Int[Tensor, "batch digit"]:
        first, second = prompts.chunk(2, dim=1)  # Each ends in its sign.
        return first[:, :-1] + second[:, :-1]


def _carries(sums: Int[Tensor, "batch digit"]) -> Int[Tensor, "batch digit"]:
    """What is carried into each column."""
    carries = torch.zeros_like(sums)
    for column in reversed(range(1, sums.shape[1])):
        carries[:, column - 1] = sums[:, column] + carries[:, column] >= 10
    return carries
