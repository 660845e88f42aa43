"""Probes for any variable of any model: after each layer, at each position, or in each head."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, UnsupportedError, require_count, unknown
from interp.features.decoders import Decoded, chance_level, decode, measure_for
from interp.features.readings import (
    Variable,
    VariableChoice,
    activations_at,
    given_or_drawn,
    places_in,
    read_variable,
)
from interp.models.family import Family
from interp.models.requests import Positions
from interp.nodes import Node
from interp.patching.subspaces import Subspace
from interp.results import Axes, Figure, Labelled, find_label
from interp.sites import Site
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs, is_number

GRAINS = ("layer", "position", "head")
CURVES = ("held out", "shuffled labels", "embedding alone")
HEAD_OUTPUTS = "z"
FEWEST_INPUTS = 4
CLEAR_OF_CHANCE = 0.15
"""A probe has a direction once its score is this share of the way from chance to 1."""
SAMPLES_PER_CATEGORY = 2
"""With fewer than this on average, whole numbers cannot have been meant as categories."""


class _Fit(NamedTuple):
    """The probe and its control at one place."""

    real: Decoded
    shuffled: Decoded
    chance: float
    site: Site
    at: Mapping[str, Any]


@dataclass(frozen=True, repr=False, eq=False)
class Probes(Labelled):
    """How well a variable can be read: `values[probe, layers]`, or by position or head.

    "held out" is the probe's score. "shuffled labels" is what chance and memory give, and
    "embedding alone" what can be read there before any layer. A score is NaN where nothing varies.

    >>> import interp
    >>> found = interp.probe(interp.load_model("addition"), "carry", position=11, size=300)
    >>> found.direction(layers=2)
    A subspace of dimension 1 at blocks.1.hook_resid_post, position 11

    Attributes:
        measure: "balanced accuracy", the mean over categories of the share read rightly; or "R²".
        basis: The inputs and places that it rests on, in words.
    """

    measure: str
    basis: str
    _fits: tuple[_Fit, ...]

    def direction(self, probe: str = CURVES[0], **labels: Hashable) -> Subspace:
        """The directions of one probe, to pass to `patch` or `ablate` as `along`.

        Args:
            probe: "held out", or "shuffled labels" for a control with as many directions.
            **labels: Such as `layers=1` or `head="0.1"`. Among the rest, the best place is taken.

        Returns:
            A subspace that knows its site. Its `.read` has the probe's weights.
        """
        is_control = find_label("probe", probe, CURVES[:2]) == 1
        scores = self.at(probe=CURVES[0], **labels).nan_to_num(-torch.inf)
        numbers = torch.arange(len(self._fits)).view(1, *self.values.shape[1:])
        candidates = Labelled("", numbers, self.axes).at(probe=CURVES[0], **labels)
        fit = self._fits[int(candidates.flatten()[scores.argmax()])]
        subspace = fit.shuffled.subspace if is_control else fit.real.subspace
        if subspace is None or not fit.real.score > fit.chance + CLEAR_OF_CHANCE * (1 - fit.chance):
            raise InputError(
                f"The probe scores {fit.real.score:.2f} there, where chance is {fit.chance:.2f}, "
                "so it has found no direction."
            )
        return replace(subspace, site=str(fit.site), at=fit.at)

    def plot(self) -> Figure:
        """Lines by layer, heatmaps by layer and position, or bars by head."""
        return self._figure()

    def summary(self) -> str:
        return f"{self.title}: {self.measure} on {self.basis}"

    def preview(self) -> pd.DataFrame:
        """A column for each kind of probe. If there are many rows, the best."""
        places = self.to_frame().query("probe == @CURVES[0]").drop(columns=["probe", "value"])
        table = places.assign(**{name: self[name].flatten().tolist() for name in CURVES})
        return table.nlargest(16, CURVES[0]).sort_index()


class _Sample(NamedTuple):
    """What one probe is fitted to and scored on."""

    states: Tensor
    embeddings: Tensor
    labels: Tensor
    is_held_out: Tensor
    contexts: Tensor
    """A number that two samples share if the model has seen the same tokens."""
    site: Site
    at: Mapping[str, Any]


def probe_variable(
    family: Family,
    choice: VariableChoice,
    toks: Inputs | None,
    position: Positions | None,
    by: str,
    size: int,
    seed: int,
) -> Probes:
    """The work of `interp.probe`."""
    if by not in GRAINS:
        raise unknown("way to probe", by, GRAINS)
    generator = torch.Generator().manual_seed(seed)
    batch, is_held_out = _inputs(family, toks, size, generator)
    variable = read_variable(family, choice, batch)
    survey = _Survey(family, batch, variable, is_held_out, position)
    ways = {"layer": survey.layers, "position": survey.positions, "head": survey.heads}
    axes, samples = ways[by]()

    fits = []
    scores = []
    of_embeddings: dict[int, Decoded] = {}  # Many probes share theirs.
    for sample in samples:
        fit = _fit(sample, generator)
        place = sample.at.get("position", 0)
        if place not in of_embeddings:
            of_embeddings[place] = _decode(sample.embeddings, sample.labels, sample)
        fits.append(fit)
        scores.append([fit.real.score, fit.shuffled.score, of_embeddings[place].score])

    values = torch.tensor(scores).T.reshape(len(CURVES), *map(len, axes.values()))
    if values[0].isnan().all():
        raise InputError(_why_nothing_was_read(variable, survey))
    basis = f"{int(is_held_out.sum()):,} held-out inputs, fitted on {int((~is_held_out).sum()):,}"
    return Probes(
        title=f"Linear probe for {variable.name}{survey.where}",
        values=values,
        axes={"probe": CURVES, **axes},
        measure=measure_for(variable.values),
        basis=basis,
        _fits=tuple(fits),
    )


def _inputs(
    family: Family, toks: Inputs | None, size: int, generator: torch.Generator
) -> tuple[Batch, Bool[Tensor, " batch"]]:
    """Some inputs, and which are held out: by the task's split, or else a random half."""
    require_count("size", size, least=FEWEST_INPUTS)
    seed = generator.initial_seed()
    if toks is None and family.task is not None and family.task.split_record():
        task = family.task.whole
        sides = [family.read(x.sample_to_judge(size, seed)) for x in (task.training, task.held_out)]
        batch = Batch.stack(sides)
        return batch, torch.arange(len(batch)) >= len(sides[0])
    batch = given_or_drawn(family, toks, 2 * size, seed)
    with_lengths = torch.cat([batch.toks.cpu(), batch.lengths[:, None]], dim=1)
    distinct, which = with_lengths.unique(dim=0, return_inverse=True)
    if len(distinct) < FEWEST_INPUTS:
        raise InputError(f"A probe needs at least {FEWEST_INPUTS} different inputs.")
    return batch, torch.randperm(len(distinct), generator=generator)[which] % 2 == 1


