import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.choices import STYLES, TASKS
from lnf_lens.language import lexicon
from lnf_lens.language.corpus import COLUMNS, read_corpus
from lnf_lens.language.features import feature_prompts
from lnf_lens.language.grammar import find_tensed_verb, is_regular
from lnf_lens.language.paraphrases import outcome
from lnf_lens.language.sentences import generate_pairs, worked_pairs
from lnf_lens.language.tasks import PairsLeftOut, of_one_length
from support import sentences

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
    verbs = {pair.verb for pair in pairs}
    assert len(verbs) >= 150 and 40 <= sum(not is_regular(verb) for verb in verbs) <= len(verbs) - 40
    for side in ("source", "paraphrase"):
        assert abs(sum(getattr(pair, side).phrase.number == "plural" for pair in pairs) - len(pairs) / 2) <= 1
    assert all(len(set(texts(pair))) == 4 for pair in pairs)
    assert verbs.isdisjoint(pair.verb for pair in worked_pairs("same_verb"))
    assert all(pair.source.phrase.lemma == pair.verb == pair.paraphrase.phrase.lemma for pair in pairs)


def test_inflections():
    pairs = generate_pairs("active_to_passive", 8 * len(lexicon.VERBS))
    found = {(pair.source.forms, pair.paraphrase.endings[0].split()[0]) for pair in pairs}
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
    corpus = read_corpus(tmp_path / "rows.csv", "active_to_passive")
    pairs = corpus.pairs
    assert [pair.source.text("present") for pair in pairs] == [
        "The cook washes the pan.",
        "A boy with two dogs breaks a red cup.",
        "A guard throws a rope.",
        "The men hide the keys.",
    ]
    assert texts(pairs[3])[2] == "The keys were hidden by the men."
    assert corpus.left_out.total() == 1 and "1 because their verb is spelt alike" in corpus.counts_sentence()
    assert read_corpus(tmp_path / "rows.csv", "passive_to_active").pairs[0].source == pairs[0].paraphrase


def test_a_users_own_sentences(lm):
    row = ["Ann drove us home.", "Ann drives us home.", "We were driven home.", "We are driven home."]
    prompts = ll.tense_prompts(lm, sentences=pd.DataFrame([row, row], columns=COLUMNS), style="zero_shot")
    assert prompts.to_frame()[["source", "answer"]].to_numpy().tolist() == [["drove", "were"], ["drives", "are"]]
    with pytest.raises(ll.LensError, match="row 0, column 'present': it must differ"):
        read_corpus(pd.DataFrame([[row[0], "Bob drives us home.", *row[2:]]], columns=COLUMNS), "same_verb")


@pytest.mark.parametrize(
    ("text", "lemma", "found"),
    [
        ("The box was carried by the nurse.", "carry", ("was", "past", "is")),
        ("The maps are found.", "find", ("are", "present", "were")),
        ("The pilots found it.", "find", ("found", "past", "find")),
        ("The design pleases, so she designs more.", "design", ("designs", "present", "designed")),
        ("The nurse had carried it.", "carry", ("had", "past", "has")),
        ("The pilots never found it.", "find", ("found", "past", "find")),
        ("A new design was drawn.", "design", ("was", "past", "is")),
        ("The people found it.", "find", ("found", "past", "find")),
        ("So I was told.", "tell", ("was", "past", "am")),
        ("The box will be carried.", "carry", None),
        ("The box carried by the nurse.", "carry", None),
        ("The box wasn't carried.", "carry", ("wasn't", "past", "isn't")),
    ],
)
def test_finding_the_tensed_verb(text, lemma, found):
    verb = find_tensed_verb(text, lemma)
    assert (verb and verb[1:]) == found


