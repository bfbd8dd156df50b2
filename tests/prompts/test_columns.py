"""Which of the user's columns are ours."""

import pandas as pd
import pytest

import lnf_lens as ll
from support import tiny
from support.commands import read_csv, run

OURS = tiny.frame()[["prompt", "answer", "foil", "counterfactual"]]


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (["clean", "answers", "wrong_answers", "corrupt"], None),
        (["Clean", "answer", "wrong answers", "corrupted"], None),
        (["My Text", "next", "foil", "other"], {"prompt": "My Text", "answer": "next", "counterfactual": "other"}),
        (["prompt", "foil", "answer", "counterfactual"], {"answer": "foil", "foil": "answer"}),
    ],
)
def test_other_headers_give_the_same_prompts(names, columns, lm, tmp_path):
    frame, expected = OURS.set_axis(names, axis=1), ll.Prompts.from_frame(lm, OURS)
    frame.to_csv(tmp_path / "mine.csv", index=False)
    from_file = ll.Prompts.from_file(lm, tmp_path / "mine.csv", columns=columns)
    for prompts in (from_file, ll.Prompts.from_frame(lm, frame, columns=columns)):
        assert prompts.fingerprint() == expected.fingerprint() and list(prompts.to_frame()) == list(OURS)


def test_usual_headers_beside_ours_are_labels(lm):
    labels = {"clean": "yes", "corrupted": "no", "answers": "1", "wrong_answers": "2"}
    prompts = ll.Prompts.from_frame(lm, OURS[["prompt", "answer"]].assign(**labels))
    assert prompts.counterfactual is None and prompts.foils is None and list(prompts.columns) == list(labels)
    frame = pd.DataFrame({"prompt": ["The box"], "answers": "was", "corrupted": "no"})
    assert ll.Prompts.from_frame(lm, frame).counterfactual is None


def test_a_displaced_column_is_kept(lm):
    prompts = ll.Prompts.from_frame(lm, OURS.assign(text="A map"), columns={"prompt": "text"})
    assert "".join(prompts.own_words(0)) == "<s>A map"
    assert prompts.columns["data_prompt"].tolist() == OURS["prompt"].tolist()


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        (["text", "answer"], None, r"no column 'prompt'.*text, answer.*columns=\{'prompt'.*--column prompt=NAME"),
        (["text", "answer"], {"prompt": "txet"}, "no column 'txet'.*text, answer"),
        (["text", "answer"], {"text": "prompt"}, "we read no column 'text'; our name comes first"),
        (["text", "answer"], ["text"], "columns must map"),
        (["prompt", "next"], None, "--column answer=NAME.*answers=False"),
        (["clean", "answer", "corrupt", "corrupted"], None, "both 'corrupt' and 'corrupted'"),
    ],
)
def test_a_missing_column_shows_the_way_out(names, columns, message, lm, tmp_path):
    frame = pd.DataFrame([dict.fromkeys(names, "box")])
    frame.to_csv(tmp_path / "mine.csv", index=False)
    with pytest.raises(ll.LensError, match=message):
        ll.Prompts.from_frame(lm, frame, columns=columns)
    with pytest.raises(ll.LensError, match=message):
        ll.Prompts.from_file(lm, tmp_path / "mine.csv", columns=columns)


@pytest.mark.parametrize("chat", [False, True])
def test_reference_prompts_need_no_answers(chat, lm, tmp_path):
    (OURS[["prompt"]] + " ").to_csv(tmp_path / "mine.csv", index=False)
    reference = ll.Prompts.from_file(lm, tmp_path / "mine.csv", answers=False, chat=chat)
    answered = ll.Prompts.from_frame(lm, OURS, chat=chat)
    assert reference.tokens.equal(answered.tokens)
    assert answered.has_answers and not reference.take([1]).has_answers
    assert "answer" not in repr(reference.show()) and list(reference.to_frame(tokens=True)) == [
        "prompt",
        "scored_prompt",
    ]


def test_the_command_takes_columns(tiny_folder, tmp_path, capsys):
    OURS.rename(columns={"prompt": "text", "answer": "next"}).to_csv(tmp_path / "mine.csv", index=False)
    command = ["ablate", "--model", tiny_folder("llama"), "--data", tmp_path / "mine.csv", "--out", tmp_path / "out"]
    assert run(*command, "--column", "prompt") != 0 and "OURS=YOURS" in capsys.readouterr().err
    assert run(*command, "--column", "prompt=text", "--column", "answer=next", "--layers", 0) == 0
    assert read_csv(tmp_path / "out/prompts.csv")["prompt"].tolist() == OURS["prompt"].tolist()
