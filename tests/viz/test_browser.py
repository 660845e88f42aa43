"""Pages and the widget in headless Chromium. Set INTERP_SCREENSHOTS to a folder to see them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import interp
from tests.browser import chromium_page, explorer_in_jupyterlab
from tests.helpers import RunningMax, random_model

pytestmark = pytest.mark.browser


@pytest.fixture
def page(request):
    with chromium_page() as opened:
        yield opened
        if folder := os.environ.get("INTERP_SCREENSHOTS"):
            opened.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)


def open_offline(page, file):
    """Anything that went wrong, and any request for more than the file."""
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url)
    )
    page.goto(file.as_uri())
    page.wait_for_function(
        "[...document.querySelectorAll('.plotly-graph-div')].every(x => x.querySelector('svg'))"
    )
    return faults


@pytest.mark.parametrize(
    "name", ["first-unique", "propagator", "or-join", "pair-state", "search-transformer"]
)
def test_reports(page, tmp_path, name):
    faults = open_offline(page, interp.report(interp.load_model(name), tmp_path / "r.html"))
    assert page.locator(".plotly-graph-div").count() >= 6
    assert page.locator("figure").count() == page.locator("figcaption:not(:empty)").count()
    assert not faults and "Not shown" not in page.inner_text("body")


def test_arenas_report(page, tmp_path, reference):
    file, source = tmp_path / "r.html", reference / "first_unique_char_model.pt"
    command = [
        Path(sys.executable).with_name("interp"),
        "report",
        source,
        "--task",
        "first-unique",
        "-o",
        file,
    ]
    subprocess.run(command, check=True)
    assert not open_offline(page, file) and "?jjeb" in page.inner_text("body")


def test_tokens_stay_text_and_the_picker_works(page, tmp_path):
    class Hostile(RunningMax):
        vocab = ("</script>", "<img/src/onerror=alert(1)>", "<b>", "=1+1", "&amp;", "<!--", "$x$")

    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    faults = open_offline(
        page,
        interp.report(random_model("bidirectional"), tmp_path / "r.html", Hostile(), "</title>"),
    )
    inputs = Hostile().sample(1000, 42).str_toks
    for index in (0, 3):
        page.select_option(".attention select", index=index)
        assert (
            page.locator(".attention tr").first.locator("td").all_inner_texts()[1:] == inputs[index]
        )
    page.check(".attention input")
    page.wait_for_selector(".attention canvas")
    assert set(Hostile.vocab) <= set(page.locator(".ytick text").all_text_contents())
    assert not faults and page.title() == "</title>"


def test_the_explorer_in_jupyterlab(page, tmp_path):
    with explorer_in_jupyterlab(page, tmp_path) as view:
        assert view.labels() == {str(vertex) for vertex in view.question.vertices}
        wrong = next(
            child for child in view.question.children if child not in view.question.answers
        )
        view.click_vertex(wrong)
        view.wait_for(f"The goal is {wrong}. The model says {wrong}, which is right.")
        view.click_vertex(view.question.goal)
        view.wait_for(f"The goal is {view.question.goal}.")
        page.get_by_role("button", name="Drive").click()
        view.wait_for("Arrived in")
        page.get_by_role("button", name="Rename", exact=True).click()
        view.wait_for("The answer held")
        page.locator(".jp-OutputArea .scatterlayer path.point").first.hover(force=True)
        page.get_by_text("gates:").wait_for()
