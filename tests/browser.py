"""Headless Chromium, and the explorer in a JupyterLab of our own. The benchmarks use it too."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import sync_playwright

import interp

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUESTION = 'interp.get_task("search", vertices=250).test_set(124).question(seed=0)'


@contextmanager
def chromium_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser.new_page(viewport={"width": 1500, "height": 1400})
        browser.close()


@contextmanager
def jupyterlab(folder):
    """The address of a server on a free local port, with its token."""
    homes = {
        f"JUPYTER{part}_DIR": str(folder / "home")
        for part in ("_RUNTIME", "_CONFIG", "LAB_SETTINGS", "LAB_WORKSPACES")
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--LabApp.news_url=None",
    ]
    options += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | homes, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not list(folder.glob("home/jpserver-*-open.html")) and server.poll() is None:
                time.sleep(0.2)
            info = json.loads(next(folder.glob("home/jpserver-*.json")).read_text())
            yield info["url"], info["token"]
        finally:
            server.terminate()


class OpenExplorer:
    def __init__(self, page):
        self.page, self.question = page, eval(QUESTION, {"interp": interp})
        self.texts = page.locator(".jp-OutputArea .textpoint text")

    def labels(self):
        return set(self.texts.all_text_contents())

    def locate(self, vertex):
        box = self.texts.nth(self.texts.all_text_contents().index(str(vertex))).bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def click_vertex(self, vertex):
        """Returns the time of the click."""
        self.page.mouse.move(*(place := self.locate(vertex)))
        self.page.wait_for_timeout(500)  # Or plotly would take two clicks for a double one.
        started = time.perf_counter()
        self.page.mouse.click(*place)
        return started

    def wait_for(self, text):
        shown = "text => document.querySelector('.jp-OutputArea')?.textContent.includes(text)"
        self.page.wait_for_function(shown, arg=text, timeout=120_000)


@contextmanager
def explorer_in_jupyterlab(page, folder):
    code = f'import interp\ninterp.explore(interp.load_model("propagator"), {QUESTION})'
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "explore.ipynb")
    with jupyterlab(folder) as (url, token):
        page.goto(f"{url}lab/tree/explore.ipynb?token={token}")
        page.get_by_text("| Idle").wait_for(timeout=120_000)
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        view = OpenExplorer(page)
        view.wait_for("lookahead 124")
        view.wait_for("Read-out on all pairs")
        yield view
