import itertools
import math

import networkx as nx
import pytest
import torch

import interp
from interp.errors import UnsupportedError
from tests.helpers import assert_close

DIAMOND = "E 1 2 E 2 3 E 2 4 E 3 5 E 4 5 E 1 6 E 7 3 Q 1 5 P 1"


def route_of(question):
    return nx.shortest_path(question.to_networkx(), question.answers[0], question.goal)


def test_walks_recover_the_hand_set_route_and_gates():
    question = interp.get_task(
        "search", vertices=25, graphs="star", lookahead=6, test=True
    ).question()
    found, back = (
        interp.walk_attribution(interp.HandSetPropagator(), question),
        route_of(question)[::-1],
    )
    assert [list(walk.vertices) for walk in found.walks] == [back]
    assert found.total == pytest.approx(0.99 ** (len(back) - 1)) and abs(found.remainder) < 1e-12
    assert found.by_length.at(vertex=back[-1]).nonzero().tolist() == [[len(back) - 1]]
    names = found.gates.axes["u"]
    assert {(names[v], names[u]) for u, v in found.gates.values.nonzero().tolist()} == set(
        question.edges
    )
    costly = {
        (names[u], names[v]) for u, v in (found.gate_effects.values.abs() > 1e-6).nonzero().tolist()
    }
    assert costly == set(itertools.pairwise(back))
    assert found.gate_statistics()["greatest"].tolist() == [0.99, 0, 0]


@pytest.mark.parametrize("kind", ["trained", "random", "hand-set"])
def test_gate_effects_equal_a_fresh_solve(propagator, kind):
    random = interp.PairModel(interp.PairConfig("propagator"), torch.Generator().manual_seed(0))
    random.blocks[0].pgb.data += 5
    model = {"trained": propagator, "random": random, "hand-set": interp.HandSetPropagator()}[
        kind
    ].double()
    found = interp.walk_attribution(model, DIAMOND)

    def lead(*gate):
        def close(raw, hook):
            raw[0, *gate, found.channel] = 0

        with torch.no_grad():
            logits = model.run_with_hooks(
                DIAMOND, fwd_hooks=[("blocks.0.hook_raw_gates", close)] * bool(gate)
            )
        return logits[0, found.target] - logits[0, found.versus]

    expected = torch.stack([lead(u, v) - lead() for u in range(7) for v in range(7)])
    assert_close(found.gate_effects.values.flatten(), expected, 1e-6)


def test_heaviest_walks_against_listing_them_all():
    model = interp.PairModel(interp.PairConfig("propagator"), torch.Generator().manual_seed(1))
    model.blocks[0].pgb.data += 3
    found = interp.walk_attribution(model, "E 1 2 E 2 3 E 1 4 Q 1 3 P 1", top_k=8)
    source, gates = found.source.values.tolist(), found.gates.values.tolist()
    walks = [(*w, 1) for n in range(7) for w in itertools.product(range(4), repeat=n)]
    weights = [
        source[w[0]] * math.prod(gates[u][v] for u, v in itertools.pairwise(w)) for w in walks
    ]
    assert [walk.weight for walk in found.walks] == pytest.approx(sorted(weights)[::-1][:8])
    assert found.by_length.at(vertex=2).sum().item() == pytest.approx(found.total)
    assert found.by_length.at(vertex=2, length=2).item() == pytest.approx(sum(weights[5:21]))


def test_the_trained_propagator_walks_backward(propagator, question):
    found = interp.walk_attribution(propagator, question)
    medians = found.gate_statistics().query(f"channel == {found.channel}")["median"].tolist()
    assert medians[0] > 0.9 and max(medians[1:]) < 1e-3
    assert list(found.walks[0].vertices) == route_of(question)[::-1]


@pytest.mark.parametrize("name", ["pair-state", "or-join", "propagator"])
def test_splits_add_up_to_the_logits(name, question):
    model, right = interp.load_model(name), question.answers[0]
    wrong, logits = next(v for v in question.children if v != right), model(question)[0]
    split = interp.logit_by_layer(model, question, right, wrong)
    assert_close(split.values.sum(), logits[right] - logits[wrong], 1e-4)
    assert_close(
        interp.depth_readout(model, question).logits.values[-1], logits[logits.isfinite()], 1e-4
    )


