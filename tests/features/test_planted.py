"""Each tool finds structure that was planted in a random model, and none where there is none."""

import math

import numpy as np
import pytest
import torch

import interp
from interp.errors import InputError, UnsupportedError
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import build_transformer
from tests.architectures.hook_loops import at
from tests.helpers import assert_close, random_model, random_toks

N, WIDTH = 31, 24
TASK = interp.get_task("modular-addition", modulus=N, train_share=0.5)
STREAM = "blocks.0.hook_resid_post"
DIRECTION = torch.nn.functional.normalize(torch.arange(WIDTH).sin(), dim=0)


def planted(plant=lambda weights: None, seed=0, noise=0.1):
    """One layer with no norm, whose small random weights are then changed."""
    shape = {"n_layers": 1, "n_heads": 2, "d_model": WIDTH, "d_head": 4, "n_ctx": 3, "d_mlp": 8}
    shape |= {"d_vocab": N + 1, "d_vocab_out": N, "act_fn": "relu", "normalization_type": None}
    architecture, generator = Architecture(**shape), torch.Generator().manual_seed(seed)
    weights = {
        name: noise * torch.randn(size, generator=generator)
        for name, size in architecture.shapes().items()
    }
    plant(weights)
    return build_transformer(architecture, weights)


def first_is_odd(toks):
    return toks[:, 0] % 2 == 1


def move_parity(weights):
    """Head 0.1 looks evenly at all tokens, and writes DIRECTION for an odd one at position 0."""
    weights["embed.W_E"][:, 0] = 3.0 * (torch.arange(N + 1) % 2)
    weights["pos_embed.W_pos"][:, 1] = torch.tensor([5.0, 0, 0])
    for side in "QKV":
        weights[f"blocks.0.attn.W_{side}"].zero_()
    weights["blocks.0.attn.b_Q"][1, 0], weights["blocks.0.attn.W_K"][1, 1, 0] = 4, 4
    weights["blocks.0.attn.W_V"][1, 0, 0] = 1
    weights["blocks.0.attn.W_V"][1, 2:, 1:] = torch.eye(WIDTH - 2)[:, :3]
    weights["blocks.0.attn.W_O"][1, 0] = DIRECTION
    weights["blocks.0.mlp.W_out"].zero_()
    weights["unembed.W_U"][:, 1] = DIRECTION


def waves(*frequencies):
    def plant(weights):
        for index, k in enumerate(frequencies):
            angle = 2 * math.pi * k * torch.arange(N) / N
            weights["embed.W_E"][:N, 2 * index] += angle.cos() / (index + 1)
            weights["embed.W_E"][:N, 2 * index + 1] += angle.sin() / (index + 1)

    return plant


def test_a_probe_finds_the_layer_the_head_and_the_direction():
    model = planted(move_parity)
    found = interp.probe(model, first_is_odd, TASK, position=2)
    assert found["held out"].tolist() == pytest.approx([0.5, 1])
    assert found["embedding alone"].tolist() == [0.5, 0.5]
    assert (found["shuffled labels"] - 0.5).abs().max() < 0.1
    assert torch.cosine_similarity(found.direction().write, DIRECTION[None]).abs() > 0.99
    by_head = interp.probe(model, first_is_odd, TASK, position=2, by="head")
    assert by_head["held out"].tolist() == pytest.approx([0.5, 1])
    by_position = interp.probe(model, first_is_odd, TASK, position=2, by="position")["held out"]
    assert (by_position > 0.95).tolist() == [[True, False, False], [True, True, True]]

    odd, even = ([[a, 4, N] for a in range(first, 20, 2)] for first in (1, 0))
    options = {"target": 1, "position": 2, "task": TASK}
    for result in (found, by_head):
        along = interp.patch(model, even, odd, along=result.direction(), **options)
        assert float(along.values) == pytest.approx(3, abs=0.3)
    across = torch.linalg.svd(DIRECTION[None]).Vh[1:]
    assert abs(interp.patch(model, even, odd, STREAM, along=across, by=(), **options).values) < 1e-4


def test_a_probe_finds_nothing_in_a_variable_that_only_memory_could_give():
    table = torch.randn(N, N, generator=torch.Generator().manual_seed(0))
    model = planted(noise=0.5)
    for kind, chance in ((lambda x: x > 0, 0.5), (lambda x: x, 0)):
        found = interp.probe(
            model, lambda toks, kind=kind: kind(table[toks[:, 0], toks[:, 1]]), TASK
        )
        assert (found["held out"] - chance).abs().max() < 0.1


