import itertools
import math
from dataclasses import replace

import pytest
import torch

import interp
from interp.errors import InputError, TooLargeError
from interp.models.records import update_record
from interp.viz.explorers.search import ADD_EDGE
from interp.viz.figures.graph_layout import lay_out
from interp.viz.figures.graph_map import VERTICES
from tests.helpers import RunningMax, assert_close, hook_count, random_model


def test_diverging_colours_are_centred_and_show_the_values(model):
    circuits = interp.full_ov_circuits(model)
    figure = circuits.plot()
    assert len(figure.data) == 16 and all(trace.zmin == -trace.zmax for trace in figure.data)
    place = [note.text for note in figure.layout.annotations].index("0.2-&gt;1.1")
    assert_close(figure.data[place].z, circuits["0.2->1.1"], 1e-6)


def test_right_answers_are_ringed(model):
    heatmap, rings = interp.predictions(model, "?aabb").plot().data
    assert "".join(rings.y) == "?a?b?" and len(set(heatmap.x)) == 5


def test_attribution_for_any_number_of_outputs(model):
    dla = interp.dla_by_path(model, "?abac")
    assert [len(dla.plot(outputs=x).data) for x in (["a"], list("abcde"), None)] == [1, 5, 11]
    for options in ({"target": "a"}, {"position": -1}, {"target": "a", "position": -1}):
        assert len(interp.dla_by_path(model, "?abac", **options).plot().data) == 1


def test_figures_that_cannot_be_drawn():
    axes = dict.fromkeys("abcd", range(2))
    with pytest.raises(InputError, match="Fix 1 of the axes"):
        interp.Labelled("x", torch.zeros(2, 2, 2, 2), axes).plot()
    with pytest.raises(TooLargeError, match="top_tokens"):
        interp.full_ov_circuits(random_model(d_vocab=2000, d_vocab_out=2000)).plot()


@pytest.mark.parametrize(
    "settings",
    [{"lookahead": n} for n in (1, 2, 5, 20, 60, 124)]
    + [{"graphs": g} for g in ("random", "comb")],
)
def test_vertices_keep_apart_on_a_large_map(settings):
    places = lay_out(interp.get_task("search", vertices=250, **settings).question(1))
    assert min(itertools.starmap(math.dist, itertools.combinations(places.values(), 2))) > 0.5


def test_names_stay_text_in_figures_and_tables(propagator):
    names = ["</script>", "<b>x</b>", "$a$", "=1+1"]
    question = interp.Question([names[:2], names[1:3], names[::3]], names[0], names[2])
    route = interp.drive(propagator, question)
    assert "<b>x" not in route._repr_html_() and "&lt;/script&gt;" in route._repr_html_()
    labels = route.plot().data[VERTICES].text
    assert labels == ("&lt;/script&gt;", "&lt;b&gt;x&lt;/b&gt;", "&#36;a&#36;", "=1+1")
    assert "<b>x" not in interp.explore(propagator, question).status.value


@pytest.mark.parametrize("name", ["propagator", "or-join", "search-transformer"])
def test_the_explorer_runs_the_live_model(name):
    model = interp.load_model(name)
    view = interp.explore(model, "E 1 2 E 2 3 E 1 4 E 4 5 Q 1 3 P 1")
    assert view.answer == 2
    view.click(5)
    assert view.answer == 4 and view.bars.data[0].x[0] == "4"
    view.mode.value = ADD_EDGE
    view.click(3), view.click(5), view.toggle_edge((4, 5))
    assert view.answer == 2 and view.picture.closed == [(4, 5)]
    view._guarded(view.toggle_edge, (3, 5))
    assert "Nothing changed" in view.status.value and (3, 5) in view.question.edges
    view.drive()
    assert "Arrived in 3 steps" in view.status.value
    view.rename()
    assert "held" in view.status.value
    view.size.value, view.lookahead.value = 31, 9
    view.pick()
    assert view.question.lookahead == 9 and view.answer in view.question.answers
    assert hook_count(model) == 0


def test_sliding_spreads_the_walks(propagator, question):
    view, lit = interp.explore(propagator, question), []
    for length in (0, 2, 4):
        view.slider.value = length
        lit.append(sum(shade > 0.8 for shade in view.map.data[VERTICES].marker.color))
    assert lit[0] == 1 and lit == sorted(set(lit))


