"""Direct logit attribution by path."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from jaxtyping import Bool
from torch import Tensor

from interp.circuits.paths import MAX_PATHS, Path, list_paths
from interp.circuits.ranking import OPENINGS_PER_PATH, Weigher, strongest_paths
from interp.circuits.splitting import Splitter, term_shape
from interp.circuits.trace import nodes_of
from interp.errors import InputError, TooLargeError, require_count
from interp.limits import require_memory
from interp.models.family import Model, TaskChoice
from interp.models.precision import flushing_denormals
from interp.models.requests import Averaged, Positions, Request, is_from_the_end, make_request
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.folding import fold
from interp.models.transformer.pieces import THROUGH_HEADS, find_obstacle, refuse
from interp.models.transformer.trust import Runner
from interp.models.vocabulary import Tokens, Vocabulary
from interp.results import Figure, Labelled
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

SHOWN_PATHS = 12


@dataclass(frozen=True, repr=False, eq=False)
class Attribution(Labelled):
    """Each path's share of the logits: `[path, batch, position, output]`.

    A call with a `target` has no output axis, and one with a `position` has no position axis. Past
    the end of a shorter input, the values are 0.

    >>> import interp
    >>> dla_by_path(interp.load_model("first-unique"), "?abac", target="b")["0.2->1.2"].shape
    torch.Size([1, 5])

    Attributes:
        total: What the terms add up to: the model's own logits, minus any mean that was subtracted.
        inputs: Those that were run, with their lengths.
        vocabulary: The text of their tokens.
        counted: The places that summaries are a mean over.
        averaged: Those places, in words.
    """

    total: Tensor
    inputs: Batch
    vocabulary: Vocabulary
    counted: Bool[Tensor, "batch ..."]
    averaged: str

    @property
    def paths(self) -> list[str]:
        """The label of each term."""
        return [str(path) for path in self.axes["path"]]

    @property
    def toks(self) -> Tensor:
        return self.inputs.toks

    def plot(self, batch: int = 0, outputs: Sequence[str] | None = None) -> Figure:
        """Heatmaps of one input's terms. With one number for each path, bars of their means.

        Args:
            batch: Which input.
            outputs: Which outputs get a panel. Default: the 12 with the largest logits.
        """
        return self._figure(batch=batch, outputs=outputs)

    def summary(self) -> str:
        return f"{super().summary()}\nMeans are over {self.averaged}."

    def measures(self) -> dict[str, float]:
        """Each path's mean if the call had a target, and otherwise its mean size."""
        means = {}
        for path, term in zip(self.paths, self.values, strict=True):
            counted = term[self.counted]
            means[path] = float(counted.abs().mean() if "output" in self.axes else counted.mean())
        return means

    def preview(self) -> pd.DataFrame:
        rows = sorted(self.measures().items(), key=lambda row: -abs(row[1]))
        heading = "mean size" if "output" in self.axes else "mean"
        return pd.DataFrame(rows[:SHOWN_PATHS], columns=["path", heading])


def dla_by_path(
    model: Model,
    toks: Inputs,
    *,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    subtract_mean: bool | Inputs = False,
    max_length: int | None = None,
    top_k: int | None = None,
    task: TaskChoice = None,
) -> Attribution:
    """See which paths an answer comes from, by splitting the logits exactly over them.

    With this run's attention patterns and norm scales held fixed, a path through heads h₁ … hₙ
    gives A_n … A_1 x W_OV¹ … W_OVⁿ W_U / final scale, where x is its source and each A is a pattern
    over the scale at its keys.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> dla = dla_by_path(model, "?abac", target="b", versus="a", position=-1)
    >>> len(dla.paths), bool((dla.values.sum(0) - dla.total).abs() < 1e-3)
    (17, True)

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        target: The logit to split: one token, one for each input, or one for each position.
        versus: A logit to subtract from the target's, given in the same way.
        position: One position, or one for each input. -1 is each input's own last token.
        subtract_mean: True for the mean over `toks`, or other inputs to take the mean over.
        max_length: Keep only the paths through at most this many heads.
        top_k: Keep only this many paths, found best first.
        task: Reads text, and says which positions summaries are over. Default: the model's own.

    Returns:
        A term for each path. `bias` holds all that starts from a bias, and with `max_length` or
        `top_k`, `remainder` holds the paths left out.
    """
    family = TransformerFamily.of(model, task)
    request = make_request(family, family.read(toks), target, versus, position)
    reference = _reference(family, request, subtract_mean, position)
    averaged = request.averaged(family.task)

    with flushing_denormals():
        run = _checked_runner(family, request, reference)
        paths = _choose_paths(family, run.folded, request, reference, averaged, max_length, top_k)
        leaves_some_out = top_k is not None or max_length is not None
        splitter = Splitter(run, paths, with_remainder=leaves_some_out)
        values, total = splitter.attribute(request, reference)

    title = f"Attribution of the {'logit' if versus is None else 'logit difference'} by path"
    if reference is not None:
        title += ", mean subtracted"
    return _labelled(family, title, splitter.labels, values, total, request, averaged)


