"""One run of a Transformer, frozen: with its patterns and scales fixed, the rest is linear.

Mixing positions commutes with mixing features. So the direction being read is pulled back along
a path first, and only those few columns are carried forward: nothing is decomposed in d_model.

Take the path 0.1->1.2, read along W_U. Its last head is *opened*: W_U is pulled back through that
head's W_O and W_V, which gives a direction in the stream before layer 1. There, head 0.1's output
is read along the new direction. That is carried along the attention of 1.2, and is the term. While
we are inside 1.2, the *ending* is (1.2,): the part of each path that is still to come.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.paths import Path
from interp.circuits.scales import read_scales, scale_sites
from interp.models.exactness import relative_error, require_agreement
from interp.models.precision import largest
from interp.models.transformer.attention import each_head, mix_values
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer, Reader
from interp.models.transformer.sites import EMBED, Hook
from interp.models.transformer.trust import Runner
from interp.nodes import Kind, Node
from interp.sites import Site

Direction = Float[Tensor, "d_model column"]
"""What is read from the stream, such as some columns of W_U."""
Values = Float[Tensor, "_batch _pos column"]
"""The stream along a direction. A product with few columns is much faster with those first, so
that is how they lie in memory."""
Terms = Float[Tensor, "term batch pos column"]
Stream = Float[Tensor, "_batch _pos d_model"]

REMAINDER = None
"""In place of a path, for the sum of all those that were not asked for."""
ByPath = dict[Path | None, Tensor]
CHANGED_BY_A_HOOK = 1 / 8
"""The share of the tolerance above which a head's output counts as overwritten. It is small, so
that changes which are let pass cannot add up to a sum that fails its check."""


def nodes_of(family: TransformerFamily, folded: Folded, below: int | None = None) -> list[Node]:
    """The heads and other sources in the layers under `below`, in order."""
    nodes = []
    for layer in folded.layers[:below]:
        nodes += layer.heads
        outputs = [Hook.V.at(layer.index), Hook.Z.at(layer.index)]
        if family.hooks.users_places and any(map(family.hooks.has_users_hook_at, outputs)):
            nodes.append(Node(Kind.HOOK, layer.index))
        if layer.has_mlp:
            nodes.append(Node(Kind.MLP, layer.index))
    return nodes


class Trace:
    """A run on some inputs of one length, from which the stream can be split by path.

    Attributes:
        logits: The run's own.
        activations: Those that the paths need, and any that were asked for as `also`.
        scales: `[batch, pos, 1]`, of each layer's attention norm and then of the final one.
        sources: What each path starts from, under the path that has passed no head yet.
    """

    def __init__(
        self, run: Runner, toks: Int[Tensor, "batch pos"], also: Collection[Site] = ()
    ) -> None:
        self.family = run.family
        self.folded = folded = run.folded
        self.shape = toks.shape
        self.logits, self.activations = run(toks, [*self._needed_sites(), *also])
        self.scales = read_scales(folded, self.activations, toks.shape)
        self._patterns = [self._at(Hook.PATTERN, layer).to(folded.W_E) for layer in folded.layers]
        self._z = [self._at(Hook.Z, layer) for layer in folded.layers]
        self._unbiased_z: dict[int, Tensor] = {}
        self.sources: dict[Path, Tensor] = {(): self._embeddings()}
        for node in nodes_of(self.family, folded):
            layer = folded.layers[node.layer]
            if node.kind is Kind.MLP:
                self.sources[(node,)] = self._at(Hook.MLP_OUT, layer)
            elif node.kind is Kind.HOOK:
                self.sources[(node,)] = self._cut_overwritten_heads(layer)
        if self.family.hooks.users_places:
            for layer in folded.layers:
                what = f"The paths through layer {layer.index}"
                require_agreement(self.family, what, self._own_z(layer), self._z[layer.index])

    def _needed_sites(self) -> Iterator[Site]:
        yield from filter(None, scale_sites(self.folded))
        if not self.folded.layers:
            yield EMBED
        for layer in self.folded.layers:
            yield Hook.PATTERN.at(layer.index)
            yield Hook.Z.at(layer.index)
            if layer.has_mlp:
                yield Hook.MLP_OUT.at(layer.index)
            if layer.index == 0 or self.family.hooks.users_places:
                yield Hook.RESID_PRE.at(layer.index)

    def _at(self, hook: Hook, layer: Layer) -> Tensor:
        return self.activations[hook.at(layer.index)]

    def _embeddings(self) -> Stream:
        if self.folded.layers:
            return self._at(Hook.RESID_PRE, self.folded.layers[0])
        if self.folded.W_pos is None:
            return self.activations[EMBED]
        return self.activations[EMBED] + self.folded.W_pos[: self.shape[1]]

    def _through_heads(self, layer: Layer, stream: Stream) -> Tensor:
        """The `z` that a stream gives, under this run's patterns and scales."""
        values = layer.values(stream, self.scales[layer.index])
        return mix_values(each_head(self._patterns[layer.index]), values)

    def _own_z(self, layer: Layer) -> Tensor:
        """What a layer's heads give if nothing interferes between the stream and their z."""
        return self._through_heads(layer, self._at(Hook.RESID_PRE, layer))

    def _cut_overwritten_heads(self, layer: Layer) -> Stream:
        """Where a hook changed a head's output, paths through it end and a new one starts.

        This zeroes the head's pattern and z there, and returns what the hook wrote.
        """
        z = self._z[layer.index]
        own = self._own_z(layer)
        threshold = CHANGED_BY_A_HOOK * relative_error(self.family) * largest(own)
        is_cut = (own - z).abs().amax(-1, keepdim=True) > threshold
        cut_rows = rearrange(is_cut, "batch query head 1 -> batch head query 1")
        self._patterns[layer.index] = self._patterns[layer.index].masked_fill(cut_rows, 0)
        self._z[layer.index] = z.masked_fill(is_cut, 0)
        return layer.write(z.masked_fill(~is_cut, 0), with_bias=False)

    @cached_property
    def _bias_z(self) -> list[Tensor]:
        """What biases alone put in each layer's z."""
        stream = self.folded.W_E.new_zeros(1, 1, self.folded.W_E.shape[1])
        zs: list[Tensor] = []
        for layer in self.folded.layers:
            if zs:
                stream = stream + self.folded.layers[layer.index - 1].write(zs[-1])
            if stream.any() or layer.v.b.any():
                zs.append(self._through_heads(layer, stream))
            else:  # As in the first layer of a folded model. The stream then stays one vector.
                zs.append(torch.zeros_like(layer.v.b)[None, None])
        return zs

    def _from_biases(self, below: int, direction: Direction) -> Values:
        """The part of the stream before a layer that starts from a bias."""
        total = direction.new_zeros(direction.shape[1])
        for layer, z in zip(self.folded.layers[:below], self._bias_z, strict=False):
            side_by_side = rearrange(z, "batch pos head d -> batch pos (head d)")
            written = _along(side_by_side, layer.stacked_W_O @ direction)
            total = written + (total + layer.b_O @ direction)
        return total.expand(*self.shape, -1)

    def pull_back(self, head: Node, direction: Direction) -> Direction:
        """The direction before a head that gives this one after it."""
        layer = self.folded.layers[head.layer]
        return layer.v.W[head.index] @ (layer.W_O[head.index] @ direction)

    def _carry(self, head: Node, values: Iterable[Tensor]) -> Terms:
        """Move several `Values` along a head's attention."""
        by_column = torch.stack([each.mT for each in values], dim=1)
        side_by_side = rearrange(by_column, "batch term column key -> batch key (term column)")
        weights = self._patterns[head.layer][:, head.index] / self.scales[head.layer].mT
        carried = torch.bmm(weights, side_by_side)
        n_terms = by_column.shape[1]
        return rearrange(carried, "b query (term column) -> term b query column", term=n_terms)

    def _head_totals(
        self, layer: Layer, direction: Direction
    ) -> Float[Tensor, "head batch pos column"]:
        """For each head of a layer, the sum of all paths that end in it."""
        if layer.index not in self._unbiased_z:
            z = self._z[layer.index]
            if (from_biases := self._bias_z[layer.index]).any():
                z = z - from_biases
            self._unbiased_z[layer.index] = rearrange(z, "batch pos head d -> head d (batch pos)")
        totals = (layer.W_O @ direction).mT @ self._unbiased_z[layer.index]
        return rearrange(totals, "head column (b pos) -> head b pos column", b=self.shape[0])

    def _from_sources(self, below: int, direction: Direction) -> dict[Path, Tensor]:
        """What each source under a layer puts straight into the stream."""
        return {
            start: _along(stream, direction)
            for start, stream in self.sources.items()
            if not start or start[0].layer < below
        }

    def split(
        self,
        below: int,
        reader: Reader,
        paths: Sequence[Path],
        with_remainder: bool,
        positions: slice = slice(None),
    ) -> Terms:
        """What a reader before a layer gives, split into the paths, any remainder and the bias."""
        wanted = set(paths)
        endings = {path[start:] for path in paths for start in range(len(path))}
        found = self._arriving(below, reader.W, (), wanted, endings)
        bias = self._from_biases(below, reader.W)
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
        self, below: int, direction: Direction, ending: Path, wanted: set[Path], endings: set[Path]
    ) -> ByPath:
        """The stream before a layer by path, each named as it is once `ending` follows.

        A head is opened, to see the paths into it, only if a wanted path goes that way.
        """
        sources = self._from_sources(below, direction)
        found: list[tuple[Path | None, Tensor]] = [(x + ending, sources[x]) for x in sources]
        for layer in self.folded.layers[:below]:
            # Only one path ends in a head of layer 0, so there is nothing to open there.
            opened = [x for x in layer.heads if layer.index and (x, *ending) in endings]
            for head in opened:
                pulled = self.pull_back(head, direction)
                inside = self._arriving(layer.index, pulled, (head, *ending), wanted, endings)
                found += zip(inside, self._carry(head, inside.values()), strict=True)
            if len(opened) < layer.n_heads:
                totals = zip(layer.heads, self._head_totals(layer, direction), strict=True)
                found += [((head, *ending), x) for head, x in totals if head not in opened]

        by_path: ByPath = {path: values for path, values in found if path in wanted}
        if others := [values for path, values in found if path not in wanted]:
            by_path[REMAINDER] = torch.stack(others).sum(0)
        return by_path

    def ways_into(self, ending: Path, direction: Direction) -> tuple[list[Path], Terms]:
        """Each source and head that can come before `ending`, with the sum of all such paths.

        `direction` has been pulled back along the ending.
        """
        below = ending[0].layer if ending else len(self.folded.layers)
        sources = self._from_sources(below, direction)
        values = list(sources.values())
        for layer in self.folded.layers[:below]:
            values += self._head_totals(layer, direction)
        for head in ending:
            values = list(self._carry(head, values))
        starts = [*sources, *((head,) for head in self.folded.heads(below))]
        return starts, torch.stack(values)


def _along(stream: Stream, direction: Direction) -> Values:
    read = direction.T @ rearrange(stream, "batch pos d_model -> d_model (batch pos)")
    return rearrange(read, "column (batch pos) -> batch pos column", batch=len(stream))
