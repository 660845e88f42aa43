"""Whether a model with the user's hooks still gives each input an answer of its own.

Tools split batches and stack copies of them. That is harmless unless a hook picks out rows, as
`z[0] = 0` does, or mixes them, as a mean over the batch does.
"""

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.legacy.hooks import hooked_sites
from interp.legacy.running import device_of, rows_per_chunk, run_cached, tolerance
from interp.models.transformer.versions import Model, is_transformer

RUNS_PER_INPUT = 4
"""What the test costs, on a model that has hooks."""


def depends_on_batch(model: Model, toks: Int[Tensor, "batch pos"]) -> bool:
    """Whether these inputs get other logits in other company."""
    if not hooked_sites(model):
        return False
    toks = toks[: rows_per_chunk(model, toks)].to(device_of(model))
    alone = run_cached(model, toks, ())[0].nan_to_num(neginf=0)

    def differs(logits: Tensor) -> bool:
        gap = (logits.nan_to_num(neginf=0) - alone).abs().max()
        return bool(gap > max(tolerance(alone.dtype), 1e-4) * alone.abs().max())

    is_random = differs(run_cached(model, toks, ())[0])
    # A pair model's tokens have a layout, so its inputs get only each other for company.
    strangers = toks.roll(1, 1) if is_transformer(model) else toks
    try:
        among_others = run_cached(model, torch.cat([strangers, toks.flip(0)]), ())[0]
    except (RuntimeError, IndexError):  # A hook holds a tensor of the batch's size.
        return True
    return differs(among_others[len(toks) :].flip(0)) and not is_random


def require_rows_alike(model: Model, toks: Int[Tensor, "batch pos"]) -> None:
    """For a tool that is about to split a batch, or to make batches of its own."""
    if depends_on_batch(model, toks):
        raise UnsupportedError(
            f"The hooks at {', '.join(hooked_sites(model)[:4])} depend on which inputs are run "
            "together, and this call cannot run them all as one batch. Write hooks that treat "
            "every row alike, such as z[:, :, 2] = 0, or pass a few inputs of one length."
        )
