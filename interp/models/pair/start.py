"""From tokens to the starting pair state. No graph is parsed: only nearby tokens meet."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interp.errors import InputError, TooLargeError
from interp.models.pair.layers import State, norm, normal
from interp.tasks.inputs import require_in_range
from interp.tasks.search import layout

NEAR_OFFSETS = (-4, -3, -2, -1, 1, 2, 3, 4)


class Slots(NamedTuple):
    """The state has one slot per name in the question, in rising order of id."""

    size: int
    names: Int[Tensor, "batch n"]
    """The id in each slot, or 0 in the unused slots of a smaller question."""
    of_token: Int[Tensor, "batch pos"]
    """The slot that each token names, or n for a marker."""

    @property
    def present(self) -> Bool[Tensor, "batch n"]:
        return self.names > 0

    @property
    def current(self) -> Int[Tensor, " batch"]:
        return self.of_token[:, -1]


def find_slots(toks: Int[Tensor, "batch pos"]) -> Slots:
    size = layout.size_of(toks.shape[1])
    require_in_range(toks, size + 5)
    is_name = (toks >= 1) & (toks <= size)
    if not is_name[:, -1].all():
        raise InputError("A search question ends with the current vertex, not with a marker.")
    occurs = toks.new_zeros(len(toks), size + 5).scatter_(1, toks, is_name.long())
    n = int(occurs.sum(1).max())
    if n > layout.MAX_VERTICES:
        raise TooLargeError(f"{n:,} vertices are past the limit of {layout.MAX_VERTICES:,}.")
    of_token = (occurs.cumsum(1) - 1).gather(1, toks).where(is_name, n)
    names = toks.new_zeros(len(toks), n + 1).scatter_(1, of_token, toks)[:, :n]
    return Slots(size, names, of_token)


class StartState(nn.Module):
    """z[u, v]: a low-rank product of the two names' contexts, plus a term each time they meet.

    With `vertices`, it has position embeddings and reads that size only. Otherwise names share a
    pool of embeddings and any size will do.
    """

    def __init__(
        self,
        vertices: int | None,
        pool: int,
        d_embed: int,
        d: int,
        rank: int,
        generator: torch.Generator | None = None,
    ):
        super().__init__()
        self.pool, std, near = vertices or pool, d_embed**-0.5, len(NEAR_OFFSETS)
        self.tok = normal(generator, self.pool + 5, d_embed, std=1.0)
        self.pos = normal(generator, 3 * vertices + 5, d_embed, std=0.5) if vertices else None
        self.C = normal(generator, 2, d_embed, d_embed, std=std / 2)
        self.U, self.V = (normal(generator, d_embed, d, rank, std=std) for _ in range(2))
        self.A, self.Bm = (normal(generator, near, d_embed, d, std=std) for _ in range(2))
        self.c = nn.Parameter(torch.zeros(near, d))

    def forward(self, toks: Int[Tensor, "batch pos"], slots: Slots) -> State:
        size, slot, (batch, n) = slots.size, slots.of_token, slots.names.shape
        rows = torch.where(toks > size, toks - size + self.pool, (toks - 1) % self.pool + 1)
        # Padding more than one token before the first name reaches nothing.
        first = max(0, int((slot < n).any(0).byte().argmax()) - 1)
        h, slot = self.tok[rows[:, first:]], slot[:, first:]
        if self.pos is not None:
            if size != self.pool:
                raise InputError(f"This model reads questions of size {self.pool}, got {size}.")
            h = h + self.pos[first:]
        h = norm(h)
        around = F.pad(h, (0, 0, 1, 1))
        context = norm(h + around[:, :-2] @ self.C[0] + around[:, 2:] @ self.C[1])

        counts = h.new_zeros(batch, n + 1).scatter_add_(1, slot, torch.ones_like(h[..., 0]))
        summed = h.new_zeros(batch, n + 1, h.shape[-1])
        summed = summed.scatter_add(1, slot[..., None].expand_as(h), context)
        name = (summed * counts.clamp(min=1).rsqrt()[..., None])[:, :n]
        left = torch.einsum("bue,edr->dbur", name, self.U * self.U.shape[-1] ** -0.5)
        z = left @ torch.einsum("bve,edr->dbrv", name, self.V)

        offsets, reach = torch.tensor(NEAR_OFFSETS, device=toks.device), max(NEAR_OFFSETS)
        positions = torch.arange(slot.shape[1], device=toks.device)
        neighbour = F.pad(slot, (reach, reach), value=n)[:, positions[:, None] + offsets + reach]
        row, at, k = ((slot[..., None] < n) & (neighbour < n)).nonzero(as_tuple=True)
        flat = (row * len(positions) + at) * len(offsets) + k
        here, there = (torch.einsum("bpe,ked->bpkd", context, w) for w in (self.A, self.Bm))
        meeting = here.flatten(0, 2).index_select(0, flat) * there.flatten(0, 2).index_select(
            0, flat + offsets[k] * len(offsets)
        ) + self.c.index_select(0, k)
        pair = (row * n + slot[row, at]) * n + neighbour[row, at, k]
        return z.flatten(1).index_add_(1, pair, meeting.T).view_as(z).movedim(0, -1)
