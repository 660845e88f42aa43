"""Activation patching and ablation, for Transformers and pair models alike."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp.circuits.patching.effects import Effects, sweep
from interp.circuits.patching.metrics import Measure, make_metric
from interp.circuits.patching.rerun import Rerun, aligned, gradient, row_chunks, view_for
from interp.circuits.patching.sites import Cells
from interp.errors import InputError, unknown
from interp.models.pair_model import PairModel
from interp.models.running import Edit, as_tokens, inspecting, overwrite, rows_per_chunk, run_cached
from interp.models.transformer import Model
from interp.tasks.search.layout import size_of
from interp.tasks.search.question import Question

Axes = str | Sequence[str] | None
Replacements = dict[str, Tensor]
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
    **metric: Any,
) -> Effects:
    """Run `clean` with one part at a time taken from `corrupt`; with `denoise`, the reverse.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> patch(model, "?abac", "?abbc", "z", by=("layer", "head", "position")).values.shape
    torch.Size([2, 3, 5])

    `site` is a hook's name, or its last part for that hook in every layer. `by` names the axes to
    sweep, and the patch covers the others whole, or what `at` picks from them. `estimate` gives
    attribution patching: all cells from one gradient. `metric`, `target`, `versus`, `position`
    and `task` say what is measured, always against the clean inputs' answers.
    """
    toks, other = aligned(model, clean, corrupt)
    cells = Cells(model, clean, toks, site, by, at)
    base, donor = (other, toks) if denoise else (toks, other)
    title = f"patching {site} from {'clean' if denoise else 'corrupt'} inputs"
    return _intervene(model, toks, base, donor, cells, title, estimate, _by_id(clean, toks, metric))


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
    **metric: Any,
) -> Effects:
    """As `patch`, with zeros, the mean over `reference`, or a random other input in its place.

    >>> import interp
    >>> model, data = interp.load_model("first-unique"), interp.get_task("first-unique").sample(50)
    >>> bool(ablate(model, data, "z", metric="accuracy").values.min() < -0.05)
    True

    `reference` defaults to the inputs. The mean is at each position, or over all pairs.
    """
    if method not in ABLATIONS:
        raise unknown("ablation", method, ABLATIONS)
    toks, is_pair = as_tokens(model, inputs), isinstance(model, PairModel)
    pool = toks if reference is None else as_tokens(model, reference)
    if pool.shape[1] != toks.shape[1]:
        raise InputError(f"The reference has {pool.shape[1]} tokens, not {toks.shape[1]}.")
    if method == "resample" and is_pair:
        raise InputError("Other questions have other pairs. Use patch with a corrupt question.")
    if method != "zero" and not is_pair and reference is None and len(toks) == 1:
        raise InputError(f"A {method} ablation of one input needs others, passed as reference=.")
    cells = Cells(model, inputs, toks, site, by, at)
    names = list(cells.names.values())
    donor: Tensor | Replacements
    if method == "resample":
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
        following = torch.empty_like(order).scatter_(0, order, order.roll(1))
        donor = pool[following[torch.arange(len(toks)) % len(pool)]]
    elif method == "mean":
        donor = mean_activations(model, pool, names)
    else:
        donor = dict.fromkeys(names, torch.zeros(()))
    title = f"{method} ablation of {site}"
    return _intervene(
        model, toks, toks, donor, cells, title, estimate, _by_id(inputs, toks, metric)
    )


def mean_activations(model: Model, toks: Tensor, names: Sequence[str]) -> Replacements:
    is_pair = isinstance(model, PairModel)
    means = dict.fromkeys(names, torch.zeros(()))
    for chunk in toks.split(1 if is_pair else rows_per_chunk(model, toks)):
        for name, x in run_cached(model, chunk, names)[1].items():
            means[name] = means[name] + (x.mean((1, 2)) if is_pair else x).sum(0) / len(toks)
    return means


def _by_id(inputs: Any, toks: Tensor, metric: dict[str, Any]) -> dict[str, Any]:
    """A question's `target` and `versus` are given under its own names."""
    if not isinstance(inputs, Question):
        return metric
    ids = inputs.ids(size_of(toks.shape[1]))
    for key in {"target", "versus"} & metric.keys():
        if metric[key] not in ids:
            raise unknown("vertex", metric[key], ids)
        metric = metric | {key: ids[metric[key]]}
    return metric


def _patcher(cells: Cells, some: Tensor, new: Tensor, start: int) -> Edit:
    """One copy for each cell, seen from position `start` on."""
    mask = cells.mask(some, new.shape[2:]).to(new.device)
    return overwrite(mask[:, :, start:] if mask.shape[2] > 1 else mask, new[:, :, start:])


def _intervene(
    model: Model,
    clean: Tensor,
    base: Tensor,
    donor: Tensor | Replacements,
    cells: Cells,
    title: str,
    estimate: bool,
    options: dict[str, Any],
) -> Effects:
    metric, names = make_metric(model, clean, **options), list(cells.names.values())
    folded = view_for(model, base, names)

    def chunks() -> Iterator[tuple[Rerun, Replacements, Measure]]:
        for rows in row_chunks(model, base, metric):
            run = of_clean = Rerun(model, folded, base[rows], metric).record(names)
            if isinstance(donor, Tensor):
                other = Rerun(model, folded, donor[rows], metric).record(names)
                new, of_clean = other.cache, other if donor is clean else run
            else:
                new = {k: x.to(run.cache[k]).expand_as(run.cache[k]) for k, x in donor.items()}
            yield run, new, metric.on(rows, of_clean.logits)

    def exact(wanted: Tensor) -> tuple[float, Tensor]:
        baseline, parts = 0.0, []
        layers, positions = cells.first("layer", wanted), cells.first("position", wanted)
        for run, new, measure in chunks():
            unpatched = measure(run.logits)
            baseline, values = baseline + float(unpatched), unpatched.new_empty(len(wanted))
            groups = layers * base.shape[1] + positions * run.window(1)
            for group in groups.unique().tolist():
                first, start = divmod(group, base.shape[1])
                for part in (groups == group).nonzero()[:, 0].split(run.most_copies):
                    edits = {
                        name: _patcher(cells, wanted[part], new[name], start)
                        for layer, name in cells.names.items()
                        if layer == first or "layer" not in cells.axes
                    }
                    values[part] = measure(run(edits, len(part), start)) - unpatched
            parts.append(values)
        return baseline, torch.stack(parts).sum(0)

    def first_order() -> Tensor:
        parts = []
        for run, new, measure in chunks():
            sample = run.cache[names[0]]
            weights = sample.new_zeros(len(names), *sample.shape[2:], requires_grad=True)
            with torch.enable_grad():
                edits = {
                    name: partial(torch.lerp, end=new[name], weight=weight)
                    for name, weight in zip(names, weights, strict=True)
                }
                slopes = gradient(measure(run(edits)), weights, metric)
            parts.append(cells.totals(slopes, sample.shape[2:]))
        return torch.stack(parts).sum(0)

    with inspecting(model):
        title = f"Change in {metric.name} from {title}"
        return sweep(title, cells.axes, exact, first_order if estimate else None)
