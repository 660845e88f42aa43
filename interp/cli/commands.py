"""The commands that work on any model and task."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import interp
from interp.cli.graph_search import Vertices, read_sized_task
from interp.cli.options import (
    Config,
    Device,
    Greedy,
    ModelName,
    Seed,
    Shape,
    TaskName,
    output_option,
    read_model,
    read_settings,
    read_task,
)
from interp.errors import InputError, InterpError
from interp.files import require_writable, write_atomically

if TYPE_CHECKING:
    from interp.adversarial.failures import Failure
    from interp.models.family import Model

FAILURE_SUFFIXES = (".jsonl", ".csv")
DEFAULT_MAX_LEN = 5


def report(
    model: ModelName,
    output: Annotated[Path, output_option("The page to write.")] = Path("report.html"),
    task: TaskName = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Write a self-contained page that explains a model."""
    require_writable(output, inputs=[model, config])
    loaded = read_model(model, read_task(task), config, shape, device)
    print(f"Wrote {interp.report(loaded, output, title=Path(model).name)}")


def train(
    recipe: Annotated[str, Argument(help="A shipped model's name, or a task as FILE.py:CLASS.")],
    output: Annotated[
        Path | None, output_option("Default: model.safetensors in the run's folder.")
    ] = None,
    seed: Seed = 0,
    run_dir: Annotated[
        Path | None, Option(help="For snapshots and resuming. Default: runs/NAME-SEED.")
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", help="Change the recipe, as steps=500.")
    ] = None,
    device: Annotated[str | None, Option(help="Default: cuda if there is one.")] = None,
) -> None:
    """Train a model. The same command resumes an interrupted run."""
    _, _, name = recipe.rpartition(":")
    folder = run_dir or Path("runs") / f"{name}-{seed}"
    if output:
        require_writable(output, ".safetensors")
        _refuse_a_file_of_the_run(output, folder)
    task = read_task(recipe)
    settings = read_settings(changes, interp.train)
    model = interp.train(task, seed, device=device, run_dir=folder, **settings)
    accuracy = interp.record_of(model).training["validation_accuracy"]
    path = interp.save_model(model, output or folder / "model.safetensors")
    print(f"Validation accuracy {accuracy:.2%}. Wrote {path}")


def _refuse_a_file_of_the_run(output: Path, folder: Path) -> None:
    is_in_folder = output.expanduser().resolve().parent == folder.expanduser().resolve()
    if is_in_folder and (output.stem == "progress" or output.match("step-*")):
        raise InputError(f"The output {output} would replace one of the run's own files.")


def evaluate(
    model: ModelName,
    output: Annotated[Path | None, output_option("Also write the plot, as .html.")] = None,
    size: Annotated[int, Option(help="Inputs to draw, which also sizes any test sets.")] = 1000,
    seed: Seed = 42,
    greedy: Greedy = False,
    task: TaskName = None,
    vertices: Vertices = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Print accuracy by position or by test set, with 95% intervals."""
    if output:
        require_writable(output, ".html", inputs=[model, config])
    loaded = read_model(model, read_sized_task(task, vertices), config, shape, device)
    result = interp.evaluate(loaded, size=size, seed=seed, greedy=greedy)
    print(result)
    if output:
        print(f"Wrote {write_atomically(output, result.plot().to_html())}")


def attack(
    model: ModelName,
    output: Annotated[Path | None, output_option("Save the failures, as .jsonl or .csv.")] = None,
    budget: Annotated[int, Option(help="Model evaluations.")] = 20_000,
    seed: Seed = 0,
    goal: Annotated[str, Option(help="any, or confusion: one real answer for another.")] = "any",
    predicted: Annotated[str | None, Option(help="The wrong answer wanted.")] = None,
    position: Annotated[int | None, Option(help="Where it is wanted.")] = None,
    prefix: Annotated[str | None, Option(help="How every input begins.")] = None,
    task: TaskName = None,
    vertices: Vertices = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Search for failures, then shrink and explain the worst."""
    if output:
        require_writable(output, *FAILURE_SUFFIXES, inputs=[model, config])
    loaded = read_model(model, read_sized_task(task, vertices), config, shape, device)
    found = interp.find_adversarial(
        loaded,
        budget=budget,
        seed=seed,
        goal=goal,
        predicted=predicted,
        position=position,
        prefix=prefix,
    )
    print(found)
    if output:
        print(f"Wrote {found.save(output)}")
    if found:
        _shrink_and_explain(loaded, found[0])


def _shrink_and_explain(model: "Model", failure: "Failure") -> None:
    small = interp.shrink(model, failure)
    print(f"\nThe worst shrinks to {small.text}")
    try:
        print(interp.explain_failure(model, small))
    except InterpError as error:
        print(f"It has no explanation by path. {error}")


def verify(
    model: ModelName,
    max_len: Annotated[
        int | None, Option(help="For free strings, the tokens after the prefix. Default: 5.")
    ] = None,
    greedy: Greedy = False,
    output: Annotated[
        Path | None, output_option("Save example failures, as .jsonl or .csv.")
    ] = None,
    resume: Annotated[Path | None, Option(help="A file that keeps the progress.")] = None,
    max_hours: Annotated[float, Option(help="Refuse a run that would take longer.")] = 1.0,
    task: TaskName = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Run every prompt, or every string up to a length, and count the failures exactly."""
    if output:
        require_writable(output, *FAILURE_SUFFIXES, inputs=[model, config, resume])
    if resume:
        require_writable(resume, inputs=[model, config])
    loaded = read_model(model, read_task(task), config, shape, device)
    own_task = interp.record_of(loaded).task
    if max_len is None and own_task is not None and own_task.alphabet:
        max_len = DEFAULT_MAX_LEN
    proof = interp.verify(
        loaded, max_len=max_len, greedy=greedy, resume=resume, max_hours=max_hours
    )
    print(proof)
    if output:
        print(f"Wrote {proof.examples.save(output)}")
