"""`head_roles`: what each head does, as statements that carry their evidence."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.circuits.attention import attention_patterns, queries_that_matter, visible_keys
from interp.circuits.copying import own_logits
from interp.circuits.folded import Folded, fold
from interp.circuits.paths import Node, heads_of
from interp.circuits.readout import Readout
from interp.errors import UnsupportedError
from interp.legacy.hooks import overwrite
from interp.legacy.inputs import as_tokens
from interp.legacy.records import task_for
from interp.legacy.running import at_answers, inspecting, rows_per_chunk
from interp.legacy.scoring import answer_margin
from interp.models.transformer.versions import Model
from interp.patching.replacements import mean_activations
from interp.patching.rerun import Rerun, view_for
from interp.results import Labelled, Result, find_label
from interp.tasks.base import Answers, Task
from interp.tasks.batch import Batch

HABITS = ("duplicate-token", "previous-token", "early-token", "self-attending")
EXCESS = 0.1
"""A habit takes at least this share of the attention that chance would put elsewhere."""
OF_HEAD, OF_MODEL = 0.4, 0.15
"""Copying or suppressing moves a logit by these shares of the head's and the model's largest."""
FELT = 0.01
"""A circuit weaker than this share of the model's strongest serves no token."""
USUAL_FROM = 200
"""The inputs that a head's usual attention at each pair of positions is a mean over."""


class Role(NamedTuple):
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
    statements: tuple[Role, ...]
    scores: Labelled
    """`[role, head, token]`, for every combination."""

    def __getitem__(self, head: str) -> list[Role]:
        heads = self.scores.axes["head"]
        return [x for x in self.statements if x.head == heads[find_label("head", head, heads)]]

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
        return self.to_frame().head(40)

    def measures(self) -> dict[str, float]:
        """For each habit, the mean over tokens of the best head's score."""
        best = {habit: self.scores[habit].nan_to_num(-torch.inf).amax(0) for habit in HABITS}
        return {habit: float(x[x.isfinite()].mean()) for habit, x in best.items()}


def head_roles(
    model: Model, task: Task | str | None = None, *, size: int = 1000, seed: int = 42
) -> HeadRoles:
    """Measure each head's attention habits and its effect on the logits, token by token.

    >>> import interp
    >>> roles = head_roles(interp.load_model("first-unique"), size=200)
    >>> "".join(sorted(token for some in roles.tokens("serves").values() for token in some))
    'abcdefghij'

    `copying` and `suppressing` come from the diagonal of the head's OV circuit. A token is served
    by the head in which its strongest OV circuit, of one head or two, ends.
    """
    task = task_for(model, task)
    folded, toks = fold(model, task.seq_len), as_tokens(model, task.sample(size, seed))
    heads, scores = heads_of(folded), _habits(model, folded, task, toks)
    holds = {habit: score >= EXCESS for habit, score in scores.items()}
    if (through_ov := _through_ov(model, task, heads, toks)) is not None:
        own, strongest = through_ov
        free = torch.isin(torch.arange(len(task.vocab)), toks[:, len(task.prefix) :].cpu().unique())
        largest = (own * free).abs().amax(1, keepdim=True)
        strong = free & (own.abs() >= (OF_HEAD * largest).maximum(OF_MODEL * largest.max()))
        scores |= {"copying": own, "suppressing": own, "serves": strongest}
        holds |= {"copying": strong & (own > 0), "suppressing": strong & (own < 0)}
        is_felt = strongest > FELT * (strongest * free).max()
        holds["serves"] = free & is_felt & (strongest == strongest.amax(0))
    held = [(i, role, x[i]) for i in range(len(heads)) for role, x in holds.items() if x[i].any()]
    ablations = [(heads[i], chosen | (role not in HABITS)) for i, role, chosen in held]
    statements = []
    for (index, role, chosen), (change, count) in zip(
        held, _ablated(model, task, toks, ablations), strict=True
    ):
        effect = (
            change[-1] / count[-1]
            if role in HABITS
            else change[:-1][chosen].sum() / count[:-1][chosen].sum()
        )
        tokens = tuple(task.vocab[token] for token in chosen.nonzero()[:, 0].tolist())
        score = float(scores[role][index, chosen].mean())
        statements.append(Role(str(heads[index]), role, tokens, score, float(effect)))
    axes: dict[str, Any] = {"role": list(scores), "head": [*map(str, heads)], "token": task.vocab}
    return HeadRoles(tuple(statements), Labelled("Role", torch.stack([*scores.values()]), axes))


def _z(head: Node) -> str:
    return f"blocks.{head.layer}.attn.hook_z"


