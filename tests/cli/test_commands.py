import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lnf_lens as ll
from lnf_lens import progress
from support import tiny
from support.commands import ROOT, read_csv, run, snapshot


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_script_with_no_arguments():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/ablate_heads.py"], capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    assert all(word in done.stdout for word in ("A1", "C2", "predicted_drop", "measured_drop"))
    assert "2 of the 4 heads are needed" in done.stdout and done.stdout.count("(needed) adds") == 2
    (folder,) = Path("results").iterdir()
    assert str(folder) in done.stdout and (folder / "report.html").exists() and (folder / "run.json").exists()
    heads, effects = read_csv(folder / "heads.csv"), read_csv(folder / "effects.csv")
    np.testing.assert_allclose(heads["drop"], heads["predicted_drop"], atol=1e-9)
    assert list(effects) == ["example", "seed", "layer", "head", "clean", "intervened", "drop"]
    assert (effects["clean"] > 0).all() and effects["drop"].abs().max() > 1


def test_commands_never_overwrite_each_other():
    assert run("ablate", "--seeds", 2) == 0
    first = snapshot("results")
    assert run("ablate", "--seeds", 2, "--mode", "Mean, edge-patch") == 0
    assert run("certify", "0110") == run("certify", "0001") == run("atlas", "--bits", 2) == 0
    assert len(list(Path("results").iterdir())) == 5 and first.items() <= snapshot("results").items()


def test_a_language_model_with_built_in_prompts(lm, tiny_folder):
    options = ["--examples", 6, "--chat", "--layers", "1-2", "--position", "src_verb_tok,-1", "--metric", "logprob"]
    assert run("ablate", "--model", tiny_folder("llama"), *options, "--out", "out") == 0
    prompts = ll.tense_prompts(lm, examples=6, style="chat")
    expected = ll.sweep_heads(lm, prompts, metric="logprob", layers=[1, 2], position=["src_verb_tok", -1])
    np.testing.assert_allclose(read_csv("out/effects.csv")["drop"], expected.drop.ravel(), atol=1e-5)


def test_certify_then_verify(capsys):
    assert run("certify", "x1 ^ x2 & x3", "--out", "f.json") == run("verify", "f.json") == 0
    assert capsys.readouterr().out.endswith("valid: H* = 2\nfor the 3-bit function with the truth table 00011110\n")
    assert run("certify", "x1 ^ x2 & x3", "--budget", 0, "--out", "f.json") == 0
    certificate = json.loads(Path("f.json").read_text())
    assert (certificate["lower"], certificate["upper"]) == (2, 2)
    assert run("certify", "0110", "--out", "f.json") == 1
    Path("f.json").write_text(json.dumps(certificate | {"c": 10**9}))
    assert run("verify", "f.json") == 1
    assert "wrong output on input 000" in capsys.readouterr().err


def test_the_atlas_and_its_certificates(capsys):
    assert run("atlas", "--bits", 3, "--out", "out") == run("verify", "out/certificates.jsonl") == 0
    assert "all 26 certificates" in capsys.readouterr().out
    table = read_csv("out/atlas.csv", dtype={"truth_table": str})
    assert list(table) == ["truth_table", "class_size", "lower", "upper"]
    assert table.groupby("upper")["class_size"].sum().tolist() == [2, 102, 150, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ablate --function 011", "power of two"),
        ("ablate --function x1^^x2", "character 4"),
        ("ablate --function parity:40", "from 1 to 20"),
        ("ablate --heads 1 --steps 50", "none of 8 seeds solved"),
        ("ablate --heads 100000", "--heads"),
        ("ablate --layers 3", "layer"),
        ("ablate --mode erase", "unknown mode 'erase'"),
        ("ablate --data prompts.csv", "needs --model"),
        ("ablate --model ./absent", "cannot load model"),
        ("ablate --model TINY --layers 7", "from 0 to 2, not 7"),
        ("ablate --model TINY --device cuda:99", "device 'cuda:99' is not available"),
        ("ablate --model TINY --position middle", "unknown position 'middle'"),
        ("ablate --model ./absent --data no_answer.csv", "no column 'answer'"),
        ("ablate --model TINY --data long.csv", "context holds 512"),
        ("ablate --model TINY --data bare.csv --mode patch", "add a column 'counterfactual'"),
        ("ablate --out bare.csv", "bare.csv"),
        ("probe --function 1111", "constant"),
        ("probe --function parity:13", "from 1 to 12"),
        ("tense --model ./absent --parts everything", "unknown part"),
        ("certify random:15", "from 1 to 14"),
        ("verify bare.csv", "not valid JSON"),
        ("atlas --bits 6", "--bits"),
        ("train", "No such command"),
    ],
)
def test_bad_input_gives_one_line(arguments, cause, tiny_folder, capsys):
    tiny.frame().drop(columns="answer").to_csv("no_answer.csv")
    Path("long.csv").write_text(f"prompt,answer\n{'the box ' * 400},was\n")
    Path("bare.csv").write_text("prompt,answer\nthe box,was\n")
    folder = tiny_folder("llama")
    capsys.readouterr()
    assert run(*(folder if word == "TINY" else word for word in arguments.split())) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line


def test_a_failed_command_does_not_block_its_correction(tiny_folder):
    command = ["ablate", "--model", tiny_folder("llama"), "--examples", 2, "--out", "out", "--layers"]
    assert run(*command, 7) == 1
    assert run(*command, 2) == 0


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "numpy"),
        (["ablate", "--model", "m", "--mode", "erase"], "numpy"),
        (["verify", ROOT / "examples/certificates/f10.json"], "numpy"),
        (["certify", "x1 ^ x2 & x3"], "torch"),
        (["atlas", "--bits", "2"], "torch"),
    ],
)
def test_light_commands_skip_heavy_imports(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "lnf_lens.cli", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not {unwanted, "transformer_lens"} & imported


def test_position_each(lm, tiny_folder):
    tiny.frame().to_csv("mine.csv", index=False)
    options = ["--data", "mine.csv", "--layers", 2, "--position", "each", "--out", "out"]
    assert run("ablate", "--model", tiny_folder("llama"), *options) == 0
    lengths = ll.Prompts.from_frame(lm, tiny.frame()).lengths
    assert read_csv("out/effects.csv").groupby("example")["position"].nunique().tolist() == lengths.tolist()


def test_a_report_gives_the_command_that_repeats_it():
    assert run("ablate", "--out", "a", "--function", "x1 & ~x2", "--overwrite", "--seeds=1") == 0
    command = ll.load("a/study.safetensors").what_was_run.command
    assert shlex.split(command) == ["lnf-lens", "ablate", "--function", "x1 & ~x2", "--seeds=1"]


def test_a_long_command_prints_progress_into_a_log(capsys, monkeypatch):
    assert run("ablate", "--seeds", 1, "--out", "quick") == 0
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    assert run("ablate", "--seeds", 1, "--out", "slow") == 0
    assert "] ablating: 100%\n" in capsys.readouterr().err
