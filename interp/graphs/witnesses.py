"""Joins split over their middle vertices, and followed back into a tree of witnesses.

A witness for the pair (u, v) is a middle vertex k from whose pairs (u, k) and (k, v) a join learnt
something about (u, v).
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from interp.errors import UnsupportedError
from interp.graphs.join_algebra import Joins, Reading, Split
from interp.graphs.questions import AnyQuestion, Posed
from interp.graphs.runs import PairRun
from interp.models.exactness import require_sum
from interp.models.family import Model, TaskChoice
from interp.models.pair.family import PairFamily
from interp.models.pair.layers import TriangleLayer
from interp.models.pair.sites import PairHook
from interp.results import Axes, Figure, Labelled, Result, find_label
from interp.tasks.search.question import Question


def _require_middle_vertices(family: PairFamily) -> None:
    if not isinstance(family.model.blocks[0], TriangleLayer):
        raise UnsupportedError("A propagator has no middle vertices. Use walk_attribution.")


def join_by_middle(
    model: Model,
    question: AnyQuestion,
    layer: int,
    u: Hashable,
    v: Hashable,
    *,
    task: TaskChoice = None,
) -> Labelled:
    """See through which middle vertices k one layer joins u to v.

    >>> import interp
    >>> terms = join_by_middle(interp.HandSetDepthLaw(1), "E 1 2 E 2 3 E 1 4 Q 1 3 P 1", 0, 1, 3)
    >>> terms.at(channel=0).tolist()  # Only vertex 2 lies between 1 and 3.
    [0.0, 2.0, 0.0, 0.0]

    Args:
        model: A pair model with summed or OR joins.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        layer: The layer, or the loop of a looped model, counted from 0.
        u: The pair's first vertex.
        v: Its second vertex.
        task: A search task that the model must fit. Default: the model's own.

    Returns:
        `values[middle, channel]`: the terms left[u, k] ⊙ right[k, v], which add up to the layer's
        `hook_sum` at (u, v). In the OR join, that is the sum inside the exponential.
    """
    family = PairFamily.of(model, task)
    posed = Posed.to(family, question)
    _require_middle_vertices(family)
    layer = find_label("layer", layer, range(family.model.depth(posed.size)))
    sites = [hook.at(layer) for hook in (PairHook.LEFT, PairHook.RIGHT, PairHook.SUM)]
    activations = PairRun.of(family, posed, sites).activations
    left, right, total = [activations[site] for site in sites]

    u_slot = posed.slot(u)
    v_slot = posed.slot(v)
    terms = left[u_slot] * right[:, v_slot]
    require_sum(family, "The split of the join", terms, total[u_slot, v_slot])
    axes: Axes = {"middle": posed.names, "channel": range(terms.shape[1])}
    return Labelled(f"Join of layer {layer} at ({u}, {v})", terms, axes)


class Witness(NamedTuple):
    """A pair and its heaviest middle vertex. A leaf is an edge, or has no witness.

    Attributes:
        u: The pair's first vertex.
        v: Its second vertex.
        value: The pair's state along the direction in which its parent reads it.
        layer: The layer whose join used the middle vertex.
        middle: The middle vertex.
        part: How much of the value came through that middle vertex in that layer.
        children: The pairs (u, middle) and (middle, v), as they were before that layer.
    """

    u: Hashable
    v: Hashable
    value: float
    layer: int | None = None
    middle: Hashable = None
    part: float = 0.0
    children: tuple["Witness", ...] = ()

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Witness"]]:
        """This node and all below it, from left to right, each with its level in the tree."""
        yield level, self
        for child in self.children:
            yield from child.walk(level + 1)


@dataclass(frozen=True, repr=False, eq=False)
class WitnessTree(Result):
    """How a pair model put its answer together from shorter paths.

    >>> import interp
    >>> tree = witness_tree(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1")
    >>> tree.root.u, tree.root.middle, tree.root.v
    (1, 3, 2)

    Attributes:
        root: The pair (current, target), with the rest of the tree in its `children`.
        question: The question that was asked.
    """

    root: Witness
    question: Question

    @property
    def leaves(self) -> list[tuple[Hashable, Hashable]]:
        """A chain of pairs from the current vertex to the target."""
        return [(node.u, node.v) for _, node in self.root.walk() if not node.children]

    def plot(self) -> Figure:
        """The tree: each pair above the two pairs that its heaviest witness joins."""
        return self._figure()

    def summary(self) -> str:
        chain = [self.root.u, *(v for _, v in self.leaves)]
        text = " – ".join(map(str, chain))
        return f"Witnesses for {self.root.v} as the step from {self.root.u}: {text}"

    def to_frame(self) -> pd.DataFrame:
        rows = [{"level": level, **node._asdict()} for level, node in self.root.walk()]
        return pd.DataFrame(rows, dtype=object).drop(columns="children")


def witness_tree(
    model: Model, question: AnyQuestion, target: Hashable = None, *, task: TaskChoice = None
) -> WitnessTree:
    """Find the path behind a pair model's answer, by following its heaviest middle vertices back.

    At each pair, scales, gates and the ratio of each activation to its input are held fixed, which
    splits the pair's value exactly over the start and every (layer, middle vertex). The heaviest
    middle other than the pair's own ends is opened, along the gradient of its term.

    >>> import interp
    >>> witness_tree(interp.HandSetDepthLaw(2), "E 1 2 E 2 3 E 3 4 E 1 5 Q 1 4 P 1").leaves
    [(1, 4), (4, 3), (3, 2)]

    Args:
        model: A pair model with summed or OR joins.
        question: A `Question`, its text or tokens, or a graph with `start` and `goal` attributes.
        target: The vertex whose logit is followed. Default: the best right answer.
        task: A search task that the model must fit. Default: the model's own.

    Returns:
        The tree. Its `leaves` are a chain of pairs from the current vertex to the target.
    """
    family = PairFamily.of(model, task)
    posed = Posed.to(family, question)
    _require_middle_vertices(family)
    joins = Joins(family, posed)
    with family.inspecting():
        logit = joins.logit(posed.target_slot(target, joins.run.logits))
        return WitnessTree(_grow(joins, logit), posed.question)


def _grow(joins: Joins, reading: Reading) -> Witness:
    """The node for one pair, with the trees of the two pairs that its heaviest witness joins."""
    names = joins.run.names
    split = joins.split(reading)
    leaf = Witness(names[reading.u], names[reading.v], split.value)

    is_root = reading.depth == joins.depth
    if reading.depth == 0 or (not is_root and _is_edge(joins.run.posed.question, leaf)):
        return leaf
    layer, middle, part = _heaviest_term(split, reading)
    if part <= 0:
        return leaf

    left, right = joins.factors(reading, layer, middle, split.on_sums[layer])
    children = (_grow(joins, left), _grow(joins, right))
    return leaf._replace(layer=layer, middle=names[middle], part=part, children=children)


def _is_edge(question: Question, pair: Witness) -> bool:
    """In either direction."""
    return (pair.u, pair.v) in question.edges or (pair.v, pair.u) in question.edges


def _heaviest_term(split: Split, reading: Reading) -> tuple[int, int, float]:
    """Its layer, its middle vertex and its size. The pair's own ends are no witnesses for it."""
    terms = split.terms.clone()
    terms[:, [reading.u, reading.v]] = 0
    n_middles = terms.shape[1]
    layer, middle = divmod(int(terms.argmax()), n_middles)
    return layer, middle, float(terms[layer, middle])
