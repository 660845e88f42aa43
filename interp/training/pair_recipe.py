"""Training pair models: small graphs first, fresh names, and questions of every kind."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import require_between, require_count
from interp.legacy.hooks import Edit, editing
from interp.legacy.running import answer_logits, device_of
from interp.legacy.scoring import answer_loss, score
from interp.limits import chunk_rows
from interp.models.pair.model import PairConfig, PairModel
from interp.models.pair.start import find_slots
from interp.models.transformer.versions import Model
from interp.tasks.search.layout import PAD, length_at, size_of
from interp.tasks.search.task import SearchTask
from interp.training.recipe import Recipe


def draw_mixture(
    size: int, count: int, generator: torch.Generator, combs: float = 0, deepest: int | None = None
) -> Int[Tensor, "batch pos"]:
    """A quarter any-step questions, a quarter random graphs, and the rest balanced or combs."""
    balanced = SearchTask(size, max_lookahead=deepest and min(deepest, (size - 1) // 2))
    quarter, n_combs = count // 4, int(count * combs)
    kinds = [
        (balanced, count - 2 * quarter - n_combs),
        (replace(balanced, any_step=True), quarter),
        (SearchTask(size, "random"), quarter),
        (SearchTask(size, "comb"), n_combs),
    ]
    return torch.cat([task.draw(number, generator) for task, number in kinds])


def redraw_names(
    toks: Int[Tensor, "batch pos"], names: int, generator: torch.Generator
) -> Int[Tensor, "batch wider"]:
    """The same questions in the layout of size `names`, under names drawn from all of it."""
    size = size_of(toks.shape[1])
    drawn = torch.rand(len(toks), names, generator=generator).topk(size).indices + 1
    renamed = drawn.gather(1, toks.clamp(max=size) - 1).where(toks <= size, toks - size + names)
    return nn.functional.pad(renamed, (length_at(names) - toks.shape[1], 0), value=names + PAD)


@dataclass(frozen=True, kw_only=True)
class PairRecipe(Recipe):
    config: PairConfig
    sizes: tuple[tuple[int, float], ...]
    """(V, share of the steps), in order."""
    batch_size: int = 32
    warmup: int = 50
    decay: float = 0.3
    loops: tuple[int, int] = (5, 8)
    """The range from which each step draws a looped model's depth."""
    max_lookahead: int | None = None
    name_noise: float = 0.5
    """Name embeddings start as one shared vector plus this much noise."""
    combs: float = 0.0
    """The share of combs in a batch."""
    damping: float = 0.0
    """In the last stage, each step of a propagator's walks loses up to this share of its weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("combs", self.combs, 0, 0.5)
        require_between("damping", self.damping, 0, 1)
        require_between("name_noise", self.name_noise, 0, 100)
        require_count("the least of loops", self.loops[0])
        require_count("the most of loops", self.loops[1], least=self.loops[0])
        require_count("the number of sizes", len(self.sizes))
        for size, share in self.sizes:
            require_between("each of sizes", size, 5, self.config.vertices or self.config.pool)
            require_between("each share in sizes", share, 1e-9, 1)

    def build(self, generator: torch.Generator) -> Model:
        model = PairModel(self.config, generator)
        names = model.get_parameter("start.tok").detach()[1:-4]
        shared = torch.randn(names.shape[1], generator=generator)
        names.copy_((shared + self.name_noise * names) / (1 + self.name_noise**2) ** 0.5)
        return model

    def size_at(self, step: int) -> int:
        passed = 0.0
        for size, share in self.sizes:
            if step < round((passed := passed + share) * self.steps):
                return size
        return self.sizes[-1][0]

    def batch(self, step: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
        size = self.size_at(step)
        toks = draw_mixture(size, self.batch_size, generator, self.combs, self.max_lookahead)
        return toks if self.config.vertices else redraw_names(toks, self.config.pool, generator)

    def losses(
        self, model: Model, helpers: nn.ParameterDict, step: int, generator: torch.Generator
    ) -> Iterator[Float[Tensor, ""]]:
        toks, device = self.batch(step, generator), device_of(model)
        task = SearchTask(size_of(toks.shape[1]))
        loops = int(torch.randint(self.loops[0], self.loops[1] + 1, (), generator=generator))
        # Questions of like size go together, so that few slots are wasted.
        counts, order = find_slots(toks).present.sum(1).sort(descending=True, stable=True)
        first = 0
        while first < len(toks):
            rows = chunk_rows(
                int(counts[first]) ** 2 * self.config.d_state * min(4, len(model.blocks))
            )
            chunk = toks[order[first : first + rows]]
            first += rows
            answers = task.answers(chunk)
            with editing(model, self._damp(step, len(chunk), generator)):
                logits = answer_logits(
                    model, chunk, answers, loops=loops if self.config.looped else None
                )
            yield answer_loss(logits, answers.valid.to(device)).sum() / len(toks)

    def _damp(self, step: int, count: int, generator: torch.Generator) -> dict[str, Edit]:
        """Weakened walks stand in for the long ones of graphs too large to train on."""
        start = 1 - self.sizes[-1][1]
        strength = self.damping * min(1, 2 * (step / self.steps - start) / (1 - start))
        if strength <= 0:
            return {}
        kept = 1 - strength * torch.rand(count, 1, 1, 1, generator=generator)
        return {"blocks.0.hook_gates": lambda gates: gates * kept.to(gates)}

    def validate(self, model: Model, step: int, generator: torch.Generator) -> float:
        """The lower of the accuracies on balanced and on random graphs, at the current size."""
        size = self.size_at(step - 1)
        deepest = self.max_lookahead and min(self.max_lookahead, (size - 1) // 2)
        tasks = SearchTask(size, max_lookahead=deepest), SearchTask(size).test_set(None)
        return min(
            float(score(model, task, task.draw(1000, generator)).right.float().mean())
            for task in tasks
        )
