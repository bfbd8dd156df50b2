import json
from pathlib import Path

import pandas as pd
import pytest

import lnf_lens as ll
from support import tiny
from support.commands import read_csv, run, snapshot


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short_curves(monkeypatch):
    """On a tiny language model the curve is most of the cost. The Boolean tests have it whole."""
    monkeypatch.setattr("lnf_lens.circuits.search._curve_sizes", lambda graph: [])


def test_a_users_table_gives_the_librarys_circuit_and_resumes(lm, tiny_folder, short_curves, capsys):
    nouns = ["nurse", "pilot", "box", "map"]
    rows = [(f"The {a} was by the {b}", f"The {a} is by the {b}", "was", "is") for a in nouns for b in nouns]
    table = pd.DataFrame(rows, columns=["clean", "corrupt", "answer", "foil"])
    table.loc[3, "corrupt"] += " big"
    table.to_csv("mine.csv", index=False)
    command = ["circuit", "--model", tiny_folder("llama"), "--data", "mine.csv", "--paths", 12, "--learning-steps", 5]
    assert run(*command, "--out", "out") == 0
    printed = capsys.readouterr()
    assert "1 of 16 prompts are left out, since their counterfactuals have other lengths: 3." in printed.out

    with pytest.warns(Warning, match="left out"):
        expected = ll.find_circuit(lm, ll.Prompts.from_frame(lm, table), 12, learning_steps=5)
    for found in (read_csv("out/circuit.csv"), ll.load("out").to_frame()):
        pd.testing.assert_frame_equal(found, expected.to_frame(), check_dtype=False, atol=1e-5)
    assert ll.Circuit.from_json("out/circuit.json").compare(expected).overlap == 1
    assert read_csv("out/prompts.csv").query("circuit_use == 'held out'").index.tolist() == expected.held_out

    shards = snapshot("out/shards")
    assert run(*command, "--out", "out") == 0
    assert len(shards) > 3 and snapshot("out/shards") == shards


def test_the_built_in_prompts_have_one_length(tiny_folder, short_curves):
    options = ["--examples", 6, "--style", "zero_shot", "--by-position", "--paths", 16, "--learning-steps", 2]
    assert run("circuit", "--model", tiny_folder("gpt2"), *options, "--out", "out") == 0
    circuit = ll.load("out")
    assert circuit.left_out == [] and len(read_csv("out/prompts.csv")) == 6
    assert {"source", "pre_verb_gen"} <= set(circuit.positions) and "position" in circuit.to_frame()


def test_a_boolean_function():
    assert run("circuit", "--function", "x1 ^ x2", "--heads", 3, "--explain", 0.9, "--learning-steps", 20) == 0
    (folder,) = Path("results").iterdir()
    circuit = ll.load(folder)
    assert circuit.curve.query(f"ranking == 'learned' and paths == {len(circuit)}")["kl_explained"].item() >= 0.9
    assert len(circuit) < 13 and json.loads((folder / "circuit.json").read_text())["cfg"]["n_heads"] == 3


def test_a_model_too_large_for_a_json_graph_still_gets_its_report(monkeypatch):
    monkeypatch.setattr("lnf_lens.circuits.exchange._MOST_PATHS", 1)
    assert run("circuit", "--function", "x1 & x2", "--heads", 1, "--learning-steps", 0, "--out", "out") == 0
    assert Path("out/circuit.csv").exists() and not Path("out/circuit.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("circuit", "either --model"),
        ("circuit --function 0110 --paths 3 --explain 0.5", "not both"),
        ("circuit --function 0110 --explain 90", "between 0 and 1"),
        ("circuit --function 0110 --flip x7", "unknown bit"),
        ("circuit --function 0110 --metric accuracy", "no gradient"),
        ("circuit --model TINY --data bare.csv", "add a column 'counterfactual'"),
    ],
)
def test_bad_input_gives_one_line(arguments, cause, tiny_folder, capsys):
    tiny.frame()[["prompt", "answer"]].to_csv("bare.csv", index=False)
    folder = tiny_folder("llama")
    capsys.readouterr()
    assert run(*(folder if word == "TINY" else word for word in arguments.split())) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
