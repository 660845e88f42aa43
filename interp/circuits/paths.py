"""Paths through a Transformer: their labels, and how many there are.

A path starts at the embeddings, at an MLP's output or at what a hook wrote, and then passes
through heads of rising layer. The empty path is `direct`.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from interp.errors import LabelError, TooLargeError, UnsupportedError, require_count
from interp.models.transformer.folded import Folded
from interp.nodes import Node, join_labels, split_label
from interp.results import plain_label

MAX_PATHS = 100_000
DIRECT = "direct"

Path = tuple[Node, ...]


def label_of(path: Path) -> str:
    return join_labels(*path) or DIRECT


def in_order(paths: Collection[Path]) -> list[Path]:
    """Shortest first, and then by layer and head."""
    return sorted(paths, key=lambda path: (len(path), [node.order for node in path]))


def require_heads(folded: Folded) -> None:
    if not folded.layers:
        raise UnsupportedError("This tool is about attention heads, and the model has no layers.")


def parse_path(folded: Folded, label: str, below: int | None = None) -> Path:
    """The heads that a label names, all in layers under `below`."""
    if plain_label(label) == DIRECT:
        return ()
    heads = folded.heads(below)
    stops = split_label(label)
    path = tuple(stop for stop in stops if stop is not None and stop in heads)
    if len(path) == len(stops) and all(a.layer < b.layer for a, b in pairwise(path)):
        return path
    expected = repr(DIRECT)
    if heads:
        expected += f" or heads from {heads[0]} to {heads[-1]}"
    if heads and heads[-1].layer:
        expected += ", joined by '->' in rising layers"
    raise LabelError(f"Unknown path {label!r}. Expected {expected}.")


def parse_head(folded: Folded, label: str | Sequence[int]) -> Node:
    """The head that a label such as "0.1", or a pair such as (0, 1), names."""
    require_heads(folded)
    text = ".".join(map(str, label)) if isinstance(label, tuple | list) else str(label)
    path = parse_path(folded, text)
    if len(path) != 1:
        raise LabelError(f"Expected one head, such as '0.0', got {label!r}.")
    return path[0]


def count_paths(nodes: Sequence[Node], max_length: int | None) -> int:
    """How many paths `list_paths` would give."""
    layers = sorted({node.layer for node in nodes})
    by_length = [1] + [0] * len(layers)
    for layer in layers:
        here = [node for node in nodes if node.layer == layer]
        heads = [node for node in here if node.is_head]
        # Each head extends every path so far, and each other node starts a new one.
        by_length[1:] = [count + len(heads) * shorter for shorter, count in pairwise(by_length)]
        by_length[1] += len(here) - len(heads)
    return sum(by_length if max_length is None else by_length[: max_length + 1])


def list_paths(nodes: Sequence[Node], max_length: int | None) -> list[Path]:
    """Every path over these heads and sources with at most `max_length` of them."""
    if max_length is not None:
        require_count("max_length", max_length, least=0)
    count = count_paths(nodes, max_length)
    if count > MAX_PATHS:
        raise TooLargeError(
            f"The model has {count:,} such paths, past the limit of {MAX_PATHS:,}. "
            "Pass max_length=, or top_k= where it is offered."
        )

    def beginning_with(path: Path) -> Iterator[Path]:
        yield path
        if len(path) != max_length:
            for node in nodes:
                if not path or (node.is_head and node.layer > path[-1].layer):
                    yield from beginning_with((*path, node))

    return in_order(list(beginning_with(())))
