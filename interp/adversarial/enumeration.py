"""Judging every input under a stem: the unit of work that `verify` hands out.

Where neither the task nor the model looks ahead, an input's earlier answers are those of shorter
inputs, so only its last one is judged. That is checked for every input, and never assumed.
"""

import threading
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.adversarial.answer_keys import AnswerKey, by_parent
from interp.adversarial.tallies import Tally
from interp.adversarial.tree import Brood, Stem, Tree
from interp.models.exactness import agree
from interp.models.extending import Extender
from interp.models.family import Family
from interp.models.precision import flushing_denormals, require_numbers, widened
from interp.models.scoring import answer_margin, at_answers
from interp.tasks.base import Answers, Task

Runner = Family | Extender
"""The model itself, or a fast stand-in that can be sent to a worker without the model."""

_model_in_use = threading.Lock()
"""A run puts the model in evaluation mode and back again, so threads take turns."""


class LooksAhead(Exception):
    """An input's last token changed an earlier answer, of the task or of the model."""


@dataclass(frozen=True)
class Enumerator:
    """All that a worker needs in order to judge some inputs.

    Attributes:
        task: Gives the letters and the right answers.
        lengths: The lengths to judge, after the prefix. 0 is the prefix alone.
        last_only: Whether an input's earlier answers are left to the shorter inputs that have them.
        runner: Gives the logits.
        arbiter: Gives them again in more digits, for a near tie.
        near: A margin closer to zero than this is a near tie.
    """

    task: Task
    lengths: tuple[int, ...]
    last_only: bool
    runner: Runner
    arbiter: Runner
    near: float

    @property
    def max_len(self) -> int:
        return self.lengths[-1]

    def __call__(self, stem: Stem, lengths: range) -> dict[int, Tally]:
        """Tally the inputs of these lengths whose letters begin with `stem`."""
        tallies = {length: Tally() for length in lengths if length in self.lengths}
        extender = self.runner if isinstance(self.runner, Extender) else None
        with torch.no_grad(), flushing_denormals():
            for brood in Tree(self.task, extender).broods(stem, lengths[-1]):
                length = brood.toks.shape[1] - len(self.task.prefix)
                if length in tallies:
                    tallies[length].add(self._tally(brood, self.first_judged(length)))
        return tallies

    def first_judged(self, length: int) -> int:
        """The first position that is judged. The shortest inputs are judged throughout."""
        is_shortest = length == self.lengths[0]
        if is_shortest or not self.last_only:
            return 0
        return len(self.task.prefix) + length - 1

    def _tally(self, brood: Brood, first: int) -> Tally:
        """Judge the children's answers from position `first` on."""
        toks = brood.toks
        key = AnswerKey(self.task, toks)
        if first == 0:
            logits = logits_of(self.runner, toks)
        elif key.extends(AnswerKey(self.task, brood.parents)):
            logits = self._last_logits(brood)
        else:
            raise LooksAhead
        answers = key.answers(first)
        margins = _smallest_margins(toks, logits, answers)

        is_near_tie = margins.abs() < self.near
        near_ties = int(is_near_tie.sum())
        if near_ties:
            margins[is_near_tie] = self._settle(toks[is_near_tie], first)
        return Tally.of(toks, margins, len(answers.rows), near_ties)

    def _last_logits(self, brood: Brood) -> Float[Tensor, "child 1 out"]:
        """Those at the children's new letter, once it is known to change no earlier ones."""
        if not isinstance(self.runner, Family):  # An extender never sees a later token.
            assert brood.last_logits is not None
            return require_numbers(brood.last_logits).cpu()[:, None]
        logits = logits_of(self.runner, brood.toks)
        earlier = by_parent(logits[:, :-1], len(brood.parents))
        # Even a causal model can be shown later tokens, by a hook.
        if not agree(self.runner, earlier, logits_of(self.runner, brood.parents)):
            raise LooksAhead
        return logits[:, -1:]

    def _settle(self, toks: Int[Tensor, "batch pos"], first: int) -> Float[Tensor, " batch"]:
        """The smallest margins of some inputs, as the arbiter sees them."""
        answers = AnswerKey(self.task, toks).answers(first)
        return _smallest_margins(toks, logits_of(self.arbiter, toks), answers)


def logits_of(
    runner: Runner, toks: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch answering out"]:
    """Those of whole inputs, on the CPU."""
    if isinstance(runner, Extender):
        return require_numbers(runner.logits(toks)).cpu()
    with _model_in_use:
        chunks = toks.to(runner.device).split(runner.rows_per_chunk(toks))
        return torch.cat([runner.run(chunk).logits.cpu() for chunk in chunks])


def _smallest_margins(
    toks: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch answering out"], answers: Answers
) -> Float[Tensor, " batch"]:
    """For each input, and infinite if no answer counts. The logits are of its last positions."""
    judged_logits = widened(at_answers(logits, answers, toks.shape[1]))
    each_answer = answer_margin(judged_logits, answers.valid).double()
    margins = torch.full((len(toks),), torch.inf, dtype=torch.float64)
    return margins.scatter_reduce_(0, answers.rows, each_answer, "amin")
