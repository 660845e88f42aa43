"""Taking a Transformer's training steps through the fast pass, which skips what no loss needs.

It runs on views of the model's own weights, so the gradients arrive there. It is used only once it
has given the model's own gradients.
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.exactness import agree
from interp.models.family import Model
from interp.models.scoring import answer_logits, answer_loss, at_answers
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folding import fold
from interp.models.transformer.forward import last_logits
from interp.models.transformer.trust import fast_weights
from interp.tasks.base import Answers
from interp.training.recipe import training_logits

CHECKED_INPUTS = 4

_is_trusted: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()
"""The check costs more than a step, so it is made once for each model."""


@training_logits.register(TransformerFamily)
def _fastest_logits(
    family: TransformerFamily, toks: Int[Tensor, "batch pos"], answers: Answers
) -> Float[Tensor, "answer out"]:
    if family.model not in _is_trusted:
        _is_trusted[family.model] = _gives_the_same_gradients(family, toks[:CHECKED_INPUTS])
    if _is_trusted[family.model] and len(answers.rows):
        return _fast_logits(family, toks, answers)
    return answer_logits(family, toks, answers)


def _fast_logits(
    family: TransformerFamily, toks: Int[Tensor, "batch pos"], answers: Answers
) -> Float[Tensor, "answer out"]:
    first, last = map(int, answers.positions.aminmax())
    if family.is_causal:  # What follows the last answer changes none.
        toks = toks[:, : last + 1]
    length = toks.shape[1]
    folded = fold(family, length, for_training=True)
    return at_answers(last_logits(folded, toks.to(family.device), length - first), answers, length)


def _gives_the_same_gradients(family: TransformerFamily, toks: Int[Tensor, "batch pos"]) -> bool:
    answers = family.require_task().answers(toks)
    if fast_weights(family, toks.shape[1]) is None or not len(answers.rows):
        return False
    weights = [weight for weight in family.model.parameters() if weight.requires_grad]

    def gradients(logits_of: Callable[[], Tensor]) -> Tensor:
        loss = answer_loss(logits_of(), answers.valid.to(family.device)).mean()
        if not loss.requires_grad:
            return torch.tensor(torch.nan)
        found = torch.autograd.grad(loss, weights, materialize_grads=True)
        return torch.cat([each.flatten() for each in found])

    ours = gradients(partial(_fast_logits, family, toks, answers))
    theirs = gradients(partial(answer_logits, family, toks, answers))
    return agree(family, ours, theirs)
