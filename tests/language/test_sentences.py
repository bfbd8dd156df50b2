import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.choices import STYLES, TASKS
from lnf_lens.language import lexicon
from lnf_lens.language.grammar import find_tensed_verb, is_regular
from lnf_lens.language.sentences import COLUMNS, generate_pairs, read_pairs, worked_examples

PRIME_LM = """pa, pp, ta, tp
the cook washed the pan .,the pan was washed by the cook .,a guard throws a rope .,a rope is thrown by a guard .
the cook washed the pan .,the pan was washed by the cook .,the men hide the keys .,the keys are hidden by the men .
a boy with two dogs broke a red cup .,a red cup was broken by a boy with two dogs .,the girls cut a pie .,\
a pie was cut by the girls .
"""


def texts(pair):
    return [clause.text(tense) for clause in (pair.source, pair.paraphrase) for tense in ("past", "present")]


def words_at(prompts, position):
    marked = prompts.locate(position)
    return ["".join(w for w, at in zip(prompts.words(k), marked[k], strict=False) if at) for k in range(len(prompts))]


def test_the_generator_is_seeded_wide_and_balanced():
    pairs = generate_pairs("active_to_passive", 2 * len(lexicon.VERBS), seed=3)
    assert (
        pairs == generate_pairs("active_to_passive", len(pairs), 3) != generate_pairs("active_to_passive", len(pairs))
    )
    verbs = {pair.source.lemma for pair in pairs}
    assert len(verbs) >= 150 and 40 <= sum(not is_regular(verb) for verb in verbs) <= len(verbs) - 40
    for side in ("source", "paraphrase"):
        assert abs(sum(getattr(pair, side).plural for pair in pairs) - len(pairs) / 2) <= 1
    assert all(len(set(texts(pair))) == 4 for pair in pairs)
    assert verbs.isdisjoint(pair.source.lemma for pair, _ in worked_examples("same_verb"))


def test_inflections():
    pairs = generate_pairs("active_to_passive", 8 * len(lexicon.VERBS))
    found = {(pair.source.forms, pair.paraphrase.after.split()[0]) for pair in pairs}
    expected = {("carried", "carries", "carried"), ("took", "take", "taken"), ("flew", "flies", "flown")}
    assert {(forms[:2], forms[2]) for forms in expected} <= found


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("task", TASKS)
def test_positions_and_counterfactuals(task, style, lm):
    prompts = ll.tense_prompts(lm, task, 16, style=style)
    frame, other = prompts.to_frame(), [k ^ 1 for k in range(16)]
    assert frame["tense"].tolist() == ["past", "present"] * 8 and frame["group"].nunique() == 8
    assert [words.strip() for words in words_at(prompts, "src_verb_tok")] == frame["source"].tolist()
    assert [words.strip() for words in words_at(prompts, "src_sentence")] == frame["sentence"].tolist()
    assert prompts.marks("pre_verb_gen").equal(prompts.marks("last"))
    assert prompts.paired().right_padded_ids.equal(prompts.right_padded_ids[other]) and prompts.foils.equal(
        prompts.answers[other]
    )


def test_prime_lm(tmp_path):
    (tmp_path / "rows.csv").write_text(PRIME_LM)
    pairs, unusable = read_pairs(tmp_path / "rows.csv", "active_to_passive")
    assert [pair.source.text("present") for pair in pairs] == [
        "The cook washes the pan.",
        "A boy with two dogs breaks a red cup.",
        "A guard throws a rope.",
        "The men hide the keys.",
    ]
    assert texts(pairs[3])[2] == "The keys were hidden by the men."
    assert unusable == 1, "'the girls cut' hides its tense"
    assert read_pairs(tmp_path / "rows.csv", "passive_to_active")[0][0].source == pairs[0].paraphrase


def test_a_users_own_sentences(lm):
    row = ["Ann drove us home.", "Ann drives us home.", "We were driven home.", "We are driven home."]
    prompts = ll.tense_prompts(lm, sentences=pd.DataFrame([row, row], columns=COLUMNS), style="zero_shot")
    assert prompts.to_frame()[["source", "answer"]].to_numpy().tolist() == [["drove", "were"], ["drives", "are"]]
    with pytest.raises(ll.LensError, match="row 0, column 'present': it must differ"):
        read_pairs(pd.DataFrame([[row[0], "Bob drives us home.", *row[2:]]], columns=COLUMNS), "same_verb")


@pytest.mark.parametrize(
    ("text", "lemma", "found"),
    [
        ("The box was carried by the nurse.", "carry", ("was", "past", "is")),
        ("The maps are found.", "find", ("are", "present", "were")),
        ("The pilots found it.", "find", ("found", "past", "find")),
        ("The design pleases, so she designs more.", "design", ("designs", "present", "designed")),
        ("The nurse had carried it.", "carry", ("had", "past", "has")),
        ("The box will be carried.", "carry", None),
    ],
)
def test_finding_the_tensed_verb(text, lemma, found):
    verb = find_tensed_verb(text, lemma)
    assert (verb and verb[1:]) == found
