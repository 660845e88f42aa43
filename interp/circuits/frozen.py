"""One run of a Transformer, frozen: some *sources*, and a chain of linear `steps` that move them.

The embeddings are a source. So is the output of any MLP that is not gone through, and whatever a
hook wrote in place of a head's output. The rest of the stream starts from biases.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.paths import NO_MLPS, Path, Through
from interp.circuits.scales import read_scales, scale_sites
from interp.circuits.steps import Heads, Inner, Neurons, Step, Stream
from interp.errors import LabelError, UnsupportedError
from interp.models.exactness import relative_error, require_agreement
from interp.models.precision import largest
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.sites import EMBED, Hook
from interp.models.transformer.trust import Runner
from interp.nodes import Kind, Node
from interp.sites import Site

CHANGED_BY_A_HOOK = 1 / 8
"""The share of the tolerance above which a head's output counts as overwritten. It is small, so
that changes which are let pass cannot add up to a sum that fails its check."""
BEFORE_THE_LAYERS = Node(Kind.EMBED).depth


def parse_neuron(folded: Folded, label: str) -> Node:
    """The neuron that a label such as "mlp0.17" names."""
    widths = {x.index: len(x.mlp.W_out) for x in folded.layers if x.mlp is not None}
    if not widths:
        raise UnsupportedError("The model has no MLP that is one layer of neurons.")
    node = Node.parse(label) if isinstance(label, str) else None
    if node is None or node.kind is not Kind.NEURON or node.index >= widths.get(node.layer, 0):
        last = Node(Kind.NEURON, max(widths), widths[max(widths)] - 1)
        raise LabelError(f"Unknown neuron {label!r}. Expected mlp{min(widths)}.0 to {last}.")
    return node


def through_every_mlp(folded: Folded, singled_out: Sequence[str] = ()) -> Through:
    """Each MLP that is one layer of neurons, and some of those neurons as nodes of their own."""
    nodes = [Node(Kind.MLP, layer.index) for layer in folded.layers if layer.mlp is not None]
    nodes += [parse_neuron(folded, label) for label in singled_out]
    beside_its_heads = {layer.index: layer.parallel for layer in folded.layers}
    return {
        node: node.depth - 1 if beside_its_heads[node.layer] else node.depth
        for node in sorted(nodes, key=lambda node: node.order)
    }


def nodes_of(
    family: TransformerFamily, folded: Folded, below: int | None = None, through: Through = NO_MLPS
) -> list[Node]:
    """The heads, neurons and sources in the layers under `below`, in order."""
    nodes = []
    for layer in folded.layers[:below]:
        nodes += layer.heads
        outputs = [Hook.V.at(layer.index), Hook.Z.at(layer.index)]
        if family.hooks.users_places and any(map(family.hooks.has_users_hook_at, outputs)):
            nodes.append(Node(Kind.HOOK, layer.index))
        if layer.has_mlp:
            nodes.append(Node(Kind.MLP, layer.index))
        nodes += [x for x in through if x.kind is Kind.NEURON and x.layer == layer.index]
    return nodes


def depth_of(source: Path) -> int:
    return source[0].depth if source else BEFORE_THE_LAYERS


class Slopes(NamedTuple):
    """How one number, which is read from the last stream, depends on all that came before."""

    after: dict[int, Stream]
    """Its slope along the stream just after each depth."""
    from_biases: Float[Tensor, " batch"]


class FrozenRun:
    """A run on some inputs of one length.

    Args:
        run: Runs them.
        toks: The inputs.
        also: More sites to keep.
        through: The MLPs that are steps, and not sources.

    Attributes:
        logits: The run's own.
        activations: Those that the steps need, and any that were asked for.
        scales: `[batch, pos, 1]`, of each layer's attention norm and then of the final one.
        sources: What each path starts from, under the path that has passed no step yet.
        steps: By depth, in order.
    """

    def __init__(
        self,
        run: Runner,
        toks: Int[Tensor, "batch pos"],
        also: Collection[Site] = (),
        through: Through = NO_MLPS,
    ) -> None:
        self.family = run.family
        self.folded = folded = run.folded
        self.shape = toks.shape
        self.through = through
        self.logits, self.activations = run(toks, [*self._needed_sites(), *also])
        self.scales = read_scales(folded, self.activations, toks.shape)
        self.sources: dict[Path, Tensor] = {(): self._embeddings()}
        self.steps: dict[int, Step] = {}
        has_hook = {x.layer for x in nodes_of(self.family, folded) if x.kind is Kind.HOOK}
        for layer in folded.layers:
            self._add_heads(layer, may_be_overwritten=layer.index in has_hook)
            if layer.has_mlp:
                self._add_mlp(layer)

    @property
    def final_depth(self) -> int:
        """The unembedding reads all that is written under this depth."""
        return Node.head(len(self.folded.layers), 0).depth

    def _needed_sites(self) -> Iterator[Site]:
        yield from filter(None, scale_sites(self.folded))
        if not self.folded.layers:
            yield EMBED
        for layer in self.folded.layers:
            yield Hook.PATTERN.at(layer.index)
            yield Hook.Z.at(layer.index)
            if self.through:
                yield Hook.ATTN_OUT.at(layer.index)
            if layer.has_mlp and Node(Kind.MLP, layer.index) not in self.through:
                yield Hook.MLP_OUT.at(layer.index)
            if layer.index == 0 or self.through or self.family.hooks.users_places:
                yield Hook.RESID_PRE.at(layer.index)

    def _at(self, hook: Hook, layer: Layer) -> Tensor:
        return self.activations[hook.at(layer.index)]

    def _embeddings(self) -> Stream:
        if self.folded.layers:
            return self._at(Hook.RESID_PRE, self.folded.layers[0])
        if self.folded.W_pos is None:
            return self.activations[EMBED]
        return self.activations[EMBED] + self.folded.W_pos[: self.shape[1]]

    def _add_heads(self, layer: Layer, may_be_overwritten: bool) -> None:
        patterns = self._at(Hook.PATTERN, layer).to(self.folded.W_E)
        heads = Heads(layer, patterns, self.scales[layer.index], self._at(Hook.Z, layer))
        if may_be_overwritten:
            heads = self._without_overwritten(heads)
        if self.family.hooks.users_places:
            own = heads.inner_for(self._at(Hook.RESID_PRE, layer))
            what = f"The paths through layer {layer.index}"
            require_agreement(self.family, what, own, heads.inner)
        self.steps[heads.depth] = heads

    def _without_overwritten(self, heads: Heads) -> Heads:
        """Where a hook changed a head's output, paths through it end and a new source starts."""
        layer = heads.layer
        z = self._at(Hook.Z, layer)
        own = heads.inner_for(self._at(Hook.RESID_PRE, layer)).view(z.shape)
        threshold = CHANGED_BY_A_HOOK * relative_error(self.family) * largest(own)
        is_cut = (own - z).abs().amax(-1, keepdim=True) > threshold
        written = layer.write(z.masked_fill(~is_cut, 0), with_bias=False)
        self.sources[(Node(Kind.HOOK, layer.index),)] = written
        cut_rows = rearrange(is_cut, "batch query head 1 -> batch head query 1")
        patterns = heads.patterns.masked_fill(cut_rows, 0)
        return Heads(layer, patterns, heads.scale, z.masked_fill(is_cut, 0))

    def _add_mlp(self, layer: Layer) -> None:
        whole = Node(Kind.MLP, layer.index)
        if layer.mlp is None or whole not in self.through:
            self.sources[(whole,)] = self._at(Hook.MLP_OUT, layer)
            return
        stream = self._at(Hook.RESID_PRE, layer)
        if not layer.parallel:
            stream = stream + self._at(Hook.ATTN_OUT, layer)
        nodes = [node for node in self.through if node.layer == layer.index]
        self.steps[whole.depth] = Neurons(layer.mlp, nodes, self.through[whole], stream)

    def slopes(self, last: Float[Tensor, "batch pos d_model"]) -> Slopes:
        """Go backwards from a number's slope along the `last` stream.

        Since the run is linear, a vector's exact share of the number is its product with the slope.
        """
        slope = last
        after = {}
        from_biases = last.new_zeros(len(last))
        by_reach: dict[int, list[Tensor]] = {}  # A parallel MLP's slope has to skip the heads.
        for depth in reversed(range(self.final_depth)):
            after[depth] = slope
            if step := self.steps.get(depth):
                before, from_b_in = step.back_to_stream(step.back_to_inner(slope))
                from_biases += from_b_in + slope.sum(1) @ step.b_out
                by_reach.setdefault(step.reach, []).append(before)
            slope = sum(by_reach.pop(depth, []), slope)
        return Slopes(after | {BEFORE_THE_LAYERS: slope}, from_biases)


