"""Circuit discovery, head roles and measures over training."""

import pytest
import torch

import interp
from interp.errors import InputError, TooLargeError
from tests.helpers import RunningMax, random_model


def test_a_planted_circuit_is_found():
    only_first = [("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([1, 0, 0])[:, None])]
    model = interp.train(
        RunningMax(), steps=150, n_layers=1, hooks=only_first, progress=False, device="cpu"
    )
    circuit = interp.find_circuit(model, keep=0.99, size=64)
    assert {"0.0->logits", "embed->0.0.k", "embed->0.0.v"} <= set(circuit.edges)
    assert not any("0.1" in edge or "0.2" in edge for edge in circuit.edges)
    assert circuit.faithfulness > 0.95 > 0.6 > circuit.random_faithfulness
    assert circuit.curve["found"].iloc[[0, -1]].tolist() == pytest.approx([0, 1])


def test_too_many_edges():
    with pytest.raises(TooLargeError, match="5,000"):
        interp.find_circuit(random_model(n_layers=9, n_heads=8), RunningMax())


def test_bad_share(model):
    with pytest.raises(InputError, match="keep is a share"):
        interp.find_circuit(model, keep=95.0)


def test_a_planted_previous_token_head():
    model = random_model()
    previous = torch.eye(6).roll(-1, 1).tril().double() + torch.eye(6)[0].diag()
    model.add_perma_hook(
        "blocks.1.attn.hook_pattern",
        lambda p, hook: p.where(torch.arange(2)[:, None, None] == 0, previous),
    )
    roles = interp.head_roles(model, RunningMax(), size=100)
    assert roles.tokens("previous-token")["1.1"] == tuple("0123456")
    assert roles.scores.at(role="previous-token", head="1.1").tolist() == pytest.approx([1] * 7)


def test_an_ablation_in_a_role_is_the_real_one(model):
    roles = interp.head_roles(model, size=200)
    (role,) = [x for x in roles.statements if x.role == "duplicate-token"]
    layer, head = map(int, role.head.split("."))
    effects = interp.ablate(
        model, interp.get_task("first-unique").sample(200, 42), metric="accuracy"
    )
    assert role.ablated == pytest.approx(effects.at(layer=layer, head=head).item(), abs=1e-3)


def test_arenas_published_circuit(arena, task):
    roles = interp.head_roles(arena)
    assert roles.tokens("duplicate-token") == {"0.1": tuple("bcdefghij"), "0.2": tuple("abg")}
    assert roles.tokens("serves") == {
        "1.0": tuple("ac"),
        "1.1": tuple("defj"),
        "1.2": tuple("bghi"),
    }
    edges = interp.patch_edges(arena, task.sample(100, 0), task.sample(100, 1))
    for side in "kv":
        assert edges[f"0.1->1.1.{side}"] < min(-2, 3 * edges["0.1->1.1.q"])


def test_over_training():
    snapshots = interp.load_snapshots("first-unique")
    curves = interp.over_training(snapshots, lambda model: model.embed.W_E.norm().item())
    assert curves["value"][3000] == pytest.approx(snapshots[3000].embed.W_E.norm().item())
    ends = {step: snapshots[step] for step in (0, 3000)}
    habit = interp.over_training(ends, lambda model: interp.head_roles(model, size=50))[
        "duplicate-token"
    ]
    assert habit[0] < 0.2 and habit[3000] > 0.9
