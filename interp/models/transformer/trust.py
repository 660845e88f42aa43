"""When the fast pass may stand in for the model: only for what is on an allow-list.

The model must be made of known modules, in full precision, with no hook and no config field that
the fast pass leaves out. Even then each tool compares it with the model's own run on the inputs
in hand, and goes back to the model if they differ.
"""

from collections.abc import Collection

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.batching import require_rows_alike
from interp.models.exactness import agree
from interp.models.family import Run
from interp.models.precision import flushing_denormals, require_numbers
from interp.models.transformer.config_fields import FAMILIES, Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.folding import fold
from interp.models.transformer.forward import forward
from interp.models.transformer.pieces import find_obstacle
from interp.models.transformer.sites import BY_NEURON, Hook
from interp.models.transformer.versions import hugging_face_config
from interp.sites import Site
from interp.tasks.batch import Batch

CHECKED_ROWS = 16
CHECKED_HOOKS = (Hook.V, Hook.Z, Hook.RESID_POST)


def has_users_code(family: TransformerFamily) -> bool:
    """Hooks or modules of the user's, which only the model's own pass runs."""
    return bool(family.hooks.users_places or family.hooks.users_classes())


def allows_fast_pass(family: TransformerFamily, folded: Folded) -> bool:
    """Whether everything about the model is known to be computed by `forward`."""
    model_type = getattr(hugging_face_config(family.model), "model_type", None)
    allowed = (
        bool(folded.layers)
        and not folded.features
        and folded.W_E.dtype in (torch.float32, torch.float64)
        and model_type in (None, *FAMILIES)
        and not has_users_code(family)
    )
    if allowed and family.is_bridge:  # Its config may be wrong about its modules.
        return find_obstacle(family, folded, tuple(Piece)) is None
    return allowed


def fast_weights(family: TransformerFamily, length: int) -> Folded | None:
    """Folded weights if the fast pass is allowed, for a tool that can also do without them."""
    try:
        folded = fold(family, length)
        return folded if allows_fast_pass(family, folded) else None
    except UnsupportedError:
        return None


class Runner:
    """Runs the chunks of one batch, for a tool that reads activations and changes none.

    It takes the fast pass if the batch is large enough to repay checking that, and else the model.
    """

    def __init__(self, family: TransformerFamily, folded: Folded, batch: Batch) -> None:
        self.family = family
        self.folded = folded
        self.batch = batch
        is_large = len(batch) > max(2 * CHECKED_ROWS, family.rows_per_chunk(batch.toks))
        self.is_fast = is_large and allows_fast_pass(family, folded) and self._matches_model()
        self._may_split = False

    def _matches_model(self) -> bool:
        """Whether the fast pass gives the model's numbers on a spread of rows, of every length."""
        sites = [hook.at(layer.index) for layer in self.folded.layers for hook in CHECKED_HOOKS]
        sample = self.batch[self.batch.spread(CHECKED_ROWS)]
        for chunk in sample.chunks(self.family.rows_per_chunk):
            ours = self._fast(chunk.toks, sites)
            theirs = self.family.run(chunk.toks, sites)
            pairs = [(ours.activations[site], theirs.activations[site]) for site in sites]
            if not all(agree(self.family, *x) for x in [*pairs, (ours.logits, theirs.logits)]):
                return False
        return True

    def _fast(self, toks: Int[Tensor, "batch pos"], sites: Collection[Site]) -> Run:
        with flushing_denormals():
            return forward(self.folded, toks, sites)

    def __call__(self, toks: Int[Tensor, "batch pos"], sites: Collection[Site]) -> Run:
        if self.is_fast and not any(site.name in BY_NEURON for site in sites):
            run = self._fast(toks, sites)
            require_numbers(run.logits)
            return run
        if len(toks) < len(self.batch) and not self._may_split:
            require_rows_alike(self.family, toks)
            self._may_split = True
        return self.family.run(toks, sites)
