"""A Transformer as a graph: what writes to the residual stream, and what reads it later."""

import re
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.folded import fold
from interp.circuits.pieces import find_obstacle
from interp.circuits.trust import allows_fast_pass
from interp.errors import LabelError, UnsupportedError
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.versions import Model
from interp.patching.resuming import layer_of
from interp.results import plain_label

Weights = Float[Tensor, "copy writer reader"]
"""How far each edge is patched, from 0 to 1."""

READERS = (Piece.QUERIES_AND_KEYS, Piece.VALUES, Piece.MLP)
"""What edge patching computes for itself, even when the model runs the rest."""


class Wiring:
    """Where heads share keys and values, `1.0.k` and `1.0.v` count the key heads."""

    def __init__(self, model: Model, length: int) -> None:
        self.model, self.folded = model, fold(model, length)
        if not self.folded.layers:
            raise UnsupportedError("A model with no layers has no edges to patch.")
        self.view = self.folded if allows_fast_pass(model, self.folded) else None
        if self.view is None:
            refuse(find_obstacle(model, self.folded, (*READERS, Piece.WRITES)))
        self.writers, self.readers = ["embed"], list[str]()
        self.written = {"blocks.0.hook_resid_pre": slice(0, 1)}
        """The writers whose output is at each hook."""
        self.read: dict[str, slice] = {}
        """The readers whose input is patched at each hook."""
        self.upstream: list[int] = []
        """How many writers come before each reader."""
        for index, layer in enumerate(self.folded.layers):
            before = len(self.writers)
            for side, reader in layer.sides.items():
                labels = [f"{index}.{head}.{side}" for head in range(len(reader.raw_weight))]
                self._reads(f"{index}.attn.hook_{side}", labels, before)
            self._writes(f"{index}.attn.hook_z", [f"{index}.{h}" for h in range(layer.n_heads)])
            if layer.has_mlp:
                sees = before if layer.parallel else len(self.writers)
                self._reads(f"{index}.hook_mlp_out", [f"mlp{index}"], sees)
                self._writes(f"{index}.hook_mlp_out", [f"mlp{index}"])
        self._reads(f"{len(self.folded.layers) - 1}.hook_resid_post", ["logits"], len(self.writers))

    def _reads(self, hook: str, labels: list[str], upstream: int) -> None:
        self.read[f"blocks.{hook}"] = slice(len(self.readers), len(self.readers) + len(labels))
        self.readers += labels
        self.upstream += [upstream] * len(labels)

    def _writes(self, hook: str, labels: list[str]) -> None:
        self.written[f"blocks.{hook}"] = slice(len(self.writers), len(self.writers) + len(labels))
        self.writers += labels

    @cached_property
    def possible(self) -> Bool[Tensor, "writer reader"]:
        return torch.arange(len(self.writers))[:, None] < torch.tensor(self.upstream)

    @cached_property
    def edges(self) -> dict[str, tuple[int, int]]:
        """Each edge's writer and reader by its label, in order of reader."""
        pairs = self.possible.T.nonzero().tolist()
        return {f"{self.writers[w]}->{self.readers[r]}": (w, r) for r, w in pairs}

    def find(self, label: str) -> list[str]:
        """The edges that a label names. A head without `.q`, `.k` or `.v` stands for all three."""
        writer, _, stop = plain_label(label).partition("->")
        readers = self._readers_of(stop)
        if f"{writer}->{readers[0]}" in self.edges:
            return [f"{writer}->{reader}" for reader in readers]
        if writer in self.writers and readers[0] in self.readers:
            raise LabelError(
                f"The edge {label!r} cannot exist: {readers[0]} reads before {writer} writes."
            )
        first = self.folded.layers[0]
        shared = f" Keys and values count the {first.n_key_heads} key heads."
        raise LabelError(
            f"Unknown edge {label!r}. Expected a writer ({self.writers[0]} to {self.writers[-1]}), "
            f"'->', and a later reader ({self.readers[0]} to logits)."
            + (shared if first.n_key_heads < first.n_heads else "")
        )

    def _readers_of(self, stop: str) -> list[str]:
        if not (match := re.fullmatch(r"(\d+)\.(\d+)", stop)) or stop not in self.writers:
            return [stop]
        shared = f"{match[1]}.{self.folded.layers[int(match[1])].key_head_of(int(match[2]))}"
        return [f"{stop}.q", f"{shared}.k", f"{shared}.v"]

    def writers_of(self, stop: str) -> list[str]:
        """What a stop of a path writes through. Shared keys feed every head that uses them."""
        if not (match := re.fullmatch(r"(\d+)\.(\d+)\.([qkv])", stop)) or stop not in self.readers:
            return [stop]
        if match[3] == "q":
            return [f"{match[1]}.{match[2]}"]
        layer = self.folded.layers[int(match[1])]
        users = [head for head in range(layer.n_heads) if layer.key_head_of(head) == int(match[2])]
        return [f"{match[1]}.{head}" for head in users]

    def weights(self, edges: list[list[str]]) -> Weights:
        """One copy for each set of edges."""
        places = [(copy, *self.edges[edge]) for copy, some in enumerate(edges) for edge in some]
        weights = self.folded.W_E.new_zeros(len(edges), *self.possible.shape)
        weights[tuple(torch.tensor(places, dtype=torch.long).view(-1, 3).T)] = 1
        return weights

    def outputs(self, hook: str, x: Tensor) -> Float[Tensor, "copy writer batch pos d_model"]:
        """What the writers at a hook add to the stream."""
        if not hook.endswith("hook_z"):
            return x[:, None]
        heads_first = x.movedim(3, 1)
        written = heads_first.flatten(2, 3) @ self.folded.layers[layer_of(hook)].W_O
        return written.unflatten(2, x.shape[1:3])


def refuse(obstacle: str | None) -> None:
    if obstacle is not None:
        raise UnsupportedError(f"Edge patching would not be exact: {obstacle}.")
