"""The depth law and the size law, as experiments."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.graphs.questions import Posed, search_task_of
from interp.graphs.routes import logits_by_slot
from interp.models.evaluation import with_interval
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.loading import load_model
from interp.models.pair.family import PairFamily
from interp.models.pair.hand_set import GOAL, N_CHANNELS, REACHED_BY, HandSetDepthLaw
from interp.models.pair.model import by_name
from interp.models.pair.sites import START, state_sites
from interp.models.pair.start import find_slots
from interp.models.scoring import answer_margin, at_answers, score
from interp.results import Axes, Curves, Labelled
from interp.tasks.search.question import Question
from interp.tasks.search.task import SearchTask

Models = Sequence[str] | Mapping[str, Model]
"""Names or paths for `load_model`, or models by the label that they should have."""

AMPLE_MARGIN = 30.0
"""Enough for the largest graph."""
MARGIN_PRECISION = 0.01

# The vertices of `margin_law`'s star
CENTRE = 1
RIGHT_LEAF = 2
WRONG_LEAF = 3


def _by_label(models: Models) -> Mapping[str, Model]:
    if isinstance(models, Mapping):
        return models
    return {name: load_model(name) for name in models}


def _accuracy(family: Family, task: SearchTask, size: int, seed: int) -> dict[str, float]:
    """On fresh questions, with its interval."""
    toks = task.sample(size, seed).toks
    return with_interval(score(family, task, toks).right)


def depth_law(
    models: Models = ("pair-state-2", "pair-state-3", "pair-state-4"),
    *,
    vertices: int = 41,
    size: int = 100,
    seed: int = 0,
) -> Curves:
    """Test the depth law, which says that a pair model with L layers reaches lookahead 2^L.

    >>> import interp
    >>> depth_law({"two": interp.HandSetDepthLaw(2)}, vertices=13, size=20)["two"].tolist()
    [1.0, 1.0, 1.0, 1.0, 0.0, 0.0]

    Args:
        models: Pair models: names or paths for `load_model`, or a dict of models by label.
        vertices: The size V of the questions.
        size: How many test questions at each lookahead.
        seed: The same seed draws the same questions.

    Returns:
        Each model's accuracy by lookahead, with 95% intervals. The column `limit` holds 2^L.
    """
    task = SearchTask(vertices)
    rows = []
    for name, model in _by_label(models).items():
        if not PairFamily.accepts(model):
            raise UnsupportedError(f"The depth law is about pair models, and {name} is not one.")
        family = PairFamily.of(model, task)
        limit = 2 ** family.model.depth(vertices)
        for lookahead in task.tested_lookaheads():
            accuracy = _accuracy(family, task.test_set(lookahead), size, seed + lookahead)
            rows.append({"model": name, "lookahead": lookahead, "limit": limit, **accuracy})
    frame = pd.DataFrame(rows)
    return Curves("Accuracy by lookahead", frame, x="lookahead", y="accuracy", series="model")


def accuracy_by_depth(
    model: Model, task: TaskChoice = None, *, size: int = 40, seed: int = 0
) -> Labelled:
    """See how far ahead a pair model has looked after each layer, by stopping it there.

    >>> import interp
    >>> task = interp.get_task("search", vertices=13)
    >>> accuracy_by_depth(interp.HandSetDepthLaw(2), task, size=5).at(layers=2).tolist()
    [1.0, 1.0, 1.0, 1.0, 0.0, 0.0]

    Args:
        model: A pair model.
        task: The search task whose test sets are asked. Default: the model's own.
        size: How many questions at each lookahead.
        seed: The same seed draws the same questions.

    Returns:
        `values[layers, lookahead]`: the accuracy of the read-out after that many layers.
    """
    family = family_of(model, task)
    task = search_task_of(family)
    if not isinstance(family, PairFamily):
        raise UnsupportedError("This tool is for pair models. For a Transformer, see path_merging.")
    layers = range(family.model.depth(task.vertices) + 1)
    lookaheads = task.tested_lookaheads()
    right = torch.zeros(len(layers), len(lookaheads))
    for column, lookahead in enumerate(lookaheads):
        toks = task.test_set(lookahead).sample(size, seed + lookahead).toks.to(family.device)
        for chunk in toks.split(family.rows_per_chunk(toks)):
            right[:, column] += _right_by_depth(family, task, chunk)
    axes: Axes = {"layers": layers, "lookahead": lookaheads}
    return Labelled("Accuracy of the read-out", right / size, axes)


def _right_by_depth(
    family: PairFamily, task: SearchTask, toks: Int[Tensor, "batch pos"]
) -> Int[Tensor, " layers"]:
    """How many of the questions the read-out gets right after 0, 1, … layers."""
    slots = find_slots(toks)
    answers = task.answers(toks)
    sites = state_sites(family.model.depth(slots.size))
    states = family.activations(toks, sites)
    counts = []
    with family.inspecting():
        for site in sites:
            current_row = states[site][answers.rows, slots.current]  # [batch, v, channel]
            logits = by_name(family.model.read_out(current_row), slots)
            answered = at_answers(logits[:, None], answers, toks.shape[1])
            is_right = answer_margin(answered, answers.valid) > 0
            counts.append(int(is_right.sum()))
    return torch.tensor(counts)


def size_law(
    models: Models = ("looped-sum", "or-join", "propagator"),
    *,
    sizes: Sequence[int] = (25, 49, 85, 125),
    size: int = 60,
    seed: int = 0,
) -> Curves:
    """See which models keep their accuracy on graphs larger than those that they were trained on.

    >>> size_law(["propagator"], sizes=[25, 85], size=8)["propagator"].tolist()
    [1.0, 1.0]

    Args:
        models: Names or paths for `load_model`, or a dict of models by label.
        sizes: The sizes V of the questions.
        size: How many test questions at each of those, spread over all lookaheads.
        seed: The same seed draws the same questions.

    Returns:
        Each model's accuracy by graph size, with 95% intervals.
    """
    rows = []
    for name, model in _by_label(models).items():
        for vertices in sizes:
            task = SearchTask(vertices, test=True)
            accuracy = _accuracy(family_of(model, task), task, size, seed)
            rows.append({"model": name, "vertices": vertices, **accuracy})
    frame = pd.DataFrame(rows)
    return Curves("Accuracy by graph size", frame, x="vertices", y="accuracy", series="model")


def margin_law(sizes: Sequence[int] = (16, 32, 64, 128, 256, 512)) -> Curves:
    """See why a summed join fails on large graphs: many false middle vertices outweigh a true one.

    The margin is the log of how much more a true middle vertex weighs than a false one. Every zero
    that the hand-set layer multiplies is raised to exp(−margin / 2), so a middle vertex that is
    false on both sides weighs exp(−margin). Bisection finds the least margin at which the wrong
    children of a star stay below the read-out's threshold.

    >>> margin_law([16, 64])["needed"].round(1).tolist()
    [4.4, 5.4]

    Args:
        sizes: The numbers of vertices n.

    Returns:
        The margin that is "needed" at each n, compared with "log n".
    """
    family = PairFamily(HandSetDepthLaw(1))
    rows = []
    for n in sizes:
        edges = [(CENTRE, leaf) for leaf in range(CENTRE + 1, n + 1)]
        star = Posed.to(family, Question(edges, CENTRE, RIGHT_LEAF))
        rows.append({"curve": "needed", "vertices": n, "margin": _least_margin(family, star)})
        rows.append({"curve": "log n", "vertices": n, "margin": math.log(n)})
    frame = pd.DataFrame(rows, columns=["curve", "vertices", "margin"])
    title = "Margin needed by a summed join"
    return Curves(title, frame, x="vertices", y="margin", series="curve", log_x=True)


def _least_margin(family: PairFamily, star: Posed) -> float:
    too_small = 0.0
    enough = AMPLE_MARGIN
    while enough - too_small > MARGIN_PRECISION:
        margin = (too_small + enough) / 2
        if _rejects_wrong_leaf(family, star, margin):
            enough = margin
        else:
            too_small = margin
    return enough


def _rejects_wrong_leaf(family: PairFamily, star: Posed, margin: float) -> bool:
    floor = torch.zeros(N_CHANNELS)
    floor[[GOAL, REACHED_BY]] = math.exp(-margin / 2)
    with family.hooks.editing({START: lambda state: state.maximum(floor)}):
        logits = logits_by_slot(family, star)
    return bool(logits[star.slot(WRONG_LEAF)] < 0)
