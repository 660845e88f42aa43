"""Why a propagator fails on combs, put to the test.

A comb has a tooth pointing into each vertex of the true chain. A backward walk meets two open
gates there, and the row cap halves each. The alternative is that walks which enter the teeth do
the harm. Closing the teeth before the cap removes both; closing them after it keeps the halving.
"""

from collections.abc import Sequence

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.evaluation import with_interval
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.hooks import overwrite
from interp.models.pair.sites import PairHook
from interp.models.pair.start import find_slots
from interp.models.scoring import score
from interp.results import Curves
from interp.sites import Site
from interp.tasks.search.oracle import FAR, distance_matrix
from interp.tasks.search.task import SearchTask

INTERVENTIONS = {
    "as trained": None,
    "teeth closed before the cap": PairHook.RAW_GATES.at(0),
    "teeth closed after the cap": PairHook.GATES.at(0),
}
"""Where each one closes the gates into the teeth."""
VERTICES_PER_STEP = 3
"""One on the true chain, one on the false chain, and a tooth."""


def comb_experiment(
    model: Model,
    lookaheads: Sequence[int] = (4, 8, 16, 24, 32, 40),
    *,
    task: TaskChoice = None,
    size: int = 20,
    seed: int = 0,
) -> Curves:
    """Test why a propagator fails on combs, by closing the gates into their teeth in two ways.

    >>> import interp
    >>> curves = comb_experiment(interp.load_model("propagator"), [32], size=4)
    >>> curves["teeth closed before the cap"].tolist()
    [1.0]

    Args:
        model: A propagator.
        lookaheads: The lengths of the combs.
        task: A search task that the model must fit. Each comb has a size of its own all the same.
        size: How many combs of each length, under different names and orders of edges.
        seed: The same seed draws the same combs.

    Returns:
        Accuracy by lookahead: "as trained", with the "teeth closed before the cap", and with the
        "teeth closed after the cap".
    """
    family = family_of(model, task)
    if str(PairHook.GATES.at(0)) not in family.hooks.points:
        raise UnsupportedError(
            "This experiment closes a propagator's gates, and the model has none."
        )
    rows = []
    for lookahead in lookaheads:
        combs = SearchTask(VERTICES_PER_STEP * lookahead + 1, "comb", lookahead)
        toks = combs.sample(size, seed).toks.to(family.device)
        for name, site in INTERVENTIONS.items():
            right = _right_with_teeth_closed(family, combs, toks, site)
            rows.append({"gates": name, "lookahead": lookahead, **with_interval(right)})
    frame = pd.DataFrame(rows)
    return Curves("Accuracy on combs", frame, x="lookahead", y="accuracy", series="gates")


def _right_with_teeth_closed(
    family: Family, combs: SearchTask, toks: Int[Tensor, "batch pos"], site: Site | None
) -> Bool[Tensor, " batch"]:
    right = []
    for chunk in toks.split(family.rows_per_chunk(toks)):
        into_teeth = rearrange(_teeth(chunk), "batch v -> batch 1 v 1")
        edits = {} if site is None else {site: overwrite(into_teeth)}
        with family.hooks.editing(edits):
            right.append(score(family, combs, chunk).right)
    return torch.cat(right)


def _teeth(toks: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch slot"]:
    """The vertices that cannot be reached from the current one."""
    current = toks[:, -1]
    from_current = distance_matrix(toks)[torch.arange(len(toks)), current]  # [batch, name]
    return (from_current == FAR).gather(1, find_slots(toks).names)
