"""`evaluate`: how often a model is right."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.errors import InputError
from interp.models.completing import score_greedily
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.scoring import Scores, by_length, score, task_inputs
from interp.results import Figure, Result, find_label
from interp.tasks.base import Dataset, Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs
from interp.tasks.prompts import require_prompts

Z_95 = 1.96
SHOWN_GROUPS = 25


def with_interval(right: Bool[Tensor, " answer"]) -> dict[str, float]:
    """An accuracy with its 95% Wilson interval, which stays honest at 0% and 100%."""
    n = len(right)
    share = float(right.double().mean())
    shrink = 1 + Z_95**2 / n
    centre = (share + Z_95**2 / (2 * n)) / shrink
    half = Z_95 * (share * (1 - share) / n + (Z_95 / (2 * n)) ** 2) ** 0.5 / shrink
    return {"accuracy": share, "low": max(0, centre - half), "high": min(1, centre + half), "n": n}


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Result):
    """A model's accuracy, overall and by group. `result[group]` is one group's.

    >>> import interp
    >>> evaluate(interp.load_model("first-unique"), size=100)[1]  # At position 1.
    1.0

    Attributes:
        accuracy: The share of the answers that are right.
        loss: The mean of minus the log of the probability of a right answer.
        sequence_accuracy: The share of the inputs whose every answer is right.
        size: How many inputs those three are over.
        by: What the groups are, such as "position".
        groups: Each group's accuracy, its 95% interval, and its number of answers.
        inputs: Which they were, in words, such as "held-out inputs".
        training: Where the inputs are held out by a split, the same for the training inputs.
        caveat: What the figures do not rest on, if anything.
    """

    accuracy: float
    loss: float
    sequence_accuracy: float
    size: int
    by: str
    groups: pd.DataFrame
    inputs: str = "inputs"
    training: "Evaluation | None" = None
    caveat: str = ""

    def __getitem__(self, group: Hashable) -> float:
        row = find_label(self.by, group, [*self.groups[self.by]])
        return float(self.groups["accuracy"].iloc[row])

    def plot(self) -> Figure:
        """Accuracy by group, with 95% intervals."""
        return self._figure()

    def summary(self) -> str:
        text = (
            f"{self.accuracy:.2%} of answers right, and {self.sequence_accuracy:.2%} of "
            f"{self.size:,} {self.inputs} right throughout. Loss {self.loss:.4f}."
        )
        if (seen := self.training) is not None:
            text += f" On {seen.size:,} {seen.inputs}: {seen.accuracy:.2%}, loss {seen.loss:.4f}."
        return f"{text} {self.caveat}".strip()

    def to_frame(self) -> pd.DataFrame:
        return self.groups.copy()

    def preview(self) -> pd.DataFrame:
        return self.groups.head(SHOWN_GROUPS)

    def measures(self) -> dict[str, float]:
        measures = {
            "answers right": self.accuracy,
            "inputs right throughout": self.sequence_accuracy,
        }
        if self.training is not None:
            measures["training answers right"] = self.training.accuracy
        return measures


def evaluate(
    model: Model,
    task: TaskChoice = None,
    *,
    data: Inputs | None = None,
    size: int = 1000,
    seed: int = 42,
    greedy: bool = False,
    **choices: Any,
) -> Evaluation:
    """Measure how often a model is right, on fresh samples of a task or on your own inputs.

    If the task has a train/test split, the samples are held-out ones, and the result also has the
    figures for the training inputs. Where there are few, each is used at most once.

    >>> import interp
    >>> evaluate(interp.load_model("first-unique")).accuracy > 0.999
    True

    Args:
        model: Any model.
        task: Gives the inputs and their answers. Default: the model's own.
        data: Your own inputs, in place of samples.
        size: How many inputs to draw.
        seed: The same seed draws the same inputs.
        greedy: Whether each token of an answer follows the model's own earlier ones, as in
            `complete`, and not the right ones.
        **choices: For a task with test sets, which ones to report. `help(task.test_sets)` names
            its keywords.

    Returns:
        The accuracy and loss, and the accuracy on each of the task's groups or test sets.
    """
    family = family_of(model, task)
    task = family.require_task()
    if "toks" in choices:
        raise InputError("evaluate takes your own inputs as data=.")
    if data is not None:
        if choices:
            raise InputError(
                f"{', '.join(choices)} chooses among test sets, and does not go with data."
            )
        return _evaluation(family, task, task_inputs(family, task, data), greedy)

    def on_samples(part: Task) -> Evaluation:
        batch = Batch.of(part.sample_to_judge(size, seed))
        found = _evaluation(family, part, batch, greedy, part.test_sets(size, seed, **choices))
        return found if part.part is None else replace(found, inputs=f"{part.part} inputs")

    family.require_same_split()
    if task.split_record() is None:
        return on_samples(task)
    found = on_samples(task if task.part else task.held_out)
    training = None if task.part else on_samples(task.training)
    return replace(found, training=training, caveat=family.split_caveat)


def _evaluation(
    family: Family,
    task: Task,
    batch: Batch,
    greedy: bool,
    test_sets: Mapping[Hashable, Dataset] | None = None,
) -> Evaluation:
    scores = _score_each_length(family, task, batch, greedy)
    groups = {name: score(family, x.task, x.toks).right for name, x in (test_sets or {}).items()}
    groups = groups or _by_group(task, batch, scores)
    inputs_with_errors = scores.rows[~scores.right].unique()
    return Evaluation(
        accuracy=float(scores.right.double().mean()),
        loss=abs(float(scores.loss.double().mean())),  # A perfect model's would print as -0.
        sequence_accuracy=1 - len(inputs_with_errors) / len(batch),
        size=len(batch),
        by=task.grouped_by,
        groups=pd.DataFrame(
            [{task.grouped_by: name, **with_interval(right)} for name, right in groups.items()]
        ),
    )


def _score_each_length(family: Family, task: Task, batch: Batch, greedy: bool) -> Scores:
    parts = []
    for chunk in by_length(family, batch):
        if greedy:
            scores = score_greedily(family, require_prompts(task, "greedy=True"), chunk.toks)
        else:
            scores = score(family, task, chunk.toks)
        parts.append(scores._replace(rows=batch.row_numbers(chunk.rows)[scores.rows]))
    scores = Scores.joined(parts)
    if not len(scores.rows):
        raise InputError(f"No position of these inputs counts in {task.name}.")
    return scores


def _by_group(task: Task, batch: Batch, scores: Scores) -> dict[Hashable, Tensor]:
    """Which answers are right, in each of the task's groups."""
    groups = batch.each_length(task.group_of, torch.long)[scores.rows, scores.positions]
    return {group: scores.right[groups == group] for group in groups.unique().tolist()}
