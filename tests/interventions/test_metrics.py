"""Sets of answers, kl, users' metrics and shares of the gap, against plain Hugging Face hooks."""

from dataclasses import replace
from itertools import cycle, product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import lnf_lens as ll
from lnf_lens.engine import logits, packed, readout
from lnf_lens.interventions.effects import Effects
from support import tiny
from support.edit_oracle import assert_equal

SET_METRICS = ["logprob", "logit_diff", "prob_diff", "accuracy"]


def with_sets():
    answers = [["is seen", "was", "is by the box"], ["far", "the"]]
    return tiny.frame().iloc[[1, 3]].assign(answer=answers, foil=[["is by me", "ought"], ["a big map"]])


def entropy_and_shift(logits, clean_logits, example):
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return (1 + example) * entropy + (logits - clean_logits)[:, 7]


@pytest.mark.parametrize(("kind", "fast"), [*product(tiny.ARCHITECTURES, [True]), ("gemma2", False)])
def test_sets_of_answers_and_foils(kind, fast, setup_of):
    model, _, oracle = setup_of(kind)
    prompts = ll.Prompts.from_frame(model, with_sets())
    effects = ll.sweep_heads(model, prompts, "patch", SET_METRICS, heads=[(0, 1)], position="source", fast=fast)
    assert effects.path == ("fast" if fast else "plain")
    for number, row in enumerate(with_sets().to_dict("records")):
        clean, edited = oracle.scores(row), oracle.scores(row, [oracle.patching(row, "head", 0, 1, "source")])
        assert abs(clean["logprob"] - edited["logprob"]) > 1e-4
        np.testing.assert_allclose(effects.clean[number], [clean[name] for name in SET_METRICS], rtol=1e-4)
        np.testing.assert_allclose(effects.intervened[number], [edited[name] for name in SET_METRICS], rtol=1e-4)


def test_without_foils_accuracy_asks_whether_greedy_decoding_gives_a_member(setup_of):
    model, _, oracle = setup_of("llama")
    ids = oracle.ids("The nurse")
    for _ in range(2):
        ids.append(int(oracle.logits(ids)[-1].argmax()))
    one, two = ids[-2:]
    answers = torch.tensor([[one + 1, -2, one, two], [one + 1, -2, one, two + 1]])
    effects = ll.sweep_heads(model, ll.Prompts.of_ids(torch.tensor([ids[:-2]] * 2), answers), metric="accuracy")
    assert effects.clean[:, 0].tolist() == [1, 0]


def test_kl_and_a_users_metric(each_architecture):
    model, prompts, oracle = each_architecture
    effects = ll.sweep_heads(model, prompts, ["zero", "restore"], ["kl", entropy_and_shift], heads=[(1, 2)])
    expected = []
    for number, row in enumerate(oracle.rows):

        def users(edits=(), side="prompt", row=row, number=number):
            rows = oracle.next_logits(row, edits, side)[None], oracle.next_logits(row)[None]
            return entropy_and_shift(*rows, number)[0]

        zero, restore = [oracle.zeroing(row, "head", 1, 2)], [oracle.patching(row, "head", 1, 2, side="counterfactual")]
        kl_won_back = oracle.kl(row, side="counterfactual") - oracle.kl(row, restore, "counterfactual")
        users_won_back = users(restore, "counterfactual") - users(side="counterfactual")
        expected.append([oracle.kl(row, zero), users() - users(zero), kl_won_back, users_won_back])
    assert_equal(effects, expected, least=1e-4, atol=2e-5)
    np.testing.assert_array_equal(effects.intervened[:, 0], effects.drop[:, 0])


