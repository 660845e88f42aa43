"""Arithmetic on pair states, which lie in memory channel by channel.

A state has shape `[batch, u, v, channel]`, and hooks see it so. In memory the channel comes first,
which makes each join a plain matrix product and the norm a few vector operations. `channels_first`
and `channels_last` go between the two views, and copy nothing.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

State = Float[Tensor, "batch n n d"]
"""A vector for every ordered pair of vertices (u, v)."""
Rows = Float[Tensor, "batch _rows n d"]
"""A state for every u, or for only one."""
Row = Int[Tensor, " batch"] | None
"""The one u that is wanted in each question, or None for all."""

EPS = 1e-6


def channels_first(x: Shaped[Tensor, "*pair d"]) -> Shaped[Tensor, " d *pair"]:
    """The view in which the work is done."""
    return x.movedim(-1, 0)


def channels_last(x: Shaped[Tensor, " d *pair"]) -> Shaped[Tensor, "*pair d"]:
    """The view that hooks and callers get."""
    return x.movedim(0, -1)


def norm(x: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair d"]:
    """Layer norm without parameters. With channels first, that is what batch norm computes."""
    by_channel = channels_first(x)
    flat = by_channel.reshape(len(by_channel), -1)  # [channel, pair]
    normed = F.batch_norm(flat, running_mean=None, running_var=None, training=True, eps=EPS)
    return channels_last(normed.view(by_channel.shape))


def mix(x: Float[Tensor, "*pair d"], weight: Float[Tensor, "d e"]) -> Float[Tensor, "*pair e"]:
    """`x @ weight`, with the result laid out channel by channel."""
    pairs = x.shape[:-1]
    mixed = weight.T @ channels_first(x).reshape(len(weight), -1)  # [channel, pair]
    return channels_last(mixed.view(-1, *pairs))


def only_row(x: Shaped[Tensor, "batch n n d"], row: Row) -> Shaped[Tensor, "batch _rows n d"]:
    """The pairs (row, v) of each question. The axis u stays, with one entry."""
    if row is None:
        return x
    questions = torch.arange(len(x), device=x.device)
    return channels_last(channels_first(x)[:, questions, row, None])
