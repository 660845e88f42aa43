"""The right answers to search questions, by breadth-first search compiled with numba."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.compiling import compiled, inlined
from interp.tasks.search.layout import (
    EDGE,
    EDGE_TOKENS,
    N_MARKERS,
    PAD,
    PATH,
    QUERY,
    QUERY_TOKENS,
    size_of,
)

# The columns of an array of edges.
SOURCE = 0
TARGET = 1
# A way of following edges is the column at which a step begins.
FORWARD = SOURCE
BACKWARD = TARGET

FAR = 2**30
"""The distance to a vertex that cannot be reached."""
NONE = -1
"""In place of a vertex, an edge, a position or a depth, where compiled code has none to give."""


class Solution(NamedTuple):
    """Which ids are right answers to each question, and how hard it is."""

    valid: Bool[Tensor, "batch out"]
    lookahead: Int[Tensor, " batch"]
    """-1 where the goal cannot be reached."""


def solve(toks: Int[Tensor, "batch pos"]) -> Solution:
    """Valid answers and lookahead of each question, with or without cycles."""
    size = size_of(toks.shape[1])
    valid, lookaheads, malformed_row = _solve(toks.long().contiguous().cpu().numpy(), size)
    if malformed_row != NONE:
        raise InputError(
            f"Sequence {malformed_row} is not a search question of size {size}: expected "
            f"'pad … E u v … Q s g P s …' with names from 1 to {size}."
        )
    return Solution(
        valid=torch.from_numpy(valid).to(toks.device),
        lookahead=torch.from_numpy(lookaheads).to(toks.device),
    )


def distance_matrix(toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch name name"]:
    """Edges on a shortest path between every two name ids, or `FAR`."""
    matrices = _distance_matrices(toks.contiguous().cpu().numpy(), size_of(toks.shape[1]))
    return torch.from_numpy(matrices).to(toks.device)


# Searching a graph


class Graph(NamedTuple):
    """For each way and each vertex, a linked list of the edges that leave it, ended by `NONE`."""

    edges: Int[np.ndarray, "edge 2"]
    first_edge: Int[np.ndarray, "vertex way"]
    next_edge: Int[np.ndarray, "edge way"]


@inlined
def link(edges: np.ndarray, n_vertices: int) -> Graph:
    """The graph with these edges, on the vertices from 0 to `n_vertices - 1`."""
    both = np.full((n_vertices + len(edges), 2), NONE, np.int32)  # Faster than two arrays.
    first_edge = both[:n_vertices]
    next_edge = both[n_vertices:]
    for edge in range(len(edges)):
        for way in (FORWARD, BACKWARD):
            vertex = edges[edge, way]
            next_edge[edge, way] = first_edge[vertex, way]
            first_edge[vertex, way] = edge
    return Graph(edges, first_edge, next_edge)


@inlined
def distances(graph: Graph, root: int, way: int, avoid: int) -> np.ndarray:
    """Edges from `root` to each vertex, or backward to it, never through the vertex `avoid`."""
    edges, first_edge, next_edge = graph
    n_vertices = len(first_edge)
    far_end = 1 - way  # The other column.
    both = np.full((2, n_vertices), FAR, np.int32)  # One allocation is faster than two.
    distance = both[0]
    queue = both[1]
    distance[root] = 0
    queue[0] = root
    n_queued = 1
    n_visited = 0
    while n_visited < n_queued:
        vertex = queue[n_visited]
        n_visited += 1
        edge = first_edge[vertex, way]
        while edge >= 0:  # Not NONE. Written so, numba need not allow for a negative index.
            neighbour = edges[edge, far_end]
            if distance[neighbour] == FAR and neighbour != avoid:
                distance[neighbour] = distance[vertex] + 1
                queue[n_queued] = neighbour
                n_queued += 1
            edge = next_edge[edge, way]
    return distance


@compiled
def lookahead(graph: Graph, current: int, step: int, goal: int) -> int:
    """How deep a search from `current` goes to meet the goal or exhaust the rivals of `step`."""
    from_current = distances(graph, current, FORWARD, NONE)
    from_step = distances(graph, step, FORWARD, NONE)
    deepest_rival = 0
    for vertex in range(len(from_current)):
        # A vertex belongs to a rival if `step` brings it no nearer.
        if from_current[vertex] < FAR and from_current[vertex] <= from_step[vertex]:
            deepest_rival = max(deepest_rival, from_current[vertex])
    return min(from_current[goal], deepest_rival)


# Rows of tokens


@compiled
def read_row(row: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """A row's edges and the position of its `Q`, which is `NONE` if the row is malformed."""
    edges = np.empty((size + 1, 2), np.int32)
    n_edges = 0
    at = 0
    while at < len(row) and row[at] == size + PAD:
        at += 1
    while at + EDGE_TOKENS <= len(row) and row[at] == size + EDGE:
        edges[n_edges, SOURCE] = row[at + 1]
        edges[n_edges, TARGET] = row[at + 2]
        n_edges += 1
        at += EDGE_TOKENS

    path_at = at + QUERY_TOKENS
    path_length = len(row) - path_at
    has_markers = path_length > 0 and row[at] == size + QUERY and row[path_at - 1] == size + PATH
    n_places_for_names = 2 * n_edges + 2 + path_length  # The edges, the query and the path.
    is_well_formed = has_markers and _count_names(row, size) == n_places_for_names
    return edges[:n_edges], at if is_well_formed else NONE


@inlined
def _count_names(row: np.ndarray, size: int) -> int:
    count = 0
    for token in row:
        if 1 <= token <= size:
            count += 1
    return count


@compiled
def _solve(toks: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, int]:
    """A `Solution`'s two arrays, and the first row that is malformed, or `NONE`."""
    n_names = size + 1  # With the unused id 0.
    valid = np.zeros((len(toks), n_names + N_MARKERS), np.bool_)
    lookaheads = np.full(len(toks), NONE, np.int64)
    for row in range(len(toks)):
        edges, query_at = read_row(toks[row], size)
        if query_at == NONE:
            return valid, lookaheads, row
        goal = toks[row, query_at + 2]  # Q start goal
        current = toks[row, -1]
        if goal != current:
            lookaheads[row] = _solve_one(link(edges, n_names), current, goal, valid[row])
    return valid, lookaheads, NONE


@inlined
def _solve_one(graph: Graph, current: int, goal: int, valid: np.ndarray) -> int:
    """Mark the right answers in `valid`, and give the lookahead, or `NONE` if there are none."""
    to_goal = distances(graph, goal, BACKWARD, current)
    nearest = FAR
    for source, child in graph.edges:
        if source == current and to_goal[child] < FAR:
            valid[child] = True
            nearest = min(nearest, to_goal[child])
    if nearest == FAR:
        return NONE
    # Where several steps begin a shortest path, the easiest sets the lookahead.
    easiest = FAR
    for source, child in graph.edges:
        if source == current and to_goal[child] == nearest:
            easiest = min(easiest, lookahead(graph, current, child, goal))
    return easiest


@compiled
def _distance_matrices(toks: np.ndarray, size: int) -> np.ndarray:
    n_names = size + 1
    matrices = np.empty((len(toks), n_names, n_names), np.int32)
    for row in range(len(toks)):
        edges, _ = read_row(toks[row], size)
        graph = link(edges, n_names)
        for root in range(n_names):
            matrices[row, root] = distances(graph, root, FORWARD, NONE)
    return matrices
