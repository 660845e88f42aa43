"""The command line, the notebooks and the widget, timed as a user meets them."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial as do
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from benchmarks.cases import search_question
from benchmarks.harness import Case, Timed
from notebooks.build import SOLUTIONS
from tests.browser import chromium_page, explorer_in_jupyterlab


def _run(folder, *command):
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        subprocess.run(command, cwd=fresh, check=True, capture_output=True)


def commands():
    folder, program = Path(tempfile.mkdtemp()), Path(sys.executable).with_name("interp")
    for vertices in (100, 1000):
        (folder / f"{vertices}.txt").write_text(str(search_question(vertices)))
    importing = (
        "importing TransformerLens",
        do(_run, folder, sys.executable, "-c", "from transformer_lens import HookedTransformer"),
    )
    for command in (
        "--help",
        *(
            f"report {name}"
            for name in (
                "first-unique",
                "propagator",
                "or-join",
                "pair-state",
                "search-transformer",
            )
        ),
        *(f"evaluate first-unique --size {size}" for size in (1000, 10_000)),
        *(f"attack first-unique --budget {budget}" for budget in (20_000, 200_000)),
        *(f"verify first-unique --max-len {length}" for length in (6, 7)),
        *(f"train first-unique --set steps={steps}" for steps in (100, 1000)),
        *(f"ask propagator ../{vertices}.txt" for vertices in (100, 1000)),
    ):
        name, _, rest = command.partition(" ")
        yield Case(
            f"interp {name}",
            rest,
            do(_run, folder, program, *command.split()),
            *importing[: 2 * (name == "--help")],
        )


def _clicks():
    """The median time from a click on a vertex until the map shows the new goal."""
    with chromium_page() as page, explorer_in_jupyterlab(page, Path(tempfile.mkdtemp())) as view:
        times = []
        for vertex in {*view.question.vertices[:9]} - {view.question.start}:
            started = view.click_vertex(vertex)
            view.wait_for(f"to {vertex}, lookahead")
            view.wait_for(f"The goal is {vertex}.")
            times.append(time.perf_counter() - started)
    return Timed(statistics.median(times))


def notebooks():
    for path in sorted(SOLUTIONS.glob("*.ipynb")):
        client = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": SOLUTIONS}})
        yield Case("notebook", path.stem, client.execute)
    yield Case("a click in the explorer", "250 vertices, in JupyterLab", _clicks)
