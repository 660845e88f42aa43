"""Direct logit attribution by path."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.folded import Folded
from interp.circuits.paths import MAX_PATHS, Path, label_of, list_paths
from interp.circuits.pieces import THROUGH_HEADS, checked_fold
from interp.circuits.ranking import OPENINGS_PER_PATH, strongest_paths
from interp.circuits.readout import Part, Request, make_request
from interp.circuits.trace import Trace, nodes_of
from interp.circuits.trust import runner
from interp.errors import InputError, TooLargeError, require_count
from interp.legacy.exactness import require_sum
from interp.legacy.inputs import as_batch
from interp.legacy.records import on_task
from interp.legacy.running import flushing_denormals, rows_per_chunk, run_cached
from interp.legacy.vocabulary import Vocabulary
from interp.limits import chunk_rows, require_memory
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.versions import Model, is_causal
from interp.results import Labelled
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import is_number

Terms = Float[Tensor, "term batch pos column"]


@dataclass(frozen=True, repr=False, eq=False)
class Attribution(Labelled):
    """`values[path, batch, position, output]`, less the axes that the call fixed.

    Past the end of a shorter input, the values are 0.
    """

    total: Tensor
    """What the terms add up to: the model's own logits, less any mean that was subtracted."""
    inputs: Batch
    vocabulary: Vocabulary
    counted: Bool[Tensor, "batch ..."]
    """The places that summaries are a mean over."""
    averaged: str
    """Those places, in words."""

    @property
    def paths(self) -> list[str]:
        return [str(path) for path in self.axes["path"]]

    @property
    def toks(self) -> Tensor:
        return self.inputs.toks

    def summary(self) -> str:
        return f"{super().summary()}\nMeans are over {self.averaged}."

    def measures(self) -> dict[str, float]:
        """Each path's mean if the call had a target, and otherwise its mean size."""
        signed = "output" not in self.axes
        terms = (term[self.counted] for term in self.values)
        means = [float((term if signed else term.abs()).mean()) for term in terms]
        return dict(zip(self.paths, means, strict=True))

    def preview(self) -> pd.DataFrame:
        rows = sorted(self.measures().items(), key=lambda row: -abs(row[1]))[:12]
        return pd.DataFrame(
            rows, columns=["path", "mean size" if "output" in self.axes else "mean"]
        )


def dla_by_path(
    model: Model,
    toks: Any,
    *,
    target: Any = None,
    versus: Any = None,
    position: Any = None,
    subtract_mean: Any = False,
    max_length: int | None = None,
    top_k: int | None = None,
    task: Task | str | None = None,
) -> Attribution:
    """Split the logits exactly over paths, with the real attention patterns and norm scales.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> dla = dla_by_path(model, "?abac", target="b", versus="a", position=-1)
    >>> len(dla.paths), bool((dla.values.sum(0) - dla.total).abs() < 1e-3)
    (17, True)

    A path through heads h₁ … hₙ gives A_n … A_1 x W_OV¹ … W_OVⁿ W_U / final scale, where x is its
    source and each A is a pattern over the scale at its keys. `bias` holds all that starts from a
    bias. With `max_length` or `top_k`, the paths left out are summed in `remainder`.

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
    """
    with on_task(model, task) as chosen, flushing_denormals():
        request = make_request(model, as_batch(model, toks), target, versus, position)
        reference = _reference(model, request, subtract_mean, position)
        inputs, outputs = (Vocabulary(model, request.batch.toks, outputs=x) for x in (False, True))
        length = max(request.batch.length, reference.batch.length if reference else 0)
        pieces = (*THROUGH_HEADS, Piece.UNEMBEDDING)
        folded = checked_fold(model, "Attribution by path", pieces, length)
        counted, averaged = request.averaged(chosen)

        if top_k is None:
            paths = list_paths(nodes_of(model, folded, len(folded.layers)), max_length)
            _require_room(folded, request, len(paths), top_k)
        else:
            _require_room(folded, request, top_k, top_k)
            paths = _top_paths(model, folded, request, reference, counted, top_k, max_length)
        has_remainder = top_k is not None or max_length is not None
        splitter = _Splitter(model, folded, paths, has_remainder)
        values, total = splitter.attribute(request, reference)

    axes: dict[str, Any] = {"path": splitter.labels, "batch": range(len(request.batch))}
    if position is None:
        axes["position"] = range(request.batch.length)
    else:
        counted = counted.any(1)
    if target is None:
        axes["output"] = outputs
    values = values.view([len(labels) for labels in axes.values()])
    title = f"Attribution of the {'logit' if versus is None else 'logit difference'} by path"
    if reference is not None:
        title += ", mean subtracted"
    total = total.view_as(values[0])
    return Attribution(title, values, axes, total, request.batch, inputs, counted, averaged)


