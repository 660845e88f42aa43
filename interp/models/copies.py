"""Whether a copy of a model, rebuilt or folded, is still the same model."""

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.family import Family
from interp.models.precision import largest, tolerance

ROUNDINGS = 4
"""How many times its measured rounding a copy may be off by. Both models round, each in its way."""
LEAST_TOLERANCE = 1e-5
"""Even in float64, since some models take a step in float32."""
MOST_MAGNIFIED = 16
"""How many times the usual tolerance rounding may be blamed for, however large it is measured."""


def same_predictions(original: Family, copy: Family) -> bool:
    """Whether two models give the same probabilities, up to rounding.

    Very large attention scores magnify rounding past the usual tolerance. So before a difference
    is believed, the copy is run in float64 to measure how much it really rounds.
    """
    theirs = _log_probabilities(original)
    ours = _log_probabilities(copy)
    gaps = (ours - theirs).abs()
    allowed = max(tolerance(original.dtype), LEAST_TOLERANCE) * largest(theirs)
    if gaps.max() <= allowed:
        return True
    if copy.dtype == torch.float64 or gaps.max() > MOST_MAGNIFIED * allowed:
        return False
    rounding = (ours - _log_probabilities(copy.in_float64())).abs()
    mean_is_rounding = gaps.mean() <= min(ROUNDINGS * float(rounding.mean()), allowed / 4)
    worst_is_rounding = gaps.max() <= ROUNDINGS * rounding.max()
    return bool(mean_is_rounding and worst_is_rounding)


def _log_probabilities(family: Family) -> Float[Tensor, "batch answering out"]:
    logits = family.run(family.probe_tokens()).logits
    return logits.log_softmax(-1).nan_to_num(neginf=0).cpu()  # Some outputs may be ruled out.
