import numpy as np
import pandas as pd
import pytest

from lnf_lens.report import figures

TYPED, SHOWN = ["<b>$x$", "%{x}"], ["&lt;b&gt;&#36;x&#36;", "%{x}"]
FRAME = pd.DataFrame({"name": np.repeat(TYPED, 2), "k": [1, 2, 1, 2], "drop": [1.0, 2, 3, 5]})
FRAME = FRAME.assign(low=FRAME["drop"] - 0.25, high=FRAME["drop"] + 0.5)
DRAWN = {
    "lines": lambda: figures.lines(FRAME, "k", "drop", "drop", "name"),
    "bars": lambda: figures.bars(FRAME, "k", "drop", "drop", "name"),
    "scatter": lambda: figures.scatter(FRAME, "k", "drop", "k", "drop", names="name", colour="name"),
    "histograms": lambda: figures.histograms(FRAME, "drop", "drop", "rows", "name"),
}


@pytest.mark.parametrize("kind", DRAWN)
def test_each_group_is_a_trace_with_its_values_and_a_literal_name(kind):
    traces = DRAWN[kind]().data
    assert [trace.name for trace in traces] == SHOWN
    assert [list(trace.x if kind == "histograms" else trace.y) for trace in traces] == [[1, 2], [3, 5]]
    assert all(trace.hovertemplate is None for trace in traces)
    if kind in ("lines", "bars"):
        assert (list(traces[1].error_y.arrayminus), list(traces[1].error_y.array)) == ([0.25] * 2, [0.5] * 2)


def test_numbers_as_colours_are_groups_and_names_on_an_axis_are_literal():
    traces = figures.bars(FRAME, "name", "drop", "drop", "k").data
    assert [(trace.name, list(trace.x)) for trace in traces] == [("1", SHOWN), ("2", SHOWN)]


def test_points_that_would_share_a_label_get_one():
    frame = pd.DataFrame({"x": [0, 0, 0, 1, 0.99], "y": [0, 0, 0, 1, 1], "name": list("abcde")})
    labels = [note.text for note in figures.scatter(frame, "x", "y", "x", "y", names="name").layout.annotations]
    assert len(labels) == 2 and len({"d", "e"} & set(labels)) == 1
