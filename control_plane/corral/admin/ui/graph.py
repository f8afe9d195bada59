"""Laying out a workflow's steps from top to bottom, each below those that it comes after."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from corral.domain.jobs import Step

_NODE_WIDTH, _NODE_HEIGHT = 188, 52
_GAP_ACROSS, _GAP_DOWN = 14, 34


@dataclass(frozen=True)
class Graph:
    width: int
    height: int
    #: Each step's top left corner.
    nodes: dict[str, tuple[int, int]]
    #: The step that each arrow comes from, and its SVG path.
    edges: list[tuple[str, str]]
    node_width: int = _NODE_WIDTH
    node_height: int = _NODE_HEIGHT


def lay_out(steps: Sequence[Step]) -> Graph:
    after = {step.name: step.after for step in steps}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(after).static_order():
        depths[name] = 1 + max((depths[earlier] for earlier in after[name]), default=-1)
    rows = defaultdict(list)
    for name in after:
        rows[depths[name]].append(name)

    across, down = _NODE_WIDTH + _GAP_ACROSS, _NODE_HEIGHT + _GAP_DOWN
    widest = max(map(len, rows.values()), default=1)
    nodes = {
        name: ((widest - len(row)) * across // 2 + column * across, depth * down)
        for depth, row in rows.items()
        for column, name in enumerate(row)
    }
    edges = [(earlier, _arrow(nodes[earlier], nodes[name])) for name in after for earlier in after[name]]
    return Graph(widest * across - _GAP_ACROSS, max(len(rows), 1) * down - _GAP_DOWN, nodes, edges)


def _arrow(source: tuple[int, int], target: tuple[int, int]) -> str:
    x1, y1 = source[0] + _NODE_WIDTH // 2, source[1] + _NODE_HEIGHT
    x2, y2 = target[0] + _NODE_WIDTH // 2, target[1] - 2
    middle = (y1 + y2) // 2 - 3
    return f"M{x1} {y1}C{x1} {middle + 8} {x2} {middle - 8} {x2} {y2 - 6}V{y2}m-4 -5l4 5l4 -5"