def test_a_hovered_edge_names_its_own_tokens(propagator, question):
    toks = propagator.encode(question)[0].tolist()
    for edge, note in interp.explore(propagator, question).scene.notes.items():
        at = int(note.split("position ")[1].split("<")[0])
        assert tuple(toks[at + 1 : at + 3]) == edge and "gates" in note


@pytest.mark.parametrize("task", [None, RunningMax()])
def test_a_report_says_what_it_cannot_show(tmp_path, task):
    page = interp.report(random_model("rotary"), tmp_path / "r.html", task).read_text()
    assert "Not shown: A position-free QK circuit" in page and "Attribution of the logit" in page
    assert ("Where it breaks" in page) == (task is not None)


def test_a_group_that_is_not_a_number_is_a_series_of_its_own(propagator):
    result = interp.evaluate(propagator, size=10, lookaheads=[2, 3])
    assert [(x.name, list(x.x)) for x in result.plot().data] == [
        ("test sets", [2, 3]),
        ("random", [0]),
    ]
    named = replace(result, groups=result.groups.assign(lookahead=["easy", "hard", "odd"]))
    assert [x.name for x in named.plot().data] == ["easy", "hard", "odd"]


def test_the_explorer_takes_a_task(propagator):
    view = interp.explore(propagator, task=interp.get_task("search", vertices=9))
    assert view.question.size <= 9 and view.question.lookahead == 4
    with pytest.raises(InputError, match="not first-unique"):
        interp.explore(propagator, view.question, task="first-unique")


def test_attention_is_read_by_the_task_given():
    view = interp.show_attention(random_model(), toks="3154", task=RunningMax())
    assert '"answers": [["3", "3", "5", "5"]]' in view.html


def test_the_explorer_runs_a_transformer_that_records_no_task():
    model = interp.load_model("search-transformer")
    task = interp.record_of(model).task
    update_record(model, task=None)
    view = interp.explore(model, "E 1 2 E 2 3 E 1 4 Q 1 3 P 1", task=task)
    view.drive()
    assert "Arrived in 2 steps" in view.status.value


def test_a_marked_pair_must_be_in_the_graph():
    with pytest.raises(InputError, match="Unknown vertex 9"):
        interp.plot_graph("E 1 2 Q 1 2 P 1", marked=[(1, 9)])


def test_figures_of_components_tokens_and_the_lens_have_titled_axes(model):
    choices = [{}, {"target": "a"}, {"position": -1}, {"target": "a", "position": -1}]
    tools = (interp.dla_by_component, interp.dla_by_token, interp.logit_by_layer)
    for tool, options in itertools.product(tools, choices):
        result = tool(model, ["?ab", "?abac"], **options)
        figure = result.plot()
        assert any(x.title.text for x in figure.select_xaxes()) and figure.layout.yaxis.title.text
        assert figure.data[0].type != "heatmap" or figure.data[0].colorbar.title.text
        assert result.summary() in repr(result)


def test_a_flow_diagram_draws_each_edge_and_node(model):
    graph = interp.flow_graph(model, "?abac", edges=9)
    *edges, _, _, nodes = graph.plot().data
    assert len(edges) == 9 and list(nodes.customdata) == [str(place) for place in graph.shares]
    widths = [edge.line.width for edge in edges]
    assert widths == sorted(widths)


def test_figures_of_representations():
    model = interp.load_model("modular-addition")
    waves = interp.spectrum(model)
    assert set(waves.plot().data[1].x) == set(waves.key_frequencies)
    points = interp.project(model, "post", colour=lambda toks: toks[:, 0] > 50, size=50)
    assert [trace.name for trace in points.plot(x=2).data] == ["False", "True"]
    assert sorted(x for trace in points.plot(x=2).data for x in trace.x) == sorted(
        points.values[:, 2]
    )
    for by in ("layer", "head", "position"):
        assert interp.probe(model, lambda toks: toks[:, 0] > 50, by=by, size=40).plot().data
    view = interp.view_neuron(model, "mlp0.1", "a", size=50)
    assert_close(view.plot().data[1].y, view.writes.values)
