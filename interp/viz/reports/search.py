"""A report on a model that searches graphs. Each family adds sections on how it does so."""

from collections.abc import Iterator
from functools import singledispatch

import plotly.graph_objects as go

from interp.adversarial.failures import Failure
from interp.graphs.probes import probe_fact
from interp.graphs.questions import search_task_of
from interp.graphs.routes import drive
from interp.models.family import Family, family_of
from interp.tasks.search.question import Question
from interp.tasks.search.task import SearchTask
from interp.viz.figures.graph_map import plot_graph
from interp.viz.reports.contents import Exhibit, Sections, Subject
from interp.viz.reports.sections import (
    ACCURACY,
    FAILURES,
    accuracy_by_group,
    failures,
    sections_for_task,
)

EVALUATED_QUESTIONS = 300
PROBED_QUESTIONS = 80
EXAMPLE_LOOKAHEAD = 8


@singledispatch
def sections_on_searching(family: Family) -> Sections:
    """The sections that show how a family searches, if the graph tools know it."""
    return {}


@sections_for_task.register
def _sections(task: SearchTask, family: Family) -> Sections:
    how_it_searches = sections_on_searching(family)
    if not how_it_searches:
        return {ACCURACY: accuracy, FAILURES: failures_on_a_map}
    return {
        ACCURACY: accuracy,
        "One question": route,
        **how_it_searches,
        "Probes": probes,
        FAILURES: failures_on_a_map,
    }


def example_question(subject: Subject) -> Question:
    """The one question that is followed through the report. It is the same at every call."""
    task = search_task_of(family_of(subject.model, subject.task))
    deepest = task.test_set(1).possible_lookaheads[-1]
    return task.test_set(min(EXAMPLE_LOOKAHEAD, deepest)).question()


def accuracy(subject: Subject) -> Iterator[Exhibit]:
    yield accuracy_by_group(subject, EVALUATED_QUESTIONS)


def route(subject: Subject) -> Iterator[Exhibit]:
    yield Exhibit(
        drive(subject.model, example_question(subject), task=subject.task).plot(),
        "The orange line is the model's route when it is asked afresh at each vertex.",
    )


def probes(subject: Subject) -> Iterator[Exhibit]:
    yield Exhibit(
        probe_fact(subject.family, "reaches-goal", PROBED_QUESTIONS, seed=0).plot(),
        "An AUC of 1 means that a linear map reads from the state whether a vertex reaches "
        "the goal. The control was fitted to shuffled labels.",
    )


def failures_on_a_map(subject: Subject) -> Iterator[Exhibit]:
    return failures(subject, draw=_map_of)


def _map_of(failure: Failure) -> go.Figure:
    names_a_vertex = failure.predicted.isdigit()  # A Transformer can also answer with a marker.
    return plot_graph(failure.toks, answer=int(failure.predicted) if names_a_vertex else None)
