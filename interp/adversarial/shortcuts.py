"""Choosing how `verify` runs free strings: plainly, or by the shortcuts that change no count.

There are two shortcuts for a causal model. Only each input's last answer need be judged, and an
`Extender` may run only its last token.
"""

from dataclasses import replace

import torch

from interp.adversarial.enumeration import Enumerator
from interp.adversarial.judging import SAMPLED_INPUTS, Panel
from interp.adversarial.tree import Tree, free_letters
from interp.models.exactness import agree
from interp.models.extending import Extender, extender_of
from interp.models.family import Family

CHECKED_STEMS = 3
"""How many parts of the tree an extender is tried on."""
INPUTS_PER_STEM = 1024
CHECKED_PER_BROOD = 32
"""How many of the children in each brood there are also run on the model itself."""


def plain_enumerator(family: Family, arbiter: Family, lengths: tuple[int, ...]) -> Enumerator:
    """One that judges every answer of every input, by the model's own pass."""
    task = family.require_task()
    sample = task.uniform(SAMPLED_INPUTS, lengths[-1], torch.Generator().manual_seed(0))
    return Enumerator(task, Panel.of(family, arbiter, sample), lengths, last_only=False)


def with_shortcuts(plain: Enumerator, family: Family, max_len: int) -> Enumerator:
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
    return replace(last_only, panel=plain.panel.through(extender, n_tokens))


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
