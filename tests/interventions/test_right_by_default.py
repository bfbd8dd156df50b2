"""Precision, units, positions and hooks: where a plausible wrong number could hide."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import lnf_lens as ll
from support import tiny
from support.oracle import Oracle


@pytest.fixture(scope="module")
def prompts(lm):
    return ll.Prompts.from_frame(lm, tiny.frame())


@pytest.fixture(scope="module")
def large_logits(tiny_folder, tmp_path_factory):
    """Like GPT-2's, every logit shares a large offset, beside which bfloat16 has steps of 0.5 or more."""
    folder = tmp_path_factory.mktemp("large-logits")
    model = AutoModelForCausalLM.from_pretrained(tiny_folder("gpt_neox"))
    with torch.no_grad():
        model.gpt_neox.final_layer_norm.weight[0], model.gpt_neox.final_layer_norm.bias[0] = 0, 16
        model.get_output_embeddings().weight[:, 0] = 8
    model.save_pretrained(folder)
    tiny.tokenizer(adds_bos=True).save_pretrained(folder)
    return ll.load_model(folder, dtype="bfloat16"), ll.load_model(folder)


@pytest.mark.parametrize("way", ["fast", "plain", "intervene"])
def test_half_precision_has_a_float32_readout(way, large_logits):
    def measured(model):
        prompts, metrics = ll.Prompts.from_frame(model, tiny.frame()[:1]), ["logit_diff", "logprob"]
        if way == "intervene":
            return ll.intervene(model, prompts, ll.hooks.zero(model, prompts, [(2, 1)]), metrics)
        return ll.sweep_heads(model, prompts, metric=metrics, layers=[2], fast=way == "fast")

    half, full = map(measured, large_logits)
    np.testing.assert_allclose(half.clean, full.clean, atol=0.06)
    np.testing.assert_allclose(half.drop, full.drop, atol=0.06)
    assert np.abs(full.drop).max() > 0.1 and half.noise > 0


def varied_prompts(count):
    words = tiny.WORDS.split()
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(words, random.integers(4, 9))) for _ in range(count)]
    return pd.DataFrame({"prompt": texts, "answer": "was", "foil": "is"})


def test_identical_rows_are_one_unit(lm, tmp_path):
    effects = ll.sweep_heads(lm, ll.Prompts.from_frame(lm, pd.concat([tiny.frame()[:1]] * 10).assign(note=range(10))))
    effects.save(tmp_path / "effects")
    for each in (effects, ll.load(tmp_path / "effects")):
        assert each.sample.units == 1 and not each.summary()["significant"].any()
    frame = varied_prompts(4).iloc[[0, 0, 1, 2, 3]].assign(group=list("abbcd"))
    assert ll.sweep_heads(lm, ll.Prompts.from_frame(lm, frame), layers=[2]).sample.units == 3


@pytest.mark.parametrize("metric", ["logit_diff", "logprob", "prob", "logit"])
def test_every_metric_has_a_noise_floor(metric, large_logits):
    half, _ = large_logits
    effects = ll.sweep_heads(half, ll.Prompts.from_frame(half, varied_prompts(30)), metric=metric, layers=[2])
    assert 0 < effects.floor[0] < np.abs(effects.drop).mean()
    for share, told_from_zero in ((0.5, False), (2, True)):
        steady = share * effects.floor * np.random.default_rng(0).normal(1, 0.01, effects.drop.shape)
        shifted = type(effects)(effects.variants, effects.examples, steady, 0 * steady, floor=effects.floor)
        assert (shifted.summary()["significant"] == told_from_zero).all()


@pytest.mark.parametrize("fast", [True, False])
def test_each_covers_every_token(fast, lm, prompts, tiny_folder):
    oracle, lengths = Oracle(tiny_folder("llama"), tiny.frame()), prompts.lengths.tolist()
    effects = ll.sweep_layers(lm, prompts, "mlp", "zero", layers=[0], position="each", fast=fast)
    positions = effects.variants["position"].tolist()
    assert positions == list(range(-max(lengths), 0)) and min(lengths) < max(lengths)
    expected = [
        [oracle.drop(row, "logit_diff", "zero", "mlp", 0, None, at) if -at <= length else np.nan for at in positions]
        for row, length in zip(oracle.rows, lengths, strict=True)
    ]
    np.testing.assert_allclose(effects.drop, expected, atol=2e-4)
    summary = effects.summary()
    np.testing.assert_allclose(summary["drop"], np.nanmean(expected, axis=0), atol=2e-4)
    assert summary["n_examples"].sum() == len(effects.to_frame()) == sum(lengths)
    assert effects.plot().data[0].z.shape == (1, len(positions))


def test_the_mean_at_a_token_is_over_the_prompts_that_have_it(lm, prompts):
    second_longest = int(prompts.lengths.sort().values[-2])
    having = np.flatnonzero(prompts.lengths >= second_longest)
    each = ll.sweep_heads(lm, prompts, "mean", layers=[0], position="each").select(position=-second_longest)
    alone = ll.sweep_heads(lm, prompts.take(having), "mean", layers=[0], position=-second_longest)
    assert 1 < len(having) < len(prompts)
    np.testing.assert_allclose(each.drop[having], alone.drop, atol=2e-4)


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_a_recipe_refuses_ragged_tokens_without_their_mask(kind, tiny_model):
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, tiny.frame())
    for options in ({}, {"attention_mask": torch.ones_like(prompts.mask)}):
        with pytest.raises(ll.LensError, match=r"read their padding.*attention_mask=prompts\.mask"):
            model.run_with_hooks(prompts.tokens, fwd_hooks=ll.hooks.zero(model, prompts, [(1, 0)]), **options)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "olmo2"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_hook_on_resid_mid_edits_the_stream(kind, in_place, tiny_model):
    model, push = tiny_model(kind), torch.linspace(-1, 1, 32)
    prompts = ll.Prompts.from_frame(model, tiny.frame())

    def pushed(activation, hook):
        return activation.add_(push) if in_place else activation + push

    middle, before = (
        ll.intervene(model, prompts, [(f"blocks.1.hook_{at}", pushed)]) for at in ("resid_mid", "attn_out")
    )
    assert np.abs(before.drop).max() > 0.05
    np.testing.assert_allclose(middle.drop, before.drop, atol=1e-4)


def test_prompt_columns_never_collide_with_a_results_own(lm):
    frame = tiny.frame().assign(set=list("aabb"), size=7, data_size=8)
    effects = ll.ablate_sets(lm, ll.Prompts.from_frame(lm, frame), {"mine": [(0, 0), (1, 1)]})
    row = effects.to_frame().iloc[0]
    assert row[["set", "size", "data_set", "data_size", "data_data_size"]].tolist() == ["mine", 2, "a", 8, 7]
    assert effects.summary(by="data_set")["data_set"].tolist() == ["a", "b"]
