"""Challenge 2."""

from collections.abc import Callable
from typing import Any

import torch

import interp
from checks.first_unique import DATA, TASK
from checks.verdicts import check, same


@check
def says_first(answer: Callable[..., Any], model: Any) -> None:
    first = DATA.toks[:, 1:2]
    said = model(DATA.toks).argmax(2)[:, 1:] == first
    wrong = DATA.labels[:, 1:] != first
    slips = {"Count only the positions where the first letter is wrong.": said.float().mean()}
    same(answer(model, DATA), said[wrong].float().mean(), slips)


@check
def no_self_attention(answer: Callable[..., Any], model: Any) -> None:
    pattern = model.run_with_cache(DATA.toks)[1]["blocks.0.attn.hook_pattern"]
    own = torch.diag(torch.arange(TASK.seq_len) > 0)
    truth = pattern.log().masked_fill(own, -torch.inf).softmax(-1)
    same(answer(pattern.clone(), None), truth, {"Each row must add up to 1 again.": pattern * ~own})


@check
def rise_by_path(answer: Callable[..., Any], model: Any) -> None:
    values = interp.dla_by_path(model, DATA, target="?").values[:, :, 1:]
    none = DATA.labels[:, 1:] == TASK.no_answer
    there, elsewhere = values[:, none].mean(1), values[:, ~none].mean(1)
    same(
        answer(values, none),
        there - elsewhere,
        {"Subtract the mean at the other positions.": there},
    )


@check
def is_repeat(answer: Callable[..., Any]) -> None:
    rows = DATA.toks.tolist()
    truth = torch.tensor([[token in row[:i] for i, token in enumerate(row)] for row in rows])
    twice = torch.tensor([[row.count(token) > 1 for token in row] for row in rows])
    same(answer(DATA.toks), truth, {"A letter's first occurrence is not a repeat.": twice})


@check
def hide_letter(answer: Callable[..., Any], model: Any) -> None:
    pattern = model.run_with_cache(DATA.toks)[1]["blocks.1.attn.hook_pattern"]
    letters, truth = DATA.labels[:, -1], pattern.clone()
    for row, key in (DATA.toks == letters[:, None]).nonzero().tolist():
        truth[row, :, 10:, key] = 0
    everywhere = pattern * (DATA.toks != letters[:, None])[:, None, None]
    slips = {"Only the chosen queries should change.": everywhere}
    same(answer(pattern.clone(), DATA.toks, letters, slice(10, None)), truth, slips)
