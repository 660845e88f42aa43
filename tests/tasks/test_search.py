import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import interp
from interp import Question
from interp.errors import InputError, TooLargeError
from interp.tasks.search.oracle import solve
from tests.helpers import slow_answers


def slow_lookahead(question):
    far = dict(nx.all_pairs_shortest_path_length(nx.DiGraph(question.edges)))
    here, goal = far[question.current], question.goal
    steps = [a for a in question.children if far[a].get(goal) == here[goal] - 1]
    deepest = [max(d for u, d in here.items() if d < 1 + far[a].get(u, 1e9)) for a in steps]
    return min(here[goal], *deepest)


@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=3, max_size=14))
def test_oracle_on_graphs_with_cycles(edges):
    edges = [(1, 2), *edges, (6, 7)]
    assume(nx.has_path(nx.DiGraph(edges), 1, 7))
    question = Question(edges, 1, 7)
    assert set(question.answers) == slow_answers(question)
    assert Question.parse(str(question)) == question == Question.from_tokens(question.tokens(20))
    assert set(Question.from_networkx(question.to_networkx()).edges) == set(edges)


@pytest.mark.parametrize("any_step", [False, True])
@pytest.mark.parametrize("graphs", ["balanced", "random", "star", "comb"])
def test_generated_questions(graphs, any_step):
    task = interp.get_task("search", vertices=19, graphs=graphs, any_step=any_step)
    data = task.sample(150, seed=5)
    assert data.toks.equal(task.sample(150, seed=5).toks)
    questions = [Question.from_tokens(row) for row in data.toks]
    assert any(len(q.path) > 1 for q in questions) == any_step
    for question in questions:
        assert nx.is_directed_acyclic_graph(question.to_networkx())
        assert set(question.answers) == slow_answers(question)
        assert question.lookahead == slow_lookahead(question)


def test_test_sets_have_one_answer_which_edge_order_does_not_give_away():
    toks = interp.get_task("search", vertices=25).test_set(12).sample(400).toks
    questions = [Question.from_tokens(row) for row in toks]
    assert {(len(q.answers), len(q.children), q.lookahead) for q in questions} == {(1, 2, 12)}
    assert 0.4 < np.mean([q.children[0] in q.answers for q in questions]) < 0.6


def statistics(toks):
    questions = [Question.from_tokens(row) for row in toks]
    rows = [
        (q.lookahead, len(q.vertices), len(q.edges), len(q.children), len(q.answers))
        for q in questions
    ]
    return np.mean(rows, 0), np.std(rows, 0) / len(rows) ** 0.5


@pytest.mark.parametrize(
    ("settings", "published"),
    [
        ({}, [11.99, 36.32, 35.84, 4.57, 1.040]),
        ({"graphs": "random"}, [1.33, 15.7, 21.5, 3.09, 1.36]),
        ({"graphs": "random", "test": True}, [1.87, 19.2, 26.1, 3.35, 1]),
    ],
)
def test_generator_has_the_benchmarks_statistics(settings, published):
    mean, error = statistics(interp.get_task("search", **settings).sample(6000).toks)
    assert (abs(mean - published) <= 4 * error + 0.004 * mean).all()


@pytest.mark.parametrize("size", [13, 17, 49, 125, 250])
def test_oracle_agrees_with_the_authors(reference, size):
    data = np.load(reference / f"search_v{size}.npz")
    valid, lookahead = solve(torch.from_numpy(data["tokens"]).long())
    assert valid.nonzero()[:, 1].tolist() == data["answer"].tolist()
    assert lookahead.tolist() == data["lookahead"].tolist()


def test_renaming_and_shuffling_keep_the_question(question):
    task, other = interp.get_task("search", vertices=21), question.renamed(seed=1).shuffled(2)
    assert other != question and other.lookahead == question.lookahead
    assert task.identity(task.encode(other)[0]) == task.identity(task.encode(question)[0])


def test_edits_stay_acyclic_and_answerable():
    task, generator = interp.get_task("search", vertices=13), torch.Generator().manual_seed(0)
    toks = task.sample(20).toks
    for _ in range(25):
        task.check(toks := task.edit(toks, generator))
        assert all(
            nx.is_directed_acyclic_graph(Question.from_tokens(t).to_networkx()) for t in toks
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lookahead": 25}, "allow 0 to 24"),
        ({"lookahead": 0, "test": True}, "allow 1 to 24"),
        ({"vertices": 3, "graphs": "random"}, "from 4"),
        ({"graphs": "tree"}, "Unknown kind of graph"),
        ({"size": 5}, "Unknown search setting"),
    ],
)
def test_impossible_requests(settings, cause):
    with pytest.raises(InputError, match=cause):
        interp.get_task("search", **settings)


def test_too_large_a_graph():
    with pytest.raises(TooLargeError, match="2,000"):
        Question([(i, i + 1) for i in range(2001)], 0, 5)
