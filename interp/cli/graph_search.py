"""What the command line has for graph search alone: `interp ask`, and `--vertices`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import interp
from interp.cli.options import Device, ModelName, is_task_file, read_task
from interp.errors import InputError

if TYPE_CHECKING:
    from interp.graphs.routes import Step
    from interp.models.family import TaskChoice
    from interp.tasks.search.question import Question

Vertices = Annotated[int | None, Option(help="The size of search questions.")]


def read_sized_task(name: str | None, vertices: int | None) -> "TaskChoice":
    """The task that `--task` and `--vertices` describe. A size alone means the search task."""
    if vertices is None:
        return read_task(name)
    if name and is_task_file(name):
        raise InputError(f"--vertices sizes the built-in search task, and not {name}.")
    return interp.get_task(name or "search", vertices=vertices)


def ask(
    model: ModelName,
    file: Annotated[Path, Argument(help="The benchmark's token text, or an edge list.")],
    start: Annotated[str | None, Option(help="The vertex to start from.")] = None,
    goal: Annotated[str | None, Option(help="The vertex to reach.")] = None,
    columns: Annotated[
        str | None, Option(help="The source and target columns, by name or from 0, as from,to.")
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row names columns.")
    ] = None,
    skip: Annotated[int, Option(help="Lines to ignore at the top.")] = 0,
    comments: Annotated[
        bool | None, Option("--comments/--no-comments", help="Whether ' #' ends a line.")
    ] = None,
    drive: Annotated[bool, Option("--drive", help="Follow the model all the way.")] = False,
    device: Device = "cpu",
) -> None:
    """Ask a search model for the next vertex in your own graph."""
    question = interp.read_question(
        file, start, goal, columns=columns, header=header, skip=skip, comments=comments
    )
    loaded = interp.load_model(model, device=device)
    step = interp.ask(loaded, question)
    print(f"{step.vertex} (probability {step.probability:.3f}), which {_verdict(step, question)}")
    if drive:
        print(interp.drive(loaded, question).summary())


def _verdict(step: "Step", question: "Question") -> str:
    if step.vertex not in question.children:
        return f"is wrong: there is no edge to it from {question.current}"
    if step.vertex == question.goal:
        return "is the goal"
    if step.right:
        return f"leads to {question.goal}"
    return f"does not lead to {question.goal}"
