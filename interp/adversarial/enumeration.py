"""Running every input under a prefix: the unit of work that `verify` hands out."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.adversarial.failures import is_causal
from interp.circuits.exactness import tolerance
from interp.circuits.folded import Folded
from interp.circuits.step import Past, block_step, embed
from interp.limits import chunk_rows
from interp.models.masks import hidden_keys
from interp.models.running import flushing_denormals, require_numbers
from interp.models.scoring import answer_margin, score
from interp.models.transformer import Model
from interp.tasks.base import Task

KEPT = 20
"""Failures kept as examples for each length."""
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
        self.worst = sorted([*self.worst, *map(tuple, other.worst)])[:KEPT]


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
        root = torch.tensor([[*self.task.prefix, *stem]], dtype=torch.long)
        with torch.no_grad(), flushing_denormals():
            pasts = (
                _steps(self.ours, root)[1] if isinstance(self.ours, Folded) and root.numel() else []
            )
            for toks, logits in self._descend(root, pasts, lengths[-1] - len(stem)):
                if (length := toks.shape[1] - len(self.task.prefix)) in lengths:
                    tallies[length].add(self._tally(toks, logits))
        return tallies

    def _descend(
        self, parents: Int[Tensor, "parent pos"], pasts: list[Past], levels: int
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Depth first, a chunk of parents at a time, so that memory is bounded."""
        letters = torch.tensor(self.task.alphabet)
        width = self.ours.W_E.shape[1] if isinstance(self.ours, Folded) else 64
        step = chunk_rows(4 * width * (len(letters) + parents.shape[1]))
        for first in range(0, len(parents), step):
            some = parents[first : first + step]
            toks = some.new_empty(len(some), len(letters), some.shape[1] + 1)
            toks[..., :-1], toks[..., -1] = some[:, None], letters
            known = [(k[first : first + step], v[first : first + step]) for k, v in pasts]
            logits, new = None, list[Past]()
            if isinstance(self.ours, Folded):
                logits, new = _children(self.ours, some, letters, known)
            yield toks.flatten(0, 1), logits
            if levels > 1:
                longer = [
                    _extended(x, known[i] if known else None, len(some)) for i, x in enumerate(new)
                ]
                yield from self._descend(toks.flatten(0, 1), longer, levels - 1)

    def _margins(self, model: Model | Folded, toks: Tensor, logits: Tensor | None) -> Tensor:
        """Each input's margin, which is infinite where nothing counts."""
        margins = torch.full((len(toks),), torch.inf, dtype=torch.float64)
        if isinstance(model, Folded):
            logits = _steps(model, toks)[0] if logits is None else logits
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


def _steps(folded: Folded, toks: Tensor) -> tuple[Float[Tensor, "batch out"], list[Past]]:
    """The logits at the last position, and every layer's keys and values."""
    toks = toks.to(folded.W_E.device)
    resid, pasts = embed(folded, toks, slice(toks.shape[1])), []
    for index, layer in enumerate(folded.layers):
        resid, past = block_step(layer, resid, hidden_keys(folded.masks, index, toks, True))
        pasts.append(past)
    return folded.unembed(resid[:, -1]), pasts


def _children(
    folded: Folded, parents: Tensor, letters: Tensor, pasts: list[Past]
) -> tuple[Float[Tensor, "child out"], list[Past]]:
    """All children of a parent go through as one sequence, in which siblings cannot see each other."""
    parents, letters = parents.to(folded.W_E.device), letters.to(folded.W_E.device)
    position = parents.shape[1]
    resid, new = embed(folded, letters[None], slice(position, position + 1)), []
    siblings = ~torch.eye(len(letters), dtype=torch.bool, device=letters.device)
    for index, layer in enumerate(folded.layers):
        one = torch.cat([parents[:1], letters[None, :1]], 1)
        row = hidden_keys(folded.masks, index, one, True)[0, 0, -1]
        hidden = torch.cat([row[:-1].expand(len(letters), -1), siblings | row[-1]], 1)
        resid, past = block_step(layer, resid, hidden[None, None], pasts[index] if pasts else None)
        new.append(past)
    return folded.unembed(resid.expand(len(parents), -1, -1)).flatten(0, 1), new


def _extended(new: Past, old: Past | None, parents: int) -> Past:
    """Each child's keys and values: its parent's, and then its own."""
    own = [x.expand(parents, -1, -1, -1).flatten(0, 1)[:, None] for x in new]
    if old is not None:
        each = len(own[0]) // parents
        own = [
            torch.cat([a.repeat_interleave(each, 0), b], 1) for a, b in zip(old, own, strict=True)
        ]
    return own[0], own[1]
