"""`project`: a weight or an activation as points, along the few directions that hold most of it."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError, require_between, require_count
from interp.features.fourier import key_frequencies, plane_of
from interp.features.readings import (
    VariableChoice,
    activations_at,
    given_or_drawn,
    one_site,
    places_in,
    read_variable,
)
from interp.features.weights import Source, Table, is_table, read_table
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.requests import Positions
from interp.models.vocabulary import Tokens
from interp.results import Figure, Labelled
from interp.tasks.inputs import Inputs

DIRECTIONS = 8


@dataclass(frozen=True, repr=False, eq=False)
class Projection(Labelled):
    """`values[point, direction]`: where each token or input lies along the strongest directions.

    >>> import interp
    >>> digits = project(interp.load_model("addition"), "W_U")
    >>> digits["7"].shape, bool(digits.shares[0] > digits.shares[1])
    (torch.Size([8]), True)

    Attributes:
        directions: `[direction, channel]`, of length 1. Any heads lie side by side in them.
        shares: How much of the sum of squares each direction holds.
        colour: Each point's value of the variable, if there is one.
        caveat: What the picture does not show, if anything.
    """

    directions: Float[Tensor, "direction channel"]
    shares: Float[Tensor, " direction"]
    colour: pd.Series | None
    caveat: str

    def plot(self, x: int = 0, y: int = 1) -> Figure:
        """A scatter of the points.

        Args:
            x: The direction to show across.
            y: The one to show upwards.
        """
        return self._figure(x=x, y=y)

    def summary(self) -> str:
        return f"{self.title}. {self.caveat}".strip()

    def preview(self) -> pd.DataFrame:
        return pd.DataFrame({"direction": self.axes["direction"], "share": self.shares.tolist()})

    def measures(self) -> dict[str, float]:
        return {f"direction {index}": share for index, share in enumerate(self.shares.tolist())}


def project(
    model: Model,
    source: Source,
    *,
    colour: VariableChoice | None = None,
    position: Positions | None = None,
    toks: Inputs | None = None,
    tokens: Tokens | None = None,
    frequency: int | None = None,
    size: int = 1000,
    seed: int = 0,
    task: TaskChoice = None,
) -> Projection:
    """See the shape of a representation, such as digits on a circle or two clusters for a carry.

    A weight or circuit is projected on its singular directions, with a point for each token. An
    activation is projected on its principal components, with a point for each input and position.

    >>> import interp
    >>> model = interp.load_model("addition")
    >>> project(model, "blocks.0.hook_resid_post", position=11, colour="carry").values.shape
    torch.Size([1000, 8])

    Args:
        model: Any model. Weights and paths need a Transformer.
        source: "W_E", "W_U" or "W_pos"; a path such as "0.1" for its OV circuit; a site; or a
            matrix with a row for each point.
        colour: For a site, a variable's name or a function of token ids. Default: the token.
        position: Where a site is read. Default: where the task asks for an answer.
        toks: The inputs for a site. Default: samples of the task.
        tokens: The rows of a weight, in order. Default: the numbers if most tokens are, else all.
        frequency: For a weight, project on the plane of this frequency instead. See `spectrum`.
        size: How many inputs to draw.
        seed: The same seed draws the same inputs.
        task: Names the tokens, and gives the inputs and variables. Default: the model's own.

    Returns:
        The points along up to 8 directions, and each direction's share.
    """
    family = family_of(model, task)
    if is_table(source):
        if colour is not None or position is not None or toks is not None:
            raise InputError("colour, position and toks are for a site, and not for a weight.")
        table = read_table(family, source, tokens)
        shades = None
        title = f"Singular directions of {table.name}"
    else:
        if frequency is not None or tokens is not None:
            raise InputError("frequency and tokens are for a weight, and not for a site.")
        batch_choice = toks, size, seed
        table, shades = _centred_activations(family, str(source), colour, position, *batch_choice)
        title = f"Principal components of {table.name}"
    vectors = table.vectors.double()
    if vectors.ndim != 2 or not vectors.any():
        raise InputError(f"Expected a matrix of points that are not all 0 from {table.name}.")

    caveat = ""
    if frequency is None:
        directions = _strongest_directions(vectors)
    else:
        require_count("frequency", frequency)
        require_between("frequency", frequency, 1, (len(vectors) - 1) // 2)
        directions = plane_of(vectors, frequency)
        title = f"{table.name} in the plane of frequency {frequency}"
        if frequency not in key_frequencies(vectors):
            caveat = "This is no key frequency, and noise too looks like a ring in its own plane."

    points = vectors @ directions.T
    shares = points.square().sum(0) / vectors.square().sum()
    axes = {**table.axes, "direction": range(len(directions))}
    return Projection(title, points, axes, directions, shares, shades, caveat)


def _strongest_directions(
    vectors: Float[Tensor, "point channel"],
) -> Float[Tensor, "direction channel"]:
    """A direction's sign is arbitrary, so its largest entry is made positive."""
    directions = torch.linalg.svd(vectors, full_matrices=False).Vh[:DIRECTIONS]
    return directions * directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()


def _centred_activations(
    family: Family,
    name: str,
    colour: VariableChoice | None,
    position: Positions | None,
    toks: Inputs | None,
    size: int,
    seed: int,
) -> tuple[Table, pd.Series]:
    sites = one_site(family, name)
    batch = given_or_drawn(family, toks, size, seed)
    places = places_in(family, batch, position).places
    variable = read_variable(family, colour or "token", batch)
    shades = pd.Series(variable.values[places].tolist(), name=variable.name)
    ((site, found),) = activations_at(family, batch, sites, places).items()
    texts = [family.show(row) for row in batch]
    points = [f"{texts[row]} @{position}" for row, position in places.nonzero().tolist()]
    vectors = found.flatten(1).double()
    return Table(str(site), vectors - vectors.mean(0), {"point": points}), shades
