import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.tables.read import read_table
from lnf_lens.tables.write import csv_bytes
from support import tiny
from support.commands import read_csv, run

CLEAN = pd.DataFrame(
    [("The café, “he” said; so", "NA", "007"), ('A "quoted"\nline', "null", "0110"), ("Déjà vu", "TRUE", "1.50")],
    columns=["prompt", "answer", "my_code"],
)


def delimited(separator=",", encoding="utf-8", ending="\n", above="", below="", frame=CLEAN):
    text = above + frame.to_csv(index=False, sep=separator, lineterminator="\n") + below
    return lambda path: path.write_bytes(text.replace("\n", ending).encode(encoding))


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["see the next sheet"]}).to_excel(book, sheet_name="About", index=False)
        CLEAN.to_excel(book, sheet_name="Prompts", index=False, startrow=2, startcol=1)


FORMS = {
    "plain.csv": delimited(),
    "semicolons.csv": delimited(";"),
    "tabs.tsv": delimited("\t"),
    "bom.CSV": delimited(encoding="utf-8-sig", ending="\r\n"),
    "windows.csv": delimited(";", "cp1252", "\r\n"),
    "unicode.txt": delimited("\t", "utf-16", "\r\n"),
    "mac.csv": delimited(ending="\r"),
    "title.csv": delimited(above="My prompts, spring\n,,\n\n", below="\n,,\n  \n"),
    "headers.csv": delimited(frame=CLEAN.set_axis([" Prompt", "ANSWER ", "My Code"], axis=1)),
    "extra.csv": delimited(frame=CLEAN.assign(note="x")[["note", "my_code", "answer", "prompt"]]),
    "spaced.csv": lambda path: path.write_bytes(
        CLEAN.to_csv(index=False, sep="|")
        .replace("|", ", ")
        .replace("The café, “he” said; so", '"The café, “he” said; so"')
        .encode()
    ),
    "lines.jsonl": lambda path: CLEAN.to_json(path, orient="records", lines=True),
    "records.json": lambda path: CLEAN.to_json(path, orient="records", indent=2),
    "columns.json": CLEAN.to_json,
    "nested.json": lambda path: path.write_text(json.dumps({"title": "x", "rows": CLEAN.to_dict("records")})),
    "book.xlsx": workbook,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_table(name, tmp_path):
    FORMS[name](tmp_path / name)
    table = read_table(tmp_path / name, ["prompt", "answer"])
    assert {column: table.texts(column) for column in CLEAN} == CLEAN.to_dict("list")


@pytest.mark.parametrize("text", ["赖背廉柄" * 20, "é", "Жук 👩‍💻", "€5", "⊕ ⊕ → ÉCOLE", " a leading space"])
def test_text_stays_as_typed(text, tmp_path):
    (tmp_path / "mine.csv").write_text(f"Prompts, spring\nanswer,prompt\nwas,{text}\n" + "is,The box\n" * 30, "utf-8")
    assert read_table(tmp_path / "mine.csv", ["prompt", "answer"]).texts("prompt")[0] == text


@pytest.mark.parametrize(
    ("row", "encoding"),
    [
        ("Кошка спала на окне. Кошка,была", "cp1251"),
        ("小猫在窗台上睡觉。小猫,很", "gbk"),
        ("Η γάτα κάθεται,εδώ", "cp1253"),
    ],
)
def test_another_code_page_is_refused(row, encoding, tmp_path):
    (tmp_path / "mine.csv").write_text("prompt,answer\n" + f"{row}\n" * 2, encoding)
    with pytest.raises(ll.LensError, match="save it as UTF-8"):
        read_table(tmp_path / "mine.csv", ["prompt", "answer"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Hän söi päivällä äidin tekemää ruokaa", "L'élève a déjà été là", "It’s €5", "ÉCOLE"])
def test_accents_read_in_each_documented_encoding(text, encoding, tmp_path):
    (tmp_path / "mine.csv").write_text("prompt,answer\n" + f"{text},was\n" * 3, encoding)
    assert read_table(tmp_path / "mine.csv", ["prompt", "answer"]).texts("prompt") == [text] * 3


@pytest.mark.parametrize("rows", [1, 5, 20, 500])
@pytest.mark.parametrize("cells", [("Hän söi jäätelöä", "yöllä"), ("Ça a été déçu à Noël, « été »", "élève")])
def test_windows_1252_full_of_accents_is_read(cells, rows, tmp_path):
    (tmp_path / "mine.csv").write_text("prompt,answer\n" + '"{}",{}\n'.format(*cells) * rows, "cp1252")
    assert read_table(tmp_path / "mine.csv", ["prompt", "answer"]).frame.to_numpy().tolist() == [list(cells)] * rows


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_refused_as_such(encoding, tmp_path):
    (tmp_path / "mine.csv").write_text("prompt,answer\nThe cat,sat\n", encoding)
    with pytest.raises(ll.LensError, match=r"byte-order mark.*save it as UTF-8"):
        read_table(tmp_path / "mine.csv", ["prompt", "answer"])


def test_nan_in_json_is_an_empty_cell(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps([{"foil": float("nan")}, {"foil": "NaN"}, {"foil": "is"}]))
    assert read_table(tmp_path / "mine.json", ["foil"]).texts("foil") == ["NaN", "is"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("prompt,answer\n", "has no rows"),
        ("prompt,reply\na,b\n", "no column 'answer'"),
        ("prompt,answer,Answer\na,b,c\n", "more than one column named 'answer'"),
        ("Title\nprompt,answer\na,b\nso, he,was\n", "row 4, column 3: more cells"),
        ('prompt,answer\n"a,b\nc,d\n', "row 2: a quote opens"),
        ("prompt,answer\nThe box,was\n\nThe map,\n", "row 4, column 'answer': the cell is empty"),
        ("prompt,answer,source\nThe box,was,map\n", "row 2, column 'source': the words 'map' are not in"),
    ],
)
def test_errors_name_the_file_row_and_column(content, message, lm, tmp_path):
    (tmp_path / "mine.csv").write_text(content)
    with pytest.raises(ll.LensError, match=f"mine.csv.*{message}"):
        ll.Prompts.from_file(lm, tmp_path / "mine.csv")


def test_a_large_file_is_refused_unread(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(ll.LensError, match="larger than the limit"):
        read_table(tmp_path / "large.csv")


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        ("x1,x2,output\n1,1,0\n0,0,0\n1,0,1\n0,1,0\n", "0010"),
        ("Gate\n\nF;X2;X1\nFALSE;FALSE;FALSE\nTRUE;FALSE;TRUE\nfalse;true;false\nFALSE;TRUE;TRUE\n", "0010"),
        ("input,output,note\n00,0,a\n01,0,b\n10,1,c\n11,0,d\n10,1,again\n", "0010"),
        ("x1,x2,output\n0,0,0\n0,1,1\n1,1,0\n", "no row for input 10"),
        ("x1,output\n0,0\n1,1\n0,1\n", "row 4, column 'output': contradicts row 2 on input 0"),
        ("x1,output\n0,0\n1,2\n", "row 3, column 'output': expected 0, 1"),
    ],
)
def test_truth_tables(content, outcome, tmp_path):
    (tmp_path / "f.csv").write_text(content)
    if outcome.isdigit():
        assert ll.BooleanFunction.parse(tmp_path / "f.csv").truth_table == outcome
    else:
        with pytest.raises(ll.LensError, match=outcome):
            ll.BooleanFunction.parse(tmp_path / "f.csv")


@given(st.lists(st.text("=+-@'\" \t\n,;1aé<$", min_size=1, max_size=6), min_size=1, max_size=6))
def test_our_csv_has_no_formulas_and_reads_back(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("csv") / "ours.csv"
    path.write_bytes(b"".join(csv_bytes(pd.DataFrame({"text": cells, "number": -1.5}))))
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not any(row[0].lstrip().startswith(tuple("=+-@")) for row in csv.reader(file))
    assert read_table(path, ["text"]).texts("text") == cells
    assert (read_csv(path)["number"] == -1.5).all()


def test_a_runs_prompts_load_back_as_typed(lm, tiny_folder, tmp_path):
    frame = tiny.frame().assign(prompt=lambda old: "=1+1 " + old["prompt"], note=["@a", "'=b", "007", "-c"])
    frame.to_csv(tmp_path / "mine.csv", index=False)
    assert run("ablate", "--model", tiny_folder("llama"), "--data", tmp_path / "mine.csv", "--out", tmp_path) == 0
    assert read_csv(tmp_path / "effects.csv", dtype=str)["note"].unique().tolist() == ["'@a", "''=b", "007", "'-c"]
    np.testing.assert_array_equal(ll.Prompts.from_file(lm, tmp_path / "prompts.csv").to_frame(), frame)
    assert ll.load(tmp_path).examples["note"].tolist() == frame["note"].tolist()
