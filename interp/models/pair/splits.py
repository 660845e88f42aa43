"""A pair model's logit, split over its layers."""

import torch
from jaxtyping import Int
from torch import Tensor

from interp.models.pair.family import PairFamily
from interp.models.splits import split_logit
from interp.results import Labelled


@split_logit.register(PairFamily)
def _by_layer(
    family: PairFamily, toks: Int[Tensor, "batch pos"], target: int, versus: int, position: int
) -> Labelled:
    import interp

    splits = [interp.logit_by_layer(family.model, row, target, versus) for row in toks]
    values = torch.stack([x.values for x in splits], 1)
    return Labelled("", values, {"term": splits[0].axes["term"], "batch": range(len(toks))})
