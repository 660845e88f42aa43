"""The cells of a sweep: which part of which activation each intervention replaces."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from einops import einsum, reduce
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, TooLargeError, UnsupportedError, unknown
from interp.models.family import Family
from interp.nodes import Kind, Node
from interp.results import Axes, find_label
from interp.sites import Site
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

MAX_CELLS = 1_000_000
ALONG_THE_INPUT = ("position", "key")
UNITS = (Kind.HEAD, Kind.NEURON)
OUTSIDE_THE_LAYERS = -1
"""The label along `layer` of a site that is in no block."""

By = str | Sequence[str] | None
At = Mapping[str, Any] | None


class Cells:
    """One cell for each combination of labels on the `by` axes, all within `at`.

    With `site="z", by="head", at={"layer": 1, "position": [2, 3]}` there is a cell for each head.
    It is *swept* along `head`, *limited* along `head` and `position`, and whole along `channel`.

    Where inputs differ in length, a negative position stays negative, and counts from each input's
    own end. A cell leaves alone any input that does not reach its position.

    Attributes:
        sites: Those that are patched, with their axes.
        inner: Those axes, which follow the batch. With `layer`, they are all that can be swept.
        axes: The labels along each swept axis.
    """

    def __init__(
        self, family: Family, inputs: Inputs, batch: Batch, site: str, by: By, at: At
    ) -> None:
        # `_members` is empty unless the layers have different heads or neurons picked.
        at, self._members = _with_units_split(at or {})
        named = sites_named(family, batch.length, site)
        self._named = list(named)
        layers = _layer_labels(self._named)
        chosen_layers = _choose("layer", at.get("layer", layers), layers, batch.is_ragged)
        self.sites = {self._named[i]: named[self._named[i]] for i in chosen_layers.tolist()}
        inner_labels = _inner_labels(family, inputs, batch, self.sites)
        self.inner = tuple(inner_labels)

        labels = {"layer": layers, **inner_labels}
        by = _swept_axes(by, labels)
        for axis in (*by, *at):
            if axis not in labels:
                raise unknown(f"axis of {site}", axis, labels)
        if self._members and self._members[0].kind in by:
            raise InputError(
                f"at= picks other {self._members[0].kind}s in each layer, so they make no "
                "grid to sweep. Pass by=() to patch them at once, or sweep all and look these up."
            )
        self._limited = [axis for axis in self.inner if axis in by or axis in at]
        # Along every axis, the indices that some cell covers.
        self._chosen = {
            axis: _choose(axis, at.get(axis, known), known, batch.is_ragged)
            for axis, known in labels.items()
        }
        self.axes: Axes = {axis: _labels_at(self._chosen[axis], labels[axis]) for axis in by}
        self._shape = torch.Size(map(len, self.axes.values()))
        if self._shape.numel() > MAX_CELLS:
            raise TooLargeError(
                f"{self._shape.numel():,} cells are past the limit of {MAX_CELLS:,}. "
                "Use fewer axes in by=, or narrow them with at=."
            )
        # Along each swept axis, every cell's index.
        grid = torch.meshgrid([self._chosen[x] for x in self.axes], indexing="ij") if by else ()
        self._places = {axis: x.flatten() for axis, x in zip(self.axes, grid, strict=True)}

    def layer_of(self, cells: Int[Tensor, " cell"]) -> Int[Tensor, " cell"]:
        """A number that two cells share if they patch the same sites."""
        return self._places["layer"][cells] if "layer" in self.axes else torch.zeros_like(cells)

    def sites_of(self, cell: int) -> list[Site]:
        if "layer" in self.axes:
            return [self._named[int(self._places["layer"][cell])]]
        return list(self.sites)

    def positions_of(self, cells: Int[Tensor, " cell"], length: int) -> Int[Tensor, "cell _any"]:
        """The positions that each cell touches, kept within an input of this length."""
        if "position" in self.axes:
            indices = self._places["position"][cells, None]
        else:
            indices = self._chosen["position"].expand(len(cells), -1)
        return _from_the_start(indices, length).clamp(0, length - 1)

    def limits(self, axis: str) -> bool:
        """Whether a cell covers only a part of this axis."""
        return axis in self._limited

    def _members_at(self, site: Site, sizes: Sequence[int]) -> Bool[Tensor, "1 ..."]:
        """Where `at` picks other heads or neurons in each layer: those of this site."""
        if not self._members:
            return torch.ones(1, *[1] * len(sizes), dtype=torch.bool)
        axis = self._members[0].kind
        own = torch.tensor([node.index for node in self._members if node.layer == site.layer])
        return self._laid_along(axis, self._one_hot(axis, own, sizes).any(0, keepdim=True))

    def mask(self, cells: Tensor, site: Site, sizes: Sequence[int]) -> Bool[Tensor, "cell 1 ..."]:
        """What each cell covers in an activation of these inner sizes. A whole axis has size 1."""
        mask = self._members_at(site, sizes).expand(len(cells), *[-1] * len(sizes))
        for axis in self._limited:
            if axis in self.axes:
                along = self._one_hot(axis, self._places[axis][cells], sizes)
            else:
                along = self._one_hot(axis, self._chosen[axis], sizes).any(0, keepdim=True)
            mask = mask & self._laid_along(axis, along)
        return mask[:, None]

    def covered(self, site: Site, sizes: Sequence[int]) -> Bool[Tensor, "*inner"]:
        """What all the cells together cover in such an activation."""
        covered = self._members_at(site, sizes).expand(1, *sizes).clone()
        for axis in self._limited:
            along = self._one_hot(axis, self._chosen[axis], sizes).any(0, keepdim=True)
            covered &= self._laid_along(axis, along)
        return covered[0]

    def totals(self, values: Tensor) -> Tensor:
        """From values `[site, *inner]` to their sum over each cell."""
        sizes = values.shape[1:]
        # A family may call an axis anything, so einops is given names of ours.
        names = {axis: f"axis{i}" for i, axis in enumerate(("layer", *self.inner))}
        every_axis = " ".join(names.values())
        for axis in self._limited:
            members = self._one_hot(axis, self._chosen[axis], sizes).to(values)
            kept = every_axis.replace(names[axis], "chosen")
            values = einsum(values, members, f"{every_axis}, chosen {names[axis]} -> {kept}")
        swept = " ".join(names[axis] for axis in self.axes)
        return reduce(values, f"{every_axis} -> {swept}", "sum")

    def _one_hot(
        self, axis: str, indices: Int[Tensor, " chosen"], sizes: Sequence[int]
    ) -> Bool[Tensor, "chosen size"]:
        """An index that is out of range marks nothing."""
        size = sizes[self.inner.index(axis)]
        return _from_the_start(indices, size)[:, None] == torch.arange(size)

    def _laid_along(self, axis: str, rows: Bool[Tensor, "row size"]) -> Bool[Tensor, "row ..."]:
        return rows.view(len(rows), *(-1 if each == axis else 1 for each in self.inner))


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    return indices.where(indices >= 0, indices + size)


def sites_named(family: Family, length: int, name: str) -> dict[Site, tuple[str, ...]]:
    """The sites that a hook's full name, or a short one such as `z`, stands for."""
    every_site = family.site_axes(length)
    if not every_site:
        raise UnsupportedError(
            "There is no site to patch: the model has no layers, or its family's `site_axes` "
            "lists none."
        )
    named = {site: axes for site, axes in every_site.items() if site.is_named(name)}
    if not named:
        raise unknown("site", name, dict.fromkeys(site.short_name for site in every_site))
    return named


