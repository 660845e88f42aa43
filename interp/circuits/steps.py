"""A layer's heads, or its MLP, *frozen*: with some of one run's values held fixed, each is linear.

Both read the stream x, make an *inner* vector at each position, and write `inner W_out + b_out`:

    heads    inner = pattern ((x / scale) W_V + b_V)         holding the pattern and the scale
    MLP      inner = ratio ⊙ ((x / scale) W_in + b_in)       holding the ratio and the scale

A neuron's ratio is its output over its input. In a gated MLP, it is the gate after its activation.

A step writes at its *depth*, and reads all that is written at depths under its *reach*:

    embeddings    depth -1
    heads of L    depth 2L        reach 2L
    MLP of L      depth 2L + 1    reach 2L + 1, or 2L if it is parallel to the heads
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from einops import einsum, rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.precision import widened
from interp.models.transformer.affine import affine
from interp.models.transformer.attention import each_head, mix_values
from interp.models.transformer.folded import Layer, Mlp
from interp.models.transformer.modules import ACTIVATIONS
from interp.models.transformer.norms import normalise_with_scale
from interp.nodes import Kind, Node

Stream = Float[Tensor, "... d_model"]
Inner = Float[Tensor, "... inner"]
Direction = Float[Tensor, "d_model _column"]
"""What is read from the stream, such as some columns of W_U."""
Terms = Float[Tensor, "_term batch pos _column"]

NEARLY_ZERO = -1e-15
"""In place of a neuron's input of exactly 0, so that its ratio is the activation's derivative.
It is negative so that ReLU's comes out as 0, as in PyTorch."""


class Step(ABC):
    """One frozen step of a run.

    Attributes:
        nodes: The parts of it that a path can go through.
        reach: It reads what is written at a `Node.depth` under this.
        inner: Its inner vectors in the run, `[batch, pos, inner]`.
        unit_width: How many entries of those belong to one head, or to one neuron.
    """

    nodes: list[Node]
    reach: int
    inner: Tensor
    unit_width: int
    W_out: Float[Tensor, "inner d_model"]
    b_out: Float[Tensor, " d_model"]
    b_in: Tensor

    @property
    def depth(self) -> int:
        return self.nodes[0].depth

    @abstractmethod
    def unit(self, index: int) -> Node:
        """One of its heads or neurons."""

    # Whole streams, forwards and backwards

    @abstractmethod
    def inner_for(self, stream: Stream, with_biases: bool = True) -> Inner:
        """What it would make of another stream, or of several along leading axes."""

    def write(self, inner: Inner, with_biases: bool = True) -> Stream:
        return affine(inner, self.W_out, self.b_out if with_biases else None)

    def back_to_inner(self, slope: Stream) -> Inner:
        """From a number's slope along the stream after the step, to that along the inner vector."""
        return affine(slope, self.W_out.T, None)

    @abstractmethod
    def back_to_stream(self, slope: Inner) -> tuple[Stream, Float[Tensor, " batch"]]:
        """From that to its slope along the stream before the step, and what `b_in` adds to it."""

    def shares(self, slope: Inner) -> Float[Tensor, "batch pos unit"]:
        """What each head or neuron adds to the number."""
        return reduce(self.inner * slope, "b pos (unit d) -> b pos unit", "sum", d=self.unit_width)

    # A few columns at a time, along paths

    @abstractmethod
    def pull_back(self, node: Node, direction: Direction) -> Direction:
        """What to read before a node, in order to know its output along this direction."""

    @abstractmethod
    def carry(self, node: Node, values: Iterable[Tensor], direction: Direction) -> Terms:
        """From several readings of `pull_back`, to the node's output along the direction."""

    @abstractmethod
    def by_node(self, inner: Inner, direction: Direction) -> Terms:
        """What each node writes along a direction, given these inner vectors."""


