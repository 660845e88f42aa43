"""Norm scales over a dataset. Virtual circuits use their means, and so are a summary."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.folded import COPY_BELOW, Folded, fold
from interp.circuits.trace import read_scales, scale_hooks
from interp.circuits.trust import runner
from interp.legacy.inputs import as_batch
from interp.legacy.records import on_task, record_of
from interp.legacy.running import rows_per_chunk
from interp.models.transformer.versions import Model
from interp.results import Labelled
from interp.tasks.base import Task
from interp.tasks.batch import Batch


@dataclass(frozen=True, repr=False, eq=False)
class Scales(Labelled):
    """`values[norm, batch, position]`, for each layer's attention norm and the final one.

    Past the end of a shorter input, the values are NaN.
    """

    source: str
    """The inputs that the scales were measured on."""

    @property
    def typical(self) -> Float[Tensor, "norm sample"]:
        """Without position 0, which is unlike the others."""
        later = self.values[:, :, min(1, self.values.shape[2] - 1) :].flatten(1)
        return later[:, ~later[0].isnan()]

    @cached_property
    def mean(self) -> Float[Tensor, " norm"]:
        return self.typical.mean(1)

    def summary(self) -> str:
        return f"Norm scales on {self.source}"

    def preview(self) -> pd.DataFrame:
        spread = {
            "mean": self.mean,
            "least": self.typical.amin(1),
            "greatest": self.typical.amax(1),
        }
        return pd.DataFrame(
            {"norm": self.axes["norm"]} | {k: v.tolist() for k, v in spread.items()}
        )

    def measures(self) -> dict[str, float]:
        return dict(zip(map(str, self.axes["norm"]), self.mean.tolist(), strict=True))


def norm_scales(model: Model, toks: Any = None, *, task: Task | str | None = None) -> Scales:
    """Each norm's scale on `toks`, or else on samples of the task, or else on uniform tokens."""
    with on_task(model, task):
        batch, source = scale_inputs(model, toks)
    return measure_scales(model, fold(model, batch.length), batch, source)


def scale_inputs(model: Model, toks: Any) -> tuple[Batch, str]:
    """The inputs to measure scales on, and where they are from."""
    if toks is not None:
        return as_batch(model, toks), "given"
    if (task := record_of(model).task) is not None:
        return as_batch(model, task.sample(1000, seed=42)), f"seed-42 {task.name}"
    is_large = sum(weight.numel() for weight in model.parameters()) > COPY_BELOW
    length = min(model.cfg.n_ctx, 32 if is_large else 1024)
    shape = (2 if is_large else min(1000, 50_000 // length), length)
    toks = torch.randint(len(model.embed.W_E), shape, generator=torch.Generator().manual_seed(42))
    return as_batch(model, Batch.of(toks)), "uniform random"


def measure_scales(model: Model, folded: Folded, batch: Batch, source: str) -> Scales:
    names, run = list(filter(None, scale_hooks(folded))), runner(model, folded, batch)
    norms = [*(f"layer {index}" for index in range(len(folded.layers))), "final"]
    values = folded.W_E.new_full((len(norms), *batch.toks.shape), torch.nan)
    for chunk in batch.chunks(lambda some: rows_per_chunk(model, some)):
        scales = read_scales(folded, run(chunk.toks, names)[1], chunk.toks.shape)
        values[:, chunk.rows, : chunk.length] = torch.stack(scales)[..., 0]
    axes: dict[str, Any] = {"norm": norms, "batch": range(len(batch))}
    axes["position"] = range(batch.length)
    return Scales("Norm scale", values, axes, f"{len(batch):,} {source} sequences")
