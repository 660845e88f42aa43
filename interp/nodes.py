"""The parts of a circuit, such as a head or an MLP, and the labels that users know them by."""

import re
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """Listed in the order in which they act."""

    EMBED = "embed"
    QUERY = "q"
    KEY = "k"
    VALUE = "v"
    HEAD = "head"
    ATTENTION = "attn"
    """All of a layer's heads."""
    HOOK = "hook"
    """What a hook of the user's wrote in place of a head's output."""
    MLP = "mlp"
    NEURON = "neuron"
    LOGITS = "logits"


SIDES = (Kind.QUERY, Kind.KEY, Kind.VALUE)
"""The three inputs of a head."""
_RANK = {kind: rank for rank, kind in enumerate(Kind)}


class Node(NamedTuple):
    """Something that reads the residual stream, writes to it, or both.

    >>> [str(Node.parse(label)) for label in ("embed", "0.1", "1.2.k", "mlp0", "mlp0.7", "logits")]
    ['embed', '0.1', '1.2.k', 'mlp0', 'mlp0.7', 'logits']
    >>> Node.parse("1.2") == Node.head(1, 2)
    True
    """

    kind: Kind
    layer: int = 0
    index: int = 0  # type: ignore[assignment]  # It hides a method of tuples.
    """Which of its layer's heads or neurons it is, or belongs to."""

    @classmethod
    def head(cls, layer: int, index: int) -> "Node":
        return cls(Kind.HEAD, layer, index)

    @classmethod
    def parse(cls, label: str) -> "Node | None":
        """The node with this label, or None if no model could have one."""
        if label in (Kind.EMBED, Kind.LOGITS):
            return cls(Kind(label))
        if match := re.fullmatch(r"(attn|mlp|hook)(\d+)", label):
            return cls(Kind(match[1]), int(match[2]))
        if match := re.fullmatch(r"mlp(\d+)\.(\d+)", label):
            return cls(Kind.NEURON, int(match[1]), int(match[2]))
        if match := re.fullmatch(r"(\d+)\.(\d+)(?:\.([qkv]))?", label):
            return cls(Kind(match[3] or Kind.HEAD), int(match[1]), int(match[2]))
        return None

    @property
    def is_head(self) -> bool:
        return self.kind is Kind.HEAD

    @property
    def depth(self) -> int:
        """When it writes: the embeddings at -1, the heads of layer 0 at 0, its MLP at 1, and on."""
        if self.kind is Kind.EMBED:
            return -1
        return 2 * self.layer + 1 if self.kind in (Kind.MLP, Kind.NEURON) else 2 * self.layer

    @property
    def order(self) -> tuple[int, int, int]:
        """Sorts the nodes inside the layers, earliest first."""
        return self.layer, _RANK[self.kind], self.index

    def __str__(self) -> str:
        if self.is_head:
            return f"{self.layer}.{self.index}"
        if self.kind in SIDES:
            return f"{self.layer}.{self.index}.{self.kind}"
        if self.kind is Kind.NEURON:
            return f"mlp{self.layer}.{self.index}"
        if self.kind in (Kind.ATTENTION, Kind.MLP, Kind.HOOK):
            return f"{self.kind}{self.layer}"
        return str(self.kind)


def join_labels(*nodes: object) -> str:
    """The label of an edge or a path.

    >>> join_labels(Node.head(0, 1), Node(Kind.KEY, 1, 2))
    '0.1->1.2.k'
    """
    return "->".join(map(str, nodes))


def split_label(label: str) -> list[Node | None]:
    """The nodes along an edge or a path, which may be written with `→` and spaces."""
    stops = re.split("->|→", str(label).replace(" ", ""))
    return [Node.parse(stop) for stop in stops]
