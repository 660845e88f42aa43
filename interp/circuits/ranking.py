"""Finding the strongest paths without listing them all."""

import heapq
from collections.abc import Callable, Sequence

from torch import Tensor

from interp.circuits.paths import Path, in_order
from interp.circuits.trace import Direction, Trace

OPENINGS_PER_PATH = 20
"""How many heads may be opened for each path that is asked for."""


def strongest_paths(
    traces: Sequence[Trace],
    direction: Direction,
    weigh: Callable[[list[Tensor]], Tensor],
    top_k: int,
    max_length: int | None,
) -> list[Path]:
    """Best first: open the head whose paths weigh most together, until `top_k` paths are whole.

    `weigh` maps each trace's values [term, batch, pos, column] to one size for each term.
    """
    queue: list[tuple[float, bool, Path]] = []
    directions: dict[Path, Tensor] = {(): direction}

    def open_up(suffix: Path) -> None:
        """Queue each way into a path's first head."""
        if suffix:
            directions[suffix] = traces[0].pull_back(suffix[0], directions[suffix[1:]])
        ways_in = [trace.ways_into(suffix, directions[suffix]) for trace in traces]
        sizes = weigh([values for _, values in ways_in]).tolist()
        for start, size in zip(ways_in[0][0], sizes, strict=True):
            if max_length is None or len(start + suffix) <= max_length:
                is_open = start not in traces[0].sources
                heapq.heappush(queue, (-size, is_open, start + suffix))

    open_up(())
    whole: list[Path] = []
    while queue and len(whole) < top_k:
        _, is_open, path = heapq.heappop(queue)
        if not is_open:
            whole.append(path)
        elif len(directions) < OPENINGS_PER_PATH * top_k:
            open_up(path)
    return in_order(whole)