def _layer_labels(sites: Sequence[Site]) -> Sequence[Hashable]:
    """Their layers; or their names, if the layers would not tell them apart."""
    layers = [OUTSIDE_THE_LAYERS if site.layer is None else site.layer for site in sites]
    return layers if len(set(layers)) == len(layers) else [str(site) for site in sites]


def _inner_labels(
    family: Family, inputs: Inputs, batch: Batch, sites: Mapping[Site, tuple[str, ...]]
) -> dict[str, Sequence[Hashable]]:
    """Those along the axes that some sites share."""
    first, axes = next(iter(sites.items()))
    longest = batch.toks[batch.lengths.argmax(), None]
    with family.hooks.users_set_aside():  # They may be written for the whole batch.
        shapes = _shapes(family, longest, sites)
        family.require_patchable(longest, first)
    for site, shape in shapes.items():
        if len(shape) != len(sites[site]):
            raise UnsupportedError(
                f"{site} is {['batch', *shape]}, but its axes are {sites[site]}."
            )
        if (shape, sites[site]) != (shapes[first], axes):
            raise InputError(
                f"{first} and {site} differ in shape, so they cannot be swept together. Give one "
                "site's full name, or pick its layer with at=."
            )
    own = family.axis_labels(inputs, batch)
    return {
        axis: own.get(axis, range(size)) for axis, size in zip(axes, shapes[first], strict=True)
    }


