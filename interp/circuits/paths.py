"""Paths through a Transformer: their labels, and how many there are.

A path starts at the embeddings, at an MLP's output or at what a hook wrote, and then passes
through heads of rising layer. The empty path is `direct`.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from interp.circuits.folded import Folded
from interp.errors import LabelError, TooLargeError, UnsupportedError, require_count
from interp.results import plain_label

MAX_PATHS = 100_000
HOOK, MLP = 10**6, 10**6 + 1
"""The indices that sources other than heads take within their layer."""


class Node(NamedTuple):
    layer: int
    unit: int

    @property
    def is_head(self) -> bool:
        return self.unit < HOOK

    def __str__(self) -> str:
        if self.is_head:
            return f"{self.layer}.{self.unit}"
        return f"{'mlp' if self.unit == MLP else 'hook'}{self.layer}"


Path = tuple[Node, ...]


def label_of(path: Path) -> str:
    return "->".join(map(str, path)) or "direct"


def in_order(paths: Collection[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path), path))


def heads_of(folded: Folded, below: int | None = None) -> list[Node]:
    layers = range(len(folded.layers))[:below]
    return [Node(layer, unit) for layer in layers for unit in range(folded.n_heads)]


def require_heads(folded: Folded) -> None:
    if not folded.layers:
        raise UnsupportedError("This tool is about attention heads, and the model has no layers.")


def parse_path(folded: Folded, label: str, below: int | None = None) -> Path:
    """The heads that a label names, all in layers under `below`."""
    text, layers = plain_label(label), len(folded.layers) if below is None else below
    if text == "direct":
        return ()
    matches = [re.fullmatch(r"(\d+)\.(\d+)", part) for part in text.split("->")]
    path = tuple(Node(int(match[1]), int(match[2])) for match in matches if match)
    rising = all(a.layer < b.layer for a, b in pairwise(path))
    if len(path) < len(matches) or not rising or not set(path) <= set(heads_of(folded, layers)):
        heads = f" or heads from 0.0 to {layers - 1}.{folded.n_heads - 1}" * bool(layers)
        joined = ", joined by '->' in rising layers" * (layers > 1)
        raise LabelError(f"Unknown path {label!r}. Expected 'direct'{heads}{joined}.")
    return path


def parse_head(folded: Folded, label: str | Sequence[int]) -> Node:
    require_heads(folded)
    text = ".".join(map(str, label)) if isinstance(label, tuple | list) else str(label)
    if len(path := parse_path(folded, text)) != 1:
        raise LabelError(f"Expected one head, such as '0.0', got {label!r}.")
    return path[0]


def count_paths(nodes: Sequence[Node], max_length: int | None) -> int:
    layers = sorted({node.layer for node in nodes})
    by_length = [1] + [0] * len(layers)
    for layer in layers:
        heads = sum(node.layer == layer and node.is_head for node in nodes)
        by_length[1:] = [n + heads * shorter for shorter, n in pairwise(by_length)]
        by_length[1] += sum(node.layer == layer for node in nodes) - heads
    return sum(by_length[: None if max_length is None else max_length + 1])


def list_paths(nodes: Sequence[Node], max_length: int | None) -> list[Path]:
    """Every path over these heads and sources with at most `max_length` of them."""
    if max_length is not None:
        require_count("max_length", max_length, least=0)
    if (count := count_paths(nodes, max_length)) > MAX_PATHS:
        raise TooLargeError(
            f"The model has {count:,} such paths, past the limit of {MAX_PATHS:,}. "
            "Pass max_length=, or top_k= where it is offered."
        )

    def extend(path: Path) -> Iterator[Path]:
        yield path
        if len(path) != max_length:
            for node in nodes:
                if not path or (node.is_head and node.layer > path[-1].layer):
                    yield from extend((*path, node))

    return in_order(list(extend(())))
