"""`evaluate` and `predictions`: what a model answers, and how often it is right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.errors import InputError
from interp.limits import require_memory
from interp.models.batching import require_rows_alike
from interp.models.inputs import as_batch
from interp.models.records import on_task, task_for
from interp.models.running import rows_per_chunk
from interp.models.scoring import Scores, run_task, score
from interp.models.transformer.versions import Model
from interp.results import Labelled, Result, find_label
from interp.tasks.base import Dataset, Task
from interp.tasks.batch import Batch, Chunk
from interp.tasks.search.oracle import solve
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


def _test_sets(
    model: Model, task: SearchTask, lookaheads: Sequence[int] | None, size: int, seed: int
) -> dict[int | str, Tensor]:
    """Which questions are right, for each lookahead and for random graphs."""
    if lookaheads is None:
        lookaheads = [] if task.graphs == "random" else spread_lookaheads(task)
    groups: dict[int | str, Tensor] = {}
    for lookahead in lookaheads:
        subset = task.test_set(lookahead)
        sample = subset.sample(max(1, size // 10), seed + lookahead)
        groups[lookahead] = score(model, subset, sample.toks).right
    random_graphs = task.test_set(None)
    return groups | {
        "random": score(model, random_graphs, random_graphs.sample(size, seed).toks).right
    }


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Result):
    accuracy: float
    """The share of counted positions that are right."""
    loss: float
    sequence_accuracy: float
    size: int
    by: str
    groups: pd.DataFrame
    """Accuracy with its interval for each position, or each lookahead and random graphs."""

    def __getitem__(self, group: int | str) -> float:
        return float(
            self.groups["accuracy"].iloc[find_label(self.by, group, [*self.groups[self.by]])]
        )

    def summary(self) -> str:
        return (
            f"{self.accuracy:.2%} of answers right, and {self.sequence_accuracy:.2%} of "
            f"{self.size:,} inputs right throughout. Loss {self.loss:.4f}."
        )

    def to_frame(self) -> pd.DataFrame:
        return self.groups.copy()

    def preview(self) -> pd.DataFrame:
        return self.groups.head(MOST_LOOKAHEADS + 1)

    def measures(self) -> dict[str, float]:
        return {"answers right": self.accuracy, "inputs right throughout": self.sequence_accuracy}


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


def _chunks(model: Model, batch: Batch) -> Iterator[Chunk]:
    """The inputs of each length."""
    if batch.is_ragged or len(batch) > rows_per_chunk(model, batch.toks):
        require_rows_alike(model, next(batch.chunks()).toks)
    return batch.chunks()


def _score_each(model: Model, task: Task, batch: Batch) -> Scores:
    parts = []
    for chunk in _chunks(model, batch):
        scores = score(model, task, chunk.toks)
        parts.append(scores._replace(rows=torch.arange(len(batch))[chunk.rows][scores.rows]))
    return Scores(*map(torch.cat, zip(*parts, strict=True)))


def evaluate(
    model: Model,
    task: Task | str | None = None,
    *,
    data: Any = None,
    size: int = 1000,
    seed: int = 42,
    lookaheads: Sequence[int] | None = None,
) -> Evaluation:
    """Score a model on `size` fresh samples of a task, or on your own `data`.

    >>> import interp
    >>> evaluate(interp.load_model("first-unique")).accuracy > 0.999
    True

    A search task adds the benchmark's test sets: `size // 10` questions for each lookahead, and
    `size` random graphs.
    """
    task = task_for(model, task)
    if lookaheads is not None and (data is not None or not isinstance(task, SearchTask)):
        raise InputError("lookaheads chooses a search task's test sets, and does not go with data.")
    batch = (
        Batch.of(task.sample(size, seed).toks) if data is None else task_inputs(model, task, data)
    )
    toks, scores = batch.toks, _score_each(model, task, batch)
    if not len(scores.rows):
        raise InputError(f"No position of these inputs counts in {task.name}.")
    by, keys = "position", scores.positions
    if isinstance(task, SearchTask):
        by, keys = "lookahead", solve(toks).lookahead
    groups: dict[int | str, Tensor] = {}
    if isinstance(task, SearchTask) and data is None:
        groups = _test_sets(model, task, lookaheads, size, seed)
    else:
        groups = {key: scores.right[keys == key] for key in keys.unique().tolist()}
    return Evaluation(
        accuracy=float(scores.right.double().mean()),
        loss=abs(float(scores.loss.double().mean())),
        sequence_accuracy=1 - len(scores.rows[~scores.right].unique()) / len(toks),
        size=len(toks),
        by=by,
        groups=pd.DataFrame([{by: key, **with_interval(right)} for key, right in groups.items()]),
    )


@dataclass(frozen=True, repr=False, eq=False)
class Predictions(Labelled):
    """Probabilities `[batch, position, output]` at the positions that count in any input."""

    valid: Bool[Tensor, "batch position out"]
    str_toks: list[list[str]]


def predictions(model: Model, inputs: Any, task: Task | str | None = None) -> Predictions:
    """The model's probabilities beside the right answers."""
    task = task_for(model, task)
    batch = task_inputs(model, task, inputs)
    scored = torch.zeros_like(batch.toks, dtype=torch.bool)
    for chunk in batch.chunks():
        scored[chunk.rows, : chunk.length] = task.scored(chunk.toks)
    positions = scored.any(0).nonzero()[:, 0]
    shape = torch.Size((len(batch), len(positions), len(task.outputs)))
    require_memory("The predictions", 14 * shape.numel(), "Pass fewer.")
    values = torch.full(shape, torch.nan, dtype=next(model.parameters()).dtype)
    valid = torch.zeros(shape, dtype=torch.bool)
    for chunk in _chunks(model, batch):
        answers, logits = run_task(model, task, chunk.toks)
        rows = torch.arange(len(batch))[chunk.rows][answers.rows]
        columns = torch.searchsorted(positions, answers.positions.contiguous())
        values[rows, columns], valid[rows, columns] = logits.softmax(-1).to(values), answers.valid
    axes: dict[str, Any] = {"batch": range(len(batch)), "position": positions.tolist()}
    axes["output"] = task.outputs
    words = Dataset(task, batch.toks).str_toks
    for row, length in zip(words, batch.lengths.tolist(), strict=True):
        del row[length:]
    return Predictions("Probability", values, axes, valid, words)
