"""`head_roles`: what each head does, as statements that carry their evidence."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.copying import own_logits
from interp.circuits.ov import full_ov_circuits
from interp.circuits.paths import require_heads
from interp.errors import UnsupportedError
from interp.explanations.habits import HABITS, habit_scores
from interp.explanations.knockouts import Knockout, knock_out
from interp.models.family import Model, TaskChoice
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folding import fold
from interp.models.transformer.trust import Runner
from interp.nodes import Node
from interp.results import Axes, Figure, Labelled, Result, find_label
from interp.tasks.base import Task
from interp.tasks.batch import Batch

EXCESS = 0.1
"""A habit takes at least this share of the attention that chance would put elsewhere."""
OF_HEAD = 0.4
OF_MODEL = 0.15
"""Copying or suppressing moves a logit by these shares of the head's and the model's largest."""
FELT = 0.01
"""A circuit weaker than this share of the model's strongest serves no token."""
SHOWN_ROLES = 40


class Role(NamedTuple):
    """One statement: this head has this role for these tokens."""

    head: str
    role: str
    tokens: tuple[str, ...]
    score: float
    """For a habit, the excess attention. Otherwise the change in the token's own logit."""
    ablated: float
    """The change in accuracy when the head is replaced by its mean.

    For a habit, the head is replaced where these tokens are the query. Otherwise it is replaced
    everywhere, and accuracy is taken where these tokens are the answer.
    """


@dataclass(frozen=True, repr=False, eq=False)
class HeadRoles(Result):
    """What each head does. `roles["1.0"]` lists one head's statements.

    >>> import interp
    >>> roles = head_roles(interp.load_model("first-unique"), size=50)
    >>> "duplicate-token" in [statement.role for statement in roles["0.2"]]
    True

    Attributes:
        statements: Each role that a head has, with its tokens, score and effect of ablation.
        scores: `[role, head, token]`, for every combination.
    """

    statements: tuple[Role, ...]
    scores: Labelled

    def __getitem__(self, head: str) -> list[Role]:
        heads = self.scores.axes["head"]
        label = heads[find_label("head", head, heads)]
        return [statement for statement in self.statements if statement.head == label]

    def plot(self) -> Figure:
        """A heatmap of the scores, heads against tokens, for each role."""
        return self._figure()

    def tokens(self, role: str) -> dict[str, tuple[str, ...]]:
        """The heads that have a role, each with the tokens that it has it for."""
        find_label("role", role, self.scores.axes["role"])
        return {x.head: x.tokens for x in self.statements if x.role == role}

    def summary(self) -> str:
        return "Head roles. Ablated is the change in accuracy, for those tokens, without the head."

    def to_frame(self) -> pd.DataFrame:
        rows = [x._asdict() | {"tokens": " ".join(x.tokens)} for x in self.statements]
        return pd.DataFrame(rows, columns=list(Role._fields))

    def preview(self) -> pd.DataFrame:
        return self.to_frame().head(SHOWN_ROLES)

    def measures(self) -> dict[str, float]:
        """For each habit, the mean over tokens of the best head's score."""
        best = {habit: self.scores[habit].nan_to_num(-torch.inf).amax(0) for habit in HABITS}
        return {habit: float(x[x.isfinite()].mean()) for habit, x in best.items()}


class _Evidence(NamedTuple):
    """For one role."""

    score: Float[Tensor, "head token"]
    holds: Bool[Tensor, "head token"]


class _Claim(NamedTuple):
    """A statement that has yet to be tested by ablation."""

    head: Node
    role: str
    tokens: tuple[int, ...]
    score: float


def head_roles(
    model: Model, task: TaskChoice = None, *, size: int = 1000, seed: int = 42
) -> HeadRoles:
    """Get a first idea of what each head does, token by token.

    Four roles are habits of attention. `copying` and `suppressing` come from the diagonal of the
    head's OV circuit. A head `serves` a token if that token's strongest OV circuit, of one head or
    two, ends in it.

    >>> import interp
    >>> roles = head_roles(interp.load_model("first-unique"), size=200)
    >>> "".join(sorted(token for some in roles.tokens("serves").values() for token in some))
    'abcdefghij'

    Args:
        model: A Transformer.
        task: Gives the inputs and their answers. Default: the model's own.
        size: How many inputs to measure on.
        seed: The same seed draws the same inputs.

    Returns:
        The statements, each with the change in accuracy when its head is ablated, and all scores.
    """
    family = TransformerFamily.of(model, task)
    task = family.require_task()
    folded = fold(family, task.seq_len)
    require_heads(folded)
    toks = task.sample(size, seed).toks.to(family.device)

    habits = habit_scores(Runner(family, folded, Batch.of(toks)), task, toks)
    evidence = {habit: _Evidence(score, score >= EXCESS) for habit, score in habits.items()}
    evidence |= _from_ov_circuits(model, task, toks)
    statements = _tested(family, task, toks, _claims(folded.heads(), evidence))

    heads = [str(head) for head in folded.heads()]
    axes: Axes = {"role": list(evidence), "head": heads, "token": task.vocab}
    scores = torch.stack([each.score for each in evidence.values()])
    return HeadRoles(statements, Labelled("Role", scores, axes))


def _from_ov_circuits(
    model: Model, task: Task, toks: Int[Tensor, "batch pos"]
) -> dict[str, _Evidence]:
    """There is none unless the outputs are the tokens, and the model has OV circuits."""
    if list(task.outputs) != list(task.vocab):
        return {}
    try:
        own, strongest = own_logits(full_ov_circuits(model, toks, task=task))
    except UnsupportedError:
        return {}
    occurs = torch.isin(torch.arange(len(task.vocab)), toks[:, len(task.prefix) :].cpu().unique())
    size = own.abs().where(occurs, 0)
    needed = (OF_HEAD * size.amax(1, keepdim=True)).maximum(OF_MODEL * size.max())
    is_strong = occurs & (size >= needed)
    is_felt = occurs & (strongest > FELT * strongest.where(occurs, 0).max())
    return {
        "copying": _Evidence(own, is_strong & (own > 0)),
        "suppressing": _Evidence(own, is_strong & (own < 0)),
        "serves": _Evidence(strongest, is_felt & (strongest == strongest.amax(0))),
    }


def _claims(heads: list[Node], evidence: dict[str, _Evidence]) -> list[_Claim]:
    claims = []
    for row, head in enumerate(heads):
        for role, (score, holds) in evidence.items():
            if tokens := holds[row].nonzero()[:, 0].tolist():
                claims.append(_Claim(head, role, tuple(tokens), float(score[row, tokens].mean())))
    return claims


def _tested(
    family: TransformerFamily, task: Task, toks: Int[Tensor, "batch pos"], claims: list[_Claim]
) -> tuple[Role, ...]:
    """Each claim with its `ablated`, which `Role` describes."""
    if not claims:
        return ()
    every_token = tuple(range(len(task.vocab)))
    knockouts = [Knockout(x.head, x.tokens if x.role in HABITS else every_token) for x in claims]
    changes = knock_out(family, task, toks, knockouts)
    statements = []
    for claim, knockout in zip(claims, knockouts, strict=True):
        if claim.role in HABITS:
            ablated = changes.overall(knockout)
        else:
            ablated = changes.where_answer_is(knockout, list(claim.tokens))
        words = tuple(task.vocab[token] for token in claim.tokens)
        statements.append(Role(str(claim.head), claim.role, words, claim.score, ablated))
    return tuple(statements)
