"""A summary is over what it says, and claims no more than was measured."""

import pytest
import torch

import interp
from interp.errors import InputError
from tests.architectures.hook_loops import at, put, run
from tests.helpers import RunningMax, assert_close, random_model


class Late(RunningMax):
    def counts(self, toks):
        return (torch.arange(toks.shape[1]) >= 4).expand_as(toks)


DATA, OTHER = Late().sample(40, seed=0), Late().sample(40, seed=1)


def test_attribution_is_averaged_where_the_task_scores():
    dla = interp.dla_by_path(random_model(), DATA, target=DATA.labels, task=Late())
    assert_close([*dla.measures().values()], dla.values[:, :, 4:].mean((1, 2)))
    assert "the 80 answers that Late scores" in dla.summary()


@pytest.mark.parametrize("metric", ["target", "kl"])
def test_patching_is_averaged_where_the_task_scores(metric):
    model, name = random_model(), "blocks.0.attn.hook_z"
    clean, edits = model(DATA.toks), {name: put((..., 1, slice(None)), at(model, OTHER.toks, name))}
    patched = run(model, DATA.toks, edits)[0]
    if metric == "kl":
        options = {"metric": "kl"}
        change = (clean.softmax(2) * (clean.log_softmax(2) - patched.log_softmax(2))).sum(2)
    else:
        options = {"target": DATA.labels}
        change = (patched - clean).gather(2, DATA.labels[..., None])
    ours = interp.patch(model, DATA, OTHER, task=Late(), **options)
    assert_close(ours.at(layer=0, head=1), change[:, 4:].mean())


def test_score_strength_is_over_the_queries_that_matter():
    scores = interp.attention_by_path(random_model(), DATA, "1.0", task=Late())
    values = scores["direct", "0.1"]
    spread = torch.cat(
        [values[:, q, : q + 1] - values[:, q, : q + 1].mean(1, True) for q in (4, 5)], 1
    )
    ours = scores.strength().at(query_path="direct", key_path="0.1")
    assert_close(ours, spread.square().mean().sqrt())


def planted(pattern, layer=1):
    model = random_model()

    def plant(own, hook):
        own[:, 1] = pattern

    model.add_hook(f"blocks.{layer}.attn.hook_pattern", plant)
    return model


def test_a_habit_must_be_able_to_reach_an_answer():
    early_self_late_first = torch.eye(6)[[0, 1, 2, 3, 0, 0]]
    for layer, task, is_stated in ((1, RunningMax(), True), (1, Late(), False), (0, Late(), True)):
        roles = interp.head_roles(planted(early_self_late_first, layer), task, size=200)
        assert (f"{layer}.1" in roles.tokens("self-attending")) == is_stated


class Stutter(RunningMax):
    def draw(self, size, generator):
        return super().draw(size, generator).sort(1).values


@pytest.mark.parametrize("task", [RunningMax(), Stutter()], ids=["uniform", "with runs"])
def test_a_head_that_follows_positions_finds_no_duplicates(task):
    roles = interp.head_roles(planted(torch.eye(6)[[0, 0, 1, 2, 3, 4]]), task)
    assert {x.role for x in roles["1.1"]} & {"duplicate-token", "previous-token"} == {
        "previous-token"
    }


def test_a_head_with_zero_weights_serves_nothing():
    model = random_model(n_layers=1)
    for weight in model.blocks[0].attn.parameters():
        weight.data.zero_()
    assert interp.head_roles(model, RunningMax(), size=50).tokens("serves") == {}


def test_arenas_sorting_model(reference):
    class Sorting(interp.Task):
        vocab, seq_len, alphabet = (*map(str, range(51)), "SEP"), 21, ()

        def draw(self, size, generator):
            values = torch.rand(size, 51, generator=generator).argsort(1)[:, :10]
            return torch.cat([values, torch.full((size, 1), 51), values.sort(1).values], 1)

        def label(self, toks):
            return toks.roll(-1, 1)

        def counts(self, toks):
            return torch.isin(torch.arange(toks.shape[1]), torch.arange(10, 20)).expand_as(toks)

    model = interp.load_model(reference / "sorted_list_model.pt", task=Sorting())
    toks, roles = Sorting().sample(1000, seed=42).toks, interp.head_roles(model)
    own = at(model, toks, "blocks.0.attn.hook_pattern")[:, 1].diagonal(0, 1, 2)[:, 10:20]
    even, is_seven = 1 / torch.arange(11, 21).expand_as(own), toks[:, 10:20] == 7
    expected = (own - even)[is_seven].sum() / (1 - even)[is_seven].sum()
    assert_close(roles.scores.at(role="self-attending", head="0.1", token="7"), expected, 1e-5)
    assert "0.1" not in roles.tokens("self-attending")


