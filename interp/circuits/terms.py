"""What every kind of attribution shares: the checked run, gathering its terms, and the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from interp.limits import require_memory
from interp.models.exactness import require_sum
from interp.models.readout import Readout
from interp.models.requests import Averaged, Part, Request
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.folding import fold
from interp.models.transformer.pieces import THROUGH_HEADS, find_obstacle, refuse
from interp.models.transformer.trust import Runner
from interp.models.vocabulary import Vocabulary
from interp.results import Figure, Labelled
from interp.tasks.batch import Batch

SHOWN_TERMS = 12
BIAS = "bias"

Gathered = tuple[Part, Tensor, Tensor]
"""Some inputs, their terms `[term, batch, pos, column]`, and the model's own value for the sum."""


@dataclass(frozen=True, repr=False, eq=False)
class Attribution(Labelled):
    """Each term's share of the logits: `[term, batch, position, output]`.

    The first axis is "path", "component" or "source". A call with a `target` has no output axis,
    and one with a `position` has no position axis. Past the end of a shorter input, values are 0.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> interp.dla_by_path(model, "?abac", target="b")["0.2->1.2"].shape
    torch.Size([1, 5])

    Attributes:
        total: What the terms add up to: the model's own logits, minus any mean that was subtracted.
        inputs: Those that were run, with their lengths.
        vocabulary: The text of their tokens.
        counted: The places that summaries are a mean over.
        averaged: Those places, in words.
        caveat: What the terms do not show, if anything.
    """

    total: Tensor
    inputs: Batch
    vocabulary: Vocabulary
    counted: Bool[Tensor, "batch ..."]
    averaged: str
    caveat: str = ""

    @property
    def split_by(self) -> str:
        """The name of the first axis."""
        return next(iter(self.axes))

    @property
    def paths(self) -> list[str]:
        """The label of each term."""
        return [str(label) for label in self.axes[self.split_by]]

    @property
    def toks(self) -> Tensor:
        return self.inputs.toks

    def plot(self, batch: int = 0, outputs: Sequence[str] | None = None) -> Figure:
        """Heatmaps of one input's terms. With one number for each term, bars of their means.

        Args:
            batch: Which input.
            outputs: Which outputs get a panel. Default: the 12 with the largest logits.
        """
        return self._figure(batch=batch, outputs=outputs)

    def summary(self) -> str:
        return f"{super().summary()}\nMeans are over {self.averaged}. {self.caveat}".strip()

    def measures(self) -> dict[str, float]:
        """Each term's mean if the call had a target, and otherwise its mean size."""
        counted = self.values[:, self.counted]
        means = counted.abs().mean((1, 2)) if "output" in self.axes else counted.mean(1)
        return dict(zip(self.paths, means.tolist(), strict=True))

    def preview(self) -> pd.DataFrame:
        rows = sorted(self.measures().items(), key=lambda row: -abs(row[1]))
        heading = "mean size" if "output" in self.axes else "mean"
        return pd.DataFrame(rows[:SHOWN_TERMS], columns=[self.split_by, heading])


def checked_runner(
    family: TransformerFamily, batch: Batch, what: str, through_mlps: bool = False
) -> Runner:
    """One for all the inputs, once the folded weights are known to give each step of a path."""
    folded = fold(family, batch.length)
    run = Runner(family, folded, batch)
    if not run.is_fast:  # The fast pass has been compared with the model at each of these steps.
        pieces = [*THROUGH_HEADS, Piece.UNEMBEDDING]
        if through_mlps and all(layer.mlp is not None for layer in folded.layers):
            pieces.append(Piece.MLP)
        refuse(what, find_obstacle(family, folded, pieces))
    return run


def term_shape(folded: Folded, request: Request) -> torch.Size:
    """One term's [batch, position, output], with 1 for an axis that the request fixes."""
    positions = request.batch.length if request.positions is None else 1
    outputs = 1 if request.picks else folded.unembed.n_outputs
    return torch.Size((len(request.batch), positions, outputs))


def require_room(folded: Folded, request: Request, n_terms: int) -> None:
    """Refuse a result that would not fit beside the terms of one input."""
    one_term = term_shape(folded, request)
    numbers = n_terms * max(one_term.numel(), 3 * one_term[1:].numel())
    remedy = "Shrink it with target= or position=, or pass fewer sequences."
    what = f"Attribution over {n_terms:,} terms"
    require_memory(what, numbers * folded.W_E.itemsize, remedy, folded.W_E.device)


def unembedding_for(folded: Folded, readout: Readout, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The unembedding for just the logits in question, with any rival's already subtracted.

    Returns:
        Weights `[batch, pos, column, d_model]` and biases `[batch, pos, column]`. The first two
        axes are 1 if no target varies along them.
    """
    unembed = folded.unembed.columns(readout.columns)
    if not readout.picks:
        return unembed.W.T[None, None], unembed.b[None, None]
    n_positions = len(range(shape[1])[readout.positions])
    # The target's column is picked from each row of weights, just as it would be from logits.
    with_bias = torch.cat([unembed.W, unembed.b[None]])
    picked = readout.pick(with_bias[:, None, None].expand(-1, shape[0], n_positions, -1))
    return rearrange(picked[:-1], "m batch pos column -> batch pos column m"), picked[-1]


def checked_total(
    family: TransformerFamily, what: str, terms: Tensor, logits: Tensor, readout: Readout
) -> Tensor:
    """What was asked of the model's own logits, once the terms are seen to add up to it."""
    own = readout.narrow(logits)
    total = readout.pick(own)
    require_sum(family, what, terms, total, also=own)
    return total


def gather(
    folded: Folded, request: Request, n_terms: int, parts: Iterable[Gathered]
) -> tuple[Float[Tensor, "term batch pos column"], Float[Tensor, "batch pos column"]]:
    """Every part's terms in one tensor, and their totals in another."""
    values = folded.W_E.new_empty(n_terms, *term_shape(folded, request))
    if request.batch.is_ragged:
        values.zero_()
    total = torch.zeros_like(values[0])
    for part, terms, logits in parts:
        reach = slice(terms.shape[2])
        values[:, part.rows, reach] = terms
        total[part.rows, reach] = logits
    return values, total


def asked_axes(family: TransformerFamily, request: Request) -> dict[str, Sequence[str | int]]:
    """The batch, and those of the position and the output that the request does not fix."""
    axes: dict[str, Sequence[str | int]] = {"batch": range(len(request.batch))}
    if request.positions is None:
        axes["position"] = range(request.batch.length)
    if not request.picks:
        axes["output"] = family.outputs()
    return axes


def name_of_logit(request: Request) -> str:
    return "logit difference" if len(request.picks) == 2 else "logit"


def labelled(
    family: TransformerFamily,
    request: Request,
    averaged: Averaged,
    split_by: str,
    labels: Sequence[str | int],
    gathered: tuple[Tensor, Tensor],
) -> Attribution:
    """The result, without the axes that the request fixed."""
    axes = {split_by: labels, **asked_axes(family, request)}
    values, total = gathered
    values = values.view([len(each) for each in axes.values()])
    return Attribution(
        title=f"Attribution of the {name_of_logit(request)} by {split_by}",
        values=values,
        axes=axes,
        total=total.view_as(values[0]),
        inputs=request.batch,
        vocabulary=family.vocabulary(),
        counted=averaged.places if request.positions is None else averaged.places.any(1),
        averaged=averaged.description,
    )
