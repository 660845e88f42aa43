"""Installing from a wheel and from a git URL, into new environments, with no constraints file."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.packaging


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_works(tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=ROOT)
        (package,) = tmp_path.glob("*.whl")
        assert package.stat().st_size < 20e6
        names = zipfile.ZipFile(package).namelist()
        assert {"interp/py.typed", "interp/checkpoints/or-join.safetensors"} <= set(names)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, command = (tmp_path / "env/bin" / name for name in ("pip", "interp"))
    if not os.environ.get("INTERP_NEWEST_TORCH"):  # Which can be a download of several GB.
        run(
            pip,
            "install",
            "--quiet",
            (ROOT / "constraints.txt").read_text().split()[0],
            cwd=tmp_path,
        )
    run(pip, "install", "--quiet", package, cwd=tmp_path)
    assert run(command, "report", "first-unique", cwd=tmp_path) == "Wrote report.html\n"
    assert "Not shown" not in (tmp_path / "report.html").read_text()
    (tmp_path / "roads.txt").write_text("a b\nb c\na d\n")
    answer = run(command, "ask", "propagator", "roads.txt", "--start=a", "--goal=c", cwd=tmp_path)
    assert answer.startswith("b (probability")
