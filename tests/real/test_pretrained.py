"""Real models, against plain Hugging Face hooks and published circuits."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.interventions.generate import continuations
from lnf_lens.language.activations import residuals
from lnf_lens.language.steering import Direction, Steer
from support import tiny
from support.commands import ROOT, read_csv
from support.marks import replicated
from support.oracle import Oracle

GPT2 = "openai-community/gpt2"
S_INHIBITION = {(7, 3), (7, 9), (8, 6), (8, 10)}


def ranked(effects):
    summary = effects.summary().sort_values("drop", ascending=False)
    return list(zip(summary["layer"], summary["head"], strict=True))


@pytest.mark.parametrize(("count", "lengths"), [(4, 2), replicated(100, 11)])
def test_the_script_on_gpt2_equals_plain_hooks(count, lengths, gpt2, tmp_path):
    """One cell in 25 is checked: of 100 prompts, that covers every head and mode. LNF_LENS_EVERY_CELL=1 checks all."""
    data = tmp_path / "mine.csv"
    pd.read_csv(ROOT / "examples/tense_prompts.csv").head(count).to_csv(data, index=False)
    arguments = ["--model", GPT2, "--data", data, "--mode", "zero,patch,edge", "--out", tmp_path / "run"]
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/ablate_heads.py", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads((tmp_path / "run/run.json").read_text())["path"] == "fast"
    effects, oracle = read_csv(tmp_path / "run/effects.csv"), Oracle(GPT2, pd.read_csv(data))
    assert len(effects) == count * 144 * 3
    assert len({len(oracle.ids(row["prompt"])) for row in oracle.rows}) >= lengths
    stride = 1 if os.environ.get("LNF_LENS_EVERY_CELL") else 25
    for example, cells in effects.groupby("example"):
        cells = cells[example % stride :: stride]
        expected = oracle.last_token_drops(oracle.rows[example], cells[["mode", "layer", "head"]].to_numpy())
        np.testing.assert_allclose(cells["drop"], expected, atol=1e-3, rtol=0)
    assert effects.groupby(["mode", "layer", "head"])["drop"].mean().max() > 0.1


@pytest.fixture(scope="module")
def indirect_objects(gpt2):
    """After Wang et al. 2022. In the counterfactual, the other person gives."""
    rows, places = [], ["store", "park", "school", "station"]
    for number, (receiver, giver) in enumerate(permutations(["Mary", "John", "Alice", "Tom", "Sarah"], 2)):
        names = " and ".join([receiver, giver][:: 1 if number % 2 else -1])
        story = f"When {names} went to the {places[number % 4]}, {{}} gave a drink to"
        rows.append((story.format(giver), receiver, giver, story.format(receiver)))
    frame = pd.DataFrame(rows, columns=["prompt", "answer", "foil", "counterfactual"])
    return ll.Prompts.from_frame(gpt2, frame, prepend_bos=True)


def test_patching_finds_the_indirect_object_circuit(gpt2, indirect_objects):
    effects = ll.sweep_heads(gpt2, indirect_objects, "patch")
    order = ranked(effects)
    assert effects.path == "fast"
    assert {(9, 9), *S_INHIBITION} <= set(order[:8]) and set(order[-2:]) == {(10, 7), (11, 10)}


@pytest.mark.replicate
def test_s_inhibition_heads_feed_the_name_movers_query(gpt2, indirect_objects):
    assert set(ranked(ll.sweep_paths(gpt2, indirect_objects, (9, 9), "q"))[:4]) == S_INHIBITION


@pytest.mark.replicate
def test_the_published_induction_heads(gpt2):
    scores = ll.induction_scores(gpt2)
    assert set(scores.top("induction")) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert scores.top("previous_token", 1) == [(4, 11)]


def test_a_steered_flip_is_what_generate_gives(gpt2):
    prompts = ll.tense_prompts(gpt2, examples=8)
    stream, past = residuals(gpt2, prompts, ["source"], [2])["source"][0], np.arange(8) % 2 == 0
    steer = Steer(Direction.between(stream, past, stream), "add", 2, past)
    hooks = ll.hooks.transform(gpt2, prompts, steer, component="resid", layers=2, position="source")
    scored = ll.intervene(gpt2, replace(prompts, answers=prompts.foils, foils=None), hooks, "accuracy")
    flipped = [word.strip() for word in continuations(gpt2, prompts, 1, hooks)] == prompts.to_frame()["foil"]
    assert flipped.tolist() == (scored.intervened[:, 0] > 0).tolist() and flipped.sum() > scored.clean.sum()


@pytest.mark.parametrize(
    ("name", "tolerance"), [("EleutherAI/pythia-70m", 2e-2), ("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-3)]
)
def test_other_real_models_stay_on_the_fast_path(name, tolerance, pretrained):
    """Pythia's own rounding differs by thousandths from one kernel to another."""
    model, frame = pretrained(name), tiny.frame()[:2]
    effects = ll.sweep_heads(model, ll.Prompts.from_frame(model, frame), ["zero", "edge"], heads=[(0, 1), (4, 5)])
    assert effects.path == "fast"
    np.testing.assert_allclose(effects.drop, Oracle(name, frame).drops(effects), atol=tolerance, rtol=0)
