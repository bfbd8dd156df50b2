from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.choices import ALL_PARTS
from lnf_lens.engine import clean
from lnf_lens.interventions.gap import Gap
from lnf_lens.language.sentences import generate_pairs
from lnf_lens.studies.tense import setting, steering
from lnf_lens.studies.tense.circuit import _paths_into
from lnf_lens.studies.tense.concentration import concentration
from lnf_lens.studies.tense.heads import dissociation
from lnf_lens.studies.tense.writer import no_effect_sentence
from support import sentences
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
    assert study.leading_head == tuple(summary.loc[summary["drop"].idxmax(), ["layer", "head"]])
    assert list(study.run("heads").tables["edges"]["patch_drop"]) == pytest.approx(list(summary["drop"]), abs=1e-4)


def test_the_parts_share_one_clean_pass(lm, monkeypatch):
    study, sizes, original = ll.TenseStudy(lm, examples=8, style="zero_shot"), [], clean.run_block
    study.run("behaviour")
    monkeypatch.setattr(clean, "run_block", lambda *given: sizes.append(len(given[2])) or original(*given))
    study.run("circuit")
    assert max(sizes) <= 2, "only the two examples that are checked against the plain path run again"


@pytest.mark.parametrize(
    ("reader", "writer", "noise", "verdict"),
    [(0, 1, 0.01, "holds"), (1, 1, 0.01, "does not hold"), (0, 1, 9, "can't be settled")],
)
def test_the_dissociation_on_planted_heads(study, reader, writer, noise, verdict):
    table, random = study.edges, np.random.default_rng(0)
    attention, drop = (noise * random.normal(size=shape) for shape in (table.attention.shape, table.effects.drop.shape))
    attention[:, reader] += 0.5
    drop[:, table.effects.variants.query("layer == 0 and head == @writer").index] += 0.5
    planted = replace(table, attention=attention, effects=replace(table.effects, clean=drop, intervened=0 * drop))
    sentence, test = dissociation(planted)
    assert test["holds"].tolist() == [verdict == "holds"] * 2 and sentence.startswith(f"The dissociation {verdict}")