def test_prime_lm_with_fillers_after_the_prime(lm, tmp_path):
    rows = [
        "a cook stirs a soup . he will stay . i did go .,a soup is stirred by a cook . she might come . it can go .",
        "a cook stirs a soup . they can go .,a soup is stirred by a cook . you should stay .",
        "a tailor smelled a rose . it did go .,a rose was smelled by a tailor . he can stay .",
        "a tailor gave a cook a rose . it did go .,a tailor gave a rose to a cook . he can stay .",
    ]
    target = "the hen hides an egg .,an egg is hidden by the hen ."
    (tmp_path / "rows.csv").write_text("pa, pp, ta, tp\n" + "".join(f"{row},{target}\n" for row in rows))
    counts = "Of the 4 distinct pairs in your sentences, 3 are usable. Left out: 1 because they are not a sentence and"
    with pytest.warns(PairsLeftOut, match=counts):
        prompts = ll.tense_prompts(lm, sentences=tmp_path / "rows.csv")
    past = ["A cook stirred a soup.", "A tailor smelled a rose.", "The hen hid an egg."]
    assert prompts.to_frame()["sentence"][::2].tolist() == past


def test_negatives_modals_perfects_and_two_verbs_are_read(lm):
    prompts = ll.tense_prompts(lm, sentences=sentences.HARD_ENGLISH)
    frame = prompts.to_frame()
    assert frame[["source", "answer", "verb", "number"]][::2].to_numpy().tolist() == [
        ["didn’t", "wasn’t", "sign", "singular"],
        ["could not", "could not", "lift", "unknown"],
        ["had", "had", "paint", "plural"],
        ["sold", "was", "sell", "singular"],
        ["had", "was", "have", "singular"],
    ]
    assert frame["sentence"][1::2].tolist() == sentences.HARD_ENGLISH["present"].tolist()
    # The tiny tokenizer spells the first row's curly apostrophe in bytes.
    assert [words.strip() for words in words_at(prompts, "src_verb_tok")][2:] == frame["source"][2:].tolist()


@pytest.mark.parametrize(
    ("past", "present", "message"),
    [
        ("The cat chased it.", "The dog chases it.", "just the tensed verbs"),
        ("The cat chased it.", "The dog chased it.", "it changes 'cat' to 'dog'"),
        ("The fish chase it.", "The fish chases it.", "it changes 'chase' to 'chases'"),
        ("The cat chased a rat.", "The cat chases a bat.", "just the tensed verbs"),
        ("The cat chased it.", "The cat chases it too.", "just the tensed verbs"),
        ("The cat chases it.", "The cat chased it.", "are the columns swapped"),
    ],
)
def test_other_differences_are_refused(past, present, message):
    with pytest.raises(ll.LensError, match=message):
        read_corpus(pd.DataFrame([[past, present, "It was chased.", "It is chased."]], columns=COLUMNS), "same_verb")


def test_german_gets_its_own_worked_examples_and_no_english_grammar(lm, monkeypatch):
    for name in ("sentences.verb_phrase", "tasks.is_regular"):
        monkeypatch.setattr(f"lnf_lens.language.{name}", None)
    frame = ll.tense_prompts(lm, sentences=sentences.GERMAN).to_frame()
    assert len(frame) == 24 and frame["verb"][0] == "las/liest" and set(frame["voice"]) == {"unknown"}
    own = set(sentences.GERMAN.to_numpy().ravel())
    for row in frame.itertuples():
        shown = [line.partition(": ")[2] for line in row.prompt.splitlines()[:-2] if line]
        assert len(shown) == 8 and set(shown) <= own
        assert set(shown).isdisjoint(frame["sentence"][frame["verb"] == row.verb])
        assert sum(sentence in set(sentences.GERMAN["past"]) for sentence in shown) == 2


def pair_of(row):
    return read_corpus(sentences.table(row), "same_verb").pairs[0]


def test_dutch_is_not_taken_for_english():
    assert not pair_of("De deur {was/is} gesloten. | Iemand {sloot/sluit} de deur.").is_english
    assert not pair_of("De man {zat/zit} in de bar. | Hij {was/is} in de bar.").is_english


def test_a_word_keeps_its_combining_marks():
    assert pair_of("ছেলেটি {খেলত/খেলে} মাঠে। | মাঠে {খেলত/খেলে} ছেলেটি।").source.forms == ("খেলত", "খেলে")


