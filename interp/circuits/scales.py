"""Norm scales over a dataset. Virtual circuits use their means, and so are a summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.models.family import Model, TaskChoice
from interp.models.hooks import Activations
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.folding import fold, is_small
from interp.models.transformer.sites import FINAL_SCALE, Hook
from interp.models.transformer.trust import Runner
from interp.results import Axes, Figure, Labelled
from interp.sites import Site
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

SEED = 42
SAMPLES = 1000
RANDOM_TOKENS = 50_000
"""With no task, about how many tokens a small model is measured on."""
LONGEST_RANDOM = 1024
LARGE_MODEL_SAMPLE = (2, 32)


@dataclass(frozen=True, repr=False, eq=False)
class Scales(Labelled):
    """What each layer's attention norm, and the final one, divides by: `[norm, batch, position]`.

    Past the end of a shorter input, the values are NaN.

    >>> import interp
    >>> norm_scales(interp.load_model("first-unique"), "?abac")["final"].shape
    torch.Size([1, 5])

    Attributes:
        source: The inputs that the scales were measured on, in words.
    """

    source: str

    @property
    def typical(self) -> Float[Tensor, "norm sample"]:
        """Every scale but those at position 0, which is unlike the others."""
        later = self.values[:, :, 1:] if self.values.shape[2] > 1 else self.values
        later = rearrange(later, "norm batch pos -> norm (batch pos)")
        return later[:, ~later[0].isnan()]

    @cached_property
    def mean(self) -> Float[Tensor, " norm"]:
        """Of the `typical` scales."""
        return self.typical.mean(1)

    def plot(self) -> Figure:
        """Each norm's range, quartiles and mean."""
        return self._figure()

    def summary(self) -> str:
        return f"Norm scales on {self.source}"

    def preview(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "norm": self.axes["norm"],
                "mean": self.mean.tolist(),
                "least": self.typical.amin(1).tolist(),
                "greatest": self.typical.amax(1).tolist(),
            }
        )

    def measures(self) -> dict[str, float]:
        return dict(zip(map(str, self.axes["norm"]), self.mean.tolist(), strict=True))


def norm_scales(model: Model, toks: Inputs | None = None, *, task: TaskChoice = None) -> Scales:
    """See how much each norm's scale varies, and so how rough a summary the OV and QK circuits are.

    >>> import interp
    >>> norm_scales(interp.load_model("first-unique")).axes["norm"]
    ['layer 0', 'layer 1', 'final']

    Args:
        model: A Transformer.
        toks: The inputs. Default: 1,000 samples of the task, or with none, uniform random tokens.
        task: Reads text and gives the samples. Default: the model's own.

    Returns:
        The scales, with their `.mean`.
    """
    family = TransformerFamily.of(model, task)
    batch, source = scale_inputs(family, toks)
    return measure_scales(family, fold(family, batch.length), batch, source)


def scale_inputs(family: TransformerFamily, toks: Inputs | None) -> tuple[Batch, str]:
    """The inputs to measure scales on, and where they are from."""
    if toks is not None:
        return family.read(toks), "given"
    if family.task is not None:
        return family.read(family.task.sample(SAMPLES, SEED)), f"seed-{SEED} {family.task.name}"
    if is_small(family):
        length = min(family.sizes.positions, LONGEST_RANDOM)
        rows = min(SAMPLES, RANDOM_TOKENS // length)
    else:
        rows, length = LARGE_MODEL_SAMPLE
        length = min(family.sizes.positions, length)
    generator = torch.Generator().manual_seed(SEED)
    uniform = torch.randint(family.sizes.tokens, (rows, length), generator=generator)
    return Batch.of(uniform).to(family.device), "uniform random"


def measure_scales(family: TransformerFamily, folded: Folded, batch: Batch, source: str) -> Scales:
    norms = [*(f"layer {layer.index}" for layer in folded.layers), "final"]
    values = folded.W_E.new_full((len(norms), *batch.toks.shape), torch.nan)
    run = Runner(family, folded, batch)
    sites = list(filter(None, scale_sites(folded)))
    for chunk in batch.chunks(family.rows_per_chunk):
        scales = read_scales(folded, run(chunk.toks, sites).activations, chunk.toks.shape)
        values[:, chunk.rows, : chunk.length] = torch.stack(scales)[..., 0]
    axes: Axes = {"norm": norms, "batch": range(len(batch)), "position": range(batch.length)}
    return Scales("Norm scale", values, axes, f"{len(batch):,} {source} sequences")


def scale_sites(folded: Folded) -> list[Site | None]:
    """Where each layer's attention norm, and then the final one, shows its scale, if it has one."""
    sites = [Hook.SCALE.at(layer.index) if layer.norm else None for layer in folded.layers]
    return [*sites, FINAL_SCALE if folded.unembed.norm else None]


def read_scales(folded: Folded, activations: Activations, shape: Sequence[int]) -> list[Tensor]:
    """The scale at each of `scale_sites` as [batch, pos, 1], and 1 where there is no norm."""
    return [_read_scale(folded, activations, shape, site) for site in scale_sites(folded)]


def read_final_scale(folded: Folded, activations: Activations, shape: Sequence[int]) -> Tensor:
    return _read_scale(folded, activations, shape, scale_sites(folded)[-1])


def _read_scale(
    folded: Folded, activations: Activations, shape: Sequence[int], site: Site | None
) -> Float[Tensor, "batch pos 1"]:
    if site is None:
        return folded.W_E.new_ones(*shape, 1)
    # A model that splits its inputs by head gives a scale for each, and they are all equal.
    return activations[site].reshape(*shape, -1)[..., :1].to(folded.W_E)
