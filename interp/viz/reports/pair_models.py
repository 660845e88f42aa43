"""What a report says about a pair model."""

from collections.abc import Iterator

from interp.by_kind import logit_by_layer
from interp.graphs.combs import comb_experiment
from interp.graphs.depth import depth_readout
from interp.graphs.laws import accuracy_by_depth
from interp.graphs.walks import walk_attribution
from interp.graphs.witnesses import witness_tree
from interp.models.pair.family import PairFamily
from interp.viz.reports.contents import Exhibit, Sections, Subject
from interp.viz.reports.search import example_question, sections_on_searching
from interp.viz.reports.sections import describe_model

QUESTIONS_PER_LOOKAHEAD = 10


@describe_model.register
def _description(family: PairFamily) -> str:
    cfg = family.model.cfg
    layers = "looped" if cfg.looped else f"depth {cfg.layers}"
    return f"A pair model with the {cfg.join} join, {layers}"


@sections_on_searching.register
def _sections(family: PairFamily) -> Sections:
    if family.model.cfg.join == "propagator":
        return {"Walks": walks}
    return {"Depth": depth}


def walks(subject: Subject) -> Iterator[Exhibit]:
    """A propagator's answer as a sum over walks, and the graphs on which that sum fails."""
    found = walk_attribution(subject.model, example_question(subject))
    yield Exhibit(
        found.plot(), "Darker vertices collect more walks. The orange line is the heaviest walk."
    )
    yield Exhibit(
        found.plot("gates"), "A channel that searches backward opens its gates on reversed edges."
    )
    yield Exhibit(
        found.plot("lengths"),
        "The right child first peaks at its distance from the goal. Later peaks are loops.",
    )
    yield Exhibit(
        found.gate_effects, "The gates whose closing costs the right answer most, exactly."
    )
    yield Exhibit(
        comb_experiment(subject.model, size=QUESTIONS_PER_LOOKAHEAD).plot(),
        "Combs have a tooth on each vertex of the route. If closing the teeth helps only "
        "before the row cap, the cap's halving is the cause of any failure.",
    )


def depth(subject: Subject) -> Iterator[Exhibit]:
    """What each layer adds."""
    model = subject.model
    question = example_question(subject)
    wrong_child = next(child for child in question.children if child not in question.answers)
    yield Exhibit(
        accuracy_by_depth(model, subject.task, size=QUESTIONS_PER_LOOKAHEAD).plot(),
        "How often the model's own read-out is right if it stops after so many layers.",
    )
    yield Exhibit(depth_readout(model, question).plot(), "The same, on the question above.")
    yield Exhibit(
        logit_by_layer(model, question, versus=wrong_child).plot(),
        "The bars add up to the right child's lead over a wrong one.",
    )
    yield Exhibit(
        witness_tree(model, question).plot(),
        "Read down from the answer: each pair is explained by two pairs of an earlier layer.",
    )
