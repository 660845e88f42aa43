"""Failures: one at a time, grouped by kind, and written to files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from jaxtyping import Int
from torch import Tensor

from interp.adversarial.goals import Calls, Goal
from interp.errors import InputError
from interp.files import PathLike, write_atomically
from interp.models.transformer.versions import Model, is_causal
from interp.results import Result
from interp.tasks.base import Task

COLUMNS = ["text", "position", "expected", "predicted", "margin", "kind"]


@dataclass(frozen=True, eq=False)
class Failure:
    toks: Int[Tensor, "1 pos"] = field(repr=False)
    text: str
    position: int
    expected: str
    predicted: str
    margin: float
    """The right answer's logit less the predicted one's."""
    kind: str = field(repr=False)
    goal: Goal = field(repr=False)


def brief(text: str) -> str:
    """An input cut down to fit a summary."""
    return text if len(text) <= 60 else f"{text[:36]} … {text[-20:]}"


def failure_at(task: Task, goal: Goal, toks: Tensor, calls: Calls, row: int) -> Failure:
    margin, position, expected, predicted = (x[row].item() for x in calls)
    position, expected, predicted = int(position), int(expected), int(predicted)
    names = task.outputs[expected], task.outputs[predicted]
    kind = task.mistake(toks[row], expected, predicted)
    return Failure(
        toks[row, None].clone(), task.show(toks[row]), position, *names, margin, kind, goal
    )


def without_tail(model: Model, task: Task, goal: Goal, toks: Tensor, position: int) -> Tensor:
    """The input up to `position`, if neither the model nor the answer there depends on the rest."""
    short = toks[: max(position + 1, len(goal.prefix))]
    if len(short) == len(toks) or not (
        is_causal(model) and task.alphabet and goal.allows(short[None])
    ):
        return toks
    if task.labelling_fault(short[None]):
        return toks
    here, there = (task.answers(x[None]) for x in (short, toks))
    same = here.valid[here.positions == position].equal(there.valid[there.positions == position])
    return short if same else toks


def judge_each(model: Model, task: Task, goal: Goal, inputs: Sequence[Tensor]) -> list[Failure]:
    """The closest call of each input, whatever their lengths, from the model's own forward pass."""
    judged: dict[int, Failure] = {}
    for length in {len(toks) for toks in inputs}:
        places = [place for place, toks in enumerate(inputs) if len(toks) == length]
        batch = inputs[0].new_tensor([inputs[place].tolist() for place in places])
        calls = goal.judge(model, task, batch)
        judged |= {p: failure_at(task, goal, batch, calls, row) for row, p in enumerate(places)}
    return [judged[place] for place in range(len(inputs))]


@dataclass(frozen=True, repr=False, eq=False)
class Failures(Result, Sequence[Failure]):
    """Distinct failures, worst first."""

    failures: tuple[Failure, ...]
    evaluations: int
    closest: Failure | None = None
    """If nothing failed, the input that came nearest. Its margin is how far off it was."""
    capped: bool = False
    """Whether more failures were met than are kept here."""

    def __len__(self) -> int:
        return len(self.failures)

    def __getitem__(self, index: Any) -> Any:
        return self.failures[index]

    def __iter__(self) -> Iterator[Failure]:
        return iter(self.failures)

    def groups(self) -> pd.DataFrame:
        """One row for each kind of failure, the most common first."""
        rows = self.to_frame().groupby("kind", sort=False)
        where = rows["position"].agg(lambda p: "–".join(map(str, sorted({p.min(), p.max()}))))
        table = {"count": rows.size(), "positions": where, "worst margin": rows["margin"].first()}
        frame = pd.DataFrame(table | {"worst": rows["text"].first()})
        return frame.sort_values("count", ascending=False, kind="stable").reset_index()

    def summary(self) -> str:
        if self.failures:
            worst = self.failures[0]
            count = f"{len(self):,} distinct failures from {self.evaluations:,} evaluations"
            if self.capped:
                count = f"At least {count}: the list is capped, and more were met"
            return (
                f"{count}. The worst is {brief(worst.text)}: {worst.predicted} for "
                f"{worst.expected} at position {worst.position}, margin {worst.margin:.3g}."
            )
        near = self.closest
        call = near and f" The closest call, {near.margin:.3g} logits off, is {brief(near.text)}."
        return f"No failure found in {self.evaluations:,} evaluations.{call or ''}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([[getattr(x, name) for name in COLUMNS] for x in self], columns=COLUMNS)

    def preview(self) -> pd.DataFrame:
        groups = self.groups().head(10)
        return groups.assign(worst=groups["worst"].map(brief))

    def measures(self) -> dict[str, float]:
        worst = self.failures[0] if self.failures else self.closest
        return {"worst margin": worst.margin if worst else float("nan")}

    def save(self, path: PathLike) -> Path:
        """Write JSON Lines or CSV. In CSV, text that a spreadsheet would run gets a leading '."""
        frame = self.to_frame().assign(toks=[x.toks[0].tolist() for x in self])
        if (suffix := Path(path).suffix.lower()) not in (".jsonl", ".csv"):
            raise InputError(f"Failures are saved as .jsonl or .csv, got {str(path)!r}.")
        if suffix == ".jsonl":
            return write_atomically(path, frame.to_json(orient="records", lines=True) * bool(self))
        for name in ("text", "expected", "predicted", "kind"):
            frame[name] = frame[name].replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True)
        return write_atomically(path, frame.to_csv(index=False))
