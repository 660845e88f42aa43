"""Random graphs of each kind, compiled with numba.

Each builder fills `edges` and returns (vertices, edges, start, goal). The caller rejects a graph
with more edges than the layout holds; a builder may stop as soon as it has too many.
"""

from functools import partial

import numpy as np
from numpy.random import Generator

from interp.tasks.compiling import compiled
from interp.tasks.search.oracle import FAR, FORWARD, adjacency, distances

Graph = tuple[int, int, int, int]


@partial(compiled, inline="always")
def between(rng: Generator, low: int, high: int) -> int:
    """A uniform integer, both ends included."""
    return low + int(rng.random() * (high - low + 1))


@compiled
def _chain(edges: np.ndarray, n: int, length: int, way: int) -> int:
    """Hang a chain of new vertices from vertex 0 of a tree, leading out of it or into it."""
    for vertex in range(n, n + length):
        edges[vertex - 1, way] = vertex - 1 if vertex > n else 0
        edges[vertex - 1, 1 - way] = vertex
    return n + length


@compiled
def _pick(rng: Generator, counts: np.ndarray, allowed: np.ndarray) -> int:
    """Take an allowed vertex with weight ½ + count, or -1 if none is left."""
    total = 0
    for vertex in range(len(allowed)):
        total += allowed[vertex] * (1 + 2 * counts[vertex])
    left = int(rng.random() * total)
    for vertex in range(len(allowed)):
        left -= allowed[vertex] * (1 + 2 * counts[vertex])
        if left < 0:
            allowed[vertex] = False
            counts[vertex] += 1
            return vertex
    return -1


@compiled
def balanced(rng: Generator, edges: np.ndarray, size: int, depth: int) -> Graph:
    """Branches of about `depth` edges, a chain into the start, and a few scattered vertices."""
    branches = between(rng, 2, (size - 1) // depth) if depth else 1
    total = max(2, min(size, branches * depth + 1 + between(rng, 0, 5)))
    goal = max(depth, 1)
    spare = total - branches * goal - 1
    n = _chain(edges, 1, goal, FORWARD)
    for _ in range(branches - 1):
        longer = int(spare > 0 and rng.random() < 0.5)
        n, spare = _chain(edges, n, depth + longer, FORWARD), spare - longer
    n = _chain(edges, n, between(rng, 0, spare), 1 - FORWARD)
    m = n - 1
    degree = np.zeros((2, total), np.int64)
    for edge in range(m):
        degree[0, edges[edge, 0]] += 1
        degree[1, edges[edge, 1]] += 1
    for new in range(n, total):
        children = between(rng, 0, 3)
        parents = between(rng, int(children == 0), 3)
        allowed = np.ones(new, np.bool_)
        for _ in range(min(children, new)):
            edges[m, 0], edges[m, 1] = new, _pick(rng, degree[1], allowed)
            m += 1
        below = distances(edges[:m], adjacency(edges[:m], new + 1), new, FORWARD, -1)
        allowed = below[:new] == FAR
        for _ in range(parents):
            edges[m, 0], edges[m, 1] = _pick(rng, degree[0], allowed), new
            m += int(edges[m, 0] >= 0)
        if m > size:
            break
    return total, m, 0, goal


@compiled
def random_dag(rng: Generator, edges: np.ndarray, size: int, test: bool) -> Graph:
    """Each vertex takes one to three earlier ones as parents. Start and goal are arbitrary."""
    n, m = between(rng, 3, size - 1), 0
    for vertex in range(1, n):
        first = m
        wanted = min(vertex, max(1, between(rng, 0, 5) - 2))
        while m < first + wanted:
            edges[m, 0], edges[m, 1] = between(rng, 0, vertex - 1), vertex
            repeated = False
            for earlier in range(first, m):
                repeated |= edges[earlier, 0] == edges[m, 0]
            m += int(not repeated)
        if m > size:
            break
    eligible = n if test else n - 1
    start = between(rng, 0, eligible - 1)
    return n, m, start, (start + between(rng, 1, eligible - 1)) % eligible


@compiled
def star(rng: Generator, edges: np.ndarray, size: int, shortest: int, longest: int) -> Graph:
    """Equal chains from the start, uniform over the (length, count) pairs that fit."""
    length, count = size, size
    while length * count >= size:
        length, count = between(rng, shortest, longest), between(rng, 1, (size - 1) // shortest)
    n = 1
    for _ in range(count):
        n = _chain(edges, n, length, FORWARD)
    return n, n - 1, 0, length


@compiled
def comb(edges: np.ndarray, depth: int) -> Graph:
    """Two chains from the start, and a new vertex pointing at each vertex of the goal's chain."""
    n = _chain(edges, _chain(edges, 1, depth, FORWARD), depth, FORWARD)
    for tooth in range(depth):
        edges[n - 1 + tooth, 0], edges[n - 1 + tooth, 1] = n + tooth, tooth + 1
    return n + depth, n + depth - 1, 0, depth
