"""Pairs of prompts that differ as little as they can, and have different answers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.base import Dataset
from interp.tasks.formats import Prompts
from interp.tasks.rejection import draw_accepted

if TYPE_CHECKING:
    from interp.tasks.prompts import PromptTask

TRIED_PROMPTS = 4096

Change = Callable[[Prompts, Sequence[int], torch.Generator], Prompts]


class Pairs(NamedTuple):
    """Inputs for patching. Each corrupt one goes with the clean one in the same row."""

    clean: Dataset
    corrupt: Dataset


def minimal_pairs(
    task: "PromptTask",
    size: int,
    generator: torch.Generator,
    change: int | Sequence[int] | None,
    position: int | None,
) -> tuple[Prompts, ...]:
    """The clean prompts and the corrupt ones, for `PromptTask.pairs`."""
    places = _places_to_change(task, change)
    first_difference = _token_of_the_answer(task, position)

    def some_pairs(corrupted: Change, count: int) -> Int[Tensor, "pair 2 pos"]:
        clean = task.prompts_of(task.draw(count, generator))
        pairs = torch.stack([clean, corrupted(clean, places, generator)], dim=1)
        pairs = pairs[task.accepts(pairs[:, 1])]
        differs = task.answer_to(pairs[:, 0]) != task.answer_to(pairs[:, 1])
        return pairs[_is_wanted(differs, first_difference)]

    where = "" if position is None else f" first at position {position}"
    wanted = f"had their answer changed{where} by a new token at one of the positions {places}"
    remedy = "Choose another change= or position=."
    corrupted = task.format.replaced if _can_replace(task, places) else task.format.swapped
    return draw_accepted(partial(some_pairs, corrupted), size, wanted, remedy).unbind(1)


def _can_replace(task: "PromptTask", places: Sequence[int]) -> bool:
    """Whether the rules ever let one token change alone. In a permutation they do not."""
    generator = torch.Generator().manual_seed(0)
    prompts = task.whole.prompts_of(task.whole.draw(TRIED_PROMPTS, generator))
    replaced = task.format.replaced(prompts, places, generator)
    return bool((task.whole.accepts(replaced) & (replaced != prompts).any(1)).any())


def _is_wanted(differs: Bool[Tensor, "pair answer"], first: int | None) -> Bool[Tensor, " pair"]:
    if first is None:
        return differs.any(1)
    return differs[:, first] & ~differs[:, :first].any(1)


def _places_to_change(task: "PromptTask", change: int | Sequence[int] | None) -> list[int]:
    free = task.format.free
    if change is None:
        change = free
    places = list(change) if isinstance(change, Sequence) else [change]
    if not places or not set(places) <= set(free):
        raise InputError(
            f"change must be among the positions where a prompt has a choice, {free}; got {change}."
        )
    return places


def _token_of_the_answer(task: "PromptTask", position: int | None) -> int | None:
    """Which of the answer's tokens is asked for at a position."""
    if position is None:
        return None
    from_the_start = position + task.seq_len if position < 0 else position
    if from_the_start not in task.answer_positions:
        raise InputError(
            f"{task.name} asks for its answer at the positions {list(task.answer_positions)}, "
            f"and not at {position}."
        )
    return task.answer_positions.index(from_the_start)
