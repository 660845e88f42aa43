"""When the fast pass may stand in for the model: only for what is on an allow-list.

The model must be made of known modules, in full precision, with no hook and no config field that
the fast pass leaves out. Even then each tool compares it with the model's own run on the inputs
in hand, and goes back to the model if they differ.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from interp.circuits.folded import Folded, fold
from interp.circuits.pieces import find_obstacle
from interp.circuits.step import run_steps
from interp.errors import UnsupportedError
from interp.legacy.batching import require_rows_alike
from interp.legacy.exactness import agree
from interp.legacy.hooks import has_own_modules, hooked_sites
from interp.legacy.running import flushing_denormals, require_numbers, rows_per_chunk, run_cached
from interp.models.transformer.config_fields import FAMILIES, Piece
from interp.models.transformer.versions import Model, hugging_face_config, is_bridge
from interp.tasks.batch import Batch

CHECKED_ROWS = 16

Runner = Callable[[Tensor, Collection[str]], tuple[Tensor, dict[str, Tensor]]]
"""From tokens and the names of hooks to the logits and those activations."""


def allows_fast_pass(model: Model, folded: Folded) -> bool:
    """Whether everything about the model is known to be computed by `step`."""
    family = getattr(hugging_face_config(model), "model_type", None)
    allowed = (
        bool(folded.layers)
        and not folded.features
        and folded.W_E.dtype in (torch.float32, torch.float64)
        and family in (None, *FAMILIES)
        and not hooked_sites(model)
        and not has_own_modules(model)
    )
    if not allowed or not is_bridge(model):
        return allowed
    return find_obstacle(model, folded, tuple(Piece)) is None  # Its config may be wrong.


def fast_view(model: Model, length: int) -> Folded | None:
    """Folded weights if the fast pass is allowed, for a tool that can also do without them."""
    try:
        folded = fold(model, length)
        return folded if allows_fast_pass(model, folded) else None
    except UnsupportedError:
        return None


def matches_model(model: Model, folded: Folded, batch: Batch) -> bool:
    """Whether the fast pass gives the model's logits on a spread of rows, of every length."""
    for chunk in batch[batch.spread(CHECKED_ROWS)].chunks(lambda x: rows_per_chunk(model, x)):
        ours = folded.unembed(run_steps(folded, chunk.toks)[0])
        if not agree(model, ours, run_cached(model, chunk.toks, ())[0]):
            return False
    return True


def runner(model: Model, folded: Folded, batch: Batch) -> Runner:
    """The fast pass for a batch that is large enough to repay checking it, or else the model."""
    may_split = False

    def own(toks: Tensor, names: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
        nonlocal may_split
        if len(toks) < len(batch) and not may_split:
            require_rows_alike(model, toks)
            may_split = True
        return run_cached(model, toks, names)

    def fast(toks: Tensor, names: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
        with flushing_denormals():
            final, cache = run_steps(folded, toks, names)
            return require_numbers(folded.unembed(final)), cache

    is_large = len(batch) > max(2 * CHECKED_ROWS, rows_per_chunk(model, batch.toks))
    if is_large and allows_fast_pass(model, folded) and matches_model(model, folded, batch):
        return fast
    return own
