"""The benchmark's token layout: `PAD … E u v … Q s g P s … c`, 3V + 5 tokens at size V.

Each `E u v` is an edge. `Q s g` gives the start and the goal, and `P` the path walked so far, from
the start to the current vertex. Ids 1 to V name vertices, and the four markers follow them.
"""

from interp.errors import InputError, TooLargeError, require_count

# Each marker's id, minus V.
PATH = 1
EDGE = 2
PAD = 3
QUERY = 4
N_MARKERS = 4
NAMES_AFTER_MARKERS = ((EDGE, 1), (EDGE, 2), (QUERY, 1), (QUERY, 2))
"""Which marker u, v, s and g each follow, and by how many positions."""

EDGE_TOKENS = 3
"""Those of `E u v`."""
QUERY_TOKENS = 4
"""Those of `Q s g P`."""
LEAST_TOKENS = QUERY_TOKENS + 1
"""Those of `Q s g P s`, which every question has besides its edges."""

MIN_SIZE = 2
MAX_VERTICES = 2_000
"""Vertices in one question. Pair models keep a state for every pair of them."""
MAX_SIZE = 20_000
"""The largest V, which is also the number of edges that fit."""


def length_at(size: int) -> int:
    """The number of tokens in a question of size V."""
    require_count("vertices", size, least=MIN_SIZE)
    if size > MAX_SIZE:
        raise TooLargeError(f"Size {size:,} is past the limit of {MAX_SIZE:,} edges or names.")
    return EDGE_TOKENS * size + LEAST_TOKENS


def size_of(length: int) -> int:
    """The V of a question with this many tokens."""
    size = (length - LEAST_TOKENS) // EDGE_TOKENS
    if size < MIN_SIZE or length_at(size) != length:
        raise InputError(f"A search question has 3V + 5 tokens, with V at least 2; got {length}.")
    return size


def vocabulary(size: int) -> list[str]:
    """The text of each id. Id 0 is never used."""
    names = [str(name) for name in range(1, size + 1)]
    return ["_", *names, "P", "E", "pad", "Q"]