@pytest.mark.parametrize("fast", [True, False])
def test_a_metric_may_work_in_place_on_its_logits(fast, setup_of):
    model, prompts, _ = setup_of("llama")
    metrics = [lambda logits, clean, example: logits.mul_(2)[:, 5], lambda logits, clean, example: logits[:, 5], "kl"]
    effects = ll.sweep_heads(model, prompts, metric=metrics, heads=[(1, 2)], fast=fast)
    np.testing.assert_allclose(effects.drop[:, 0], 2 * effects.drop[:, 1], atol=1e-5)
    alone = ll.sweep_heads(model, prompts, metric="kl", heads=[(1, 2)])
    np.testing.assert_allclose(effects.drop[:, 2:], alone.drop, atol=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_logits_in_many_pieces(kind, setup_of, monkeypatch):
    model, _, oracle = setup_of(kind)
    monkeypatch.setattr(logits, "_VOCABULARY_BLOCK", 50)
    monkeypatch.setattr(readout, "_LOGITS_AT_ONCE", 2 * oracle.model.config.vocab_size)
    monkeypatch.setattr(packed, "_NUMBERS_AT_ONCE", 3 * 2 * 32)
    prompts, rows = ll.Prompts.from_frame(model, with_sets()), with_sets().to_dict("records")
    edits = [[[oracle.zeroing(row, "head", 1, head)] for head in range(4)] for row in rows]
    kl = [[oracle.kl(row, each) for each in own] for row, own in zip(rows, edits, strict=True)]
    assert_equal(ll.sweep_heads(model, prompts, metric="kl", layers=1), kl, least=1e-4, atol=1e-5)
    drops = [[oracle.drop_of(row, each) for each in own] for row, own in zip(rows, edits, strict=True)]
    assert_equal(ll.sweep_heads(model, prompts, layers=1), drops)
    top = [int(oracle.next_logits(row).argmax()) for row in rows]
    assert max(top) >= 50 and ll.logit_lens(model, prompts, "kl").top_ids[:, -1].tolist() == top


def with_a_clear_gap(model):
    """Each answer is what the prompt favours most over its counterfactual, and each foil the reverse."""
    prompts = ll.Prompts.from_frame(model, tiny.frame().assign(half=list("aabb")))
    sides = [model(side.tokens, attention_mask=side.mask)[:, -1].detach() for side in (prompts, prompts.paired())]
    difference = sides[0] - sides[1]
    endings = {"answers": difference.argmax(1, keepdim=True), "foils": difference.argmin(1, keepdim=True)}
    other = replace(prompts.paired(), **endings)
    gaps = (difference.amax(1) - difference.amin(1)).numpy()
    return replace(prompts, **endings, counterfactual=other, population=True), gaps


@pytest.mark.parametrize(("kind", "mode"), list(zip(tiny.ARCHITECTURES, cycle(["patch", "restore", "zero"]))))
def test_shares_of_the_gap(kind, mode, tiny_model, tmp_path):
    model = tiny_model(kind)
    prompts, gaps = with_a_clear_gap(model)
    effects = ll.sweep_heads(model, prompts, mode, layers=2)
    shares = effects.summary(normalize=True)
    np.testing.assert_allclose(shares["gap"], gaps.mean(), rtol=1e-3)
    np.testing.assert_allclose(shares["drop"], effects.drop.mean(0) / gaps.mean(), rtol=1e-3)
    effects.save(tmp_path / "effects")
    halves = ll.load(tmp_path / "effects").summary(by="half", normalize=True)
    np.testing.assert_allclose(halves.query("half == 'b'")["drop"], effects.drop[2:].mean(0) / gaps[2:].mean(), 1e-3)


@pytest.mark.parametrize("mode", ["patch", "restore"])
@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff", "kl", entropy_and_shift])
def test_the_whole_last_stream_explains_the_whole_gap(mode, metric, lm):
    effects = ll.sweep_layers(lm, with_a_clear_gap(lm)[0], "resid_post", mode, metric, layers=2)
    assert effects.summary(normalize=True)["drop"][0] == pytest.approx(1, abs=1e-3)


def test_shares_that_cannot_be_had_are_refused(lm, tmp_path):
    ll.sweep_heads(lm, with_a_clear_gap(lm)[0], layers=2).save(tmp_path / "effects")
    with pytest.raises(ll.LensError, match="before saving"):
        ll.load(tmp_path / "effects").summary(normalize=True)
    bare = ll.Prompts.from_frame(lm, tiny.frame()[["prompt", "answer"]])
    with pytest.raises(ll.LensError, match="add a column 'counterfactual'"):
        ll.sweep_heads(lm, bare, layers=2).summary(normalize=True)


def test_a_summarys_interval_is_close_to_students_on_normal_drops():
    drops = np.random.default_rng(0).normal([0, 1], [1, 3], (400, 2))
    variants = pd.DataFrame({"metric": "logit_diff", "mode": "zero", "layer": 0, "head": [0, 1]})
    summary = Effects(variants, pd.DataFrame(index=range(400)), drops, 0 * drops).summary()
    low, high = stats.ttest_1samp(drops, 0).confidence_interval()
    slack = 0.05 * (high - low)
    assert (np.abs(summary["low"] - low) < slack).all() and (np.abs(summary["high"] - high) < slack).all()
    assert summary["significant"].tolist() == [False, True]


def test_p_random_counts_the_random_sets_that_do_as_much(setup_of):
    model, prompts, oracle = setup_of("llama")

    def drop(heads):
        return np.mean([oracle.drop_of(row, [oracle.zeroing(row, "head", *h) for h in heads]) for row in oracle.rows])

    random = np.random.default_rng(3)
    drawn = [drop([divmod(int(k), 4) for k in random.choice(12, 2, replace=False)]) for _ in range(9)]
    ranking = [(1, 0), (2, 2)]
    as_large = sum(each >= drop(ranking) for each in drawn)
    curve = ll.ablation_curve(model, prompts, ranking, sizes=[2], random_sets=9, seed=3).to_frame()
    assert 0 < as_large < 9 and curve["p_random"][0] == pytest.approx((1 + as_large) / 10)
    assert curve["random_drop"][0] == pytest.approx(np.mean(drawn), abs=1e-4)


def test_one_prompt_with_many_answers_is_one_unit(lm):
    frame = pd.DataFrame({"prompt": "The nurse", "answer": tiny.WORDS.split()[1:]})
    effects = ll.sweep_heads(lm, ll.Prompts.from_frame(lm, frame), layers=2)
    summary = effects.summary()
    assert effects.sample.units == 1 and summary["low"].isna().all() and not summary["significant"].any()
