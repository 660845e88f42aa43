"""Splitting a frozen run by path.

Mixing positions commutes with mixing features. So the direction being read is pulled back along
a path first, and only those few columns are carried forward: nothing is decomposed in d_model.

Take the path 0.1->1.2, read along W_U. Its last head is *opened*: W_U is pulled back through that
head's W_O and W_V, which gives a direction in the stream before layer 1. There, head 0.1's output
is read along the new direction. That is carried along the attention of 1.2, and is the term. While
we are inside 1.2, the *ending* is (1.2,): the part of each path that is still to come.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.circuits.frozen import Carried, FrozenRun, carried_biases, depth_of
from interp.circuits.paths import Path
from interp.circuits.steps import Direction, Step, Terms
from interp.models.transformer.folded import Reader
from interp.nodes import Node

Values = Float[Tensor, "_batch _pos _column"]
"""The stream along a direction. A product with few columns is much faster with those first, so
that is how they lie in memory."""

REMAINDER = None
"""In place of a path, for the sum of all those that were not asked for."""
ByPath = dict[Path | None, Tensor]


class Trace(FrozenRun):
    """A frozen run whose stream can be split by path."""

    @cached_property
    def _biases(self) -> Carried:
        return carried_biases(self)

    @cached_property
    def _unbiased(self) -> dict[int, Tensor]:
        """Each step's inner vectors without what starts from a bias, once they are needed."""
        return {}

    def _steps_under(self, reach: int) -> Iterator[Step]:
        return (step for depth, step in self.steps.items() if depth < reach)

    def _from_biases(self, reach: int, direction: Direction) -> Values:
        """The part of the stream that starts from a bias."""
        total = direction.new_zeros(direction.shape[1])
        for step in self._steps_under(reach):
            written = _along(self._biases.inner(step), step.W_out @ direction)
            total = written + (total + step.b_out @ direction)
        return total.expand(*self.shape, -1)

    def _from_sources(self, reach: int, direction: Direction) -> dict[Path, Tensor]:
        """What each source puts straight into the stream."""
        return {
            start: _along(stream, direction)
            for start, stream in self.sources.items()
            if depth_of(start) < reach
        }

    def _totals(self, step: Step, direction: Direction) -> Terms:
        """For each node of a step, the sum of all paths that end in it."""
        if step.depth not in self._unbiased:
            from_biases = self._biases.inner(step)
            unbiased = step.inner - from_biases if from_biases.any() else step.inner
            self._unbiased[step.depth] = unbiased
        return step.by_node(self._unbiased[step.depth], direction)

    def pull_back(self, node: Node, direction: Direction) -> Direction:
        """What to read before a node, in order to know its output along this direction."""
        return self.steps[node.depth].pull_back(node, direction)

    def split(
        self,
        below: int,
        reader: Reader,
        paths: Sequence[Path],
        with_remainder: bool,
        positions: slice = slice(None),
    ) -> Terms:
        """What a reader before a layer gives, split into the paths, any remainder and the bias."""
        reach = Node.head(below, 0).depth
        wanted = set(paths)
        endings = {path[start:] for path in paths for start in range(len(path))}
        found = self._arriving(reach, reader.W, (), wanted, endings)
        bias = self._from_biases(reach, reader.W)
        parts = [found[path] for path in paths]
        if with_remainder:
            parts.append(found[REMAINDER] if REMAINDER in found else torch.zeros_like(bias))
        parts.append(bias)

        terms = torch.stack([part[:, positions] for part in parts])
        # Dividing by a scale for each column is several times faster than broadcasting one.
        terms /= self.scales[below][:, positions].repeat(1, 1, reader.n_outputs)
        terms[-1] += reader.b
        return terms

    def _arriving(
        self, reach: int, direction: Direction, ending: Path, wanted: set[Path], endings: set[Path]
    ) -> ByPath:
        """The stream under a depth by path, each named as it is once `ending` follows.

        A node is opened, to see the paths into it, only if a wanted path goes that way.
        """
        sources = self._from_sources(reach, direction)
        found: list[tuple[Path | None, Tensor]] = [(x + ending, sources[x]) for x in sources]
        for step in self._steps_under(reach):
            # Only one path ends in a node that reads just the embeddings: there is nothing to open.
            opened = [x for x in step.nodes if step.reach > 0 and (x, *ending) in endings]
            for node in opened:
                pulled = step.pull_back(node, direction)
                inside = self._arriving(step.reach, pulled, (node, *ending), wanted, endings)
                found += zip(inside, step.carry(node, inside.values(), direction), strict=True)
            if len(opened) < len(step.nodes):
                totals = zip(step.nodes, self._totals(step, direction), strict=True)
                found += [((node, *ending), x) for node, x in totals if node not in opened]

        by_path: ByPath = {path: values for path, values in found if path in wanted}
        if others := [values for path, values in found if path not in wanted]:
            by_path[REMAINDER] = torch.stack(others).sum(0)
        return by_path

    def ways_into(
        self, ending: Path, directions: Mapping[Path, Tensor]
    ) -> tuple[list[Path], Terms]:
        """Each source and node that can come before `ending`, with the sum of all such paths.

        `directions` has the one that is pulled back along each tail of the ending.
        """
        reach = self.steps[ending[0].depth].reach if ending else self.final_depth
        sources = self._from_sources(reach, directions[ending])
        starts = list(sources)
        values = list(sources.values())
        for step in self._steps_under(reach):
            starts += [(node,) for node in step.nodes]
            values += self._totals(step, directions[ending])
        for place, node in enumerate(ending):
            afterwards = directions[ending[place + 1 :]]
            values = list(self.steps[node.depth].carry(node, values, afterwards))
        return starts, torch.stack(values)


def _along(vectors: Float[Tensor, "batch pos width"], direction: Tensor) -> Values:
    read = direction.T @ rearrange(vectors, "batch pos width -> width (batch pos)")
    return rearrange(read, "column (batch pos) -> batch pos column", batch=len(vectors))
