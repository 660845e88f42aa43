"""Challenge 4."""

from collections.abc import Callable
from typing import Any

import torch

import interp
from checks.verdicts import check, filled, require, same
from interp.models.pair.hand_set import EDGE, REACH

TASK = interp.get_task("search", vertices=21)


@check
def double(answer: Callable[..., Any]) -> None:
    cache = interp.HandSetDepthLaw(2).run_with_cache(TASK.test_set(6).question())[1]
    before, after = (cache[f"blocks.{layer}.hook_state"][0, ..., REACH] for layer in (0, 1))
    same(
        answer(before.clone()), after, {"That counts the witnesses. Clip it to 1.": before @ before}
    )


@check
def find_children(answer: Callable[..., Any]) -> None:
    for layers in (1, 2, 3):
        model = interp.HandSetDepthLaw(layers)
        for lookahead in range(1, 11):
            question = TASK.test_set(lookahead).question()
            logits, cache = model.run_with_cache(question)
            names = sorted(question.ids().values())
            ends = [names.index(question.ids()[end]) for end in (question.current, question.goal)]
            said = filled(answer(cache["hook_start"][0, ..., EDGE].clone(), *ends, layers))
            said, truth = int(said.count_nonzero()), logits[0, names] > 0
            require(
                said == truth.sum(),
                f"With {layers} layers at lookahead {lookahead}, the model finds "
                f"{int(truth.sum())} children, and your function marks {said}.",
            )
            same(answer(cache["hook_start"][0, ..., EDGE].clone(), *ends, layers), truth)


@check
def layers_needed(answer: Callable[[int], int]) -> None:
    for lookahead in range(2, 11):
        question, said = TASK.test_set(lookahead).question(), filled(answer(lookahead))
        least = next(n for n in range(1, 6) if interp.HandSetDepthLaw(n)(question).max() > 0)
        require(said == least, f"Lookahead {lookahead} needs {least} layers, not {said}.")


@check
def or_join(answer: Callable[..., Any], model: Any) -> None:
    cache = model.run_with_cache(TASK.question())[1]
    left, right, total = (cache[f"blocks.0.hook_{part}"][0] for part in ("left", "right", "sum"))
    gain = model.blocks[0].om
    slips = {"That is the sum alone. Put it through 1 − exp(−gain × sum).": total}
    same(answer(left, right, gain), 1 - torch.exp(-gain * total), slips)
