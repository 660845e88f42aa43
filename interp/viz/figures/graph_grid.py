"""A graph on a grid, where edges run left to right and each chain of vertices keeps to one lane."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import networkx as nx

from interp.tasks.search.question import Question

Numbers = dict[Hashable, int]
"""One for each vertex."""


class Cell(NamedTuple):
    column: int
    lane: int


Cells = dict[Hashable, Cell]


def on_a_grid(question: Question) -> Cells:
    """A cell of its own for each vertex. Columns and lanes are counted from 0."""
    graph = question.to_networkx()
    forest, columns = _spanning_forest(graph, question.start)
    lanes = _choose_lanes(forest, columns)
    left = min(columns.values())
    top = min(lanes.values())
    return {vertex: Cell(columns[vertex] - left, lanes[vertex] - top) for vertex in graph}


def _spanning_forest(graph: nx.DiGraph, start: Hashable) -> tuple[nx.DiGraph, Numbers]:
    """Trees that between them hold every vertex, and each vertex's column.

    A vertex that the start can reach has its distance from the start as its column.
    """
    forest = nx.DiGraph()
    forest.add_edges_from(nx.bfs_edges(graph, start))
    columns = nx.shortest_path_length(forest, start)
    _grow(forest, columns, graph, list(columns))
    for vertex in graph:
        if vertex not in columns:  # It is in a part that is not joined to the rest.
            columns[vertex] = 0
            forest.add_node(vertex)
            _grow(forest, columns, graph, [vertex])
    return forest, columns


def _grow(forest: nx.DiGraph, columns: Numbers, graph: nx.DiGraph, queue: list[Hashable]) -> None:
    """Add all that is joined to the queue: a column to the right along an edge, left against."""
    for vertex in queue:
        for neighbour in nx.all_neighbors(graph, vertex):
            if neighbour not in columns:
                step = 1 if graph.has_edge(vertex, neighbour) else -1
                columns[neighbour] = columns[vertex] + step
                forest.add_edge(vertex, neighbour)
                queue.append(neighbour)


def _choose_lanes(forest: nx.DiGraph, columns: Numbers) -> Numbers:
    """Tallest first, each chain takes the free lane nearest to the one that it branches from."""
    parents_first = list(nx.topological_sort(forest))
    heights: Numbers = {}
    for vertex in reversed(parents_first):
        heights[vertex] = 1 + max((heights[child] for child in forest[vertex]), default=0)

    lanes: Numbers = {}
    taken: set[tuple[int, int]] = set()
    for head in sorted(parents_first, key=lambda vertex: -heights[vertex]):
        if head in lanes:
            continue
        chain = _chain_from(head, forest, columns, heights)
        parent = next(forest.predecessors(head), None)
        for lane in _outward_from(lanes.get(parent, 0)):
            if all((columns[vertex], lane) not in taken for vertex in chain):
                break
        for vertex in chain:
            lanes[vertex] = lane
            taken.add((columns[vertex], lane))
    return lanes


def _chain_from(
    head: Hashable, forest: nx.DiGraph, columns: Numbers, heights: Numbers
) -> list[Hashable]:
    """Follow the tallest child for as long as there is one that does not double back."""
    chain = [head]
    while True:
        just_used = [columns[vertex] for vertex in chain[-2:]]
        onward = [child for child in forest[chain[-1]] if columns[child] not in just_used]
        if not onward:
            return chain
        chain.append(max(onward, key=lambda child: heights[child]))


def _outward_from(lane: int) -> Iterator[int]:
    yield lane
    for distance in itertools.count(1):
        yield lane + distance
        yield lane - distance