def test_british_spellings_and_the_passive_with_get():
    assert pair_of("The boy {travelled/travels} far. | He {learnt/learns} a lot.").verb == "travel"
    pair = pair_of("The box {got/gets} carried. | Someone {carried/carries} the box.")
    assert pair.source.phrase == ("carry", "singular", "passive")


def test_a_given_paraphrase_that_begins_with_its_source_is_no_copy():
    pair = pair_of("The door {opened/opens}. | The door {opened/opens} by itself.")
    assert [outcome(text, pair, "past") for text in ("The door opened by itself.", "The door opened.")] == [
        "kept",
        "copy",
    ]


def test_a_noun_that_is_spelt_like_the_verb_does_not_give_the_tense():
    pair = pair_of("The men {guarded/guard} the gate. | The gate guards {guarded/guard} it.")
    assert outcome("The gate guards guarded it.", pair, "past") == "kept"


def test_two_verbs_whose_lengths_cancel_are_not_of_one_length(lm):
    # The tiny tokenizer spells all four in bytes.
    table = sentences.table("A cook {sat/sits} and {yelled/yells}. | He {was/is} loud.")
    prompts = ll.tense_prompts(lm, sentences=table, style="zero_shot")
    assert prompts.lengths.equal(prompts.paired().lengths) and not len(of_one_length(prompts))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The whistle is blown by the child.", "kept"),
        ("The whistle was blown. The host is met.", "changed"),
        ("Loudly, the child blew the little whistles.", "changed"),
        ("The host is met by the host.", "other text"),
        ("The whistle is blown by the host.", "other text"),
        ("The whistle is the child's.", "other text"),
        ('"The child blows the whistle." So it goes.', "copy"),
        ("the child blew the whistle", "copy in the other tense"),
        ("The whistle blown by the child.", "no tensed verb found"),
        ("", "nothing generated"),
    ],
)
def test_a_paraphrase_is_about_the_sources_verb_and_nouns(text, expected):
    row = ["The child blew the whistle.", "The child blows the whistle."]
    row += ["The whistle was blown by the child.", "The whistle is blown by the child."]
    (pair,) = read_corpus(pd.DataFrame([row], columns=COLUMNS), "active_to_passive").pairs
    assert outcome(text, pair, "present") == expected


def test_every_given_paraphrase_is_judged_as_one():
    pairs = [pair for task in TASKS for pair in generate_pairs(task, 2 * len(lexicon.VERBS))]
    pairs += [pair for table in (sentences.HARD_ENGLISH, sentences.GERMAN) for pair in read_corpus(table, "").pairs]
    for tense, expected in (("past", "kept"), ("present", "changed")):
        texts_and_pairs = [(pair.paraphrase.text(tense), pair) for pair in pairs]
        assert [text for text, pair in texts_and_pairs if outcome(text, pair, "past") != expected] == []
    assert outcome("Der Brief wurde gegessen.", pairs[-12], "past") == "other text"


@pytest.mark.parametrize(("feature", "answers"), [("number", [" It", " They"]), ("voice", [" kept", " got"])])
def test_number_and_voice_change_one_word(feature, answers, gpt2):
    prompts = feature_prompts(gpt2, feature)
    prompts = prompts.take(of_one_length(prompts)[:60])
    assert len(prompts) == 60 and prompts.columns["verb"].nunique() == 30
    assert gpt2.tokenizer.batch_decode(prompts.answers[:2]) == answers
    differs = prompts.tokens != prompts.paired().tokens
    assert differs.any(1).all() and not (differs & ~prompts.locate("src_verb_tok")).any()


def test_neither_form_is_the_start_of_the_other(lm):
    """Otherwise the shorter is the likelier whatever the model does, and counts as written when the longer is."""
    rows = "It {was/is} mended. | Cooks {mended/mend} the sock.\nIt {was/is} sold. | Cooks {sold/sell} the sock."
    prompts = ll.tense_prompts(lm, sentences=sentences.table(rows), style="zero_shot")
    answers = [lm.tokenizer.decode(row[row >= 0]) for row in prompts.answers]
    assert answers == [" mended the", " mend the", " sold", " sell"]
    assert prompts.foils.equal(prompts.answers[[1, 0, 3, 2]])
