"""A verification's progress, and the file that it is resumed from.

Saved counts are a proof only for the same model and task. So the file holds a digest of the model's
weights, config and hooks, its logits on some inputs, and a digest of every answer judged so far.
"""

import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from interp.adversarial.answer_keys import AnswerKey
from interp.adversarial.enumeration import Enumerator, LooksAhead, Tally
from interp.errors import InputError
from interp.files import PathLike, require_writable, write_atomically
from interp.fingerprints import code_of, digest, settings_of
from interp.legacy.exactness import agree
from interp.legacy.hooks import hooked_sites, users_hooks
from interp.legacy.inputs import as_tokens
from interp.legacy.running import rows_per_chunk, run_cached
from interp.limits import LOGIT_ELEMENTS
from interp.models.transformer.config_fields import IRRELEVANT, fields_of
from interp.models.transformer.masks import masks_of
from interp.models.transformer.versions import Model

Shard = tuple[tuple[int, ...], range]
"""The letters that some inputs begin with, and their lengths."""

PROBED_INPUTS = 256


class Progress:
    """Shards finish in order, so progress is a count of them and their tallies."""

    def __init__(self, enumerator: Enumerator) -> None:
        self.enumerator, self.done = enumerator, 0
        self.tallies = {length: Tally() for length in enumerator.lengths}

    @property
    def inputs(self) -> int:
        return sum(tally.inputs for length, tally in self.tallies.items() if length)

    def add(self, shard: Shard, tallies: dict[int, Tally]) -> None:
        for length, tally in tallies.items():
            self.tallies[length].add(tally)
        self.done += 1


class SavedProgress(Progress):
    """Progress that starts from a file, if there is one, and is written to it after each shard."""

    def __init__(
        self, enumerator: Enumerator, model: Model, path: PathLike, shards: Iterable[Shard]
    ) -> None:
        super().__init__(enumerator)
        self.file = require_writable(path)
        self.run = _describe_run(model, enumerator)
        self.probe = _probe(model, enumerator)
        self.answers = ""
        """A digest of the task's answers in the shards that are done."""
        if self.file.exists():
            try:
                self._resume(json.loads(self.file.read_bytes()), model, shards)
            except (OSError, ValueError, KeyError, TypeError) as error:
                message = f"Cannot resume from {self.file}: {error}. Name a new file."
                raise InputError(message) from error

    def _resume(self, saved: Any, model: Model, shards: Iterable[Shard]) -> None:
        if saved["run"] != self.run:
            raise ValueError("it is from another model, task or max_len")
        if not agree(model, torch.tensor(saved["probe"]), self.probe):
            raise ValueError("it is from another model, or one with other hooks")
        for shard in itertools.islice(shards, saved["done"]):
            self._note_answers(shard)
        if saved["answers"] != self.answers:
            raise ValueError("it is from another task: some answers have changed")
        # A run judges last answers only, until it finds that something looks ahead.
        if self.enumerator.last_only and not saved["last_only"]:
            raise LooksAhead  # The saved run has already found that.
        if saved["last_only"] and not self.enumerator.last_only:
            self.answers = ""  # This run has just found it, so the saved counts are of no use.
            return
        for length, tally in saved["tallies"].items():
            self.tallies[int(length)] = Tally(**tally | {"worst": [*map(tuple, tally["worst"])]})
        self.done = int(saved["done"])

    def _note_answers(self, shard: Shard) -> None:
        (stem, lengths), task = shard, self.enumerator.task
        start, letters = torch.tensor([*task.prefix, *stem]).long(), torch.tensor(task.alphabet)
        for length in (each for each in lengths if each and each in self.tallies):
            choices = [*start[:, None], *[letters] * (length - len(stem))]
            toks = torch.cartesian_prod(*choices).view(-1, len(choices))
            for some in toks.split(max(1, LOGIT_ELEMENTS // (toks.shape[1] * len(task.outputs)))):
                self.answers = digest(self.answers, AnswerKey(task, some).table)

    def add(self, shard: Shard, tallies: dict[int, Tally]) -> None:
        super().add(shard, tallies)
        self._note_answers(shard)
        saved = {
            "run": self.run,
            "probe": self.probe.tolist(),
            "answers": self.answers,
            "last_only": self.enumerator.last_only,
            "done": self.done,
            "tallies": {length: asdict(tally) for length, tally in self.tallies.items()},
        }
        write_atomically(self.file, json.dumps(saved))


def _describe_run(model: Model, enumerator: Enumerator) -> str:
    task = enumerator.task
    inputs = enumerator.lengths[-1], [*task.vocab], [*task.prefix], [*task.alphabet]
    config = {k: v for k, v in sorted(fields_of(model.cfg).items()) if k not in IRRELEVANT}
    hooks = (
        hooked_sites(model),
        _describe_hooks(model, task.uniform(2, enumerator.lengths[-1], torch.Generator())),
    )
    return digest(inputs, config, masks_of(model), hooks, *model.parameters())


def _describe_hooks(model: Model, toks: Tensor) -> list[str]:
    """Each hook's code and settings. A value that a run changes, such as a counter, is neither."""
    hooks = users_hooks(model)
    before = [settings_of(hook) for hook in hooks]
    run_cached(model, as_tokens(model, toks), ())
    described = []
    for hook, earlier in zip(hooks, before, strict=True):
        steady = [old for old, new in zip(earlier, settings_of(hook), strict=False) if old == new]
        described.append(digest(*code_of(hook), steady))
    return sorted(described)


def _probe(model: Model, enumerator: Enumerator) -> Tensor:
    """One number for each of some random inputs, which depends on all of its logits."""
    task, generator = enumerator.task, torch.Generator().manual_seed(0)
    toks = as_tokens(model, task.uniform(PROBED_INPUTS, enumerator.lengths[-1], generator))
    weights = torch.randn(toks.shape[1], len(task.outputs), generator=generator)
    chunks = (run_cached(model, some, ())[0] for some in toks.split(rows_per_chunk(model, toks)))
    return torch.cat([(logits.cpu().float() * weights).sum((1, 2)) for logits in chunks])
