import pandas as pd
import pytest
import torch

import lnf_lens as ll
from support import tiny


def make(lm, chat=False, **cells):
    return ll.Prompts.from_frame(
        lm, pd.DataFrame([{"prompt": "The box is this map. The box", "answer": "is", **cells}]), chat=chat
    )


def marked(prompts, position):
    return [(index, word) for index, word in enumerate(prompts.words(0)) if prompts.locate(position)[0, index]]


def test_locate_indexes_a_cache_of_ragged_prompts(lm):
    frame, name = tiny.frame(), "blocks.1.hook_resid_post"
    prompts = ll.Prompts.from_frame(lm, frame)
    assert len(prompts.lengths.unique()) > 2
    found = lm.run_with_cache(prompts.tokens, attention_mask=prompts.mask)[1][name][prompts.locate("source[-1]")]
    for number, row in frame.iterrows():
        up_to_source = row["prompt"].partition(row["source"])[0] + row["source"]
        alone = lm.run_with_cache(torch.tensor([lm.tokenizer.encode(up_to_source)]))[1][name]
        torch.testing.assert_close(found[number], alone[0, -1], atol=1e-4, rtol=0)
        words = zip(prompts.words(number), prompts.locate("source")[number], strict=True)
        assert "".join(word for word, chosen in words if chosen).strip() == row["source"]
    assert prompts.locate("all").equal(prompts.mask.bool())


def test_show_gives_each_tokens_column_and_what_is_scored(lm):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    for token in prompts.show().to_frame().itertuples():
        assert lm.tokenizer.decode(prompts.tokens[token.example, token.column]) == token.token
    assert repr(prompts.show(1)).endswith(" box⟨last⟩  answer [ was]  foil [ is]")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([True, False], "the mask has 2 entries, and there are 4 prompts"),
        ([True] * 5, "the mask has 5 entries"),
        ([False] * 4, "no example"),
        ([], "no example"),
        ([0, 4], "from -4 to 3, not 4"),
        ([-5], "from -4 to 3, not -5"),
        *[(rows, "flat list of whole numbers") for rows in ([0.5], ["0"], [[0, 1]], 2, [True, None, True, True])],
    ],
)
def test_take_refuses_bad_rows(rows, message, lm):
    with pytest.raises(ll.LensError, match=message):
        ll.Prompts.from_frame(lm, tiny.frame()).take(rows)


def test_take_chooses_by_number_or_mask(lm):
    prompts, mask = ll.Prompts.from_frame(lm, tiny.frame()), [False, True, False, True]
    for rows in ([1, -1], mask, pd.Series(mask), torch.tensor(mask), torch.tensor([1, 3], dtype=torch.uint8)):
        assert prompts.take(rows).to_frame()["answer"].tolist() == ["is seen", "far"]


def test_words_are_matched_whole(lm):
    assert marked(make(lm, source="is"), "source") == [(3, " is")]


def test_an_offset_picks_among_repeats(lm):
    prompts = make(lm, source="box", source_start=25, position_noun="this map")
    assert marked(prompts, "source") == marked(prompts, "last")
    assert "".join(word for _, word in marked(prompts, "noun")) == "this map"
    assert [word for _, word in marked(prompts, "noun[-1]")] == [" map"]


def test_chat_positions_ignore_the_template(lm):
    prompts = make(
        lm, chat=True, prompt="  The user finds it.", reply_start="A map", source="user", position_noun="map"
    )
    assert "".join(prompts.words(0)) == "<s>user: The user finds it.\nmodel:\nA map"
    assert marked(prompts, "source")[0][0] > 5
    assert marked(prompts, "noun") == marked(prompts, "last")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"source": "box"}, r"row 0, column 'source': 'box' occurs at characters \[4, 25\].*source_start"),
        ({"source": "nurse"}, "not in the prompt"),
        ({"source": "box", "source_start": 5}, "not at character 5"),
        ({"answer": ""}, "column 'answer': the cell is empty"),
        ({"foil": " is"}, "same as the answer"),
        ({"prompt": "x " * 600}, "context holds 512"),
    ],
)
def test_bad_rows_are_named(cells, message, lm):
    with pytest.raises(ll.LensError, match=message):
        make(lm, **cells)


def test_what_a_mode_lacks_is_named(lm):
    with pytest.raises(ll.LensError, match="add a column 'counterfactual'"):
        ll.sweep_heads(lm, make(lm), "patch")
    with pytest.raises(ll.LensError, match="add a column 'source'"):
        ll.sweep_heads(lm, make(lm), "edge")
    with pytest.raises(ll.LensError, match="column 'counterfactual_source'"):
        ll.sweep_heads(lm, make(lm, source="map", counterfactual="A pilot"), "edge_patch")


def test_other_columns_are_carried(lm):
    effects = ll.sweep_heads(
        lm, ll.Prompts.from_frame(lm, tiny.frame().assign(Tense=list("abab"), layer=7)), layers=[0]
    )
    assert list(effects.to_frame()) == [
        "example",
        "layer",
        "head",
        "clean",
        "intervened",
        "drop",
        "tense",
        "data_layer",
    ]
    by_tense = effects.to_frame().groupby(["tense", "head"])["drop"].mean()
    assert effects.summary(by="tense")["drop"].tolist() == pytest.approx(by_tense.tolist(), abs=1e-6)
