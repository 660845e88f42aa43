"""Where each vertex goes on a map.

Edges run left to right, each chain keeps to one lane, and long graphs wind back and forth like
lines of a ploughed field. A graph with too many lanes for that is bent into a ring.
"""

import itertools
import math
from collections.abc import Hashable

import networkx as nx

from interp.tasks.search.question import Question

MOST_COLUMNS, MOST_LANES = 27, 30
Places = dict[Hashable, tuple[float, float]]


def _lanes(question: Question) -> dict[Hashable, tuple[int, int]]:
    graph, tree = question.to_networkx(), nx.DiGraph()
    tree.add_edges_from(nx.bfs_edges(graph, question.start))
    column = nx.shortest_path_length(tree, question.start)
    for root in (question.start, *graph):
        queue = list(column) if root == question.start else [root] * (root not in column)
        column.setdefault(root, 0)
        tree.add_node(root)
        for vertex in queue:
            for other in nx.all_neighbors(graph, vertex):
                if other not in column:
                    column[other] = column[vertex] + (1 if graph.has_edge(vertex, other) else -1)
                    tree.add_edge(vertex, other)
                    queue.append(other)
    order, height = list(nx.topological_sort(tree)), dict[Hashable, int]()
    for vertex in reversed(order):
        height[vertex] = 1 + max((height[child] for child in tree[vertex]), default=0)
    lane: dict[Hashable, int] = {}
    taken: set[tuple[int, int]] = set()
    for vertex in sorted(order, key=lambda vertex: -height[vertex]):
        chain = [] if vertex in lane else [vertex]
        while chain and (
            onward := [
                v for v in tree[chain[-1]] if all(column[v] != column[u] for u in chain[-2:])
            ]
        ):
            chain.append(max(onward, key=height.__getitem__))
        near = next((lane[parent] for parent in tree.predecessors(vertex)), 0)
        nearest_first = (near + way * step for step in itertools.count() for way in (1, -1))
        free = next(x for x in nearest_first if all((column[v], x) not in taken for v in chain))
        lane |= dict.fromkeys(chain, free)
        taken |= {(column[v], free) for v in chain}
    left, top = min(column.values()), min(lane.values())
    return {vertex: (column[vertex] - left, lane[vertex] - top) for vertex in graph}


def lay_out(question: Question) -> Places:
    """Places that are at least about one unit apart."""
    cells = _lanes(question)
    columns, lanes = (1 + max(cell[axis] for cell in cells.values()) for axis in (0, 1))
    if lanes > MOST_LANES:
        hub, turn = cells[question.start][0], 2 * math.pi / lanes
        radius = {
            x: lanes / 8 + 1.2 * (x - hub if x > hub else columns - x) for x in range(columns)
        }
        ring = {
            v: (radius[x] * math.cos(turn * y), radius[x] * math.sin(turn * y))
            for v, (x, y) in cells.items()
        }
        return ring | {question.start: (0.0, 0.0)}
    if columns <= MOST_COLUMNS:  # A short graph is stretched, which parts its slanting edges.
        return {v: (x * max(1, min(2, 16 / columns)), float(y)) for v, (x, y) in cells.items()}
    across = math.ceil(columns / math.ceil(columns / MOST_COLUMNS))
    places, top = {}, 0.0
    for band in range(math.ceil(columns / across)):
        inside = {v: cell for v, cell in cells.items() if cell[0] // across == band}
        used = sorted({y for _, y in inside.values()}, reverse=bool(band % 2))
        for vertex, (x, y) in inside.items():
            row = used.index(y)
            places[vertex] = (across - 1 - x % across if band % 2 else x % across) + 0.0, top + row
        top += len(used) + 0.6
    return _round_turns(places, cells, across)


def _round_turns(places: Places, cells: dict[Hashable, tuple[int, int]], across: int) -> Places:
    """Push the outer lanes further out at each turn."""
    turns: dict[int, list[Hashable]] = {}
    for vertex, (x, _) in cells.items():
        if x % across == across - 1 or (x and x % across == 0):
            turns.setdefault(x, []).append(vertex)
    moved = dict(places)
    for x, vertices in turns.items():
        way = 1 if (x - 1) // across % 2 == 0 else -1
        inner_first = sorted(vertices, key=lambda v: places[v][1], reverse=x % across > 0)
        for rank, vertex in enumerate(inner_first):
            moved[vertex] = places[vertex][0] + way * 0.45 * rank, places[vertex][1]
    return moved
