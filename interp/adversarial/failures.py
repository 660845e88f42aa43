"""Failures: one at a time, grouped by kind, and written to files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import overload

import pandas as pd
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.goals import Calls, Goal
from interp.errors import InputError
from interp.files import PathLike, write_atomically
from interp.models.family import Family
from interp.results import Figure, Result
from interp.tasks.base import Task

COLUMNS = ["text", "position", "expected", "predicted", "margin", "kind"]
TEXT_COLUMNS = ["text", "expected", "predicted", "kind"]
FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
"""How a cell begins if a spreadsheet would run it."""

SHOWN_GROUPS = 10
SHOWN_CHARACTERS = 60
SHOWN_OPENING = 36
SHOWN_ENDING = 20


@dataclass(frozen=True, eq=False)
class Failure:
    """An input on which a model is wrong. Any tool takes one in place of tokens.

    >>> import interp
    >>> worst = interp.find_adversarial(interp.load_model("first-unique"), budget=1000)[0]
    >>> worst.margin < 0, worst.predicted != worst.expected, worst.task.name
    (True, True, 'first-unique')

    Attributes:
        toks: The input, as a batch of one.
        text: The input as text.
        position: Where the wrong answer is given.
        expected: The right answer there.
        predicted: The model's answer.
        margin: The right answer's logit minus the predicted one's. A tie, at 0, is a failure.
        kind: The name under which the task groups mistakes like this one.
        goal: What was looked for, which `shrink` keeps to.
        task: The task that it fails at.
    """

    toks: Int[Tensor, "1 pos"] = field(repr=False)
    text: str
    position: int
    expected: str
    predicted: str
    margin: float
    kind: str = field(repr=False)
    goal: Goal = field(repr=False)
    task: Task = field(repr=False)


def brief(text: str) -> str:
    """An input cut down to fit a summary."""
    if len(text) <= SHOWN_CHARACTERS:
        return text
    return f"{text[:SHOWN_OPENING]} … {text[-SHOWN_ENDING:]}"


def judge_each(family: Family, goal: Goal, inputs: Sequence[Tensor]) -> list[Failure]:
    """The closest call of each input, whatever their lengths, from the model's own forward pass.

    Those that do not fail have a margin above 0.
    """
    task = family.require_task()
    judged: dict[int, Failure] = {}
    for length in {len(toks) for toks in inputs}:
        places = [place for place, toks in enumerate(inputs) if len(toks) == length]
        batch = inputs[0].new_tensor([inputs[place].tolist() for place in places])
        calls = goal.judge(family, batch)
        for row, place in enumerate(places):
            judged[place] = failure_at(task, goal, batch, calls, row)
    return [judged[place] for place in range(len(inputs))]


def failure_at(
    task: Task, goal: Goal, batch: Int[Tensor, "batch pos"], calls: Calls, row: int
) -> Failure:
    """One row of some calls."""
    toks = batch[row]
    expected = int(calls.expected[row])
    predicted = int(calls.predicted[row])
    return Failure(
        toks=toks[None].clone(),
        text=task.show(toks),
        position=int(calls.position[row]),
        expected=task.outputs[expected],
        predicted=task.outputs[predicted],
        margin=float(calls.distance[row]),
        kind=task.mistake(toks, expected, predicted),
        goal=goal,
        task=task,
    )


def without_tail(
    family: Family, goal: Goal, toks: Int[Tensor, " pos"], position: int
) -> Int[Tensor, " _"]:
    """The input up to `position`, if neither the model nor the answer there depends on the rest."""
    task = family.require_task()
    short = toks[: max(position + 1, len(goal.prefix))]
    may_cut = (
        family.sizes.shortest <= len(short) < len(toks)
        and family.is_causal
        and len(task.alphabet) > 0
        and goal.allows(short[None])
        and task.labelling_fault(short[None]) is None
        and _right_answers(task, short, position).equal(_right_answers(task, toks, position))
    )
    return short if may_cut else toks


def _right_answers(task: Task, toks: Int[Tensor, " pos"], position: int) -> Tensor:
    answers = task.answers(toks[None])
    return answers.valid[answers.positions == position]


@dataclass(frozen=True, repr=False, eq=False)
class Failures(Result, Sequence[Failure]):
    """Distinct failures, worst first. Index it and loop over it as you would a list.

    >>> import interp
    >>> found = interp.find_adversarial(interp.load_model("first-unique"), budget=1000)
    >>> found[0].margin <= found[-1].margin <= 0, found.evaluations <= 1000
    (True, True)

    Attributes:
        failures: Each `Failure`.
        evaluations: How many inputs the model was run on.
        closest: If nothing failed, the input that came nearest. Its margin is how far off it was.
        capped: Whether more failures were met than are kept here.
    """

    failures: tuple[Failure, ...]
    evaluations: int
    closest: Failure | None = None
    capped: bool = False

    def __len__(self) -> int:
        return len(self.failures)

    @overload
    def __getitem__(self, index: int) -> Failure: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Failure, ...]: ...
    def __getitem__(self, index: int | slice) -> Failure | tuple[Failure, ...]:
        return self.failures[index]

    def __iter__(self) -> Iterator[Failure]:
        return iter(self.failures)

    def groups(self) -> pd.DataFrame:
        """One row for each kind of failure, the most common first."""
        by_kind = self.to_frame().groupby("kind", sort=False)
        columns = {
            "count": by_kind.size(),
            "positions": by_kind["position"].agg(_span),
            "worst margin": by_kind["margin"].first(),
            "worst": by_kind["text"].first(),
        }
        frame = pd.DataFrame(columns)
        return frame.sort_values("count", ascending=False, kind="stable").reset_index()

    def plot(self) -> Figure:
        """Bars of how many failures there are of each kind."""
        return self._figure()

    def summary(self) -> str:
        if not self.failures:
            return self._summary_of_none()
        count = f"{len(self):,} distinct failures from {self.evaluations:,} evaluations"
        if self.capped:
            count = f"At least {count}: the list is capped, and more were met"
        worst = self.failures[0]
        return (
            f"{count}. The worst is {brief(worst.text)}: {worst.predicted} for "
            f"{worst.expected} at position {worst.position}, margin {worst.margin:.3g}."
        )

    def _summary_of_none(self) -> str:
        text = f"No failure found in {self.evaluations:,} evaluations."
        closest = self.closest
        if closest is not None:
            text += f" The closest call, {closest.margin:.3g} logits off, is {brief(closest.text)}."
        return text

    def to_frame(self) -> pd.DataFrame:
        rows = [[getattr(failure, column) for column in COLUMNS] for failure in self]
        return pd.DataFrame(rows, columns=COLUMNS)

    def preview(self) -> pd.DataFrame:
        groups = self.groups().head(SHOWN_GROUPS)
        return groups.assign(worst=groups["worst"].map(brief))

    def measures(self) -> dict[str, float]:
        worst = self.failures[0] if self.failures else self.closest
        return {"worst margin": worst.margin if worst else float("nan")}

    def save(self, path: PathLike) -> Path:
        """Write the failures to a file, one on each line.

        Args:
            path: It ends in `.jsonl` or `.csv`. In CSV, text that a spreadsheet would run as a
                formula gets a leading '.

        Returns:
            The file.
        """
        suffix = Path(path).suffix.lower()
        if suffix not in (".jsonl", ".csv"):
            raise InputError(f"Failures are saved as .jsonl or .csv, got {str(path)!r}.")
        frame = self.to_frame().assign(toks=[failure.toks[0].tolist() for failure in self])
        if suffix == ".jsonl":
            lines = frame.to_json(orient="records", lines=True) if self.failures else ""
            return write_atomically(path, lines)
        for column in TEXT_COLUMNS:
            frame[column] = frame[column].replace(FORMULA_START, r"'\1", regex=True)
        return write_atomically(path, frame.to_csv(index=False))


def _span(positions: pd.Series) -> str:
    """Such as "3–7", or "3" if they are all the same."""
    first = positions.min()
    last = positions.max()
    return str(first) if first == last else f"{first}–{last}"
