"""The right answers to search questions, by breadth-first search compiled with numba."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.compiling import compiled
from interp.tasks.search.layout import EDGE, PAD, PATH, QUERY, size_of

FORWARD, BACKWARD = 0, 1
FAR = 2**30
"""The distance to a vertex that cannot be reached."""


class Solution(NamedTuple):
    valid: Bool[Tensor, "batch out"]
    lookahead: Int[Tensor, " batch"]
    """-1 where the goal cannot be reached."""


def solve(toks: Int[Tensor, "batch pos"]) -> Solution:
    """Valid answers and lookahead of each question, with or without cycles."""
    size = size_of(toks.shape[1])
    valid, depth, malformed = _solve(toks.long().contiguous().cpu().numpy(), size)
    if malformed >= 0:
        raise InputError(
            f"Sequence {malformed} is not a search question of size {size}: expected "
            f"'pad … E u v … Q s g P s …' with names from 1 to {size}."
        )
    return Solution(*(torch.from_numpy(part).to(toks.device) for part in (valid, depth)))


def distance_matrix(toks: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch name name"]:
    """Edges on a shortest path between every two name ids, or `FAR`."""
    found = _distance_matrix(toks.contiguous().cpu().numpy(), size_of(toks.shape[1]))
    return torch.from_numpy(found).to(toks.device)


@compiled
def adjacency(edges: np.ndarray, n: int) -> np.ndarray:
    """Linked lists of edges: `links[way, v]` is v's first, `links[way, n + e]` the one after e."""
    links = np.full((2, n + len(edges)), -1, np.int32)
    for edge in range(len(edges)):
        for way in (FORWARD, BACKWARD):
            links[way, n + edge] = links[way, edges[edge, way]]
            links[way, edges[edge, way]] = edge
    return links


@compiled
def distances(edges: np.ndarray, links: np.ndarray, root: int, way: int, avoid: int) -> np.ndarray:
    """Edges from `root` to each vertex, or backward to it, never through `avoid`."""
    n = links.shape[1] - len(edges)
    distance = np.full(n, FAR, np.int32)
    queue = np.empty(n, np.int32)
    distance[root], queue[0] = 0, root
    done, found = 0, 1
    while done < found:
        vertex = queue[done]
        done += 1
        edge = links[way, vertex]
        while edge >= 0:
            other = edges[edge, 1 - way]
            if distance[other] == FAR and other != avoid:
                distance[other], queue[found] = distance[vertex] + 1, other
                found += 1
            edge = links[way, n + edge]
    return distance


@compiled
def lookahead(edges: np.ndarray, links: np.ndarray, current: int, step: int, goal: int) -> int:
    """How deep a search from `current` goes to meet the goal or exhaust the rivals of `step`."""
    from_current = distances(edges, links, current, FORWARD, -1)
    from_step = distances(edges, links, step, FORWARD, -1)
    deepest_rival = 0
    for vertex in range(len(from_current)):
        if from_current[vertex] < FAR and from_current[vertex] <= from_step[vertex]:
            deepest_rival = max(deepest_rival, from_current[vertex])
    return min(from_current[goal], deepest_rival)


@compiled
def read_row(row: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """A row's edges and the position of its `Q`, which is -1 if the row is malformed."""
    edges = np.empty((size + 1, 2), np.int32)
    count, at, names = 0, 0, 0
    while at < len(row) and row[at] == size + PAD:
        at += 1
    while at + 2 < len(row) and row[at] == size + EDGE:
        edges[count, 0], edges[count, 1] = row[at + 1], row[at + 2]
        count, at = count + 1, at + 3
    for token in row:
        names += 1 <= token <= size
    framed = at + 4 < len(row) and row[at] == size + QUERY and row[at + 3] == size + PATH
    return edges[:count], at if framed and names == 2 * count + len(row) - at - 2 else -1


@compiled
def _solve(toks: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, int]:
    valid = np.zeros((len(toks), size + 5), np.bool_)
    depth = np.full(len(toks), -1, np.int64)
    for row in range(len(toks)):
        edges, query = read_row(toks[row], size)
        if query < 0:
            return valid, depth, row
        goal, current = toks[row, query + 2], toks[row, -1]
        if goal == current:
            continue
        links = adjacency(edges, size + 1)
        to_goal = distances(edges, links, goal, BACKWARD, current)
        nearest = FAR
        for source, child in edges:
            if source == current and to_goal[child] < FAR:
                valid[row, child] = True
                nearest = min(nearest, to_goal[child])
        # Where several steps begin a shortest path, the easiest sets the lookahead.
        for source, child in edges:
            if source == current and to_goal[child] == nearest < FAR:
                found = lookahead(edges, links, current, child, goal)
                depth[row] = found if depth[row] < 0 else min(depth[row], found)
    return valid, depth, -1


@compiled
def _distance_matrix(toks: np.ndarray, size: int) -> np.ndarray:
    found = np.empty((len(toks), size + 1, size + 1), np.int32)
    for row in range(len(toks)):
        edges, _ = read_row(toks[row], size)
        links = adjacency(edges, size + 1)
        for root in range(size + 1):
            found[row, root] = distances(edges, links, root, FORWARD, -1)
    return found
