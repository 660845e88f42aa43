"""circuitsvis attention views that work offline, with a picker for the sequence."""

import uuid
from importlib.resources import files
from typing import Any

from jaxtyping import Int
from markupsafe import Markup
from torch import Tensor

from interp.circuits.attention import attention_patterns
from interp.errors import TooLargeError
from interp.models.records import on_task
from interp.models.running import as_tokens
from interp.models.transformer import Model
from interp.tasks.base import Dataset, Task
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
        return _view(model, as_tokens(model, inputs), chosen)


def _view(model: Model, toks: Int[Tensor, "batch pos"], task: Task | None) -> AttentionView:
    plain = attention_patterns(model, toks[:1])
    if (count := len(toks) * plain.values.numel()) > MOST_WEIGHTS:
        raise TooLargeError(
            f"A view holds {MOST_WEIGHTS:,} attention weights, not {count:,}. Pass fewer inputs."
        )
    views = [attention_patterns(model, toks, info_weighted=weighted) for weighted in (False, True)]
    answers = Dataset(task, toks.cpu()).str_tok_labels if task else [[] for _ in toks]
    data = {
        "heads": plain.axes["head"],
        "causal": plain.causal,
        "tokens": views[0].str_toks,
        "answers": answers,
        "thousandths": [(1000 * x.values).round().int().transpose(0, 1).tolist() for x in views],
    }
    bundle = (files("circuitsvis") / "dist/cdn/iife.js").read_text(encoding="utf-8")
    bundle = Markup(bundle.replace("</script", r"<\/script"))
    template = TEMPLATES.get_template("attention.html")
    return AttentionView(
        template.render(id=f"attention-{uuid.uuid4().hex}", data=data, bundle=bundle)
    )
