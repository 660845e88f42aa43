"""What a report says about a Transformer."""

from collections.abc import Iterator
from typing import cast

from jaxtyping import Int
from torch import Tensor

from interp.circuits.attribution import dla_by_path
from interp.circuits.ov import full_ov_circuits
from interp.circuits.qk import full_qk_circuits
from interp.explanations.roles import head_roles
from interp.graphs.merging import path_merging
from interp.models.transformer.family import TransformerFamily
from interp.patching.edges.patch import patch_edges
from interp.viz.explorers.attention import MOST_WEIGHTS, show_attention, weights_per_input
from interp.viz.reports.contents import Exhibit, Sections, Subject, inputs_without_task
from interp.viz.reports.search import example_question, sections_on_searching
from interp.viz.reports.sections import (
    ACCURACY,
    FAILURES,
    accuracy,
    describe_model,
    failures,
    sections_for_family,
)

MOST_ATTENTION_INPUTS = 8
MOST_PATHS = 30
STRONGEST_PATHS = 20
"""How many are shown, of a model that has more than `MOST_PATHS`."""
INPUTS_FOR_MEAN = 200
PATCHED_INPUTS = 100
MERGING_QUESTIONS = 48

inputs_without_task.register(TransformerFamily, TransformerFamily.probe_tokens)


@describe_model.register
def _description(family: TransformerFamily) -> str:
    cfg = family.model.cfg
    layers = "1 layer" if cfg.n_layers == 1 else f"{cfg.n_layers} layers"
    heads = "1 head" if cfg.n_heads == 1 else f"{cfg.n_heads} heads"
    return f"A Transformer of {layers}, {heads} and width {cfg.d_model}"


@sections_for_family.register
def _sections(family: TransformerFamily) -> Sections:
    needing_no_task: Sections = {
        "Attention": attention,
        "OV circuits": ov_circuits,
        "QK circuits": qk_circuits,
        "Attribution": attribution,
    }
    if family.task is None:
        return needing_no_task
    return {
        "Head roles": roles,
        ACCURACY: accuracy,
        **needing_no_task,
        "Patching": patching,
        FAILURES: failures,
    }


@sections_on_searching.register
def _search_sections(family: TransformerFamily) -> Sections:
    return {"Path merging": merging, "Attribution": attribution_of_the_answer}


def roles(subject: Subject) -> Iterator[Exhibit]:
    found = head_roles(subject.model, subject.task)
    yield Exhibit(
        found,
        "Each row is a head's measured role, for the tokens listed. The score is attention "
        "beyond chance, or logits for copying, suppressing and serving.",
    )
    yield Exhibit(
        found.plot(), "The scores behind the table, for every head and token. Blue is more."
    )


def attention(subject: Subject) -> Iterator[Exhibit]:
    weights = weights_per_input(_transformer(subject), length=subject.toks.shape[1])
    inputs_that_fit = MOST_WEIGHTS // max(1, weights)
    count = max(1, min(MOST_ATTENTION_INPUTS, inputs_that_fit))
    yield Exhibit(
        show_attention(subject.model, subject.toks[:count], subject.task),
        "Rows are queries and columns keys; click a head to zoom. Highlighted tokens are "
        "answers somewhere. Info-weighting fades the keys that would write little.",
    )


def ov_circuits(subject: Subject) -> Iterator[Exhibit]:
    circuits = full_ov_circuits(subject.model, _inputs_for_scales(subject), task=subject.task)
    yield Exhibit(
        circuits.plot(),
        "What a source token does to each output when a path's heads attend to it. A blue "
        "diagonal copies the token, and a red one suppresses it.",
    )
    yield Exhibit(
        circuits.scales.plot(),
        "The circuits divide by each norm's mean scale (dashed). The taller the range, the "
        "rougher a summary they are. Attribution uses the real scales.",
    )


def qk_circuits(subject: Subject) -> Iterator[Exhibit]:
    circuits = full_qk_circuits(subject.model, _inputs_for_scales(subject), task=subject.task)
    for features in ("tokens", "positions"):
        yield Exhibit(
            circuits.plot(features=features),
            f"The score between {features}, straight from the embeddings. A query "
            "prefers the bluest keys in its row.",
        )


def attribution(subject: Subject) -> Iterator[Exhibit]:
    by_path = dla_by_path(
        subject.model,
        subject.toks[:1],
        subtract_mean=subject.toks[:INPUTS_FOR_MEAN],
        top_k=_paths_to_keep(subject),
        task=subject.task,
    )
    yield Exhibit(
        by_path.plot(),
        "Each path's push on each output along one input, minus its mean push over other "
        "inputs. A column adds up to exactly that output's logit, minus its mean.",
    )


def patching(subject: Subject) -> Iterator[Exhibit]:
    clean = subject.toks[:PATCHED_INPUTS]
    corrupt = subject.toks[PATCHED_INPUTS : 2 * PATCHED_INPUTS]
    yield Exhibit(
        patch_edges(subject.model, clean, corrupt, task=subject.task).plot(),
        "One edge at a time carries what it would for another input. Red edges are needed; "
        "those from a head into a .k or a .v are K- and V-composition.",
    )


# On graph search


def merging(subject: Subject) -> Iterator[Exhibit]:
    found = path_merging(subject.model, subject.task, size=MERGING_QUESTIONS)
    yield Exhibit(
        found.plot(), f"{found.summary()} Dark cells are distances that a probe can read."
    )
    yield Exhibit(
        found.plot("attention"), "Merging shows as attention that moves to the right with depth."
    )
    yield Exhibit(
        found.plot("knockout"), "Red cells are attention that the model cannot do without."
    )


def attribution_of_the_answer(subject: Subject) -> Iterator[Exhibit]:
    question = example_question(subject)
    by_path = dla_by_path(
        subject.model,
        subject.family.encode(question),
        target=question.answers[0],
        position=-1,
        top_k=_paths_to_keep(subject),
        task=subject.task,
    )
    yield Exhibit(
        by_path.plot(), "The right answer's logit on the question above. The bars add up to it."
    )


def _transformer(subject: Subject) -> TransformerFamily:
    return cast(TransformerFamily, subject.family)  # Only it registers these sections.


def _inputs_for_scales(subject: Subject) -> Int[Tensor, "batch pos"] | None:
    """Those over which a circuit's norms are averaged. With no task, the tool chooses."""
    return None if subject.task is None else subject.toks


def _paths_to_keep(subject: Subject) -> int | None:
    """None for all. In each layer, a path goes through one of the heads or through none."""
    cfg = _transformer(subject).model.cfg
    paths = (cfg.n_heads + 1) ** cfg.n_layers
    return STRONGEST_PATHS if paths > MOST_PATHS else None
