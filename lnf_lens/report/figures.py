"""Plotly figures of DataFrames. Columns `low` and `high`, where present, are drawn as intervals."""

import html
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from lnf_lens.report.display import visible

Figure: TypeAlias = go.Figure  # noqa: UP040 (it is called too)
_COLOURS = qualitative.D3
# Groups that several figures of one report share.
_FIXED_COLOURS = {
    "needed": _COLOURS[0],
    "trained": _COLOURS[0],
    "redundant": _COLOURS[1],
    "control": "#999",
    "untrained": "#999",
}
_TEMPLATE = "plotly_white"
# A label's width and height, as shares of the plot's.
_LABEL_SIZE = (0.08, 0.07)
_STAR = {"symbol": "star", "line": {"color": "black", "width": 1}}


def literal(text: object) -> str:
    """Text that plotly shows as typed, rather than as HTML or LaTeX."""
    return html.escape(visible(str(text)), quote=False).replace("$", "&#36;")


def captioned(figure: Figure, caption: str) -> Figure:
    """The same figure, with what a report should say under it. It stays with the figure when that is saved."""
    return figure.update_layout(meta={"caption": caption})


def caption_of(figure: Figure) -> str:
    return (figure.layout.meta or {}).get("caption", "")


def _styled(figure: Figure, height: int = 400, **layout: Any) -> Figure:
    margin = {"l": 70, "r": 30, "t": 50, "b": 50}
    figure.update_layout(template=_TEMPLATE, height=height, margin=margin, font_size=13, **layout)
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)


def _groups(frame: pd.DataFrame, columns: Sequence[str]) -> list[tuple[str, pd.DataFrame]]:
    if not columns:
        return [("", frame)]
    return [(", ".join(map(literal, key)), part) for key, part in frame.groupby(list(columns), sort=False)]


