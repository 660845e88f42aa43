"""The two tools that have one method for graph search, and another for everything else."""

from collections.abc import Hashable
from typing import cast

from interp.circuits.lens import logit_lens
from interp.errors import InputError
from interp.features.probing import probe_variable
from interp.features.readings import VariableChoice
from interp.graphs.depth import split_by_layer
from interp.graphs.probes import FACTS, probe_fact
from interp.graphs.questions import AnyQuestion
from interp.models.family import Model, TaskChoice, family_of
from interp.models.pair.family import PairFamily
from interp.models.requests import Positions, make_request
from interp.models.transformer.family import TransformerFamily
from interp.models.vocabulary import Tokens
from interp.results import Curves, Labelled
from interp.tasks.inputs import Inputs
from interp.tasks.search.task import SearchTask

PROBED_INPUTS = 1000
PROBED_QUESTIONS = 200


def probe(
    model: Model,
    variable: VariableChoice | None = None,
    task: TaskChoice = None,
    *,
    toks: Inputs | None = None,
    position: Positions | None = None,
    by: str = "layer",
    size: int | None = None,
    seed: int = 0,
) -> Labelled | Curves:
    """Find where a model holds a variable, by reading it from the activations with a linear map.

    That a variable can be read does not show that the model uses it. To test that, patch along
    the result's `.direction()`.

    >>> import interp
    >>> found = probe(interp.load_model("addition"), "carry", position=11, size=300)
    >>> bool(found["held out"][2] > 0.9 > found["embedding alone"][2])
    True

    Args:
        model: Any model.
        variable: One of `task.variables`, or a function of token ids `[batch, pos]` that gives a
            value for each token or input. Floats are quantities, and others are categories. For
            graph search also a fact about vertices: "reaches-goal", "reachable", "goal-distance"
            or "distance". The first is the default there.
        task: Gives the inputs and the variables. Default: the model's own.
        toks: Your own inputs, of which half are held out.
        position: Where the variable is taken and read. Default: wherever the task asks, together.
        by: "layer" reads the stream after each. "head" reads each head's output. "position" reads
            the stream at every position, for the value at `position`, or with none for its own.
        size: The probe is fitted on so many inputs, and scored on as many others. Default: 1,000,
            or 200 for a fact about vertices.
        seed: The same seed draws the same inputs and the same shuffle.

    Returns:
        The score after 0, 1, … layers on "held out" inputs, beside "shuffled labels" and the
        "embedding alone". A fact about vertices gives curves of the first two, and no direction.
    """
    family = family_of(model, task)
    own = [*family.task.variables] if family.task else []
    if variable is None:
        if not isinstance(family.task, SearchTask):
            raise InputError(f"Name a variable to probe for, or give a function. Known: {own}.")
        variable = FACTS[0]
    is_about_vertices = isinstance(variable, str) and variable in FACTS and variable not in own
    if not is_about_vertices:
        size = PROBED_INPUTS if size is None else size
        return probe_variable(family, variable, toks, position, by, size, seed)
    if toks is not None or position is not None or by != "layer":
        raise InputError(f"{variable} is about vertices, so it takes no toks, position or by.")
    return probe_fact(family, str(variable), PROBED_QUESTIONS if size is None else size, seed)


def logit_by_layer(
    model: Model,
    toks: Inputs | AnyQuestion,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    *,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> Labelled:
    """See at which layer a model arrives at its answer.

    For a Transformer this is the logit lens: its own final norm and unembedding, applied to the
    stream after 0, 1, … layers. For a pair model it is what the start, each join and each MLP add
    to one logit, with the final norm's scale held fixed.

    >>> import interp
    >>> logit_by_layer(interp.load_model("first-unique"), "?abac", position=-1).values.shape
    torch.Size([3, 1, 11])
    >>> split = logit_by_layer(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> split["mlp1"].item(), split.values.sum().item()
    (2.0, 1.5)

    Args:
        model: A Transformer or a pair model.
        toks: The inputs, or for a pair model one question.
        target: The logit to follow. Default: all, or for a pair model the best right answer's.
        versus: A logit to subtract from the target's.
        position: For a Transformer, one position, or one for each input.
        task: Reads text. Default: the model's own.

    Returns:
        `values[layers, batch, position, output]`, without the axes that were fixed. For a pair
        model, `values[term]`, for "start", "join0", "mlp0", "join1" and so on, and "constant".
    """
    family = family_of(model, task)
    if isinstance(family, PairFamily):
        if position not in (None, -1):
            raise InputError(f"A {family.name} answers at the last position only, got {position}.")
        return split_by_layer(family, toks, cast(Hashable, target), cast(Hashable, versus))
    family = TransformerFamily.of(model, task)
    return logit_lens(family, make_request(family, family.read(toks), target, versus, position))
