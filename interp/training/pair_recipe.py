"""Training pair models: small graphs first, fresh names, and questions of every kind."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import require_between, require_count
from interp.limits import chunk_rows
from interp.models.family import Model
from interp.models.hooks import Edits
from interp.models.pair.family import PairFamily
from interp.models.pair.model import PairConfig, PairModel
from interp.models.pair.sites import PairHook
from interp.models.pair.start import find_slots
from interp.models.scoring import answer_logits, answer_loss
from interp.tasks.search.layout import PAD, length_at, size_of
from interp.tasks.search.task import SearchTask
from interp.training.recipe import Recipe, fresh_accuracy, is_hidden_matrix

SMALLEST_SIZE = 5
VALIDATION_QUESTIONS = 1000
"""Of each kind."""
LAYERS_PER_CHUNK = 4
"""The most layers whose states are counted, when a batch is cut into chunks."""


@dataclass(frozen=True, kw_only=True)
class PairRecipe(Recipe):
    """A pair model, trained in stages on ever larger graphs.

    Attributes:
        config: The model's shape.
        sizes: The stages in order, each as its size V and its share of the steps.
        loops: The range from which each step draws a looped model's depth, both ends included.
        max_lookahead: The most that a balanced question asks for. Default: all that fits.
        name_noise: Name embeddings start as one shared vector plus this much noise.
        combs: The share of combs in a batch.
        damping: In the last stage, each step of a propagator's walks loses up to this share of
            its weight.
    """

    config: PairConfig
    sizes: tuple[tuple[int, float], ...]
    batch_size: int = 32
    warmup: int = 50
    decay: float = 0.3
    loops: tuple[int, int] = (5, 8)
    max_lookahead: int | None = None
    name_noise: float = 0.5
    combs: float = 0.0
    damping: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("combs", self.combs, 0, 0.5)
        require_between("damping", self.damping, 0, 1)
        require_between("name_noise", self.name_noise, 0, 100)
        require_count("the least of loops", self.loops[0])
        require_count("the most of loops", self.loops[1], least=self.loops[0])
        require_count("the number of sizes", len(self.sizes))
        largest_size = self.config.vertices or self.config.pool
        for size, share in self.sizes:
            require_between("each of sizes", size, SMALLEST_SIZE, largest_size)
            require_between("each share in sizes", share, 1e-9, 1)

    def build(self, generator: torch.Generator) -> PairModel:
        model = PairModel(self.config, generator)
        n_names = self.config.vertices or self.config.pool
        names = model.get_parameter("start.tok").detach()[1 : n_names + 1]  # Their ids are from 1.
        shared = torch.randn(self.config.d_embed, generator=generator)
        std_of_sum = (1 + self.name_noise**2) ** 0.5
        names.copy_((shared + self.name_noise * names) / std_of_sum)
        return model

    def size_at(self, step: int) -> int:
        """The size V of a step's questions."""
        share_so_far = 0.0
        for size, share in self.sizes:
            share_so_far += share
            if step < round(share_so_far * self.steps):
                return size
        last_size, _ = self.sizes[-1]
        return last_size

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        """A quarter any-step questions, a quarter random graphs, and the rest balanced or combs."""
        size = self.size_at(step)
        balanced = self._balanced_task(size)
        quarter = self.batch_size // 4
        n_combs = int(self.batch_size * self.combs)
        mixture = [
            (balanced, self.batch_size - 2 * quarter - n_combs),
            (replace(balanced, any_step=True), quarter),
            (SearchTask(size, "random"), quarter),
            (SearchTask(size, "comb"), n_combs),
        ]
        toks = torch.cat([task.draw(count, generator) for task, count in mixture])
        if self.config.vertices:
            return toks
        return redraw_names(toks, self.config.pool, generator)

    def _balanced_task(self, size: int) -> SearchTask:
        if not self.max_lookahead:
            return SearchTask(size, max_lookahead=self.max_lookahead)
        longest_that_fits = (size - 1) // 2
        return SearchTask(size, max_lookahead=min(self.max_lookahead, longest_that_fits))

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        toks = self.batch(step, generator)
        task = SearchTask(size_of(toks.shape[1]))
        family = PairFamily.of(model, task)
        fewest, most = self.loops
        drawn_loops = int(torch.randint(fewest, most + 1, (), generator=generator))
        loops = drawn_loops if self.config.looped else None
        for chunk in _chunks_of_like_size(family.model, toks):
            answers = task.answers(chunk)
            with family.hooks.editing(self._damping_edits(step, len(chunk), generator)):
                logits = answer_logits(family, chunk, answers, loops=loops)
            yield answer_loss(logits, answers.valid.to(family.device)).sum() / len(toks)

    def _damping_edits(self, step: int, n_questions: int, generator: torch.Generator) -> Edits:
        """Weakened walks stand in for the long ones of graphs too large to train on."""
        strength = self._damping_at(step)
        if strength <= 0:
            return {}
        # One factor for each question, over gates of [batch, u, v, channel].
        kept = 1 - strength * torch.rand(n_questions, 1, 1, 1, generator=generator)
        return {PairHook.GATES.at(0): lambda gates: gates * kept.to(gates)}

    def _damping_at(self, step: int) -> float:
        """It rises from 0 to its full strength over the first half of the last stage."""
        _, last_share = self.sizes[-1]
        stage_start = 1 - last_share
        through_stage = (step / self.steps - stage_start) / (1 - stage_start)
        return self.damping * min(1, 2 * through_stage)

    def validate(self, model: Model, step: int, generator: torch.Generator) -> float:
        """The lower of the accuracies on balanced and on random graphs, at the current size."""
        size = self.size_at(step - 1)
        tasks = [self._balanced_task(size), SearchTask(size).test_set(None)]
        return min(fresh_accuracy(model, task, VALIDATION_QUESTIONS, generator) for task in tasks)


def redraw_names(
    toks: Int[Tensor, "batch pos"], pool: int, generator: torch.Generator
) -> Int[Tensor, "batch wider"]:
    """The same questions in the layout of size `pool`, under names drawn from all of it."""
    size = size_of(toks.shape[1])
    # For each question, `size` different ids from 1 to `pool`.
    new_names = torch.rand(len(toks), pool, generator=generator).topk(size).indices + 1
    as_name = new_names.gather(1, toks.clamp(max=size) - 1)
    as_marker = toks - size + pool
    renamed = torch.where(toks <= size, as_name, as_marker)
    padding = length_at(pool) - toks.shape[1]
    return F.pad(renamed, (padding, 0), value=pool + PAD)


def _chunks_of_like_size(
    model: PairModel, toks: Int[Tensor, "batch pos"]
) -> Iterator[Int[Tensor, "chunk pos"]]:
    """A chunk's state has room for its largest question, so like sizes waste least together."""
    n_vertices, order = find_slots(toks).present.sum(1).sort(descending=True, stable=True)
    numbers_per_pair = model.cfg.d_state * min(LAYERS_PER_CHUNK, len(model.blocks))
    first = 0
    while first < len(toks):
        n_pairs = int(n_vertices[first]) ** 2
        rows = chunk_rows(n_pairs * numbers_per_pair)
        yield toks[order[first : first + rows]]
        first += rows


@is_hidden_matrix.register
def _is_hidden_in_pair_model(family: PairFamily, name: str) -> bool:
    """All but the two embeddings, and `start.c`, which holds a bias for each offset."""
    return name not in ("start.tok", "start.pos", "start.c")
