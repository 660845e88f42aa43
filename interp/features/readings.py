"""Collecting activations, and the variables that they are to be compared with."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from interp.errors import InputError, LabelError, require_count
from interp.limits import require_memory
from interp.models.family import Family
from interp.models.precision import widened
from interp.models.requests import Averaged, Positions, make_request
from interp.patching.cells import sites_named
from interp.patching.replacements import SiteAxes
from interp.sites import Site
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs
from interp.tasks.variables import OF_ANY_INPUT, for_each_token

VariableChoice = str | Callable[[Tensor], Any]
"""The name of one of the task's variables, or a function of token ids `[batch, pos]`."""


class Variable(NamedTuple):
    """Its value at each token of a batch. Floats are quantities, and others are categories."""

    name: str
    values: Shaped[Tensor, "batch pos"]


def read_variable(family: Family, choice: VariableChoice, batch: Batch) -> Variable:
    if callable(choice):
        name = getattr(choice, "__name__", "the variable").replace("<lambda>", "the variable")
        function = choice
    elif not isinstance(choice, str):
        raise InputError(
            "A variable is the name of one of the task's, or a function of token ids; got "
            f"{type(choice).__name__}."
        )
    elif family.task is None and choice in OF_ANY_INPUT:
        name = choice
        function = OF_ANY_INPUT[choice]
    else:
        name = choice
        function = family.require_task().variables[choice]

    def values_of(toks: Tensor) -> Tensor:
        return for_each_token(f"The function for {name}", function(toks), toks).detach().cpu()

    chunks = list(batch.chunks())
    by_chunk = [values_of(chunk.toks.cpu()) for chunk in chunks]
    values = by_chunk[0].new_zeros(batch.toks.shape)
    for chunk, own in zip(chunks, by_chunk, strict=True):
        values[chunk.rows, : chunk.length] = own
    if not values.isfinite().all():
        raise InputError(f"The function for {name} gave NaN or infinity.")
    return Variable(name, values)


def given_or_drawn(family: Family, toks: Inputs | None, size: int, seed: int) -> Batch:
    """The user's inputs, or else samples of the task."""
    if toks is not None:
        return family.read(toks)
    require_count("size", size)
    if family.task is None:
        raise InputError("This model records no task to draw inputs from. Pass toks= or task=.")
    return family.read(family.task.sample_to_judge(size, seed))


def places_in(family: Family, batch: Batch, position: Positions | None) -> Averaged:
    """The chosen position of each input. By default, those that the task scores, or else all."""
    if family.answers_once and position is None:
        position = -1
    return make_request(family, batch, None, None, position).averaged(family.task)


def one_site(family: Family, name: str) -> SiteAxes:
    length = family.sizes.positions if family.task is None else family.task.seq_len
    try:
        named = sites_named(family, length, name)
    except LabelError as error:
        raise LabelError(f"{error} Or name a path, or a weight: W_E, W_U, W_pos.") from None
    if len(named) > 1:
        raise InputError(f"{name!r} names {len(named)} sites. Choose one, as {next(iter(named))}.")
    return named


def activations_at(
    family: Family, batch: Batch, sites: SiteAxes, places: Bool[Tensor, "batch pos"]
) -> dict[Site, Float[Tensor, "place ..."]]:
    """Each site's activation at each place, in reading order and on the CPU.

    A site that has no positions, as in a pair model, is averaged over all its axes but the last.
    """
    n_places = int(places.sum())
    numbers = places.flatten().cumsum(0).view(places.shape) - 1
    found: dict[Site, Tensor] = {}
    for rows, site, activation in _by_position(family, batch, sites):
        if site not in found:
            shape = torch.Size((n_places, *activation.shape[2:]))
            size = len(sites) * shape.numel() * activation.itemsize
            require_memory("The activations", size, "Lower size, or choose a position.")
            found[site] = activation.new_empty(shape)
        if activation.shape[2:] != found[site].shape[1:]:
            raise InputError(f"The size of {site} depends on the input. Pass inputs of one length.")
        length = activation.shape[1]
        wanted = places[rows, :length]
        found[site][numbers[rows, :length][wanted]] = activation[wanted]
    return found


def _by_position(
    family: Family, batch: Batch, sites: SiteAxes
) -> Iterator[tuple[slice | Tensor, Site, Float[Tensor, "row pos ..."]]]:
    for chunk in batch.chunks(family.rows_per_chunk):
        for site, activation in family.activations(chunk.toks, sites).items():
            activation = widened(activation).cpu()
            if "position" in sites[site]:
                yield chunk.rows, site, activation.movedim(1 + sites[site].index("position"), 1)
            else:
                mean = activation.reshape(len(activation), -1, activation.shape[-1]).mean(1)
                yield chunk.rows, site, mean[:, None].expand(-1, chunk.length, -1)
