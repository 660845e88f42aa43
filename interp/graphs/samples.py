"""What a probe of a search model is fitted to: states, and the distances that they might hold.

Each family keeps what it knows about two vertices in a different place. A pair model has a state
for that very pair. A Transformer has one for each token, which must speak for all other vertices.
"""

from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from interp.errors import UnsupportedError
from interp.features.linear_probe import LinearProbe
from interp.models.family import Family
from interp.models.pair.family import PairFamily
from interp.models.pair.sites import state_sites
from interp.models.pair.start import find_slots
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.sites import stream_sites
from interp.sites import Site
from interp.tasks.search.layout import QUERY, size_of
from interp.tasks.search.oracle import distance_matrix

UNKNOWN = -1
"""In place of a distance about which a state is not asked."""
PAIRS_PER_QUESTION = 200
"""About how many of a pair model's states are sampled from each question."""
FEWEST_QUESTIONS = 10
"""On fewer, a probe's score would mean nothing."""

Questions = Int[Tensor, "batch pos"]
Labels = Shaped[Tensor, "_sample variable"]
"""What a probe is to say for each of the samples' distances, such as whether it is finite."""


class Samples(NamedTuple):
    """States from many questions, each with the distances that a probe is to read from it.

    Attributes:
        states: After 0, 1, … layers, on the CPU.
        distances: A number of edges; or `FAR` where there is no path; or `UNKNOWN`.
    """

    states: Float[Tensor, "layers sample d"]
    distances: Int[Tensor, "sample variable"]

    @property
    def known(self) -> Bool[Tensor, "sample variable"]:
        return self.distances != UNKNOWN


def guess_by_layer(
    training: Samples, labellings: Sequence[Labels], held_out: Samples
) -> Float[Tensor, "labelling layers sample variable"]:
    """Fit a probe to each labelling of the training samples, in each layer, and try it on others.

    The labellings are fitted side by side, which takes hardly longer than one.
    """
    labels = torch.cat(list(labellings), dim=1)
    known = repeat(training.known, "sample variable -> sample (n variable)", n=len(labellings))
    guesses = []
    for seen, unseen in zip(training.states, held_out.states, strict=True):
        guesses.append(LinearProbe.fit(seen, labels, known).guess(unseen))
    pattern = "layers sample (n variable) -> n layers sample variable"
    return rearrange(guesses, pattern, n=len(labellings))


class Places(NamedTuple):
    """The states of some questions that become samples.

    Attributes:
        where: Picks them out of an activation, with one tensor for each axis but the channel.
        distances: What is to be read from each.
    """

    where: tuple[Tensor, ...]
    distances: Int[Tensor, "sample variable"]


def _read(
    family: Family, toks: Questions, sites: Sequence[Site], choose: Callable[[Questions], Places]
) -> Samples:
    """Run the questions a chunk at a time, and keep the states that are chosen."""
    states = []
    distances = []
    for chunk in toks.split(family.rows_per_chunk(toks)):
        activations = family.run(chunk.to(family.device), sites).activations
        places = choose(chunk)
        by_layer = [activations[site][places.where].float().cpu() for site in sites]
        states.append(torch.stack(by_layer))
        distances.append(places.distances)
    return Samples(torch.cat(states, dim=1), torch.cat(distances))


def _goals(toks: Questions) -> Int[Tensor, " batch"]:
    row, marker = (toks == size_of(toks.shape[1]) + QUERY).nonzero(as_tuple=True)  # Q start goal
    return toks[row, marker + 2]


@singledispatch
def collect(family: Family, toks: Questions, to_goal: bool) -> Samples:
    """Samples of the distance from a vertex `to_goal`, or else from one vertex to another."""
    raise UnsupportedError(f"There is no way to probe a {family.name} for distances.")


# A pair model


@collect.register(PairFamily)
def _from_pair_states(family: PairFamily, toks: Questions, to_goal: bool) -> Samples:
    sites = state_sites(family.model.depth(size_of(toks.shape[1])))
    if to_goal:
        return _read(family, toks, sites, _current_row)
    return _read(family, toks, sites, partial(_some_pairs, torch.Generator().manual_seed(0)))


def _current_row(toks: Questions) -> Places:
    """Every pair (current, v), with the distance from v to the goal."""
    slots = find_slots(toks)
    row, v = slots.present.nonzero(as_tuple=True)
    distances = distance_matrix(toks)[row, slots.names[row, v], _goals(toks)[row]]
    return Places((row, slots.current[row], v), distances[:, None])


def _some_pairs(generator: torch.Generator, toks: Questions) -> Places:
    """Random pairs (u, v) of two different vertices, with the distance from u to v."""
    slots = find_slots(toks)
    both_present = slots.present[:, :, None] & slots.present[:, None, :]
    is_pair = both_present & ~torch.eye(slots.n, dtype=torch.bool)
    n_pairs = is_pair.sum((1, 2), keepdim=True)
    is_drawn = torch.rand(is_pair.shape, generator=generator) * n_pairs < PAIRS_PER_QUESTION
    row, u, v = (is_pair & is_drawn).nonzero(as_tuple=True)
    distances = distance_matrix(toks)[row, slots.names[row, u], slots.names[row, v]]
    return Places((row, u, v), distances[:, None])


# A Transformer


@collect.register(TransformerFamily)
def _from_residual_stream(family: TransformerFamily, toks: Questions, to_goal: bool) -> Samples:
    sites = stream_sites(family.model.cfg.n_layers)
    return _read(family, toks, sites, _tokens_to_goal if to_goal else _tokens_to_others)


def collect_both_ways(family: TransformerFamily, toks: Questions) -> Samples:
    """Samples of the distance from a token's vertex to every other, and from every other to it."""
    return _read(family, toks, stream_sites(family.model.cfg.n_layers), _tokens_both_ways)


def _name_tokens(toks: Questions) -> tuple[Tensor, ...]:
    """The row and position of each token that names a vertex."""
    return (toks <= size_of(toks.shape[1])).nonzero(as_tuple=True)


def _tokens_to_goal(toks: Questions) -> Places:
    """Every name token, with the distance from its vertex to the goal."""
    row, position = _name_tokens(toks)
    distances = distance_matrix(toks)[row, toks[row, position], _goals(toks)[row]]
    return Places((row, position), distances[:, None])


def _tokens_to_others(toks: Questions) -> Places:
    """Every name token, with one variable for each name: the distance to that vertex."""
    row, position = _name_tokens(toks)
    return Places((row, position), _between_vertices(toks)[row, toks[row, position]])


def _tokens_both_ways(toks: Questions) -> Places:
    """As `_tokens_to_others`, and then as many variables for the distance from each vertex."""
    row, position = _name_tokens(toks)
    own = toks[row, position]
    distances = _between_vertices(toks)
    return Places((row, position), torch.cat([distances[row, own], distances[row, :, own]], dim=1))


def _between_vertices(toks: Questions) -> Int[Tensor, "batch name name"]:
    """The distances, with `UNKNOWN` from a name to itself and for names that do not occur."""
    distances = distance_matrix(toks)
    batch, n_names, _ = distances.shape
    slots = find_slots(toks)
    occurs = torch.zeros(batch, n_names, dtype=torch.bool).scatter_(1, slots.names, slots.present)
    both_occur = occurs[:, :, None] & occurs[:, None, :]
    return distances.where(both_occur & ~torch.eye(n_names, dtype=torch.bool), UNKNOWN)
