"""The check behind "exact or refused"."""

import torch
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.running import hooked_sites
from interp.models.transformer import Model, rounds_to_float32


def tolerance(dtype: torch.dtype) -> float:
    """The relative error put down to rounding: 4e-10 in float64, and 7e-5 in float32."""
    return torch.finfo(dtype).eps ** 0.6


def agree(model: Model, ours: Tensor, theirs: Tensor, magnitude: float = 0.0) -> bool:
    """Equal to within rounding of their largest entry, or of a larger `magnitude`."""
    relative = max(tolerance(theirs.dtype), 1e-5 * rounds_to_float32(model))
    allowed = relative * max(float(theirs.abs().max()), magnitude)
    return bool((ours - theirs).abs().max() <= allowed)


def require_agreement(
    model: Model, what: str, ours: Tensor, theirs: Tensor, magnitude: float = 0.0
) -> None:
    if agree(model, ours, theirs, magnitude):
        return
    sites = hooked_sites(model)
    cause = (
        f"The hooks at {', '.join(sites[:4])} change it in a way that cannot be followed"
        if sites
        else "The model does something that this tool does not cover"
    )
    gap = float((ours - theirs).abs().max())
    raise UnsupportedError(f"{what} would miss the model's own values by {gap:.3g}. {cause}.")


def require_sum(model: Model, what: str, terms: Tensor, total: Tensor) -> None:
    """Terms along the first axis must add up to the model's value. Large ones may cancel."""
    if not agree(model, summed := terms.sum(0), total):
        require_agreement(model, what, summed, total, float(terms.abs().sum(0).max()))
