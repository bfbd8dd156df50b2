"""The bridge computes what the unwrapped Hugging Face model computes for each prompt alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

import lnf_lens as ll
from support import tiny
from support.oracle import Oracle

TOKENS = torch.tensor([[0, 5, 9, 200, 31, 7, 150, 88]])
MENDED = [("gpt2", {"scale_attn_weights": False}), ("cohere", {}), ("cohere2", {})]
THRESHOLD = 8
LONGROPE = {
    "original_max_position_embeddings": THRESHOLD,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0, 5.0, 7.0, 9.0]},
}


@pytest.mark.parametrize(("kind", "settings"), [*MENDED, ("gpt2", {"scale_attn_by_inverse_layer_idx": True})])
def test_logits_are_hugging_faces(kind, settings, tmp_path):
    folder = tiny.save(kind, tmp_path, **settings)
    expected = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits
    torch.testing.assert_close(ll.load_model(folder, device="cpu")(TOKENS), expected, atol=2e-5, rtol=0)


def test_unscaled_attention_on_the_fast_path(tmp_path):
    folder = tiny.save("gpt2", tmp_path, scale_attn_weights=False)
    model = ll.load_model(folder, device="cpu")
    effects = ll.sweep_heads(model, ll.Prompts.from_frame(model, tiny.frame()), ["zero", "edge"], heads=[(1, 2)])
    assert effects.path == "fast"
    np.testing.assert_allclose(effects.drop, Oracle(folder, tiny.frame()).drops(effects), atol=2e-4)


@pytest.mark.parametrize(("kind", "settings"), MENDED)
def test_an_unmended_bridge_is_refused_whoever_made_it(kind, settings, tmp_path, monkeypatch):
    folder = tiny.save(kind, tmp_path, **settings)
    own = TransformerBridge.boot_transformers(str(folder), device="cpu")
    with pytest.raises(ll.LensError, match="load_model, which mends"):
        ll.Prompts.from_frame(own, tiny.frame())
    monkeypatch.setattr("lnf_lens.models.wrap.mend_attention", lambda bridge: None)
    with pytest.raises(ll.LensError, match="computes another model"):
        ll.load_model(folder, device="cpu")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi3"])
def test_rounding_raises_no_alarm(kind, dtype, tiny_folder):
    assert ll.load_model(tiny_folder(kind), dtype=dtype, device="cpu")(TOKENS).dtype == getattr(torch, dtype)


@pytest.mark.parametrize("fast", [True, False])
def test_float64_on_ragged_prompts(fast, tiny_folder):
    model = ll.load_model(tiny_folder("llama"), dtype="float64", device="cpu")
    # Answers of one length, so that the prompts share a batch.
    rows = tiny.frame().assign(answer="was", foil="is")
    effects = ll.sweep_heads(model, ll.Prompts.from_frame(model, rows), "patch", heads=[(1, 2)], fast=fast)
    assert effects.path == ("fast" if fast else "plain")
    np.testing.assert_allclose(effects.drop, Oracle(tiny_folder("llama"), rows).drops(effects), atol=2e-4)


def test_padding_stays_finite_in_float16_under_very_negative_scores(tiny_folder):
    model = ll.load_model(tiny_folder("gpt2"), dtype="float16", device="cpu")
    hooks = [
        ("blocks.0.attn.hook_q", lambda q, hook: torch.full_like(q, 5)),
        ("blocks.0.attn.hook_k", lambda k, hook: torch.full_like(k, -5)),
    ]
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1]])
    padded = model.run_with_hooks(TOKENS, attention_mask=mask, fwd_hooks=hooks)[:, 2:]
    torch.testing.assert_close(padded, model.run_with_hooks(TOKENS[:, 2:], fwd_hooks=hooks), atol=0.05, rtol=0)


def text(tokens, last="box"):
    """So many tokens, with BOS. Texts share their start, so that a header would be run once."""
    return " ".join(["The", *["big"] * (tokens - 3), last])


def frame(rows):
    """From (the prompt's length, the counterfactual's, the answer, the foil). Each word is one token."""
    rows = [(text(own), text(other, "map"), answer, foil) for own, other, answer, foil in rows]
    return pd.DataFrame(rows, columns=["prompt", "counterfactual", "answer", "foil"])


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    folder = tiny.save("phi3", tmp_path_factory.mktemp("longrope"), **LONGROPE)
    return folder, ll.load_model(folder, device="cpu")


@pytest.mark.parametrize("fast", [True, False])
def test_longrope_scores_do_not_depend_on_neighbours(fast, longrope, monkeypatch):
    monkeypatch.setattr("lnf_lens.engine.batches._BATCH_TOKENS", 0)
    monkeypatch.setattr("lnf_lens.engine.batches._BATCH_WEIGHT_BYTES", 0)
    folder, model = longrope
    straddling = [(6, 6), (7, 10), (8, 8), (9, 9), (9, 7), (12, 11), (13, 13)]
    near = [(7, 7, "was found", "is carried"), (6, 6, "was found by", "is"), (6, 6, "was", "is found by")]
    rows = frame([(*lengths, "was", "is") for lengths in straddling] + near)
    prompts = ll.Prompts.from_frame(model, rows)
    assert prompts.lengths[:7].tolist() == [own for own, _ in straddling]
    effects = ll.sweep_heads(model, prompts, ["zero", "mean", "patch", "restore"], heads=[(0, 1)], fast=fast)
    assert effects.path == ("fast" if fast else "plain")
    np.testing.assert_allclose(effects.drop, Oracle(folder, rows).drops(effects), atol=2e-4)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("endings", [("was found", "is"), ("was", "is found")])
def test_an_ending_that_crosses_the_threshold_is_refused(endings, fast, longrope):
    _, model = longrope
    prompts = ll.Prompts.from_frame(model, frame([(5, 5, *endings), (8, 8, *endings)]))
    with pytest.raises(ll.LensError, match="a prompt of 8 tokens passes that"):
        ll.sweep_heads(model, prompts, heads=[(0, 1)], fast=fast)


def test_longrope_in_a_users_own_bridge(longrope):
    folder, _ = longrope
    model = TransformerBridge.boot_transformers(str(folder), device="cpu")
    rows = frame([(6, 6, "was", "is"), (12, 12, "was", "is")])
    effects = ll.sweep_heads(model, ll.Prompts.from_frame(model, rows), heads=[(0, 1)], fast=False)
    np.testing.assert_allclose(effects.drop, Oracle(folder, rows).drops(effects), atol=2e-4)


def test_dynamic_rope_depends_on_neither_neighbours_nor_earlier_calls(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0}
    folder = tiny.save("llama", tmp_path, max_position_embeddings=4, rope_parameters=rope)
    model = ll.load_model(folder, device="cpu")
    lengths = [8, 6, 4, 3]
    mask = torch.tensor([[0] * (8 - length) + [1] * length for length in lengths])
    together = model(TOKENS.expand(4, -1), attention_mask=mask)
    for row, length in enumerate(lengths):
        fresh = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(together[row, -1], fresh(TOKENS[:, -length:]).logits[0, -1], atol=2e-5, rtol=0)


@torch.no_grad()
def test_mpt_generates_as_it_predicts(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.OTHERS, "mpt", {"d_model": 32, "n_layers": 2, "n_heads": 4})
    folder, expected = tiny.save("mpt", tmp_path), TOKENS[:1]
    original = AutoModelForCausalLM.from_pretrained(folder)
    for _ in range(4):
        expected = torch.cat([expected, original(expected, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    model = ll.load_model(folder, device="cpu")
    assert torch.equal(model.generate(TOKENS[:1], max_new_tokens=4, do_sample=False, verbose=False), expected)
