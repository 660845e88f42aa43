"""Patching along directions, at any set of heads or neurons, and for each input, against hooks."""

import pytest
import torch

import interp
from interp.errors import InputError
from tests.architectures.hook_loops import GAP, at, run
from tests.helpers import RunningMax, assert_close, random_model, random_toks

CLEAN, CORRUPT = random_toks(0, batch=5), random_toks(1, batch=5)


@pytest.fixture(params=["fast", "hooked"])
def model(request):
    model = random_model("mlp")
    if request.param == "hooked":
        model.add_hook("blocks.0.hook_resid_pre", lambda x, hook: None)
    return model


def changes(model, edits):
    before, after = (run(model, CLEAN, x)[0][:, -1] for x in ({}, edits))
    return (after - before)[:, 1] - (after - before)[:, 2]


def randoms(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("count", [1, 3])
def test_a_subspace_in_two_layers_at_once(model, count):
    vectors = randoms(count, 12)
    projector = torch.linalg.pinv(vectors) @ vectors
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(2)]
    news = {name: at(model, CORRUPT, name) for name in names}
    edits = {x: lambda old, new=new: old + (new - old) @ projector for x, new in news.items()}
    along = vectors[0] if count == 1 else torch.cat([vectors, vectors[:1] + vectors[1:2]])
    ours = interp.patch(model, CLEAN, CORRUPT, "resid_post", by=(), along=along, **GAP)
    assert_close(ours.values, changes(model, edits).mean())


def test_ablating_a_direction_in_one_head_at_each_position(model):
    direction = torch.nn.functional.normalize(randoms(4), dim=0)
    options = {"method": "zero", "by": "position", "at": {"head": "0.1"}, "along": direction}
    ours = interp.ablate(model, CLEAN, "z", **options, **GAP)
    for position in range(6):

        def remove(z, position=position):
            z[:, position, 1] -= (z[:, position, 1] @ direction)[:, None] * direction
            return z

        assert_close(ours[position], changes(model, {"blocks.0.attn.hook_z": remove}).mean())


@pytest.mark.parametrize(
    ("site", "axis", "labels"),
    [
        ("attn.hook_z", "head", ["0.1", "1.0"]),
        ("mlp.hook_post", "neuron", ["mlp0.3", "mlp0.5", "mlp1.4"]),
    ],
)
def test_any_set_at_once(model, site, axis, labels):
    def edit_for(layer):
        indices = [int(x[-1]) for x in labels if x[-3] == str(layer)]
        new = at(model, CORRUPT, f"blocks.{layer}.{site}")

        def edit(old):
            old[:, :, indices] = new[:, :, indices]
            return old

        return edit

    edits = {f"blocks.{layer}.{site}": edit_for(layer) for layer in range(2)}
    ours = interp.patch(model, CLEAN, CORRUPT, site, by=(), at={axis: labels}, **GAP)
    assert_close(ours.values, changes(model, edits).mean())
    estimates = [
        interp.patch(model, CLEAN, CORRUPT, site, by=(), at={axis: x}, estimate=True, **GAP).values
        for x in (labels, *labels)
    ]
    assert_close(estimates[0], sum(estimates[1:]))


def test_the_effect_on_each_input(model):
    ours = interp.patch(model, CLEAN, CORRUPT, "mlp_out", by=("layer", "input"), **GAP)
    name = "blocks.0.hook_mlp_out"
    assert_close(ours[0], changes(model, {name: at(model, CORRUPT, name)}))


@pytest.mark.parametrize("metric", ["margin", "kl"])
def test_each_of_some_unequal_inputs_has_the_effect_that_it_has_alone(model, metric):
    clean, corrupt = (
        [row[: 3 + i % 3] for i, row in enumerate(x.tolist())] for x in (CLEAN, CORRUPT)
    )
    options = {"metric": metric, "task": RunningMax()}
    ours = interp.patch(model, clean, corrupt, by=("layer", "head", "input"), **options)
    for row in range(5):
        alone = interp.patch(model, [clean[row]], [corrupt[row]], **options)
        assert_close(ours.at(input=row), alone.values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"along": torch.ones(12)}, "Name the site"),
        ({"site": "z", "along": torch.ones(12)}, "12 numbers, but the last axis .* has 4"),
        ({"site": "z", "along": torch.zeros(4)}, "not all 0"),
        ({"site": "z", "along": "carry"}, "must be a vector"),
        ({"site": "z", "along": torch.ones(4), "by": "channel"}, "chooses within channel"),
        ({"by": "input", "estimate": True, "target": 1}, "cannot tell the inputs apart"),
        ({"by": "input", "metric": torch.sum}, "no value for each input"),
        ({"at": {"head": ["0.1", "1.0"]}}, r"Pass by=\(\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        interp.patch(random_model(), CLEAN, CORRUPT, **options)
