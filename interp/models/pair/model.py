"""The pair state, the OR join and the propagator, as hooked models that read search tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from interp.errors import InputError, require_count, unknown
from interp.limits import require_memory
from interp.models.pair.channels import only_row
from interp.models.pair.layers import OrJoinLayer, PairLayer, PropagatorLayer, SummedLayer
from interp.models.pair.random_weights import normal
from interp.models.pair.start import Slots, StartState, find_slots
from interp.tasks.inputs import Inputs, NamedInput, to_tokens
from interp.tasks.search import layout
from interp.tasks.search.question import Question

JOINS = ("sum", "or", "propagator")
MAX_LAYERS = 64
SPARE_LOOPS = 2
STATES_AT_ONCE = 6
"""About how many tensors as large as the state a layer holds while it runs."""


def loops_at(size: int) -> int:
    """How often a looped layer runs by default. Each loop can double the length of a path."""
    return math.ceil(math.log2(size)) + SPARE_LOOPS


@dataclass(frozen=True)
class PairConfig:
    """Which pair model to build, and how large.

    >>> PairModel(PairConfig("or", looped=True)).depth(size=49)
    8

    Attributes:
        join: The kind of layer: "sum", "or" or "propagator".
        layers: How many layers, each with weights of its own.
        looped: Run one layer ⌈log₂ V⌉ + 2 times, on a question of size V.
        vertices: Give the model position embeddings, which tie it to this size.
        pool: Without `vertices`, how many embeddings the names share.
        d_embed: The width of a token's embedding.
        d_state: The channels of each pair's state.
        rank: That of the product of two names with which their state starts.
        d_mlp: The neurons of each MLP.
        channels: In a propagator, how many sums of walks a layer makes.
    """

    join: str = "sum"
    layers: int = 1
    looped: bool = False
    vertices: int | None = None
    pool: int = 128
    d_embed: int = 32
    d_state: int = 16
    rank: int = 8
    d_mlp: int = 32
    channels: int = 4

    def __post_init__(self) -> None:
        if self.join not in JOINS:
            raise unknown("join", self.join, JOINS)
        for name in ("layers", "pool", "d_embed", "d_state", "rank", "d_mlp", "channels"):
            require_count(name, getattr(self, name))
        if self.vertices is not None:
            layout.length_at(self.vertices)  # It refuses a size that has no layout.
        most = 1 if self.looped else MAX_LAYERS
        if self.layers > most:
            raise InputError(f"layers can be at most {most} in this model, got {self.layers}.")


class PairModel(HookedRootModule):
    """A model for graph search that keeps a state for every ordered pair of vertices.

    It gives a logit for each name id as the next vertex, and -inf for names that are not in the
    question. Loop i of a looped model is `blocks.i`: the blocks share weights but not hooks.

    >>> model = PairModel(PairConfig("propagator"))
    >>> logits, cache = model.run_with_cache(Question.parse("E 1 2 E 2 3 E 1 4 Q 1 3 P 1"))
    >>> logits.shape, cache["blocks.0.hook_gates"].shape
    (torch.Size([1, 5]), torch.Size([1, 4, 4, 4]))

    Args:
        cfg: Its kind of layer and its sizes.
        generator: Draws the weights. Default: PyTorch's own.
    """

    constant = 0.0
    """Added to every logit."""

    def __init__(self, cfg: PairConfig, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.cfg = cfg
        self.start = self.build_start(generator)
        self.hook_start = HookPoint()
        self.blocks = cast(Sequence[PairLayer], nn.ModuleList(self.build_blocks(generator)))
        self.w = normal(generator, cfg.d_state, std=cfg.d_state**-0.5)
        self.setup()

    def build_start(self, generator: torch.Generator | None) -> nn.Module:
        """The module that turns tokens and their slots into the first state."""
        cfg = self.cfg
        return StartState(cfg.vertices, cfg.pool, cfg.d_embed, cfg.d_state, cfg.rank, generator)

    def build_blocks(self, generator: torch.Generator | None) -> Sequence[PairLayer]:
        """The layers. A looped model has as many as the largest question needs."""
        if not self.cfg.looped:
            return [_new_layer(self.cfg, generator) for _ in range(self.cfg.layers)]
        first, *others = [_new_layer(self.cfg, generator) for _ in range(loops_at(layout.MAX_SIZE))]
        for block in others:
            for name, weight in first.named_parameters():
                setattr(block, name, weight)
        return [first, *others]

    def depth(self, size: int) -> int:
        """The number of blocks that run at this size."""
        return loops_at(size) if self.cfg.looped else self.cfg.layers

    def encode(self, question: str | NamedInput) -> Int[Tensor, "1 pos"]:
        """A question's tokens at the model's size, or at its own if the model reads any."""
        return Question.read(question).tokens(self.cfg.vertices)

    def forward(
        self, toks: Inputs, loops: int | None = None, one_row: bool = False
    ) -> Float[Tensor, "batch name"]:
        """The logit of each name as the next vertex.

        Only the current vertex's row of the last state is read. So the last layer makes no other
        row, unless it has hooks, which expect them all.

        Args:
            toks: Questions of one size, as tokens, text or `Question`s.
            loops: How often a looped model runs its layer. Default: `depth`.
            one_row: Make only that row even for hooks.
        """
        ids = to_tokens(toks, self.encode).to(self.w.device)
        slots = find_slots(ids)
        if loops is not None and not (self.cfg.looped and 1 <= loops <= len(self.blocks)):
            raise InputError(f"loops is for looped models, from 1 to {len(self.blocks)}.")
        self._require_room(slots)

        *earlier, last = self.blocks[: loops or self.depth(slots.size)]
        present = slots.present
        z = self.hook_start(self.start(ids, slots))
        for block in earlier:
            z = block(z, present)
        if last.is_hooked and not one_row:
            row = only_row(last(z, present), slots.current)
        else:
            row = last(z, present, slots.current)
        return by_name(self.read_out(row[:, 0]), slots)

    def read_out(self, z: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair"]:
        """The logit that the state of a pair (u, v) gives to v. It can read any layer's state."""
        return self.blocks[-1].norm(z) @ self.w + self.constant

    def logit_direction(self, z: Float[Tensor, " d"]) -> Float[Tensor, " d"]:
        """The direction d for which d · z + constant = read_out(z), with the scale of this z."""
        return self.blocks[-1].through_norm(z, self.w)

    def _require_room(self, slots: Slots) -> None:
        batch, n = slots.names.shape
        require_memory(
            f"The pair state of {batch:,} questions with {n:,} vertices",
            STATES_AT_ONCE * batch * n * n * self.cfg.d_state * self.w.element_size(),
            "Pass fewer questions at a time; interp.evaluate and interp.predict do that for you.",
            self.w.device,
        )


def _new_layer(cfg: PairConfig, generator: torch.Generator | None) -> PairLayer:
    if cfg.join == "propagator":
        return PropagatorLayer(cfg.d_state, cfg.d_mlp, generator, cfg.channels)
    if cfg.join == "or":
        return OrJoinLayer(cfg.d_state, cfg.d_mlp, generator)
    return SummedLayer(cfg.d_state, cfg.d_mlp, generator)


def by_name(logits: Float[Tensor, "batch n"], slots: Slots) -> Float[Tensor, "batch name"]:
    """Move each slot's logit to its name's id. Names that are not in a question get −∞."""
    absent = logits.new_full((len(logits), slots.size + 1), -torch.inf)
    return absent.scatter(1, slots.names, logits.masked_fill(~slots.present, -torch.inf))
