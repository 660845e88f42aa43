"""Norm scales over a dataset. Virtual circuits use their means, and so are a summary."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.folded import COPY_BELOW, Folded, fold
from interp.circuits.step import runner
from interp.circuits.trace import read_scales, scale_hooks
from interp.models.records import record_of
from interp.models.running import as_tokens, rows_per_chunk
from interp.models.transformer import Model
from interp.results import Labelled


@dataclass(frozen=True, repr=False, eq=False)
class Scales(Labelled):
    """`values[norm, batch, position]`, for each layer's attention norm and the final one."""

    source: str
    """The inputs that the scales were measured on."""

    @property
    def typical(self) -> Float[Tensor, "norm sample"]:
        """Without position 0, which is unlike the others."""
        return self.values[:, :, min(1, self.values.shape[2] - 1) :].flatten(1)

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


def norm_scales(model: Model, toks: Any = None) -> Scales:
    """Each norm's scale on `toks`, or else on the model's task, or else on uniform tokens."""
    return measure_scales(model, fold(model), toks)


def measure_scales(model: Model, folded: Folded, toks: Any) -> Scales:
    source = "given"
    if toks is None and (task := record_of(model).task) is not None:
        toks, source = task.sample(1000, seed=42), f"seed-42 {task.name}"
    elif toks is None:
        large = sum(weight.numel() for weight in model.parameters()) > COPY_BELOW
        length = min(model.cfg.n_ctx, 32 if large else 1024)
        shape = (2 if large else min(1000, 50_000 // length), length)
        generator = torch.Generator().manual_seed(42)
        toks, source = torch.randint(len(folded.W_E), shape, generator=generator), "uniform random"
    toks, names = as_tokens(model, toks), list(filter(None, scale_hooks(folded)))
    run = runner(model, toks)
    parts = [
        torch.stack(read_scales(folded, run(chunk, names)[1], chunk.shape))[..., 0]
        for chunk in toks.split(rows_per_chunk(model, toks))
    ]
    axes: dict[str, Any] = {"norm": [*(f"layer {i}" for i in range(len(folded.layers))), "final"]}
    axes |= {"batch": range(len(toks)), "position": range(toks.shape[1])}
    return Scales("Norm scale", torch.cat(parts, 1), axes, f"{len(toks):,} {source} sequences")
