"""Linear probes on a search model's states, scored on questions that they were not fitted to."""

from typing import NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Int
from sklearn.metrics import r2_score, roc_auc_score
from torch import Tensor

from interp.errors import InputError, require_count, unknown
from interp.graphs.depth import state_hooks
from interp.legacy.inputs import as_tokens
from interp.legacy.records import task_for
from interp.legacy.running import rows_per_chunk, run_cached
from interp.models.pair.model import PairModel
from interp.models.pair.start import find_slots
from interp.models.transformer.versions import Model
from interp.results import Curves
from interp.tasks.base import Task
from interp.tasks.search.layout import QUERY, size_of
from interp.tasks.search.oracle import FAR, distance_matrix
from interp.tasks.search.task import SearchTask

FACTS = ("reaches-goal", "goal-distance", "reachable", "distance")
PER_QUESTION = 200
"""Pairs sampled from each question."""


def search_task_for(model: Model, task: Task | str | None) -> SearchTask:
    if not isinstance(task := task_for(model, task), SearchTask):
        raise InputError(f"This tool is for graph search, not {task.name}.")
    return task


class Samples(NamedTuple):
    """States [layers + 1, sample, d] and their distances [sample, column], or −1 for no fact."""

    states: Tensor
    distances: Tensor

    def guesses(self, fitted_on: "Samples", labels: Tensor) -> Tensor:
        """Ridge regression for each layer and column, from `fitted_on` and its labels to these."""
        known, own = (
            F.pad(F.layer_norm(x.states, x.states.shape[-1:]), (0, 1), value=1)
            for x in (fitted_on, self)
        )
        columns, ridge = [], 0.01 * torch.eye(known.shape[-1]).double()
        for has, label in zip((fitted_on.distances >= 0).T, labels.T, strict=True):
            x = known[:, has]
            columns.append(
                torch.linalg.solve(
                    (x.mT @ x).double() + ridge, (x.mT @ label[has].float()).double()
                )
            )
        return own @ torch.stack(columns, -1).float()


def collect(
    model: Model, toks: Int[Tensor, "batch pos"], to_goal: bool, back: bool = False
) -> Samples:
    """A pair model is read at (current, v) for facts about the goal, and otherwise at (u, v).

    A Transformer is read at each name token u, with one column for every v. With `back`, columns
    for the distances from v to u follow.
    """
    size, generator, parts = size_of(toks.shape[1]), torch.Generator().manual_seed(0), []
    if isinstance(model, PairModel):
        hooks = state_hooks(model.depth(size))
    else:
        hooks = [
            "blocks.0.hook_resid_pre",
            *(f"blocks.{i}.hook_resid_post" for i in range(model.cfg.n_layers)),
        ]
    for chunk in toks.split(rows_per_chunk(model, toks)):
        cache = run_cached(model, as_tokens(model, chunk), hooks)[1]
        far, slots = distance_matrix(chunk), find_slots(chunk)
        goal = chunk.roll(-2, 1)[chunk == size + QUERY]
        if not isinstance(model, PairModel):
            row, position = at = (chunk <= size).nonzero(as_tuple=True)
            u, others = chunk[row, position], torch.zeros_like(far[:, 0], dtype=torch.bool)
            others = others.scatter_(1, slots.names, slots.present)[row].scatter_(
                1, u[:, None], False
            )
            ways = [x[row, u].where(others, -1) for x in (far, far.mT)[: 1 + back]]
            distances = far[row, u, goal[row], None] if to_goal else torch.cat(ways, 1)
        elif to_goal:
            row, v = slots.present.nonzero(as_tuple=True)
            at, distances = (
                (row, slots.current[row], v),
                far[row, slots.names[row, v], goal[row], None],
            )
        else:
            pairs = (
                slots.present[:, :, None]
                & slots.present[:, None]
                & ~torch.eye(slots.names.shape[1], dtype=torch.bool)
            )
            pairs &= (
                torch.rand(pairs.shape, generator=generator) * pairs.sum((1, 2), keepdim=True)
                < PER_QUESTION
            )
            row, u, v = at = pairs.nonzero(as_tuple=True)
            distances = far[row, slots.names[row, u], slots.names[row, v], None]
        parts.append((torch.stack([cache[hook][at].float().cpu() for hook in hooks]), distances))
    return Samples(torch.cat([x for x, _ in parts], 1), torch.cat([x for _, x in parts]))


def probe(
    model: Model,
    fact: str = "reaches-goal",
    task: Task | str | None = None,
    *,
    size: int = 200,
    seed: int = 0,
) -> Curves:
    """How well a linear map reads a fact from the state after each layer, beside shuffled labels.

    >>> import interp
    >>> curves = probe(interp.load_model("propagator"), "reaches-goal", size=40)
    >>> bool(curves["held out"][1] > 0.9 > curves["shuffled labels"][1])
    True

    `reaches-goal` and `reachable` are scored by AUC. `goal-distance` and `distance` are scored by
    R², where there is a path. The probe is fitted on `size` questions and scored on as many others.
    """
    task = search_task_for(model, task)
    require_count("size", size, least=10)
    if fact not in FACTS:
        raise unknown("fact", fact, FACTS)
    halves = [
        collect(model, toks, "goal" in fact)
        for toks in task.sample(2 * size, seed).toks.split(size)
    ]
    is_distance = "distance" in fact
    if is_distance:
        halves = [x._replace(distances=x.distances.where(x.distances < FAR, -1)) for x in halves]
    fit, held = halves
    real = [x.distances if is_distance else x.distances < FAR for x in halves]
    shuffled, generator = [labels.clone() for labels in real], torch.Generator().manual_seed(seed)
    for labels, half in zip(shuffled, halves, strict=True):
        known = labels[half.distances >= 0]
        labels[half.distances >= 0] = known[torch.randperm(len(known), generator=generator)]
    measure, name = (r2_score, "R²") if is_distance else (roc_auc_score, "AUC")
    rows = [
        (series, layers, measure(truth[held.distances >= 0], guess[held.distances >= 0]))
        for series, (given, truth) in (("held out", real), ("shuffled labels", shuffled))
        for layers, guess in enumerate(held.guesses(fit, given))
    ]
    frame = pd.DataFrame(rows, columns=["probe", "layers", name])
    return Curves(f"Linear probe for {fact}", frame, "layers", name, "probe")
