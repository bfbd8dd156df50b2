from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.engine import clean
from lnf_lens.studies.tense import setting
from lnf_lens.studies.tense.heads import dissociation
from support.commands import read_csv, run


@pytest.fixture(scope="module")
def study(lm):
    return ll.TenseStudy(lm, examples=32, style="zero_shot")


def test_every_part_and_a_report_that_opens_with_chance(tiny_folder, tmp_path):
    assert run("tense", "--model", tiny_folder("gpt2"), "--examples", 12, "--style", "chat", "--out", tmp_path) == 0
    findings = ll.load(tmp_path).to_frame()
    assert findings["question"].nunique() == 11 and "nan" not in " ".join(findings["finding"]).split()
    assert findings["finding"][0].startswith("The model can't be told from chance")
    assert set(read_csv(tmp_path / "heads.csv")["mode"]) == {"zero", "mean", "patch"}


def test_the_writer_is_chosen_by_patching(study, lm):
    summary = ll.sweep_heads(lm, study.prompts, "patch").summary()
    assert study.writer == tuple(summary.loc[summary["drop"].idxmax(), ["layer", "head"]])
    assert list(study.run("heads").tables["edges"]["patch_drop"]) == pytest.approx(list(summary["drop"]), abs=1e-4)


def test_the_parts_share_one_clean_pass(lm, monkeypatch):
    study, sizes, original = ll.TenseStudy(lm, examples=8, style="zero_shot"), [], clean.run_block
    study.run("behaviour")
    monkeypatch.setattr(clean, "run_block", lambda *given: sizes.append(len(given[2])) or original(*given))
    study.run("circuit")
    assert max(sizes) <= 2, "only the two examples that are checked against the plain path run again"


@pytest.mark.parametrize(
    ("reader", "writer", "noise", "holds"), [(0, 1, 0.01, True), (1, 1, 0.01, False), (0, 1, 9, False)]
)
def test_the_dissociation_on_planted_heads(study, reader, writer, noise, holds):
    table, random = study.edges, np.random.default_rng(0)
    attention, drop = (noise * random.normal(size=shape) for shape in (table.attention.shape, table.effects.drop.shape))
    attention[:, reader] += 0.5
    drop[:, table.effects.variants.query("layer == 0 and head == @writer").index] += 0.5
    planted = replace(table, attention=attention, effects=replace(table.effects, clean=drop, intervened=0 * drop))
    sentence, test = dissociation(planted)
    assert test["holds"].tolist() == [holds] * 2 and ("does not hold" in sentence) != holds


def test_generated_prefixes_and_the_examples_left_out(lm, monkeypatch):
    replies = [" So it was done.", " Then they are done.\nMore", " Then they are done.", " No verb", ""]
    monkeypatch.setattr(setting, "continuations", lambda model, prompts, *_: (replies * 4)[: len(prompts)])
    study = ll.TenseStudy(lm, examples=20, prefix="generated")
    part = study.behaviour()
    outcomes = ["kept", "kept", "changed", "no tensed verb found", "nothing generated"]
    assert part.tables["generated"]["outcome"][:5].tolist() == outcomes
    assert "4 (no tensed verb found), 4 (nothing generated)" in repr(part)
    frame = study.prompts.to_frame()
    assert len(frame) == 12 and frame["prompt"][0].endswith("Paraphrase: So it")
    assert frame[["answer", "foil"]][:3].to_numpy().tolist() == [["was", "is"], ["are", "were"], ["were", "are"]]


def test_too_few_verbs_are_refused(lm):
    row = {"past": "I ran far.", "present": "I run far.", "past_paraphrase": "I went.", "present_paraphrase": "I go."}
    with pytest.raises(ll.LensError, match="needs 4 verbs"):
        ll.TenseStudy(lm, sentences=pd.DataFrame([row]))
