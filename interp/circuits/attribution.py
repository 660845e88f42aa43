"""Direct logit attribution by path."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.circuits.exactness import require_sum
from interp.circuits.folded import fold
from interp.circuits.paths import MAX_PATHS, label_of, list_paths
from interp.circuits.readout import make_readout
from interp.circuits.step import runner
from interp.circuits.trace import Trace, nodes_of
from interp.errors import InputError, TooLargeError, require_count
from interp.limits import chunk_rows, require_memory
from interp.models.running import as_tokens, flushing_denormals, rows_per_chunk
from interp.models.transformer import Model
from interp.models.vocabulary import Vocabulary
from interp.results import Labelled


@dataclass(frozen=True, repr=False, eq=False)
class Attribution(Labelled):
    """`values[path, batch, position, output]`, less the axes that the call fixed."""

    total: Tensor
    """What the terms add up to: the model's own logits, less any mean that was subtracted."""
    toks: Int[Tensor, "batch pos"]
    vocabulary: Vocabulary

    @property
    def paths(self) -> list[str]:
        return [str(path) for path in self.axes["path"]]

    def measures(self) -> dict[str, float]:
        """Each path's mean if the call had a target, and otherwise its mean size."""
        signed = "output" not in self.axes
        means = [float((term if signed else term.abs()).mean()) for term in self.values]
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
    position: int | None = None,
    subtract_mean: Any = False,
    max_length: int | None = None,
    top_k: int | None = None,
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

    `subtract_mean` is True for the mean of `toks`, or other inputs. It is taken at each position.
    """
    folded = fold(model)
    folded.require("Attribution by path", folded.path_obstacle)
    toks, depth = as_tokens(model, toks), len(folded.layers)
    readout = make_readout(model, toks, target, versus, position)
    unembed = folded.unembed.columns(readout.columns)
    reference = _reference(model, toks, subtract_mean, folded.causal)
    if top_k is None:
        paths = list_paths(nodes_of(model, folded, depth), max_length)
    else:
        require_count("top_k", top_k)
        if top_k > MAX_PATHS:
            raise TooLargeError(f"top_k={top_k:,} is past the limit of {MAX_PATHS:,}.")
    axes: dict[str, Any] = {"path": range((top_k or len(paths)) + 2), "batch": range(len(toks))}
    if position is None:
        axes["position"] = range(toks.shape[1])
    if target is None:
        axes["output"] = Vocabulary(model, toks, outputs=True)
    per_row = len(axes["path"]) * toks.shape[1] * len(unembed.raw_bias)
    directions = (20 * (top_k or 0) + depth) * unembed.raw_weight.numel()
    require_memory(
        f"Attribution over {len(axes['path']):,} terms",
        max(torch.Size(map(len, axes.values())).numel(), 3 * per_row, directions)
        * folded.W_E.element_size(),
        "Shrink it with target=, position=, max_length= or top_k=, or pass fewer sequences.",
    )
    run = runner(model, toks)
    step = min(rows_per_chunk(model, toks) // 2 or 1, chunk_rows(per_row // 2))

    if top_k is not None:
        rows = slice(rows_per_chunk(model, toks))
        trace = Trace(model, folded, run, toks[rows])

        def weigh(values: Tensor) -> Tensor:
            asked = readout.pick((values / trace.scales[-1])[:, :, readout.positions], rows)
            return asked.abs().flatten(1).mean(1)

        paths = trace.strongest_paths(unembed.W, weigh, top_k, max_length)
    labels = [*map(label_of, paths), *["remainder"] * (top_k is not None or max_length is not None)]

    def chunks(inputs: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for first in range(0, len(inputs), step):
            trace = Trace(model, folded, run, inputs[first : first + step])
            terms = trace.split(depth, unembed.W, paths)[:, :, readout.positions]
            terms /= trace.scales[-1][:, readout.positions]
            terms[len(labels)] = terms[-1] + unembed.b
            terms, logits = terms[: len(labels) + 1], readout.narrow(trace.logits)
            require_sum(model, "Attribution by path", terms, logits)
            yield slice(first, first + step), terms, logits

    axes["path"] = [*labels, "bias"]
    values = folded.W_E.new_empty([len(labels) for labels in axes.values()])
    total = torch.empty_like(values[0])
    with flushing_denormals():
        if reference is not None:
            mean = sum(
                terms.sum(1, keepdim=True) / len(reference) for _, terms, _ in chunks(reference)
            )
        for rows, terms, logits in chunks(toks):
            if reference is not None:
                terms, logits = terms - mean, logits - torch.as_tensor(mean).sum(0)
            values[:, rows], total[rows] = readout.pick(terms, rows), readout.pick(logits, rows)
    what = "logit" + " difference" * (versus is not None)
    title = f"Attribution of the {what} by path" + ", mean subtracted" * (reference is not None)
    return Attribution(title, values, axes, total, toks, Vocabulary(model, toks))


def _reference(model: Model, toks: Tensor, subtract_mean: Any, causal: bool) -> Tensor | None:
    if subtract_mean is False or subtract_mean is None:
        return None
    reference = toks if subtract_mean is True else as_tokens(model, subtract_mean)
    if subtract_mean is True and len(toks) == 1:
        raise InputError("One sequence is its own mean. Pass a dataset as subtract_mean.")
    if reference.shape[1] < toks.shape[1] or (reference.shape[1] > toks.shape[1] and not causal):
        raise InputError(
            f"The inputs for the mean have {reference.shape[1]} tokens, not {toks.shape[1]}."
        )
    return reference[:, : toks.shape[1]]
