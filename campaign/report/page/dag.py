"""The geometry of the DAG: stages in columns by depth, and long edges led around them. In pixels."""

import graphlib
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 168, 52
ACROSS, DOWN = 48, 14  # between two boxes
MOST_DETOURS = 2000  # above which long edges go straight


class Cell(NamedTuple):
    """A stage in its own column, or the edges out of it passing through a later one."""

    stage: str
    column: int


@dataclass(frozen=True)
class Dag:
    width: int
    height: int
    boxes: dict[str, tuple[int, int]]  # top left corners
    edges: list[str]  # paths
    box: tuple[int, int] = (WIDTH, HEIGHT)


def dag(declared: Mapping[str, Sequence[str]]) -> Dag:
    """`declared` gives each stage's parents."""
    parents = {name: [parent for parent in named if parent in declared] for name, named in declared.items()}
    depth: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(parents).static_order():
        depth[name] = max((depth[parent] + 1 for parent in parents[name]), default=0)
    sources = _sources(parents, depth)
    middles = _middles(sources, depth)
    edges = []
    for cell, before in sources.items():
        x, y, is_box = cell.column * (WIDTH + ACROSS), middles[cell], cell.column == depth[cell.stage]
        for source in before:
            start, bend = source.column * (WIDTH + ACROSS) + WIDTH, x - ACROSS // 2
            ending = "m-6,-4l6,4l-6,4" if is_box else f"h{WIDTH}"
            edges.append(
                f"M{start},{middles[source]}C{bend},{middles[source]} {bend},{y} {x - 8},{y}h8{ending}"
            )
    boxes = {
        name: (depth[name] * (WIDTH + ACROSS), middles[Cell(name, depth[name])] - HEIGHT // 2)
        for name in parents
    }
    width = max((x for x, _ in boxes.values()), default=0) + WIDTH
    height = max((y + _half_height(cell, depth) for cell, y in middles.items()), default=0)
    return Dag(width, height, boxes, edges)


def _half_height(cell: Cell, depth: Mapping[str, int]) -> int:
    """An edge that passes through a column takes no height."""
    return HEIGHT // 2 if cell.column == depth[cell.stage] else 0


def _sources(parents: Mapping[str, Sequence[str]], depth: Mapping[str, int]) -> dict[Cell, list[Cell]]:
    reach = dict(depth)
    for name, named in parents.items():
        for parent in named:
            reach[parent] = max(reach[parent], depth[name] - 1)
    detour = sum(reach[name] - depth[name] for name in parents) <= MOST_DETOURS
    sources = {
        Cell(name, depth[name]): [
            Cell(parent, depth[name] - 1 if detour else depth[parent]) for parent in named
        ]
        for name, named in parents.items()
    }
    for name in parents if detour else ():
        for column in range(depth[name], reach[name]):
            sources[Cell(name, column + 1)] = [Cell(name, column)]
    return sources


def _middles(sources: Mapping[Cell, Sequence[Cell]], depth: Mapping[str, int]) -> dict[Cell, int]:
    """Each cell lies level with what feeds it, or as near below as there is room."""
    columns: defaultdict[int, list[Cell]] = defaultdict(list)
    for cell in sources:
        columns[cell.column].append(cell)
    middles: dict[Cell, int] = {}
    for column in sorted(columns):
        preferred = {
            cell: int(statistics.mean([middles[source] for source in sources[cell]] or [0]))
            for cell in columns[column]
        }
        floor = 0
        for cell in sorted(preferred, key=preferred.__getitem__):
            is_box = column == depth[cell.stage]
            half = _half_height(cell, depth)
            middles[cell] = max(floor + half, 0 if is_box and len(preferred) > 1 else preferred[cell])
            floor = middles[cell] + half + DOWN
    return middles
