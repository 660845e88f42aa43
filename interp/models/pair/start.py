"""From tokens to the starting pair state. No graph is parsed: only nearby tokens meet."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.errors import InputError, TooLargeError
from interp.models.pair.channels import State, channels_last, norm
from interp.models.pair.random_weights import normal
from interp.tasks.inputs import require_in_range
from interp.tasks.search import layout

NEAR_OFFSETS = (-4, -3, -2, -1, 1, 2, 3, 4)
"""Two name tokens meet if one is this many positions after the other."""
OTHER_IDS = 5
"""The ids that are not names: the four markers, and 0, which is never used."""

Contexts = Float[Tensor, "batch pos d_embed"]
"""Each token's embedding, with something of the tokens on either side."""


class Slots(NamedTuple):
    """The state has one slot for each name in a question, in rising order of id.

    Attributes:
        size: The V of the questions' layout.
        names: The id in each slot, or 0 in the unused slots of a smaller question.
        of_token: The slot that each token names, or `n` for a marker.
    """

    size: int
    names: Int[Tensor, "batch n"]
    of_token: Int[Tensor, "batch pos"]

    @property
    def n(self) -> int:
        """How many slots there are: the vertices of the largest question."""
        return self.names.shape[1]

    @property
    def present(self) -> Bool[Tensor, "batch n"]:
        """Which slots hold a vertex."""
        return self.names > 0

    @property
    def current(self) -> Int[Tensor, " batch"]:
        """The slot of the vertex from which the next step is asked."""
        return self.of_token[:, -1]


def find_slots(toks: Int[Tensor, "batch pos"]) -> Slots:
    """Give each name that occurs in a question a slot.

    >>> from interp import Question
    >>> slots = find_slots(Question.parse("E 7 2 E 2 5 Q 7 5 P 7").tokens())
    >>> slots.names.tolist(), slots.current.tolist()
    ([[2, 5, 7]], [2])
    """
    size = layout.size_of(toks.shape[1])
    n_ids = size + OTHER_IDS
    require_in_range(toks, n_ids)
    is_name = (toks >= 1) & (toks <= size)
    if not is_name[:, -1].all():
        raise InputError("A search question ends with the current vertex, not with a marker.")

    occurs = toks.new_zeros(len(toks), n_ids).scatter_(1, toks, is_name.long())  # [batch, id]
    n = int(occurs.sum(1).max())
    if n > layout.MAX_VERTICES:
        raise TooLargeError(f"{n:,} vertices are past the limit of {layout.MAX_VERTICES:,}.")

    slot_of_id = occurs.cumsum(1) - 1
    of_token = slot_of_id.gather(1, toks).where(is_name, n)
    # The markers all land in one spare slot, which is dropped.
    names = toks.new_zeros(len(toks), n + 1).scatter_(1, of_token, toks)[:, :n]
    return Slots(size, names, of_token)