class Heads(Step):
    """A layer's heads, from one run's `[batch, head, query, key]` patterns, scales and z."""

    def __init__(self, layer: Layer, patterns: Tensor, scale: Tensor, z: Tensor) -> None:
        self.layer = layer
        self.patterns = patterns
        self.scale = scale
        self.nodes = layer.heads
        self.reach = self.depth
        self.inner = rearrange(z, "batch pos head d -> batch pos (head d)")
        self.unit_width = z.shape[-1]
        self.W_out = layer.stacked_W_O
        self.b_out = layer.b_O
        self.b_in = layer.v.b

    def unit(self, index: int) -> Node:
        return self.nodes[index]

    def inner_for(self, stream: Stream, with_biases: bool = True) -> Inner:
        values = self.layer.values(stream, self.scale, with_biases)
        z = mix_values(each_head(self.patterns), values)
        return rearrange(z, "... head d -> ... (head d)")

    def back_to_stream(self, slope: Inner) -> tuple[Stream, Float[Tensor, " batch"]]:
        at_z = rearrange(slope, "b query (head d) -> b query head d", d=self.unit_width)
        at_v = einsum(self.patterns, at_z, "b head query key, b query head d -> b key head d")
        before = einsum(at_v, self.layer.v.W, "b key head d, head m d -> b key m") / self.scale
        return before, einsum(at_v, self.b_in, "b key head d, head d -> b")

    def pull_back(self, node: Node, direction: Direction) -> Direction:
        return self.layer.pull_back(node.index, direction)

    def carry(self, node: Node, values: Iterable[Tensor], direction: Direction) -> Terms:
        by_column = torch.stack([each.mT for each in values], dim=1)
        side_by_side = rearrange(by_column, "batch term column key -> batch key (term column)")
        carried = torch.bmm(self.patterns[:, node.index] / self.scale.mT, side_by_side)
        n_terms = by_column.shape[1]
        return rearrange(carried, "b query (term column) -> term b query column", term=n_terms)

    def by_node(self, inner: Inner, direction: Direction) -> Terms:
        z = rearrange(inner, "batch pos (head d) -> head d (batch pos)", d=self.unit_width)
        totals = (self.layer.W_O @ direction).mT @ z
        return rearrange(totals, "head column (b pos) -> head b pos column", b=len(inner))


class Neurons(Step):
    """An MLP, from the stream that it read. Its first node is every neuron that has no other."""

    unit_width = 1

    def __init__(self, mlp: Mlp, nodes: Sequence[Node], reach: int, stream: Stream) -> None:
        self.reader = mlp.inner
        self.nodes = list(nodes)
        self.reach = reach
        self.W_out = mlp.W_out
        self.b_out = mlp.b_out
        self.b_in = mlp.inner.b
        self.scale = torch.ones_like(stream[..., :1])
        if mlp.inner.norm is not None:
            stream, scale = normalise_with_scale(mlp.inner.norm, stream)
            self.scale = scale.to(stream)

        activate = ACTIVATIONS[mlp.act_fn]
        inputs = mlp.inner.after_norm(stream)
        if mlp.gate is None:
            nonzero = widened(inputs).where(inputs != 0, NEARLY_ZERO)
            self.ratio = (activate(nonzero) / nonzero).to(stream)
        else:
            self.ratio = activate(mlp.gate.after_norm(stream))
        self.inner = self.ratio * inputs

    def unit(self, index: int) -> Node:
        return Node(Kind.NEURON, self.nodes[0].layer, index)

    @cached_property
    def _members(self) -> dict[Node, Int[Tensor, " neuron"]]:
        whole, *singles = self.nodes
        others = sorted(set(range(len(self.W_out))) - {node.index for node in singles})
        members = {whole: others} | {node: [node.index] for node in singles}
        return {node: torch.tensor(ids, dtype=torch.long) for node, ids in members.items()}

    def inner_for(self, stream: Stream, with_biases: bool = True) -> Inner:
        inputs = affine(stream, self.reader.W, None) / self.scale
        return self.ratio * (inputs + self.b_in if with_biases else inputs)

    def back_to_stream(self, slope: Inner) -> tuple[Stream, Float[Tensor, " batch"]]:
        at_inputs = slope * self.ratio
        before = affine(at_inputs, self.reader.W.T, None) / self.scale
        return before, at_inputs.sum(1) @ self.b_in

    def pull_back(self, node: Node, direction: Direction) -> Direction:
        """The ratios differ by position, so each neuron's input has to be read."""
        return self.reader.W[:, self._members[node]]

    def carry(self, node: Node, values: Iterable[Tensor], direction: Direction) -> Terms:
        members = self._members[node]
        factor = self.ratio[..., members] / self.scale
        written = self.W_out[members] @ direction
        return torch.stack([(factor * inputs) @ written for inputs in values])

    def by_node(self, inner: Inner, direction: Direction) -> Terms:
        written = self.W_out @ direction
        return torch.stack([inner[..., ids] @ written[ids] for ids in self._members.values()])
