"""Checking a file's weights before a model is built from them."""

from collections.abc import Mapping

from torch import Tensor

from interp.errors import CheckpointError

LISTED_FAULTS = 6


def require_weights(weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """List every way in which `weights` differ from the expected ones."""
    faults = [f"{name} is missing" for name in shapes if name not in weights]
    for name, weight in weights.items():
        if name not in shapes:
            faults.append(f"{name} is not part of this architecture")
        elif weight.shape != shapes[name]:
            faults.append(f"{name} has shape {list(weight.shape)}, not {list(shapes[name])}")
        elif not weight.is_floating_point():
            faults.append(f"{name} has type {weight.dtype}, not a floating-point one")
        elif not weight.double().isfinite().all():
            faults.append(f"{name} holds NaN or infinite values")
    if len(faults) > LISTED_FAULTS:
        faults[LISTED_FAULTS:] = [f"and {len(faults) - LISTED_FAULTS} more"]
    if faults:
        raise CheckpointError("; ".join(faults))