def _habits(
    model: Model, folded: Folded, task: Task, toks: Int[Tensor, "batch pos"]
) -> dict[str, Float[Tensor, "head token"]]:
    """(attention − chance) / (1 − chance), where there is both such a key and another.

    Chance is an even spread. For duplicates it is at least what the head's usual attention at those
    positions would give them, so that a head which only follows positions scores 0.
    """
    totals = torch.zeros(len(HABITS), 4, len(heads_of(folded)), len(task.vocab), device=toks.device)
    usual = _usual_attention(model, toks[:USUAL_FROM])
    for chunk in toks.split(rows_per_chunk(model, toks)):
        patterns = attention_patterns(model, Batch.of(chunk)).values.float()
        kinds = _kinds_of_key(chunk, len(task.prefix), folded.causal)
        for layer, visible in enumerate(visible_keys(model, folded, chunk)):
            heads = slice(layer * folded.n_heads, (layer + 1) * folded.n_heads)
            seen = visible.transpose(0, 1)
            matters = queries_that_matter(folded, task, chunk, layer)
            for kind, total in zip(kinds, totals, strict=True):
                even = (kind & seen).sum(-1) / seen.sum(-1)
                mass, positional = ((x[heads] * kind).sum(-1) for x in (patterns, usual))
                parts = torch.broadcast_tensors(mass, even, positional, torch.ones_like(even))
                counted = torch.stack(parts).where(matters & (even > 0) & (even < 1), 0)
                total[:, heads].index_add_(2, chunk.flatten(), counted.flatten(2))
    scores = {}
    for habit, (mass, even, positional, count) in zip(HABITS, totals.cpu(), strict=True):
        chance = even.maximum(positional) if habit == "duplicate-token" else even
        # A head whose usual positions always hold duplicates leaves nothing to gain.
        scores[habit] = (mass - chance) / (count - chance).maximum(0.01 * count)
    return scores


def _usual_attention(
    model: Model, toks: Int[Tensor, "batch pos"]
) -> Float[Tensor, "head 1 pos pos"]:
    total = torch.zeros(())
    for chunk in toks.split(rows_per_chunk(model, toks)):
        patterns = attention_patterns(model, Batch.of(chunk)).values.float()
        total = total + patterns.sum(1, keepdim=True)
    return total / len(toks)


def _kinds_of_key(toks: Int[Tensor, "batch pos"], skip: int, causal: bool) -> list[Tensor]:
    """For each habit, the keys that each query would attend to, as [batch, query, key] or less."""
    key = torch.arange(toks.shape[1], device=toks.device)
    query, same = key[:, None], toks[:, :, None] == toks[:, None, :]
    in_first_third = (key >= skip) & (key - skip < (query - skip) // 3) & causal
    # A previous token that equals the query would also be found by a duplicate-token head.
    return [same & (key != query), (key == query - 1) & ~same, in_first_third & ~same, key == query]


def _through_ov(
    model: Model, task: Task, heads: list[Node], toks: Tensor
) -> tuple[Tensor, Tensor] | None:
    """`own_logits`, if the outputs are the tokens and the model has OV circuits."""
    try:
        return own_logits(model, heads, toks) if list(task.outputs) == list(task.vocab) else None
    except UnsupportedError:
        return None


def _ablated(
    model: Model, task: Task, toks: Tensor, ablations: list[tuple[Node, Bool[Tensor, " token"]]]
) -> list[tuple[Tensor, Tensor]]:
    """For each head and set of query tokens: the change in right answers, and out of how many.

    Both are counted for each output that is a right answer, and lastly for all answers.
    """
    if not ablations:
        return []
    names = sorted({_z(head) for head, _ in ablations})
    means = mean_activations(model, Batch.of(toks), names)
    view, units = view_for(model, toks.shape[1], names), torch.arange(model.cfg.n_heads)
    keys = [(head, tuple(queries.tolist())) for head, queries in ablations]
    changes, count = dict.fromkeys(keys, torch.zeros(())), torch.zeros(())
    with inspecting(model):
        for chunk in toks.split(rows_per_chunk(model, toks)):
            run, answers = (
                Rerun(model, view, chunk, Readout(None, None, ()), names),
                task.answers(chunk.cpu()),
            )
            groups = F.pad(answers.valid, (0, 1), value=True).float()
            before, count = _right(run.logits, answers), count + groups.sum(0)
            for head, queries in changes:
                where = torch.tensor(queries)[chunk.cpu()][..., None] & (units == head.unit)
                after = run(
                    {
                        _z(head): overwrite(
                            where[..., None].to(chunk.device), means[_z(head)].to(run.logits)
                        )
                    }
                )
                changes[head, queries] = (
                    changes[head, queries] + (_right(after, answers) - before) @ groups
                )
    return [(changes[key], count) for key in keys]


def _right(logits: Float[Tensor, "1 batch pos out"], answers: Answers) -> Float[Tensor, " answer"]:
    return (answer_margin(at_answers(logits[0].cpu(), answers), answers.valid) > 0).float()
