"""Places to intervene: hooks by name, and the cells of a sweep over their labelled axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.circuits.patching.rerun import layer_of
from interp.errors import InputError, TooLargeError, unknown
from interp.models.pair_model import PairModel
from interp.models.pair_start import find_slots
from interp.models.routes import pose
from interp.models.running import run_cached
from interp.models.transformer import Model
from interp.results import find_label
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question

MAX_CELLS = 1_000_000

TRANSFORMER_AXES = {
    **{f"attn.hook_{part}": ("position", "head", "channel") for part in "qkvz"},
    "attn.hook_pattern": ("head", "position", "key"),
    "mlp.hook_post": ("position", "neuron"),
    **{
        f"hook_{part}": ("position", "channel")
        for part in ("resid_pre", "attn_out", "mlp_out", "resid_post")
    },
}
PAIR_AXES = ("u", "v", "channel")


def hooks_at(model: Model, toks: Tensor, site: str) -> tuple[list[str], tuple[str, ...]]:
    """The hooks that a full name, or a short one such as `z`, stands for; and their axes."""
    axes: dict[str, tuple[str, ...]]
    if isinstance(model, PairModel):
        depth = model.depth(size_of(toks.shape[1]))
        axes = {name: PAIR_AXES for name in model.hook_dict if layer_of(name) < depth}
    else:
        axes = {
            f"blocks.{layer}.{name}": labels
            for layer in range(model.cfg.n_layers)
            for name, labels in TRANSFORMER_AXES.items()
            if not (model.cfg.attn_only and "mlp" in name)
        }
    names = [name for name in axes if f".{name}".endswith((f".{site}", f".hook_{site}"))]
    if not names:
        raise unknown("site", site, dict.fromkeys(name.split("hook_")[1] for name in axes))
    return names, axes[names[0]]


class Cells:
    """One cell for each combination of labels on the `by` axes, all within `at`."""

    def __init__(
        self,
        model: Model,
        inputs: Any,
        toks: Int[Tensor, "batch pos"],
        site: str,
        by: str | Sequence[str] | None,
        at: Mapping[str, Any] | None,
    ) -> None:
        names, self.inner = hooks_at(model, toks, site)
        sizes = run_cached(model, toks[:1], names[:1])[1][names[0]].shape[1:]
        labels: dict[str, Any] = {"layer": [layer_of(name) for name in names]}
        labels |= {axis: range(size) for axis, size in zip(self.inner, sizes, strict=True)}
        if isinstance(model, PairModel):
            slots = find_slots(toks).names
            labels["u"] = slots[0].tolist() if (slots == slots[0]).all() else range(slots.shape[1])
            if isinstance(inputs, Question):
                labels["u"] = pose(model, inputs).names
            labels["v"] = labels["u"]
        by = ("layer", "head")[: 1 + ("head" in labels)] if by is None else by
        by, at = (by,) if isinstance(by, str) else tuple(by), at or {}
        for axis in (*by, *at):
            if axis not in labels:
                raise unknown(f"axis of {site}", axis, labels)
        self.chosen = {
            axis: _choose(axis, at.get(axis, known), known) for axis, known in labels.items()
        }
        self.axes = {axis: [labels[axis][i] for i in self.chosen[axis].tolist()] for axis in by}
        self.shape = torch.Size(map(len, self.axes.values()))
        if self.shape.numel() > MAX_CELLS:
            raise TooLargeError(
                f"{self.shape.numel():,} cells are past the limit of {MAX_CELLS:,}. "
                "Use fewer axes in by=, or narrow them with at=."
            )
        self.names = {index: names[index] for index in self.chosen["layer"].tolist()}
        grid = (
            torch.meshgrid(*(self.chosen[axis] for axis in self.axes), indexing="ij") if by else ()
        )
        self.places = {axis: index.flatten() for axis, index in zip(self.axes, grid, strict=True)}
        """Each cell's index along each `by` axis of the activation."""
        self.limited = [axis for axis in self.inner if axis in by or axis in at]

    def first(self, axis: str, cells: Int[Tensor, " cell"]) -> Int[Tensor, " cell"]:
        """The lowest index that each cell touches along an axis."""
        if axis in self.places:
            return self.places[axis][cells]
        return torch.full_like(cells, int(self.chosen[axis].min()) if axis in self.chosen else 0)

    def mask(self, cells: Tensor, sizes: Sequence[int]) -> Bool[Tensor, "cell 1 *inner"]:
        """What each cell covers in an activation of its layer. Whole axes have size 1."""
        mask = torch.ones(len(cells), 1, *[1] * len(sizes), dtype=torch.bool)
        for axis in self.limited:
            dim = self.inner.index(axis)
            wanted = (
                self.places[axis][cells, None] if axis in self.places else self.chosen[axis][None]
            )
            along = (torch.arange(sizes[dim])[:, None] == wanted[:, None]).any(2)
            mask = mask & along.view(len(along), 1, *[1] * dim, -1, *[1] * (len(sizes) - dim - 1))
        return mask

    def totals(self, values: Tensor, sizes: Sequence[int]) -> Tensor:
        """From values [chosen layer, *inner] to their sum over each cell."""
        order = ["layer", *self.inner]
        for dim, (axis, size) in enumerate(zip(self.inner, sizes, strict=True), start=1):
            chosen = self.chosen[axis].to(values.device)  # A chunk of small graphs has fewer slots.
            padded = torch.cat([values, torch.zeros_like(values.narrow(dim, 0, 1))], dim)
            values = padded.index_select(dim, chosen.clamp(max=size))
        values = values.movedim([order.index(axis) for axis in self.axes], [*range(len(self.axes))])
        return values.reshape(*self.shape, -1).sum(-1)


def _choose(axis: str, wanted: Any, labels: Sequence[Any]) -> Int[Tensor, " chosen"]:
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    wanted = wanted if isinstance(wanted, list | tuple | range) else [wanted]
    if not wanted:
        raise InputError(f"at= chooses nothing along {axis}.")
    from_end = isinstance(labels, range)
    indices = [
        len(labels) + label
        if from_end and isinstance(label, int) and -len(labels) <= label < 0
        else find_label(axis, label, labels)
        for label in wanted
    ]
    return torch.tensor(list(dict.fromkeys(indices)))
