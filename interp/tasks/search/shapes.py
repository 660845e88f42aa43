"""Random graphs of each kind, compiled with numba.

Each builder writes into `edges`, which is reused from one graph to the next, and returns a `Shape`.
The caller rejects a graph with more edges than the layout holds, so a builder may stop as soon as
it has too many.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from interp.tasks.compiling import compiled, inlined
from interp.tasks.search.oracle import (
    BACKWARD,
    FAR,
    FORWARD,
    NONE,
    SOURCE,
    TARGET,
    distances,
    link,
)

ROOT = 0
"""The start of every graph but a random one."""
MOST_EXTRA_VERTICES = 5
"""In a balanced graph, beyond those that its branches need."""
MOST_NEIGHBOURS = 3
"""The children, and also the parents, that a scattered vertex is given."""
PARENT_COUNTS = (1, 1, 1, 1, 2, 3)
"""A vertex of a random graph draws one of these."""
SPARE_EDGES = 2 * MOST_NEIGHBOURS
"""The room that `edges` needs beyond the layout's size: what one last vertex can add."""


class Shape(NamedTuple):
    """A graph on the vertices from 0 to `n_vertices - 1`, in the first rows of `edges`."""

    n_vertices: int
    n_edges: int
    start: int
    goal: int


@inlined
def between(rng: Generator, low: int, high: int) -> int:
    """A uniform integer, both ends included."""
    return low + int(rng.random() * (high - low + 1))


@compiled
def _add_edge(edges: np.ndarray, n_edges: int, source: int, target: int) -> int:
    """Returns the new number of edges."""
    edges[n_edges, SOURCE] = source
    edges[n_edges, TARGET] = target
    return n_edges + 1


@compiled
def _add_chain(edges: np.ndarray, n_vertices: int, length: int, way: int) -> int:
    """Hang new vertices from the root of a tree, in a chain that leads out of it or into it.

    Returns the new number of vertices. A tree has one edge fewer.
    """
    previous = ROOT
    for vertex in range(n_vertices, n_vertices + length):
        n_edges = vertex - 1
        if way == FORWARD:
            _add_edge(edges, n_edges, previous, vertex)
        else:
            _add_edge(edges, n_edges, vertex, previous)
        previous = vertex
    return n_vertices + length