def _reference(
    family: TransformerFamily,
    request: Request,
    subtract_mean: bool | Inputs | None,
    position: Positions | None,
) -> Request | None:
    """The inputs that the mean is over: at each position, or each at a position of its own."""
    if subtract_mean is False or subtract_mean is None:
        return None
    length = request.batch.length
    if subtract_mean is True:
        if len(request.batch) == 1:
            raise InputError("One sequence is its own mean. Pass a dataset as subtract_mean.")
        return request
    others = family.read(subtract_mean)
    if position is not None and others.is_ragged and is_from_the_end(position):
        return Request(others, columns=request.columns).at(position)
    if family.is_causal:  # What follows a position changes nothing there.
        others = Batch(others.toks[:, :length], others.lengths.clamp(max=length))
    if others.length != length:
        raise InputError(f"The inputs for the mean have {others.length} tokens, not {length}.")
    return Request(others, columns=request.columns)


def _checked_runner(
    family: TransformerFamily, request: Request, reference: Request | None
) -> Runner:
    """One for all the inputs, once the folded weights are known to give each step of a path."""
    batch = request.batch
    if reference is not None and reference is not request:
        batch = Batch.stack([batch, reference.batch])
    run = Runner(family, fold(family, batch.length), batch)
    if not run.is_fast:  # The fast pass has been compared with the model at each of these steps.
        pieces = (*THROUGH_HEADS, Piece.UNEMBEDDING)
        refuse("Attribution by path", find_obstacle(family, run.folded, pieces))
    return run


def _choose_paths(
    family: TransformerFamily,
    folded: Folded,
    request: Request,
    reference: Request | None,
    averaged: Averaged,
    max_length: int | None,
    top_k: int | None,
) -> list[Path]:
    """All of them, or the strongest, once it is known that their terms fit in memory."""
    if top_k is None:
        paths = list_paths(nodes_of(family, folded), max_length)
        _require_room(folded, request, len(paths), openings=0)
        return paths
    require_count("top_k", top_k)
    if top_k > MAX_PATHS:
        raise TooLargeError(f"top_k={top_k:,} is past the limit of {MAX_PATHS:,}.")
    _require_room(folded, request, top_k, openings=OPENINGS_PER_PATH * top_k)
    weigher = Weigher(family, folded, request, reference, averaged.places)
    return strongest_paths(weigher, top_k, max_length)


def _require_room(folded: Folded, request: Request, n_paths: int, openings: int) -> None:
    unembed = folded.unembed.columns(request.columns)
    n_terms = n_paths + 2  # With the remainder and the bias.
    result = n_terms * term_shape(folded, request).numel()
    one_input = n_terms * request.batch.length * unembed.n_outputs
    directions = (openings + len(folded.layers)) * unembed.raw_weight.numel()
    require_memory(
        f"Attribution over {n_terms:,} terms",
        max(result, 3 * one_input, directions) * folded.W_E.itemsize,
        "Shrink it with target=, position=, max_length= or top_k=, or pass fewer sequences.",
        folded.W_E.device,
    )


def _labelled(
    family: TransformerFamily,
    title: str,
    labels: list[str],
    values: Tensor,
    total: Tensor,
    request: Request,
    averaged: Averaged,
) -> Attribution:
    """The result, without the axes that the request fixed."""
    batch = request.batch
    axes: dict[str, Sequence[str | int]] = {"path": labels, "batch": range(len(batch))}
    counted = averaged.places
    if request.positions is None:
        axes["position"] = range(batch.length)
    else:
        counted = counted.any(1)
    if not request.picks:
        axes["output"] = family.outputs()
    values = values.view([len(each) for each in axes.values()])
    total = total.view_as(values[0])
    vocabulary = family.vocabulary()
    return Attribution(title, values, axes, total, batch, vocabulary, counted, averaged.description)
