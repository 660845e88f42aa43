"""Running every input under a prefix: the unit of work that `verify` hands out."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.exactness import tolerance
from interp.circuits.folded import Folded
from interp.circuits.step import run_steps, sibling_step
from interp.limits import chunk_rows
from interp.models.running import flushing_denormals, require_numbers
from interp.models.scoring import answer_margin, score
from interp.models.transformer import Model, is_causal
from interp.tasks.base import Task

KEPT = 20
"""Failures kept as examples for each length."""
Pasts = Float[Tensor, "layer 2 head d_head _pos _parent"]
"""Keys and values of the positions so far."""

_model_in_use = threading.Lock()


@dataclass
class Tally:
    """What is known so far about inputs of one length."""

    inputs: int = 0
    failures: int = 0
    near_ties: int = 0
    smallest_margin: float = torch.inf
    worst: list[tuple[float, list[int]]] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.inputs += other.inputs
        self.failures += other.failures
        self.near_ties += other.near_ties
        self.smallest_margin = min(self.smallest_margin, other.smallest_margin)
        self.worst = sorted(self.worst + other.worst)[:KEPT]


@dataclass(frozen=True)
class Enumerator:
    """Holds a model and its float64 copy, or their folded views, which can be sent to workers."""

    task: Task
    ours: Model | Folded
    precise: Model | Folded
    near: float
    """Margins closer to zero than this are settled in float64."""

    def __call__(self, stem: tuple[int, ...], lengths: range) -> dict[int, Tally]:
        """Tally the inputs of these lengths whose letters begin with `stem`."""
        tallies = {length: Tally() for length in lengths}
        given = [[token] for token in (*self.task.prefix, *stem)]
        choices = given + [list(self.task.alphabet)] * (lengths[-1] - len(stem))
        with torch.no_grad(), flushing_denormals():
            for toks, logits in self._descend(torch.empty(1, 0, dtype=torch.long), None, choices):
                if (length := toks.shape[1] - len(self.task.prefix)) in lengths:
                    tallies[length].add(self._tally(toks, logits))
        return tallies

    def _descend(
        self, parents: Int[Tensor, "parent pos"], pasts: Pasts | None, choices: list[list[int]]
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Depth first, a chunk of parents at a time, so that memory is bounded."""
        letters = torch.tensor(choices[0])
        width = self.ours.W_E.shape[1] if isinstance(self.ours, Folded) else 16
        step = chunk_rows(3 * width * (len(letters) + parents.shape[1]))
        for first in range(0, len(parents), step):
            some, logits, longer = parents[first : first + step], None, None
            toks = some.new_empty(len(letters), len(some), some.shape[1] + 1)
            toks[..., :-1], toks[..., -1] = some, letters[:, None]
            if isinstance(self.ours, Folded):
                known = None if pasts is None else pasts[..., first : first + step]
                logits, longer = _children(self.ours, letters, known, len(choices) > 1)
            yield toks.flatten(0, 1), logits
            if len(choices) > 1:
                yield from self._descend(toks.flatten(0, 1), longer, choices[1:])

    def _margins(self, model: Model | Folded, toks: Tensor, logits: Tensor | None) -> Tensor:
        """Each input's margin, which is infinite where nothing counts."""
        margins = torch.full((len(toks),), torch.inf, dtype=torch.float64)
        if isinstance(model, Folded):
            if logits is None:
                logits = model.unembed(run_steps(model, toks.to(model.W_E.device))[0][:, -1])
            rows, _, valid = self.task.final_answers(toks)
            logits = require_numbers(logits).cpu()
            found = answer_margin(logits if len(rows) == len(toks) else logits[rows], valid)
            return margins.index_put_((rows,), found.double())
        with _model_in_use:
            scores = score(model, self.task, toks)
        kept = scores.positions >= (toks.shape[1] - 1) * is_causal(model)
        return margins.scatter_reduce_(0, scores.rows[kept], scores.margin[kept].double(), "amin")

    def _tally(self, toks: Tensor, logits: Tensor | None) -> Tally:
        margins = self._margins(self.ours, toks, logits)
        if ties := int((near := margins.abs() < self.near).sum()):
            margins[near] = self._margins(self.precise, toks[near], None)
        failing = (margins <= 0).nonzero()[:, 0]
        worst = failing[margins[failing].argsort(stable=True)[:KEPT]]
        examples = list(zip(margins[worst].tolist(), toks[worst].tolist(), strict=True))
        return Tally(len(toks), len(failing), ties, float(margins.min()), examples)


def near_tie(logits: Tensor) -> float:
    return max(1e-3, tolerance(logits.dtype) * float(logits.abs().max()))


def _children(
    folded: Folded, letters: Int[Tensor, " letter"], pasts: Pasts | None, keep: bool
) -> tuple[Float[Tensor, "child out"], Pasts | None]:
    """The logits after each letter follows each parent and, with `keep`, the children's pasts."""
    if pasts is None:
        pasts = folded.W_E.new_empty(len(folded.layers), 2, *folded.layers[0].W_O.shape[:2], 0, 1)
    *shape, position, parents = pasts.shape
    letters = letters.to(pasts.device)
    longer = pasts.new_empty(*shape, position + 1, len(letters), parents * keep)
    resid = folded.embed(letters[:, None], position)
    for index, layer in enumerate(folded.layers):
        hidden = folded.hidden(index, letters.new_zeros(1, position + 1))[0, 0, -1]
        resid, own = sibling_step(layer, resid, pasts[index], hidden)
        if keep:
            longer[index, ..., :-1, :, :] = pasts[index, ..., None, :]
            longer[index, ..., -1, :, :] = own
    return folded.unembed(resid).flatten(0, 1), longer.flatten(-2) if keep else None
