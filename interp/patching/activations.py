"""Activation patching and ablation, for Transformers and pair models alike."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.circuits.folded import Folded
from interp.circuits.readout import Part
from interp.errors import InputError, unknown
from interp.legacy.hooks import Edit, overwrite
from interp.legacy.inputs import as_batch
from interp.legacy.records import on_task
from interp.legacy.running import inspecting
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model, is_causal
from interp.patching.effects import CHECKED_CELLS, Effects, sweep
from interp.patching.metrics import (
    Logits,
    Measure,
    Metric,
    MetricOptions,
    make_metric,
    task_option,
)
from interp.patching.replacements import (
    Replacements,
    fitted,
    mean_activations,
    resampled,
)
from interp.patching.rerun import (
    EVERYWHERE,
    Rerun,
    aligned,
    chunks_of,
    gradients,
    view_for,
)
from interp.patching.sites import Cells
from interp.tasks.batch import Batch
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question

Axes = str | Sequence[str] | None
ABLATIONS = ("zero", "mean", "resample")


def patch(
    model: Model,
    clean: Any,
    corrupt: Any,
    site: str = "z",
    *,
    by: Axes = None,
    at: Mapping[str, Any] | None = None,
    denoise: bool = False,
    estimate: bool = False,
    check: int = CHECKED_CELLS,
    **measured: Unpack[MetricOptions],
) -> Effects:
    """Run `clean` with one part at a time taken from `corrupt`, and see how a metric changes.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> patch(model, "?abac", "?abbc", "z", by=("layer", "head", "position")).values.shape
    torch.Size([2, 3, 5])

    Args:
        model: A Transformer or a pair model.
        clean: Inputs of any lengths. The metric is always against their answers.
        corrupt: As many inputs, each as long as its clean one.
        site: A hook's name, or its last part for that hook in every layer.
        by: The axes to sweep. The patch covers the others whole, or what `at` picks from them.
        at: Labels to keep, by axis. A negative position counts from each input's own end.
        denoise: Run `corrupt` with parts taken from `clean` instead.
        estimate: Attribution patching: all cells from one gradient.
        check: How many cells of an estimate are also patched exactly.
        **measured: What is measured. `target`, less `versus`, is a logit; or `metric` is "margin",
            "loss", "accuracy", "kl" or a function of the logits. `position` is one position, or
            one for each input. `task` reads text and gives the answers.
    """
    with on_task(model, task_option(measured)):
        batch, other = aligned(model, clean, corrupt)
        cells = Cells(model, clean, batch, site, by, at)
        metric = make_metric(model, batch, _by_id(clean, batch, measured))
    base, donor = (other, batch) if denoise else (batch, other)
    title = f"patching {site} from {'clean' if denoise else 'corrupt'} inputs"
    return _intervene(model, metric, base, donor, cells, title, estimate, check)


def ablate(
    model: Model,
    inputs: Any,
    site: str = "z",
    *,
    method: str = "mean",
    by: Axes = None,
    at: Mapping[str, Any] | None = None,
    reference: Any = None,
    seed: int = 0,
    estimate: bool = False,
    check: int = CHECKED_CELLS,
    **measured: Unpack[MetricOptions],
) -> Effects:
    """As `patch`, with zeros, the mean over `reference`, or a random other input in its place.

    >>> import interp
    >>> model, data = interp.load_model("first-unique"), interp.get_task("first-unique").sample(50)
    >>> bool(ablate(model, data, "z", metric="accuracy").values.min() < -0.05)
    True

    `reference` defaults to the inputs. The mean is at each position, over the inputs that reach
    it; in a pair model it is over all pairs. Resampling draws, by `seed`, an input of equal length.
    """
    if method not in ABLATIONS:
        raise unknown("ablation", method, ABLATIONS)
    with on_task(model, task_option(measured)):
        batch = as_batch(model, inputs)
        pool = batch if reference is None else as_batch(model, reference)
        cells = Cells(model, inputs, batch, site, by, at)
        metric = make_metric(model, batch, _by_id(inputs, batch, measured))
    donor = _donor(model, method, batch, pool, list(cells.names.values()), seed)
    return _intervene(
        model, metric, batch, donor, cells, f"{method} ablation of {site}", estimate, check
    )


def _donor(
    model: Model, method: str, batch: Batch, pool: Batch, names: list[str], seed: int
) -> Batch | Replacements:
    is_pair = isinstance(model, PairModel)
    if method == "zero":
        return dict.fromkeys(names, torch.zeros(()))
    if method == "resample" and is_pair:
        raise InputError("Other questions have other pairs. Use patch with a corrupt question.")
    if pool is batch and len(batch) == 1 and not is_pair:
        raise InputError(f"A {method} ablation of one input needs others, passed as reference=.")
    if method == "resample":
        return resampled(batch, pool, seed)
    if pool.length < batch.length or (pool.length > batch.length and not is_causal(model)):
        raise InputError(f"The reference has {pool.length} tokens, not {batch.length}.")
    return mean_activations(model, pool, names)


def _by_id(inputs: Any, batch: Batch, measured: Mapping[str, Any]) -> Mapping[str, Any]:
    """A question's `target` and `versus` are given under its own names."""
    if not isinstance(inputs, Question):
        return measured
    ids, translated = inputs.ids(size_of(batch.length)), dict(measured)
    for key in {"target", "versus"} & measured.keys():
        if measured[key] not in ids:
            raise unknown("vertex", measured[key], ids)
        translated[key] = ids[measured[key]]
    return translated


