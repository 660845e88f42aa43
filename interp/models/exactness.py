"""The check behind "exact or refused": our own numbers against the model's."""

import torch
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.family import Family
from interp.models.precision import largest, tolerance


def relative_error(family: Family, score: float = 0.0) -> float:
    """The tolerance for a model's own arithmetic.

    Args:
        family: The model.
        score: For values that come after a softmax, the size of what went into it. Rounding those
            scores is below the tolerance in most models, but not where they pass 10,000.
    """
    relative = tolerance(family.dtype)
    unit = torch.finfo(family.dtype).eps
    if family.rounds_to_float32:
        relative = max(relative, 1e-5)
        unit = max(unit, torch.finfo(torch.float32).eps)
    return max(relative, score * unit)


def agree(
    family: Family, ours: Tensor, theirs: Tensor, magnitude: float = 0.0, score: float = 0.0
) -> bool:
    """Equal to within rounding of their largest entry, or of a larger `magnitude`."""
    allowed = relative_error(family, score) * max(largest(theirs), magnitude)
    return largest(ours - theirs) <= allowed


def require_agreement(
    family: Family,
    what: str,
    ours: Tensor,
    theirs: Tensor,
    magnitude: float = 0.0,
    score: float = 0.0,
) -> None:
    """Refuse unless they `agree`. `what` is the subject of the refusal."""
    if agree(family, ours, theirs, magnitude, score):
        return
    cause = "The model does something that this tool does not cover"
    if family.hooks.users_places:
        cause = f"The hooks at {family.hooks.in_words} change it in a way that cannot be followed"
    gap = largest(ours - theirs)
    raise UnsupportedError(f"{what} would miss the model's own values by {gap:.3g}. {cause}.")


def require_sum(
    family: Family, what: str, terms: Tensor, total: Tensor, also: Tensor | None = None
) -> None:
    """Terms along the first axis must add up to the model's value.

    Large terms may cancel. So may the logits that the total is a difference of, which are `also`.
    """
    summed = terms.sum(0)
    if not agree(family, summed, total):
        magnitude = max(largest(terms.abs().sum(0)), 0.0 if also is None else largest(also))
        require_agreement(family, what, summed, total, magnitude)
