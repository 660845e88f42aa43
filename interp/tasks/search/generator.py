"""From random graphs to token rows: the benchmark's filters, naming and edge shuffling."""

import numpy as np
from numpy.random import Generator

from interp.tasks.compiling import compiled
from interp.tasks.search import shapes
from interp.tasks.search.layout import (
    EDGE,
    EDGE_TOKENS,
    LEAST_TOKENS,
    PAD,
    PATH,
    QUERY,
    QUERY_TOKENS,
)
from interp.tasks.search.oracle import (
    BACKWARD,
    FAR,
    FORWARD,
    NONE,
    SOURCE,
    TARGET,
    Graph,
    distances,
    link,
    lookahead,
)
from interp.tasks.search.shapes import SPARE_EDGES, between

KINDS = ("balanced", "random", "star", "comb")
BALANCED = KINDS.index("balanced")
RANDOM = KINDS.index("random")
STAR = KINDS.index("star")

MAX_PATHS = 64
"""A graph with more paths to the goal than this is rejected."""


@compiled
def generate(
    rng: Generator,
    count: int,
    size: int,
    kind: int,
    least_lookahead: int,
    most_lookahead: int,
    any_step: bool,
    test: bool,
) -> np.ndarray:
    """Draw graphs until they have given `count` questions, as rows of tokens.

    A graph gives a question for each shortest path to its goal, or with `any_step`, for each step
    of each. With `test` it gives one, if it passes the benchmark's test filter. `kind` is a place
    in `KINDS`.
    """
    length = EDGE_TOKENS * size + LEAST_TOKENS
    toks = np.empty((count, length), np.int64)
    edges = np.empty((size + SPARE_EDGES, 2), np.int32)
    paths = np.empty((MAX_PATHS + 1, size), np.int32)
    names = np.arange(1, size + 1)

    n_made = 0
    wanted_lookahead = between(rng, least_lookahead, most_lookahead)
    while n_made < count:
        # Draw a graph.
        if kind == BALANCED:
            shape = shapes.balanced(rng, edges, size, wanted_lookahead)
        elif kind == RANDOM:
            shape = shapes.random_dag(rng, edges, size, test)
        elif kind == STAR:
            shape = shapes.star(rng, edges, size, least_lookahead, most_lookahead)
        else:
            shape = shapes.comb(edges, wanted_lookahead)
        n_vertices, n_edges, start, goal = shape
        if n_edges > size:
            continue

        # Find its shortest paths, or reject it.
        graph = link(edges[:n_edges], n_vertices)
        to_goal = distances(graph, goal, BACKWARD, NONE)
        if to_goal[start] == FAR:
            continue
        if test:
            if kind == RANDOM and to_goal[start] == 1:  # The goal is a child: there is no search.
                continue
            if not _has_one_right_choice(graph.edges, to_goal, start):
                continue
            if _list_paths(graph, to_goal, start, paths, shortest_only=False) > MAX_PATHS:
                continue
        n_paths = _list_paths(graph, to_goal, start, paths, shortest_only=True)
        if n_paths > MAX_PATHS:
            continue

        # Hide how it was built.
        edge_order = np.arange(n_edges)
        _shuffle(rng, edge_order, n_edges)
        _shuffle(rng, names, n_vertices)

        # Write its questions.
        room_for_path = length - EDGE_TOKENS * n_edges - QUERY_TOKENS
        n_steps = min(to_goal[start], room_for_path) if any_step else 1
        for path in paths[: 1 if test else n_paths]:
            for step in range(n_steps):
                if n_made == count:
                    return toks
                current = path[step]
                child = path[step + 1]
                if kind == BALANCED and lookahead(graph, current, child, goal) != wanted_lookahead:
                    continue
                walked = path[: step + 1]
                _write_row(toks[n_made], size, graph.edges, edge_order, names, goal, walked)
                n_made += 1
                wanted_lookahead = between(rng, least_lookahead, most_lookahead)
    return toks


@compiled
def _has_one_right_choice(edges: np.ndarray, to_goal: np.ndarray, start: int) -> bool:
    """Whether the start has several children, of which exactly one reaches the goal."""
    n_children = 0
    n_right = 0
    for edge in range(len(edges)):
        if edges[edge, SOURCE] == start:
            n_children += 1
            if to_goal[edges[edge, TARGET]] < FAR:
                n_right += 1
    return n_children > 1 and n_right == 1


@compiled
def _list_paths(
    graph: Graph, to_goal: np.ndarray, start: int, paths: np.ndarray, shortest_only: bool
) -> int:
    """Write paths to the goal as rows of `paths`, depth first, and count them.

    It stops at the first one past `MAX_PATHS`.
    """
    both = np.empty((2, len(to_goal)), np.int32)  # One allocation is faster than two.
    path = both[0]
    edge_to_try = both[1]  # From each vertex of the path.
    path[0] = start
    edge_to_try[0] = graph.first_edge[start, FORWARD]
    depth = 0
    n_paths = 0
    while depth >= 0 and n_paths <= MAX_PATHS:
        edge = edge_to_try[depth]
        if edge < 0:  # Every edge has been tried, so step back.
            depth -= 1
            continue
        edge_to_try[depth] = graph.next_edge[edge, FORWARD]
        child = graph.edges[edge, TARGET]
        too_far = to_goal[path[depth]] if shortest_only else FAR
        if to_goal[child] >= too_far:
            continue
        depth += 1
        path[depth] = child
        edge_to_try[depth] = graph.first_edge[child, FORWARD]
        if to_goal[child] == 0:
            for step in range(depth + 1):
                paths[n_paths, step] = path[step]
            n_paths += 1
    return n_paths


@compiled
def _shuffle(rng: Generator, items: np.ndarray, count: int) -> None:
    """Bring `count` random items to the front, in a random order."""
    for place in range(count):
        other = between(rng, place, len(items) - 1)
        chosen = items[other]
        items[other] = items[place]
        items[place] = chosen


@compiled
def _write_row(
    row: np.ndarray,
    size: int,
    edges: np.ndarray,
    edge_order: np.ndarray,
    names: np.ndarray,
    goal: int,
    walked: np.ndarray,
) -> None:
    """Fill a row with `PAD … E u v … Q s g P s …`, giving each vertex its entry in `names`."""
    n_padding = len(row) - EDGE_TOKENS * len(edges) - QUERY_TOKENS - len(walked)
    row[:n_padding] = size + PAD
    at = n_padding
    for edge in edge_order:
        row[at] = size + EDGE
        row[at + 1] = names[edges[edge, SOURCE]]
        row[at + 2] = names[edges[edge, TARGET]]
        at += EDGE_TOKENS
    row[at] = size + QUERY
    row[at + 1] = names[walked[0]]
    row[at + 2] = names[goal]
    row[at + 3] = size + PATH
    at += QUERY_TOKENS
    for step in range(len(walked)):
        row[at + step] = names[walked[step]]
