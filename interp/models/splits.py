"""A logit difference as an exact sum of named parts, in whichever way suits the family."""

from functools import singledispatch

from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.family import Family
from interp.results import Labelled


@singledispatch
def split_logit(
    family: Family, toks: Int[Tensor, "batch pos"], target: int, versus: int, position: int
) -> Labelled:
    """`values[part, batch]`, which add up to the logit of `target` minus that of `versus`."""
    raise UnsupportedError(f"There is no way to split the logits of a {family.name}.")