def _fit(sample: _Sample, generator: torch.Generator) -> _Fit:
    real = _decode(sample.states, sample.labels, sample)
    shuffled = _decode(sample.states, _shuffled(sample, generator), sample)
    return _Fit(real, shuffled, chance_level(sample.labels), sample.site, sample.at)


def _decode(states: Tensor, labels: Tensor, sample: _Sample) -> Decoded:
    if _has_too_many_categories(labels):
        return Decoded(torch.nan, None)
    return decode(states, labels, sample.is_held_out)


def _shuffled(sample: _Sample, generator: torch.Generator) -> Tensor:
    """The labels dealt out again, as easy to learn by heart as the real ones were.

    Different inputs that begin alike have the same early states. If those always have one label,
    they get one new label, so that the control gains as much from them as the probe does.
    """
    contexts, which = sample.contexts.unique(return_inverse=True)
    by_context = sample.labels.new_empty(len(contexts)).index_put((which,), sample.labels)
    if by_context[which].equal(sample.labels):
        return by_context[torch.randperm(len(contexts), generator=generator)][which]
    return sample.labels[torch.randperm(len(which), generator=generator)]


def _has_too_many_categories(labels: Tensor) -> bool:
    if labels.is_floating_point():
        return False
    return SAMPLES_PER_CATEGORY * len(labels.unique()) > len(labels)


def _why_nothing_was_read(variable: Variable, survey: "_Survey") -> str:
    labels = variable.values[survey.places.places]
    if _has_too_many_categories(labels):
        return (
            f"{variable.name} has {len(labels.unique()):,} values in {len(labels):,} samples, too "
            "many to be categories. Give floats for a quantity, or raise size."
        )
    return f"{variable.name} has one value at {survey.places.description}."


