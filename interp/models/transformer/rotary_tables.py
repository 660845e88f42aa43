"""Reading rotary settings back from the tables of sines and cosines in a state dict.

A table has a row for each position and a column for each coordinate that turns. Coordinates turn
in pairs, and at each position pair i of n turns by a further base^(−i / n) radians.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import CheckpointError
from interp.models.family import Weights
from interp.models.loading import STATES_DEFAULTS
from interp.models.transformer.architecture import Architecture, Fields, Number
from interp.models.transformer.config_fields import ROTARY_SCALING, rare_fields

FIRST_SINES = "blocks.0.attn.rotary_sin"
FIRST_COSINES = "blocks.0.attn.rotary_cos"
MOST_DIGITS = 12
"""Of a base that is worked out from the tables."""
ANGLE_ERROR = 1e-6
"""The relative error of an angle that was computed in float32."""
SCALED_SINE_ERROR = 1e-3
"""How far a table with scaled angles may be from the one that its config gives."""


def scales_angles(stated: Mapping[str, Any]) -> bool:
    """Whether a config changes the angles, as YaRN does, so that no base alone gives them."""
    return any(name in ROTARY_SCALING for name in rare_fields(stated))


def rotary_fields(state: Weights, stated: Mapping[str, Any]) -> Fields:
    """The rotary width, pairing and base, as far as the tables show them."""
    sines = state[FIRST_SINES]
    n_positions, width = sines.shape
    fields: Fields = {"rotary_dim": width}
    n_pairs = width // 2
    # Position 0 does not turn, and pair 0 turns by one radian, whatever the settings.
    if n_positions < 2 or n_pairs < 2:
        return fields
    adjacent = sines[:, ::2].equal(sines[:, 1::2])  # The two columns of a pair are equal.
    fields["rotary_adjacent_pairs"] = adjacent
    if not scales_angles(stated):
        fields["rotary_base"] = _find_base(state, stated, adjacent)
    return fields


def _find_base(state: Weights, stated: Mapping[str, Any], adjacent: bool) -> Number:
    """The base that gives every layer's table: the stated or default one, or else the roundest."""
    width = state[FIRST_SINES].shape[1]
    one_of_each_pair = slice(None, None, 2) if adjacent else slice(width // 2)
    tables = [table[:, one_of_each_pair] for table in _sine_tables(state).values()]

    estimate = _estimate_base(state[FIRST_SINES], state[FIRST_COSINES])
    candidates = [stated.get("rotary_base", Architecture.rotary_base)]
    candidates += [float(f"{estimate:.{digits}g}") for digits in range(1, MOST_DIGITS + 1)]
    for base in candidates:
        if isinstance(base, Number) and all(_has_base(table, base) for table in tables):
            return base
    raise CheckpointError(
        f"its rotary angles are scaled, so pass the config that it was made with. {STATES_DEFAULTS}"
    )


def _estimate_base(sines: Float[Tensor, "pos turned"], cosines: Tensor) -> Number:
    """Solve for the base from the last pair's angle at position 1, which is base^(−(n − 1) / n)."""
    angle = math.atan2(sines[1, -1], cosines[1, -1])
    if not angle > 0:
        return Architecture.rotary_base
    n_pairs = sines.shape[1] / 2
    return angle ** (-n_pairs / (n_pairs - 1))


def _has_base(sines: Float[Tensor, "pos pair"], base: Number) -> bool:
    """Whether this base gives the table, to within rounding."""
    n_positions, n_pairs = sines.shape
    positions = torch.arange(n_positions, dtype=torch.float64)
    pairs = torch.arange(n_pairs, dtype=torch.float64)
    angles = torch.outer(positions, base ** (-pairs / n_pairs))
    expected = angles.sin()

    stored = torch.finfo(sines.dtype)
    smallest_stored = stored.tiny * stored.eps
    allowed = ANGLE_ERROR * angles + stored.eps * expected.abs() + smallest_stored
    return bool(((expected - sines).abs() <= allowed).all())


def require_same_tables(built: Weights, state: Weights) -> None:
    """Refuse a file whose tables are not those of the model that was `built` from its config."""
    for name, theirs in _sine_tables(state).items():
        length = min(len(theirs), len(built[name]))
        ours = built[name][:length].to(theirs)
        if not torch.allclose(ours, theirs[:length], atol=SCALED_SINE_ERROR):
            raise CheckpointError(f"its {name} is not what the config's rotary settings give")


def _sine_tables(state: Weights) -> Weights:
    return {name: table for name, table in state.items() if name.endswith("rotary_sin")}