def test_a_count_of_failures_says_when_it_is_a_cap(model):
    capped = interp.find_adversarial(random_model(), RunningMax(), budget=400)
    assert len(capped) == 20 and capped.capped and capped.summary().startswith("At least 20")
    whole = interp.find_adversarial(model, budget=1000, position=4)
    assert not whole.capped and "At least" not in whole.summary()


def test_an_estimates_error_is_that_of_its_checked_cells(model, task):
    pair = task.sample(20, 0), task.sample(20, 1)
    exact, quick = (interp.patch_edges(model, *pair, estimate=x) for x in (False, True))
    gaps = {edge: abs(float(exact[edge] - quick[edge])) for edge in exact.axes["edge"]}
    assert quick.error == pytest.approx(max(map(gaps.get, quick.checked["edge"])), rel=1e-4)
    assert quick.checked["estimate"].abs().min() == quick.values.abs().min()
    assert "A sample of 16 of the 52" in quick.summary() and "worst" not in quick.summary()
    every = interp.patch_edges(model, *pair, estimate=True, check=52)
    assert every.error == pytest.approx(max(gaps.values()), rel=1e-4) and "worst" in every.summary()
    for tool in (interp.patch, interp.patch_edges):
        unchecked = tool(model, *pair, estimate=True, check=0)
        assert unchecked.error is None and unchecked.baseline == pytest.approx(exact.baseline)


@pytest.mark.parametrize("seed", [0, 4, 8])
def test_a_large_effect_with_no_gradient_is_checked(model, task, seed):
    pair = task.sample(100, seed), task.sample(100, seed + 1)
    exact, quick = (interp.patch_edges(model, *pair, estimate=x) for x in (False, True))
    assert quick["embed->0.2.q"].abs() < 1 < 20 < exact["embed->0.2.q"].abs()
    assert quick.error == pytest.approx(float((exact.values - quick.values).abs().max()), rel=1e-3)


def test_one_target_is_read_where_the_task_answers():
    class Early(RunningMax):
        def counts(self, toks):
            return (torch.arange(toks.shape[1]) < 2).expand_as(toks)

    model = random_model()
    ours = interp.patch(model, DATA, OTHER, target="5", task=Early())
    assert_close(ours.baseline, model(DATA.toks)[:, :2, 5].mean())


def test_top_k_ranks_after_the_mean_is_subtracted():
    model, asked = random_model(), {"target": 1, "position": -1, "max_length": 1}
    model.pos_embed.W_pos.data *= 30  # Large terms that hardly vary.

    def ranked(**options):
        whole = interp.dla_by_path(model, DATA, **asked, **options)
        return sorted(whole.paths[:-2], key=lambda path: -whole[path].abs().mean())

    plain = ranked()
    for reference in (True, OTHER):
        centred = ranked(subtract_mean=reference)
        size = next(n for n in range(1, 5) if {*plain[:n]} != {*centred[:n]})
        top = interp.dla_by_path(model, DATA, **asked, subtract_mean=reference, top_k=size)
        assert {*top.paths[:-2]} == {*centred[:size]}


def test_a_circuit_says_when_it_falls_short(model):
    circuit = interp.find_circuit(model, keep=0.9, size=2)
    assert circuit.faithfulness < 0.9 and circuit.fell_short
    assert "falls short of the 90.0%" in circuit.summary()
    assert not interp.find_circuit(model, keep=0.01, size=40).summary().count("falls short")


@pytest.mark.parametrize("setting", ["lookahead", "max_lookahead"])
def test_lookahead_zero(propagator, setting):
    task = interp.get_task("search", vertices=13, **{setting: 0})
    assert interp.evaluate(propagator, task, size=50).groups["lookahead"].tolist() == [0, "random"]


def test_lookaheads_are_never_ignored(propagator, model):
    groups = interp.evaluate(propagator, size=20, lookaheads=[0, 3]).groups
    assert groups["lookahead"].tolist() == [0, 3, "random"]
    with pytest.raises(InputError, match="lookaheads chooses"):
        interp.evaluate(model, lookaheads=[2])


def test_inputs_without_an_answer_add_no_weight_to_their_length():
    class NotZero(RunningMax):
        def counts(self, toks):
            return toks != 0

    def effect(clean):
        corrupt = ["2" * len(text) for text in clean]
        options = {"by": (), "position": -1, "metric": "loss", "task": NotZero()}
        return interp.patch(random_model(), clean, corrupt, **options).values

    assert_close(effect(["11", "10", "10", "10", "111"]), (effect(["11"]) + effect(["111"])) / 2)