def _reference(model: Model, request: Request, subtract_mean: Any, position: Any) -> Request | None:
    """The inputs that the mean is over: at each position, or each at a position of its own."""
    if subtract_mean is False or subtract_mean is None:
        return None
    batch = request.batch
    if subtract_mean is True:
        if len(batch) == 1:
            raise InputError("One sequence is its own mean. Pass a dataset as subtract_mean.")
        return request
    others = as_batch(model, subtract_mean)
    if others.is_ragged and is_number(position) and position < 0:
        return Request(others, columns=request.columns).at(position)
    if is_causal(model):  # What follows a position changes nothing there.
        others = Batch(others.toks[:, : batch.length], others.lengths.clamp(max=batch.length))
    if others.length != batch.length:
        raise InputError(
            f"The inputs for the mean have {others.length} tokens, not {batch.length}."
        )
    return Request(others, columns=request.columns)


def _require_room(folded: Folded, request: Request, paths: int, top_k: int | None) -> None:
    if top_k is not None:
        require_count("top_k", top_k)
        if top_k > MAX_PATHS:
            raise TooLargeError(f"top_k={top_k:,} is past the limit of {MAX_PATHS:,}.")
    unembed, terms = folded.unembed.columns(request.columns), paths + 2
    one_input = terms * request.batch.length * len(unembed.raw_bias)
    result = terms * torch.Size(_shape(folded, request)).numel()
    pulled_back = OPENINGS_PER_PATH * (top_k or 0) + len(folded.layers)
    require_memory(
        f"Attribution over {terms:,} terms",
        max(result, 3 * one_input, pulled_back * unembed.raw_weight.numel()) * folded.W_E.itemsize,
        "Shrink it with target=, position=, max_length= or top_k=, or pass fewer sequences.",
        folded.W_E.device,
    )


def _shape(folded: Folded, request: Request) -> tuple[int, int, int]:
    """One term's [batch, position, output], with 1 for an axis that the request fixes."""
    positions = request.batch.length if request.positions is None else 1
    return len(request.batch), positions, 1 if request.picks else len(folded.unembed.raw_bias)


class _Mean:
    """Each term's mean at each position, over the reference inputs that reach that far."""

    def __init__(self, reference: Request, terms: Iterable[Terms]) -> None:
        self.is_by_position = reference.positions is None
        reaching = (
            reference.asked().sum(0) if self.is_by_position else reference.asked().sum()[None]
        )
        sums = None
        for some in terms:
            if sums is None:
                sums = some.new_zeros(len(some), 1, len(reaching), some.shape[-1])
            sums[:, :, : some.shape[2]] += some.sum(1, keepdim=True)
        assert sums is not None
        self.values = sums / reaching[:, None].to(sums)

    def for_part(self, part: Part) -> Float[Tensor, "term 1 pos column"]:
        if not self.is_by_position:
            return self.values
        return self.values[:, :, : part.toks.shape[1]][:, :, part.readout.positions]


