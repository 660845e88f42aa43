"""The options that several commands share, and how their text is read."""

import ast
import inspect
import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, overload

from typer import Argument, Option
from typer.models import OptionInfo

import interp
from interp.errors import InputError

if TYPE_CHECKING:
    from interp.models.family import Model, TaskChoice
    from interp.tasks.base import Task

ModelName = Annotated[str, Argument(help="A shipped name, or a .safetensors, .pt or .json file.")]
TaskName = Annotated[
    str | None, Option(help="A built-in task's name, or FILE.py:CLASS. Default: the model's own.")
]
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
Greedy = Annotated[bool, Option(help="Judge the model's own completion of each prompt.")]
Seed = Annotated[int, Option()]

JSON_WORDS = {"true": True, "false": False, "null": None}


def output_option(help: str) -> OptionInfo:
    return Option("--output", "-o", help=help)


def read_settings(pairs: list[str] | None, function: Callable[..., object]) -> dict[str, Any]:
    """Keyword arguments for `function`, other than its named ones.

    >>> read_settings(["steps=500", "act_fn=gelu", "attn_only=true"], interp.train)
    {'steps': 500, 'act_fn': 'gelu', 'attn_only': True}
    """
    settings = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"Expected NAME=VALUE, got {pair!r}.")
        if name in inspect.signature(function).parameters:
            raise InputError(f"Unknown setting {name!r}. See --help for the options.")
        try:
            settings[name] = ast.literal_eval(value)
        except ValueError, SyntaxError:
            settings[name] = JSON_WORDS.get(value, value)
    return settings


def is_task_file(name: str) -> bool:
    """Whether it has the form FILE.py:CLASS."""
    return ".py:" in name


@overload
def read_task(name: str) -> "Task | str": ...
@overload
def read_task(name: None) -> None: ...
def read_task(name: str | None) -> "TaskChoice":
    """An instance of the user's class, for FILE.py:CLASS. Any other name is left to the API."""
    if name is None or not is_task_file(name):
        return name
    file, _, class_name = name.rpartition(":")
    defined = runpy.run_path(file) if Path(file).is_file() else {}
    if class_name not in defined:
        raise InputError(f"There is no class {class_name} in a file {file}.")
    if not callable(defined[class_name]):
        raise InputError(f"{class_name} in {file} is not a class.")
    return defined[class_name]()


def read_model(
    name: str, task: "TaskChoice", config: str | None, shape: list[str] | None, device: str
) -> "Model":
    """The model that a command's options describe."""
    stated = _read_config(config)
    fields = read_settings(shape, interp.load_model)
    return interp.load_model(name, task=task, config=stated, device=device, **fields)


def _read_config(config: str | None) -> dict[str, Any] | str | None:
    """JSON text is parsed here. The name of a file is left to `load_model`."""
    if config is None or not config.lstrip().startswith("{"):
        return config
    try:
        return json.loads(config)
    except json.JSONDecodeError as error:
        raise InputError(f"--config is not JSON: {error}.") from error
