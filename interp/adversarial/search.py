"""`find_adversarial`: look for the inputs on which a model is most wrong."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from interp.adversarial.evolution import Population
from interp.adversarial.failures import Failure, Failures, judge_each
from interp.adversarial.goals import Constraint, make_goal
from interp.adversarial.starts import overloading
from interp.errors import TooLargeError, require_count
from interp.models.batching import RUNS_PER_INPUT, require_rows_alike
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.scoring import task_inputs
from interp.tasks.inputs import Inputs

MAX_BUDGET = 10**7
EXPLORE = 0.1
"""The share of the budget that goes on random inputs."""
BUDGET_PER_RERUN = 20
"""One input in this many is kept back, to run the results again as they are reported."""
RERUNS_PER_PROBE = 8
"""`overload` runs an eighth as many inputs as that, to find which tokens the head serves."""
HOOK_TEST_INPUTS = 2
"""How many inputs are used to test that the user's hooks treat all rows alike."""


class _Overheads(NamedTuple):
    """The inputs that are run outside the evolution itself, and that count against the budget."""

    reruns: int
    probes: int
    hook_tests: int


def find_adversarial(
    model: Model,
    task: TaskChoice = None,
    *,
    budget: int = 20_000,
    seed: int = 0,
    goal: str = "any",
    predicted: str | int | None = None,
    position: int | None = None,
    prefix: Inputs | None = None,
    constraint: Constraint | None = None,
    start: Inputs | None = None,
    overload: str | None = None,
) -> Failures:
    """Find inputs on which a model is badly wrong, however rare they are in random data.

    It starts from random inputs, and breeds those that come closest to failing through the task's
    own edits. Every failure reported has been run on the model itself.

    >>> import interp
    >>> found = find_adversarial(interp.load_model("first-unique"), budget=3000)
    >>> found[0].margin < 0 and found[0].predicted != found[0].expected
    True

    Args:
        model: Any model.
        task: Gives the inputs, their edits and the answers. Default: the model's own.
        budget: The most inputs to run the model on. A twentieth of it runs the results again as
            they are reported, without their tails, so there are at most that many.
        seed: The same seed finds the same failures.
        goal: "any" wrong answer, or a "confusion": one real answer in place of another, where
            neither is the task's `no_answer`.
        predicted: The wrong answer that is wanted, as text or as an id.
        position: Where it is to be given.
        prefix: What every input is to begin with.
        constraint: A function of one input's tokens, which says whether that input is allowed.
        start: Inputs, or beginnings of them, to start from beside the random ones.
        overload: A head, such as "1.2". The search also starts from inputs crowded with the
            tokens that it serves.

    Returns:
        The distinct failures, worst first. `.capped` says whether more were met, and if there are
        none, `.closest` is the nearest call.
    """
    family = family_of(model, task)
    task = family.require_task()
    require_count("budget", budget, least=2)
    require_count("seed", seed, least=0)
    if budget > MAX_BUDGET:
        raise TooLargeError(f"budget={budget:,} is past the limit of {MAX_BUDGET:,}.")
    wanted = make_goal(task, goal, predicted, position, prefix, constraint)
    overheads = _overheads(family, budget, is_guided=overload is not None)
    require_count("budget", budget, least=sum(overheads) + 1)
    require_rows_alike(family, task.sample(HOOK_TEST_INPUTS).toks)

    generator = torch.Generator().manual_seed(seed)
    population = Population(family, wanted, budget - sum(overheads), generator)
    n_random = int(EXPLORE * budget)
    if overload is not None:
        population.try_out(overloading(family, overload, overheads.probes, n_random + 1, generator))
    if start is not None:
        for chunk in task_inputs(family, task, start, labelled=False).chunks():
            population.try_beginnings(chunk.toks)
    population.explore(n_random)
    population.evolve()
    return _results(population, overheads)


def _overheads(family: Family, budget: int, is_guided: bool) -> _Overheads:
    reruns = max(1, budget // BUDGET_PER_RERUN)
    return _Overheads(
        reruns=reruns,
        probes=reruns // RERUNS_PER_PROBE + 1 if is_guided else 0,
        hook_tests=RUNS_PER_INPUT * HOOK_TEST_INPUTS if family.hooks.users_places else 0,
    )


def _results(population: Population, overheads: _Overheads) -> Failures:
    """The population's best, run again as they are to be reported."""
    inputs, capped = population.distinct(most=overheads.reruns)
    calls = judge_each(population.family, population.goal, inputs)
    calls.sort(key=lambda call: call.margin)
    failures: dict[Hashable, Failure] = {}
    for call in calls:
        if call.margin <= 0:
            failures.setdefault(population.task.identity(call.toks[0]), call)
    return Failures(
        failures=tuple(failures.values()),
        evaluations=overheads.probes + overheads.hook_tests + population.spent + len(inputs),
        closest=None if failures else calls[0],
        capped=capped,
    )
