"""Sorting a list: one of Callum McDougall's monthly ARENA challenges."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import require_count
from interp.tasks.built_in import BuiltInPromptTask
from interp.tasks.formats import Prompts
from interp.tasks.inputs import Inputs
from interp.tasks.variables import positions_of, variable

SEPARATOR = "SEP"


class SortedList(BuiltInPromptTask):
    """After a list of distinct values and `SEP`, write the values in ascending order.

    >>> SortedList(length=3).dataset("40 7 12 SEP")
    An input of sorted-list: 40 7 12 SEP 7 12 40

    Args:
        values: How many there are to choose from, starting at 0.
        length: How many are in a list.
        train_share: The share of the prompts that training may use.
        split_seed: Another gives another split.
        train_prompts: The prompts for training, in place of a random share.
    """

    name = "sorted-list"
    distinct = True

    def __init__(
        self,
        values: int = 51,
        length: int = 10,
        train_share: float = 0.8,
        split_seed: int = 0,
        train_prompts: Inputs | None = None,
    ) -> None:
        require_count("length", length, least=2)
        require_count("values", values, least=length)
        super().__init__(train_share, split_seed, train_prompts, values=values, length=length)
        self.vocab = [*map(str, range(values)), SEPARATOR]
        self.prompt = [*[range(values)] * length, SEPARATOR]
        self.answer_length = length

    def complete(self, prompts: Prompts) -> Int[Tensor, "batch answer"]:
        return prompts[:, :-1].sort(dim=1).values

    def mistake(self, toks: Int[Tensor, " pos"], expected: int, predicted: int) -> str:
        """Failures are grouped by the gap that the model had to cross to reach the right value."""
        values = toks[: self.answer_length].tolist()
        previous = max((value for value in values if value < expected), default=0)
        tens = (expected - previous) // 10
        return f"a gap of {10 * tens} to {10 * tens + 9}"

    @variable
    def after_separator(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Whether the token is one of the sorted list."""
        return positions_of(toks) > self.answer_length

    @variable
    def gap(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """How far the value that is asked for is above the last one, or above 0 for the first."""

        def gaps(prompts: Prompts) -> Int[Tensor, "batch answer"]:
            return self.complete(prompts).diff(prepend=torch.zeros_like(prompts[:, :1]))

        return self.where_asked(toks, gaps)