class Carried:
    """What becomes of some sources, or of the biases alone. It is followed only as far as asked."""

    def __init__(
        self, steps: Mapping[int, Step], sources: Mapping[Path, Stream], with_biases: bool
    ) -> None:
        self.steps = steps
        self.with_biases = with_biases
        self._entering = {depth_of(start): stream for start, stream in sources.items()}
        self._streams = [sources[()]]
        self._inners: dict[int, Tensor] = {}

    def stream_before(self, wanted: int) -> Stream:
        """The stream that is read at a depth."""
        for depth in range(len(self._streams) - 1, wanted):
            stream = self._streams[-1]
            if step := self.steps.get(depth):
                stream = stream + step.write(self.inner(step), self.with_biases)
            if depth in self._entering:
                stream = stream + self._entering[depth]
            self._streams.append(stream)
        return self._streams[wanted]

    def inner(self, step: Step) -> Inner:
        if step.depth not in self._inners:
            stream = self.stream_before(step.reach)
            if stream.any() or (self.with_biases and step.b_in.any()):
                self._inners[step.depth] = step.inner_for(stream, self.with_biases)
            else:  # As for the biases in the first layer of a folded model.
                self._inners[step.depth] = torch.zeros_like(step.inner[:1, :1])
        return self._inners[step.depth]


def carried_biases(run: FrozenRun) -> Carried:
    nothing = torch.zeros_like(run.sources[()][:1, :1])
    return Carried(run.steps, {(): nothing}, with_biases=True)
