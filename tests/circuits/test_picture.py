import numpy as np
import pandas as pd
import pytest

from lnf_lens.report.graph import circuit_figure
from lnf_lens.report.graph_layout import BOX, route


def traces(figure, name):
    return [trace for trace in figure.data if trace.name == name]


@pytest.mark.parametrize("count", [1, 512])
def test_every_path_is_drawn_upward_and_no_boxes_overlap(count):
    random = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        (low, high), heads = sorted(random.choice(32, 2, replace=False)), random.integers(8, size=2)
        rows.append((f"L{low}H{heads[0]}", f"L{high}H{heads[1]}.{random.choice(list('qkv'))}", random.normal()))
    figure = circuit_figure(pd.DataFrame(rows, columns=["sender", "receiver", "exact"]), "exact", "drop")
    heights = np.concatenate([trace.y for trace in traces(figure, "paths")])
    assert np.isnan(heights).sum() == count and np.nanmin(np.diff(heights)) > 0
    (nodes,) = traces(figure, "nodes")
    centres = np.column_stack([nodes.x, nodes.y])
    assert (np.abs(centres[:, None] - centres) < 2 * BOX).all(-1).sum() == len(centres)
    assert len(figure.data) < 60


def test_positions_signs_and_ports():
    rows = [("L0H0", "logits", "last", -1.0), ("embed", "L0H0.k", "<b>$", 4.0)]
    frame = pd.DataFrame(rows, columns=["sender", "receiver", "position", "exact"])
    figure = circuit_figure(frame, "exact", "<i>", ["<b>$", "unused", "last"])
    assert figure.layout.xaxis.ticktext == ("&lt;b&gt;&#36;", "last")
    assert len(traces(figure, "attention")) == 1
    thin, thick = (trace.line for trace in traces(figure, "paths"))
    assert (thin.color, thick.color) == ("#2166ac", "#b2182b") and thin.width < thick.width and thin.dash != thick.dash
    assert not traces(circuit_figure(frame, None, "", ["last", "<b>$"]), "attention")
    assert "no paths" in circuit_figure(frame[:0], None, "").layout.annotations[0].text


def test_a_curve_goes_round_a_box():
    box = np.array([[200.0, 100.0]])
    curve = route(np.array([200.0, 0.0]), np.array([200.0, 200.0]), box, (0, 400))
    assert not (np.abs(curve - box) < BOX).all(1).any()
