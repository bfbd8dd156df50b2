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
