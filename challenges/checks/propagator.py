"""Challenge 5."""

from collections.abc import Callable
from typing import Any

import interp
from checks.verdicts import check, filled, require, same

QUESTION = interp.get_task("search", vertices=21, graphs="comb", lookahead=5).question()


@check
def working_channel(answer: int, model: Any, question: Any) -> None:
    found = interp.walk_attribution(model, question, channel=answer)
    sums, best = found.by_length.values.sum(0), interp.walk_attribution(model, question)
    wrong = [found.vertices.index(v) for v in question.children if v not in question.answers]
    ratio = found.total / float(sums[wrong].max())
    require(
        answer == best.channel or ratio > 1000,
        f"In channel {answer} the right child's walk sum is only {ratio:.2g} times a wrong one's.",
    )


@check
def cap(answer: Callable[..., Any], model: Any) -> None:
    cache, channel = (
        model.run_with_cache(QUESTION)[1],
        interp.walk_attribution(model, QUESTION).channel,
    )
    raw, gates = (
        cache[f"blocks.0.hook_{name}"][0, ..., channel] for name in ("raw_gates", "gates")
    )
    slips = {
        "Rows that add up to less than 0.99 stay as they are.": 0.99
        * raw
        / raw.sum(1, keepdim=True)
    }
    same(answer(raw.clone()), gates, slips)


@check
def walk_sum(answer: Callable[..., Any], model: Any) -> None:
    found = interp.walk_attribution(model, QUESTION)
    truth, source = found.by_length.values.sum(0), found.source.values
    said = answer(source.clone(), found.gates.values.clone())
    same(
        said,
        truth,
        {"That is the walks of one step. Sum over every length.": source @ found.gates.values},
    )


@check
def breaking_graph(answer: Any, model: Any) -> None:
    step = interp.ask(model, interp.Question.of(answer))
    require(not step.right, f"The model says {step.vertex}, which is right. Try a longer graph.")


@check
def mend(answer: Callable[..., Any], model: Any) -> None:
    def hook(raw: Any, hook: Any) -> Any:
        return filled(answer(raw, hook))

    for graphs, lookahead in (("comb", 30), ("comb", 40), ("balanced", 20)):
        task = interp.get_task("search", vertices=121, graphs=graphs, lookahead=lookahead)
        with model.hooks([("blocks.0.hook_raw_gates", hook)]):
            accuracy = interp.evaluate(model, task, data=task.sample(10)).accuracy
        require(
            accuracy == 1,
            f"With the hook, {accuracy:.0%} of {graphs} graphs at lookahead {lookahead} are right.",
        )
