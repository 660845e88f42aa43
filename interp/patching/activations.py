"""Activation patching and ablation, for a model of any family."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.errors import InputError, LabelError, suggests_keywords, unknown
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.requests import Part, Positions
from interp.models.reruns import rerunner
from interp.models.vocabulary import Tokens
from interp.patching.cell_runs import CellExperiment, CellRun
from interp.patching.cells import At, By, Cells, head_named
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
from interp.patching.sweeps import CHECKED_CELLS, sweep
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

ABLATIONS = ("zero", "mean", "resample")


@dataclass(frozen=True, repr=False, eq=False)
class ActivationEffects(Effects):
    """The effect of patching each cell of an activation. A head is looked up as "0.1".

    >>> import interp
    >>> effects = patch(interp.load_model("first-unique"), "?abac", "?abbc")
    >>> bool(effects["1.2"] == effects.at(head="1.2") == effects.at(layer=1, head=2))
    True

    Attributes:
        layers: Those in which something was patched.
    """

    layers: tuple[int | None, ...]

    def __getitem__(self, label: Hashable) -> Tensor:
        return self.at(head=label) if head_named(label) else super().__getitem__(label)

    def at(self, **labels: Hashable) -> Tensor:
        head = head_named(labels.get("head"))
        if head is None:
            return super().at(**labels)
        if labels.get("layer", head.layer) != head.layer:
            raise LabelError(f"Head {head} is not in layer {labels['layer']}.")
        if "layer" in self.axes:
            return super().at(**labels | {"layer": head.layer, "head": head.index})
        if self.layers != (head.layer,):
            raise LabelError(
                f"No cell is about head {head} alone: each patches the layers {list(self.layers)}. "
                'Sweep with by=("layer", "head").'
            )
        return super().at(**labels | {"head": head.index})


@suggests_keywords
def patch(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    site: str = "z",
    *,
    by: By = None,
    at: At = None,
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
        site: A hook's name, or its last part for that hook in every layer.
        by: The axes to sweep. Default: the layer, and the head if the site has heads. A patch
            covers the other axes whole, or what `at` picks from them.
        at: Labels to keep, by axis, such as `{"head": "0.1", "position": -1}`. A negative position
            counts from each input's own end.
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
    cells = Cells(family, clean, clean_batch, site, by, at)
    measured = make_metric(family, clean_batch, metric, target, versus, position, given=clean)

    base = corrupt_batch if denoise else clean_batch
    donor = from_inputs(clean_batch if denoise else corrupt_batch, cells.sites)
    cause = f"patching {site} from {'clean' if denoise else 'corrupt'} inputs"
    return _intervene(family, measured, base, donor, cells, cause, estimate, check)


@suggests_keywords
def ablate(
    model: Model,
    toks: Inputs,
    site: str = "z",
    *,
    method: str = "mean",
    by: By = None,
    at: At = None,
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
        site: A hook's name, or its last part for that hook in every layer.
        method: What takes the part's place. "zero"; "mean", at each position over the reference
            inputs that reach it; or "resample", from a random reference input of equal length.
        by: The axes to sweep, as in `patch`.
        at: Labels to keep, by axis, as in `patch`.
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
    cells = Cells(family, toks, batch, site, by, at)
    measured = make_metric(family, batch, metric, target, versus, position, given=toks)

    donor = _ablation(family, method, batch, pool, cells, seed)
    cause = f"{method} ablation of {site}"
    return _intervene(family, measured, batch, donor, cells, cause, estimate, check)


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
    cells: Cells,
    cause: str,
    estimate: bool,
    check: int,
) -> ActivationEffects:
    """Run `base` with each cell in turn taken from `donor`. `cell_runs` does the replacing."""
    start_rerun = rerunner(family, cells.sites, base.length)

    def prepare(parts: list[Part]) -> CellExperiment:
        """A part is some of the inputs that have one length."""
        runs = []
        for part in parts:
            unpatched = start_rerun(part.of(base), part.readout)
            replacements = donor(unpatched, part)
            runs.append(CellRun(unpatched, replacements, cells))
        clean_logits = [each.run.logits if metric.is_about(base) else None for each in runs]
        return CellExperiment(runs, metric, metric.on(parts, clean_logits))

    effects = sweep(family, metric, prepare, cells.axes, cause, estimate, check)
    return ActivationEffects(**vars(effects), layers=tuple(site.layer for site in cells.sites))
