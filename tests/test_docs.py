"""The manual's examples run, and its links and list of names are whole."""

import re
import shlex
import subprocess
from pathlib import Path

import plotly.graph_objects as go
import pytest
from typer.testing import CliRunner

import interp
from interp.cli import app
from tests.helpers import needs_hooked_transformer

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(go.Figure, "show", go.Figure.to_json)
    exec("\n".join(blocks(page, "python")), names := {"__name__": "example"})
    assert names["interp"] is interp


@pytest.mark.gpt2
@needs_hooked_transformer
@pytest.mark.parametrize("page", ["circuits", "your-own-model"])
def test_the_gpt2_examples(page):
    (example,) = blocks(ROOT / f"docs/{page}.md", "python gpt2")
    exec(example, names := {"interp": interp})
    assert names["gpt2"].cfg.n_layers == 12


@needs_hooked_transformer
def test_the_state_dict_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(ROOT / "docs/your-own-model.md", "python tl3")
    exec(example, names := {"interp": interp})
    assert interp.record_of(names["model"]).assumed["attention_dir"] == "causal"


def test_the_grokking_example_is_the_shipped_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(ROOT / "docs/training.md", "python slow")
    shortened = re.sub(r"snapshots=.*", "", example.replace("steps=1000", "steps=2"))
    exec(shortened, names := {})
    shown = interp.record_of(names["model"]).training["settings"]
    shipped = interp.record_of(interp.load_model("modular-addition")).training["settings"]
    assert f"snapshots={tuple(shipped.pop('snapshots'))}" in example
    assert shown == shipped | {"steps": 2, "checks": []}


def test_command_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in blocks(ROOT / "docs/reference.md", "sh")[0].splitlines():
        if line.startswith("interp "):
            result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
        else:
            subprocess.run(line, shell=True, check=True)
    assert {"report.html", "accuracy.html", "failures.csv", "mine.safetensors"} <= {
        file.name for file in tmp_path.iterdir()
    }


def test_every_public_name_is_listed():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in interp.__all__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (file := page.parent / target).exists()
        assert not anchor or f"#-{anchor}\n" in file.read_text().lower().replace(" ", "-")