def test_the_read_out_is_that_of_stopping_early(question):
    model = interp.load_model("or-join")
    early = model(question, loops=2)[0]
    assert_close(interp.depth_readout(model, question).logits[2], early[early.isfinite()], 1e-4)


def test_a_join_splits_over_its_witnesses():
    split = interp.join_by_middle(interp.HandSetDepthLaw(2), DIAMOND, 0, 2, 5)
    assert split.at(channel=0).tolist() == [0, 0, 2, 2, 0, 0, 0]


@pytest.mark.parametrize("lookahead", [2, 5, 8])
def test_witnesses_recover_the_hand_set_route(lookahead):
    question = interp.get_task(
        "search", vertices=25, graphs="star", lookahead=lookahead, test=True
    ).question()
    tree = interp.witness_tree(interp.HandSetDepthLaw(3), question)
    assert tree.leaves == list(itertools.pairwise([question.current, *route_of(question)[::-1]]))


@pytest.mark.parametrize("name", ["pair-state", "or-join"])
def test_witnesses_of_trained_models_form_a_chain(name, question):
    model = interp.load_model(name)
    tree = interp.witness_tree(model, question)
    assert_close(tree.root.value, model(question)[0, question.answers[0]], 1e-4)
    assert all(a[1] == b[0] for a, b in itertools.pairwise(tree.leaves))
    assert tree.leaves[-1] == tuple(route_of(question)[1::-1])


def test_tools_name_the_models_they_are_for(model, propagator, question):
    for tool, given, cause in [
        (interp.witness_tree, propagator, "walk_attribution"),
        (interp.walk_attribution, interp.HandSetDepthLaw(1), "witness_tree"),
        (interp.depth_readout, model, "for pair models"),
        (interp.dla_by_path, propagator, "for Transformers"),
    ]:
        with pytest.raises(UnsupportedError, match=cause):
            tool(given, question)


@pytest.mark.parametrize("fact", ["reaches-goal", "reachable"])
def test_probes_read_what_the_hand_set_model_holds(fact):
    curves = interp.probe(
        interp.HandSetDepthLaw(4), fact, interp.get_task("search", vertices=13), size=80
    )
    assert curves["held out"][4] > 0.99 > curves["held out"][0]
    assert abs(curves["shuffled labels"] - 0.5).max() < 0.1


def test_distance_probes(propagator):
    curves = interp.probe(interp.load_model("pair-state-4"), "goal-distance", size=40)
    assert curves["held out"][4] > 0.4 > 0.05 > curves["shuffled labels"].max()


def test_the_search_transformer_merges_paths():
    merging = interp.path_merging(interp.load_model("search-transformer"), size=32)
    assert (
        merging.reach[0] == 0 and merging.reach == sorted(merging.reach) and merging.reach[-1] > 10
    )
    assert_close(merging.attention.values.sum(1), torch.ones(6), 1e-5)
    assert merging.knockout.at(layer=0, relation="1 apart") < -0.5
    assert merging.knockout.at(relation="unconnected").abs().max() < 0.1


def test_depth_law_of_a_trained_model():
    curve = interp.depth_law(["pair-state-4"], size=20)["pair-state-4"]
    assert curve.loc[:16].mean() > 0.98 and curve.loc[17:].mean() < 0.7


def test_accuracy_by_depth():
    task = interp.get_task("search", vertices=13)
    right = interp.accuracy_by_depth(interp.HandSetDepthLaw(2), task, size=5)
    assert right.values.tolist() == [[0] * 6, [0] * 6, [1, 1, 1, 1, 0, 0]]


def test_size_law():
    curves = interp.size_law(sizes=[125], size=16)
    assert (
        curves["looped-sum"][125] < 0.9 and curves["or-join"][125] == curves["propagator"][125] == 1
    )


def test_margin_law_against_its_closed_form():
    for n, margin in interp.margin_law([16, 200])["needed"].items():
        leak = math.exp(-margin / 2)
        assert (n - 2) * leak**2 + 3 * leak == pytest.approx(0.5, rel=0.02)


def test_the_row_cap_causes_the_comb_failure(propagator):
    curves = interp.comb_experiment(propagator, [32], size=10)
    assert curves["teeth closed before the cap"][32] == 1
    assert max(curves["as trained"][32], curves["teeth closed after the cap"][32]) < 0.6
