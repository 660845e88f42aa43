"""Joins split over their middle vertices, and followed back into a tree of witnesses."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import UnsupportedError
from interp.graphs.depth import PairRun, state_hooks, through_norm
from interp.legacy.exactness import require_sum
from interp.legacy.running import inspecting
from interp.models.pair.layers import TriangleLayer, mix
from interp.models.transformer.versions import Model
from interp.results import Labelled, Result, find_label
from interp.tasks.search.question import Question

PARTS = ("left", "right", "sum", "gate", "update", "mlp_hidden")


def _triangle_run(model: Model, question: Any) -> PairRun:
    run = PairRun(model, question)
    if not isinstance(model.blocks[0], TriangleLayer):
        raise UnsupportedError("A propagator has no middle vertices. Use walk_attribution.")
    return run


def join_by_middle(model: Model, question: Any, layer: int, u: Hashable, v: Hashable) -> Labelled:
    """The terms left[u, k] ⊙ right[k, v], which add up to a layer's `hook_sum` at (u, v).

    In the OR join, that is the sum inside the exponential.
    """
    run = _triangle_run(model, question)
    layer = find_label("layer", layer, range(run.depth))
    left, right, total = run.record([f"blocks.{layer}.hook_{x}" for x in PARTS[:3]]).values()
    terms = left[run.slot(u)] * right[:, run.slot(v)]
    require_sum(model, "The split of the join", terms, total[run.slot(u), run.slot(v)])
    axes: dict[str, Any] = {"middle": run.names, "channel": range(terms.shape[1])}
    return Labelled(f"Join of layer {layer} at ({u}, {v})", terms, axes)


class Witness(NamedTuple):
    """A pair and its heaviest middle vertex. A leaf is an edge, or has no witness."""

    u: Hashable
    v: Hashable
    value: float
    """The pair's state along the direction in which its parent reads it."""
    layer: int | None = None
    middle: Hashable = None
    part: float = 0.0
    """What came through that middle vertex in that layer."""
    children: tuple["Witness", ...] = ()

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Witness"]]:
        yield level, self
        for child in self.children:
            yield from child.walk(level + 1)


@dataclass(frozen=True, repr=False, eq=False)
class WitnessTree(Result):
    root: Witness
    question: Question

    @property
    def leaves(self) -> list[tuple[Hashable, Hashable]]:
        """A chain of pairs from the current vertex to the target."""
        return [(node.u, node.v) for _, node in self.root.walk() if not node.children]

    def summary(self) -> str:
        chain = " – ".join(map(str, [self.root.u, *(v for _, v in self.leaves)]))
        return f"Witnesses for {self.root.v} as the step from {self.root.u}: {chain}"

    def to_frame(self) -> pd.DataFrame:
        rows = [(level, *node[:-1]) for level, node in self.root.walk()]
        return pd.DataFrame(rows, columns=["level", *Witness._fields[:-1]], dtype=object)


def witness_tree(model: Model, question: Any, target: Hashable = None) -> WitnessTree:
    """Follow a logit back through its heaviest middle vertices, down to the starting state.

    >>> import interp
    >>> witness_tree(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1").leaves
    [(1, 4), (4, 3), (3, 2)]

    At each pair, scales, gates and the ratio of each activation to its input are held fixed, which
    splits the pair's value exactly over the start and every (layer, middle vertex). The heaviest
    middle other than the pair's own ends is opened, along the gradient of its term.
    """
    run = _triangle_run(model, question)
    states = state_hooks(run.depth)
    cache = run.record(
        [*states, *(f"blocks.{i}.hook_{x}" for i in range(run.depth) for x in PARTS)]
    )

    def grow(u: int, v: int, depth: int, direction: Float[Tensor, " d"]) -> Witness:
        value, reads = cache[states[depth]][u, v] @ direction, list[tuple[Tensor, Tensor]]()
        terms = direction.new_zeros(max(depth, 1), len(run.names))
        for index in reversed(range(depth)):
            left, right, *own = (cache[f"blocks.{index}.hook_{part}"] for part in PARTS)
            before = cache[states[index]][u, v]
            direction, read = _pull_back(
                model.blocks[index], before, [x[u, v] for x in own], direction, len(left)
            )
            terms[index] = left[u] * right[:, v] @ read
            reads.insert(0, (read * right[:, v], read * left[u]))
        start = cache[states[0]][u, v] @ direction
        require_sum(model, "The split of a pair", torch.cat([start[None], terms.flatten()]), value)
        terms[:, [u, v]] = 0
        index, middle = divmod(int(terms.argmax()), len(run.names))
        node = Witness(run.names[u], run.names[v], float(value))
        part, is_root = float(terms[index, middle]), depth == run.depth
        adjacent = {(node.u, node.v), (node.v, node.u)} & {*run.question.edges}
        if part <= 0 or (not is_root and adjacent):
            return node
        layer, children = model.blocks[index], []
        for pair, weight, read in zip(
            ((u, middle), (middle, v)), (layer.a, layer.b), reads[index], strict=True
        ):
            z = cache[states[index]][pair]
            slope = torch.func.vjp(layer.squash, layer.norm(z[None]) @ weight)[1](
                read[middle, None]
            )[0][0]
            children.append(grow(*pair, index, through_norm(layer, z, weight @ slope)))
        return node._replace(
            layer=index, middle=run.names[middle], part=part, children=tuple(children)
        )

    with inspecting(model):
        slot = run.contest(target, None)[0]
        direction = through_norm(model.blocks[-1], cache[states[-1]][run.current, slot], model.w)
        root = grow(run.current, slot, run.depth, direction)
    cache.clear()  # grow refers to itself, and would keep all of this until a collection.
    return WitnessTree(root, run.question)


def _pull_back(
    layer: TriangleLayer, before: Tensor, own: list[Tensor], direction: Tensor, n: int
) -> tuple[Tensor, Tensor]:
    """From a direction after a layer to the one before its MLP, and to the one on its sum."""
    total, gate, update, hidden = own
    middle = before + update
    inputs = mix(layer.norm(middle[None]), layer.f1)[0]
    ratio = torch.where(inputs == 0, 0, hidden / inputs)
    direction = direction + through_norm(layer, middle, layer.f1 @ (ratio * (layer.f2 @ direction)))
    alone = layer.finish(total.diag()[None, None], total.new_ones(1, n, dtype=torch.bool))[0, 0]
    return direction, torch.where(total == 0, 0, alone @ (gate * direction) / total)
