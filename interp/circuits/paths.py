"""Paths through a Transformer: their labels, and how many there are.

A path starts at the embeddings, at an MLP's output or at what a hook wrote, and then passes
through heads of rising layer. The empty path is `direct`. If asked, it passes through MLPs and
neurons too, in place of starting at them.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from interp.errors import LabelError, TooLargeError, UnsupportedError, require_count
from interp.models.transformer.folded import Folded
from interp.nodes import Node, join_labels, split_label
from interp.results import plain_label

MAX_PATHS = 100_000
DIRECT = "direct"

Path = tuple[Node, ...]
Through = Mapping[Node, int]
"""The MLPs and neurons that paths pass through, each with the depth under which it reads."""
NO_MLPS: Through = frozendict()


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


def _reach(node: Node, through: Through) -> int:
    """A path can go on to this node from any at a lower depth. Nothing leads to a source."""
    return node.depth if node.is_head else through.get(node, 0)


def count_paths(nodes: Sequence[Node], max_length: int | None, through: Through = NO_MLPS) -> int:
    """How many paths `list_paths` would give."""
    ending_at: defaultdict[int, Counter[int]] = defaultdict(Counter)  # By depth, and by length.
    alike = Counter((node.depth, _reach(node, through)) for node in nodes)
    for (depth, reach), n_nodes in sorted(alike.items()):
        arriving = Counter({0: 1})
        for earlier in range(reach):
            arriving.update(ending_at[earlier])
        for length, count in arriving.items():
            if length != max_length:
                ending_at[depth][length + 1] += n_nodes * count
    return 1 + sum(by_length.total() for by_length in ending_at.values())


def list_paths(
    nodes: Sequence[Node], max_length: int | None, through: Through = NO_MLPS
) -> list[Path]:
    """Every path over these nodes with at most `max_length` of them."""
    if max_length is not None:
        require_count("max_length", max_length, least=0)
    count = count_paths(nodes, max_length, through)
    if count > MAX_PATHS:
        raise TooLargeError(
            f"The model has {count:,} such paths, past the limit of {MAX_PATHS:,}. "
            "Pass max_length=, or top_k= where it is offered."
        )

    def beginning_with(path: Path) -> Iterator[Path]:
        yield path
        if len(path) != max_length:
            for node in nodes:
                if not path or path[-1].depth < _reach(node, through):
                    yield from beginning_with((*path, node))

    return in_order(list(beginning_with(())))
