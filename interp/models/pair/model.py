"""The pair state, the OR join and the propagator, as hooked models that read search tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.errors import InputError, require_count, unknown
from interp.limits import require_memory
from interp.models.pair.layers import (
    OrJoinLayer,
    PairLayer,
    PropagatorLayer,
    SummedLayer,
    normal,
    only_row,
)
from interp.models.pair.start import Slots, StartState, find_slots
from interp.models.transformer.versions import HookedRootModule
from interp.tasks.inputs import NamedInput, to_tokens
from interp.tasks.search import layout
from interp.tasks.search.question import Question

JOINS = ("sum", "or", "propagator")
MAX_LAYERS = 64


def loops_at(size: int) -> int:
    """How often a looped layer runs by default."""
    return math.ceil(math.log2(size)) + 2


@dataclass(frozen=True)
class PairConfig:
    join: str = "sum"
    layers: int = 1
    looped: bool = False
    """Run one layer ⌈log₂ V⌉ + 2 times."""
    vertices: int | None = None
    """Give the model position embeddings, which tie it to this size."""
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
            layout.length_at(self.vertices)
        if self.layers > (most := 1 if self.looped else MAX_LAYERS):
            raise InputError(f"layers can be at most {most} in this model, got {self.layers}.")


class PairModel(HookedRootModule):
    """Logits by name id for the next vertex, and -inf for names that are not in the question.

    Loop i of a looped model is `blocks.i`: the blocks share their weights but not their hooks.

    >>> model = PairModel(PairConfig("propagator"))
    >>> logits, cache = model.run_with_cache(Question.parse("E 1 2 E 2 3 E 1 4 Q 1 3 P 1"))
    >>> logits.shape, cache["blocks.0.hook_gates"].shape
    (torch.Size([1, 5]), torch.Size([1, 4, 4, 4]))
    """

    constant = 0.0
    """Added to every logit."""

    def __init__(self, cfg: PairConfig, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.cfg = cfg
        self.start, blocks = self.build(generator)
        self.hook_start = HookPoint()
        self.blocks: Any = nn.ModuleList(blocks)
        self.w = normal(generator, cfg.d_state, std=cfg.d_state**-0.5)
        self.setup()

    def build(self, generator: torch.Generator | None) -> tuple[nn.Module, Sequence[PairLayer]]:
        cfg = self.cfg

        def layer() -> PairLayer:
            if cfg.join == "propagator":
                return PropagatorLayer(cfg.d_state, cfg.d_mlp, generator, cfg.channels)
            kind = OrJoinLayer if cfg.join == "or" else SummedLayer
            return kind(cfg.d_state, cfg.d_mlp, generator)

        start = StartState(cfg.vertices, cfg.pool, cfg.d_embed, cfg.d_state, cfg.rank, generator)
        blocks = [layer() for _ in range(loops_at(layout.MAX_SIZE) if cfg.looped else cfg.layers)]
        for block in blocks[1:] if cfg.looped else ():
            for name, weight in blocks[0].named_parameters():
                setattr(block, name, weight)
        return start, blocks

    def depth(self, size: int) -> int:
        """The number of blocks that run at this size."""
        return loops_at(size) if self.cfg.looped else self.cfg.layers

    def read_out(self, z: Float[Tensor, "*pair d"]) -> Float[Tensor, "*pair"]:
        """The model's own lens, for any pairs after any layer."""
        return self.blocks[-1].norm(z) @ self.w + self.constant

    def encode(self, question: str | NamedInput) -> Int[Tensor, "1 pos"]:
        return Question.read(question).tokens(self.cfg.vertices)

    def forward(
        self, toks: Any, loops: int | None = None, one_row: bool = False
    ) -> Float[Tensor, "batch name"]:
        """With `one_row`, the last layer makes only the current vertex's row even for its hooks."""
        toks = to_tokens(toks, self.encode).to(self.w.device)
        slots = find_slots(toks)
        if loops is not None and not (self.cfg.looped and 1 <= loops <= len(self.blocks)):
            raise InputError(f"loops is for looped models, from 1 to {len(self.blocks)}.")
        batch, n = slots.names.shape
        require_memory(
            f"The pair state of {batch:,} questions with {n:,} vertices",
            batch * n * n * self.cfg.d_state * self.w.element_size() * 6,
            "Pass fewer questions at a time; interp.evaluate and interp.predict do that for you.",
            toks.device,
        )
        *blocks, last = self.blocks[: loops or self.depth(slots.size)]
        z, present = self.hook_start(self.start(toks, slots)), slots.present
        for block in blocks:
            z = block(z, present)
        if not one_row and any(x._forward_hooks or x._backward_hooks for x in last.children()):
            row = only_row(last(z, present), slots.current)
        else:
            row = last(z, present, slots.current)
        return by_name(self.read_out(row[:, 0]), slots)


def by_name(logits: Float[Tensor, "batch n"], slots: Slots) -> Float[Tensor, "batch name"]:
    absent = logits.new_full((len(logits), slots.size + 1), -torch.inf)
    return absent.scatter(1, slots.names, logits.masked_fill(~slots.present, -torch.inf))
