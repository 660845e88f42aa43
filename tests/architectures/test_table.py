"""Every tool on every feature and family: right or refused, just as the manual says."""

from pathlib import Path

import pytest

from tests.architectures.configs import BUILDABLE
from tests.architectures.families import FAMILIES
from tests.architectures.table import row

MANUAL = Path(__file__).parents[2] / "docs/your-own-model.md"


@pytest.mark.parametrize("name", [*BUILDABLE, *FAMILIES])
def test_the_manuals_row_is_what_happens(name):
    stated = [line for line in MANUAL.read_text().splitlines() if line.startswith(f"| {name} |")]
    assert stated == [row(name)]
