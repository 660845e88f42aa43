"""Every public function and result explains itself, and all spell their arguments alike."""

import dataclasses
import inspect
import re

import pytest

import interp
from interp.results import Labelled, Result

PUBLIC = {name: getattr(interp, name) for name in interp.__all__}
FUNCTIONS = {name: x for name, x in PUBLIC.items() if inspect.isfunction(x)}
CLASSES = {name: x for name, x in PUBLIC.items() if inspect.isclass(x)}
READ_THE_RECORD = ("record_of", "loss_curves")
"""They run no model, so a task would mean nothing to them."""


def subclasses(base):
    return {each for child in base.__subclasses__() for each in {child, *subclasses(child)}}


RESULTS = {x.__name__: x for x in subclasses(Result) if x.__module__.startswith("interp.")}


def each_of(things):
    return pytest.mark.parametrize("name", sorted(things))


def described(documented, heading):
    """The names that have an entry under a heading of the docstring."""
    text = inspect.cleandoc(documented.__doc__ or "")
    section = re.search(rf"^{heading}:\n((?: {{4}}.*\n?)+)", text, re.MULTILINE)
    return set(re.findall(r"^ {4}\**(\w+): \S", section[1], re.MULTILINE)) if section else set()


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self"}


@each_of(FUNCTIONS)
def test_a_function_gives_its_arguments_its_result_and_an_example(name):
    function = FUNCTIONS[name]
    assert described(function, "Args") == parameters(function)
    assert "Returns:" in function.__doc__ and ">>> " in function.__doc__


@each_of(CLASSES.keys() - RESULTS.keys() - {"InterpError"})
def test_a_class_gives_its_arguments_and_an_example(name):
    kind = CLASSES[name]
    assert parameters(kind) <= described(kind, "Args") | described(kind, "Attributes")
    assert ">>> " in kind.__doc__


@each_of(RESULTS)
def test_a_result_gives_its_fields_an_example_and_the_options_of_its_plot(name):
    kind = RESULTS[name]
    fields = {x.name for x in dataclasses.fields(kind) if x.name in kind.__annotations__}
    assert {x for x in fields if not x.startswith("_")} <= described(kind, "Attributes")
    assert ">>> " in kind.__doc__
    assert kind.plot is not Result.plot and kind.plot.__doc__
    assert described(kind.plot, "Args") == parameters(kind.plot)
    assert issubclass(kind, Labelled) or "args" not in parameters(kind.plot)


@each_of(FUNCTIONS)
def test_arguments_have_one_name(name):
    names = parameters(FUNCTIONS[name])
    assert "inputs" not in names and ("data" not in names or name == "evaluate")
    assert "task" in names or "model" not in names or name in READ_THE_RECORD
