"""`report`: one self-contained page about a model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.errors import InputError, TooLargeError, UnsupportedError
from interp.files import PathLike, require_writable, write_atomically
from interp.legacy.inputs import as_tokens
from interp.legacy.records import on_task, record_of
from interp.legacy.running import run_cached
from interp.models.pair.model import PairModel
from interp.models.transformer.versions import Model
from interp.tasks.base import Task
from interp.viz.pages import TEMPLATES
from interp.viz.reports.sections import Exhibits, Subject


def report(
    model: Model,
    path: PathLike = "report.html",
    task: Task | str | None = None,
    title: str = "Model report",
) -> Path:
    """Write a page that needs no network. Without a task it shows only what the weights tell."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report's name ends in .html, got {str(path)!r}.")
    require_writable(path)
    with on_task(model, task) as chosen:
        subject = Subject(model, chosen)
        run_cached(model, as_tokens(model, subject.toks[:1]), ())  # A broken model is one error.
        sections = {heading: _exhibits(section) for heading, section in subject.sections().items()}
    page = TEMPLATES.get_template("report.html").render(
        title=title,
        description=_describe(subject),
        sections=sections,
        plotly=Markup(get_plotlyjs()),
    )
    return write_atomically(path, page)


def _exhibits(section: Callable[[], Exhibits]) -> list[tuple[Markup, str]]:
    """A tool that refuses this model leaves its reason in the page."""
    shown = []
    try:
        for exhibit, caption in section():
            shown.append((_markup(exhibit), caption))
    except (UnsupportedError, TooLargeError, InputError) as error:
        shown.append((Markup(), f"Not shown: {error}"))
    return shown


def _markup(exhibit: Any) -> Markup:
    if hasattr(exhibit, "to_html"):
        config = {"displaylogo": False, "displayModeBar": False}
        return Markup(exhibit.to_html(full_html=False, include_plotlyjs=False, config=config))
    return Markup(exhibit._repr_html_())


def _describe(subject: Subject) -> str:
    cfg, training = subject.model.cfg, record_of(subject.model).training
    if isinstance(subject.model, PairModel):
        text = f"A pair model with the {cfg.join} join, " + (
            "looped" if cfg.looped else f"depth {cfg.layers}"
        )
    else:
        text = (
            f"A Transformer of {cfg.n_layers} layers, {cfg.n_heads} heads and width {cfg.d_model}"
        )
    text += f", on the task {subject.task.name}." if subject.task else ", with no task given."
    if "examples" in training:
        text += f" Trained on {training['examples']} examples, from seed {training.get('seed')}."
    if assumed := record_of(subject.model).assumed:
        settings = ", ".join(f"{name}={value!r}" for name, value in assumed.items())
        text += (
            f"\nIts file came with no config, so these are assumed, where -1 means off: {settings}."
            " Its score on the task rules out only a gross mismatch."
        )
    return text
