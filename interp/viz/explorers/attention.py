"""circuitsvis attention views that work offline, with a picker for the sequence."""

import uuid
from importlib.resources import files
from typing import Any

from jaxtyping import Int
from markupsafe import Markup
from torch import Tensor

from interp.circuits.attention import Patterns, attention_patterns
from interp.errors import TooLargeError
from interp.legacy.inputs import as_batch
from interp.legacy.records import on_task
from interp.models.transformer.versions import Model, is_transformer
from interp.tasks.base import Dataset, Task
from interp.tasks.batch import Batch
from interp.viz.pages import TEMPLATES

MOST_WEIGHTS = 1_000_000


class AttentionView:
    """Shows itself in a notebook. `html` is a fragment for any page."""

    def __init__(self, html: str) -> None:
        self.html = Markup(html)

    def _repr_html_(self) -> str:
        return str(self.html)


def show_attention(model: Model, inputs: Any, task: Task | str | None = None) -> AttentionView:
    """Every head's attention, plain or info-weighted. With a task, the answers are highlighted."""
    with on_task(model, task) as chosen:
        return _view(model, as_batch(model, inputs), chosen)


def _view(model: Model, batch: Batch, task: Task | None) -> AttentionView:
    heads = model.cfg.n_layers * model.cfg.n_heads if is_transformer(model) else 0
    if (count := len(batch) * heads * batch.length**2) > MOST_WEIGHTS:
        raise TooLargeError(
            f"A view holds {MOST_WEIGHTS:,} attention weights, not {count:,}. Pass fewer inputs."
        )
    plain, weighted = (attention_patterns(model, batch, info_weighted=x) for x in (False, True))
    lengths = batch.lengths.tolist()
    data = {
        "heads": plain.axes["head"],
        "causal": plain.causal,
        "tokens": plain.str_toks,
        "answers": [_answers(task, toks[None].cpu()) for toks in batch],
        "thousandths": [_thousandths(view, lengths) for view in (plain, weighted)],
    }
    bundle = (files("circuitsvis") / "dist/cdn/iife.js").read_text(encoding="utf-8")
    bundle = Markup(bundle.replace("</script", r"<\/script"))
    template = TEMPLATES.get_template("attention.html")
    return AttentionView(
        template.render(id=f"attention-{uuid.uuid4().hex}", data=data, bundle=bundle)
    )


def _thousandths(patterns: Patterns, lengths: list[int]) -> list[Any]:
    """Each input's [head, query, key], as whole numbers."""
    rounded = (1000 * patterns.values).round().int()
    return [rounded[:, row, :length, :length].tolist() for row, length in enumerate(lengths)]


def _answers(task: Task | None, toks: Int[Tensor, "1 pos"]) -> list[str]:
    if task is None or task.labelling_fault(toks):
        return []
    return Dataset(task, toks).str_tok_labels[0]
