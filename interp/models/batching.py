"""Whether a model with the user's hooks still gives each input an answer of its own.

Tools split batches and stack copies of them. That is harmless unless a hook picks out rows, as
`z[0] = 0` does, or mixes them, as a mean over the batch does.
"""

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.family import Family
from interp.models.precision import largest, tolerance

RUNS_PER_INPUT = 4
"""What the test costs, on a model that has hooks."""


def depends_on_batch(family: Family, toks: Int[Tensor, "batch pos"]) -> bool:
    """Whether one chunk of these inputs gets other logits in other company."""
    if not family.hooks.users_places:
        return False
    toks = toks[: family.rows_per_chunk(toks)].to(family.device)

    def logits_of(some: Tensor) -> Tensor:
        return family.run(some).logits.nan_to_num(neginf=0)

    alone = logits_of(toks)
    allowed = max(tolerance(alone.dtype), 1e-4) * largest(alone)
    is_random = largest(logits_of(toks) - alone) > allowed
    try:
        mixed = logits_of(torch.cat([family.strangers(toks), toks.flip(0)]))
    except RuntimeError, IndexError:  # A hook holds a tensor of the batch's size.
        return True
    among_others = mixed[len(toks) :].flip(0)
    return not is_random and largest(among_others - alone) > allowed


def require_rows_alike(family: Family, toks: Int[Tensor, "batch pos"]) -> None:
    """For a tool that is about to split a batch, or to make batches of its own."""
    if depends_on_batch(family, toks):
        raise UnsupportedError(
            f"The hooks at {family.hooks.in_words} depend on which inputs are run "
            "together, and this call cannot run them all as one batch. Write hooks that treat "
            "every row alike, such as z[:, :, 2] = 0, or pass a few inputs of one length."
        )
