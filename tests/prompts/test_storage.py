"""Flat storage, positions and noise, against plain lists."""

import pickle
from dataclasses import replace

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lnf_lens as ll
from lnf_lens.prompts.positions import FromEnd, Outside
from support import tiny


def of_lists(rows):
    """The position `big` is each row's largest tokens."""
    big = torch.tensor([token == max(row) for row in rows for token in row])
    ids, lengths = torch.tensor([token for row in rows for token in row]), torch.tensor([len(row) for row in rows])
    return ll.Prompts(ids, lengths, torch.zeros((len(rows), 1), dtype=torch.long), spans={"big": big})


@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=5), min_size=1), st.data())
def test_views_equal_plain_lists(rows, data):
    chosen = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), min_size=1))
    prompts, rows = of_lists(rows).take(chosen), [rows[number] for number in chosen]
    assert prompts.fingerprint() == of_lists(rows).fingerprint()
    assert prompts.width == max(map(len, rows)) and prompts.largest_token == max(map(max, rows))
    assert sorted(rows) == [row for _, row in sorted(zip(prompts.keys, rows, strict=True))]
    for number, row in enumerate(rows):
        assert (
            prompts.right_padded_ids[number, : len(row)].tolist() == row == prompts.tokens[number, -len(row) :].tolist()
        )
        every = list(range(len(row)))
        big = [index for index in every if row[index] == max(row)]
        expected = {
            "all": every,
            "last": every[-1:],
            0: [0],
            "big": big,
            "big[0]": big[:1],
            "big[-1]": big[-1:],
            FromEnd(3): [max(len(row) - 3, 0)],
            Outside(("all",)): [],
            Outside(("big", FromEnd(3))): [index for index in every if index not in [*big, len(row) - 3]],
        }
        for position, indices in expected.items():
            assert prompts.marks(position)[number].nonzero()[:, 0].tolist() == indices
            assert (prompts.locate(position)[number].nonzero()[:, 0] - prompts.padding[number]).tolist() == indices
            assert prompts.counts(position)[number] == len(indices)


def test_a_long_prompt_costs_only_its_own_size(monkeypatch):
    prompts = of_lists([[1] * 2000] + [[1, 2]] * 300).with_noise("big")
    small = len(pickle.dumps(prompts))
    assert prompts.tokens.numel() > 600_000 and len(pickle.dumps(prompts)) == small < 100_000
    monkeypatch.setattr("lnf_lens.prompts.ragged.Ragged.padded", None)
    monkeypatch.setattr(ll.Prompts, "mask", None)
    fresh = prompts.swapped().take(range(301))
    assert fresh.fingerprint() and repr(fresh) and repr(fresh.show()) and len(fresh.to_frame(tokens=True)) == 301
    assert fresh.counts("big[0]").sum() == 301 and len(set(fresh.keys)) == 2


def test_a_cube_stores_each_position_once():
    cube = ll.Prompts.from_function(ll.BooleanFunction.parse("x1 ^ x2 ^ x3"), source=["x1", "x3"])
    assert len(cube.spans["source"]) == 4
    for rows in ([5], [5, 0, 5]):
        assert cube.take(rows).take([0, 0]).marks("source").tolist() == [[True, False, True, False]] * 2


def test_noise_follows_its_example(lm):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    noisy = prompts.with_noise("source", scale=2, seed=1)
    seeds = noisy.paired().noise.seeds
    assert noisy.noise is None and noisy.paired().tokens.equal(prompts.tokens) and len(seeds.unique()) == 4
    assert noisy.take([3, 1]).swapped().noise.seeds.equal(seeds[[3, 1]])
    assert not torch.isin(seeds, prompts.with_noise("source").paired().noise.seeds).any()
    assert "counterfactual" not in noisy.to_frame()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"scale": scale}, "scale must be a finite number") for scale in (-1, float("nan"), float("inf"), "3")],
        *[({"seed": seed}, "seed must be a whole number") for seed in (-1, 0.5, None)],
        ({"position": "subject"}, "unknown position 'subject'"),
        ({"position": ["last"]}, "a position is a name"),
        ({"position": 99}, "a token index that every prompt has"),
        ({"position": Outside(("all",))}, "nowhere to put the noise"),
    ],
)
def test_bad_noise_is_refused(options, message):
    with pytest.raises(ll.LensError, match=message):
        of_lists([[1, 2]]).with_noise(**{"position": "last"} | options)


def test_a_fingerprint_covers_all_content():
    base = of_lists([[1, 2], [3]])
    others = [
        of_lists([[1], [2, 3]]),
        replace(base, answers=base.answers[:, :0]),
        replace(base, answers=base.answers.repeat(1, 2)),
        replace(base, foils=base.answers),
        replace(base, spans={"other": base.spans["big"]}),
        replace(base, columns=pd.DataFrame({"group": [0, 0]})),
        replace(base, population=True),
        base.with_noise("last"),
        base.with_noise("last").swapped(),
        base.with_noise("last", seed=1),
        base.with_noise("last", scale=1),
        base.with_noise(0),
        base.with_noise(FromEnd(1)),
        base.with_noise(Outside((0,))),
    ]
    assert len({prompts.fingerprint() for prompts in [base, *others]}) == len(others) + 1
