"""Places to intervene: hooks by name, and the cells of a sweep over their labelled axes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, TooLargeError, UnsupportedError, unknown
from interp.graphs.routes import pose
from interp.legacy.hooks import editing, without_hooks
from interp.legacy.running import forward, inspecting, run_cached
from interp.models.pair.model import PairModel
from interp.models.pair.start import find_slots
from interp.models.transformer.modules import weight_of
from interp.models.transformer.versions import Model, is_bridge
from interp.patching.resuming import layer_of
from interp.results import find_label
from interp.tasks.batch import Batch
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
ALONG_THE_INPUT = ("position", "key")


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
    if not axes:
        raise UnsupportedError("A model with no layers has no site to patch.")
    if not names:
        raise unknown("site", site, dict.fromkeys(name.split("hook_")[1] for name in axes))
    return names, axes[names[0]]


def require_patchable(model: Model, toks: Int[Tensor, "1 pos"], name: str) -> None:
    """Refuse a hook that would take a patch and drop it, as some of a bridge's do."""
    if (
        name.endswith("mlp.hook_post")
        and weight_of(model, name.replace("hook_post", "W_out")) is None
    ):
        raise UnsupportedError("This kind of MLP has no one layer of neurons. Patch mlp_out.")
    if not is_bridge(model):
        return
    # NaN gets through weights of zero, and finite numbers through a step that drops NaN.
    spoilers = partial(torch.full_like, fill_value=torch.nan), lambda x: 1 - 3 * x.flip(-1)
    with inspecting(model):
        unspoilt = forward(model, toks)
        for spoil in spoilers:
            with editing(model, {name: spoil}):
                if not forward(model, toks).equal(unspoilt):
                    return
    if toks.shape[1] > 1:  # One token attends to itself, whatever its query.
        raise UnsupportedError(
            f"This model shows {name} but never reads it back, so a patch there would do nothing. "
            "Patch a site before it or after it."
        )


class Cells:
    """One cell for each combination of labels on the `by` axes, all within `at`.

    Where inputs differ in length, a negative position stays negative, and counts from each input's
    own end. A cell leaves alone any input that does not reach its position.
    """

    def __init__(
        self,
        model: Model,
        inputs: Any,
        batch: Batch,
        site: str,
        by: str | Sequence[str] | None,
        at: Mapping[str, Any] | None,
    ) -> None:
        toks = batch.toks
        names, self.inner = hooks_at(model, toks, site)
        longest = toks[batch.lengths.argmax(), None]
        with without_hooks(model):  # They may be written for the whole batch.
            sizes = run_cached(model, longest, names[:1])[1][names[0]].shape[1:]
            require_patchable(model, longest, names[0])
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
        self.chosen = {}
        for axis, known in labels.items():
            chosen = _choose(axis, at.get(axis, known), known)
            from_own_end = batch.is_ragged and axis in ALONG_THE_INPUT
            indices = chosen if from_own_end else [index % len(known) for index in chosen]
            self.chosen[axis] = torch.tensor(list(dict.fromkeys(indices)))
        self.axes = {
            axis: [i if i < 0 else labels[axis][i] for i in self.chosen[axis].tolist()]
            for axis in by
        }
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

    def reach(
        self, axis: str, cells: Int[Tensor, " cell"], size: int
    ) -> tuple[Int[Tensor, " cell"], Int[Tensor, " cell"]]:
        """The lowest and the highest index that each cell touches, along an axis of this size."""
        indices = self.places[axis][cells, None] if axis in self.places else self.chosen[axis][None]
        indices = indices.where(indices >= 0, indices + size).clamp(0, size - 1)
        return indices.amin(1).expand(len(cells)), indices.amax(1).expand(len(cells))

    def first_layers(self, cells: Int[Tensor, " cell"]) -> Int[Tensor, " cell"]:
        """For each cell, the key in `names` of the first hook that it patches."""
        return self.reach("layer", cells, max(self.names) + 1)[0]

    def mask(self, cells: Tensor, sizes: Sequence[int]) -> Bool[Tensor, "cell 1 *inner"]:
        """What each cell covers in an activation of its layer. Whole axes have size 1."""
        mask = torch.ones(len(cells), 1, *[1] * len(sizes), dtype=torch.bool)
        for axis in self.limited:
            dim = self.inner.index(axis)
            if axis in self.places:
                along = _one_hot(self.places[axis][cells], sizes[dim])
            else:
                along = _one_hot(self.chosen[axis], sizes[dim]).any(0, keepdim=True)
            mask = mask & along.view(len(along), 1, *[1] * dim, -1, *[1] * (len(sizes) - dim - 1))
        return mask

    def covered(self, sizes: Sequence[int]) -> Bool[Tensor, "*inner"]:
        """What all the cells together cover in an activation."""
        covered = torch.ones(*sizes, dtype=torch.bool)
        for axis in self.limited:
            dim = self.inner.index(axis)
            along = _one_hot(self.chosen[axis], sizes[dim]).any(0)
            covered &= along.view(-1, *[1] * (len(sizes) - dim - 1))
        return covered

    def totals(self, values: Tensor) -> Tensor:
        """From values [chosen layer, *inner] to their sum over each cell."""
        for dim, axis in enumerate(self.inner, start=1):
            if axis in self.limited:
                covered = _one_hot(self.chosen[axis], values.shape[dim])
                covered = covered if axis in self.axes else covered.any(0, keepdim=True)
                values = (values.movedim(dim, -1) @ covered.T.to(values)).movedim(-1, dim)
        order = ["layer", *self.inner]
        values = values.movedim([order.index(axis) for axis in self.axes], [*range(len(self.axes))])
        return values.reshape(*self.shape, -1).sum(-1)


def _one_hot(indices: Int[Tensor, " chosen"], size: int) -> Bool[Tensor, "chosen size"]:
    """Negative indices count from the end, and one that is out of range marks nothing."""
    return indices.where(indices >= 0, indices + size)[:, None] == torch.arange(size)


def _choose(axis: str, wanted: Any, labels: Sequence[Any]) -> list[int]:
    """The index of each wanted label. On a numbered axis, a negative one stays as it is."""
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    wanted = wanted if isinstance(wanted, list | tuple | range) else [wanted]
    if not wanted:
        raise InputError(f"at= chooses nothing along {axis}.")
    is_numbered = isinstance(labels, range)
    return [
        label
        if is_numbered and isinstance(label, int) and -len(labels) <= label < 0
        else find_label(axis, label, labels)
        for label in wanted
    ]
