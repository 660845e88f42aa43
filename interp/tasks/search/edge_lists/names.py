"""From the text of a field to the name of a vertex."""

import re
import unicodedata
from collections.abc import Hashable, Mapping
from decimal import Decimal

from interp.errors import InputError

_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+|(\.[0-9]+)?[eE]\+[01][0-9])?")
"""Such as 25, 25.0, 2.50e+01 or 2E+01."""
_IN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([,. ][0-9]{3})+")
"""Such as 1,300, which other countries write as 1.300 or 1 300."""
_MISSING_VALUE = re.compile(r"(?i)nan|n/?a|null|-?inf(inity)?|#[a-z/0]+[!?]?")
"""Such as NaN, NULL or #DIV/0!."""
_DASHES = "-–—"


def spelling(name: Hashable) -> str:
    """Names that agree in this may be one vertex, typed in two ways.

    >>> spelling(" Old  MILL.")
    'old mill'
    """
    words = unicodedata.normalize("NFKC", str(name)).split()
    return " ".join(words).casefold().rstrip(".")


def number_in(name: str) -> int | None:
    """The whole number that a name is, also as numpy or a spreadsheet writes it.

    >>> number_in("25.0"), number_in("2.50e+01"), number_in("2.5"), number_in("025")
    (25, 25, None, None)
    """
    match = _WHOLE_NUMBER.fullmatch(name.strip())
    if match is None:
        return None
    value = Decimal(match[0])
    return int(value) if value == int(value) else None


def is_number(name: str) -> bool:
    return number_in(name) is not None


def vertex_names(first_lines: Mapping[str, int]) -> dict[str, Hashable]:
    """The vertex that each field stands for: a number if all are numbers, or else its text.

    `first_lines` has the line on which each field first appears, in the order of the file.
    """
    _require_one_spelling(first_lines)
    _refuse_doubtful_thousands(first_lines)
    words = [field for field in first_lines if not is_number(field)]
    if not words:
        return {field: number_in(field) for field in first_lines}
    has_numbers = len(words) < len(first_lines)
    if has_numbers:
        _refuse_missing_values(words, first_lines)
    return {field: field for field in first_lines}


def _refuse_missing_values(words: list[str], first_lines: Mapping[str, int]) -> None:
    for word in words:
        # Beside other words, such as + and *, a dash may be a name.
        is_placeholder = len(words) == 1 and not word.strip(_DASHES)
        if is_placeholder or _MISSING_VALUE.fullmatch(word):
            raise InputError(
                f"Line {first_lines[word]}: {word!r} is a missing value among numbered vertices."
            )


def _refuse_doubtful_thousands(first_lines: Mapping[str, int]) -> None:
    """Beside 1300, the field 1,300 would split a vertex. Beside 1, 1.000 could merge two."""
    for field, line in first_lines.items():
        if not _IN_THOUSANDS.fullmatch(field):
            continue
        as_thousands = re.sub(r"\D", "", field)
        as_decimal = str(number_in(field)) if is_number(field) else None
        for other in (as_thousands, as_decimal):
            if other in first_lines:
                raise InputError(
                    f"Line {line}: {field!r} and {other!r} may or may not be one vertex. Write "
                    "numbers with no separator between their thousands, and no decimals."
                )


def _require_one_spelling(first_lines: Mapping[str, int]) -> None:
    by_spelling: dict[str, str] = {}
    for field, line in first_lines.items():
        earlier = by_spelling.setdefault(spelling(field), field)
        if earlier != field:
            raise InputError(
                f"Line {line}: {field!r} and {earlier!r} differ only in how they are typed. "
                "Spell them alike if they are one vertex, or rename one."
            )