def heatmaps(
    frame: pd.DataFrame, x: str, y: str, value: str, label: str, panels: Sequence[str] = (), shared: bool = False
) -> Figure:
    """One heatmap for each value of `panels`, centred on zero, with a star where `star` is "filled" or "hollow"."""
    groups = _groups(frame, panels)
    columns = min(len(groups), 2 if frame[x].nunique() <= 20 else 1)
    rows = math.ceil(len(groups) / columns)
    panel_height = int(np.clip(24 * frame[y].nunique(), 90, 580))
    height = rows * (panel_height + 110) - 10
    figure = make_subplots(
        rows,
        columns,
        subplot_titles=[title for title, _ in groups],
        horizontal_spacing=0.2,
        vertical_spacing=110 / (height - 100) if rows > 1 else 0,
    )
    for number, (_, part) in enumerate(groups):
        place = {"row": number // columns + 1, "col": number % columns + 1}
        (across, x_labels), (down, y_labels) = (pd.factorize(part[axis]) for axis in (x, y))
        grid = np.full((len(y_labels), len(x_labels)), np.nan)
        grid[down, across] = part[value]
        limit = float((frame if shared else part)[value].abs().max()) or 1.0
        axes = figure.get_subplot(**place)
        bar = {"x": axes.xaxis.domain[1] + 0.005, "y": sum(axes.yaxis.domain) / 2, "thickness": 12, "ypad": 0}
        bar |= {"len": np.ptp(axes.yaxis.domain), "title": {"text": label, "side": "right"}, "exponentformat": "e"}
        x_text, y_text = ([literal(name) for name in labels] for labels in (x_labels, y_labels))
        hover = f"{x} %{{x}}, {y} %{{y}}: %{{z:.4g}}<extra></extra>"
        scale = {"zmin": -limit, "zmax": limit, "colorscale": "RdBu_r", "colorbar": bar}
        figure.add_trace(go.Heatmap(z=grid, x=x_text, y=y_text, hovertemplate=hover, **scale), **place)
        if "star" in part:
            stars = part.dropna(subset="star")
            fills = np.where(stars["star"] == "filled", "gold", "white")
            marker = _STAR | {"color": fills, "size": 13 if grid.size < 600 else 10}
            points = {"x": stars[x].map(literal), "y": stars[y].map(literal), "hoverinfo": "skip"}
            figure.add_trace(go.Scatter(mode="markers", marker=marker, name="top", **points), **place)
        axis = {"type": "category", "showgrid": False, **place}
        figure.update_xaxes(title=x.replace("_", " "), range=[-0.5, len(x_text) - 0.5], **axis)
        figure.update_yaxes(title=y.replace("_", " "), range=[len(y_text) - 0.5, -0.5], **axis)
    return _styled(figure, height, showlegend=False, plot_bgcolor="#eee")


def _express(
    draw: Callable[..., Figure], frame: pd.DataFrame, x: str, y: str | None, colour: str | None, **options: Any
) -> Figure:
    """A plotly.express figure with a trace for each value of `colour`, and intervals where the frame has them."""
    if colour:
        frame = frame.dropna(subset=colour)
        # As text, numbers too get a colour each, and not a scale.
        frame = frame.assign(_trace=[literal(value) for value in frame[colour]])
        groups = set(frame["_trace"])
        fixed = {name: shade for name, shade in _FIXED_COLOURS.items() if name in groups}
        options |= {"color": "_trace", "color_discrete_map": fixed}
    if draw in (px.line, px.bar) and "low" in frame:
        frame = frame.assign(_above=frame["high"] - frame[y], _below=frame[y] - frame["low"])
        options |= {"error_y": "_above", "error_y_minus": "_below"}
    figure = draw(frame, x=x, y=y, color_discrete_sequence=_COLOURS, template=_TEMPLATE, **options)
    if "error_y" in options:
        figure.update_traces(error_y_thickness=1, error_y_width=3)
    # Express pastes each trace's name into a template, where a user's `%{x}` would be filled in.
    figure.update_traces(hovertemplate=None)
    return figure.update_layout(legend_title=colour, showlegend=bool(colour))


def lines(frame: pd.DataFrame, x: str, y: str, label: str, colour: str | None = None) -> Figure:
    """A line for each value of `colour`. Those that have to repeat a colour are dotted."""
    figure = _express(px.line, frame, x, y, colour, markers=True, render_mode="svg")
    for trace in figure.data[len(_COLOURS) :]:
        trace.line.dash = "dot"
    whole_steps = pd.api.types.is_integer_dtype(frame[x]) and np.ptp(frame[x].to_numpy()) < 16
    x_axis = {"title": x.replace("_", " "), "dtick": 1 if whole_steps else None}
    return _styled(figure, xaxis=x_axis, yaxis_title=label)


def bars(frame: pd.DataFrame, x: str, y: str, label: str, colour: str | None = None) -> Figure:
    """A group of bars for each value of `x`."""
    named = frame.assign(_name=[literal(value) for value in frame[x]])
    figure = _express(px.bar, named, "_name", y, colour, barmode="group", orientation="v")
    return _styled(figure, xaxis={"title": x.replace("_", " "), "type": "category"}, yaxis_title=label)


def scatter(
    frame: pd.DataFrame, x: str, y: str, x_label: str, y_label: str, names: str | None = None, colour: str | None = None
) -> Figure:
    """With `names`, the outermost points are labelled, as far as their labels don't collide."""
    if names:
        frame = frame.assign(_name=[literal(name) for name in frame[names]])
    hover = "_name" if names else None
    figure = _express(px.scatter, frame, x, y, colour, hover_name=hover, opacity=0.7, render_mode="svg")
    if names:
        points = frame[[x, y]].to_numpy(float)
        for row in _outermost(points):
            text = frame["_name"].iloc[row]
            figure.add_annotation(x=points[row, 0], y=points[row, 1], text=text, showarrow=False, yshift=12)
    return _styled(figure, xaxis_title=x_label, yaxis_title=y_label)


def with_diagonal(figure: Figure) -> Figure:
    """A scatter plot, with a dotted line where its two axes are equal."""
    across = np.concatenate([trace.x for trace in figure.data] or [[0]])
    ends = {"x0": across.min(), "y0": across.min(), "x1": across.max(), "y1": across.max()}
    return figure.add_shape(type="line", **ends, line={"dash": "dot", "color": "grey", "width": 1}, layer="below")


def _outermost(points: Float[np.ndarray, "point 2"]) -> list[int]:
    scaled = (points - np.median(points, axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-30)
    farthest_first = np.argsort(-np.abs(scaled).max(1))
    chosen: list[int] = []
    for row in farthest_first[:8]:
        is_apart = np.abs(scaled[row] - scaled[chosen]) > _LABEL_SIZE
        if is_apart.any(1).all():
            chosen.append(row)
    return chosen


def histograms(frame: pd.DataFrame, x: str, label: str, counted: str, colour: str) -> Figure:
    """A histogram for each value of `colour`, one over another, with the same bins."""
    figure = _express(px.histogram, frame, x, None, colour, barmode="overlay", opacity=0.6, nbins=40)
    return _styled(figure, xaxis_title=label, yaxis_title=counted)


def token_bars(frame: pd.DataFrame, rows: dict[str, str], title: str) -> Figure:
    """A row of bars over the column `token` for each column in `rows`. The source's tokens are gold."""
    figure = make_subplots(len(rows), 1, shared_xaxes=True, vertical_spacing=0.06)
    places, ticks = np.arange(len(frame)), frame["index"].astype(str) + " " + frame["token"].map(literal)
    colours = np.where(frame["position"].str.contains(r"\bsource\b"), "goldenrod", _COLOURS[0])
    hover = ticks + " " + frame["position"].map(literal)
    for row, (column, label) in enumerate(rows.items(), 1):
        figure.add_bar(x=places, y=frame[column], marker_color=colours, hovertext=hover, name="", row=row, col=1)
        figure.update_yaxes(title=label, row=row, col=1)
    figure.update_xaxes(tickvals=places, ticktext=ticks, tickangle=-60)
    return _styled(figure, 440, showlegend=False, title=literal(title))
