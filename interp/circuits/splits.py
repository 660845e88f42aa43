"""How a failure's logit difference is split in a Transformer: by path."""

from jaxtyping import Int
from torch import Tensor

from interp.circuits.attribution import dla_by_path
from interp.circuits.frozen import nodes_of
from interp.circuits.paths import count_paths
from interp.models.splits import split_logit
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folding import fold
from interp.results import Labelled

MOST_PATHS = 40


@split_logit.register(TransformerFamily)
def _by_path(
    family: TransformerFamily,
    toks: Int[Tensor, "batch pos"],
    target: int,
    versus: int,
    position: int,
) -> Labelled:
    n_paths = count_paths(nodes_of(family, fold(family)), None)
    return dla_by_path(
        family.model,
        toks,
        target=target,
        versus=versus,
        position=position,
        top_k=MOST_PATHS if n_paths > MOST_PATHS else None,
        task=family.task,
    )
