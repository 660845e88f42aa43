"""Activation patching and ablation, for a model of any family."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from interp.errors import InputError, LabelError, suggests_keywords, unknown
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.requests import Part, Positions
from interp.models.reruns import rerunner
from interp.models.vocabulary import Tokens
from interp.nodes import Kind
from interp.patching.cell_runs import CellExperiment, CellRun
from interp.patching.cells import At, By, Cells, unit_named
from interp.patching.effects import Effects
from interp.patching.metrics import Metric, MetricChoice, make_metric
from interp.patching.pairs import read_pair
from interp.patching.replacements import (
    Donor,
    from_constants,
    from_inputs,
    mean_activations,
    resampled,
)
from interp.patching.subspaces import Along, Subspace, as_subspace
from interp.patching.sweeps import CHECKED_CELLS, EACH_INPUT, sweep, sweep_each_input
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

ABLATIONS = ("zero", "mean", "resample")


@dataclass(frozen=True, repr=False, eq=False)
class ActivationEffects(Effects):
    """The effect of patching each cell of an activation. Look up "0.1" or "mlp0.17".

    >>> import interp
    >>> effects = patch(interp.load_model("first-unique"), "?abac", "?abbc")
    >>> bool(effects["1.2"] == effects.at(head="1.2") == effects.at(layer=1, head=2))
    True

    Attributes:
        layers: Those in which something was patched.
    """

    layers: tuple[int | None, ...]

    def __getitem__(self, label: Hashable) -> Tensor:
        unit = unit_named(label)
        return super().__getitem__(label) if unit is None else self.at(**{unit.kind: label})

    def at(self, **labels: Hashable) -> Tensor:
        unit = unit_named(labels.get(Kind.HEAD) or labels.get(Kind.NEURON))
        if unit is None:
            return super().at(**labels)
        axis = str(unit.kind)
        if labels.get("layer", unit.layer) != unit.layer:
            raise LabelError(f"{axis.capitalize()} {unit} is not in layer {labels['layer']}.")
        if "layer" in self.axes:
            return super().at(**labels | {"layer": unit.layer, axis: unit.index})
        if self.layers != (unit.layer,):
            raise LabelError(
                f"No cell is about {axis} {unit} alone: each patches the layers "
                f'{list(self.layers)}. Sweep with by=("layer", "{axis}").'
            )
        return super().at(**labels | {axis: unit.index})


@suggests_keywords
def patch(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    site: str | None = None,
    *,
    by: By = None,
    at: At = None,
    along: Along = None,
    denoise: bool = False,
    estimate: bool = False,
    check: int = CHECKED_CELLS,
    metric: MetricChoice = None,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> ActivationEffects:
    """Find which parts of an activation carry the difference between two inputs.

    It runs `clean` with one part at a time taken from `corrupt`, and sees how a metric changes.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> patch(model, "?abac", "?abbc", "z", by=("layer", "head", "position")).values.shape
    torch.Size([2, 3, 5])

    Args:
        model: Any model.
        clean: Inputs of any lengths. The metric is always against their answers.
        corrupt: As many inputs, each as long as its clean one.
        site: A hook's name, or its last part for that hook in every layer. Default: that of
            `along`, or else "z".
        by: The axes to sweep. Default: the layer, and the head if the site has heads. A patch
            covers the other axes whole, or what `at` picks from them. With `()` there is one
            patch, and "input" adds a last axis with the effect on each input.
        at: Labels to keep, by axis, such as `{"head": "0.1", "position": -1}`. A negative position
            counts from each input's own end. Heads and neurons may be any set, such as
            `{"neuron": ["mlp0.17", "mlp1.3"]}`.
        along: Patch only along one direction of the site's last axis, several as `[direction,
            channel]`, or a probe's `.direction()`, which brings its own site and place.
        denoise: Run `corrupt` with parts taken from `clean` instead.
        estimate: Attribution patching: estimate every cell from one gradient.
        check: How many cells of an estimate are also patched exactly.
        metric: "margin", "loss" or "accuracy" against the task's answers; "kl" from the clean
            output; or a function of the logits. Default: "margin", or with no task, "kl".
        target: Measure this logit instead: one token, one for each input, or one for each position.
        versus: A logit to subtract from the target's, given in the same way.
        position: Where to measure: one position, or one for each input. -1 is each input's last.
        task: Reads text and gives the answers. Default: the model's own.

    Returns:
        The change in the metric for each cell, with the `by` axes, and the unpatched `baseline`.
    """
    family = family_of(model, task)
    clean_batch, corrupt_batch = read_pair(family, clean, corrupt)
    plan = _Plan.of(family, clean, clean_batch, site, by, at, along)
    measured = make_metric(family, clean_batch, metric, target, versus, position, given=clean)

    base = corrupt_batch if denoise else clean_batch
    donor = from_inputs(clean_batch if denoise else corrupt_batch, plan.cells.sites)
    cause = f"patching {plan.name} from {'clean' if denoise else 'corrupt'} inputs"
    return _intervene(family, measured, base, donor, plan, cause, estimate, check)


@suggests_keywords
def ablate(
    model: Model,
    toks: Inputs,
    site: str | None = None,
    *,
    method: str = "mean",
    by: By = None,
    at: At = None,
    along: Along = None,
    reference: Inputs | None = None,
    seed: int = 0,
    estimate: bool = False,
    check: int = CHECKED_CELLS,
    metric: MetricChoice = None,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> ActivationEffects:
    """Find which parts of an activation the model needs, by removing one at a time.

    >>> import interp
    >>> model, data = interp.load_model("first-unique"), interp.get_task("first-unique").sample(50)
    >>> bool(ablate(model, data, "z", metric="accuracy").values.min() < -0.05)
    True

    Args:
        model: Any model.
        toks: The inputs, of any lengths.
        site: A hook's name, or its last part for that hook in every layer. Default: that of
            `along`, or else "z".
        method: What takes the part's place. "zero"; "mean", at each position over the reference
            inputs that reach it; or "resample", from a random reference input of equal length.
        by: The axes to sweep, as in `patch`.
        at: Labels to keep, by axis, as in `patch`.
        along: Ablate only along these directions, as in `patch`.
        reference: The inputs to take the mean over, or to resample from. Default: `toks`.
        seed: For resampling.
        estimate: Estimate every cell from one gradient.
        check: How many cells of an estimate are also ablated exactly.
        metric: What to measure, as in `patch`.
        target: Measure this logit instead.
        versus: A logit to subtract from the target's.
        position: Where to measure: one position, or one for each input.
        task: Reads text and gives the answers. Default: the model's own.

    Returns:
        The change in the metric for each cell, with the `by` axes, and the unablated `baseline`.
    """
    if method not in ABLATIONS:
        raise unknown("ablation", method, ABLATIONS)
    family = family_of(model, task)
    batch = family.read(toks)
    pool = batch if reference is None else family.read(reference)
    plan = _Plan.of(family, toks, batch, site, by, at, along)
    measured = make_metric(family, batch, metric, target, versus, position, given=toks)

    donor = _ablation(family, method, batch, pool, plan.cells, seed)
    cause = f"{method} ablation of {plan.name}"
    return _intervene(family, measured, batch, donor, plan, cause, estimate, check)


class _Plan(NamedTuple):
    """What is to be replaced, and whether the effect on each input is wanted."""

    name: str
    cells: Cells
    along: Subspace | None
    each_input: bool

    @classmethod
    def of(
        cls,
        family: Family,
        inputs: Inputs,
        batch: Batch,
        site: str | None,
        by: By,
        at: At,
        along: Along,
    ) -> "_Plan":
        swept = [by] if isinstance(by, str) else by
        each_input = swept is not None and EACH_INPUT in swept
        if swept is not None:
            swept = [axis for axis in swept if axis != EACH_INPUT]
        subspace = as_subspace(along)
        if subspace is None:
            site = site or "z"
            return cls(site, Cells(family, inputs, batch, site, swept, at), None, each_input)

        if swept is None and subspace.site is not None:
            swept = [] if site is None else ["layer"]
        site = site or subspace.site
        if site is None:
            raise InputError("Name the site that these directions belong to.")
        own_place = {axis: x for axis, x in subspace.at.items() if axis not in (swept or ())}
        at = {**own_place, **(at or {})}
        cells = Cells(family, inputs, batch, site, swept, at)
        if cells.limits(cells.inner[-1]):
            raise InputError(f"along chooses within {cells.inner[-1]}, so by and at cannot.")
        place = "".join(f", {axis} {label}" for axis, label in at.items())
        return cls(f"a subspace of {site}{place}", cells, subspace, each_input)


def _ablation(
    family: Family, method: str, batch: Batch, pool: Batch, cells: Cells, seed: int
) -> Donor:
    if method == "zero":
        return from_constants(dict.fromkeys(cells.sites, torch.zeros(())))
    if family.private_axes:  # The mean is also along those, so one input is enough for it.
        if method == "resample":
            axes = " and ".join(family.private_axes)
            raise InputError(f"Other inputs have other {axes}. Use patch with a corrupt input.")
    elif pool is batch and len(batch) == 1:
        raise InputError(f"A {method} ablation of one input needs others, passed as reference=.")
    if method == "resample":
        return from_inputs(resampled(batch, pool, seed), cells.sites)
    if pool.length < batch.length or (pool.length > batch.length and not family.is_causal):
        raise InputError(f"The reference has {pool.length} tokens, not {batch.length}.")
    return from_constants(mean_activations(family, pool, cells.sites))


def _intervene(
    family: Family,
    metric: Metric,
    base: Batch,
    donor: Donor,
    plan: _Plan,
    cause: str,
    estimate: bool,
    check: int,
) -> ActivationEffects:
    """Run `base` with each cell in turn taken from `donor`. `cell_runs` does the replacing."""
    cells = plan.cells
    measure_on = metric.on_each_input if plan.each_input else metric.on
    start_rerun = rerunner(family, cells.sites, base.length)

    def prepare(parts: list[Part]) -> CellExperiment:
        """A part is some of the inputs that have one length."""
        runs = []
        for part in parts:
            unpatched = start_rerun(part.of(base), part.readout)
            replacements = donor(unpatched, part)
            runs.append(CellRun(unpatched, replacements, cells, plan.along))
        clean_logits = [each.run.logits if metric.is_about(base) else None for each in runs]
        return CellExperiment(runs, metric, measure_on(parts, clean_logits))

    if not plan.each_input:
        effects = sweep(family, metric, prepare, cells.axes, cause, estimate, check)
    elif estimate:
        raise InputError("One gradient cannot tell the inputs apart. Leave out estimate=True.")
    else:
        effects = sweep_each_input(family, metric, prepare, cells.axes, cause)
    return ActivationEffects(**vars(effects), layers=tuple(site.layer for site in cells.sites))
