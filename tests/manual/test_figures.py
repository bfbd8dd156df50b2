import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.interventions.effects import Effects
from lnf_lens.report import figures
from lnf_lens.report.tables import for_readers
from support import tiny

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


def test_the_largest_drops_get_a_star_which_is_hollow_where_they_are_unsure():
    noise = np.linspace(-1.5, 1.5, 12)
    drops = np.stack([0.07 + 0.01 * noise, 0.72 + 3 * noise, 0.01 * noise, 0.001 + 0.01 * noise], axis=1)
    variants = pd.DataFrame({"metric": "logit_diff", "mode": "zero", "component": "head", "layer": 0, "head": range(4)})
    effects = Effects(variants, pd.DataFrame(index=range(12)), drops, 0 * drops)
    stars = effects.plot(top=2).data[1]
    assert dict(zip(stars.x, stars.marker.color, strict=True)) == {"0": "gold", "1": "white"}
    assert (effects.largest(2)["head"].tolist(), effects.top(2)["head"].tolist()) == ([1, 0], [0])


def test_a_sweep_over_tokens_shows_each_cells_largest_head(lm, tmp_path):
    prompts = ll.Prompts.from_frame(lm, tiny.frame()[:1])
    ll.sweep_heads(lm, prompts, position="each").save(tmp_path / "effects.safetensors")
    effects = ll.load(tmp_path / "effects.safetensors")
    heatmap, _ = effects.plot().data
    assert list(heatmap.x) == [figures.literal(f"{index} {word}") for index, word in enumerate(prompts.own_words(0))]
    by_cell = effects.summary().astype({"position": int}).groupby(["layer", "position"])["drop"]
    np.testing.assert_allclose(heatmap.z, by_cell.agg(lambda drops: max(drops, key=abs)).unstack())


def test_a_table_has_words_and_three_digits():
    frame = pd.DataFrame({"p_adjusted": [0.012345, np.nan], "patch_drop": [1234.5, 2.0], "significant": [True, False]})
    expected = {"adjusted p": ["0.0123", "–"], "patch drop": ["1,234", "2"], "differs from zero": ["yes", "no"]}
    assert for_readers(frame).to_dict("list") == expected
