"""Finding the strongest paths without listing them all."""

import heapq
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.paths import Path, Through, in_order
from interp.circuits.splitting import Mean
from interp.circuits.trace import Trace
from interp.models.requests import Request
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.trust import Runner

OPENINGS_PER_PATH = 20
"""How many heads may be opened for each path that is asked for."""


class Weigher:
    """Says how much paths weigh, on one chunk's worth of the inputs, spread over the batch.

    A weight is the size of a term at the `counted` places, once any mean has been subtracted.
    """

    def __init__(
        self,
        family: TransformerFamily,
        folded: Folded,
        request: Request,
        reference: Request | None,
        counted: Bool[Tensor, "batch pos"],
        through: Through,
    ) -> None:
        budget = family.rows_per_chunk(request.batch.toks)
        with_answers = counted.any(1).nonzero()[:, 0]
        rows = with_answers[request.batch[with_answers].spread(budget)]
        sample = request[rows]
        self.counted = counted[rows]
        self.reference = None if reference is None else reference[reference.batch.spread(budget)]
        self.parts = list(sample.parts())
        self.reference_parts = [] if self.reference is None else list(self.reference.parts())
        run = Runner(family, folded, sample.batch)
        self.traces = [
            Trace(run, part.toks, through=through) for part in (*self.parts, *self.reference_parts)
        ]
        self.direction = folded.unembed.columns(request.columns).W

    def ways_into(self, ending: Path, directions: dict[Path, Tensor]) -> list[tuple[Path, float]]:
        """Each source and head that can come before `ending`, and the weight of all such paths."""
        terms = []
        for trace, part in zip(self.traces, (*self.parts, *self.reference_parts), strict=True):
            starts, values = trace.ways_into(ending, directions)
            positions = part.readout.positions
            terms.append(values[:, :, positions] / trace.scales[-1][:, positions])
        return list(zip(starts, self._weights(terms).tolist(), strict=True))

    def _weights(self, terms_by_part: list[Tensor]) -> Float[Tensor, " term"]:
        own = terms_by_part[: len(self.parts)]
        if self.reference is not None:
            mean = Mean(self.reference, terms_by_part[len(self.parts) :])
            own = [x - mean.for_part(part) for x, part in zip(own, self.parts, strict=True)]
        weights = []
        for terms, part in zip(own, self.parts, strict=True):
            sizes = part.readout.pick(terms).abs().sum(-1)
            places = self.counted[part.rows, : part.length][:, part.readout.positions].to(sizes)
            weights.append(einsum(sizes, places, "term batch pos, batch pos -> term"))
        return torch.stack(weights).sum(0)


class _Candidate(NamedTuple):
    """These sort heaviest first."""

    minus_weight: float
    is_open: bool
    """Whether it stands for all the paths that end in this way, or else is one whole path."""
    path: Path


def strongest_paths(weigher: Weigher, top_k: int, max_length: int | None) -> list[Path]:
    """Best first: open the head whose paths weigh most together, until `top_k` paths are whole."""
    trace = weigher.traces[0]
    queue: list[_Candidate] = []
    directions: dict[Path, Tensor] = {(): weigher.direction}

    def open_up(ending: Path) -> None:
        """Queue each way into the first head of `ending`."""
        if ending:
            directions[ending] = trace.pull_back(ending[0], directions[ending[1:]])
        for start, weight in weigher.ways_into(ending, directions):
            if max_length is None or len(start + ending) <= max_length:
                is_open = start not in trace.sources
                heapq.heappush(queue, _Candidate(-weight, is_open, start + ending))

    open_up(())
    whole: list[Path] = []
    while queue and len(whole) < top_k:
        best = heapq.heappop(queue)
        if not best.is_open:
            whole.append(best.path)
        elif len(directions) < OPENINGS_PER_PATH * top_k:
            open_up(best.path)
    return in_order(whole)
