"""A Transformer as a graph of writers and readers, and a run with any of its edges patched.

A reader sees the stream plus, for each patched edge into it, the writer's corrupt output less its
present one. Its norm is then taken afresh.
"""

import re
from collections.abc import Mapping
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.exactness import require_agreement
from interp.circuits.folded import fold, normalise
from interp.circuits.patching.metrics import Logits, Metric
from interp.circuits.patching.rerun import Rerun, layer_of, view_for
from interp.errors import LabelError, UnsupportedError
from interp.models.running import Edit, recorders
from interp.models.transformer import Model
from interp.results import plain_label

Weights = Float[Tensor, "copy writer reader"]
"""How far each edge is patched, from 0 to 1."""


class Wiring:
    def __init__(self, model: Model, toks: Tensor) -> None:
        self.model, self.folded = model, fold(model)
        self.folded.require("Edge patching", self.folded.path_obstacle)
        shares_keys = getattr(model.cfg, "n_key_value_heads", None) not in (
            None,
            self.folded.n_heads,
        )
        if shares_keys or any(x.has_mlp and x.mlp is None for x in self.folded.layers):
            raise UnsupportedError("Edge patching covers neither shared keys nor this kind of MLP.")
        self.writers, self.readers = ["embed"], list[str]()
        self.written = {"blocks.0.hook_resid_pre": slice(0, 1)}
        """The writers whose output is at each hook."""
        self.read: dict[str, slice] = {}
        """The readers whose input is patched at each hook."""
        self.upstream: list[int] = []
        """How many writers come before each reader."""
        for index, layer in enumerate(self.folded.layers):
            heads, before = [f"{index}.{h}" for h in range(self.folded.n_heads)], len(self.writers)
            for side in "qkv":
                self._reads(f"{index}.attn.hook_{side}", [f"{h}.{side}" for h in heads], before)
            self._writes(f"{index}.attn.hook_z", heads)
            if layer.has_mlp:
                sees = before if layer.parallel else len(self.writers)
                self._reads(f"{index}.hook_mlp_out", [f"mlp{index}"], sees)
                self._writes(f"{index}.hook_mlp_out", [f"mlp{index}"])
        self._reads(f"{len(self.folded.layers) - 1}.hook_resid_post", ["logits"], len(self.writers))
        self.view = view_for(model, toks, [*self.read, *self.written])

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
        text = plain_label(label)
        found = [f"{text}.{side}" for side in "qkv"] if re.search(r">\d+\.\d+$", text) else [text]
        if found[0] in self.edges:
            return found
        writer, _, reader = found[0].partition("->")
        if writer in self.writers and reader in self.readers:
            raise LabelError(
                f"The edge {label!r} cannot exist: {reader} reads before {writer} writes."
            )
        raise LabelError(
            f"Unknown edge {label!r}. Expected a writer ({self.writers[0]} to {self.writers[-1]}), "
            f"'->', and a later reader ({self.readers[0]} to logits)."
        )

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


class WiredRun:
    """One chunk of inputs, ready to take any edges from another."""

    def __init__(self, wiring: Wiring, base: Tensor, donor: Tensor, metric: Metric) -> None:
        self.wiring = wiring
        self.run, self.other = (
            Rerun(wiring.model, wiring.view, toks, metric).record(wiring.written)
            for toks in (base, donor)
        )
        self.donated: Mapping[str, Tensor] = self.other.cache
        self._differences: dict[str, Tensor] = {}

    def check(self) -> None:
        """With every edge patched, the run must be the donor's."""
        everything = self(self.wiring.possible[None].to(self.run.logits))[0]
        scale = 10 * float(self.run.logits.abs().max())
        require_agreement(self.wiring.model, "Edge patching", everything, self.other.logits, scale)

    def donate(self, activations: Mapping[str, Tensor]) -> None:
        """Take patches from these activations from now on."""
        self.donated, self._differences = activations, {}

    def __call__(
        self, weights: Weights, keep: str | None = None
    ) -> tuple[Logits, dict[str, Tensor]]:
        """The logits, and the activations that were needed on the way, `keep` among them."""
        wiring = self.wiring
        used = wiring.possible if weights.requires_grad else weights.any(0).cpu()
        reading = [hook for hook, readers in wiring.read.items() if used[:, readers].any()]
        if not reading:
            return self.run.logits.expand(len(weights), -1, -1, -1), self.run.cache
        first_reader = int(used.any(0).nonzero()[0])
        settled = wiring.upstream[first_reader]  # Writers that no patch can reach.
        live: dict[str, Tensor] = {}
        moved: dict[str, Tensor] = {}

        def difference(hook: str) -> Tensor:
            unmoved = wiring.written[hook].stop <= settled
            known, now = (self._differences, self.run.cache) if unmoved else (moved, live)
            if hook not in known:
                known[hook] = wiring.outputs(hook, self.donated[hook] - now[hook])
            return known[hook]

        def shift(readers: Tensor) -> Float[Tensor, "copy reader batch pos d_model"]:
            total = None
            for hook, writers in wiring.written.items():
                if used[writers][:, readers].any():
                    change, share = difference(hook), weights[:, writers][:, :, readers].mT
                    part = (share @ change.flatten(2)).unflatten(2, change.shape[2:])
                    total = part if total is None else total + part
            return torch.as_tensor(total)

        def edit(hook: str, x: Tensor) -> Tensor:
            block, readers = f"blocks.{layer_of(hook)}", wiring.read[hook]
            units = used[:, readers].any(0).nonzero()[:, 0]
            layer, change = wiring.folded.layers[layer_of(hook)], shift(units + readers.start)
            if hook.endswith("resid_post"):
                return x + change[:, 0]
            stream = live[f"{block}.hook_resid_pre"]
            if hook.endswith("mlp_out") and layer.mlp is not None:
                stream = stream if layer.parallel else stream + live[f"{block}.hook_attn_out"]
                return layer.mlp(stream + change[:, 0])
            side = getattr(layer, hook[-1])
            normed = normalise(side.norm, stream[:, None] + change).flatten(2, 3)
            new = (normed @ side.W[units] + side.b[units, None]).unflatten(2, x.shape[1:3])
            x = x.expand(len(weights), -1, -1, -1, -1).clone()
            x[:, :, :, units] = new.movedim(1, 3)
            return x

        needed = {h for h, w in wiring.written.items() if w.stop > settled and used[w].any()}
        for hook in reading:
            parts = ("resid_pre", "attn_out")[: 1 + hook.endswith("mlp_out")]
            needed |= {f"blocks.{layer_of(hook)}.hook_{part}" for part in parts}
        writes: dict[str, Edit] = {hook: partial(edit, hook) for hook in reading}
        notes = recorders(needed | ({keep} if keep else set()), live)
        if reading[0].endswith("resid_post") and self.run.folded is not None:
            return self.run.from_final(partial(edit, reading[0])), live
        return self.run(notes, len(weights), early=writes), live
