"""`spectrum`: which frequencies a weight or an activation is made of, along a token axis or two."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError, TooLargeError
from interp.features.fourier import key_frequencies, power_by_channel
from interp.features.frequency_losses import frequency_losses
from interp.features.readings import (
    Variable,
    VariableChoice,
    activations_at,
    given_or_drawn,
    one_site,
    places_in,
    read_variable,
)
from interp.features.weights import Source, Table, is_table, read_table
from interp.limits import require_memory
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.vocabulary import Tokens
from interp.results import Figure, Labelled
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs
from interp.tasks.prompts import PromptTask

LONGEST_AXIS = 2048
SHORTEST_AXIS = 3
DRAWN_INPUTS = 20_000
Over = VariableChoice | int


@dataclass(frozen=True, repr=False, eq=False)
class Spectrum(Labelled):
    """Each frequency's share of the sum of squares. Frequency k makes k turns, and 0 is the mean.

    >>> import interp
    >>> found = spectrum(interp.load_model("modular-addition"))
    >>> bool(sum(found[k] for k in found.key_frequencies) > 0.85)
    True

    Attributes:
        key_frequencies: Those that stand out from chance, strongest first. There may be none.
        by_channel: The power itself, with a last axis for each channel or neuron.
    """

    key_frequencies: tuple[int, ...]
    by_channel: Float[Tensor, "... channel"]
    _task: Task | None

    def losses(self, model: Model) -> Labelled:
        """`frequency_losses` for the key frequencies. Pass this method to `over_training`."""
        return frequency_losses(model, self.key_frequencies, task=self._task)

    def plot(self) -> Figure:
        """Bars with the key frequencies marked, or for two axes, a heatmap."""
        return self._figure()

    def summary(self) -> str:
        if not self.key_frequencies:
            return f"{self.title}. No frequency stands out from chance."
        return f"{self.title}. Key frequencies: {', '.join(map(str, self.key_frequencies))}."

    def preview(self) -> pd.DataFrame:
        return super().preview().rename(columns={"value": "share of the power"})


def spectrum(
    model: Model,
    source: Source = "W_E",
    *,
    over: Over | Sequence[Over] | None = None,
    position: int | None = None,
    toks: Inputs | None = None,
    tokens: Tokens | None = None,
    task: TaskChoice = None,
) -> Spectrum:
    """See whether a model holds numbers as waves, by a Fourier transform along a token axis or two.

    >>> import interp
    >>> model = interp.load_model("modular-addition")
    >>> spectrum(model, "W_U").values.shape, spectrum(model, "post").values.shape
    (torch.Size([57]), torch.Size([57, 57]))

    Args:
        model: Any model. Weights and paths need a Transformer.
        source: "W_E", "W_U" or "W_pos"; a path such as "0.1" for its OV circuit; a site; or a
            tensor whose last axis is channels.
        over: For a site, one or two axes: variables, or numbers for the token at that position.
            It is averaged over the inputs with each value. Default: the prompt's free positions.
        position: Where a site is read. Default: where the task asks for an answer.
        toks: The inputs for a site. Default: all of the task's, or 20,000 if there are more.
        tokens: The rows of a weight, in order. Default: the numbers if most tokens are, else all.
        task: Names the tokens, and gives the inputs and variables. Default: the model's own.

    Returns:
        Each frequency's share of the power, summed over channels, and the `.key_frequencies`.
    """
    family = family_of(model, task)
    if is_table(source):
        if over is not None or position is not None or toks is not None:
            raise InputError("over, position and toks are for a site, and not for a weight.")
        table = read_table(family, source, tokens)
    elif tokens is not None:
        raise InputError("tokens is for a weight, and not for a site.")
    else:
        table = _mean_activations(family, str(source), over, position, toks)
    _require_axes(table.name, table.vectors.shape[:-1])

    power = power_by_channel(table.vectors)
    if not power.any():
        raise InputError(f"{table.name} is zero throughout, so it has no spectrum.")
    shares = power.sum(-1) / power.sum()
    names = ["frequency"] if shares.ndim == 1 else [f"frequency of {x}" for x in table.axes]
    along_each = (table.vectors.movedim(axis, 0).flatten(1) for axis in range(shares.ndim))
    keys = dict.fromkeys(
        k for vectors in along_each for k in key_frequencies(vectors, table.variation)
    )
    axes = dict(zip(names, map(range, shares.shape), strict=True))
    title = f"Spectrum of {table.name} over {' and '.join(table.axes)}"
    return Spectrum(title, shares, axes, tuple(keys), power, family.task)


def _require_axes(name: str, sizes: Sequence[int]) -> None:
    if not 1 <= len(sizes) <= 2 or min(sizes) < SHORTEST_AXIS:
        raise InputError(
            f"A spectrum is along one or two axes of at least {SHORTEST_AXIS} values, and {name} "
            f"has {list(sizes)}."
        )
    if max(sizes) > LONGEST_AXIS:
        raise TooLargeError(
            f"An axis of {max(sizes):,} values is past the limit of {LONGEST_AXIS:,}. For a "
            "weight, choose some with tokens=."
        )


def _mean_activations(
    family: Family,
    name: str,
    over: Over | Sequence[Over] | None,
    position: int | None,
    toks: Inputs | None,
) -> Table:
    """A site's mean for each value of some variables, from their least to their greatest."""
    sites = one_site(family, name)
    batch = given_or_drawn(family, toks, DRAWN_INPUTS, seed=0)
    places = places_in(family, batch, position).places
    variables = [_axis(family, each, batch) for each in _axes_wanted(family, over)]
    values = [variable.values[places].long() for variable in variables]
    labels = [range(int(each.min()), int(each.max()) + 1) for each in values]
    sizes = torch.Size(map(len, labels))
    _require_axes(name, sizes)

    cells = values[0] - labels[0].start
    if len(values) == 2:
        cells = cells * sizes[1] + values[1] - labels[1].start
    counts = cells.bincount(minlength=sizes.numel())
    if not counts.all():
        raise InputError(
            f"{int((counts == 0).sum()):,} of the {len(counts):,} values of "
            f"{' and '.join(x.name for x in variables)} occur in no input. Pass some as toks=."
        )
    ((site, activations),) = activations_at(family, batch, sites, places).items()
    activations = activations.flatten(1)
    require_memory("The spectrum", 4 * activations.nbytes, "Pass fewer inputs as toks=.")
    sums = activations.new_zeros(len(counts), activations.shape[1]).index_add(0, cells, activations)
    axes = {variable.name: own for variable, own in zip(variables, labels, strict=True)}
    variation = len(counts) * float(activations.var(0, correction=0).sum())
    return Table(str(site), (sums / counts[:, None]).view(*sizes, -1), dict(axes), variation)


def _axes_wanted(family: Family, over: Over | Sequence[Over] | None) -> Sequence[Over]:
    if over is None:
        if not isinstance(family.task, PromptTask) or len(family.task.format.free) > 2:
            raise InputError('Say which variable or two the spectrum is over, as in over="token".')
        return family.task.format.free
    return over if isinstance(over, list | tuple) else [over]  # type: ignore[list-item]


def _axis(family: Family, choice: Over, batch: Batch) -> Variable:
    if isinstance(choice, int):
        there = places_in(family, batch, choice).places
        return Variable(f"token {choice}", batch.toks.cpu()[there, None].expand(batch.toks.shape))
    variable = read_variable(family, choice, batch)
    if variable.values.is_floating_point():
        raise InputError(f"A spectrum is over whole numbers, and {variable.name} gave floats.")
    return variable
