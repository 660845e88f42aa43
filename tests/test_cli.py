import json
import subprocess
import sys

import pytest
import torch

import interp
from interp import cli
from interp.graphs.routes import Step
from interp.models.checkpoints import describe

TASK_FILE = """
import interp

class Last(interp.Task):
    vocab, seq_len = "abc", 4

    def label(self, toks):
        return toks
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(command):
        monkeypatch.setattr(sys, "argv", ["interp", *command.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or capsys.readouterr().out

    return call


def test_help_imports_nothing_heavy():
    code = "import sys, interp.cli; print({'torch', 'numpy', 'pandas', 'plotly'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_ask(run, tmp_path):
    (tmp_path / "roads.csv").write_text("from,to\nhome,mall\nhome,park\npark,lake\n")
    out = run("ask propagator roads.csv --start home --goal lake --drive")
    assert out.startswith(
        "park (probability 1.000), which leads to lake\nhome → park → lake\nArrived"
    )
    assert "Unknown goal vertex 'sea'" in run("ask propagator roads.csv --start home --goal sea")


def test_ask_takes_the_options_that_settle_a_doubt(run, tmp_path):
    (tmp_path / "calls.csv").write_text("callee,caller\nb,a\nc,b\nd,a\n")
    command = "ask propagator calls.csv --start a --goal c"
    assert "--columns" in run(command)
    for options in ("--columns caller,callee", "--header --columns 1,0", "--skip 1 --columns 1,0"):
        assert run(f"{command} {options}").startswith("b (probability")


def test_ask_explains_a_jump_to_the_goal(run, tmp_path, monkeypatch):
    (tmp_path / "g.csv").write_text("v0,v2\nv2,v1\n")
    monkeypatch.setattr(interp, "ask", lambda *_: Step("v1", 1.0, False))
    out = run("ask propagator g.csv --start v0 --goal v1")
    assert out == "v1 (probability 1.000), which is wrong: there is no edge to it from v0\n"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train first-unique -o file/m.safetensors", "Cannot write"),
        ("train first-unique --run-dir file", "Cannot write"),
        ("train first-unique --run-dir r -o r/progress.safetensors", "run's own files"),
        ("train first-unique --run-dir r -o r/step-000011.safetensors", "run's own files"),
        ("report first-unique -o file/r.html", "Cannot write"),
        ("evaluate first-unique -o folder.html", "it is a folder"),
        ("attack first-unique -o file/f.csv", "Cannot write"),
        ("verify first-unique --resume f.csv -o ./f.csv", "would replace the input"),
        ("verify first-unique --resume file/p.json", "Cannot write"),
        ("evaluate m.pt --config c.html -o c.html", "would replace the input"),
    ],
)
def test_an_output_is_checked_before_the_work(run, tmp_path, monkeypatch, command, cause):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "folder.html").mkdir()
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda *_: pytest.fail("A model was run."))
    assert cause in run(command)


def test_evaluate(run, tmp_path):
    out = run("evaluate propagator --vertices 13 --size 50 -o plot.html")
    assert "100.00% of answers right" in out and "random" in out
    assert "Accuracy by lookahead" in (tmp_path / "plot.html").read_text()


def test_attack_and_verify(run, tmp_path):
    assert "The worst shrinks to ?" in run(
        "attack first-unique --budget 2000 --goal confusion -o f.jsonl"
    )
    assert json.loads((tmp_path / "f.jsonl").read_text().splitlines()[0])["margin"] < 0
    assert "0 of all 1,110 inputs" in run("verify first-unique --max-len 3")


def test_a_users_task_from_training_to_report(run, tmp_path):
    (tmp_path / "last.py").write_text(TASK_FILE)
    assert "accuracy 100.00%" in run("train last.py:Last --set steps=60 -o last.safetensors")
    assert max(interp.load_snapshots(tmp_path / "runs/Last-0")) == 60
    assert run("report last.safetensors --task last.py:Last") == "Wrote report.html\n"
    assert "No failure found" in (tmp_path / "report.html").read_text()


def test_a_state_dict_and_its_config(run, tmp_path):
    early = interp.load_snapshots("first-unique", fold=False)[30]
    torch.save(describe(early)[1], tmp_path / "m.pt")
    (tmp_path / "c.json").write_text('{"attention_dir": "causal"}')
    command, expected = "evaluate m.pt --task first-unique", interp.evaluate(early).summary()
    assert "config={} states the defaults" in run(command)
    for stated in ("--config {}", "--config c.json", "--shape use_attn_scale=true"):
        assert run(f"{command} {stated}").startswith(expected)
    assert not run(f"{command} --shape attention_dir=bidirectional").startswith(expected)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("report frist-unique", "Did you mean 'first-unique'"),
        ("report first-unique -o page.pdf", "ends in .html"),
        ("train first-unique -o model.pt", "must end in .safetensors"),
        ("train first-unique --set steps", "NAME=VALUE"),
        ("train first-unique --set seed=2", "Unknown"),
        ("attack first-unique --budget 0", "budget must be"),
        ("evaluate first-unique --task no.py:Such", "no class Such"),
        ("verify first-unique --max-len 18", "Lower it"),
    ],
)
def test_faults_get_one_line(run, command, cause):
    message = run(command)
    assert message.startswith("Error: ") and cause in message and "\n" not in message


def test_vertices_are_never_ignored(run):
    assert "--vertices sizes" in run("evaluate propagator --task mine.py:Mine --vertices 9")
