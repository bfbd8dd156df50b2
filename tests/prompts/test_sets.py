"""Sets of answers and foils: every member follows the prompt's own tokens."""

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import lnf_lens as ll
from lnf_lens.prompts.endings import NEXT_MEMBER, NO_TOKEN, members
from lnf_lens.tables.write import csv_bytes
from support import tiny


def make(lm, verbatim=False, prompt="The box", **cells):
    return ll.Prompts.from_frame(lm, pd.DataFrame([{"prompt": prompt, **cells}]), verbatim=verbatim)


def texts(lm, row):
    return [lm.tokenizer.decode(member) for member in members(row.tolist())]


def test_members_are_read_from_a_row():
    assert members([5, NEXT_MEMBER, 0, 7, NO_TOKEN]) == [[5], [0, 7]]
    assert members([NO_TOKEN]) == []


@pytest.mark.parametrize("verbatim", [False, True])
@pytest.mark.parametrize("prompt", ["The box", "A map. The box ", "The box is:\n\n", "box", "if x:\n    "])
def test_each_member_has_the_tokens_that_it_would_have_alone(prompt, verbatim, lm):
    answers = ["was", "is seen by", "found"] if prompt[-1].isspace() else [" was", " is seen by", "."]
    together = make(lm, verbatim, prompt, answer=answers)
    for answer, tokens in zip(answers, members(together.answers[0].tolist()), strict=True):
        alone = make(lm, verbatim, prompt, answer=answer)
        assert together.ids.equal(alone.ids) and tokens == alone.answers[0].tolist()


def test_a_set_of_one_is_the_plain_answer_and_a_repeat_counts_once(lm):
    plain = make(lm, answer="was", foil="is").fingerprint()
    assert make(lm, answer=["was"], foil=("is", " is", "is")).fingerprint() == plain
    assert make(lm, answer=["was", "were"], foil="is").fingerprint() != plain
    assert (
        make(lm, True, "The nur", answer=["se"]).fingerprint() == make(lm, True, "The nur", answer="se").fingerprint()
    )


def test_a_member_never_merges_with_the_prompt(lm):
    prompts = make(lm, True, "The nur", answer=["se", "!"], foil="x", source="nur")
    assert prompts.ids.tolist() == lm.tokenizer.encode("The nur") and not prompts.cut_back.any()
    assert texts(lm, prompts.answers[0]) == ["se", "!"]


def test_sentencepiece_gets_no_opening_space(with_tokenizer):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(initial_alphabet=["\n"], show_progress=False)
    core.train_from_iterator([f"{tiny.WORDS} ."], trainer)
    lm = with_tokenizer(PreTrainedTokenizerFast(tokenizer_object=core))
    frame = pd.DataFrame({"prompt": ["The nur"], "answer": [["se", "."]]})
    prompts = ll.Prompts.from_frame(lm, frame, verbatim=True, prepend_bos=False)
    assert ["".join(member) for member in prompts.to_frame(tokens=True)["scored_answer"][0]] == ["se", "."]


def test_a_member_that_cannot_stand_alone_is_named(with_tokenizer):
    core = Tokenizer(models.WordLevel({"?": 0, "a": 1, "nur": 2, "nurse": 3, ".": 4}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    lm = with_tokenizer(PreTrainedTokenizerFast(tokenizer_object=core))
    frame = pd.DataFrame({"prompt": ["a nur"], "answer": [["se", "."]]})
    with pytest.raises(ll.LensError, match=r"row 0.*the member 'se' merges with the prompt's end"):
        ll.Prompts.from_frame(lm, frame, verbatim=True, prepend_bos=False)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"answer": []}, "'answer': the cell holds an empty set"),
        ({"answer": "was", "foil": []}, "'foil': the cell holds an empty set"),
        ({"answer": ["was", "is"], "foil": ["by", " is"]}, "'foil': ' is' is both an answer and a foil"),
        ({"answer": ["is seen", "was", "is"]}, "'answer': the tokens of ' is' begin those of ' is seen'"),
        ({"answer": "was", "foil": ["is", "is by"]}, "'foil': the tokens of ' is' begin"),
        *[({"answer": ["was", bad]}, "member 2 of the set is empty") for bad in (" ", None, np.nan, ["is"], b"is")],
        ({"answer": str(np.arange(2000))}, "member 4 of the set is empty, left out as '...'"),
        ({"answer": {"text": "was"}}, "holds a dict"),
        ({"answer": ["was", "a\ud83d"]}, "lone surrogate"),
        ({"prompt": "the year 17", "answer": [33, 34]}, "'the year 1733' or.*verbatim"),
        ({"answer": ["was", "x " * 600]}, "context holds 512"),
    ],
)
def test_bad_sets_are_named(cells, message, lm):
    with pytest.raises(ll.LensError, match=message) as refusal:
        make(lm, **cells)
    assert "\n" not in str(refusal.value)


def test_every_form_of_a_set_loads_alike_and_back(lm, tmp_path):
    cells = [["was", "is seen"], "was", ("by", "a"), {"map", "box"}, np.array(["a", "the"]), [44, 45], [46]]
    cells += [list(np.arange(2)), np.array([1.0, 2.0])]
    expected = [["was", "is seen"], ["was"], ["by", "a"], ["box", "map"], ["a", "the"], ["44", "45"], ["46"]]
    expected += [["0", "1"], ["1", "2"]]
    frame = pd.DataFrame({"prompt": "The box", "answer": cells, "counterfactual": "A map"})
    prompts = ll.Prompts.from_frame(lm, frame)
    assert [texts(lm, row) for row in prompts.answers] == [[f" {text}" for text in row] for row in expected]
    frame.to_csv(tmp_path / "pandas.csv", index=False)
    frame.assign(answer=expected).to_json(tmp_path / "records.json", orient="records")
    (tmp_path / "ours.csv").write_bytes(b"".join(csv_bytes(prompts.to_frame(tokens=True))))
    for path in tmp_path.iterdir():
        assert ll.Prompts.from_file(lm, path).fingerprint() == prompts.fingerprint(), path.name
    assert prompts.take([1]).answers.shape == (1, 1)


def test_sets_are_shown(lm):
    prompts = make(lm, answer=["was", "is by"], foil=list("bcdfghjklm"))
    assert "answer [ was] [ is| by]  foil " in repr(prompts.show()) and "(10 in all)" in prompts.show()._repr_html_()
    assert prompts.to_frame(tokens=True)["scored_answer"][0] == [[" was"], [" is", " by"]]


def test_the_years_of_greater_than_are_one_token_each(gpt2):
    years = [f"{year:02}" for year in range(100)]
    for century in (14, 17):
        prompt = f"The war lasted from the year {century}32 to the year {century}"
        prompts = make(gpt2, True, prompt, answer=years[33:], foil=years[:33])
        assert prompts.ids.tolist() == gpt2.tokenizer.encode(prompt, add_special_tokens=False)
        found = members(prompts.foils[0].tolist()) + members(prompts.answers[0].tolist())
        assert found == [[token] for token in gpt2.tokenizer.convert_tokens_to_ids(years)]
