"""A head's attention habits: how much more than chance it attends to each kind of key."""

from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.attention import patterns_by_layer, queries_that_matter, visible_keys
from interp.models.transformer.trust import Runner
from interp.tasks.base import Task

HABITS = ("duplicate-token", "previous-token", "early-token", "self-attending")
USUAL_FROM = 200
"""The inputs that a head's usual attention at each pair of positions is a mean over."""
LEAST_ROOM = 0.01
"""A head whose usual positions always hold duplicates has nothing to gain, but is given this."""


class _Sums(NamedTuple):
    """Sums `[head, token]` for one habit, over the queries that have such a key and another."""

    attention: Tensor
    """What the head gave to such keys."""
    even: Tensor
    """What an even spread over the visible keys would have."""
    usual: Tensor
    """What the head's usual attention at those positions would have."""
    queries: Tensor


def habit_scores(
    run: Runner, task: Task, toks: Int[Tensor, "batch pos"]
) -> dict[str, Float[Tensor, "head token"]]:
    """(attention − chance) / (1 − chance), for each head and each token as the query.

    Chance is an even spread. For duplicates it is at least what the head's usual attention at those
    positions would give them, so that a head which only follows positions scores 0.
    """
    usual = _usual_attention(run, toks[:USUAL_FROM])
    shape = len(_Sums._fields), len(run.folded.layers), run.folded.n_heads, len(task.vocab)
    totals = {habit: torch.zeros(shape, device=toks.device) for habit in HABITS}
    for chunk in toks.split(run.family.rows_per_chunk(toks)):
        wanted = _keys_wanted(chunk, len(task.prefix), run.folded.causal)
        visible = visible_keys(run.family, run.folded, chunk)
        for layer, pattern in enumerate(patterns_by_layer(run, chunk)):
            seen = rearrange(visible[layer], "batch head query key -> head batch query key")
            matters = queries_that_matter(run.folded, task, chunk, layer)
            for habit, keys in wanted.items():
                added = _by_query(keys, seen, matters, pattern.float(), usual[layer])
                totals[habit][:, layer].index_add_(-1, chunk.flatten(), added)

    scores = {}
    for habit, total in totals.items():
        sums = _Sums(*rearrange(total.cpu(), "sum layer head token -> sum (layer head) token"))
        chance = sums.even.maximum(sums.usual) if habit == "duplicate-token" else sums.even
        room = (sums.queries - chance).maximum(LEAST_ROOM * sums.queries)
        scores[habit] = (sums.attention - chance) / room
    return scores


def _by_query(
    keys: Bool[Tensor, "*batch query key"],
    seen: Bool[Tensor, "head batch query key"],
    matters: Bool[Tensor, "batch query"],
    pattern: Float[Tensor, "head batch query key"],
    usual: Float[Tensor, "head 1 query key"],
) -> Float[Tensor, "sum head place"]:
    """What each query adds to the `_Sums` of the habit that wants these keys."""
    even = (keys & seen).sum(-1) / seen.sum(-1)
    has_choice = matters & (even > 0) & (even < 1)
    parts = _Sums(
        attention=(pattern * keys).sum(-1),
        even=even,
        usual=(usual * keys).sum(-1).expand_as(even),
        queries=torch.ones_like(even),
    )
    counted = torch.stack(parts).where(has_choice, 0)
    return rearrange(counted, "sum head batch query -> sum head (batch query)")


def _usual_attention(
    run: Runner, toks: Int[Tensor, "batch pos"]
) -> Float[Tensor, "layer head 1 pos pos"]:
    sums = [
        torch.stack([x.float().sum(1, keepdim=True) for x in patterns_by_layer(run, chunk)])
        for chunk in toks.split(run.family.rows_per_chunk(toks))
    ]
    return sum(sums[1:], sums[0]) / len(toks)


def _keys_wanted(toks: Int[Tensor, "batch pos"], skip: int, causal: bool) -> dict[str, Tensor]:
    """For each habit, the keys that each query would attend to: [batch, query, key], or less."""
    key = torch.arange(toks.shape[1], device=toks.device)
    query = key[:, None]
    same_token = toks[:, :, None] == toks[:, None, :]
    in_first_third = (key >= skip) & (key - skip < (query - skip) // 3) & causal
    # A token that equals the query would also be found by a duplicate-token head.
    return {
        "duplicate-token": same_token & (key != query),
        "previous-token": (key == query - 1) & ~same_token,
        "early-token": in_first_third & ~same_token,
        "self-attending": key == query,
    }