def _shapes(
    family: Family, toks: Int[Tensor, "1 pos"], sites: Collection[Site]
) -> dict[Site, torch.Size]:
    """Each site's after the batch. A hook that runs twice has no one activation to replace."""
    shapes: dict[Site, torch.Size] = {}

    def note(site: Site, activation: Tensor) -> None:
        if site in shapes:
            raise UnsupportedError(
                f"{site} runs more than once in a pass. Give each use a hook point of its own."
            )
        shapes[site] = activation.shape[1:]

    with family.hooks.editing({site: partial(note, site) for site in sites}):
        family.activations(toks, sites)
    return shapes


def _swept_axes(by: By, labels: Axes) -> tuple[str, ...]:
    if by is None:
        return ("layer", "head") if "head" in labels else ("layer",)
    return (by,) if isinstance(by, str) else tuple(by)


def _as_list(wanted: Any) -> list[Any]:
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    return list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]


def unit_named(label: object) -> Node | None:
    """The head or neuron that a label such as "0.1" or "mlp0.17" names. Its kind is its axis."""
    node = Node.parse(label) if isinstance(label, str) else None
    return node if node is not None and node.kind in UNITS else None


def _with_units_split(at: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[Node]]:
    """`{"head": "0.1"}` is layer 0 and head 1.

    If not every layer has the same indices, the heads or neurons themselves are given too.
    """
    for axis in UNITS:
        given = _as_list(at.get(axis, ()))
        units = [unit for label in given if (unit := unit_named(label)) and unit.kind is axis]
        if not units:
            continue
        if len(units) < len(given) or "layer" in at:
            raise InputError(
                f'Give {axis}s in at= either all as "{units[0]}", or by layer and number.'
            )
        layers = list(dict.fromkeys(unit.layer for unit in units))
        indices = list(dict.fromkeys(unit.index for unit in units))
        is_a_grid = len(layers) * len(indices) == len(set(units))
        return {**at, "layer": layers, str(axis): indices}, [] if is_a_grid else units
    return at, []


def _choose(
    axis: str, wanted: Any, labels: Sequence[Hashable], is_ragged: bool
) -> Int[Tensor, " chosen"]:
    """The index of each wanted label. On a numbered axis, a negative one counts from the end."""
    from_own_end = is_ragged and axis in ALONG_THE_INPUT
    indices = []
    for label in _as_list(wanted):
        if isinstance(labels, range) and isinstance(label, int) and -len(labels) <= label < 0:
            indices.append(label if from_own_end else label + len(labels))
        else:
            indices.append(find_label(axis, label, labels))
    if not indices:
        raise InputError(f"at= chooses nothing along {axis}.")
    return torch.tensor(list(dict.fromkeys(indices)))


def _labels_at(indices: Int[Tensor, " chosen"], labels: Sequence[Hashable]) -> list[Hashable]:
    return [index if index < 0 else labels[index] for index in indices.tolist()]