class StartState(nn.Module):
    """z[u, v]: a low-rank product of the two names' contexts, plus a term each time they meet.

    Args:
        vertices: With this, it has position embeddings and reads that size only.
        pool: Otherwise the names share this many embeddings, and any size will do.
        d_embed: The width of an embedding.
        d: The channels of the state.
        rank: That of the product, in each channel.
        generator: Draws the weights.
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
        std = d_embed**-0.5
        n_offsets = len(NEAR_OFFSETS)
        self.pool = vertices or pool
        self.tok = normal(generator, self.pool + OTHER_IDS, d_embed, std=1.0)
        self.pos: nn.Parameter | None = None
        if vertices:
            self.pos = normal(generator, layout.length_at(vertices), d_embed, std=0.5)
        # For the token before and the token after
        self.C = normal(generator, 2, d_embed, d_embed, std=std / 2)
        # For the product
        self.U = normal(generator, d_embed, d, rank, std=std)
        self.V = normal(generator, d_embed, d, rank, std=std)
        # For the meetings
        self.A = normal(generator, n_offsets, d_embed, d, std=std)
        self.Bm = normal(generator, n_offsets, d_embed, d, std=std)
        self.c = nn.Parameter(torch.zeros(n_offsets, d))

    def forward(self, toks: Int[Tensor, "batch pos"], slots: Slots) -> State:
        first = _first_needed(slots)
        slots = slots._replace(of_token=slots.of_token[:, first:])
        contexts = self._contexts(self._embed(toks, slots.size, first))
        z = self._product(_by_slot(contexts, slots))
        pairs, terms = self._meetings(contexts, slots)
        by_pair = rearrange(z, "d batch u v -> d (batch u v)").index_add_(1, pairs, terms.T)
        return channels_last(by_pair.view_as(z))

    def _embed(
        self, toks: Int[Tensor, "batch pos"], size: int, first: int
    ) -> Float[Tensor, "batch kept d_embed"]:
        """The embeddings of the tokens from position `first` on."""
        as_marker = toks - size + self.pool
        as_name = (toks - 1) % self.pool + 1
        rows = torch.where(toks > size, as_marker, as_name)
        embedded = self.tok[rows[:, first:]]
        if self.pos is None:
            return embedded
        if size != self.pool:
            raise InputError(f"This model reads questions of size {self.pool}, got {size}.")
        return embedded + self.pos[first:]

    def _contexts(self, embedded: Float[Tensor, "batch pos d_embed"]) -> Contexts:
        own = norm(embedded)
        padded = F.pad(own, (0, 0, 1, 1))  # One more position at each end.
        with_previous = own + padded[:, :-2] @ self.C[0]
        return norm(with_previous + padded[:, 2:] @ self.C[1])

    def _product(self, names: Float[Tensor, "batch n d_embed"]) -> Float[Tensor, "d batch n n"]:
        """(name[u] U) · (name[v] V) / √rank, in each channel."""
        rank = self.U.shape[-1]
        left = einsum(names, self.U * rank**-0.5, "batch u embed, embed d rank -> d batch u rank")
        right = einsum(names, self.V, "batch v embed, embed d rank -> d batch rank v")
        return left @ right

    def _meetings(
        self, contexts: Contexts, slots: Slots
    ) -> tuple[Int[Tensor, " meeting"], Float[Tensor, "meeting d"]]:
        """For each two names near each other: their pair, counted through `(batch u v)`; its term.

        Names at positions i and i + offsets[k] add (context[i] A[k]) ⊙ (context[i + offsets[k]]
        Bm[k]) + c[k].
        """
        n = slots.n
        offsets = torch.tensor(NEAR_OFFSETS, device=contexts.device)
        neighbours = _neighbours(slots, offsets)
        both_are_names = (slots.of_token[..., None] < n) & (neighbours < n)
        row, position, k = both_are_names.nonzero(as_tuple=True)
        u = slots.of_token[row, position]
        v = neighbours[row, position, k]

        # One index into flattened axes is faster than three, above all in the backward pass.
        here = (row * contexts.shape[1] + position) * len(offsets) + k
        there = here + offsets[k] * len(offsets)
        from_u = _at_each_offset(contexts, self.A).index_select(0, here)
        from_v = _at_each_offset(contexts, self.Bm).index_select(0, there)
        return (row * n + u) * n + v, from_u * from_v + self.c.index_select(0, k)


def _first_needed(slots: Slots) -> int:
    """The position before the batch's first name. The padding before that reaches nothing."""
    has_name = (slots.of_token < slots.n).any(0)
    return max(0, int(has_name.byte().argmax()) - 1)


def _by_slot(contexts: Contexts, slots: Slots) -> Float[Tensor, "batch n d_embed"]:
    """The sum of the contexts of each name's tokens, over the root of their number."""
    batch, _, d_embed = contexts.shape
    slot = slots.of_token
    room = slots.n + 1  # The markers all land in one spare slot, which is dropped.
    counts = contexts.new_zeros(batch, room).scatter_add_(1, slot, contexts.new_ones(slot.shape))
    sums = contexts.new_zeros(batch, room, d_embed)
    sums = sums.scatter_add(1, slot[..., None].expand_as(contexts), contexts)
    scaled = sums * counts.clamp(min=1).rsqrt()[..., None]
    return scaled[:, : slots.n]


def _neighbours(slots: Slots, offsets: Int[Tensor, " offset"]) -> Int[Tensor, "batch pos offset"]:
    """The slot named at each offset from each token, or `n` for a marker or past either end."""
    reach = max(NEAR_OFFSETS)
    padded = F.pad(slots.of_token, (reach, reach), value=slots.n)
    positions = torch.arange(slots.of_token.shape[1], device=offsets.device)
    return padded[:, reach + positions[:, None] + offsets]


def _at_each_offset(
    contexts: Contexts, weights: Float[Tensor, "offset d_embed d"]
) -> Float[Tensor, "flat d"]:
    """Every context times the matrix of every offset."""
    products = einsum(contexts, weights, "batch pos embed, offset embed d -> batch pos offset d")
    return rearrange(products, "batch pos offset d -> (batch pos offset) d")