def test_generated_prefixes_and_the_examples_left_out(lm, monkeypatch):
    def replies(model, prompts, *_):
        texts = []
        for pair in generate_pairs("active_to_passive", 12):
            kept, copy = pair.paraphrase.text("past"), pair.source.text("past")
            choices = [(f" So {kept}\nMore", kept), (copy, copy), ("The host is met by the host.", "")]
            texts += choices[len(texts) // 2 % 3]
        return texts

    monkeypatch.setattr(setting, "continuations", replies)
    study = ll.TenseStudy(lm, examples=24, prefix="generated")
    part = study.behaviour()
    outcomes = ["kept", "changed", "copy", "copy in the other tense", "other text", "nothing generated"]
    assert part.tables["generated"]["outcome"].tolist() == outcomes * 4
    assert "8 of its own 24 continuations are paraphrases, and they keep the tense in 50%" in repr(part)
    assert all(f"{name}: 4" in repr(part) for name in outcomes[2:])
    frame, first = study.prompts.to_frame(), study.examples[0][0].paraphrase
    assert len(frame) == 8 and frame["prompt"][0].endswith(f"Paraphrase: So {first.before.strip()}")
    assert frame[["answer", "foil"]][:2].to_numpy().tolist() == [["was", "is"], ["is", "was"]]


@pytest.mark.parametrize(("gap", "drop", "is_writer"), [(3, 0.7, True), (3, 0.2, False), (0, 0.7, False)])
def test_a_writer_carries_a_tenth_of_a_real_effect(lm, gap, drop, is_writer):
    study = ll.TenseStudy(lm, examples=16, style="zero_shot", layers=[2])
    effects, random = study.edges.effects, np.random.default_rng(0)
    drops = 0.01 * random.normal(size=effects.drop.shape) + drop * (effects.variants["head"] == 1).to_numpy()
    gaps = [Gap(gap + np.linspace(-0.1, 0.1, len(drops)))] * drops.shape[1]
    study.edges = replace(study.edges, effects=replace(effects, clean=drops, intervened=0 * drops, gaps=gaps))
    text = repr(study.run(["heads", "circuit"]))
    assert ("The writer in layer 2 is L2H1" in text) == ("The dissociation" in text) == is_writer
    assert ("There is no writer in layer 2" in text) == (drop == 0.2) and ("Into its query" in text) == is_writer
    if is_writer:
        assert study.writer == (2, 1)
    else:
        with pytest.raises(ll.LensError, match="leading_head"):
            study.writer  # noqa: B018


def test_screened_paths_are_measured_on_other_examples(lm):
    study = ll.TenseStudy(lm, examples=48, style="zero_shot")
    found = _paths_into(study, (2, 1), "v", "src_verb_tok")
    every = ll.sweep_paths(lm, study.prompts, (2, 1), "v")
    columns = pd.Index(every.variants["sender"]).get_indexer(found.variants["sender"])
    np.testing.assert_allclose(found.drop, every.drop[12:, columns], atol=1e-4)
    assert set(columns) == set(np.abs(every.drop[:12]).mean(0).argsort()[-8:])


def test_every_figure_comes_from_the_users_sentences(lm, monkeypatch):
    for name in ("generate_pairs", "worked_pairs"):
        monkeypatch.setattr(f"lnf_lens.language.tasks.{name}", None)
    report = ll.tense_study(lm, sentences=sentences.GERMAN, layers=[2], parts=ALL_PARTS)
    text = repr(report)
    assert "12 are usable" in text and "12 of those are not English" in text and "nan" not in text.split()
    assert "Number is left out" in text and "Voice is left out" in text and "same-verb" not in text
    assert "it needs pairs that differ in number" in text
    assert set(report.tables["probes"]["test"]) == {"held-out verbs", "shuffled labels"}
    assert set(report.tables["steered_sentences"]["sentence"]) <= set(sentences.GERMAN.to_numpy().ravel())


def test_steering_is_chosen_and_scored_on_different_verbs(study, lm, monkeypatch):
    verbs, original = [], steering._flips
    monkeypatch.setattr(
        steering, "_flips", lambda *given: verbs.append(set(given[1].columns["verb"])) or original(*given)
    )
    tables = study.steering().tables
    choosing, scoring = verbs
    assert len(scoring) == 8 and choosing.isdisjoint(scoring) and len(tables["steering"]) == 12

    training = study.prompts.take(~study.prompts.columns["verb"].isin(scoring))
    stream = ll.activations(lm, training, "resid", 1, "source[-1]")[:, 0]
    np.testing.assert_allclose(study.directions[1], stream[::2].mean(0) - stream[1::2].mean(0), atol=1e-4)
    np.testing.assert_allclose(tables["directions"].set_index("layer").loc[1], study.directions[1])
    assert ll.intervene(lm, training, ll.hooks.add(lm, training, study.directions[1], layers=[1])).drop.any()


def test_too_few_verbs_are_refused(lm):
    row = {"past": "I ran far.", "present": "I run far.", "past_paraphrase": "I went.", "present_paraphrase": "I go."}
    with pytest.raises(ll.LensError, match="needs 4 verbs"):
        ll.TenseStudy(lm, sentences=pd.DataFrame([row]), style="zero_shot")
    with pytest.raises(ll.LensError, match="worked examples from your rows"):
        ll.tense_prompts(lm, sentences=pd.DataFrame([row]))


def test_a_table_sorted_by_verb_is_drawn_from_throughout(lm):
    verbs = ["bake", "move", "like", "love"]
    rows = [f"Cook {n} {{{verb}d/{verb}s}} it. | It {{was/is}} done." for verb in verbs for n in range(20)]
    table = sentences.table("\n".join(rows))
    study = ll.TenseStudy(lm, examples=40, sentences=table, style="zero_shot")
    assert study.even_prompts.columns["verb"].nunique() == 4
    with pytest.raises(ll.LensError, match=r"the 8 examples drawn have \d of your 4, so ask for more"):
        ll.TenseStudy(lm, examples=8, sentences=table[17:].drop(range(21, 40)), style="zero_shot")


def test_always_guessing_the_commoner_number_does_not_pass_for_reading_it(lm, monkeypatch):
    verbs = ["lift", "kick", "paint", "open"]
    rows = [f"The cook {n} {{{verb}ed/{verb}s}} it. | It {{was/is}} done." for verb in verbs for n in range(10)]
    rows += [f"The cooks {{{verb}ed/{verb}}} it. | It {{was/is}} done." for verb in verbs]

    def blank(model, prompts, *_):
        stream = np.zeros((len(prompts), 2))
        return stream, stream[:, None]

    monkeypatch.setattr("lnf_lens.studies.tense.concentration.stream_and_heads", blank)
    study = ll.TenseStudy(lm, sentences=sentences.table("\n".join(rows)), style="zero_shot")
    assert concentration(study, 1).tables["concentration"].query("feature == 'number'")["accuracy"].max() == 0.5


def test_an_auxiliary_is_not_passed_off_as_held_out():
    verbs = pd.Series(["lift", "lift", "kick", "kick"])
    assert not setting.shared_word_findings("it", pd.Series(["lifted", "lifts", "kicked", "kicks"]), verbs)
    (finding,) = setting.shared_word_findings("it", pd.Series(["was", "is", "was", "are"]), verbs)
    assert finding.startswith("In 50% of the examples") and "'was'" in finding


def test_a_clear_effect_the_wrong_way_is_called_one():
    assert "no clear effect" in no_effect_sentence("tense", (-1, -2, 1), "")
    assert "the wrong way" in no_effect_sentence("tense", (-2, -3, -1), "")


def test_subspaces_see_both_tenses_where_the_model_paraphrases_one(lm, monkeypatch):
    study = ll.TenseStudy(lm, "passive_to_active", examples=16, prefix="generated", style="zero_shot")
    replies = [pair.paraphrase.text(tense) if tense == "past" else "" for pair, tense in study.examples]
    monkeypatch.setattr(setting, "continuations", lambda *_: replies)
    assert set(study.prompts.columns["tense"]) == {"past"}
    assert study.even_prompts.columns["tense"].tolist() == ["past", "present"] * 8


def test_a_result_to_build_on_leaves_the_runs_folder_as_it_is(lm, tmp_path):
    study = ll.TenseStudy(lm, examples=8, style="zero_shot", layers=[2], job=ll.Job(tmp_path, overwrite=True))
    report = study.run("behaviour")
    assert study.leading_head[0] == 2 and repr(ll.load(tmp_path)) == repr(report)


def test_one_pair_is_not_ablated_with_its_own_mean(lm):
    rows = [f"A nurse {{{verb}ed/{verb}s}} it. | A box {{was/is}} so." for verb in ("lift", "kick", "paint")]
    rows.append("A nurse {went/goes} far. | The nurse {was/is} so.")
    part = ll.TenseStudy(lm, sentences=sentences.table("\n".join(rows)), style="zero_shot").induction()
    assert "in one pair alone" in repr(part) and not part.tables["induction_ablation"]["earlier_match"].any()
