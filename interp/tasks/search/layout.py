"""The benchmark's token layout: `PAD … E u v … Q s g P s … c`, 3V + 5 tokens at size V.

Ids 1 to V name vertices, and the four markers follow them.
"""

from interp.errors import InputError, TooLargeError, require_count

PATH, EDGE, PAD, QUERY = 1, 2, 3, 4
"""Each marker's id, less V."""

MAX_VERTICES = 2_000
"""Vertices in one question. Pair models keep a state for every pair of them."""
MAX_SIZE = 20_000
"""The largest V, which is also the number of edges that fit."""


def length_at(size: int) -> int:
    require_count("vertices", size, least=2)
    if size > MAX_SIZE:
        raise TooLargeError(f"Size {size:,} is past the limit of {MAX_SIZE:,} edges or names.")
    return 3 * size + 5


def size_of(length: int) -> int:
    """The V of a question with this many tokens."""
    size = (length - 5) // 3
    if size < 2 or length_at(size) != length:
        raise InputError(f"A search question has 3V + 5 tokens, with V at least 2; got {length}.")
    return size


def vocabulary(size: int) -> list[str]:
    return ["_", *map(str, range(1, size + 1)), "P", "E", "pad", "Q"]