class _Patched:
    """Inputs of one length, with the activations that are to take the place of theirs."""

    def __init__(
        self,
        model: Model,
        folded: Folded | None,
        metric: Metric,
        part: Part,
        base: Batch,
        donor: Batch | Replacements,
        cells: Cells,
    ) -> None:
        self.cells, self.length = cells, part.toks.shape[1]
        self.names = list(cells.names.values())

        def run(batch: Batch, view: Folded | None) -> Rerun:
            toks = batch.toks[part.rows, : self.length]
            return Rerun(model, view, toks, part.readout, self.names)

        self.run = of_clean = run(base, folded)
        if isinstance(donor, Batch):
            other = run(donor, None)
            self.new = self.run.donated_by(other)
            if donor is metric.request.batch:
                of_clean = other
        else:
            self.new = {name: fitted(donor[name], self.run.cache[name]) for name in self.names}
        self.clean_logits = of_clean.logits
        self.sizes = self.run.cache[self.names[0]].shape[2:]

    def starts(self, cells: Int[Tensor, " cell"]) -> Int[Tensor, " cell"]:
        """For each cell, the first position that has to be run again."""
        if not self.run.skips_earlier_positions:
            return torch.zeros_like(cells)
        return self.cells.reach("position", cells, self.length)[0]

    def logits(self, cells: Int[Tensor, " cell"], first_layer: int) -> Logits:
        """One copy of the inputs for each cell, with that cell patched."""
        names = [*self.cells.names.values()]
        if "layer" in self.cells.axes:
            names = [self.cells.names[first_layer]]
        span = EVERYWHERE
        if self.run.skips_earlier_positions:
            first, last = self.cells.reach("position", cells, self.length)
            stop = int(last.max()) + 1
            span = slice(int(first.min()), stop if len(names) == 1 and stop < self.length else None)
        mask = self.cells.mask(cells, self.sizes).to(self.run.toks.device)
        mask = mask[:, :, span] if mask.shape[2] > 1 else mask
        edits = {name: self._edit(mask, self.new[name][:, :, span]) for name in names}
        return self.run(edits, len(cells), span)

    def _edit(self, mask: Tensor, new: Tensor) -> Edit:
        if self.run.folded is None:
            return overwrite(mask, new)
        # The same for finite numbers, and many times faster once the mask spans whole inputs.
        weight = mask.expand(len(mask), 1, *new.shape[2:]).to(new.dtype).contiguous()
        return partial(torch.lerp, end=new, weight=weight)

    def blended(self, share: float) -> tuple[Logits, Tensor]:
        """Logits as a function of how far each number is patched, at `share`; and those weights."""
        covered = self.cells.covered(self.sizes)
        start = (share * covered).to(self.new[self.names[0]])
        weights = start.expand(len(self.names), *self.sizes).clone().requires_grad_()
        edits = {
            name: partial(torch.lerp, end=self.new[name], weight=weight)
            for name, weight in zip(self.names, weights, strict=True)
        }
        return self.run(edits), weights


def _intervene(
    model: Model,
    metric: Metric,
    base: Batch,
    donor: Batch | Replacements,
    cells: Cells,
    title: str,
    estimate: bool,
    check: int,
) -> Effects:
    folded = view_for(model, base.length, list(cells.names.values()))

    def chunks() -> Iterator[tuple[list[_Patched], Measure]]:
        for parts in chunks_of(model, metric):
            runs = [_Patched(model, folded, metric, part, base, donor, cells) for part in parts]
            yield runs, metric.on(parts, [each.clean_logits for each in runs])

    def exact(wanted: Tensor) -> tuple[float, Tensor]:
        total = torch.stack([_exact(runs, measure, wanted) for runs, measure in chunks()]).sum(0)
        return float(total[0]), total[1:]

    def first_order(share: float) -> Tensor:
        return torch.stack([_first_order(*chunk, metric, share) for chunk in chunks()]).sum(0)

    with inspecting(model):
        title = f"Change in {metric.name} from {title}"
        return sweep(title, metric, cells.axes, exact, first_order if estimate else None, check)


def _exact(
    runs: list[_Patched], measure: Measure, wanted: Int[Tensor, " cell"]
) -> Float[Tensor, " entry"]:
    """A chunk's share of the unpatched metric, and then of each cell's change to it."""
    unpatched = measure([each.run.logits for each in runs])
    if not len(wanted):
        return unpatched
    changes = unpatched.new_empty(len(wanted))
    most_copies = min(each.run.most_copies for each in runs)
    layers = runs[0].cells.first_layers(wanted)
    for group in _groups(layers, runs[0].starts(wanted), most_copies):
        for some in group.split(most_copies):
            logits = [each.logits(wanted[some], int(layers[some[0]])) for each in runs]
            changes[some] = measure(logits) - unpatched
    return torch.cat([unpatched, changes])


def _groups(
    layers: Int[Tensor, " cell"], starts: Int[Tensor, " cell"], most_copies: int
) -> list[Tensor]:
    """Cells that begin at one layer and position, and so share everything before it.

    On few inputs a run costs mostly its overhead, so neighbouring positions are then put together.
    """
    beginnings = layers * (int(starts.max()) + 1) + starts
    cells_each = len(starts) // len(beginnings.unique())
    together = max(1, most_copies // (2 * cells_each))
    beginnings -= starts % together  # With 3 together, positions 0 1 2 3 4 begin at 0 0 0 3 3.
    return [(beginnings == each).nonzero()[:, 0] for each in beginnings.unique()]


def _first_order(runs: list[_Patched], measure: Measure, metric: Metric, share: float) -> Tensor:
    with torch.enable_grad():
        logits, weights = zip(*(each.blended(share) for each in runs), strict=True)
        slopes = gradients(measure(logits), list(weights), metric)
    return torch.stack([runs[0].cells.totals(slope) for slope in slopes]).sum(0)
