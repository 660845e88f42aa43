"""circuitsvis attention views that work offline, with a picker for the sequence."""

import uuid
from importlib.resources import files

from jaxtyping import Int
from markupsafe import Markup
from torch import Tensor

from interp.circuits.attention import Patterns, attention_patterns
from interp.errors import TooLargeError
from interp.models.family import Model, TaskChoice
from interp.models.transformer.family import TransformerFamily
from interp.tasks.base import Dataset, Task
from interp.tasks.inputs import Inputs
from interp.viz.pages import TEMPLATES

MOST_WEIGHTS = 1_000_000


class AttentionView:
    """Shows itself in a notebook. `html` is a fragment for any page."""

    def __init__(self, html: str) -> None:
        self.html = Markup(html)

    def _repr_html_(self) -> str:
        return str(self.html)


def show_attention(model: Model, toks: Inputs, task: TaskChoice = None) -> AttentionView:
    """Look through every head's attention, plain or info-weighted, one input at a time.

    >>> import interp
    >>> view = show_attention(interp.load_model("first-unique"), ["?aba", "?ccd"])
    >>> "info-weighted" in view.html
    True

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        task: Reads text, and gives the answers that are highlighted. Default: the model's own.

    Returns:
        A view that shows itself in a notebook, with no network. Its `.html` goes into any page.
    """
    family = TransformerFamily.of(model, task)
    batch = family.read(toks)
    weights = len(batch) * weights_per_input(family, batch.length)
    if weights > MOST_WEIGHTS:
        raise TooLargeError(
            f"A view holds {MOST_WEIGHTS:,} attention weights, not {weights:,}. Pass fewer inputs."
        )
    plain = attention_patterns(model, batch, task=family.task)
    weighted = attention_patterns(model, batch, info_weighted=True, task=family.task)
    lengths = batch.lengths.tolist()
    data = {
        "heads": plain.axes["head"],
        "causal": plain.causal,
        "tokens": plain.str_toks,
        "answers": [_answers(family.task, row[None].cpu()) for row in batch],
        "thousandths": [_thousandths(plain, lengths), _thousandths(weighted, lengths)],
    }
    html = TEMPLATES.get_template("attention.html").render(
        id=f"attention-{uuid.uuid4().hex}", data=data, bundle=_circuitsvis_script()
    )
    return AttentionView(html)


def weights_per_input(family: TransformerFamily, length: int) -> int:
    """How many attention weights all the heads have, on one input of this length."""
    cfg = family.model.cfg
    return cfg.n_layers * cfg.n_heads * length**2


def _thousandths(patterns: Patterns, lengths: list[int]) -> list[list[list[list[int]]]]:
    """Each input's [head, query, key], as whole numbers, which keep the page small."""
    rounded = (1000 * patterns.values).round().int()  # [head, batch, query, key]
    return [rounded[:, row, :length, :length].tolist() for row, length in enumerate(lengths)]


def _answers(task: Task | None, toks: Int[Tensor, "1 pos"]) -> list[str]:
    if task is None or task.labelling_fault(toks):
        return []
    return Dataset(task, toks).str_tok_labels[0]


def _circuitsvis_script() -> Markup:
    """The library's own JavaScript, made safe to put between script tags."""
    script = (files("circuitsvis") / "dist/cdn/iife.js").read_text(encoding="utf-8")
    return Markup(script.replace("</script", r"<\/script"))
