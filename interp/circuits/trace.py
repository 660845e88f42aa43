"""One run of a Transformer, frozen: with its patterns and scales fixed, the rest is linear.

Mixing positions commutes with mixing features. So the direction being read is pulled back along
a path first, and only those few columns are carried forward: nothing is decomposed in d_model.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.folded import Folded
from interp.circuits.paths import HOOK, MLP, Node, Path, heads_of
from interp.circuits.trust import Runner
from interp.legacy.exactness import relative_error, require_agreement
from interp.legacy.hooks import has_users_hook, hooked_sites
from interp.models.transformer.versions import Model

Direction = Float[Tensor, "d_model column"]
Values = Float[Tensor, "batch pos column"]
Stream = Float[Tensor, "batch pos d_model"]


def nodes_of(model: Model, folded: Folded, below: int) -> list[Node]:
    """The heads and other sources in the layers under `below`."""
    nodes, points = heads_of(folded, below), model.hook_dict
    for index, layer in enumerate(folded.layers[:below]):
        if any(has_users_hook(points[f"blocks.{index}.attn.hook_{x}"]) for x in "vz"):
            nodes.append(Node(index, HOOK))
        if layer.has_mlp:
            nodes.append(Node(index, MLP))
    return sorted(nodes)


def scale_hooks(folded: Folded) -> list[str | None]:
    """The hook on each layer's attention norm and then on the final one, where there is one."""
    readers = {f"blocks.{i}.ln1": layer.q for i, layer in enumerate(folded.layers)}
    readers["ln_final"] = folded.unembed
    return [reader.norm and f"{name}.hook_scale" for name, reader in readers.items()]


def read_scales(folded: Folded, cache: dict[str, Tensor], shape: Sequence[int]) -> list[Tensor]:
    """Each scale as [batch, pos, 1]. With split inputs they have a head axis, of equal entries."""
    ones = folded.W_E.new_ones(*shape, 1)
    return [cache[n].flatten(2)[..., :1].to(ones) if n else ones for n in scale_hooks(folded)]


