"""A probe for many variables at once, such as a fact about each vertex. `decoders` reads one.

Fit the probe on some inputs, and score its guesses on others. A probe that does as well on
`shuffled` labels has shown nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from sklearn import config_context
from sklearn.linear_model import ridge_regression
from torch import Tensor

PENALTY = 0.01
"""On the squared weights. It is just enough to give the fit one solution."""


class LinearProbe(NamedTuple):
    """Ridge regression from layer-normed activations, with a bias, to one or more variables.

    >>> states = torch.tensor([[1.0, 0.0], [0.0, 1.0], [3.0, 0.0]])
    >>> first_is_larger = torch.tensor([[1.0], [0.0], [1.0]])
    >>> probe = LinearProbe.fit(states, first_is_larger)
    >>> (probe.guess(torch.tensor([[5.0, 2.0], [2.0, 5.0]])) > 0.5).tolist()
    [[True], [False]]

    Attributes:
        weights: For each variable, the weight of each channel and then the bias.
    """

    weights: Float[Tensor, "variable feature"]

    @classmethod
    def fit(
        cls,
        states: Float[Tensor, "sample d"],
        labels: Shaped[Tensor, "sample variable"],
        known: Bool[Tensor, "sample variable"] | None = None,
    ) -> "LinearProbe":
        """Find the map with the least squared error.

        Args:
            states: The activations, on the CPU.
            labels: The value of each variable in each sample: a number, or true or false.
            known: Which of the labels to use. Default: all.

        Returns:
            The probe. It guesses 0 for a variable that was never known.
        """
        if known is None:
            known = torch.ones_like(labels, dtype=torch.bool)
        features = _features(states).double().numpy()
        targets = labels.double().numpy()
        weights = np.zeros((targets.shape[1], features.shape[1]))
        for samples, variables in _known_together(known.numpy()):
            weights[variables] = _ridge(features[samples], targets[:, variables][samples])
        return cls(torch.from_numpy(weights).to(states.dtype))

    def guess(self, states: Float[Tensor, "sample d"]) -> Float[Tensor, "sample variable"]:
        """The probe's value for each variable, from activations that it need not have seen."""
        return _features(states) @ self.weights.T


def _features(states: Float[Tensor, "sample d"]) -> Float[Tensor, "sample d+1"]:
    """Each state at one scale, and then a 1, whose weight is the bias."""
    normed = F.layer_norm(states, states.shape[-1:])
    return F.pad(normed, (0, 1), value=1)


def _known_together(known: np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Some samples, and the variables that are known in just those, so that one fit serves all."""
    groups: dict[bytes, list[int]] = {}
    for variable, is_known in enumerate(known.T):
        groups.setdefault(is_known.tobytes(), []).append(variable)
    for variables in groups.values():
        samples = np.flatnonzero(known[:, variables[0]])
        if len(samples):
            yield samples, variables


def _ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weights, `[variable, feature]`. On a small fit, checking the arrays would take longer."""
    with config_context(skip_parameter_validation=True, assume_finite=True):
        return ridge_regression(features, targets, PENALTY, solver="cholesky", check_input=False)


def shuffled(
    labels: Shaped[Tensor, "*shape"], known: Bool[Tensor, "*shape"], generator: torch.Generator
) -> Shaped[Tensor, "*shape"]:
    """The known labels dealt out again at random, so that no state says anything about them."""
    values = labels[known]
    order = torch.randperm(len(values), generator=generator)
    return labels.masked_scatter(known, values[order])
