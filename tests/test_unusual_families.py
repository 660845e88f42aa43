"""Models of the user's own that are built unlike ours get right numbers, or a clear refusal."""

import pytest
import torch
from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

import interp
from interp.errors import CheckpointError, InputError, UnsupportedError
from tests.helpers import RunningMax, assert_close, random_toks

CLEAN, CORRUPT = random_toks(1), random_toks(2)


class Step(nn.Linear):
    def __init__(self, before, after, in_place):
        super().__init__(before, after)
        self.in_place, self.hook_x = in_place, HookPoint()

    def forward(self, x):
        x = self.hook_x(super().forward(x))
        return x.mul_(3).tanh() if self.in_place else (3 * x).tanh()


class Stack(HookedRootModule):
    """Its layers are not called `blocks`. A `flat` one reads 6 tokens, and answers once."""

    def __init__(self, widths=(8, 8), in_place=False, repeats=1, flat=False):
        super().__init__()
        self.options = {"widths": widths, "in_place": in_place, "repeats": repeats, "flat": flat}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embed = nn.Embedding(7, 8)
            self.layers = nn.ModuleList([Step(8, widths[0], in_place), Step(*widths, in_place)])
            self.out = nn.Linear(widths[1] * (6 if flat else 1), 7)
        self.setup()

    def forward(self, toks):
        x = self.embed(toks).cumsum(1)
        for layer in [*self.layers] * self.options["repeats"]:
            x = layer(x)
        return self.out(x.flatten(1) if self.options["flat"] else x)


class StackFamily(interp.Family):
    name, checkpoint_kind = "stack", "stack"
    sizes = interp.Sizes(tokens=7, outputs=7, positions=6, width=8)

    @staticmethod
    def accepts(model):
        return isinstance(model, Stack)

    def site_axes(self, length):
        return {interp.Site.parse(name): ("position", "channel") for name in self.model.hook_dict}

    def describe(self):
        return {"options": self.model.options}, self.model.state_dict()

    @classmethod
    def rebuild(cls, header, weights):
        model = Stack(**header["options"])
        model.load_state_dict(weights)
        return model


class Classifier(StackFamily):
    answers_once = True
    sizes = StackFamily.sizes._replace(shortest=6)

    @staticmethod
    def accepts(model):
        return isinstance(model, Stack) and model.options["flat"]


class Largest(RunningMax):
    def counts(self, toks):
        return torch.arange(toks.shape[1]).expand_as(toks) == toks.shape[1] - 1


def by_channel(model, name):
    """The change in the last logit of 1, with each channel of a hook patched."""
    donated, effects = model.run_with_cache(CORRUPT)[1][name], []
    for channel in range(donated.shape[-1]):

        def swap(x, hook, channel=channel):
            x[..., channel] = donated[..., channel]

        change = model.run_with_hooks(CLEAN, fwd_hooks=[(name, swap)]) - model(CLEAN)
        effects.append(change[:, -1, 1].mean())
    return torch.stack(effects)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("estimate", [False, True])
def test_every_layer_is_patched_whatever_it_is_called(in_place, estimate):
    options = {"by": ("layer", "channel"), "target": 1, "estimate": estimate}
    effects = interp.patch(Stack(in_place=in_place), CLEAN, CORRUPT, "x", **options)
    assert effects.axes["layer"] == ["layers.0.hook_x", "layers.1.hook_x"]
    expected = torch.stack([by_channel(Stack(), name) for name in effects.axes["layer"]])
    if estimate:
        assert_close(effects.checked["exact"].sum(), expected.sum(), 1e-5)
    else:
        assert_close(effects.values, expected, 1e-5)


@pytest.mark.parametrize("widths", [(4, 8), (8, 4)])
def test_layers_of_two_widths(widths):
    model, name = Stack(widths), "layers.1.hook_x"
    second = interp.patch(model, CLEAN, CORRUPT, "x", by="channel", at={"layer": name}, target=1)
    assert_close(second.values, by_channel(model, name), 1e-5)
    with pytest.raises(InputError, match="differ in shape"):
        interp.patch(model, CLEAN, CORRUPT, "x", by="channel", target=1)


def test_a_hook_that_runs_twice():
    with pytest.raises(UnsupportedError, match="more than once"):
        interp.patch(Stack(repeats=2), CLEAN, CORRUPT, "x", target=1)


def test_a_classifier_of_one_length(tmp_path):
    model, task = Stack(flat=True), Largest()
    every = torch.cartesian_prod(*[torch.arange(7)] * 6)
    answers = model(every).argmax(-1)
    for row in (answers.argmin(), answers.argmax()):
        assert interp.predict(model, every[row], task=task) == task.vocab[answers[row]]
    proof = interp.verify(model, task, max_len=6, progress=False)
    assert proof.failures_by_length == {6: int((answers != every.amax(1)).sum())}
    assert interp.shrink(model, proof.worst).toks.shape == (1, 6)
    assert "distinct failures" in interp.report(model, tmp_path / "r.html", task).read_text()
    with pytest.raises(InputError, match="reads at least 6"):
        interp.predict(model, "012", task=task)


def test_logits_of_another_shape(monkeypatch):
    monkeypatch.setattr(Classifier, "answers_once", False)
    with pytest.raises(UnsupportedError, match=r"shape \[1, 6, 7\], got \[1, 7\]"):
        interp.predict(Stack(flat=True), "012345", task=Largest())


def test_saving(tmp_path, monkeypatch):
    model, file = Stack(), tmp_path / "m.safetensors"
    model.out.bias.data += torch.arange(7)
    assert interp.load_model(interp.save_model(model, file))(CLEAN).equal(model(CLEAN))
    with pytest.raises(CheckpointError, match=r"float32, not torch\.float64"):
        interp.save_model(Stack().double(), file)
    monkeypatch.setattr(StackFamily, "rebuild", lambda header, weights: Stack())
    monkeypatch.setattr(Classifier, "rebuild", lambda header, weights: Stack())
    with pytest.raises(CheckpointError, match="other probabilities"):
        interp.save_model(model, file)
    monkeypatch.setattr(StackFamily, "describe", lambda self: ({"kind": "causal"}, {}))
    with pytest.raises(CheckpointError, match="under 'kind'"):
        interp.save_model(model, file)
