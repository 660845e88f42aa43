"""The check behind "exact or refused"."""

import torch
from torch import Tensor

from interp.errors import UnsupportedError
from interp.legacy.hooks import hooked_sites
from interp.legacy.running import tolerance
from interp.models.transformer.modules import rounds_to_float32
from interp.models.transformer.versions import Model


def relative_error(model: Model) -> float:
    """The tolerance for a model's own arithmetic."""
    relative = tolerance(next(model.parameters()).dtype)
    return max(relative, 1e-5) if rounds_to_float32(model) else relative


def softmax_error(model: Model, score: float) -> float:
    """How far rounding can move an attention weight, where scores are sums of terms this large.

    In most models it is below the tolerance. Pythia's scores pass 10,000, and there it is not.
    """
    unit = torch.finfo(next(model.parameters()).dtype).eps
    return score * max(unit, torch.finfo(torch.float32).eps if rounds_to_float32(model) else 0)


def largest_score(q: Tensor, k: Tensor, scale: float) -> float:
    """A bound on the scores between queries and keys [..., d_head], and on their terms."""
    return float(q.float().norm(dim=-1).max() * k.float().norm(dim=-1).max()) / scale


def largest(values: Tensor) -> float:
    """The size of the largest entry, or NaN if there is one."""
    return float(torch.maximum(values.amax(), -values.amin()))


def agree(
    model: Model, ours: Tensor, theirs: Tensor, magnitude: float = 0.0, score: float = 0.0
) -> bool:
    """Equal to within rounding of their largest entry, or of a larger `magnitude`.

    For values that come after a softmax, `score` is the size of what went into it.
    """
    relative = max(relative_error(model), softmax_error(model, score) if score else 0)
    return largest(ours - theirs) <= relative * max(largest(theirs), magnitude)


def require_agreement(
    model: Model,
    what: str,
    ours: Tensor,
    theirs: Tensor,
    magnitude: float = 0.0,
    score: float = 0.0,
) -> None:
    if agree(model, ours, theirs, magnitude, score):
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
