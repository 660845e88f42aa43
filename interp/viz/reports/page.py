"""`report`: one self-contained page about a model."""

from pathlib import Path

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.errors import InputError, TooLargeError, UnsupportedError
from interp.files import PathLike, require_writable, write_atomically
from interp.models.family import Family, Model, TaskChoice, family_of
from interp.models.records import record_of
from interp.tasks.batch import Batch
from interp.viz.pages import TEMPLATES
from interp.viz.reports.contents import Section, ShowsItself, Subject
from interp.viz.reports.sections import describe_model, sections_for_task

NO_TOOLBAR = {"displaylogo": False, "displayModeBar": False}


def report(
    model: Model,
    path: PathLike = "report.html",
    task: TaskChoice = None,
    title: str = "Model report",
) -> Path:
    """Write one page on what a model computes, how, and where it breaks. It needs no network.

    A tool that refuses the model leaves its reason on the page, in place of its figures.

    >>> import interp, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page = report(interp.load_model("first-unique"), f"{folder}/report.html").read_text()
    >>> "Head roles" in page and "Where it breaks" in page
    True

    Args:
        model: Any model. Its family and its task decide which sections there are.
        path: The file to write, whose name ends in .html.
        task: Gives the inputs and their answers. Default: the model's own. With none at all, the
            page shows only what the weights tell.
        title: The page's heading.

    Returns:
        The path of the page.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report's name ends in .html, got {str(path)!r}.")
    require_writable(path)
    family = family_of(model, task)
    subject = Subject(family)
    _require_running(subject)

    sections = sections_for_task(family.task, family)
    page = TEMPLATES.get_template("report.html").render(
        title=title,
        description=_description(family),
        sections={heading: _render(section, subject) for heading, section in sections.items()},
        plotly=Markup(get_plotlyjs()),
    )
    return write_atomically(path, page)


def _require_running(subject: Subject) -> None:
    """Run one input, so that a broken model is one error and not a refusal in every section."""
    if len(subject.toks):
        first = subject.family.read(Batch.of(subject.toks[:1]))
        subject.family.run(first.toks)


def _render(section: Section, subject: Subject) -> list[tuple[Markup, str]]:
    """The HTML and the caption of each exhibit, and then the reason if a tool refused."""
    rendered = []
    try:
        for exhibit in section(subject):
            rendered.append((_html(exhibit.content), exhibit.caption))
    except (UnsupportedError, TooLargeError, InputError) as error:
        rendered.append((Markup(), f"Not shown: {error}"))
    return rendered


def _html(content: go.Figure | ShowsItself) -> Markup:
    if isinstance(content, go.Figure):
        return Markup(content.to_html(full_html=False, include_plotlyjs=False, config=NO_TOOLBAR))
    return Markup(content._repr_html_())


def _description(family: Family) -> str:
    """The model, its task, its training, and whatever was assumed when it was loaded."""
    text = describe_model(family)
    if family.task is None:
        text += ", with no task given."
    else:
        text += f", on the task {family.task.name}."

    record = record_of(family.model)
    training = record.training
    if isinstance(examples := training.get("examples"), int):
        text += f" Trained on {examples:,} examples, from seed {training.get('seed')}."
    if record.assumed:
        settings = ", ".join(f"{name}={value!r}" for name, value in record.assumed.items())
        text += (
            f"\nIts file came with no config, so these are assumed, where -1 means off: {settings}."
            " Its score on the task rules out only a gross mismatch."
        )
    return text
