"""`complete`: the model writes its own answer, one likeliest token after another.

Elsewhere each token of an answer is asked for after the right ones, which is *teacher forcing*. The
two agree up to a first mistake. After it, only this shows what the model would really write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.precision import widened
from interp.models.scoring import Scores, by_length, rows_of_logits, task_inputs
from interp.results import Figure, Result
from interp.tasks.inputs import Inputs
from interp.tasks.prompts import PromptTask, require_prompts

SHOWN_ROWS = 12


def greedy_logits(
    run: Callable[[Tensor], Tensor], task: PromptTask, prompts: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch answer out"]:
    """Those of each token of the answer, after the model's own earlier ones.

    `run` gives the logits of any inputs, on the CPU. Where a token of the answer is not scored, as
    padding may not be, the task's own is written.
    """
    if task.answer_length > 1 and not task.has_one_completion:
        raise UnsupportedError(
            f"{task.name} has its own `answers` or `label`, which do not say what is right after a "
            "token that the model chose. So it cannot judge a greedy completion."
        )
    toks = prompts.cpu()
    answer = task.answer_to(toks)
    is_scored = task.scored_tokens(task.followed_by(toks, answer))
    steps: list[Tensor] = []
    for previous in range(-1, task.answer_length - 1):
        if steps:
            written = steps[-1].argmax(-1).where(is_scored[:, previous], answer[:, previous])
            toks = torch.cat([toks, task.token_of_output[written, None]], dim=1)
        steps.append(run(toks)[:, -1])
    return widened(torch.stack(steps, dim=1))


def logits_in_chunks(
    family: Family, toks: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch answering out"]:
    """The model's own, on the CPU."""
    chunks = toks.to(family.device).split(family.rows_per_chunk(toks))
    return torch.cat([family.run(chunk).logits.cpu() for chunk in chunks])


def _scores(task: PromptTask, toks: Tensor, logits: Float[Tensor, "batch answer out"]) -> Scores:
    answers = task.answers(toks)
    return Scores.of(answers, logits[answers.rows, answers.positions - task.answer_positions.start])


def score_greedily(family: Family, task: PromptTask, toks: Int[Tensor, "batch pos"]) -> Scores:
    """As `score`, with each token of an answer following the model's own."""
    step = rows_of_logits(task, toks)
    parts = []
    for first in range(0, len(toks), step):
        chunk = toks[first : first + step]
        scores = _scores(
            task,
            chunk,
            greedy_logits(partial(logits_in_chunks, family), task, task.prompts_of(chunk)),
        )
        parts.append(scores._replace(rows=scores.rows + first))
    return Scores.joined(parts)


@dataclass(frozen=True, repr=False, eq=False)
class Completions(Result):
    """What a model wrote after each prompt. `result[0]` is the first completion, as text.

    >>> import interp
    >>> complete(interp.load_model("addition"), "2764+1504=")[0]
    '4268'

    Attributes:
        ids: The outputs that it chose, `[batch, token]`.
        right: Which of those are the task's. A tie with a wrong one is not right.
        texts: Each `prompt`, its right `answer` and the model's `completion`.
    """

    ids: Int[Tensor, "batch answer"]
    right: Tensor
    texts: pd.DataFrame

    def __getitem__(self, row: int) -> str:
        return self.texts["completion"].iloc[row]

    def plot(self) -> Figure:
        """Bars of how often each token of the answer is right."""
        return self._figure()

    def summary(self) -> str:
        return f"{int(self.right.all(1).sum()):,} of {len(self.ids):,} completions are right."

    def to_frame(self) -> pd.DataFrame:
        return self.texts.assign(right=self.right.all(1).numpy())

    def preview(self) -> pd.DataFrame:
        """The wrong ones come first."""
        return self.to_frame().sort_values("right", kind="stable").head(SHOWN_ROWS)

    def measures(self) -> dict[str, float]:
        return {"completions right": float(self.right.all(1).double().mean())}


def complete(model: Model, toks: Inputs, *, task: TaskChoice = None) -> Completions:
    """Let a model write its own answer to each prompt, by always taking the likeliest token.

    >>> import interp
    >>> complete(interp.load_model("addition"), ["2764+1504=", "0123+4567="])
    2 of 2 completions are right.
        prompt answer completion  right
    2764+1504=   4268       4268   True
    0123+4567=   4690       4690   True

    Args:
        model: Any model.
        toks: Prompts, or whole inputs, whose answers are then left out.
        task: A `PromptTask`. Default: the model's own.

    Returns:
        Each completion beside the right answer.
    """
    family = family_of(model, task)
    asked = require_prompts(family.require_task(), "complete")
    (inputs,) = by_length(family, task_inputs(family, asked, toks))
    ids = []
    right = []
    for chunk in inputs.toks.split(rows_of_logits(asked, inputs.toks)):
        logits = greedy_logits(partial(logits_in_chunks, family), asked, asked.prompts_of(chunk))
        is_scored = asked.scored_tokens(chunk)
        ids.append(logits.argmax(-1).where(is_scored, asked.answer_to(asked.prompts_of(chunk))))
        right.append((~is_scored).masked_scatter(is_scored, _scores(asked, chunk, logits).right))

    prompts = asked.prompts_of(inputs.toks)
    texts = {
        "prompt": [asked.show(prompt) for prompt in prompts],
        "answer": [asked.show_answer(answer) for answer in asked.answer_to(prompts)],
        "completion": [asked.show_answer(answer) for answer in torch.cat(ids)],
    }
    return Completions(torch.cat(ids), torch.cat(right), pd.DataFrame(texts))
