"""A run with any of its edges patched.

A reader sees the stream plus, for each patched edge into it, the writer's corrupt output less its
present one. Its norm is then taken afresh.
"""

from collections.abc import Callable, Mapping
from functools import partial

from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.pieces import find_mismatch
from interp.circuits.readout import Readout
from interp.legacy.exactness import require_agreement
from interp.legacy.hooks import recorders
from interp.patching.metrics import Logits
from interp.patching.rerun import Rerun
from interp.patching.resuming import layer_of
from interp.patching.wiring import READERS, Weights, Wiring, refuse


class WiredRun:
    """Inputs of one length, ready to take any edges from others."""

    def __init__(self, wiring: Wiring, base: Tensor, donor: Tensor, readout: Readout) -> None:
        self.wiring = wiring
        self.run = Rerun(wiring.model, wiring.view, base, readout, wiring.written)
        self.other = Rerun(wiring.model, None, donor, readout, wiring.written)
        if self.run.folded is None:
            self._check_against_model(readout)
        self.start = 0
        """The first position that a patch can change. Activations are held from here on."""
        if self.run.skips_earlier_positions:
            self.start = int((base != donor).any(0).byte().argmax())
        donated = self.run.donated_by(self.other)
        self.corrupt = {hook: donated[hook][:, :, self.start :] for hook in wiring.written}
        self.unpatched = {hook: self.run.cache[hook][:, :, self.start :] for hook in wiring.written}
        self.donate(self.corrupt)

    def _check_against_model(self, readout: Readout) -> None:
        """Test, on every input and with the user's hooks, the two things that an edge rests on.

        Each reader, fed the unpatched stream, must give the model's own activation, so that an edge
        patched from the same input changes nothing. And between the two runs, the stream must
        differ by exactly what its writers differ by.
        """
        model, folded = self.wiring.model, self.wiring.folded
        streams = [f"blocks.{index}.hook_resid_pre" for index in range(len(folded.layers))]
        streams.append(f"blocks.{len(folded.layers) - 1}.hook_resid_post")
        caches = []
        for toks in (self.run.toks, self.other.toks):
            refuse(find_mismatch(model, folded, READERS, toks))
            caches.append(Rerun(model, None, toks, readout, {*streams, *self.wiring.written}).cache)
        change = {name: caches[1][name] - base for name, base in caches[0].items()}
        for index, layer in enumerate(folded.layers):
            ours = change[streams[index]] + layer.write(change[f"blocks.{index}.attn.hook_z"])
            ours = ours - layer.b_O + change.get(f"blocks.{index}.hook_mlp_out", 0)
            after = streams[index + 1]
            size = float(caches[0][after].abs().max())
            require_agreement(model, "Edge patching", ours, change[after], size)

    def donate(self, activations: Mapping[str, Tensor]) -> None:
        """Take patches from these activations from now on."""
        self.donated = activations
        self._differences: dict[str, Tensor] = {}

    def settled_difference(self, hook: str) -> Float[Tensor, "1 writer batch pos d_model"]:
        """What patching some writers would add, if no earlier patch has changed them."""
        if hook not in self._differences:
            change = self.donated[hook] - self.unpatched[hook]
            self._differences[hook] = self.wiring.outputs(hook, change)
        return self._differences[hook]

    def __call__(
        self, weights: Weights, keep: str | None = None
    ) -> tuple[Logits, Mapping[str, Tensor]]:
        """The logits, and the activations that were needed on the way, `keep` among them."""
        if not weights.requires_grad and not weights.any():
            return self.run.logits.expand(len(weights), -1, -1, -1), self.unpatched
        patches = _Patches(self, weights, is_kept=keep is not None)
        edits = {hook: partial(patches.edit, hook) for hook in patches.reading}
        if patches.reading[0].endswith("resid_post") and self.run.folded is not None:
            return self.run.from_final(edits[patches.reading[0]], patches.span), patches.live
        needed = patches.needed() if keep is None else {keep, *patches.needed()}
        notes = recorders(needed, patches.live, copy=self.run.folded is None)
        return self.run(notes, len(weights), patches.span, early=edits), patches.live


