"""Pair models as the generic tools see them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.limits import chunk_rows
from interp.models.family import Family, Header, Sizes, Weights
from interp.models.pair.importer import read_paper_export
from interp.models.pair.model import PairConfig, PairModel
from interp.models.pair.sites import AXES, state_sites
from interp.models.pair.start import find_slots
from interp.models.vocabulary import Vocabulary
from interp.models.weights import require_weights
from interp.sites import Site
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs, NamedInput, require_one_length
from interp.tasks.search.layout import size_of
from interp.tasks.search.task import SearchTask

DEFAULT_VERTICES = 49
PROBED_VERTICES = 13
SAMPLED_QUESTIONS = 256
"""How many questions are looked at, to see how many vertices they use."""


class PairFamily(Family):
    """A pair model reads search questions of any size, and answers once, with a logit by name."""

    name = "pair model"
    advice = "depth_readout, logit_by_layer, witness_tree, walk_attribution and patch"
    answers_once = True
    works_in_place = False
    private_axes = ("u", "v")
    checkpoint_kind = "pair"
    suffixes = (".json",)

    model: PairModel

    @staticmethod
    def accepts(model: object) -> bool:
        return isinstance(model, PairModel)

    @property
    def sizes(self) -> Sizes:
        """Those at the task's size. Other sizes are read too."""
        task = self.require_task()
        return Sizes(len(task.vocab), len(task.outputs), task.seq_len, self.model.cfg.d_state)

    def site_axes(self, length: int) -> dict[Site, tuple[str, ...]]:
        depth = self.model.depth(size_of(length))
        sites = map(Site.parse, self.hooks.points)
        return {site: AXES for site in sites if site.layer is None or site.layer < depth}

    def state_sites(self, length: int) -> list[Site]:
        return list(state_sites(self.model.depth(size_of(length))))

    def default_task(self) -> Task:
        return SearchTask(self.model.cfg.vertices or DEFAULT_VERTICES)

    def require_fit(self, task: Task) -> None:
        if not isinstance(task, SearchTask):
            raise InputError(f"A pair model answers search questions, not {task.name}.")
        vertices = self.model.cfg.vertices
        if vertices not in (None, task.vertices):
            raise InputError(f"The model reads size {vertices}, not {task.vertices}.")

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        return self.model.encode(text)

    def require_readable(self, batch: Batch) -> None:
        require_one_length(batch)  # The model checks the layout itself.

    def outputs(self, length: int) -> Vocabulary:
        return Vocabulary(size_of(length) + 1)

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        return " ".join(map(str, toks.tolist()))

    def logits(
        self, toks: Int[Tensor, "batch pos"], **options: Any
    ) -> Float[Tensor, "batch 1 name"]:
        return self.model(toks, **options)[:, None]

    def rows_per_chunk(self, toks: Int[Tensor, "batch pos"], outputs: int | None = None) -> int:
        vertices = find_slots(toks[:SAMPLED_QUESTIONS]).n
        return chunk_rows(2 * self.model.cfg.d_state * vertices**2)

    def strangers(self, toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        return toks  # Rolled tokens would not be a question, so they get only each other.

    def probe_tokens(self, length: int = 0, rows: int = 4) -> Int[Tensor, "batch pos"]:
        size = self.model.cfg.vertices or PROBED_VERTICES
        return SearchTask(size).sample(rows).toks.to(self.device)

    def axis_labels(self, inputs: Inputs, batch: Batch) -> Mapping[str, Sequence[Hashable]]:
        """A question's own names; or else the ids, if all the questions use the same ones."""
        if isinstance(inputs, NamedInput):
            ids = inputs.ids_at(batch.length)
            return dict.fromkeys(self.private_axes, sorted(ids, key=ids.__getitem__))
        names = find_slots(batch.toks).names
        if (names == names[0]).all():
            return dict.fromkeys(self.private_axes, names[0].tolist())
        return dict.fromkeys(self.private_axes, range(names.shape[1]))

    def require_aligned(self, clean: Batch, corrupt: Batch) -> None:
        if not find_slots(clean.toks).names.equal(find_slots(corrupt.toks).names):
            raise InputError("Each clean question and its corrupt one must have the same vertices.")

    def describe(self) -> tuple[Header, Weights]:
        return {"architecture": asdict(self.model.cfg)}, dict(self.model.named_parameters())

    @classmethod
    def rebuild(cls, header: Header, weights: Weights) -> PairModel:
        config = PairConfig(**header["architecture"])
        with torch.device("meta"):  # Shapes are checked before anything is allocated.
            empty = PairModel(config)
        require_weights(weights, {name: tuple(w.shape) for name, w in empty.named_parameters()})
        model = PairModel(config, torch.Generator()).eval()
        for name, weight in model.named_parameters():
            weight.data = weights[name].to(weights["w"].dtype, copy=True)
        return model

    @classmethod
    def read_file(cls, path: Path, stated: Mapping[str, Any] | None) -> tuple[Header, Weights]:
        return read_paper_export(path)
