"""`find_circuit`: few edges that keep most of the behaviour."""

import random
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from interp.errors import InputError, TooLargeError, require_count, unknown
from interp.legacy.inputs import as_tokens
from interp.legacy.records import task_for
from interp.legacy.running import inspecting
from interp.limits import require_memory
from interp.models.transformer.versions import Model
from interp.patching.edges import WiredChunk, measure_sets, wired_chunks
from interp.patching.metrics import ON_ANSWERS, make_metric
from interp.patching.wiring import Wiring
from interp.results import Result
from interp.tasks.base import Task
from interp.tasks.batch import Batch

MAX_EDGES = 5_000
REMEASURED = 8
"""After each drop, at least this many of the cheapest edges are measured again."""
RANDOM_CIRCUITS, CURVE_POINTS = 5, 24


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Result):
    edges: dict[str, float]
    """The edges kept, each with the share of the behaviour that the circuit loses without it."""
    of: int
    metric: str
    keep: float
    """The share that was asked for."""
    faithfulness: float
    """On held-out inputs: 1 is the whole model, and 0 is every edge resampled."""
    random_faithfulness: float
    curve: pd.DataFrame
    """Held-out faithfulness by number of edges, for the circuits found and for random ones."""

    @property
    def fell_short(self) -> bool:
        """Whether the circuit keeps less than was asked for, on the held-out inputs."""
        return self.faithfulness < self.keep - 1e-9

    def summary(self) -> str:
        text = (
            f"{len(self.edges)} of {self.of} edges keep {self.faithfulness:.1%} of the "
            f"{self.metric} on held-out inputs. As many random edges keep "
            f"{self.random_faithfulness:.1%}."
        )
        if self.fell_short:
            text += (
                f" That falls short of the {self.keep:.1%} asked for, which it kept only on the "
                "inputs that it was chosen on. Pass a larger size."
            )
        return text

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.edges.items(), columns=["edge", "lost without it"])

    def measures(self) -> dict[str, float]:
        return {"edges": len(self.edges)}


def find_circuit(
    model: Model,
    task: Task | str | None = None,
    *,
    keep: float = 0.95,
    metric: str = "accuracy",
    size: int = 128,
    seed: int = 0,
) -> Circuit:
    """Drop the least needed edge again and again, and return the smallest set that keeps `keep`.

    A dropped edge carries what it would for another random input. The search is greedy, on `size`
    inputs, so a smaller circuit may exist. Every figure returned is from `size` other inputs.
    """
    task = task_for(model, task)
    require_count("size", size)
    if not 0 < keep <= 1:
        raise InputError(f"keep is a share, above 0 and at most 1; got {keep}.")
    if metric not in ON_ANSWERS:
        raise unknown("metric", metric, ON_ANSWERS)
    clean, corrupt, held, other = as_tokens(model, task.sample(4 * size, seed)).split(size)
    wiring = Wiring(model, clean.shape[1])
    if (count := int(wiring.possible.sum())) > MAX_EDGES:
        raise TooLargeError(
            f"The model has {count:,} edges, past the limit of {MAX_EDGES:,}. "
            "patch_edges(..., estimate=True) ranks any number."
        )
    need = 24 * len(wiring.writers) * clean.numel() * wiring.folded.W_E.shape[1]
    require_memory("The search", need, "Pass a smaller size.", clean.device)
    everything = list(wiring.edges)

    def shares(base: Tensor, donor: Tensor, circuits: list[list[str]]) -> list[float]:
        sets = [[*{*everything} - {*kept}] for kept in ([], everything, *circuits)]
        measured = make_metric(model, Batch.of(base), {"metric": metric, "task": task})
        chunks = wired_chunks(wiring, Batch.of(donor), measured)
        none, whole, *rest = torch.stack([measure_sets(c, sets) for c in chunks]).sum(0).tolist()
        if whole == none:
            raise InputError(
                f"The model's {metric} does not depend on its input: no circuit exists."
            )
        return [(value - none) / (whole - none) for value in rest]

    with inspecting(model):
        loss = make_metric(model, Batch.of(clean), {"metric": "loss", "task": task})
        order = _by_need(list(wired_chunks(wiring, Batch.of(corrupt), loss)), everything)
        grid = torch.linspace(0, len(order), CURVE_POINTS).round().long().unique().tolist()
        sizes = grid
        while True:  # A coarse pass, and then finer ones below the first size that is enough.
            found = shares(clean, corrupt, [order[:n] for n in sizes])
            at = next((i for i, x in enumerate(found) if x >= keep), len(sizes) - 1)
            if at == 0 or sizes[at] - sizes[at - 1] == 1:
                break
            sizes = torch.linspace(sizes[at - 1], sizes[at], 9).round().long().unique().tolist()
        kept, grid, rng = order[: sizes[at]], sorted({*grid, sizes[at]}), random.Random(seed)
        curve = pd.DataFrame(
            {"edges": grid, "found": shares(held, other, [order[:n] for n in grid])}
        )
        drawn = shares(
            held, other, [rng.sample(order, n) for n in grid for _ in range(RANDOM_CIRCUITS)]
        )
        curve["random"] = torch.tensor(drawn).view(len(grid), -1).mean(1).tolist()
        without = shares(held, other, [[e for e in kept if e != edge] for edge in kept])
    ours, chance = curve.set_index("edges").loc[len(kept)].tolist()
    needs = sorted(zip(kept, without, strict=True), key=lambda pair: pair[1])
    return Circuit({e: ours - x for e, x in needs}, len(order), metric, keep, ours, chance, curve)


def _by_need(chunks: list[WiredChunk], edges: list[str]) -> list[str]:
    """All edges, with the last to be dropped first."""
    left, dropped, cost = list(edges), list[str](), dict[str, float]()
    bar = tqdm(desc="Dropping edges", total=len(edges), delay=10, leave=False)
    while left:
        count = 1 + len(left) // 64
        fresh = left[: max(REMEASURED, 3 * count)] if dropped else left
        sets = [dropped, *([*dropped, edge] for edge in fresh)]
        now, *then = torch.stack([measure_sets(chunk, sets) for chunk in chunks]).sum(0).tolist()
        cost |= {edge: value - now for edge, value in zip(fresh, then, strict=True)}
        left.sort(key=cost.__getitem__)
        left, dropped = left[count:], dropped + left[:count]
        bar.update(count)
    bar.close()
    return dropped[::-1]
