"""Modular addition: the task on which Nanda et al. (2023) explained grokking."""

from jaxtyping import Int
from torch import Tensor

from interp.errors import require_count
from interp.tasks.built_in import BuiltInPromptTask
from interp.tasks.formats import Prompts
from interp.tasks.inputs import Inputs
from interp.tasks.variables import positions_of, variable


class ModularAddition(BuiltInPromptTask):
    """After `a b =`, give a + b modulo a number.

    >>> ModularAddition().dataset("100 20 =").str_tok_labels
    [['', '', '7']]

    Args:
        modulus: The numbers run from 0 to one less than this.
        train_share: The share of the pairs that training may use.
        split_seed: Another gives another split.
        train_prompts: The prompts for training, in place of a random share.
    """

    name = "modular-addition"

    def __init__(
        self,
        modulus: int = 113,
        train_share: float = 0.3,
        split_seed: int = 0,
        train_prompts: Inputs | None = None,
    ) -> None:
        require_count("modulus", modulus, least=2)
        super().__init__(train_share, split_seed, train_prompts, modulus=modulus)
        self.outputs = [str(number) for number in range(modulus)]
        self.vocab = [*self.outputs, "="]
        self.prompt = [range(modulus), range(modulus), "="]

    def complete(self, prompts: Prompts) -> Int[Tensor, " batch"]:
        return (prompts[:, 0] + prompts[:, 1]) % len(self.outputs)

    @variable
    def a(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, " batch"]:
        """The first number."""
        return toks[:, 0]

    @variable
    def b(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The second number, from its position on. It is 0 before that."""
        return toks.where(positions_of(toks) == 1, 0).cumsum(1)

    @variable
    def sum(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The numbers so far, added up by the modulus."""
        return (self.a(toks)[:, None] + self.b(toks)) % len(self.outputs)
