"""Every architecture against plain Hugging Face hooks, on ragged prompts with multi-token answers."""

import numpy as np
import pytest
import torch

import lnf_lens as ll
from lnf_lens.models.hooked import build_hooked
from support import tiny
from support.oracle import Oracle

MODES = ["zero", "mean", "patch", "restore", "edge", "edge_patch"]
HEADS = [(0, 1), (1, 2), (2, 3)]


def assert_matches(effects, oracle):
    expected = oracle.drops(effects)
    assert effects.path == "fast"
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(effects.drop, expected, atol=2e-4)


@pytest.fixture(scope="module", params=tiny.ARCHITECTURES)
def case(request, tiny_model, tiny_folder):
    model = tiny_model(request.param)
    return model, ll.Prompts.from_frame(model, tiny.frame()), Oracle(tiny_folder(request.param), tiny.frame())


def test_heads_in_every_mode(case):
    model, prompts, oracle = case
    assert_matches(ll.sweep_heads(model, prompts, MODES, heads=HEADS), oracle)


def test_spans_and_all_positions(case):
    model, prompts, oracle = case
    assert_matches(
        ll.sweep_heads(model, prompts, ["zero", "patch"], "logprob", heads=[(0, 2)], position=["source", -2]), oracle
    )
    assert_matches(ll.sweep_heads(model, prompts, ["mean", "edge"], heads=[(1, 1)], position="all"), oracle)


def test_mlp_attention_and_residual(case):
    model, prompts, oracle = case
    effects = ll.sweep_layers(
        model, prompts, ["mlp", "attn", "resid"], "patch", layers=[1], position=["source", "last"]
    )
    assert_matches(effects, oracle)


def test_plain_path_agrees_on_every_head(case):
    model, prompts, _ = case
    fast, plain = (ll.sweep_heads(model, prompts, ["patch", "edge"], fast=fast) for fast in (True, False))
    assert (fast.path, plain.path) == ("fast", "plain")
    np.testing.assert_allclose(fast.drop, plain.drop, atol=2e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "olmo2"])
@pytest.mark.parametrize("into", "qkv")
def test_path_patching_reaches_one_head_only(kind, into, tiny_model, tiny_folder):
    model, oracle = tiny_model(kind), Oracle(tiny_folder(kind), tiny.frame())
    # Layer 1 of Gemma-2 sees the whole prompt, and the others only a window.
    receiver = (1, 1) if kind == "gemma2" else (2, 1)
    effects = ll.sweep_paths(model, ll.Prompts.from_frame(model, tiny.frame()), receiver, into).select(head=[2, -1])
    senders = [
        (c, layer, None if c == "mlp" else h) for c, layer, h in effects.variants[["component", "layer", "head"]].values
    ]
    position = "last" if into == "q" else "source"
    expected = [[oracle.path_drop(row, sender, receiver, into, position) for sender in senders] for row in oracle.rows]
    assert effects.path == "fast"
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(effects.drop, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma3_text", "olmo2", "phi3"])
def test_projections_and_outputs_are_the_models_own(kind, tiny_model):
    from lnf_lens.models.adapt import adapt

    model = tiny_model(kind)
    adapter = adapt(model)
    _, cache = model.run_with_cache(torch.tensor([[0, 5, 9, 200]]))
    for site in "qkv":
        torch.testing.assert_close(adapter.project(1, site, cache["resid_pre", 1]), cache[site, 1])
    torch.testing.assert_close(adapter.attention_output(1, cache["z", 1]), cache["attn_out", 1])


def test_hooked_transformer_matches_hugging_face(tiny_folder, tiny_model):
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

    oracle = Oracle(tiny_folder("gpt2"), tiny.frame())
    config = {"n_layers": 3, "d_model": 32, "n_heads": 4, "d_head": 8, "n_ctx": 512, "act_fn": "gelu_new"}
    config["d_vocab"] = oracle.model.config.vocab_size
    model = build_hooked(config, convert_gpt2_weights(oracle.model, build_hooked(config, {}).cfg))
    prompts = ll.Prompts.from_frame(tiny_model("gpt2"), tiny.frame())
    assert_matches(ll.sweep_heads(model, prompts, MODES, heads=HEADS), oracle)
    assert_matches(ll.sweep_layers(model, prompts, ["mlp", "attn", "resid"], layers=[1], position="source"), oracle)
    ours, bridged = (ll.sweep_paths(each, prompts, (2, 1), "k").drop for each in (model, tiny_model("gpt2")))
    np.testing.assert_allclose(ours, bridged, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"positional_embedding_type": "rotary", "n_key_value_heads": 2, "normalization_type": "RMS"}, "fast"),
        ({"use_local_attn": True, "window_size": 4, "attn_types": ["local", "global"]}, "fast"),
        (
            {"use_normalization_before_and_after": True, "normalization_type": "RMS", "output_logits_soft_cap": 2.0},
            "fast",
        ),
        ({"positional_embedding_type": "alibi"}, "plain"),
    ],
)
def test_hooked_transformer_variants(options, path, lm):
    config = {"n_layers": 2, "d_model": 32, "n_heads": 4, "d_head": 8, "n_ctx": 32, "act_fn": "gelu", "d_vocab": 400}
    model = build_hooked(config | options, {})
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    fast = ll.sweep_heads(model, prompts, ["zero", "edge"], position=["source", "last"])
    alone = [
        ll.sweep_heads(model, prompts.take([k]), ["zero", "edge"], position=["source", "last"], fast=False).drop
        for k in range(4)
    ]
    assert fast.path == path
    assert model.cfg.attention_dir == "causal"
    np.testing.assert_allclose(fast.drop, np.concatenate(alone), atol=2e-4)


def test_other_architectures_take_the_plain_path(tiny_model, tiny_folder):
    model = tiny_model("gpt_neo")
    effects = ll.sweep_heads(model, ll.Prompts.from_frame(model, tiny.frame()), MODES, heads=HEADS)
    assert "gpt_neo" in effects.plain_because and "window_size" in effects.plain_because
    np.testing.assert_allclose(effects.drop, Oracle(tiny_folder("gpt_neo"), tiny.frame()).drops(effects), atol=2e-4)


def test_an_edge_that_cannot_be_edited_is_refused(tiny_model):
    model = tiny_model("xglm")
    with pytest.raises(ll.LensError, match=r"never fired|edges can't be edited"):
        ll.sweep_heads(model, ll.Prompts.from_frame(model, tiny.frame()), "edge", heads=HEADS)


def test_an_encoder_is_refused(tiny_folder):
    with pytest.raises(ll.LensError, match="not a causal language model"):
        ll.load_model(tiny_folder("bert"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_cuda_matches_the_cpu(device, tiny_folder, lm):
    model = ll.load_model(tiny_folder("llama"), device=device)
    prompts = ll.Prompts.from_frame(model, tiny.frame())
    on_gpu, on_cpu = (ll.sweep_heads(each, prompts, MODES, ["logprob", "logit_diff"]) for each in (model, lm))
    assert on_gpu.path == "fast"
    np.testing.assert_allclose(on_gpu.drop, on_cpu.drop, atol=1e-3)