def test_repeated_inputs_are_not_on_both_sides():
    toks = random_toks(batch=12).repeat(30, 1)
    found = interp.probe(random_model(), lambda x: x.float().sum(1).sin(), toks=toks, position=-1)
    assert found["held out"].max() < 0.5


def test_the_control_shows_what_can_be_learnt_by_heart():
    table = torch.rand(7, 7, generator=torch.Generator().manual_seed(0)) > 0.5
    model, toks = random_model("mlp", d_model=64, d_mlp=128), random_toks(batch=2000)
    found = interp.probe(model, lambda x: table[x[:, 0], x[:, 1]], toks=toks, position=1)
    assert found["held out"][2] > 0.9 and found["shuffled labels"][2] > 0.9


def test_a_probe_at_chance_has_no_direction():
    table = torch.randint(5, (N, N), generator=torch.Generator().manual_seed(0))
    with pytest.raises(InputError, match=r"chance is 0.20, so it has found no direction"):
        interp.probe(planted(), lambda toks: table[toks[:, 0], toks[:, 1]], TASK).direction()


@pytest.mark.parametrize("kind", [lambda x: x, lambda x: x > 0])
def test_one_large_channel_hides_no_other(kind):
    model = random_model(d_vocab=500, d_model=32)
    model.embed.W_E.data[:, 0] *= 300
    toks, channel = torch.arange(400)[:, None], model.embed.W_E[:, 5].detach()
    assert interp.probe(model, lambda x: kind(channel[x]), toks=toks)["held out"][0] > 0.88


def test_a_position_that_one_input_reaches_has_no_score():
    rows = [*random_toks(batch=60)[:, :5].tolist(), [1] * 6]
    scores = interp.probe(random_model(), lambda x: x > 3, toks=rows, by="position")["held out"]
    assert scores[0].isnan().tolist() == [False] * 5 + [True]


def test_a_direction_keeps_its_place_when_its_site_is_named():
    model = planted(move_parity)
    along = interp.probe(model, first_is_odd, TASK, position=2, by="head").direction()
    options = {"along": along, "task": TASK, "position": 1, "target": 1, "method": "zero"}
    toks = TASK.sample(20)
    assert interp.ablate(model, toks, "z", **options).values == 0  # Position 1 cannot see it.
    assert interp.ablate(model, toks, at={"position": 1}, **options).to_frame()["value"][0] < -1


@pytest.mark.parametrize(("n", "k"), [(5, 2), (6, 1), (7, 2), (10, 5)])
def test_a_pure_wave_on_a_short_axis(n, k):
    angle = 2 * math.pi * k * torch.arange(n) / n
    assert interp.spectrum(
        planted(), torch.stack([angle.cos(), angle.sin()], 1)
    ).key_frequencies == (k,)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("over", ["sum", None])
def test_an_untrained_models_neurons_have_no_key_frequency(seed, over):
    model = planted(seed=seed, noise=0.4)
    assert interp.spectrum(model, "post", over=over, task=TASK).key_frequencies == ()


def test_negative_numbers_are_numbers():
    class Signed(interp.Task):
        vocab, seq_len = ("0", "1", "2", "-1", "-2", "3", "="), 6

        def label(self, toks):
            return toks

    found = interp.project(random_model(), "0.1", task=Signed())
    assert found.axes["token"] == ["-2", "-1", "0", "1", "2", "3"] and "numbers in" in found.title


def test_a_quantity_and_its_direction():
    model = planted(lambda w: w["embed.W_E"].add_(torch.arange(N + 1)[:, None] * DIRECTION))
    found = interp.probe(model, lambda toks: toks.float(), TASK, position=1)
    assert (
        found.measure == "R²" and found["held out"][0] > 0.99 > 0.05 > found["shuffled labels"][0]
    )
    assert (found.direction(layers=0).write[0] - DIRECTION).norm() < 0.05


def test_many_categories_on_unequal_inputs_without_a_task():
    rows = [row[: 3 + i % 4] for i, row in enumerate(random_toks(batch=300).tolist())]
    assert interp.probe(random_model(), "token", toks=rows, position=-1)["held out"][0] == 1


