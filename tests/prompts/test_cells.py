import json

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.tables.cells import list_items
from lnf_lens.tables.read import read_table

ROW = {"prompt": "The box", "answer": "was"}
LISTS = [[" Ann"], [" Ann", "it's", 'a "b"\n'], (" Ann",), ("a", "b"), {"a"}, np.array([" Ann", " her"]), [44, 45]]


@pytest.mark.parametrize("cell", LISTS, ids=repr)
def test_a_list_is_never_text(cell, lm, tmp_path):
    frame, items = pd.DataFrame([ROW | {"answer": cell}]), [str(item) for item in cell]
    frame.to_csv(tmp_path / "mine.csv", index=False)
    frame.to_json(tmp_path / "mine.json", orient="records")
    for table in (frame, *(read_table(tmp_path / name, ["answer"]).frame for name in ("mine.csv", "mine.json"))):
        assert list_items(table["answer"].iloc[0]) == items
        with pytest.raises(ll.LensError, match="column 'prompt': the cell holds a list"):
            ll.Prompts.from_frame(lm, table, columns={"prompt": "answer", "answer": "prompt"})


@pytest.mark.parametrize("column", ["prompt", "counterfactual", "source", "reply_start"])
@pytest.mark.parametrize("cell", [["box"], [], {"text": "box"}, b"box"], ids=repr)
def test_every_column_but_the_endings_takes_only_text(column, cell, lm):
    with pytest.raises(ll.LensError, match=f"row 0, column '{column}': the cell holds"):
        ll.Prompts.from_frame(lm, pd.DataFrame([ROW | {column: cell}]))


@pytest.mark.parametrize("text", ["[1]", "[MASK]", "[]", "('a')", "['a'] ", "['a'][0]", r"['\N{x}']", "[" * 9999])
def test_brackets_may_be_text(text):
    assert list_items(text) is None


def test_a_list_in_another_column_is_a_label(lm, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps([ROW | {"group": ["a", "b"]}]))
    effects = ll.sweep_heads(lm, ll.Prompts.from_file(lm, tmp_path / "mine.json"), layers=[0])
    assert effects.examples["group"].tolist() == ["['a', 'b']"]


@pytest.mark.parametrize("column", ["prompt", "answer", "note"])
def test_half_a_character_is_refused(column, lm, tmp_path):
    rows = [ROW | {column: "a\ud83d"}]
    (tmp_path / "mine.json").write_text(json.dumps(rows))
    with pytest.raises(ll.LensError, match=f"row 1, column '{column}'.*lone surrogate"):
        ll.Prompts.from_file(lm, tmp_path / "mine.json")
    with pytest.raises(ll.LensError, match=f"row 0, column '{column}'.*lone surrogate"):
        ll.Prompts.from_frame(lm, pd.DataFrame(rows, dtype=object))
