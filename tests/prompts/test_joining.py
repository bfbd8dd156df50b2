"""The tokens that are scored are the ones that the user meant."""

import ast

import pandas as pd
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import lnf_lens as ll
from lnf_lens.choices import STYLES, TASKS
from support import tiny
from support.commands import read_csv, run


def make(lm, verbatim=False, **cells):
    return ll.Prompts.from_frame(lm, pd.DataFrame([cells]), verbatim=verbatim)


def scored(lm, prompts, endings):
    """The prompt and what follows it, decoded from the tokens alone."""
    return lm.tokenizer.decode(prompts.tokens[0]).removeprefix("<s>"), lm.tokenizer.decode(endings[0])


AS_TYPED = [
    *[("Roses are red", end) for end in ("\n", "\n\n", "\t", ".", ",", "'s", "’ll", "...", ")", "<s>", "\nThe", " .")],
    ("I do", "n't"),
    ("我爱", "你"),
    ("他说：", "Hello"),
    ("cafe", "\u0301"),
    ("Answer:\n", "was"),
    ("if x:\n", "    pass"),
    ("if x:\n\t", "pass"),
    ("2+2=", " 4"),
    ("the year 18", " 44"),
]
NEXT_WORD = [
    ("The box", "was"),
    ("Answer:", "Paris"),
    ("It rained.", "The"),
    ("in the year", "1844"),
    ("In 1844", "the"),
    ("It costs", "$5"),
    ("2 + 2 =", "4"),
    ("hot ->", "cold"),
    ('He said "no"', "and"),
    ("if a", "!= b"),
    ("The boys'", "dog"),
    ("France -", "Paris"),
    ("The temperature is", "-5"),
    ("The answer is", "(A)"),
    ("2 + 2 +", "4"),
    ("7 -", "4"),
    ("1, 2, 3,", "4"),
    ("Tom &", "Jerry"),
    ("x ==", "1"),
    ("**Answer:**", "Paris"),
    ("Mr.", "Smith"),
    ("the U.S.", "government"),
    ("John F.", "Kennedy"),
    ("wait...", "what"),
    ("It cost 1,000,", "and"),
    ("it rained. we left.", "the"),
    ("Коробка", "была"),
    ("나는 너를", "사랑해"),
    ("यह मेरी", "किताब"),
]
EITHER = [
    ("2+2=", "4"),
    ("print(", "x"),
    ("print", "("),
    ("the year 18", "44"),
    ("pi is 3.", "14"),
    ("the 4", "th"),
    ("www.google.", "com"),
    ("the U.", "S"),
    ("np.", "array"),
    ("x = nn.", "Linear"),
    ("std::", "vector"),
    ('{"name":"Bob","', "age"),
    ("f(a,b,", "c"),
    ("if a", "!="),
    ("It cost 1,", "000"),
    ("The temperature is -", "5"),
    ("COVID", "-19"),
    ("P", "(A)"),
    ("int *", "p"),
    ("well-", "known"),
    ("example", ".com"),
    ('He said "', "no"),
    ("我爱", "Python"),
    ("The end<s>", "The"),
]


@pytest.mark.parametrize(("prompt", "ending", "gap"), [(*p, "") for p in AS_TYPED] + [(*p, " ") for p in NEXT_WORD])
def test_every_column_is_joined_by_one_rule(prompt, ending, gap, lm):
    expected = (prompt, gap + ending)
    as_answer = make(lm, prompt=prompt, answer=ending, counterfactual=prompt)
    assert scored(lm, as_answer, as_answer.answers) == expected
    assert scored(lm, as_answer.paired(), as_answer.paired().answers) == expected
    as_foil = make(lm, prompt=prompt, answer=" map", foil=ending)
    assert scored(lm, as_foil, as_foil.foils) == expected
    as_reply = make(lm, prompt=prompt, reply_start=ending, answer=" map")
    assert scored(lm, as_reply, as_reply.answers) == ("".join(expected), " map")


