"""Linear probes on a search model's states, scored on questions that they were not fitted to."""

from collections.abc import Callable

import pandas as pd
import torch
from jaxtyping import Bool, Float
from sklearn.metrics import r2_score, roc_auc_score
from torch import Tensor

from interp.errors import require_count
from interp.features.linear_probe import shuffled
from interp.graphs.questions import search_task_of
from interp.graphs.samples import (
    FEWEST_QUESTIONS,
    UNKNOWN,
    Labels,
    Questions,
    Samples,
    collect,
    guess_by_layer,
)
from interp.models.family import Family
from interp.results import Curves
from interp.tasks.search.oracle import FAR

FACTS = ("reaches-goal", "goal-distance", "reachable", "distance")
ABOUT_THE_GOAL = ("reaches-goal", "goal-distance")
"""The others are about any two vertices."""
DISTANCES = ("goal-distance", "distance")
"""The others are true or false."""
MEASURES: dict[str, Callable[[Tensor, Tensor], float]] = {"AUC": roc_auc_score, "R²": r2_score}


def probe_fact(family: Family, fact: str, size: int, seed: int) -> Curves:
    """The work of `interp.probe` for a fact about vertices: AUC if it is true or false, else R².

    A pair model is read at the pair (current, v) for a fact about v and the goal, and otherwise at
    (u, v). A Transformer is read at each token that names a vertex.
    """
    task = search_task_of(family)
    require_count("size", size, least=FEWEST_QUESTIONS)

    training_toks, held_out_toks = task.sample(2 * size, seed).toks.split(size)
    training, given = _labelled(family, training_toks, fact)
    held_out, truth = _labelled(family, held_out_toks, fact)
    generator = torch.Generator().manual_seed(seed)
    given_shuffled = shuffled(given, training.known, generator)
    truth_shuffled = shuffled(truth, held_out.known, generator)
    guesses, guesses_shuffled = guess_by_layer(training, [given, given_shuffled], held_out)

    measure = "R²" if fact in DISTANCES else "AUC"
    curves = {
        "held out": _scores(measure, truth, guesses, held_out.known),
        "shuffled labels": _scores(measure, truth_shuffled, guesses_shuffled, held_out.known),
    }
    rows = []
    for name, scores in curves.items():
        for layers, value in enumerate(scores):
            rows.append({"probe": name, "layers": layers, measure: value})
    title = f"Linear probe for {fact}"
    return Curves(title, pd.DataFrame(rows), x="layers", y=measure, series="probe")


def _labelled(family: Family, toks: Questions, fact: str) -> tuple[Samples, Labels]:
    """The states in which to look for a fact, and the fact itself for each."""
    samples = collect(family, toks, fact in ABOUT_THE_GOAL)
    has_path = samples.distances < FAR
    if fact not in DISTANCES:
        return samples, has_path
    distances = samples.distances.where(has_path, UNKNOWN)
    return Samples(samples.states, distances), distances


def _scores(
    measure: str,
    truth: Labels,
    guesses: Float[Tensor, "layers sample variable"],
    known: Bool[Tensor, "sample variable"],
) -> list[float]:
    """How good the guesses are after each number of layers, over all variables together."""
    return [MEASURES[measure](truth[known], guess[known]) for guess in guesses]
