"""Where the boxes and curves of a layered graph go. Lengths are in pixels, and y points up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

BOX = np.array([28.0, 10.0])  # half of a node's width and height
_SLOT = 76
_ROW = 40
_LEAST_WIDTH = 760

type Point = Float[np.ndarray, "2"]
type Points = Float[np.ndarray, "point 2"]


class Node(NamedTuple):
    column: int
    level: int
    name: str


def _across(nodes: list[Node], links: Sequence[tuple[Node, Node]], least_width: float) -> tuple[np.ndarray, float]:
    """The x of one column's nodes, and its width. A row is in the order of its neighbours' barycentres."""
    number = {node: index for index, node in enumerate(nodes)}
    neighbours = np.eye(len(nodes))
    for start, end in links:
        if start in number and end in number:
            neighbours[number[start], number[end]] = neighbours[number[end], number[start]] = 1
    levels = np.array([node.level for node in nodes])
    rows = [levels == level for level in np.unique(levels)]
    widest = max(int(row.sum()) for row in rows)
    width = max(_SLOT * (widest + 1), min(least_width, 2 * _SLOT * len(nodes)))
    x = np.full(len(nodes), width / 2)
    for _ in range(8):
        for height, row in [*enumerate(rows), *reversed(list(enumerate(rows)))]:
            barycentres = neighbours[row] @ x / neighbours[row].sum(1)
            ranks = barycentres.argsort(kind="stable").argsort()
            cell = width / row.sum()
            # Rows are staggered, so that a path between two stacked nodes has no third in its way.
            stagger = (-0.3, 0.3, 0.0)[height % 3] * (cell - _SLOT) if 0 < height < len(rows) - 1 else 0
            x[row] = (ranks + 0.5) * cell + stagger
    return x, width


def place(links: Sequence[tuple[Node, Node]]) -> tuple[dict[Node, Point], dict[int, tuple[float, float]]]:
    """Each node's centre, and each column's left and right edge. Only the levels in use get a row."""
    nodes = sorted({node for link in links for node in link})
    levels = sorted({node.level for node in nodes})
    arrivals = np.array([sum(end.level == level for _, end in links) for level in levels])
    gaps = _ROW + np.minimum(2.5 * arrivals, 60)  # more room below a row that many paths enter
    heights = dict(zip(levels, np.cumsum(gaps) - gaps[0], strict=True))
    centres, spans, left = {}, {}, 0.0
    for column in sorted({node.column for node in nodes}):
        members = [node for node in nodes if node.column == column]
        share = sum(start.column == column for start, _ in links) / len(links)
        xs, width = _across(members, links, _LEAST_WIDTH * share**0.5)
        for node, x in zip(members, xs, strict=True):
            centres[node] = np.array([left + x, heights[node.level]])
        spans[column] = (left, left + width)
        left += width
    return centres, spans


def _bezier(controls: Float[np.ndarray, "*curve 4 2"]) -> Float[np.ndarray, "*curve point 2"]:
    t = np.linspace(0, 1, 48)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    return weights @ controls


def route(start: Point, end: Point, centres: Float[np.ndarray, "box 2"], span: tuple[float, float]) -> Points:
    """A curve up from start to end, which bends round the boxes between them where a modest bend will do."""
    lift = np.array([0, 0.4 * (end[1] - start[1])])
    bends = [0, -40, 40, -100, 100, -180, 180]
    shifts = np.array([(first, second) for first in bends for second in bends])
    controls = np.tile([start, start + lift, end - lift, end], (len(shifts), 1, 1))
    controls[:, 1:3, 0] = np.clip(controls[:, 1:3, 0] + shifts, *span)
    curves = _bezier(controls)
    between = centres[(centres[:, 1] > start[1]) & (centres[:, 1] < end[1])]
    near_x, near_y = (np.abs(curves[..., axis, None] - between[:, axis]) < BOX[axis] + 4 for axis in (0, 1))
    boxes_hit = (near_x & near_y).any(1).sum(1)
    return curves[np.argmin(250 * boxes_hit + np.abs(shifts).sum(1))]


def bridge(start: Point, end: Point) -> Points:
    """A curve between two boxes of one row, which arches over the boxes between them."""
    start, end = start + BOX, end + BOX * (-1, 1)
    lift = np.array([0, 20])
    return _bezier(np.array([start, start + lift, end + lift, end]))
