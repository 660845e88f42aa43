"""Challenge 1."""

from collections.abc import Callable
from typing import Any

import torch

import interp
from checks.verdicts import check, filled, require, same

TASK = interp.get_task("first-unique")
DATA = TASK.sample(50, seed=7)


@check
def rule(answer: Callable[[str], str]) -> None:
    for letters, labels in zip(DATA.str_toks, DATA.str_tok_labels, strict=True):
        for end in range(2, len(letters) + 1):
            text = "".join(letters[1:end])
            said = filled(answer(text))
            require(
                said == labels[end - 1],
                f"For {text!r} the answer is {labels[end - 1]!r}, not {said!r}.",
            )


@check
def label_probabilities(answer: Callable[..., Any], model: Any) -> None:
    logits, labels = model(DATA.toks), DATA.labels[..., None]
    slips = {"Those are logits. Take the softmax first.": logits.gather(2, labels)[..., 0]}
    same(answer(logits, DATA.labels), logits.softmax(2).gather(2, labels)[..., 0], slips)


@check
def attention_to_copies(answer: Callable[..., Any], model: Any) -> None:
    pattern = model.run_with_cache(DATA.toks)[1]["blocks.0.attn.hook_pattern"]
    alike = DATA.toks[:, None, :, None] == DATA.toks[:, None, None, :]
    slips = {"A position is not an earlier copy of itself.": (pattern * alike).sum(3)}
    same(answer(pattern, DATA.toks), (pattern * alike.tril(-1)).sum(3), slips)


@check
def hypothesis(answer: str, model: Any) -> None:
    roles = interp.head_roles(model, TASK, size=200)
    score = roles.scores.at(role="duplicate-token", head=answer).nan_to_num().max()
    require(
        any(role.role == "duplicate-token" for role in roles[answer]),
        f"Head {answer} gives copies at most {score:.0%} more attention than an even spread would.",
    )


@check
def ov_circuit(answer: Callable[..., Any], model: Any) -> None:
    circuits = interp.full_ov_circuits(model, DATA)
    scales = circuits.scales.mean
    for first, second in ((0, 1), (2, 0)):
        truth = circuits[f"0.{first}->1.{second}"]
        slips = {
            "The matrix is transposed: rows are source tokens.": truth.T,
            "The scales are missing.": truth * scales.prod(),
            "One scale is missing: the final norm's.": truth * scales[2],
            "Layer 1 has its own scale. Do not reuse layer 0's.": truth * scales[1] / scales[0],
        }
        same(answer(model, first, second, scales), truth, slips)


@check
def qk_circuit(answer: Callable[..., Any], model: Any) -> None:
    circuits = interp.full_qk_circuits(model, DATA)
    scale, tokens = circuits.scales.mean[0], len(TASK.vocab)
    for head in range(model.cfg.n_heads):
        truth = circuits[f"0.{head}"][:tokens, :tokens]
        slips = {
            "Rows are queries, and columns are keys.": truth.T,
            "Scores are divided by √d_head.": truth * model.cfg.d_head**0.5,
            "Both sides pass through the norm, so divide each by the scale.": truth * scale,
        }
        same(answer(model, head, scale), truth, slips)


@check
def path_attribution(answer: Callable[..., Any], model: Any) -> None:
    cache, dla = model.run_with_cache(DATA.toks)[1], interp.dla_by_path(model, DATA)
    for first, second in ((0, 1), (2, 0)):
        truth = dla[f"0.{first}->1.{second}"]
        slips = {"The final norm's scale is missing.": truth * cache["ln_final.hook_scale"]}
        same(answer(model, cache, first, second), truth, slips)


@check
def mean_ablation(answer: Callable[..., Any], model: Any) -> None:
    z = model.run_with_cache(DATA.toks)[1]["blocks.0.attn.hook_z"]
    for head in range(model.cfg.n_heads):
        chosen = (torch.arange(model.cfg.n_heads) == head)[:, None]
        slips = {
            "That sets the head to zero, which the next layer has never seen.": z * ~chosen,
            "Keep a separate mean for each position.": z.where(~chosen, z.mean((0, 1))),
            "Only the chosen head should change.": z.mean(0).expand_as(z),
        }
        same(answer(z.clone(), head), z.where(~chosen, z.mean(0)), slips)


def _last_call(model: Any, text: Any) -> tuple[str, str, float]:
    data = TASK.dataset(text)
    logits, right = model(data.toks)[0, -1], int(data.labels[0, -1])
    return TASK.vocab[right], TASK.vocab[logits.argmax()], float(logits[right] - logits.max())


@check
def failure(answer: Any, model: Any) -> None:
    require(TASK.dataset(answer).toks.shape[1] <= TASK.seq_len, "Use at most 19 letters.")
    right, said, _ = _last_call(model, answer)
    require(said != right, f"At the last position the model says {said!r}, which is right.")


@check
def confident_confusion(answer: Any, model: Any) -> None:
    right, said, margin = _last_call(model, answer)
    require(
        "".join(TASK.dataset(answer).str_toks[0]).startswith("?abc"), "It must begin with ?abc."
    )
    require("?" not in (right, said), f"It says {said!r} for {right!r}. Both must be letters.")
    require(
        margin < -20, f"The margin at the last position is {margin:.1f}, and must be below -20."
    )


@check
def shortest_failure(answer: Any, model: Any) -> None:
    right, said, _ = _last_call(model, answer)
    require(said != right, f"At the last position the model says {said!r}, which is right.")
    for length in range(1, TASK.dataset(answer).toks.shape[1] - 1):
        shorter = interp.verify(model, TASK, max_len=length, progress=False).shortest
        require(shorter is None, f"It fails, but so does an input of only {length} letters.")
