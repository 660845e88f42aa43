"""Derive the exercises in `challenges/` from the worked solutions here, and clear all outputs.

An exercise is a code cell with a block between `# SOLUTION` and `# END`. The block is a function's
body, or ends by assigning the answer. The next cell checks it.
"""

import copy
import re
from pathlib import Path

import nbformat

SOLUTIONS = Path(__file__).parent
CHALLENGES = SOLUTIONS.parent / "challenges"
BLOCK = re.compile(r"^( *)# SOLUTION\n(.*?)^ *# END$", re.MULTILINE | re.DOTALL)


def blanked(source: str) -> str:
    def blank(block: re.Match[str]) -> str:
        if block[1]:
            return f"{block[1]}return ..."
        return re.findall(r"^(\w+ = )", block[2], re.MULTILINE)[-1] + "..."

    return BLOCK.sub(blank, source)


def cleared(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    notebook = copy.deepcopy(notebook)
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}
    }
    for index, cell in enumerate(notebook.cells):
        cell.update(id=f"cell-{index}", metadata={})
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def exercises(solution: nbformat.NotebookNode) -> nbformat.NotebookNode:
    notebook = cleared(solution)
    for cell in notebook.cells:
        cell.source = blanked(cell.source)
    return notebook


if __name__ == "__main__":
    for path in sorted(SOLUTIONS.glob("*.ipynb")):
        solution = nbformat.read(path, 4)
        nbformat.write(cleared(solution), path)
        nbformat.write(exercises(solution), CHALLENGES / path.name)
