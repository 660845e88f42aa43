"""Reading one variable from an activation by a linear map, and finding where it lies there.

A quantity is read by ridge regression. A category is read by linear discriminant analysis: the
answer is the category whose mean is nearest, once the scatter within the categories is made round.
"""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score, recall_score
from torch import Tensor

from interp.patching.subspaces import Subspace

PENALTIES = np.logspace(-8, 2, 11)
"""Those that ridge regression chooses from, as shares of a channel's mean sum of squares."""
LEAST_SHRINKAGE = 1e-4

States = Float[Tensor, "sample channel"]
Labels = Shaped[Tensor, " sample"]


class Decoded(NamedTuple):
    """How well a variable is read on the held-out samples, and the directions that read it."""

    score: float
    subspace: Subspace | None


def measure_for(labels: Tensor) -> str:
    return "R²" if labels.is_floating_point() else "balanced accuracy"


def decode(states: States, labels: Labels, is_held_out: Bool[Tensor, " sample"]) -> Decoded:
    """Fit on the samples that are not held out, and score on those that are.

    If the variable does not vary on both sides, there is nothing to read, and the score is NaN.
    """
    given = labels[~is_held_out]
    truth = labels[is_held_out]
    if len(given.unique()) < 2 or len(truth.unique()) < 2:
        return Decoded(torch.nan, None)
    centred = states.double() - states[~is_held_out].double().mean(0)
    method = _regress if labels.is_floating_point() else _discriminate
    return method(centred[~is_held_out], given, centred[is_held_out], truth)


def chance_level(labels: Tensor) -> float:
    return 0.0 if labels.is_floating_point() else 1 / len(labels.unique())


def _regress(states: States, given: Tensor, others: Tensor, truth: Tensor) -> Decoded:
    """The penalty is the one that does best on samples left out one at a time."""
    mean = given.double().mean()
    targets = given.double() - mean
    size = float(states.square().sum(0).mean()) or 1.0
    weights = torch.from_numpy(RidgeCV(size * PENALTIES).fit(states.numpy(), targets.numpy()).coef_)
    score = r2_score(truth.double(), others @ weights + mean)
    change_per_unit = targets @ states / targets.square().sum()
    return Decoded(float(score), Subspace(weights[None], change_per_unit[None]))


def _discriminate(states: States, given: Tensor, others: Tensor, truth: Tensor) -> Decoded:
    categories, members, counts = given.unique(return_inverse=True, return_counts=True)
    sums = states.new_zeros(len(categories), states.shape[1]).index_add(0, members, states)
    means = sums / counts[:, None]
    deviations = states - means[members]
    scatter = deviations.T @ deviations / len(states)
    scatter.diagonal().add_(_shrinkage(states))
    weights = torch.linalg.solve(scatter, means.T).T

    nearness = others @ weights.T - (weights * means).sum(1) / 2
    guesses = categories[nearness.argmax(1)].long()
    score = recall_score(truth.long(), guesses, labels=truth.long().unique(), average="macro")
    # Each category is told from the first, so two of them make one direction.
    return Decoded(float(score), Subspace(weights[1:] - weights[0], means[1:] - means[0]))


def _shrinkage(states: States) -> Float[Tensor, " channel"]:
    """The fewer samples there are for each channel, the less their scatter can be trusted.

    Each channel gets a share of its own variance, so that a large one does not drown the others.
    """
    n_samples, n_channels = states.shape
    variances = states.square().mean(0)
    least = LEAST_SHRINKAGE * float(variances.median())
    if not least:  # Most channels are constant, or all are. The scatter still needs an inverse.
        least = 1e-12 * float(variances.max()) or 1.0
    return variances.clamp(min=least) * max(LEAST_SHRINKAGE, (n_channels / n_samples) ** 2)