def _contexts(family: Family, batch: Batch) -> Int[Tensor, "batch pos"]:
    """At each place, a number for all the tokens that the model has seen there."""
    toks = batch.toks.cpu().where(batch.real.cpu(), -1)
    so_far = torch.zeros_like(toks[:, 0])
    by_position = []
    for tokens in toks.T:
        _, so_far = (so_far * (int(toks.max()) + 2) + tokens).unique(return_inverse=True)
        by_position.append(so_far)
    seen = torch.stack(by_position, dim=1) if family.is_causal else so_far[:, None]
    return seen * batch.length + torch.arange(batch.length)


class _Survey:
    """Each method gives the axes of one kind of result, and a sample for each of its cells."""

    def __init__(
        self,
        family: Family,
        batch: Batch,
        variable: Variable,
        is_held_out: Bool[Tensor, " batch"],
        position: Positions | None,
    ) -> None:
        self.family = family
        self.batch = batch
        self.variable = variable
        self.is_held_out = is_held_out
        self.position = position
        self.contexts = _contexts(family, batch)
        self.places = places_in(family, batch, position)
        self.site_axes = family.site_axes(batch.length)
        self.states = {x: self.site_axes[x] for x in family.state_sites(batch.length)}
        if not self.states:
            raise UnsupportedError("The model has no layers, or its family lists no site to read.")
        self.first = next(iter(self.states))
        self.has_positions = "position" in self.states[self.first]

    @property
    def where(self) -> str:
        return f" at position {self.position}" if is_number(self.position) else ""

    def _at_the_places(self, states: Tensor, embeddings: Tensor, site: Site, **at: int) -> _Sample:
        places = self.places.places
        if is_number(self.position) and self.has_positions:
            at["position"] = int(torch.as_tensor(self.position))
        is_held_out = self.is_held_out[:, None].expand_as(places)[places]
        return _Sample(
            states=states.flatten(1),
            embeddings=embeddings.flatten(1),
            labels=self.variable.values[places],
            is_held_out=is_held_out,
            contexts=self.contexts[places],
            site=site,
            at=at,
        )

    def layers(self) -> tuple[Axes, Iterator[_Sample]]:
        found = activations_at(self.family, self.batch, self.states, self.places.places)
        samples = (self._at_the_places(found[x], found[self.first], x) for x in self.states)
        return {"layers": range(len(self.states))}, samples

    def heads(self) -> tuple[Axes, Iterator[_Sample]]:
        sites = {x: axes for x, axes in self.site_axes.items() if x.is_named(HEAD_OUTPUTS)}
        if not sites:
            raise UnsupportedError(f"A {self.family.name} has no heads to probe.")
        wanted = {self.first: self.states[self.first], **sites}
        found = activations_at(self.family, self.batch, wanted, self.places.places)
        heads = [(site, index) for site in sites for index in range(found[site].shape[1])]
        samples = (
            self._at_the_places(found[site][:, index], found[self.first], site, head=index)
            for site, index in heads
        )
        return {"head": [str(Node.head(site.layer or 0, index)) for site, index in heads]}, samples

    def positions(self) -> tuple[Axes, Iterator[_Sample]]:
        """Every position is asked for the value at the chosen one, or else for its own."""
        if not self.has_positions:
            raise UnsupportedError(f"A {self.family.name} has no positions to probe.")
        real = self.batch.real.cpu()
        found = activations_at(self.family, self.batch, self.states, real)
        labels = self.variable.values
        if self.position is not None:
            labels = labels[self.places.places, None].expand_as(labels)
        rows, positions = real.nonzero().T

        def at_one(site: Site, position: int) -> _Sample:
            here: Int[Tensor, " sample"] = (positions == position).nonzero()[:, 0]
            return _Sample(
                states=found[site][here].flatten(1),
                embeddings=found[self.first][here].flatten(1),
                labels=labels[rows[here], position],
                is_held_out=self.is_held_out[rows[here]],
                contexts=self.contexts[rows[here], position],
                site=site,
                at={"position": position},
            )

        axes = {"layers": range(len(self.states)), "position": range(self.batch.length)}
        return axes, (at_one(site, x) for site in self.states for x in range(self.batch.length))
