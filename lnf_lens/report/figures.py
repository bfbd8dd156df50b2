"""Plotly figures of DataFrames. Columns `low` and `high`, where present, are drawn as intervals."""

import html
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from lnf_lens.report.display import visible

Figure: TypeAlias = go.Figure
_COLOURS = qualitative.D3
_STAR = {"symbol": "star", "color": "gold", "line": {"color": "black", "width": 1}}


def literal(text: object) -> str:
    """Text that plotly shows as typed, rather than as HTML or LaTeX."""
    return html.escape(visible(str(text)), quote=False).replace("$", "&#36;")


def _styled(figure: Figure, height: int = 400, **layout: Any) -> Figure:
    margin = {"l": 70, "r": 30, "t": 50, "b": 50}
    figure.update_layout(template="plotly_white", height=height, margin=margin, font_size=13, **layout)
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)


def _groups(frame: pd.DataFrame, columns: Sequence[str]) -> list[tuple[str, pd.DataFrame]]:
    if not columns:
        return [("", frame)]
    return [(", ".join(map(literal, key)), part) for key, part in frame.groupby(list(columns), sort=False)]


def heatmaps(
    frame: pd.DataFrame, x: str, y: str, value: str, label: str, panels: Sequence[str] = (), shared: bool = False
) -> Figure:
    """One heatmap for each value of `panels`, centred on zero, with a star on the rows where `star` is true."""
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
            stars = part[part["star"]]
            marker = _STAR | {"size": 13 if grid.size < 600 else 10}
            points = {"x": stars[x].map(literal), "y": stars[y].map(literal), "hoverinfo": "skip"}
            figure.add_trace(go.Scatter(mode="markers", marker=marker, name="top", **points), **place)
        axis = {"type": "category", "showgrid": False, **place}
        figure.update_xaxes(title=x.replace("_", " "), range=[-0.5, len(x_text) - 0.5], **axis)
        figure.update_yaxes(title=y.replace("_", " "), range=[len(y_text) - 0.5, -0.5], **axis)
    return _styled(figure, height, showlegend=False, plot_bgcolor="#eee")


def _error_bars(part: pd.DataFrame, y: str) -> dict[str, Any] | None:
    if "low" not in part:
        return None
    return {"array": part["high"] - part[y], "arrayminus": part[y] - part["low"], "thickness": 1, "width": 3}


def lines(frame: pd.DataFrame, x: str, y: str, label: str, colour: str | None = None) -> Figure:
    figure = Figure()
    for number, (name, part) in enumerate(_groups(frame, [colour] if colour else [])):
        line = {"color": _COLOURS[number % len(_COLOURS)], "dash": "solid" if number < len(_COLOURS) else "dot"}
        figure.add_scatter(
            x=part[x], y=part[y], name=name, mode="lines+markers", line=line, error_y=_error_bars(part, y)
        )
    whole_steps = pd.api.types.is_integer_dtype(frame[x]) and np.ptp(frame[x].to_numpy()) < 16
    x_axis = {"title": x.replace("_", " "), "dtick": 1 if whole_steps else None}
    return _styled(figure, xaxis=x_axis, yaxis_title=label, legend_title=colour, showlegend=bool(colour))


def bars(frame: pd.DataFrame, x: str, y: str, label: str, colour: str | None = None) -> Figure:
    figure = Figure()
    for name, part in _groups(frame, [colour] if colour else []):
        figure.add_bar(x=part[x].map(literal), y=part[y], name=name, error_y=_error_bars(part, y))
    x_axis = {"title": x.replace("_", " "), "type": "category"}
    legend = {"legend_title": colour, "showlegend": bool(colour)}
    return _styled(figure, 400, xaxis=x_axis, yaxis_title=label, colorway=_COLOURS, **legend)


def scatter(
    frame: pd.DataFrame, x: str, y: str, x_label: str, y_label: str, names: str | None = None, colour: str | None = None
) -> Figure:
    """With `names`, the outermost points are labelled, as far as their labels don't collide."""
    figure = Figure()
    for name, part in _groups(frame, [colour] if colour else []):
        hover = part[names].map(literal) if names else None
        figure.add_scatter(x=part[x], y=part[y], name=name, mode="markers", hovertext=hover, marker_opacity=0.7)
    if names:
        points = frame[[x, y]].to_numpy(float)
        scaled = (points - np.median(points, axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-30)
        labelled: list[int] = []
        for row in np.argsort(-np.abs(scaled).max(1))[:8]:
            if all((np.abs(scaled[row] - scaled[other]) > (0.08, 0.07)).any() for other in labelled):
                labelled.append(row)
                text = literal(frame[names].iloc[row])
                figure.add_annotation(x=points[row, 0], y=points[row, 1], text=text, showarrow=False, yshift=12)
    return _styled(figure, xaxis_title=x_label, yaxis_title=y_label, legend_title=colour, colorway=_COLOURS)


def histograms(frame: pd.DataFrame, x: str, label: str, counted: str, colour: str) -> Figure:
    figure = Figure()
    for name, part in _groups(frame, [colour]):
        figure.add_histogram(x=part[x], name=name, opacity=0.6, bingroup="shared", nbinsx=40)
    layout = {"xaxis_title": label, "yaxis_title": counted, "legend_title": colour, "showlegend": True}
    return _styled(figure, 400, barmode="overlay", colorway=_COLOURS, **layout)


def token_bars(frame: pd.DataFrame, rows: dict[str, str], title: str) -> Figure:
    """A row of bars over the column `token` for each column in `rows`. The source's tokens are gold."""
    figure = make_subplots(len(rows), 1, shared_xaxes=True, vertical_spacing=0.06)
    places, ticks = np.arange(len(frame)), frame["token"].map(literal)
    colours = np.where(frame["position"].str.contains(r"\bsource\b"), "goldenrod", _COLOURS[0])
    hover = ticks + " " + frame["position"].map(literal)
    for row, (column, label) in enumerate(rows.items(), 1):
        figure.add_bar(x=places, y=frame[column], marker_color=colours, hovertext=hover, name="", row=row, col=1)
        figure.update_yaxes(title=label, row=row, col=1)
    figure.update_xaxes(tickvals=places, ticktext=ticks, tickangle=-60)
    return _styled(figure, 440, showlegend=False, title=literal(title))