@compiled
def balanced(rng: Generator, edges: np.ndarray, size: int, depth: int) -> Shape:
    """Branches of about `depth` edges, a chain into the start, and a few scattered vertices."""
    n_branches = between(rng, 2, (size - 1) // depth) if depth > 0 else 1
    n_vertices = 1 + n_branches * depth + between(rng, 0, MOST_EXTRA_VERTICES)
    n_vertices = max(2, min(size, n_vertices))
    goal_depth = max(depth, 1)
    n_spare = n_vertices - 1 - n_branches * goal_depth

    n_in_tree = _add_chain(edges, 1, goal_depth, FORWARD)
    goal = n_in_tree - 1
    for _ in range(n_branches - 1):
        length = depth
        if n_spare > 0 and rng.random() < 0.5:
            length += 1
            n_spare -= 1
        n_in_tree = _add_chain(edges, n_in_tree, length, FORWARD)
    n_in_tree = _add_chain(edges, n_in_tree, between(rng, 0, n_spare), BACKWARD)

    n_edges = _scatter(rng, edges, size, n_in_tree, n_vertices)
    return Shape(n_vertices, n_edges, ROOT, goal)


@inlined
def _scatter(rng: Generator, edges: np.ndarray, size: int, n_in_tree: int, n_vertices: int) -> int:
    """Join each remaining vertex to a few earlier ones, making no cycle. Returns the edge count."""
    n_edges = n_in_tree - 1
    degrees = np.zeros((2, n_vertices), np.int64)
    out_degree = degrees[SOURCE]
    in_degree = degrees[TARGET]
    for edge in range(n_edges):
        out_degree[edges[edge, SOURCE]] += 1
        in_degree[edges[edge, TARGET]] += 1

    for new in range(n_in_tree, n_vertices):
        n_children = between(rng, 0, MOST_NEIGHBOURS)
        fewest_parents = 1 if n_children == 0 else 0
        n_parents = between(rng, fewest_parents, MOST_NEIGHBOURS)

        may_be_child = np.ones(new, np.bool_)
        for _ in range(min(n_children, new)):
            child = _take_vertex(rng, in_degree, may_be_child)
            n_edges = _add_edge(edges, n_edges, new, child)

        from_new = distances(link(edges[:n_edges], new + 1), new, FORWARD, NONE)
        may_be_parent = from_new[:new] == FAR  # An edge from a descendant would close a cycle.
        for _ in range(n_parents):
            parent = _take_vertex(rng, out_degree, may_be_parent)
            if parent != NONE:
                n_edges = _add_edge(edges, n_edges, parent, new)
        if n_edges > size:
            break
    return n_edges


@compiled
def _take_vertex(rng: Generator, degree: np.ndarray, allowed: np.ndarray) -> int:
    """Draw an allowed vertex with weight ½ + degree, or `NONE` if none is left.

    Its degree goes up, and it is no longer allowed. The weights are doubled, to be whole numbers.
    """
    total_weight = 0
    for vertex in range(len(allowed)):
        if allowed[vertex]:
            total_weight += 1 + 2 * degree[vertex]
    weight_to_pass = int(rng.random() * total_weight)
    for vertex in range(len(allowed)):
        if allowed[vertex]:
            weight_to_pass -= 1 + 2 * degree[vertex]
        if weight_to_pass < 0:
            allowed[vertex] = False
            degree[vertex] += 1
            return vertex
    return NONE


@compiled
def random_dag(rng: Generator, edges: np.ndarray, size: int, test: bool) -> Shape:
    """Each vertex takes one to three earlier ones as parents. Start and goal are arbitrary."""
    n_vertices = between(rng, 3, size - 1)
    n_edges = 0
    for vertex in range(1, n_vertices):
        n_parents = min(vertex, PARENT_COUNTS[between(rng, 0, len(PARENT_COUNTS) - 1)])
        first_edge = n_edges
        while n_edges < first_edge + n_parents:
            parent = between(rng, 0, vertex - 1)
            if not _has_source(edges, first_edge, n_edges, parent):
                n_edges = _add_edge(edges, n_edges, parent, vertex)
        if n_edges > size:
            break

    n_eligible = n_vertices if test else n_vertices - 1  # Training leaves out the last vertex.
    start = between(rng, 0, n_eligible - 1)
    goal = (start + between(rng, 1, n_eligible - 1)) % n_eligible  # Any but the start.
    return Shape(n_vertices, n_edges, start, goal)


@inlined
def _has_source(edges: np.ndarray, first: int, stop: int, source: int) -> bool:
    """Whether one of `edges[first:stop]` leaves this vertex."""
    found = False
    for edge in range(first, stop):
        if edges[edge, SOURCE] == source:
            found = True
    return found


@compiled
def star(rng: Generator, edges: np.ndarray, size: int, shortest: int, longest: int) -> Shape:
    """Equal chains from the start, uniform over the (length, number) pairs that fit."""
    while True:
        length = between(rng, shortest, longest)
        n_chains = between(rng, 1, (size - 1) // shortest)
        if 1 + n_chains * length <= size:
            break
    n_vertices = 1
    for _ in range(n_chains):
        n_vertices = _add_chain(edges, n_vertices, length, FORWARD)
    goal = length  # The end of the first chain.
    return Shape(n_vertices, n_vertices - 1, ROOT, goal)


@compiled
def comb(edges: np.ndarray, depth: int) -> Shape:
    """Two chains from the start, and a new vertex pointing at each vertex of the goal's chain."""
    n_vertices = _add_chain(edges, 1, depth, FORWARD)
    goal = n_vertices - 1
    n_vertices = _add_chain(edges, n_vertices, depth, FORWARD)
    n_edges = n_vertices - 1
    for vertex in range(1, goal + 1):
        tooth = n_vertices
        n_edges = _add_edge(edges, n_edges, tooth, vertex)
        n_vertices += 1
    return Shape(n_vertices, n_edges, ROOT, goal)