class Trace:
    def __init__(
        self,
        model: Model,
        folded: Folded,
        run: Runner,
        toks: Int[Tensor, "batch pos"],
        also: Sequence[str] = (),
    ) -> None:
        self.folded, layers = folded, range(len(folded.layers))
        self.nodes = nodes_of(model, folded, len(layers))
        start = "blocks.0.hook_resid_pre" if layers else "hook_embed"
        names = [start, *filter(None, scale_hooks(folded)), *also]
        names += [f"blocks.{i}.attn.hook_{part}" for i in layers for part in ("pattern", "z")]
        names += [f"blocks.{x.layer}.hook_mlp_out" for x in self.nodes if x.unit == MLP]
        is_hooked = bool(hooked_sites(model))
        if is_hooked:
            names += [f"blocks.{i}.hook_resid_pre" for i in layers]
        self.logits, self.cache = run(toks, names)
        self.scales = read_scales(folded, self.cache, toks.shape)
        self.patterns = [self.cache[f"blocks.{i}.attn.hook_pattern"].to(folded.W_E) for i in layers]
        self.z = [self.cache[f"blocks.{i}.attn.hook_z"] for i in layers]
        self._unbiased_z: dict[int, Tensor] = {}
        self.sources: dict[Path, Tensor] = {(): self.cache[start]}
        if not layers and folded.W_pos is not None:
            self.sources[()] = self.cache[start] + folded.W_pos[: toks.shape[1]]
        for node in self.nodes:
            if node.unit == MLP:
                self.sources[node,] = self.cache[f"blocks.{node.layer}.hook_mlp_out"]
            elif node.unit == HOOK:
                self.sources[node,] = self._cut_overwritten_heads(model, node.layer)
        for layer in layers if is_hooked else ():
            what = f"The paths through layer {layer}"
            require_agreement(model, what, self._mix_of_values(layer), self.z[layer])

    def _mix_of_values(self, layer: int) -> Float[Tensor, "batch pos head d_head"]:
        """What a layer's heads give if nothing interferes between the stream and their z."""
        v = self.folded.layers[layer].v
        scaled = self.cache[f"blocks.{layer}.hook_resid_pre"] / self.scales[layer]
        values = torch.einsum("bkm,hmd->bkhd", scaled, v.W) + v.b
        return torch.einsum("bhqk,bkhd->bqhd", self.patterns[layer], values)

    def _cut_overwritten_heads(self, model: Model, layer: int) -> Stream:
        """Where a hook changed a head's output, paths through it end and a new one starts."""
        z, own = self.z[layer], self._mix_of_values(layer)
        cut = (own - z).abs().amax(-1, keepdim=True) > relative_error(model) / 8 * own.abs().max()
        self.patterns[layer] = self.patterns[layer] * ~cut.transpose(1, 2)
        self.z[layer] = z * ~cut
        return (z * cut).flatten(2) @ self.folded.layers[layer].W_O.flatten(0, 1)

    @cached_property
    def _biases(self) -> tuple[list[Tensor], list[Tensor]]:
        """What biases alone put in the stream before each layer, and in each layer's z."""
        streams, zs = [self.folded.W_E.new_zeros(1, 1, self.folded.W_E.shape[1])], []
        for layer, pattern, scale in zip(
            self.folded.layers, self.patterns, self.scales, strict=False
        ):
            read = streams[-1] @ layer.v.W.movedim(1, 0).flatten(1)
            if read.any() or layer.v.b.any():
                values = torch.addcdiv(layer.v.b.flatten(), read, scale).chunk(len(layer.W_O), 2)
                zs.append(torch.stack([*map(torch.bmm, pattern.unbind(1), values)], 2))
            else:  # As in the first layer of a folded model. The stream stays one constant.
                zs.append(read.new_zeros(1, 1, *layer.v.b.shape))
            streams.append(zs[-1].flatten(2) @ layer.W_O.flatten(0, 1) + (streams[-1] + layer.b_O))
        return streams, zs

    def bias(self, below: int, direction: Direction) -> Values:
        """The part of the stream before a layer that starts from a bias."""
        return (self._biases[0][below] @ direction).expand(*self.sources[()].shape[:2], -1)

    def pull_back(self, head: Node, direction: Direction) -> Direction:
        layer = self.folded.layers[head.layer]
        return layer.v.W[head.unit] @ (layer.W_O[head.unit] @ direction)

    def _carry(self, head: Node, values: Tensor) -> Tensor:
        """Move values [batch, pos, ...] along a head's attention."""
        weights = self.patterns[head.layer][:, head.unit] / self.scales[head.layer].mT
        return (weights @ values.flatten(2)).view(values.shape)

    def _head_totals(
        self, layer: int, direction: Direction
    ) -> Float[Tensor, "batch pos head column"]:
        """For each head of a layer, the sum of all paths that end in it."""
        if layer not in self._unbiased_z:
            self._unbiased_z[layer] = (self.z[layer] - self._biases[1][layer]).flatten(0, 1)
        through = self.folded.layers[layer].W_O @ direction
        totals = self._unbiased_z[layer].transpose(0, 1) @ through
        return totals.transpose(0, 1).unflatten(0, self.z[layer].shape[:2])

    def _sources_under(self, below: int) -> Iterator[tuple[Path, Stream]]:
        return ((path, x) for path, x in self.sources.items() if not path or path[0].layer < below)

    def split(
        self, below: int, direction: Direction, paths: Sequence[Path]
    ) -> Float[Tensor, "term batch pos column"]:
        """The stream before a layer, along `direction`: the paths, the other paths, the biases."""
        slots = {path: slot for slot, path in enumerate(paths)}
        suffixes = {path[start:] for path in paths for start in range(len(path))}
        rest = len(paths)

        def arriving(
            below: int, direction: Direction, suffix: Path
        ) -> Iterator[tuple[list[int], Tensor]]:
            ends = {source: (x @ direction)[:, :, None] for source, x in self._sources_under(below)}
            for layer in range(below):
                heads = [Node(layer, unit) for unit in range(self.folded.n_heads)]
                # Only one path ends in a head of layer 0, so there is nothing to open there.
                opened = [head for head in heads if layer and (head, *suffix) in suffixes]
                for head in opened:
                    inner = arriving(layer, self.pull_back(head, direction), (head, *suffix))
                    where, values = zip(*inner, strict=True)
                    yield [*itertools.chain(*where)], self._carry(head, torch.cat(values, 2))
                if len(opened) < len(heads):
                    totals = self._head_totals(layer, direction).split(1, 2)
                    ends |= {(head,): totals[head.unit] for head in heads if head not in opened}
            left_out = [value for start, value in ends.items() if start + suffix not in slots]
            yield from (
                ([slots[s + suffix]], value) for s, value in ends.items() if s + suffix in slots
            )
            if left_out:
                yield [rest], torch.cat(left_out, 2).sum(2, keepdim=True)

        bias = self.bias(below, direction)
        terms = bias.new_empty(len(paths) + 2, *bias.shape)
        terms[rest], terms[-1] = 0, bias
        for where, values in arriving(below, direction, ()):
            for slot, value in zip(where, values.unbind(2), strict=True):
                terms[slot].add_(value) if slot == rest else terms[slot].copy_(value)
        return terms

    def ways_into(
        self, suffix: Path, direction: Direction
    ) -> tuple[list[Path], Float[Tensor, "start batch pos column"]]:
        """Each source and head that can come before `suffix`, with the sum of all such paths.

        `direction` has been pulled back along the suffix.
        """
        below = suffix[0].layer if suffix else len(self.folded.layers)
        sources = dict(self._sources_under(below))
        parts = [(stream @ direction)[:, :, None] for stream in sources.values()]
        parts += [self._head_totals(layer, direction) for layer in range(below)]
        values = torch.cat(parts, 2)
        for head in suffix:
            values = self._carry(head, values)
        starts = [*sources, *((head,) for head in heads_of(self.folded, below))]
        return starts, rearrange(values, "batch pos start column -> start batch pos column")
