"""What the manual says that the shipped models represent."""

import pytest
import torch

import interp


@pytest.fixture(scope="module")
def adder():
    return interp.load_model("addition")


@pytest.fixture(scope="module")
def grokked():
    return interp.load_model("modular-addition")


def test_where_the_carry_can_be_read(adder):
    by_layer = interp.probe(adder, "carry", position=11)
    assert by_layer["held out"][1] > 0.99 and by_layer["embedding alone"][1] < 0.55
    by_head = interp.probe(adder, "carry", position=11, by="head")
    assert by_head.at(probe="held out", head="0.0") > 0.99
    assert by_head["held out"][1:].max() < 0.9


def test_patching_the_carry_moves_the_digit_as_a_carry_would(adder):
    carry = interp.probe(adder, "carry", position=11)
    clean, corrupt = interp.get_task("addition").pairs(300, change=(3, 8), position=11)
    assert ((corrupt.labels - clean.labels)[:, 11] % 10).unique().tolist() == [1, 9]

    def share_switched(along):
        def says_the_other(logits):
            return (logits.argmax(-1) == corrupt.labels[:, 11]).float()

        options = {"along": along, "metric": says_the_other, "position": 11}
        return interp.patch(adder, clean, corrupt, **options).values

    assert share_switched(carry.direction(layers=1)) > 0.95
    assert share_switched(carry.direction("shuffled labels", layers=1)) < 0.1


def test_the_digits_lie_on_a_ring_in_order(adder):
    found = interp.project(adder, "W_U")
    angles = torch.complex(*found.values[:, :2].T).angle()
    steps = (angles.roll(-1) - angles) % (2 * torch.pi)
    assert found.shares[:2].sum() > 0.9
    assert (steps < 1.5).all() or (steps > 2 * torch.pi - 1.5).all()


def test_the_key_frequencies_and_their_circle(grokked):
    keys = interp.spectrum(grokked).key_frequencies
    assert set(keys[:3]) == set(interp.spectrum(grokked, "post").key_frequencies) == {5, 30, 32}
    radii = interp.project(grokked, "W_E", frequency=keys[0]).values.norm(dim=1)
    assert radii.std() < 0.15 * radii.mean()
    assert set(interp.spectrum(grokked, "post", over="sum").key_frequencies) == {5, 30, 32}
    untrained = interp.load_snapshots("modular-addition")[0]
    assert interp.spectrum(untrained).key_frequencies == ()
    assert interp.spectrum(untrained, "post", over="sum").key_frequencies == ()


def test_the_restricted_loss_falls_before_the_held_out_loss(grokked):
    curves = interp.over_training("modular-addition", interp.spectrum(grokked).losses)
    chance = curves["held-out"][0]
    assert curves["restricted"][200] < 0.7 * chance and curves["held-out"][200] > chance
    assert curves["excluded"][100] < 0.5 and curves["excluded"][1000] > chance