class _Splitter:
    """Splits logits over a fixed list of paths, a part of the inputs at a time."""

    def __init__(
        self, model: Model, folded: Folded, paths: Sequence[Path], has_remainder: bool
    ) -> None:
        self.model, self.folded, self.paths = model, folded, paths
        self.labels = [label_of(path) for path in paths]
        self.labels += ["remainder", "bias"] if has_remainder else ["bias"]

    def attribute(self, request: Request, reference: Request | None) -> tuple[Terms, Tensor]:
        """The terms that were asked for, and the model's own value for their sum."""
        new = self.folded.W_E.new_zeros if request.batch.is_ragged else self.folded.W_E.new_empty
        values = new(len(self.labels), *_shape(self.folded, request))
        total = torch.zeros_like(values[0])
        mean = None
        if reference is not None:
            mean = _Mean(reference, (terms for _, terms, _ in self.split(reference)))
        for part, terms, logits in self.split(request):
            if mean is not None:
                typical = mean.for_part(part)
                terms, logits = terms - typical, logits - typical.sum(0)
            reach = slice(terms.shape[2])
            values[:, part.rows, reach] = part.readout.pick(terms)
            total[part.rows, reach] = part.readout.pick(logits)
        return values, total

    def split(self, request: Request) -> Iterator[tuple[Part, Terms, Tensor]]:
        """For each part, its terms and the logits that they are checked to add up to."""
        model, folded, bias = self.model, self.folded, len(self.labels) - 1
        unembed = folded.unembed.columns(request.columns)
        run = runner(model, folded, request.batch)

        def most_rows(toks: Tensor) -> int:
            one_input = len(self.labels) * toks.shape[1] * len(unembed.raw_bias)
            return min(rows_per_chunk(model, toks) // 2 or 1, chunk_rows(one_input // 2))

        for part in request.parts(most_rows):
            trace, positions = Trace(model, folded, run, part.toks), part.readout.positions
            terms = trace.split(len(folded.layers), unembed.W, self.paths)[:, :, positions]
            terms /= trace.scales[-1][:, positions]
            terms[bias] = terms[-1] + unembed.b  # With no remainder, the bias takes its place.
            terms, logits = terms[: bias + 1], part.readout.narrow(trace.logits)
            require_sum(model, "Attribution by path", terms, logits)
            yield part, terms, logits


def _top_paths(
    model: Model,
    folded: Folded,
    request: Request,
    reference: Request | None,
    counted: Bool[Tensor, "batch pos"],
    top_k: int,
    max_length: int | None,
) -> list[Path]:
    """The paths whose terms are largest in size, on one chunk's worth of the inputs."""
    budget = rows_per_chunk(model, request.batch.toks)
    with_answers = counted.any(1).nonzero()[:, 0]
    rows = with_answers[request.batch[with_answers].spread(budget)]
    sample, counted = request[rows], counted[rows]
    if reference is not None:
        reference = reference[reference.batch.spread(budget)]
    parts = list(sample.parts())
    every_part = parts if reference is None else [*parts, *reference.parts()]
    run = partial(run_cached, model)
    traces = [Trace(model, folded, run, part.toks) for part in every_part]

    def weigh(values: list[Tensor]) -> Tensor:
        terms = [
            (some / trace.scales[-1])[:, :, part.readout.positions]
            for some, trace, part in zip(values, traces, every_part, strict=True)
        ]
        mean = None if reference is None else _Mean(reference, terms[len(parts) :])
        sizes = []
        for part, some in zip(parts, terms, strict=False):
            asked = part.readout.pick(some if mean is None else some - mean.for_part(part))
            places = counted[part.rows, : part.toks.shape[1]][:, part.readout.positions]
            sizes.append(asked.abs().sum(-1).flatten(1) @ places.flatten().to(asked))
        return torch.stack(sizes).sum(0)

    direction = folded.unembed.columns(request.columns).W
    return strongest_paths(traces, direction, weigh, top_k, max_length)
