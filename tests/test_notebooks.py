import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from challenges.checks.verdicts import UNFILLED
from notebooks.build import BLOCK, CHALLENGES, SOLUTIONS, blanked, cleared, exercises

NOTEBOOKS = sorted(SOLUTIONS.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# For each check: a plausible slip, as a change to the solution, and what the check must then say.
SLIPS = {
    "rule": ("in letters if", "in sorted(letters) if", "the answer is"),
    "label_probabilities": (".softmax(-1)", "", "Those are logits"),
    "attention_to_copies": ("tril(-1)", "tril()", "not an earlier copy of itself"),
    "hypothesis": ("argmax", "argmin", "even spread"),
    "ov_circuit": ("scales[layer]", "scales[0]", "its own scale"),
    "qk_circuit": (" / model.cfg.d_head**0.5", "", "√d_head"),
    "path_attribution": (' / cache["ln_final.hook_scale"]', "", "final norm"),
    "mean_ablation": ("pos d -> pos d", "pos d -> d", "each position"),
    "failure": ("?bbbbbbbbbbbbi", "?abcabd", "which is right"),
    "confident_confusion": (', prefix="?abc"', "", "begin with ?abc"),
    "shortest_failure": (".shortest", ".worst", "so does an input"),
    "says_first": ("said[data.labels[:, 1:] != first]", "said", "Count only"),
    "no_self_attention": ("return pattern /", "return pattern  #", "add up to 1"),
    "rise_by_path": (" - values[:, ~none].mean(1)", "", "Subtract"),
    "is_repeat": (".tril(-1).any(-1)", ".sum(-1) > 1", "first occurrence"),
    "hide_letter": ("[:, :, queries]", "", "chosen queries"),
    "good_steps": ("while new", "if new", "expected"),
    "same_name_attention": ("[:, toks <= size].mean(1)", ".mean((1, 2))", "name tokens only"),
    "reach": (".cumprod(1)", ".long()", "Stop counting"),
    "small_failure": ("interp.shrink(model, x)", "x", "Shrink it"),
    "double": (".clamp(max=1)", "", "Clip"),
    "find_children": ("hits * edges[current]", "hits", "your function marks"),
    "layers_needed": ("math.ceil", "math.floor", "Lookahead 3 needs 2"),
    "or_join": ("1 - torch.exp(-gain * total)", "total", "the sum alone"),
    "working_channel": ("argmax", "argmin", "only"),
    "cap": (".clamp(min=0.99)", "", "stay as they are"),
    "walk_sum": ("return torch", "return source @ gates  #", "one step"),
    "breaking_graph": ("n = 35", "n = 5", "which is right"),
    "mend": ("batch 1 v channel", "batch v 1 channel", "With the hook"),
}


@each_notebook
def test_exercises_are_derived_from_the_solutions(path):
    solution = nbformat.read(path, 4)
    stale = "Run `make notebooks`."
    assert solution == cleared(solution), stale
    assert nbformat.read(CHALLENGES / path.name, 4) == exercises(solution), stale
    assert path.stat().st_size < 40_000


@each_notebook
def test_every_exercise_has_its_parts(path):
    cells = nbformat.read(path, 4).cells
    assert sum("### Exercise" in c.source for c in cells) == sum(
        "# SOLUTION" in c.source for c in cells
    )
    for before, cell, after in zip(cells, cells[1:], cells[2:], strict=False):
        if BLOCK.search(cell.source):
            assert re.search(r"Difficulty \d.*minutes.*Goal.*<details>", before.source, re.DOTALL)
            assert re.match(r"check\.(\w+)", after.source)[1] in SLIPS


def execute(cells, folder):
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ())
    )


def rejection(check, expected):
    attempt = f"said = 'accepted'\ntry: {check}\nexcept Exception as error: said = repr(error)\n"
    return new_code_cell(
        f"{attempt}assert said.startswith('NotYet') and {expected!r} in said, said"
    )


@pytest.mark.notebooks
@each_notebook
def test_solutions_pass_and_blanks_and_slips_do_not(path):
    """From a clean kernel. Each solution runs after its own blank and slip, and overwrites them."""
    given, cells = nbformat.read(path, 4).cells, []
    for index, cell in enumerate(given):
        if BLOCK.search(cell.source):
            check = given[index + 1].source
            old, new, message = SLIPS[re.match(r"check\.(\w+)", check)[1]]
            assert old in cell.source
            cells += [new_code_cell(blanked(cell.source)), rejection(check, UNFILLED)]
            cells += [new_code_cell(cell.source.replace(old, new)), rejection(check, message)]
        cells.append(cell)
    printed = execute(cells, SOLUTIONS)
    assert printed.count("✓ Right.") == sum("# SOLUTION" in cell.source for cell in given)
    assert not re.findall("✗.*", printed)


@pytest.mark.notebooks
@each_notebook
def test_any_exercise_can_be_skipped(path):
    cells = nbformat.read(CHALLENGES / path.name, 4).cells
    assert "✗" not in execute(
        [cell for cell in cells if not cell.source.startswith("check.")], CHALLENGES
    )


@pytest.mark.notebooks
def test_challenge_1_on_arenas_model(reference):
    cells = nbformat.read(NOTEBOOKS[1], 4).cells
    file = str(Path(reference, "first_unique_char_model.pt").resolve())
    cells[1].source = cells[1].source.replace('SOURCE = "first-unique"', f"SOURCE = {file!r}")
    printed = execute(cells, SOLUTIONS)
    assert "Head 0.1 of layer 0" in printed and not re.findall("✗.*", printed)