@pytest.mark.parametrize(("prompt", "ending"), EITHER)
def test_where_either_join_is_plausible_the_user_chooses(prompt, ending, lm):
    for column in ("answer", "foil", "reply_start"):
        with pytest.raises(ll.LensError, match=f"row 0, column '{column}': this could be.*verbatim.*with a space"):
            make(lm, **{"prompt": prompt, "answer": " map", column: ending})
    with pytest.raises(ll.LensError, match="this could be"):
        make(lm, prompt="The box ", counterfactual=prompt, answer=ending)
    for prompts, gap in [
        (make(lm, prompt=prompt, answer=ending, verbatim=True), ""),
        (make(lm, prompt=prompt, answer=f" {ending}"), " "),
        (make(lm, prompt=f"{prompt} ", answer=ending), " "),
    ]:
        assert scored(lm, prompts, prompts.answers) == (prompt, gap + ending)


def test_pieces_of_a_character_show_as_their_numbers(lm):
    shown = make(lm, prompt="我爱", answer="你").to_frame(tokens=True)["scored_answer"][0]
    assert shown == [f"<{token}>" for token in lm.tokenizer.encode("你", add_special_tokens=False)]


def test_a_trailing_indent_is_kept(lm):
    prompts = make(lm, prompt="if x:\n    ", answer="map")
    assert "".join(scored(lm, prompts, prompts.answers)) == "if x:\n    map"


def test_positions_follow_the_space_before_a_replys_start(lm):
    prompts = make(lm, prompt="The box", reply_start="was a map", answer="by", source="a", position_verb="was")
    assert "|was" not in repr(prompts.show())
    assert "| was⟨verb⟩| a⟨source⟩| map⟨last⟩" in repr(prompts.show())


def test_a_tokenizer_with_a_dummy_prefix(with_tokenizer):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.train_from_iterator([f"{tiny.WORDS} . 4 ="], trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    words = PreTrainedTokenizerFast(tokenizer_object=core)
    lm = with_tokenizer(words)
    frame = pd.DataFrame({"prompt": "The box", "answer": ["was", ".", " ."]})
    prompts = ll.Prompts.from_frame(lm, frame, prepend_bos=False)
    assert words.convert_ids_to_tokens(prompts.answers.flatten().tolist()) == ["▁was", ".", "▁."]
    assert prompts.to_frame(tokens=True)["scored_answer"].tolist() == [[" was"], ["."], [" ."]]


def test_a_prompt_that_ends_inside_a_token_is_shown_and_counted(lm, tiny_folder, tmp_path):
    frame = pd.DataFrame({"prompt": ["The nur", "The box ", "The box"], "answer": ["se", "was", "\n"]})
    frame.assign(counterfactual=["A nur", "A map ", "A map"]).to_csv(tmp_path / "mine.csv", index=False)
    options = ["--data", tmp_path / "mine.csv", "--verbatim", "--layers", 0, "--out", tmp_path / "out"]
    assert run("ablate", "--model", tiny_folder("llama"), *options) == 0
    assert "1 of 3 prompts end inside a token" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    written = read_csv(tmp_path / "out/prompts.csv")
    assert written["scored_answer"].map(ast.literal_eval).tolist() == [[" nurse"], [" was"], ["\n"]]
    assert ast.literal_eval(written["scored_prompt"][0]) == ["<s>", "The"]
    first, again = (
        ll.Prompts.from_file(lm, tmp_path / name, verbatim=True) for name in ("mine.csv", "out/prompts.csv")
    )
    assert first.fingerprint() == again.fingerprint() and first.to_frame().equals(again.to_frame())
    assert repr(first.show(1)) == "0: <s>|The⟨last⟩  answer [ nurse]"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("task", TASKS)
def test_tense_prompts_equal_their_own_table(task, style, lm):
    prompts = ll.tense_prompts(lm, task, 8, style=style)
    again = ll.Prompts.from_frame(lm, prompts.to_frame(), chat=style == "chat")
    assert again.tokens.equal(prompts.tokens) and again.answers.equal(prompts.answers)


def test_a_sentence_says_how_its_verb_is_joined(lm):
    sentences = {
        "past": ["Ann found it.", "Ann hid it."],
        "present": ["Ann finds it.", "Ann hides it."],
        "past_paraphrase": ["The map - was found.", 'It "was hidden".'],
        "present_paraphrase": ["The map - is found.", 'It "is hidden".'],
    }
    answers = ll.tense_prompts(lm, sentences=pd.DataFrame(sentences)).to_frame(tokens=True)["scored_answer"]
    assert answers.map("".join).tolist() == [" was", " is", "was", "is"]
