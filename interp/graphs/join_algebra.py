"""Following one pair's state back through the summed or OR joins that wrote it.

A layer is not linear. But hold fixed its norms' scales, its gates, and the ratio of each activation
to its input, and it is linear and still gives the same state. What a direction reads from a pair is
then an exact sum: a term for the start, and one for each layer and middle vertex.
"""

from typing import NamedTuple, cast

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.graphs.questions import Posed
from interp.graphs.runs import PairRun
from interp.models.exactness import require_sum
from interp.models.pair.channels import mix
from interp.models.pair.family import PairFamily
from interp.models.pair.layers import TriangleLayer
from interp.models.pair.sites import PairHook, state_sites

Direction = Float[Tensor, " d"]

NEEDED = (
    PairHook.LEFT,
    PairHook.RIGHT,
    PairHook.SUM,
    PairHook.GATE,
    PairHook.UPDATE,
    PairHook.MLP_HIDDEN,
)
"""What is kept of each layer, besides its state."""


class Reading(NamedTuple):
    """The state of the slots (u, v) after `depth` layers, read along a direction."""

    u: int
    v: int
    depth: int
    direction: Direction


class Split(NamedTuple):
    """Where a reading came from.

    Attributes:
        value: What was read.
        terms: The part of it that came through each middle vertex in each layer.
        on_sums: The direction along which it reads each layer's sum over middle vertices.
    """

    value: float
    terms: Float[Tensor, "layer middle"]
    on_sums: Float[Tensor, "layer d"]


class Joins:
    """The joins of a model on one question. Use it while the family is `inspecting`.

    Attributes:
        depth: How many layers ran.
        run: The run, with the activations that are needed.
    """

    def __init__(self, family: PairFamily, posed: Posed) -> None:
        self.depth = family.model.depth(posed.size)
        self._family = family
        self._states = state_sites(self.depth)
        sites = list(self._states)
        for layer in range(self.depth):
            sites.extend(hook.at(layer) for hook in NEEDED)
        self.run = PairRun.of(family, posed, sites)

    def logit(self, v: int) -> Reading:
        """The reading that gives the logit of the vertex in this slot, minus the constant."""
        u = self.run.posed.current
        direction = self._family.model.logit_direction(self._state(self.depth)[u, v])
        return Reading(u, v, self.depth, direction)

    def split(self, reading: Reading) -> Split:
        """Go down through the layers, and find what each middle vertex gave to a reading."""
        u, v, depth, direction = reading
        value = self._state(depth)[u, v] @ direction
        terms = direction.new_zeros(depth, len(self.run.names))
        on_sums = direction.new_zeros(depth, len(direction))
        for layer in reversed(range(depth)):
            direction = self._before_mlp(layer, u, v, direction)
            on_sums[layer] = self._on_sum(layer, u, v, direction)
            left = self._at(PairHook.LEFT, layer)[u]  # [middle, channel]
            right = self._at(PairHook.RIGHT, layer)[:, v]
            terms[layer] = (left * right) @ on_sums[layer]
        from_start = self._state(0)[u, v] @ direction
        every_term = torch.cat([from_start[None], terms.flatten()])
        require_sum(self._family, "The split of a pair", every_term, value)
        return Split(float(value), terms, on_sums)

    def factors(
        self, reading: Reading, layer: int, middle: int, on_sum: Direction
    ) -> tuple[Reading, Reading]:
        """The two pairs that one term joins, each read along the gradient of that term."""
        block = self._block(layer)
        u = reading.u
        v = reading.v
        # In a product, the gradient of each factor is the other.
        on_left = on_sum * self._at(PairHook.RIGHT, layer)[middle, v]
        on_right = on_sum * self._at(PairHook.LEFT, layer)[u, middle]
        state = self._state(layer)
        return (
            Reading(u, middle, layer, _before_factor(block, state[u, middle], block.a, on_left)),
            Reading(middle, v, layer, _before_factor(block, state[middle, v], block.b, on_right)),
        )

    def _before_mlp(self, layer: int, u: int, v: int, direction: Direction) -> Direction:
        """The direction that reads the same from the state between the join and the MLP."""
        block = self._block(layer)
        z = self._state(layer)[u, v] + self._at(PairHook.UPDATE, layer)[u, v]
        inputs = mix(block.norm(z[None]), block.f1)[0]
        gains = _ratio(self._at(PairHook.MLP_HIDDEN, layer)[u, v], inputs)
        on_inputs = gains * (block.f2 @ direction)
        return direction + block.through_norm(z, block.f1 @ on_inputs)

    def _on_sum(self, layer: int, u: int, v: int, direction: Direction) -> Direction:
        """The direction that reads from the sum over middles what this one does from the update."""
        total = self._at(PairHook.SUM, layer)[u, v]
        gate = self._at(PairHook.GATE, layer)[u, v]
        # Finish each channel of the sum on its own, as if the channels were so many pairs.
        each_alone = rearrange(total.diag(), "alone channel -> 1 1 alone channel")
        present = total.new_ones(1, len(self.run.names), dtype=torch.bool)
        joined = self._block(layer).finish(each_alone, present)[0, 0]
        return _ratio(joined @ (gate * direction), total)

    def _block(self, layer: int) -> TriangleLayer:
        return cast(TriangleLayer, self._family.model.blocks[layer])

    def _state(self, depth: int) -> Float[Tensor, "n n d"]:
        return self.run.activations[self._states[depth]]

    def _at(self, hook: PairHook, layer: int) -> Float[Tensor, "n n channel"]:
        return self.run.activations[hook.at(layer)]


def _before_factor(
    block: TriangleLayer, z: Direction, weight: Float[Tensor, "d d"], on_factor: Direction
) -> Direction:
    """Take a gradient on the factor squash(norm(z) weight) back to z, at the norm's own scale."""
    _, through_squash = torch.func.vjp(block.squash, block.norm(z[None]) @ weight)[:2]
    (on_input,) = through_squash(on_factor[None])
    return block.through_norm(z, weight @ on_input[0])


def _ratio(output: Float[Tensor, " d"], given: Float[Tensor, " d"]) -> Float[Tensor, " d"]:
    """The gain that turns each input into its output, or 0 where there was no input."""
    return torch.where(given == 0, 0, output / given)
