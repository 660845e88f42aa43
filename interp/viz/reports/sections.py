"""What a report says about each kind of model. Each section yields (exhibit, how to read it)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from interp.adversarial.explanation import explain_failure
from interp.adversarial.search import find_adversarial
from interp.adversarial.shrinking import shrink
from interp.adversarial.verification import verify_if_possible
from interp.circuits.attribution import dla_by_path
from interp.circuits.ov import full_ov_circuits
from interp.circuits.qk import full_qk_circuits
from interp.explanations.roles import head_roles
from interp.graphs.combs import comb_experiment
from interp.graphs.depth import depth_readout, logit_by_layer
from interp.graphs.laws import accuracy_by_depth
from interp.graphs.merging import path_merging
from interp.graphs.probes import probe
from interp.graphs.routes import drive
from interp.graphs.walks import walk_attribution
from interp.graphs.witnesses import witness_tree
from interp.legacy.running import probe_tokens
from interp.models.evaluation import evaluate
from interp.models.pair.model import PairModel
from interp.models.predicting import predictions
from interp.models.transformer.versions import Model
from interp.patching.edges import patch_edges
from interp.tasks.base import Task
from interp.tasks.search.question import Question
from interp.tasks.search.task import SearchTask
from interp.viz.explorers.attention import MOST_WEIGHTS, show_attention
from interp.viz.figures.graph_map import plot_graph

Exhibits = Iterator[tuple[Any, str]]
VERIFIED_INPUTS = 100_000


@dataclass
class Subject:
    model: Model
    task: Task | None

    def sections(self) -> dict[str, Callable[[], Exhibits]]:
        if isinstance(self.task, SearchTask):
            inside = {"Path merging": self.merging, "Attribution": self.attribution}
            if isinstance(self.model, PairModel):
                is_walker = self.model.cfg.join == "propagator"
                inside = {"Walks": self.walks} if is_walker else {"Depth": self.depth}
            first = {"Accuracy": self.accuracy, "One question": self.route}
            return first | inside | {"Probes": self.probes, "Where it breaks": self.failures}
        weights = {"Attention": self.attention, "OV circuits": self.ov, "QK circuits": self.qk}
        weights["Attribution"] = self.attribution
        if self.task is None:
            return weights
        first = {"Head roles": self.roles, "Accuracy": self.accuracy}
        return first | weights | {"Patching": self.edges, "Where it breaks": self.failures}

    @cached_property
    def toks(self) -> Tensor:
        return probe_tokens(self.model) if self.task is None else self.task.sample(1000, 42).toks

    @cached_property
    def question(self) -> Question:
        task: Any = self.task
        return task.test_set(min(8, task.test_set(1).possible_lookaheads[-1])).question()

    def roles(self) -> Exhibits:
        roles = head_roles(self.model, self.task)
        yield (
            roles,
            (
                "Each row is a head's measured role, for the tokens listed. The score is attention "
                "beyond chance, or logits for copying, suppressing and serving."
            ),
        )
        yield roles.plot(), "The scores behind the table, for every head and token. Blue is more."

    def accuracy(self) -> Exhibits:
        is_search = isinstance(self.task, SearchTask)
        result = evaluate(self.model, self.task, size=300 if is_search else 1000)
        yield result.plot(), f"{result.summary()} Each point is the share right in one group."
        if not is_search:
            yield (
                predictions(self.model, self.toks[:1], self.task).plot(),
                ("One input, left to right. The model is right where the dark cell is ringed."),
            )

    def attention(self) -> Exhibits:
        each = self.model.cfg.n_layers * self.model.cfg.n_heads * self.toks.shape[1] ** 2
        yield (
            show_attention(
                self.model, self.toks[: max(1, min(8, MOST_WEIGHTS // max(1, each)))], self.task
            ),
            (
                "Rows are queries and columns keys; click a head to zoom. Highlighted tokens are "
                "answers somewhere. Info-weighting fades the keys that would write little."
            ),
        )

    def ov(self) -> Exhibits:
        circuits = full_ov_circuits(self.model, self.task and self.toks)
        yield (
            circuits.plot(),
            (
                "What a source token does to each output when a path's heads attend to it. A blue "
                "diagonal copies the token, and a red one suppresses it."
            ),
        )
        yield (
            circuits.scales.plot(),
            (
                "The circuits divide by each norm's mean scale (dashed). The taller the range, the "
                "rougher a summary they are. Attribution uses the real scales."
            ),
        )

    def qk(self) -> Exhibits:
        circuits = full_qk_circuits(self.model, self.task and self.toks)
        for features in ("tokens", "positions"):
            yield (
                circuits.plot(features=features),
                (
                    f"The score between {features}, straight from the embeddings. A query "
                    "prefers the bluest keys in its row."
                ),
            )

    def attribution(self) -> Exhibits:
        deep = (self.model.cfg.n_heads + 1) ** self.model.cfg.n_layers > 30
        options: dict[str, Any] = {"top_k": 20 if deep else None}
        if isinstance(self.task, SearchTask):
            toks = self.task.encode(self.question)
            dla = dla_by_path(
                self.model, toks, target=self.question.answers[0], position=-1, **options
            )
            yield (
                dla.plot(),
                "The right answer's logit on the question above. The bars add up to it.",
            )
            return
        dla = dla_by_path(self.model, self.toks[:1], subtract_mean=self.toks[:200], **options)
        yield (
            dla.plot(),
            (
                "Each path's push on each output along one input, less its mean push over other "
                "inputs. A column adds up to exactly that output's logit, less its mean."
            ),
        )

    def edges(self) -> Exhibits:
        yield (
            patch_edges(self.model, self.toks[:100], self.toks[100:200], task=self.task).plot(),
            (
                "One edge at a time carries what it would for another input. Red edges are needed; "
                "those from a head into a .k or a .v are K- and V-composition."
            ),
        )

    def route(self) -> Exhibits:
        yield (
            drive(self.model, self.question).plot(),
            ("The orange line is the model's route when it is asked afresh at each vertex."),
        )

    def walks(self) -> Exhibits:
        walks = walk_attribution(self.model, self.question)
        yield (
            walks.plot(),
            "Darker vertices collect more walks. The orange line is the heaviest walk.",
        )
        yield (
            walks.plot("gates"),
            "A channel that searches backward opens its gates on reversed edges.",
        )
        yield (
            walks.plot("lengths"),
            "The right child first peaks at its distance from the goal. Later peaks are loops.",
        )
        yield walks.gate_effects, "The gates whose closing costs the right answer most, exactly."
        yield (
            comb_experiment(self.model, size=10).plot(),
            (
                "Combs have a tooth on each vertex of the route. If closing the teeth helps only "
                "before the row cap, the cap's halving is the cause of any failure."
            ),
        )

    def depth(self) -> Exhibits:
        rival = next(v for v in self.question.children if v not in self.question.answers)
        yield (
            accuracy_by_depth(self.model, self.task, size=10).plot(),
            ("How often the model's own read-out is right if it stops after so many layers."),
        )
        yield depth_readout(self.model, self.question).plot(), "The same, on the question above."
        yield (
            logit_by_layer(self.model, self.question, versus=rival).plot(),
            "The bars add up to the right child's lead over a wrong one.",
        )
        yield (
            witness_tree(self.model, self.question).plot(),
            ("Read down from the answer: each pair is explained by two pairs of an earlier layer."),
        )

    def merging(self) -> Exhibits:
        merging = path_merging(self.model, self.task, size=48)
        yield merging.plot(), f"{merging.summary()} Dark cells are distances that a probe can read."
        yield (
            merging.plot("attention"),
            "Merging shows as attention that moves to the right with depth.",
        )
        yield merging.plot("knockout"), "Red cells are attention that the model cannot do without."

    def probes(self) -> Exhibits:
        yield (
            probe(self.model, "reaches-goal", self.task, size=80).plot(),
            (
                "An AUC of 1 means that a linear map reads from the state whether a vertex reaches "
                "the goal. The control was fitted to shuffled labels."
            ),
        )

    def failures(self) -> Exhibits:
        task: Any = self.task
        found = find_adversarial(self.model, task, budget=10_000 if task.alphabet else 1_500)
        yield (
            found,
            "Failures found by search, by kind. Counts follow the search, and are not rates.",
        )
        proof = verify_if_possible(self.model, task, task.longest_within(VERIFIED_INPUTS))
        if proof is not None:
            yield proof.plot(), f"{proof.summary()} These counts are exact."
        if found:
            small = shrink(self.model, task, found[0])
            if isinstance(task, SearchTask):
                yield (
                    plot_graph(small.toks, answer=int(small.predicted)),
                    "The worst failure, shrunk.",
                )
            why = explain_failure(self.model, task, small)
            yield why.plot(), f"The worst failure, shrunk. {why.summary()}. The top rows tipped it."
