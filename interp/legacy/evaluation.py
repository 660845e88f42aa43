"""`evaluate` and `predictions`: what a model answers, and how often it is right."""

from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.legacy.inputs import as_batch
from interp.legacy.records import on_task
from interp.models.transformer.versions import Model
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.search.task import SearchTask

MOST_LOOKAHEADS = 24


def with_interval(right: Bool[Tensor, " answer"]) -> dict[str, float]:
    """An accuracy with its 95% Wilson interval, which stays honest at 0% and 100%."""
    n, share, z2 = len(right), float(right.double().mean()), 1.96**2
    centre = (share + z2 / (2 * n)) / (1 + z2 / n)
    half = (z2 * (share * (1 - share) + z2 / (4 * n)) / n) ** 0.5 / (1 + z2 / n)
    return {"accuracy": share, "low": max(0, centre - half), "high": min(1, centre + half), "n": n}


def spread_lookaheads(task: SearchTask) -> list[int]:
    """The lookaheads that a task's test sets cover, thinned evenly if there are many."""
    if task.lookahead is not None:
        return [task.lookahead]
    deepest = task.possible_lookaheads[-1] if task.max_lookahead is None else task.max_lookahead
    count = max(1, min(MOST_LOOKAHEADS, deepest))
    return torch.linspace(min(1, deepest), deepest, count).round().long().tolist()


def task_inputs(model: Model, task: Task, inputs: Any, labelled: bool = True) -> Batch:
    """A user's inputs of any lengths, read by the task and known to fit the model. On the CPU.

    Unless they are only beginnings, they must also be `labelled` by the task.
    """
    with on_task(model, task):
        batch = as_batch(
            model, task.dataset(inputs) if isinstance(task, SearchTask) else inputs
        ).to("cpu")
    for chunk in batch.chunks():
        task.check(chunk.toks)
        if labelled:
            task.require_labels(chunk.toks)
    return batch
