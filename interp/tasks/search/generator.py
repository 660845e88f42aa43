"""From random graphs to token rows: the benchmark's filters, naming and edge shuffling."""

import numpy as np
from numpy.random import Generator

from interp.tasks.compiling import compiled
from interp.tasks.search import shapes
from interp.tasks.search.layout import EDGE, PAD, PATH, QUERY
from interp.tasks.search.oracle import BACKWARD, FAR, FORWARD, adjacency, distances, lookahead
from interp.tasks.search.shapes import between

KINDS = ("balanced", "random", "star", "comb")
BALANCED, RANDOM, STAR = range(3)
MAX_PATHS = 64


@compiled
def _paths(
    edges: np.ndarray,
    links: np.ndarray,
    to_goal: np.ndarray,
    start: int,
    shortest: bool,
    found: np.ndarray,
) -> int:
    """List paths to the goal as rows of `found`, and count them, stopping past the limit."""
    n = len(to_goal)
    path, untried = np.empty(n, np.int32), np.empty(n, np.int32)
    path[0], untried[0] = start, links[FORWARD, start]
    depth, count = 0, 0
    while depth >= 0 and count <= MAX_PATHS:
        edge = untried[depth]
        if edge < 0:
            depth -= 1
            continue
        untried[depth] = links[FORWARD, n + edge]
        child = edges[edge, 1]
        if to_goal[child] < (to_goal[path[depth]] if shortest else FAR):
            depth += 1
            path[depth], untried[depth] = child, links[FORWARD, child]
            if to_goal[child] == 0:
                for step in range(depth + 1):
                    found[count, step] = path[step]
                count += 1
    return count


@compiled
def _has_one_right_choice(edges: np.ndarray, to_goal: np.ndarray, start: int) -> bool:
    children, right = 0, 0
    for edge in range(len(edges)):
        if edges[edge, 0] == start:
            children += 1
            right += to_goal[edges[edge, 1]] < FAR
    return children >= 2 and right == 1


@compiled
def _shuffle(rng: Generator, items: np.ndarray, first: int) -> None:
    for i in range(first):
        j = between(rng, i, len(items) - 1)
        items[i], items[j] = items[j], items[i]


@compiled
def _write(
    row: np.ndarray,
    size: int,
    edges: np.ndarray,
    order: np.ndarray,
    names: np.ndarray,
    goal: int,
    walked: np.ndarray,
) -> None:
    at = len(row) - 3 * len(edges) - 4 - len(walked)
    row[:at] = size + PAD
    for edge in order:
        row[at], row[at + 1], row[at + 2] = (
            size + EDGE,
            names[edges[edge, 0]],
            names[edges[edge, 1]],
        )
        at += 3
    row[at], row[at + 1], row[at + 2] = size + QUERY, names[walked[0]], names[goal]
    row[at + 3] = size + PATH
    for step in range(len(walked)):
        row[at + 4 + step] = names[walked[step]]


@compiled
def generate(
    rng: Generator, count: int, size: int, kind: int, low: int, high: int, later: bool, test: bool
) -> np.ndarray:
    """Token rows with lookaheads from `low` to `high`.

    `later` also asks steps after the first. `test` applies the benchmark's test filter.
    """
    toks = np.empty((count, 3 * size + 5), np.int64)
    buffer = np.empty((size + 8, 2), np.int32)
    paths = np.empty((MAX_PATHS + 1, size), np.int32)
    names = np.arange(1, size + 1)
    made, target = 0, between(rng, low, high)
    while made < count:
        if kind == BALANCED:
            n, m, start, goal = shapes.balanced(rng, buffer, size, target)
        elif kind == RANDOM:
            n, m, start, goal = shapes.random_dag(rng, buffer, size, test)
        elif kind == STAR:
            n, m, start, goal = shapes.star(rng, buffer, size, low, high)
        else:
            n, m, start, goal = shapes.comb(buffer, target)
        if m > size:
            continue
        edges = buffer[:m]
        links = adjacency(edges, n)
        to_goal = distances(edges, links, goal, BACKWARD, -1)
        if to_goal[start] == FAR or (test and kind == RANDOM and to_goal[start] < 2):
            continue
        if test and not _has_one_right_choice(edges, to_goal, start):
            continue
        if test and _paths(edges, links, to_goal, start, False, paths) > MAX_PATHS:
            continue
        routes = _paths(edges, links, to_goal, start, True, paths)
        if routes > MAX_PATHS:
            continue
        order = np.arange(m)
        _shuffle(rng, order, m)
        _shuffle(rng, names, n)
        steps = min(to_goal[start], 3 * (size - m) + 1) if later else 1
        for path in paths[: 1 if test else routes]:
            for step in range(steps):
                if made < count and (
                    kind != BALANCED
                    or lookahead(edges, links, path[step], path[step + 1], goal) == target
                ):
                    _write(toks[made], size, edges, order, names, goal, path[: step + 1])
                    made, target = made + 1, between(rng, low, high)
    return toks
