"""The sections that suit any model, and the places where a family or a task adds its own."""

from collections.abc import Callable, Iterator
from functools import singledispatch

from interp.adversarial.explanation import explain_failure
from interp.adversarial.failures import Failure
from interp.adversarial.search import find_adversarial
from interp.adversarial.shrinking import shrink
from interp.adversarial.verification import verify_if_possible
from interp.models.evaluation import evaluate
from interp.models.family import Family
from interp.models.predicting import predictions
from interp.results import Figure
from interp.tasks.base import Task
from interp.viz.reports.contents import Exhibit, Sections, Subject

ACCURACY = "Accuracy"
FAILURES = "Where it breaks"

EVALUATED_INPUTS = 1000
VERIFIED_INPUTS = 100_000
BUDGET_FOR_SEQUENCES = 10_000
BUDGET_FOR_OTHER_INPUTS = 1_500
"""Smaller, since such a task makes each new input by code of its own."""


@singledispatch
def sections_for_task(task: Task | None, family: Family) -> Sections:
    """A report's sections. Unless the task registers its own choice, the family chooses."""
    return sections_for_family(family)


@singledispatch
def sections_for_family(family: Family) -> Sections:
    """The sections for a model whose task has no choice of its own, or that has no task."""
    return {ACCURACY: accuracy, FAILURES: failures}


@singledispatch
def describe_model(family: Family) -> str:
    """The words that open a report. The name of the task follows them."""
    return f"A {family.name}"


def accuracy(subject: Subject) -> Iterator[Exhibit]:
    """How often the model is right, and what it says along one input."""
    yield accuracy_by_group(subject, EVALUATED_INPUTS)
    yield Exhibit(
        predictions(subject.model, subject.toks[:1], subject.task).plot(),
        "One input, left to right. The model is right where the dark cell is ringed.",
    )


def accuracy_by_group(subject: Subject, size: int) -> Exhibit:
    result = evaluate(subject.model, subject.task, size=size)
    return Exhibit(result.plot(), f"{result.summary()} Each point is the share right in one group.")


def failures(
    subject: Subject, draw: Callable[[Failure], Figure] | None = None
) -> Iterator[Exhibit]:
    """Failures found by search and by enumeration, and then the worst one, shrunk and explained.

    Args:
        subject: The model.
        draw: Makes a picture of a failure, for a task whose inputs are hard to read as text.
    """
    model = subject.model
    task = subject.family.require_task()
    budget = BUDGET_FOR_SEQUENCES if task.takes_beginnings else BUDGET_FOR_OTHER_INPUTS
    found = find_adversarial(model, task, budget=budget)
    yield Exhibit(
        found, "Failures found by search, by kind. Counts follow the search, and are not rates."
    )

    proof = verify_if_possible(model, task, VERIFIED_INPUTS)
    if proof is not None:
        yield Exhibit(proof.plot(), f"{proof.summary()} These counts are exact.")

    if not found:
        return
    worst = shrink(model, found[0])
    if draw is not None:
        yield Exhibit(draw(worst), "The worst failure, shrunk.")
    why = explain_failure(model, worst)
    yield Exhibit(
        why.plot(), f"The worst failure, shrunk. {why.summary()}. The top rows tipped it."
    )