class _Patches:
    """The edits of one run, and the activations that they have seen so far."""

    def __init__(self, wired: WiredRun, weights: Weights, is_kept: bool) -> None:
        self.wired, self.wiring, self.weights = wired, wired.wiring, weights
        self.used = self.wiring.possible if weights.requires_grad else weights.any(0).cpu()
        self.reading = [
            hook for hook, readers in self.wiring.read.items() if self.used[:, readers].any()
        ]
        self.settled = self.wiring.upstream[int(self.used.any(0).nonzero()[0])]
        """How many writers come before every patched reader, so that no patch changes them."""
        self.live: dict[str, Tensor] = {}
        self._differences: dict[str, Tensor] = {}

        self.span = slice(wired.start, None)
        position = wired.run.readout.position
        if wired.run.skips_earlier_positions and position is not None and not is_kept:
            first = self.reading[0]
            if layer_of(first) == len(self.wiring.folded.layers) - 1 and ".attn." not in first:
                # After the last attention, no position affects another.
                self.span = slice(max(wired.start, position), None)

    def needed(self) -> set[str]:
        """The hooks whose live values the edits read."""
        needed = {
            hook
            for hook, writers in self.wiring.written.items()
            if writers.stop > self.settled and self.used[writers].any()
        }
        for hook in self.reading:
            needed.add(f"blocks.{layer_of(hook)}.hook_resid_pre")
            if hook.endswith("mlp_out"):
                needed.add(f"blocks.{layer_of(hook)}.hook_attn_out")
        return needed

    def edit(self, hook: str, own: Tensor) -> Tensor:
        """What the readers at a hook give with their edges patched, where they gave `own`."""
        block, readers = f"blocks.{layer_of(hook)}", self.wiring.read[hook]
        layer = self.wiring.folded.layers[layer_of(hook)]
        units = self.used[:, readers].any(0).nonzero()[:, 0]
        change = self._change_of_input(units + readers.start)
        if hook.endswith("resid_post"):
            return own + change[:, 0]
        stream = self.live[f"{block}.hook_resid_pre"]
        if hook.endswith("mlp_out") and layer.mlp is not None:
            stream = stream if layer.parallel else stream + self.live[f"{block}.hook_attn_out"]
            return self._reread(layer.mlp, own, stream, change[:, 0])
        read = partial(layer.read, hook[-1], heads=units)
        new = own.expand(len(self.weights), -1, -1, -1, -1).clone()
        new[:, :, :, units] = self._reread(read, own[:, :, :, units], stream[:, None], change)
        return new

    def _change_of_input(
        self, readers: Int[Tensor, " reader"]
    ) -> Float[Tensor, "copy reader batch pos d_model"]:
        parts = []
        for hook, writers in self.wiring.written.items():
            if self.used[writers][:, readers].any():
                difference, shares = self._difference(hook), self.weights[:, writers][:, :, readers]
                parts.append((shares.mT @ difference.flatten(2)).unflatten(2, difference.shape[2:]))
        return sum(parts[1:], parts[0])

    def _difference(self, hook: str) -> Float[Tensor, "_copy writer batch pos d_model"]:
        """The corrupt output of the writers at a hook, less their present one."""
        skipped = self.span.start - self.wired.start
        if self.wiring.written[hook].stop <= self.settled:
            return self.wired.settled_difference(hook)[:, :, :, skipped:]
        if hook not in self._differences:
            change = self.wired.donated[hook][:, :, skipped:] - self.live[hook]
            self._differences[hook] = self.wiring.outputs(hook, change)
        return self._differences[hook]

    def _reread(
        self, read: Callable[[Tensor], Tensor], own: Tensor, stream: Tensor, change: Tensor
    ) -> Tensor:
        """What a reader gives once its input is changed, where it gave `own` before."""
        if self.wired.run.folded is not None:
            return read(stream + change)
        # The model rounds in its own way. Adding the difference keeps that out of the effect.
        return own + (read(stream + change) - read(stream))
