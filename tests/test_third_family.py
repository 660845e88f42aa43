"""A kind of model that the package has never heard of works with the generic tools."""

import itertools

import pytest
import torch
from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

import interp
from tests.helpers import RunningMax, assert_close

TOKENS = 7
WIDTH = 8


class RecurrentBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(WIDTH, WIDTH, batch_first=True)
        self.hook_state = HookPoint()

    def forward(self, inputs):
        states, _ = self.rnn(inputs)
        return self.hook_state(states)  # [batch, position, channel]


class RecurrentNetwork(HookedRootModule):
    def __init__(self, n_layers=2):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(RecurrentBlock() for _ in range(n_layers))
        self.unembed = nn.Linear(WIDTH, TOKENS)
        self.setup()

    def forward(self, toks):
        state = self.embed(toks)
        for block in self.blocks:
            state = block(state)
        return self.unembed(state)


class RecurrentFamily(interp.Family):
    """Defining it registers it for every test, so it accepts only the class above."""

    name = "recurrent network"
    is_causal = True
    sizes = interp.Sizes(tokens=TOKENS, outputs=TOKENS, positions=100, width=WIDTH)

    @staticmethod
    def accepts(model):
        return isinstance(model, RecurrentNetwork)

    def site_axes(self, length):
        layers = range(len(self.model.blocks))
        return {interp.Site(layer, "hook_state"): ("position", "channel") for layer in layers}


@pytest.fixture
def task():
    return RunningMax()


@pytest.fixture
def network(task):
    """Trained only a little, so that it is right on most inputs and wrong on some."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = RecurrentNetwork()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for step in range(20):
        data = task.sample(64, seed=step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(data.toks).mT, data.labels).backward()
        optimizer.step()
    return network.requires_grad_(False)


@pytest.fixture(params=[True, False], ids=["causal", "not declared causal"])
def is_causal(request, monkeypatch):
    monkeypatch.setattr(RecurrentFamily, "is_causal", request.param)
    return request.param


def every_input(length):
    return torch.tensor(list(itertools.product(range(TOKENS), repeat=length)))


def margins(network, task, toks):
    """The right logit minus the best wrong one, as [batch, position], from the plain module."""
    logits = network(toks)
    labels = task.label(toks)[..., None]
    return logits.gather(-1, labels)[..., 0] - logits.scatter(-1, labels, -torch.inf).amax(-1)


def test_evaluate(network, task):
    toks = every_input(4)
    right = margins(network, task, toks) > 0
    result = interp.evaluate(network, task, data=toks)
    assert 0.5 < result.accuracy < 1
    assert result.accuracy == pytest.approx(right.double().mean().item())
    assert result.sequence_accuracy == pytest.approx(right.all(1).double().mean().item())


def test_predict(network, task):
    for toks in every_input(2):
        answer = network(toks[None])[0, -1].argmax()
        assert interp.predict(network, task.show(toks), task=task) == task.vocab[answer]


@pytest.mark.parametrize("denoise", [False, True])
def test_patch(network, task, denoise):
    clean, corrupt = (task.sample(9, seed).toks for seed in (1, 2))
    base, donor = (corrupt, clean) if denoise else (clean, corrupt)
    donated = network.run_with_cache(donor)[1]
    right = task.label(clean)[..., None]
    expected = torch.zeros(2, task.seq_len)
    for layer, position in itertools.product(range(2), range(task.seq_len)):

        def swap(state, hook, position=position):
            state[:, position] = donated[hook.name][:, position]

        logits = network.run_with_hooks(base, fwd_hooks=[(f"blocks.{layer}.hook_state", swap)])
        change = logits.log_softmax(-1) - network(base).log_softmax(-1)
        expected[layer, position] = -change.gather(-1, right).mean()
    options = {"by": ("layer", "position"), "metric": "loss", "denoise": denoise, "task": task}
    assert_close(interp.patch(network, clean, corrupt, "state", **options).values, expected, 1e-5)
    assert expected.abs().min() > 1e-3


def test_a_tool_for_another_family_is_refused(network):
    with pytest.raises(
        interp.InterpError, match=r"for Transformers\. For a recurrent network, see"
    ):
        interp.dla_by_path(network, [1, 2, 3])


def test_a_task_that_scores_where_the_model_is_silent(network, task, monkeypatch):
    monkeypatch.setattr(RecurrentFamily, "logits", lambda self, toks: self.model(toks)[:, -1:])
    with pytest.raises(interp.InterpError, match="gives no answer"):
        interp.evaluate(network, task)


def test_find_adversarial(network, task, is_causal):
    found = interp.find_adversarial(network, task, budget=3000)
    for failure in found:
        own = margins(network, task, failure.toks)[0]
        assert_close(failure.margin, own[failure.position], 1e-4)
        assert len(own) == (failure.position + 1 if is_causal else task.seq_len)
    worst_of_all = margins(network, task, every_input(task.seq_len)).min()
    assert worst_of_all < 0
    assert_close(found[0].margin, worst_of_all, 1e-4)


def test_shrink(network, task, is_causal):
    small = interp.shrink(network, interp.find_adversarial(network, task, budget=500)[0])
    assert margins(network, task, small.toks).min() <= 0
    for simpler in task.simplify(small.toks[0]):
        assert margins(network, task, simpler[None]).min() > 0


def test_verify(network, task, is_causal):
    by_length = {length: margins(network, task, every_input(length)) for length in range(1, 5)}
    judged = {length: x[:, -1:] if is_causal else x for length, x in by_length.items()}
    failures = {length: int((x <= 0).any(1).sum()) for length, x in judged.items()}

    proof = interp.verify(network, task, max_len=4, progress=False)
    assert proof.last_only == is_causal
    assert proof.failures_by_length == failures and failures[4] > 0
    assert proof.judged == sum(x.numel() for x in judged.values())
    assert_close(proof.worst.margin, by_length[4].min(), 1e-4)


def test_verify_where_only_the_last_position_answers(network, is_causal, monkeypatch, tmp_path):
    class Largest(RunningMax):
        def counts(self, toks):
            return torch.arange(toks.shape[1]).expand_as(toks) == toks.shape[1] - 1

    monkeypatch.setattr(RecurrentFamily, "answers_once", True)
    monkeypatch.setattr(RecurrentFamily, "logits", lambda self, toks: self.model(toks)[:, -1:])
    task = Largest()
    failures = {
        length: int((margins(network, task, every_input(length))[:, -1] <= 0).sum())
        for length in range(1, 4)
    }
    for _ in ("fresh", "resumed"):
        proof = interp.verify(network, task, max_len=3, resume=tmp_path / "p.json", progress=False)
        assert proof.failures_by_length == failures


def test_what_the_family_does_not_provide_is_refused(network, task):
    found = interp.find_adversarial(network, task, budget=500)
    with pytest.raises(interp.InterpError, match="no way to split the logits of a recurrent"):
        interp.explain_failure(network, found[-1])


def test_harden(network, task):
    before = interp.evaluate(network, task).loss
    hardened = interp.harden(network, task, rounds=1, steps=50, budget=200, progress=False).model
    assert interp.evaluate(hardened).loss < before == interp.evaluate(network, task).loss


def test_the_built_in_models_keep_their_families(model, propagator):
    names = [interp.Family.of(each).name for each in (model, propagator)]
    assert names == ["Transformer", "pair model"]
