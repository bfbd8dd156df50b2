"""`lnf-lens ablate` with the named metrics, reference prompts and finer parts gives what the library gives."""

import re
from pathlib import Path

import numpy as np
import pytest

import lnf_lens as ll
from support import tiny
from support.commands import read_csv, run

OTHERS = tiny.frame()[["prompt"]].iloc[[0, 2]]


@pytest.fixture
def ablate(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.frame().to_csv("mine.csv", index=False)
    OTHERS.to_csv("others.csv", index=False)
    command = ["ablate", "--model", tiny_folder("llama"), "--data", "mine.csv", "--layers", 1, "--out", "out"]
    return lambda options: run(*command, *options.split())


@pytest.mark.parametrize(
    ("options", "sweep", "arguments"),
    [
        ("--metric kl,prob_diff", "sweep_heads", {"metric": ["kl", "prob_diff"]}),
        ("--component q,v", "sweep_heads", {"component": ["q", "v"]}),
        ("--component mlp,resid --mode patch", "sweep_layers", {"component": ["mlp", "resid"]}),
        ("--component neuron", "sweep_neurons", {}),
        ("--mode mean --reference others.csv", "sweep_heads", {"mode": "mean"}),
        ("--mode mean --position all --per-position", "sweep_heads", {"mode": "mean", "position": "all"}),
    ],
)
def test_options_reach_the_sweep(options, sweep, arguments, ablate, lm):
    reference = ll.Prompts.from_frame(lm, OTHERS, answers=False) if "--reference" in options else None
    means = {"reference": reference, "per_position": "--per-position" in options}
    expected = getattr(ll, sweep)(lm, ll.Prompts.from_frame(lm, tiny.frame()), layers=1, **arguments, **means)
    assert ablate(options) == 0 and Path("out/report.html").exists()
    np.testing.assert_allclose(read_csv("out/effects.csv")["drop"], expected.drop.ravel(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--metric entropy", "unknown metric"),
        ("--component neuron,mlp", "apart"),
        ("--component mlp --mode edge", "unknown mode"),
        ("--reference others.csv", 'mode "mean"'),
        ("--per-position", 'mode "mean"'),
        ("--mode mean --reference absent.csv", "absent.csv"),
    ],
)
def test_bad_options_give_one_line(options, cause, ablate, capsys):
    capsys.readouterr()
    assert ablate(options) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line


def test_the_opening_is_true_under_restore_and_names_no_noise(lm):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    restored = ll.ablate_model(lm, prompts, "restore").study
    assert (
        f"counterfactuals' mean logit_diff is {float(ll.score(lm, prompts.paired()).mean()):.3g}" in restored.answers[0]
    )
    alone = ll.ablate_model(lm, prompts.take([0]), "mean").study
    assert "no part moves logit_diff by more than rounding" in alone.answers[1]
    assert re.search(r"L\dH\d\D\d\.k", ll.ablate_model(lm, prompts, component="k").study.answers[1])
