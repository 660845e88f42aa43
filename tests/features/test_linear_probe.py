import torch
import torch.nn.functional as F

from interp.features.linear_probe import PENALTY, LinearProbe, shuffled
from tests.helpers import assert_close


def test_each_variable_gets_the_ridge_solution_on_its_own_samples():
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(40, 6, generator=generator, dtype=torch.float64)
    labels = torch.randn(40, 5, generator=generator, dtype=torch.float64)
    known = torch.rand(40, 5, generator=generator) < 0.7
    known[:, 2] = known[:, 0]  # These two share a fit.
    known[:, 3] = torch.arange(40) < 3  # Fewer samples than features.
    known[:, 4] = False

    guesses = LinearProbe.fit(states, labels, known).guess(states)

    features = F.pad(F.layer_norm(states, (6,)), (0, 1), value=1)
    for variable, samples in enumerate(known.T):
        seen = features[samples]
        gram = seen.T @ seen + PENALTY * torch.eye(7, dtype=torch.float64)
        weights = torch.linalg.solve(gram, seen.T @ labels[samples, variable])
        assert_close(guesses[:, variable], features @ weights, 1e-8)


def test_shuffling_moves_only_the_known_labels():
    labels = torch.arange(40).view(20, 2)
    known = labels % 3 > 0
    moved = shuffled(labels, known, torch.Generator().manual_seed(0))
    assert moved[~known].equal(labels[~known])
    assert not moved.equal(labels)
    assert moved[known].sort().values.equal(labels[known])
