"""`find_circuit`: few edges of a Transformer that keep most of its behaviour."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor
from tqdm.auto import tqdm

from interp.errors import InputError, TooLargeError, require_count, unknown
from interp.limits import require_memory
from interp.models.family import Model, TaskChoice
from interp.models.transformer.family import TransformerFamily
from interp.patching.edges.chunks import Edges, EdgeSetup, WiredChunk
from interp.patching.edges.runs import WiredModel
from interp.patching.metrics import ON_ANSWERS, make_metric
from interp.patching.sweeps import Chunks
from interp.results import Figure, Result
from interp.tasks.batch import Batch
from interp.tasks.rejection import draw_accepted
from interp.tasks.splits import keys_of

MAX_EDGES = 5_000
BYTES_PER_NUMBER = 24
"""For each number that each writer puts into the stream: its clean, corrupt and patched copies."""
DROPPED_TOGETHER = 64
"""One edge in this many of those left is dropped at a time."""
REMEASURED = 8
"""After each drop, at least this many of the cheapest edges are measured again."""
RANDOM_CIRCUITS = 5
CURVE_POINTS = 24
FINER_POINTS = 9


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Result):
    """Some edges of a model, and how much of its behaviour they keep by themselves.

    >>> import interp
    >>> circuit = find_circuit(interp.load_model("first-unique"), keep=0.5, size=4)
    >>> len(circuit.edges) < circuit.of == 52
    True

    Attributes:
        edges: The edges kept, each with the share of the behaviour that is lost without it.
        of: How many edges the model has.
        metric: What the behaviour is measured by.
        keep: The share that was asked for.
        faithfulness: The share kept on held-out inputs: 1 is the whole model, and 0 is every edge
            resampled.
        random_faithfulness: The same for as many random edges.
        curve: Held-out faithfulness by number of edges, for the circuits found and for random ones.
    """

    edges: dict[str, float]
    of: int
    metric: str
    keep: float
    faithfulness: float
    random_faithfulness: float
    curve: pd.DataFrame

    @property
    def fell_short(self) -> bool:
        """Whether the circuit keeps less than was asked for, on the held-out inputs."""
        return self.faithfulness < self.keep - 1e-9

    def plot(self) -> Figure:
        """A diagram of the circuit, beside the faithfulness of circuits of every size."""
        return self._figure()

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
    task: TaskChoice = None,
    *,
    keep: float = 0.95,
    metric: str = "accuracy",
    size: int = 128,
    seed: int = 0,
) -> Circuit:
    """Find a small set of edges that does the task by itself.

    It drops the least needed edge again and again. A dropped edge carries what it would for another
    random input. The search is greedy, so a smaller circuit may exist.

    >>> import interp
    >>> circuit = find_circuit(interp.load_model("first-unique"), keep=0.8, size=8)
    >>> circuit.faithfulness > circuit.random_faithfulness
    True

    Args:
        model: A Transformer.
        task: Gives the inputs and their answers. Default: the model's own.
        keep: The share of the behaviour that the circuit must keep.
        metric: "accuracy", "margin" or "loss".
        size: How many inputs to search on. Every figure returned is from as many others.
        seed: For the inputs, and the random circuits.

    Returns:
        The smallest set on the way that keeps `keep`, with its faithfulness on held-out inputs.
    """
    family = TransformerFamily.of(model, task)
    task = family.require_task()
    _check_arguments(keep, metric, size)
    clean, corrupt, held_out, others = _four_sets(family, size, seed).to(family.device).split(size)
    wired = WiredModel(family, task.seq_len)
    _require_room(wired, clean)

    with family.inspecting():
        order = _by_need(_Judge(wired, clean, corrupt, "loss"))
        kept = order[: _least_enough(_Judge(wired, clean, corrupt, metric), order, keep)]
        judge = _Judge(wired, held_out, others, metric)
        curve = _curve(judge, order, len(kept), seed)
        without_each = judge.faithfulness([[x for x in kept if x != edge] for edge in kept])

    found, chance = curve.set_index("edges").loc[len(kept)].tolist()
    needs = sorted(zip(kept, without_each, strict=True), key=lambda pair: pair[1])
    edges = {edge: found - without for edge, without in needs}
    return Circuit(edges, len(order), metric, keep, found, chance, curve)


def _four_sets(family: TransformerFamily, size: int, seed: int) -> Int[Tensor, "batch pos"]:
    """Two sets of inputs to search on, and two to judge on. A split keeps those apart."""
    task = family.require_same_split()
    if task.split_record() is not None:
        return torch.cat([x.sample(2 * size, seed).toks for x in (task.training, task.held_out)])
    toks = task.sample(4 * size, seed).toks
    searched, judged = np.split(keys_of(toks, seed), 2)
    if not np.isin(judged, searched).any():
        return toks

    generator = torch.Generator().manual_seed(seed)  # The task is small, so it is split here.

    def of_one_side(side: int, count: int) -> Tensor:
        drawn = task.draw(count, generator)
        return drawn[torch.from_numpy(keys_of(drawn, seed) % 2 == side)]

    wanted, remedy = "were on one side of a split", "The task has too few inputs to hold some out."
    sides = [partial(of_one_side, side) for side in (0, 1)]
    return torch.cat([draw_accepted(side, 2 * size, wanted, remedy) for side in sides])


def _check_arguments(keep: float, metric: str, size: int) -> None:
    require_count("size", size)
    if not 0 < keep <= 1:
        raise InputError(f"keep is a share, above 0 and at most 1; got {keep}.")
    if metric not in ON_ANSWERS:
        raise unknown("metric", metric, ON_ANSWERS)


def _require_room(wired: WiredModel, toks: Int[Tensor, "batch pos"]) -> None:
    count = int(wired.wiring.possible.sum())
    if count > MAX_EDGES:
        raise TooLargeError(
            f"The model has {count:,} edges, past the limit of {MAX_EDGES:,}. "
            "patch_edges(..., estimate=True) ranks any number."
        )
    numbers = len(wired.wiring.writers) * toks.numel() * wired.family.sizes.width
    require_memory("The search", BYTES_PER_NUMBER * numbers, "Pass a smaller size.", toks.device)


class _Judge:
    """Measures sets of edges on some inputs, with each dropped edge taken from the `donor` ones."""

    def __init__(self, wired: WiredModel, base: Tensor, donor: Tensor, metric: str) -> None:
        self.metric = metric
        self.edges = list(wired.wiring.edges)
        batch = Batch.of(base)
        setup = EdgeSetup(wired, make_metric(wired.family, batch, metric), batch, Batch.of(donor))
        self.chunks = Chunks(wired.family, setup.metric, lambda x: setup.chunk(x, self.edges))

    def faithfulness(self, circuits: Sequence[Edges]) -> list[float]:
        """For each circuit, (it − no edges) / (all edges − no edges) in the metric."""
        kept = [set(), set(self.edges), *map(set, circuits)]
        dropped = [[edge for edge in self.edges if edge not in circuit] for circuit in kept]
        none, whole, *values = _total(self.chunks, dropped)
        if whole == none:
            raise InputError(
                f"The model's {self.metric} does not depend on its input: no circuit exists."
            )
        return [(value - none) / (whole - none) for value in values]


def _total(chunks: Chunks[WiredChunk] | list[WiredChunk], sets: Sequence[Edges]) -> list[float]:
    """The metric with each set of edges dropped."""
    return torch.stack([chunk.with_patched(sets) for chunk in chunks]).sum(0).tolist()


def _by_need(judge: _Judge) -> list[str]:
    """All edges, with the last to be dropped first."""
    chunks = list(judge.chunks)  # They are gone through hundreds of times, so all are held.
    left = list(judge.edges)
    dropped: list[str] = []
    cost: dict[str, float] = {}
    with tqdm(desc="Dropping edges", total=len(left), delay=10, leave=False) as bar:
        while left:
            count = 1 + len(left) // DROPPED_TOGETHER
            fresh = left[: max(REMEASURED, 3 * count)] if dropped else left
            now, *then = _total(chunks, [dropped, *([*dropped, edge] for edge in fresh)])
            cost |= {edge: loss - now for edge, loss in zip(fresh, then, strict=True)}
            left.sort(key=cost.__getitem__)
            dropped += left[:count]
            del left[:count]
            bar.update(count)
    return dropped[::-1]


def _least_enough(judge: _Judge, order: Edges, keep: float) -> int:
    """How many of the first edges keep enough: a coarse search, and then finer ones below it."""
    sizes = _spread(0, len(order), CURVE_POINTS)
    while True:
        shares = judge.faithfulness([order[:size] for size in sizes])
        first = next((i for i, share in enumerate(shares) if share >= keep), len(sizes) - 1)
        if first == 0 or sizes[first] - sizes[first - 1] == 1:
            return sizes[first]
        sizes = _spread(sizes[first - 1], sizes[first], FINER_POINTS)


def _curve(judge: _Judge, order: Edges, chosen: int, seed: int) -> pd.DataFrame:
    """The faithfulness of the first edges, and of as many random ones, at many sizes."""
    sizes = sorted({*_spread(0, len(order), CURVE_POINTS), chosen})
    rng = random.Random(seed)
    drawn = [rng.sample(order, size) for size in sizes for _ in range(RANDOM_CIRCUITS)]
    found = judge.faithfulness([order[:size] for size in sizes])
    chance = torch.tensor(judge.faithfulness(drawn)).view(len(sizes), RANDOM_CIRCUITS).mean(1)
    return pd.DataFrame({"edges": sizes, "found": found, "random": chance.tolist()})


def _spread(least: int, most: int, count: int) -> list[int]:
    return torch.linspace(least, most, count).round().long().unique().tolist()
