"""Why a propagator fails on combs, put to the test.

A comb has a tooth pointing into each vertex of the true chain. A backward walk meets two open
gates there, and the row cap halves each. The alternative is that walks which enter the teeth do
the harm. Closing the teeth before the cap removes both; closing them after it keeps the halving.
"""

from collections.abc import Sequence

import pandas as pd
import torch

from interp.errors import UnsupportedError
from interp.legacy.evaluation import with_interval
from interp.legacy.hooks import editing, overwrite
from interp.legacy.inputs import as_tokens
from interp.legacy.records import require_model
from interp.legacy.running import rows_per_chunk
from interp.legacy.scoring import score
from interp.models.pair.start import find_slots
from interp.models.transformer.versions import Model
from interp.results import Curves
from interp.tasks.search.oracle import FAR, distance_matrix
from interp.tasks.search.task import SearchTask

INTERVENTIONS = {
    "as trained": None,
    "teeth closed before the cap": "blocks.0.hook_raw_gates",
    "teeth closed after the cap": "blocks.0.hook_gates",
}


def comb_experiment(
    model: Model,
    lookaheads: Sequence[int] = (4, 8, 16, 24, 32, 40),
    *,
    size: int = 20,
    seed: int = 0,
) -> Curves:
    """Accuracy on combs as they are, and with the gates into their teeth closed in two ways."""
    require_model(model)
    if "blocks.0.hook_gates" not in model.hook_dict:
        raise UnsupportedError(
            "This experiment closes a propagator's gates, and the model has none."
        )
    rows = []
    for lookahead in lookaheads:
        task = SearchTask(3 * lookahead + 1, "comb", lookahead)
        toks = as_tokens(model, task.sample(size, seed))
        for name, hook in INTERVENTIONS.items():
            right = []
            for chunk in toks.split(rows_per_chunk(model, toks)):
                from_start = distance_matrix(chunk)[torch.arange(len(chunk)), chunk[:, -1]]
                teeth = (from_start == FAR).gather(1, find_slots(chunk).names)[:, None, :, None]
                close = overwrite(teeth)
                with editing(model, {hook: close} if hook else {}):
                    right.append(score(model, task, chunk).right)
            rows.append({"gates": name, "lookahead": lookahead} | with_interval(torch.cat(right)))
    return Curves("Accuracy on combs", pd.DataFrame(rows), "lookahead", "accuracy", "gates")
