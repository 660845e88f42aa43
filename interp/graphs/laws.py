"""The depth law and the size law, as experiments."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from interp.errors import UnsupportedError
from interp.graphs.depth import state_hooks
from interp.graphs.probes import search_task_for
from interp.graphs.routes import vertex_logits
from interp.legacy.evaluation import spread_lookaheads, with_interval
from interp.legacy.hooks import editing
from interp.legacy.inputs import as_tokens
from interp.legacy.running import at_answers, inspecting, rows_per_chunk, run_cached
from interp.legacy.scoring import answer_margin, score
from interp.models.loading import load_model
from interp.models.pair.hand_set import GOAL, REACHED_BY, HandSetDepthLaw
from interp.models.pair.model import PairModel, by_name
from interp.models.pair.start import find_slots
from interp.models.transformer.versions import Model
from interp.results import Curves, Labelled
from interp.tasks.base import Task
from interp.tasks.search.question import Question
from interp.tasks.search.task import SearchTask

Models = Sequence[str] | Mapping[str, Model]
"""Names or paths for `load_model`, or models by the label that they should have."""


def _named(models: Models) -> Mapping[str, Model]:
    return models if isinstance(models, Mapping) else {name: load_model(name) for name in models}


def depth_law(
    models: Models = ("pair-state-2", "pair-state-3", "pair-state-4"),
    *,
    vertices: int = 41,
    size: int = 100,
    seed: int = 0,
) -> Curves:
    """Accuracy by lookahead on the test sets. The law says that L layers reach lookahead 2^L.

    >>> import interp
    >>> depth_law({"two": interp.HandSetDepthLaw(2)}, vertices=13, size=20)["two"].tolist()
    [1.0, 1.0, 1.0, 1.0, 0.0, 0.0]
    """
    task, rows = SearchTask(vertices), []
    for name, model in _named(models).items():
        if not isinstance(model, PairModel):
            raise UnsupportedError(f"The depth law is about pair models, and {name} is not one.")
        for lookahead in spread_lookaheads(task):
            test = search_task_for(model, task.test_set(lookahead))
            right = score(model, test, test.sample(size, seed + lookahead).toks).right
            row = {"model": name, "lookahead": lookahead, "limit": 2 ** model.depth(vertices)}
            rows.append(row | with_interval(right))
    return Curves("Accuracy by lookahead", pd.DataFrame(rows), "lookahead", "accuracy", "model")


def accuracy_by_depth(
    model: Model, task: Task | str | None = None, *, size: int = 40, seed: int = 0
) -> Labelled:
    """`[layers run, lookahead]`: the accuracy of a pair model's read-out if it stopped early."""
    task = search_task_for(model, task)
    if not isinstance(model, PairModel):
        raise UnsupportedError("This tool is for pair models. For a Transformer, see path_merging.")
    hooks, lookaheads = state_hooks(model.depth(task.vertices)), spread_lookaheads(task)
    right = torch.zeros(len(hooks), len(lookaheads))
    for column, lookahead in enumerate(lookaheads):
        toks = task.test_set(lookahead).sample(size, seed + lookahead).toks
        for chunk in as_tokens(model, toks).split(rows_per_chunk(model, toks)):
            slots, answers = find_slots(chunk), task.answers(chunk)
            for row, state in enumerate(run_cached(model, chunk, hooks)[1].values()):
                with inspecting(model):
                    logits = by_name(model.read_out(state[answers.rows, slots.current]), slots)
                right[row, column] += int(
                    (answer_margin(at_answers(logits, answers), answers.valid) > 0).sum()
                )
    axes: dict[str, Any] = {"layers": range(len(hooks)), "lookahead": lookaheads}
    return Labelled("Accuracy of the read-out", right / size, axes)


def size_law(
    models: Models = ("looped-sum", "or-join", "propagator"),
    *,
    sizes: Sequence[int] = (25, 49, 85, 125),
    size: int = 60,
    seed: int = 0,
) -> Curves:
    """Accuracy by graph size, on `size` test questions spread over all lookaheads."""
    rows = []
    for name, model in _named(models).items():
        for vertices in sizes:
            task = search_task_for(model, SearchTask(vertices, test=True))
            right = score(model, task, task.sample(size, seed).toks).right
            rows.append({"model": name, "vertices": vertices} | with_interval(right))
    return Curves("Accuracy by graph size", pd.DataFrame(rows), "vertices", "accuracy", "model")


def margin_law(sizes: Sequence[int] = (16, 32, 64, 128, 256, 512)) -> Curves:
    """The margin that a summed join needs between a true witness and each false one, beside log n.

    Every zero that the hand-set layer multiplies is raised to exp(−margin / 2), so a middle vertex
    that is false on both sides weighs exp(−margin). Bisection finds the least margin at which the
    wrong children of a star stay below the read-out's threshold.
    """
    model, rows = HandSetDepthLaw(1), []

    def leak(margin: float, z: Tensor) -> Tensor:
        floor = torch.zeros(z.shape[-1]).index_fill(
            0, torch.tensor([GOAL, REACHED_BY]), math.exp(-margin / 2)
        )
        return z.maximum(floor)

    for n in sizes:
        star, low, high = Question([(1, leaf) for leaf in range(2, n + 1)], 1, 2), 0.0, 30.0
        while high - low > 0.01:
            with editing(model, {"hook_start": partial(leak, margin := (low + high) / 2)}):
                decided = vertex_logits(model, star)[3] < 0
            low, high = (low, margin) if decided else (margin, high)
        rows += [("needed", n, high), ("log n", n, math.log(n))]
    frame = pd.DataFrame(rows, columns=["curve", "vertices", "margin"])
    return Curves(
        "Margin needed by a summed join", frame, "vertices", "margin", "curve", log_x=True
    )
