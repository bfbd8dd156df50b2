"""A circuit's paths as a layered graph. Paths that look alike share a trace, so a large circuit draws quickly."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.errors import LensError, check_choice
from lnf_lens.report.figures import Figure, literal
from lnf_lens.report.graph_layout import BOX, Node, Point, Points, bridge, place, route

_SIGNS = {1: ("supports", "#b2182b"), -1: ("suppresses", "#2166ac"), 0: ("zero or unmeasured", "#777777")}
_PORTS = {"q": (-18, "7px,3px"), "k": (0, "2px,2px"), "v": (18, "solid"), "": (0, "solid")}  # offset, dash
_WIDTHS = np.array([0.6, 1, 1.6, 2.4, 3.4, 4.6, 6])
_ATTENTION = {"color": "#1b7837", "width": 1.3}
_FILLS = {"L": "#ffffff", "M": "#fdf0d0"}
_TOP = 10**9

_Link = tuple[Node, Node]


def _node(name: str, column: int) -> Node:
    if name in ("embed", "logits"):
        return Node(column, -1 if name == "embed" else _TOP, name)
    if head := re.fullmatch(r"(L(\d+)H\d+)(\.[qkv])?", name):
        return Node(column, 2 * int(head[2]), head[1])
    if mlp := re.fullmatch(r"MLP(\d+)", name):
        return Node(column, 2 * int(mlp[1]) + 1, name)
    raise LensError(f"can't draw {name!r}; a path's ends are named like embed, L9H9, L9H9.q, MLP3 and logits")


def _add_curves(figure: Figure, curves: Sequence[Points], **style: Any) -> None:
    gap = np.full((1, 2), np.nan)
    points = np.vstack([part for curve in curves for part in (curve, gap)]).astype(np.float32)
    figure.add_scatter(x=points[:, 0], y=points[:, 1], mode="lines", hoverinfo="skip", showlegend=False, **style)


def _add_texts(figure: Figure, points: Sequence[Point], texts: Sequence[str], **style: Any) -> None:
    x, y = np.transpose(points)
    figure.add_scatter(x=x, y=y, text=list(texts), showlegend=False, **style)


def _add_key(figure: Figure, name: str, group: str, **line: Any) -> None:
    title = {"legendgroup": group, "legendgrouptitle_text": group}
    figure.add_scatter(x=[None], y=[None], mode="lines", name=name, line={"color": "#444"} | line, **title)


def _hover(path: dict[Any, Any]) -> str:
    lines = [f"{path['sender']} → {path['receiver']}"]
    if "position" in path:
        lines.append(f"at {literal(path['position'])}")
    lines += [f"{name} {path[name]:.4g}" for name in ("estimate", "exact") if pd.notna(path.get(name))]
    return "<br>".join(lines)


def _add_paths(figure: Figure, curves: list[Points], ports: list[str], effects: np.ndarray, label: str) -> None:
    largest = np.abs(effects).max()
    wanted = _WIDTHS[-1] * np.sqrt(np.abs(effects) / (largest or 1))
    widths = _WIDTHS[np.abs(wanted[:, None] - _WIDTHS).argmin(1)] if largest else np.full(len(curves), 1.2)
    signs = np.sign(effects).astype(int)
    alike = defaultdict(list)
    for curve, port, width, sign in zip(curves, ports, widths, signs, strict=True):
        alike[width, sign, _PORTS[port][1]].append(curve)
    for (width, sign, dash), group in sorted(alike.items()):
        line = {"color": _SIGNS[sign][1], "width": width, "dash": dash}
        _add_curves(figure, group, line=line, opacity=0.45 + 0.06 * width, name="paths")
    if largest:
        for sign in sorted(set(signs), reverse=True):
            _add_key(figure, _SIGNS[sign][0], "the answer", color=_SIGNS[sign][1], width=3)
        for width in _WIDTHS[[6, 3, 1]]:
            _add_key(figure, f"{largest * (width / _WIDTHS[-1]) ** 2:.2g}", literal(label), width=width)
    for port, name in {"q": "query", "k": "key", "v": "value, MLP or logits"}.items():
        _add_key(figure, name, "read by", dash=_PORTS[port][1], width=2)


def _add_attention(figure: Figure, links: list[_Link], ports: list[str], centres: dict[Node, Point]) -> None:
    """Join a head where it reads keys or values to the same head at each later position where it writes."""
    readers = sorted({end for (_, end), port in zip(links, ports, strict=True) if port in ("k", "v")})
    writers = sorted({start for start, _ in links})
    arches = [
        bridge(centres[reader], centres[writer])
        for reader in readers
        for writer in writers
        if reader.name == writer.name and reader.column < writer.column
    ]
    if arches:
        _add_curves(figure, arches, line=_ATTENTION, name="attention")
        _add_key(figure, "a head's attention", "across positions", **_ATTENTION)


def _add_nodes(figure: Figure, centres: dict[Node, Point]) -> None:
    outline = BOX * [(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]
    boxes = defaultdict(list)
    for node, centre in centres.items():
        boxes[_FILLS.get(node.name[0], "#e6e6e6")].append(centre + outline)
    for fill, group in boxes.items():
        _add_curves(figure, group, fill="toself", fillcolor=fill, line={"color": "#333", "width": 1})
    names = [node.name for node in centres]
    font = {"size": 11, "color": "#111"}
    _add_texts(figure, list(centres.values()), names, mode="text", textfont=font, hoverinfo="skip", name="nodes")


def _add_columns(figure: Figure, spans: dict[int, tuple[float, float]], names: Sequence[str]) -> None:
    for left, right in list(spans.values())[::2]:
        figure.add_shape(x0=left, x1=right, y0=0, y1=1, yref="paper", fillcolor="#f5f5f5", line_width=0, layer="below")
    middles = [(left + right) / 2 for left, right in spans.values()]
    figure.update_xaxes(visible=True, tickvals=middles, ticktext=[literal(names[column]) for column in spans])


def circuit_figure(frame: pd.DataFrame, effect: str | None, label: str, positions: Sequence[str] = ()) -> Figure:
    """The frame's paths, from the embedding up to the logits. `label` names the effect in the legend.

    A path's width grows with the square root of the column `effect`. It is red where that is positive, and blue where
    negative. It enters a head at the left (query, dashed), the middle (key, dotted) or the right (value, solid).
    With a column `position`, each position is a column of the picture, in the order of `positions`.
    """
    figure = Figure()
    axis = {"visible": False, "showgrid": False, "zeroline": False}
    figure.update_layout(template="plotly_white", font_size=13, xaxis=axis, yaxis=axis, height=200)
    if frame.empty:
        return figure.add_annotation(text="The circuit has no paths.", showarrow=False)
    if effect is not None:
        check_choice("column", effect, frame.columns)
    where = list(frame["position"]) if "position" in frame else [""] * len(frame)
    columns = list(dict.fromkeys([*positions, *where]))
    ends = zip(frame["sender"], frame["receiver"], map(columns.index, where), strict=True)
    links = [(_node(sender, column), _node(receiver, column)) for sender, receiver, column in ends]
    ports = [receiver.partition(".")[2] for receiver in frame["receiver"]]
    effects = np.nan_to_num(frame[effect].astype(float).to_numpy()) if effect else np.zeros(len(frame))

    centres, spans = place(links)
    boxes = np.array(list(centres.values()))
    curves = []
    for (start, end), port in zip(links, ports, strict=True):
        outlet, inlet = centres[start] + (0, BOX[1]), centres[end] + (_PORTS[port][0], -BOX[1])
        curves.append(route(outlet, inlet, boxes, spans[start.column]))

    _add_paths(figure, curves, ports, effects, label)
    _add_attention(figure, links, ports, centres)
    _add_nodes(figure, centres)
    hovers = [_hover(path) for path in frame.to_dict("records")]
    handles = [point for curve in curves for point in curve[4::8]]
    texts = [text for text in hovers for _ in curves[0][4::8]]
    _add_texts(figure, handles, texts, mode="markers", marker={"opacity": 0, "color": "white"}, hoverinfo="text")
    if "position" in frame:
        _add_columns(figure, spans, columns)

    # The size is fixed, with one unit to a pixel, so that a narrow page can't push the labels together.
    width = max(right for _, right in spans.values())
    height = max(boxes[:, 1].max() + 60, 320)
    margin = {"l": 10, "r": 240, "t": 10, "b": 50, "autoexpand": False}
    legend = {"itemclick": False, "itemdoubleclick": False, "itemwidth": 40}
    figure.update_layout(width=width + 250, height=height + 60, margin=margin, legend=legend)
    return figure.update_xaxes(range=[0, width]).update_yaxes(range=[-30, height - 30])