def test_a_pair_model_and_a_function_of_the_question(propagator):
    task = interp.get_task("search", vertices=13, graphs="random")
    found = interp.probe(propagator, lambda x: (x == x.mode().values[:, None]).sum(1).float(), task)
    assert found["held out"][0] > 0.5 > found["shuffled labels"].max()


@pytest.mark.parametrize("frequencies", [(), (5,), (5, 11, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_key_frequencies(frequencies, seed):
    model = planted(waves(*frequencies), seed, noise=0.05)
    found = interp.spectrum(model, task=TASK)
    assert found.key_frequencies == frequencies
    power = (np.abs(np.fft.fft(model.embed.W_E[:N].detach().numpy(), axis=0)) ** 2).sum(1)
    assert_close(found.values, np.append(power[0], 2 * power[1:16]) / power.sum(), 1e-5)


def test_a_spectrum_over_two_axes():
    a, b = torch.meshgrid([2 * math.pi * torch.arange(12) / 12] * 2, indexing="ij")
    grid = torch.stack([(3 * a + 3 * b).cos(), 2 * (5 * a).sin() * (6 * b).cos()], dim=-1)
    found = interp.spectrum(planted(), grid).values
    assert_close([found[3, 3], found[5, 6]], [0.2, 0.8], 1e-5)

    model = planted(waves(4), noise=0.01)
    own = interp.spectrum(model, "blocks.0.hook_resid_pre", position=1, task=TASK)
    assert own.key_frequencies == (4,) and own.values[0, 4] > 0.9 and own.values[1:].sum() < 1e-9


def test_a_circle_and_no_circle():
    for plant, is_round in ((waves(7), True), (waves(), False)):
        model = planted(plant, noise=0.03)
        top, plane = (interp.project(model, "W_E", frequency=k, task=TASK) for k in (None, 7))
        radii = top.values[:, :2].norm(dim=1)
        assert (radii.std() / radii.mean() < 0.1) == (top.shares[:2].sum() > 0.9) == is_round
        assert (plane.shares.sum() > 0.9) == is_round == (not plane.caveat)


def test_principal_components_are_those_of_the_models_activations():
    model, toks = planted(move_parity), TASK.sample(300).toks
    found = interp.project(model, STREAM, toks=toks, colour=first_is_odd, task=TASK)
    states = at(model, toks, STREAM)[:, 2].double()
    variances, vectors = torch.linalg.eigh(states.T.cov())
    assert_close(found.shares, variances.flip(0)[:8] / variances.sum(), 1e-5)
    assert_close(found.values[:, 0].abs(), ((states - states.mean(0)) @ vectors[:, -1]).abs(), 1e-5)
    assert abs(found.directions[0].float() @ DIRECTION) > 0.99
    assert found.colour.tolist() == first_is_odd(toks).tolist()


def test_restricted_and_excluded_losses_against_least_squares():
    model = planted(waves(3), noise=0.5)
    toks = TASK.every_input()
    logits, sums = model(toks)[:, -1].detach().double(), (toks[:, 0] + toks[:, 1]) % N
    a, b = 2 * math.pi * toks[:, :2].T.double() / N
    forms = (torch.cos, torch.sin)
    basis = torch.stack([f(k * a) * g(k * b) for k in (3, 8) for f in forms for g in forms], dim=1)
    part = basis @ torch.linalg.lstsq(basis, logits).solution
    seen = TASK.split.is_training(toks)
    expected = [
        (part + logits.mean(0), ~seen),
        (logits, ~seen),
        (logits - part, seen),
        (logits, seen),
    ]
    losses = [torch.nn.functional.cross_entropy(x[rows], sums[rows]) for x, rows in expected]
    assert_close(interp.frequency_losses(model, [3, 8], task=TASK).values, losses, 1e-6)


def test_a_planted_neuron():
    def plant(weights):
        """Neuron 5 fires on the token 9 alone, and says 4."""
        for channel in (0, 1):
            for name in ("embed.W_E", "pos_embed.W_pos", "blocks.0.mlp.W_out"):
                weights[name][:, channel] = 0
        weights["embed.W_E"][9, 0] = weights["blocks.0.mlp.W_in"][0, 5] = 3
        weights["blocks.0.mlp.b_in"][5] = -1
        weights["blocks.0.mlp.W_out"][5, 1] = weights["unembed.W_U"][1, 4] = 1

    model, toks = planted(plant, noise=0.02), TASK.sample(500).toks[:, :1]
    shares = interp.dla_by_component(model, [[9]], by="neuron", target=4, position=0).measures()
    assert max(shares, key=shares.get) == "mlp0.5" and shares["mlp0.5"] == pytest.approx(8, abs=0.1)
    assert [str(x.writer) for x in interp.flow_graph(model, [[9]], edges=2).edges] == [
        "mlp0.5@0",
        "embed@0",
    ]
    view, idle = (interp.view_neuron(model, f"mlp0.{x}", toks=toks) for x in (5, 2))
    assert (view.reads["direct"].argmax(), view.writes.values.argmax()) == (9, 4)
    assert set(view.strongest["input"]) == {"9"}
    assert view.by_variable["mean"].pipe(lambda x: x[x > 0].index.tolist()) == [9]
    assert (
        view.zeroed.values > 0.1 and view.ablated.values > 0.1 and abs(idle.ablated.values) < 1e-4
    )
    assert idle.reads.values.abs().max() < 0.2


def test_what_a_neuron_reads_and_writes_is_the_product_of_the_weights():
    model = planted(noise=0.5)
    view, block = interp.view_neuron(model, "mlp0.3", task=TASK, size=20), model.blocks[0]
    through_a_head = model.embed.W_E @ block.attn.W_V[1] @ block.attn.W_O[1]
    assert_close(view.reads["0.1"], through_a_head @ block.mlp.W_in[:, 3], 1e-5)
    assert_close(view.writes.values, block.mlp.W_out[3] @ model.unembed.W_U, 1e-5)


def test_a_neurons_view_against_the_cache():
    model, toks = random_model("mlp"), random_toks(batch=40)
    view = interp.view_neuron(model, "mlp1.3", "position", toks=toks)
    own = at(model, toks, "blocks.1.mlp.hook_post")[:, :, 3]
    assert_close(view.by_variable["mean"].tolist(), own.mean(0))
    assert_close(view.strongest["activation"].abs().tolist(), own.abs().flatten().topk(10).values)
    assert view.reads.axes["path"] == ["direct", "0.0", "0.1", "1.0", "1.1"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: interp.probe(x, "summ", TASK), InputError, "mean 'sum'"),
        (lambda x: interp.probe(x, "token", TASK), InputError, "has one value"),
        (lambda x: interp.probe(x, task=TASK), InputError, "Name a variable"),
        (lambda x: interp.probe(x, lambda t: ["a"] * len(t), TASK), InputError, "or booleans"),
        (lambda x: interp.project(x, "W_in"), InputError, "W_E, W_U, W_pos"),
        (lambda x: interp.project(x, "pattern", toks=[[1], [1, 2]]), InputError, "one length"),
        (lambda x: interp.spectrum(x, "post", tokens=[1], task=TASK), InputError, "for a weight"),
        (lambda x: interp.probe(x, "token"), InputError, "Pass toks= or task="),
        (lambda x: interp.probe(x, "a", TASK, by="neuron"), InputError, "layer, position, head"),
        (lambda x: interp.probe(x, lambda t: t[:, 0] * N + t[:, 1], TASK), InputError, "floats"),
        (lambda x: interp.probe(x, lambda t: t[:, :2], TASK), InputError, "one value for each"),
        (lambda x: interp.project(x, "W_X", task=TASK), InputError, "W_E, W_U, W_pos"),
        (lambda x: interp.project(x, "W_E", colour="a", task=TASK), InputError, "for a site"),
        (lambda x: interp.project(x, "W_E", frequency=16, task=TASK), InputError, "frequency"),
        (lambda x: interp.spectrum(x, "post", toks=[[1, 2, N]] * 2, task=TASK), InputError, "axes"),
        (
            lambda x: interp.spectrum(x, "post", toks=TASK.sample(99), task=TASK),
            InputError,
            "no in",
        ),
        (lambda x: interp.frequency_losses(x, [], task=TASK), InputError, "from 1 to 15"),
        (lambda x: interp.view_neuron(x, "mlp0.8", task=TASK), InputError, "to mlp0.7"),
        (lambda _: interp.view_neuron(interp.load_model("maximum"), "x"), UnsupportedError, "MLP"),
        (
            lambda _: interp.frequency_losses(interp.load_model("maximum"), [1]),
            UnsupportedError,
            "pair",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(planted())
