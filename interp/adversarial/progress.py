"""A verification's progress, and the file that it is resumed from.

Saved counts are a proof only for the same model and task. So the file holds a digest of the model's
weights, settings and hooks, its logits on some inputs, and a digest of every answer judged so far.
"""

import itertools
import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from interp.adversarial.answer_keys import AnswerKey
from interp.adversarial.enumeration import LooksAhead
from interp.adversarial.judging import Exhaustive, Judge, Shard, logits_of
from interp.adversarial.shards import shards_of
from interp.adversarial.tallies import Tally
from interp.errors import InputError
from interp.files import PathLike, require_writable, write_atomically
from interp.fingerprints import code_of, digest, settings_of
from interp.models.exactness import agree
from interp.models.family import Family
from interp.models.scoring import rows_of_logits

PROBED_INPUTS = 256


class Progress:
    """Shards finish in order, so progress is a count of them and their tallies."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.done = 0
        self.covered = 0
        """The sum of those shards' sizes."""
        self.tallies: dict[int, Tally] = defaultdict(Tally)

    def add(self, shard: Shard, tallies: dict[int, Tally]) -> None:
        """Count the next shard as done."""
        for length, tally in tallies.items():
            self.tallies[length].add(tally)
        self.covered += self.judge.size_of(*shard)
        self.done += 1


class SavedProgress(Progress):
    """Progress that starts from a file, if there is one, and is written to it after each shard."""

    judge: Exhaustive

    def __init__(self, judge: Exhaustive, family: Family, path: PathLike) -> None:
        super().__init__(judge)
        self.family = family
        self.file = require_writable(path)
        self.run = _digest_of_run(family, judge)
        self.probe = _probe(family, judge)
        self.answers = ""
        """A digest of the task's answers in the shards that are done."""
        if self.file.exists():
            try:
                self._resume(json.loads(self.file.read_bytes()))
            except (OSError, ValueError, KeyError, TypeError) as error:
                message = f"Cannot resume from {self.file}: {error}. Name a new file."
                raise InputError(message) from error

    def add(self, shard: Shard, tallies: dict[int, Tally]) -> None:
        super().add(shard, tallies)
        self.answers = self._with_answers_of(shard, self.answers)
        saved = {
            "run": self.run,
            "probe": self.probe.tolist(),
            "answers": self.answers,
            "last_only": self.judge.is_last_only,
            "done": self.done,
            "covered": self.covered,
            "tallies": {length: asdict(tally) for length, tally in self.tallies.items()},
        }
        write_atomically(self.file, json.dumps(saved))

    def _resume(self, saved: dict[str, Any]) -> None:
        self._require_same_run(saved)
        # A run judges last answers only, until it finds that something looks ahead.
        if self.judge.is_last_only and not saved["last_only"]:
            raise LooksAhead  # The saved run has already found that.
        if saved["last_only"] and not self.judge.is_last_only:
            return  # This run has just found it, so the saved counts are of no use.
        for length, fields in saved["tallies"].items():
            worst = [tuple(example) for example in fields["worst"]]  # JSON has made them lists.
            self.tallies[int(length)] = Tally(**fields | {"worst": worst})
        self.answers = saved["answers"]
        self.done = int(saved["done"])
        self.covered = int(saved["covered"])

    def _require_same_run(self, saved: dict[str, Any]) -> None:
        if saved["run"] != self.run:
            raise ValueError(
                "it is from another model, task or max_len, side of the split, or greedy"
            )
        if not agree(self.family, torch.tensor(saved["probe"]), self.probe):
            raise ValueError("it is from another model, or one with other hooks")
        answers = ""
        for shard in itertools.islice(shards_of(self.judge), saved["done"]):
            answers = self._with_answers_of(shard, answers)
        if saved["answers"] != answers:
            raise ValueError("it is from another task: some answers have changed")

    def _with_answers_of(self, shard: Shard, answers: str) -> str:
        """A digest of `answers`, itself a digest, and of the task's answers in one more shard."""
        task = self.judge.task
        for toks in self.judge.inputs_of(*shard):
            for chunk in toks.split(rows_of_logits(task, toks)) if len(toks) else ():
                answers = digest(answers, chunk, AnswerKey(task, chunk).table)
        return answers


def _digest_of_run(family: Family, judge: Exhaustive) -> str:
    """Of which inputs are run, and of all that decides what the model does with them."""
    inputs = (list(judge.task.vocab), judge.settings())
    hooks = (family.hooks.users_places, _digests_of_hooks(family, judge.sample(2)))
    return digest(inputs, family.settings(), hooks, *family.model.parameters())


def _digests_of_hooks(family: Family, toks: Int[Tensor, "batch pos"]) -> list[str]:
    """Each hook's code and settings. A value that a run changes, such as a counter, is neither."""
    hooks = family.hooks.users_functions()
    settings_before = [settings_of(hook) for hook in hooks]
    family.run(toks.to(family.device))
    digests = []
    for hook, before in zip(hooks, settings_before, strict=True):
        after = settings_of(hook)
        steady = [old for old, new in zip(before, after, strict=False) if old == new]
        digests.append(digest(*code_of(hook), steady))
    return sorted(digests)


def _probe(family: Family, judge: Exhaustive) -> Float[Tensor, " batch"]:
    """One number for each of some random inputs, which depends on all of its logits."""
    task = family.require_task()
    generator = torch.Generator().manual_seed(0)
    toks = judge.sample(PROBED_INPUTS)
    weights = torch.randn(toks.shape[1], len(task.outputs), generator=generator)
    sums = []
    for chunk in toks.split(family.rows_per_chunk(toks)):
        logits = logits_of(family, chunk).float()
        answering = logits.shape[1]
        sums.append(reduce(logits * weights[-answering:], "batch answering out -> batch", "sum"))
    return torch.cat(sums)
