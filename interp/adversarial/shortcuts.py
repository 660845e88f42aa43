"""Choosing how `verify` runs the inputs: plainly, or by the shortcuts that change no count.

There are two shortcuts for a causal model. Only each input's last answer need be judged, and an
`Extender` may run only its last token.
"""

from dataclasses import replace

import torch

from interp.adversarial.enumeration import Enumerator
from interp.adversarial.tree import Tree, free_letters
from interp.models.batching import require_rows_alike
from interp.models.exactness import agree
from interp.models.extending import Extender, extender_of
from interp.models.family import Family
from interp.models.precision import largest, tolerance

NEAR_TIE = 1e-3
"""A margin this small is always settled by the arbiter, if there is one."""
SAMPLED_INPUTS = 16
"""How many inputs are run to see how large the logits are, and so how large their rounding is."""

CHECKED_STEMS = 3
"""How many parts of the tree an extender is tried on."""
INPUTS_PER_STEM = 1024
CHECKED_PER_BROOD = 32
"""How many of the children in each brood there are also run on the model itself."""


def arbiter_of(family: Family) -> Family:
    """What settles a near tie: a copy in float64, with the user's hooks.

    In half precision, rounding is a large part of what the model does, so it speaks for itself. So
    does a model that cannot run in float64, because of its kernels or its hooks.
    """
    if family.dtype != torch.float32:
        return family
    try:
        precise = family.in_float64()
        precise.run(family.require_task().sample(2).toks.to(precise.device))
    except (RuntimeError, TypeError):
        return family
    return precise


def plain_enumerator(
    family: Family, arbiter: Family, lengths: tuple[int, ...], max_len: int
) -> Enumerator:
    """One that judges every answer of every input, by the model's own pass."""
    task = family.require_task()
    generator = torch.Generator().manual_seed(0)
    sample = task.uniform(SAMPLED_INPUTS, max_len, generator).to(family.device)
    require_rows_alike(family, sample)
    logits = family.run(sample).logits
    rounding = tolerance(logits.dtype) * largest(logits)
    near = 0.0 if arbiter is family else max(NEAR_TIE, rounding)
    return Enumerator(task, lengths, last_only=False, runner=family, arbiter=arbiter, near=near)


def with_shortcuts(plain: Enumerator, family: Family, arbiter: Family, max_len: int) -> Enumerator:
    """The plain enumerator, with each shortcut that this model and task allow."""
    task = plain.task
    has_every_length = len(plain.lengths) == max_len
    if not family.is_causal or family.answers_once or not has_every_length:
        return plain

    last_only = replace(plain, last_only=True)
    if task.prefix and task.labelling_fault(torch.tensor([task.prefix])) is None:
        last_only = replace(last_only, lengths=(0, *plain.lengths))

    n_tokens = len(task.prefix) + max_len
    extender = extender_of(family, n_tokens)
    if extender is None or not _matches_model(extender, family, max_len):
        return last_only
    precise_extender = extender if arbiter is family else extender_of(arbiter, n_tokens)
    if precise_extender is None:
        return last_only
    return replace(last_only, runner=extender, arbiter=precise_extender)


def _matches_model(extender: Extender, family: Family, max_len: int) -> bool:
    """Whether it gives the model's own logits at every length, under a few random stems."""
    task = family.require_task()
    stem_length = max_len - free_letters(task, INPUTS_PER_STEM, max_len)
    n_stems = CHECKED_STEMS if stem_length else 1
    beginnings = task.uniform(n_stems, stem_length, torch.Generator().manual_seed(0))
    for stem in beginnings[:, len(task.prefix) :].tolist():
        for _, toks, ours in Tree(task, extender).broods(tuple(stem), max_len):
            rows = torch.linspace(0, len(toks) - 1, CHECKED_PER_BROOD).long().unique()
            theirs = family.run(toks[rows].to(family.device)).logits[:, -1]
            if ours is None or not agree(family, ours[rows], theirs):
                return False
    return True
