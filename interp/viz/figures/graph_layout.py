"""Where each vertex goes on a map.

The graph is put on a grid, which is then made to fit the page. A long grid winds back and forth
like the lines of a ploughed field, and one with too many lanes for that is bent into a ring.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

from interp.tasks.search.question import Question
from interp.viz.figures.graph_grid import Cells, on_a_grid

Places = dict[Hashable, tuple[float, float]]
"""Each vertex's x and y, where y runs down the page."""

MOST_COLUMNS = 27
MOST_LANES = 30
STRETCHED_WIDTH = 16
MOST_STRETCH = 2
BAND_GAP = 0.6
TURN_GAP = 0.45
RING_GAP = 1.2
LANES_PER_RADIUS = 8
"""A ring has a hole in the middle, which grows by a unit for every so many lanes."""


def lay_out(question: Question) -> Places:
    """Places that are at least about one unit apart."""
    cells = on_a_grid(question)
    columns = 1 + max(cell.column for cell in cells.values())
    lanes = 1 + max(cell.lane for cell in cells.values())
    if lanes > MOST_LANES:
        return _ring(cells, columns, lanes, centre=question.start)
    if columns <= MOST_COLUMNS:
        return _stretched(cells, columns)
    return _wound(cells, columns)


def _ring(cells: Cells, columns: int, lanes: int, centre: Hashable) -> Places:
    """Lanes become spokes and columns circles. What lay left of the centre goes outermost."""
    hub = cells[centre].column
    angle_per_lane = 2 * math.pi / lanes
    places = {}
    for vertex, (column, lane) in cells.items():
        circle = column - hub if column > hub else columns - column
        radius = lanes / LANES_PER_RADIUS + RING_GAP * circle
        angle = angle_per_lane * lane
        places[vertex] = (radius * math.cos(angle), radius * math.sin(angle))
    places[centre] = (0.0, 0.0)
    return places


def _stretched(cells: Cells, columns: int) -> Places:
    """Widening a short graph parts its slanting edges."""
    stretch = max(1, min(MOST_STRETCH, STRETCHED_WIDTH / columns))
    return {vertex: (column * stretch, float(lane)) for vertex, (column, lane) in cells.items()}


def _wound(cells: Cells, columns: int) -> Places:
    """Bands of equal width, one under another. Every second one is turned upside down."""
    bands = math.ceil(columns / MOST_COLUMNS)
    across = math.ceil(columns / bands)
    places: Places = {}
    top = 0.0
    for band in range(math.ceil(columns / across)):
        runs_back = band % 2 == 1
        inside = {vertex: cell for vertex, cell in cells.items() if cell.column // across == band}
        lanes = sorted({cell.lane for cell in inside.values()}, reverse=runs_back)
        for vertex, (column, lane) in inside.items():
            along = column % across
            x = across - 1 - along if runs_back else along
            places[vertex] = (float(x), top + lanes.index(lane))
        top += len(lanes) + BAND_GAP
    return _with_round_turns(places, cells, across)


def _with_round_turns(places: Places, cells: Cells, across: int) -> Places:
    """Push the outer lanes further out at each turn, so that their edges do not overlap."""
    in_column = defaultdict(list)
    for vertex, cell in cells.items():
        in_column[cell.column].append(vertex)

    moved = dict(places)
    for column, vertices in in_column.items():
        enters_turn = column % across == across - 1
        leaves_turn = column % across == 0 and column > 0
        if not (enters_turn or leaves_turn):
            continue
        band_before_turn = (column - 1) // across
        outward = 1 if band_before_turn % 2 == 0 else -1
        inner_first = sorted(vertices, key=lambda vertex: places[vertex][1], reverse=enters_turn)
        for rank, vertex in enumerate(inner_first):
            x, y = places[vertex]
            moved[vertex] = (x + outward * TURN_GAP * rank, y)
    return moved
