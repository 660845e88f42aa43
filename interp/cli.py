"""The `interp` command. Each subcommand is a thin call of the API, which is imported on demand."""

import ast
import inspect
import json
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import interp
from interp.errors import InputError, InterpError
from interp.files import require_writable, write_atomically

app = typer.Typer(
    help="Explain small algorithmic models, and find where they break.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelName = Annotated[str, Argument(help="A shipped name, or a .safetensors, .pt or .json file.")]
TaskName = Annotated[
    str | None, Option(help="first-unique, search, or FILE.py:CLASS. Default: the model's own.")
]
Vertices = Annotated[int | None, Option(help="The size of search questions.")]
Config = Annotated[
    str | None,
    Option(
        help="A .pt file's config: a JSON file, or JSON text. It states that the fields it does "
        "not name are TransformerLens's defaults, so '{}' states them all."
    ),
]
Shape = Annotated[
    list[str] | None, Option(help="One field of that config, as act_fn=gelu. It states the same.")
]
Device = Annotated[str, Option(help="cpu, cuda or mps.")]
Seed = Annotated[int, Option()]


def _output(help: str) -> Any:
    return Option("--output", "-o", help=help)


def _settings(pairs: list[str] | None, function: Any) -> dict[str, Any]:
    """Keyword arguments for `function`, other than its named ones."""
    settings = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"Expected NAME=VALUE, got {pair!r}.")
        if name in inspect.signature(function).parameters:
            raise InputError(f"Unknown setting {name!r}. See --help for the options.")
        try:
            settings[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            settings[name] = {"true": True, "false": False, "null": None}.get(value, value)
    return settings


def _task(name: str | None, vertices: int | None = None) -> Any:
    if name and ".py:" in name:
        file, _, wanted = name.rpartition(":")
        if not Path(file).is_file() or wanted not in (defined := runpy.run_path(file)):
            raise InputError(f"There is no class {wanted} in a file {file}.")
        if not callable(defined[wanted]):
            raise InputError(f"{wanted} in {file} is not a class.")
        return defined[wanted]()
    return interp.get_task(name or "search", vertices=vertices) if vertices is not None else name


def _load(model: str, task: Any, config: str | None, shape: list[str] | None, device: str) -> Any:
    stated: Any = config
    if config is not None and config.lstrip().startswith("{"):
        try:
            stated = json.loads(config)
        except json.JSONDecodeError as error:
            raise InputError(f"--config is not JSON: {error}.") from error
    fields = _settings(shape, interp.load_model)
    return interp.load_model(model, task=task, config=stated, device=device, **fields)


def _check_output(path: Path | None, suffixes: tuple[str, ...], *inputs: Path | str | None) -> None:
    if path is not None:
        require_writable(path, *suffixes, inputs=inputs)


@app.command()
def report(
    model: ModelName,
    output: Annotated[Path, _output("The page to write.")] = Path("report.html"),
    task: TaskName = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Write a self-contained page that explains a model."""
    _check_output(output, (), model, config)
    loaded = _load(model, _task(task), config, shape, device)
    print(f"Wrote {interp.report(loaded, output, title=Path(model).name)}")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A shipped model's name, or a task as FILE.py:CLASS.")],
    output: Annotated[
        Path | None, _output("Default: model.safetensors in the run's folder.")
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
    folder = run_dir or Path("runs") / f"{recipe.rpartition(':')[2]}-{seed}"
    _check_output(output, (".safetensors",))
    in_folder = output and output.expanduser().resolve().parent == folder.expanduser().resolve()
    if output and in_folder and (output.stem == "progress" or output.match("step-*")):
        raise InputError(f"The output {output} would replace one of the run's own files.")
    model = interp.train(
        _task(recipe), seed, device=device, run_dir=folder, **_settings(changes, interp.train)
    )
    accuracy = interp.record_of(model).training["validation_accuracy"]
    path = interp.save_model(model, output or folder / "model.safetensors")
    print(f"Validation accuracy {accuracy:.2%}. Wrote {path}")


@app.command()
def evaluate(
    model: ModelName,
    output: Annotated[Path | None, _output("Also write the plot, as .html.")] = None,
    size: Annotated[int, Option(help="Inputs to draw. Each lookahead gets a tenth.")] = 1000,
    seed: Seed = 42,
    task: TaskName = None,
    vertices: Vertices = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Print accuracy by position or lookahead, with 95% intervals."""
    _check_output(output, (".html",), model, config)
    result = interp.evaluate(
        _load(model, _task(task, vertices), config, shape, device), size=size, seed=seed
    )
    print(result)
    if output:
        print(f"Wrote {write_atomically(output, result.plot().to_html())}")


@app.command()
def attack(
    model: ModelName,
    output: Annotated[Path | None, _output("Save the failures, as .jsonl or .csv.")] = None,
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
    _check_output(output, (".jsonl", ".csv"), model, config)
    loaded = _load(model, _task(task, vertices), config, shape, device)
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
        small = interp.shrink(loaded, None, found[0])
        print(f"\nThe worst shrinks to {small.text}")
        try:
            print(interp.explain_failure(loaded, None, small))
        except InterpError as error:
            print(f"It has no explanation by path. {error}")


@app.command()
def verify(
    model: ModelName,
    max_len: Annotated[int, Option(help="Tokens after the task's prefix.")] = 5,
    output: Annotated[Path | None, _output("Save example failures, as .jsonl or .csv.")] = None,
    resume: Annotated[Path | None, Option(help="A file that keeps the progress.")] = None,
    max_hours: Annotated[float, Option(help="Refuse a run that would take longer.")] = 1.0,
    task: TaskName = None,
    config: Config = None,
    shape: Shape = None,
    device: Device = "cpu",
) -> None:
    """Run every input up to a length, and count the failures exactly."""
    _check_output(output, (".jsonl", ".csv"), model, config, resume)
    _check_output(resume, (), model, config)
    loaded = _load(model, _task(task), config, shape, device)
    print(proof := interp.verify(loaded, max_len=max_len, resume=resume, max_hours=max_hours))
    if output:
        print(f"Wrote {proof.examples.save(output)}")


@app.command()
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
    if step.vertex not in question.children:
        verdict = f"is wrong: there is no edge to it from {question.current}"
    elif step.vertex == question.goal:
        verdict = "is the goal"
    else:
        verdict = f"{'leads' if step.right else 'does not lead'} to {question.goal}"
    print(f"{step.vertex} (probability {step.probability:.3f}), which {verdict}")
    if drive:
        print(interp.drive(loaded, question).summary())


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except InterpError as error:
        sys.exit(f"Error: {error}")
