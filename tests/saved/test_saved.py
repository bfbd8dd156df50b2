"""Files written by released versions keep opening. Never regenerate them: a new format gets a new folder."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from support.commands import read_csv, run, snapshot

VERSIONS = pytest.mark.parametrize("saved", sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)


@VERSIONS
def test_effects_and_runs_open_whole(saved):
    effects, runs = ll.load(saved / "ablate"), ll.load(saved / "ablate/runs.safetensors")
    written = read_csv(saved / "ablate/effects.csv", dtype={"input": str})
    pd.testing.assert_frame_equal(effects.to_frame(), written, check_dtype=False, check_categorical=False)
    np.testing.assert_allclose(runs.to_frame()["margin"], read_csv(saved / "ablate/runs.csv")["margin"])
    model = runs.model(0)
    again = ll.sweep_heads(model, ll.Prompts.from_function(ll.BooleanFunction.parse("x1 ^ x2")), "zero")
    np.testing.assert_allclose(again.drop, effects.select(seed=0, mode="zero").drop, atol=1e-9)


@VERSIONS
def test_a_study_keeps_its_findings_tables_and_figures(saved):
    study = ll.load(saved / "atlas/study.safetensors")
    assert study.to_frame()["finding"][0].startswith("5 of 5 classes") and len(study.figures) == 1
    assert study.tables["atlas"]["class_size"].sum() == 16


@VERSIONS
def test_certificates_still_verify(saved):
    assert ll.load(saved / "certificate.json").upper == 2
    assert sorted(each.verify().upper for each in ll.load(saved / "atlas").certificates()) == [0, 1, 1, 1, 2]
    assert run("verify", saved / "atlas/certificates.jsonl") == 0


def test_a_circuit_opens_whole():
    saved = Path(__file__).parent / "v2/circuit"
    circuit = ll.Circuit.load(saved / "circuit.safetensors")
    pd.testing.assert_frame_equal(circuit.to_frame(), read_csv(saved / "circuit.csv"), check_dtype=False)
    pd.testing.assert_frame_equal(circuit.curve, read_csv(saved / "curve.csv"), check_dtype=False)
    assert circuit.compare(ll.Circuit.from_json(saved / "circuit.json")).overlap == 1


@VERSIONS
def test_a_run_resumes_from_its_shards(saved, tmp_path):
    folder = shutil.copytree(saved / "atlas", tmp_path / "atlas")
    shards = snapshot(folder / "shards")
    assert run("atlas", "--bits", 2, "--out", folder) == 0
    assert snapshot(folder / "shards") == shards and (folder / "report.html").exists()
