"""The largest of some values: the task on which Gross et al. (2024) proved a model's accuracy."""

from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import require_count
from interp.tasks.built_in import BuiltInPromptTask
from interp.tasks.formats import Prompts
from interp.tasks.inputs import Inputs
from interp.tasks.variables import variable


class Maximum(BuiltInPromptTask):
    """At the last of some values, give the largest.

    >>> Maximum().dataset("12 60 7 33").str_tok_labels
    [['', '', '', '60']]

    Args:
        values: How many there are to choose from, starting at 0.
        seq_len: How many are in an input.
        train_share: The share of the prompts that training may use.
        split_seed: Another gives another split.
        train_prompts: The prompts for training, in place of a random share.
    """

    name = "maximum"

    def __init__(
        self,
        values: int = 64,
        seq_len: int = 4,
        train_share: float = 0.8,
        split_seed: int = 0,
        train_prompts: Inputs | None = None,
    ) -> None:
        require_count("values", values, least=2)
        require_count("seq_len", seq_len)
        super().__init__(train_share, split_seed, train_prompts, values=values, seq_len=seq_len)
        self.vocab = [str(value) for value in range(values)]
        self.prompt = [range(values)] * seq_len

    def complete(self, prompts: Prompts) -> Int[Tensor, " batch"]:
        return prompts.amax(1)

    @variable
    def largest_so_far(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The largest value up to here."""
        return toks.cummax(1).values

    @variable
    def is_largest_so_far(self, toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """Whether no earlier value is larger than this one."""
        return toks == self.largest_so_far(toks)
