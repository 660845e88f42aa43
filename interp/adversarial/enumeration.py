"""Running every input under a prefix: the unit of work that `verify` hands out.

Where neither the task nor the model looks ahead, an input's earlier answers are those of shorter
inputs, so only its last one is judged. That is checked for every input, and never assumed.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.adversarial.answer_keys import AnswerKey
from interp.circuits.folded import Folded
from interp.circuits.step import run_steps, sibling_step
from interp.legacy.exactness import agree
from interp.legacy.running import (
    device_of,
    flushing_denormals,
    require_numbers,
    rows_per_chunk,
    run_cached,
    widened,
)
from interp.legacy.scoring import answer_margin
from interp.limits import LOGIT_ELEMENTS, chunk_rows
from interp.models.transformer.versions import Model
from interp.tasks.base import Answers, Task

KEPT = 20
"""Failures kept as examples for each length."""
Pasts = Float[Tensor, "layer 2 head d_head _pos _parent"]
"""Keys and values of the positions so far."""

_model_in_use = threading.Lock()


class LooksAhead(Exception):
    """An input's last token changed an earlier answer, of the task or of the model."""


@dataclass
class Tally:
    """What is known so far about inputs of one length."""

    inputs: int = 0
    judged: int = 0
    failures: int = 0
    near_ties: int = 0
    smallest_margin: float = torch.inf
    worst: list[tuple[float, list[int]]] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.inputs += other.inputs
        self.judged += other.judged
        self.failures += other.failures
        self.near_ties += other.near_ties
        self.smallest_margin = min(self.smallest_margin, other.smallest_margin)
        self.worst = sorted(self.worst + other.worst)[:KEPT]


class Brood(NamedTuple):
    """Some inputs, each followed by each letter in turn."""

    parents: Int[Tensor, "parent pos"]
    toks: Int[Tensor, "child longer"]
    last_logits: Float[Tensor, "child out"] | None
    """From the fast pass, if it is in use."""


@dataclass(frozen=True)
class Enumerator:
    """Holds a model and its float64 copy, or their folded views, which can be sent to workers."""

    task: Task
    lengths: tuple[int, ...]
    """The lengths to judge, after the prefix. 0 is the prefix alone."""
    last_only: bool
    """Whether to leave an input's earlier answers to the shorter inputs that have them too."""
    ours: Model | Folded
    precise: Model | Folded
    near: float
    """Margins closer to zero than this are settled by `precise`."""

    def __call__(self, stem: tuple[int, ...], lengths: range) -> dict[int, Tally]:
        """Tally the inputs of these lengths whose letters begin with `stem`."""
        tallies = {length: Tally() for length in lengths if length in self.lengths}
        with torch.no_grad(), flushing_denormals():
            for brood in self.broods(stem, lengths[-1]):
                if (length := brood.toks.shape[1] - len(self.task.prefix)) in tallies:
                    tallies[length].add(self._tally(brood, self.first_judged(length)))
        return tallies

    def first_judged(self, length: int) -> int:
        """The first position that is judged. The shortest inputs are judged throughout."""
        is_shortest = length == self.lengths[0]
        return len(self.task.prefix) + length - 1 if self.last_only and not is_shortest else 0

    def broods(self, stem: tuple[int, ...], length: int) -> Iterator[Brood]:
        """Every input of up to `length` letters that begins with `stem`, and those that it does."""
        given = [[token] for token in (*self.task.prefix, *stem)]
        choices = given + [list(self.task.alphabet)] * (length - len(stem))
        return self._descend(torch.empty(1, 0, dtype=torch.long), None, choices)

    def _descend(
        self, parents: Int[Tensor, "parent pos"], pasts: Pasts | None, choices: list[list[int]]
    ) -> Iterator[Brood]:
        """Depth first, a chunk of parents at a time, so that memory is bounded."""
        letters, length = torch.tensor(choices[0]), parents.shape[1] + 1
        width = self.ours.W_E.shape[1] if isinstance(self.ours, Folded) else 16
        step = chunk_rows(3 * width * (len(letters) + length - 1))
        step = max(1, min(step, LOGIT_ELEMENTS // (len(letters) * length * len(self.task.outputs))))
        for first in range(0, len(parents), step):
            some, logits, longer = parents[first : first + step], None, None
            toks = some.new_empty(len(letters), len(some), length)
            toks[..., :-1], toks[..., -1] = some, letters[:, None]
            if isinstance(self.ours, Folded):
                known = None if pasts is None else pasts[..., first : first + step]
                logits, longer = _children(self.ours, letters, known, len(choices) > 1)
            yield Brood(some, toks.flatten(0, 1), logits)
            if len(choices) > 1:
                yield from self._descend(toks.flatten(0, 1), longer, choices[1:])

    def _tally(self, brood: Brood, first: int) -> Tally:
        toks, key = brood.toks, AnswerKey(self.task, brood.toks)
        if first and not key.extends(AnswerKey(self.task, brood.parents)):
            raise LooksAhead
        if first and brood.last_logits is not None:
            logits = require_numbers(brood.last_logits).cpu()[:, None]
        else:
            logits = _logits(self.ours, toks)
            if first:
                self._require_causal(logits, brood.parents)
            logits = logits[:, first:]
        answers = key.answers(first)
        margins = _smallest_margins(logits, answers, first)
        if ties := int((near := margins.abs() < self.near).sum()):
            close = AnswerKey(self.task, toks[near]).answers(first)
            margins[near] = _smallest_margins(_logits(self.precise, toks[near]), close, 0)
        failing = (margins <= 0).nonzero()[:, 0]
        worst = failing[margins[failing].argsort(stable=True)[:KEPT]]
        examples = list(zip(margins[worst].tolist(), toks[worst].tolist(), strict=True))
        return Tally(
            len(toks), len(answers.rows), len(failing), ties, float(margins.min()), examples
        )

    def _require_causal(self, logits: Tensor, parents: Tensor) -> None:
        """A hook can let a causal model see later tokens."""
        earlier = logits[:, :-1].unflatten(0, (-1, len(parents)))
        if not agree(self.ours, earlier, _logits(self.ours, parents)):
            raise LooksAhead


def _logits(
    model: Model | Folded, toks: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos out"]:
    """On the CPU."""
    if isinstance(model, Folded):
        return require_numbers(model.unembed(run_steps(model, toks.to(model.W_E.device))[0])).cpu()
    with _model_in_use:
        chunks = toks.to(device_of(model)).split(rows_per_chunk(model, toks))
        return torch.cat([run_cached(model, chunk, ())[0].cpu() for chunk in chunks])


def _smallest_margins(
    logits: Float[Tensor, "batch _pos out"], answers: Answers, start: int
) -> Float[Tensor, " batch"]:
    """For each input, infinite if nothing counts. The logits begin at position `start`."""
    places = answers.rows * logits.shape[1] + answers.positions - start
    logits = widened(logits)
    each = answer_margin(logits.flatten(0, 1).index_select(0, places), answers.valid)
    margins = torch.full((len(logits),), torch.inf, dtype=torch.float64)
    return margins.scatter_reduce_(0, answers.rows, each.double(), "amin")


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
