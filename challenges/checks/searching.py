"""Challenge 3."""

from collections.abc import Callable
from typing import Any

import torch

import interp
from checks.verdicts import check, filled, require, same


@check
def good_steps(answer: Callable[..., Any]) -> None:
    for seed in range(60):
        question = interp.get_task("search", vertices=9, graphs="random").question(seed)
        said = set(filled(answer(list(question.edges), question.start, question.goal)))
        require(
            said == {*question.answers},
            f"For {question} expected {set(question.answers)}, got {said}.",
        )


@check
def same_name_attention(answer: Callable[..., Any], model: Any) -> None:
    task: Any = interp.record_of(model).task
    toks = task.sample(4).toks
    pattern = model.run_with_cache(toks)[1]["blocks.1.attn.hook_pattern"]
    mass = (pattern * (toks[:, None, :, None] == toks[:, None, None, :])).sum(3).movedim(1, 0)
    slips = {"Average over name tokens only, not markers or padding.": mass.mean((1, 2))}
    same(answer(pattern, toks, task.vertices), mass[:, toks <= task.vertices].mean(1), slips)


@check
def reach(answer: Callable[..., Any], merging: Any) -> None:
    said = torch.as_tensor(filled(answer(merging.sight.values, 0.8)))
    same(said, torch.tensor(merging.reach))
    gap = torch.tensor([[0.9, 0.5, 0.9]])
    require(
        int(answer(gap, 0.8)[0]) == 1, "Stop counting at the first distance that is out of sight."
    )


@check
def small_failure(answer: Any, model: Any) -> None:
    question = interp.Question.of(answer)
    step = interp.ask(model, question)
    require(not step.right, f"The model says {step.vertex}, which is right.")
    require(
        len(question.edges) <= 12,
        f"It fails, but has {len(question.edges)} edges. Shrink it to 12.",
    )
