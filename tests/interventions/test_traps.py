"""Mistakes that give plausible numbers. Those that depend on the architecture are in test_architectures.py."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

import lnf_lens as ll
from lnf_lens.engine import batches
from lnf_lens.engine.edits import edge_taps, source_term
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.sites import HEAD, Tap
from lnf_lens.models.adapt import adapt
from lnf_lens.models.bridge import BridgeAdapter
from support import tiny
from support.oracle import Oracle


@pytest.fixture
def prompts(lm):
    return ll.Prompts.from_frame(lm, tiny.frame())


def attached(model):
    return {name: len(point._forward_hooks) for name, point in model.hook_dict.items()}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("fast", [True, False])
def test_a_ragged_batch_equals_one_prompt_at_a_time(kind, fast, tiny_model):
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, tiny.frame())
    together = ll.sweep_heads(model, prompts, layers=[1], fast=fast).drop
    alone = [ll.sweep_heads(model, prompts.take([row]), layers=[1], fast=fast).drop for row in range(4)]
    np.testing.assert_allclose(together, np.concatenate(alone), atol=1e-4)
    assert prompts.mask[:, -1].all()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_ids_are_the_tokenizers_own_and_bos_is_never_masked(kind, tiny_model, tiny_folder):
    model, tokenizer = tiny_model(kind), AutoTokenizer.from_pretrained(tiny_folder(kind))
    frame = tiny.frame()

    def unpadded(**options):
        prompts = ll.Prompts.from_frame(model, frame, **options)
        return [row[mask == 1].tolist() for row, mask in zip(prompts.tokens, prompts.mask, strict=True)]

    bare = tokenizer(list(frame.prompt), add_special_tokens=False)["input_ids"]
    turns = [[{"role": "user", "content": text}] for text in frame.prompt]
    chat = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert unpadded() == tokenizer(list(frame.prompt))["input_ids"]
    assert unpadded(prepend_bos=True) == [[0, *ids] for ids in bare]
    assert unpadded(prepend_bos=False) == bare
    assert unpadded(chat=True) == unpadded(chat=True, prepend_bos=True) == chat


def test_answers_are_tokenised_with_their_prompts(lm):
    frame = pd.DataFrame({"prompt": ["The box", "The box ", "The box"], "answer": ["was", "was", " was"]})
    prompts = ll.Prompts.from_frame(lm, frame)
    assert prompts.answers.tolist() == [lm.tokenizer(" was", add_special_tokens=False)["input_ids"]] * 3
    assert (prompts.right_padded_ids == prompts.right_padded_ids[0]).all()
    joined = ll.Prompts.from_frame(lm, pd.DataFrame({"prompt": ["The nur"], "answer": ["se"]}), verbatim=True)
    assert (joined.words(0)[-1], lm.tokenizer.decode(joined.answers[0])) == ("The", " nurse")


def test_an_answer_and_foil_with_the_same_first_token_still_differ(lm, prompts):
    assert prompts.answers[1, 0] == prompts.foils[1, 0]
    assert abs(ll.sweep_heads(lm, prompts, layers=[0]).clean[1, 0]) > 0.1


def test_an_edge_leaves_the_heads_of_its_group_untouched(lm, prompts):
    def z(hooks):
        seen = []
        watch = ("blocks.1.attn.hook_z", lambda z, hook: seen.append(z[:, -1]))
        lm.run_with_hooks(prompts.tokens, attention_mask=prompts.mask, fwd_hooks=[*hooks, watch])
        return seen[0]

    changed = (z([]) != z(ll.hooks.edge(lm, prompts, [(1, 2)]))).any(-1).any(0)
    assert changed.tolist() == [False, False, True, False]


def test_edges_sum_to_z_with_the_value_bias_counted_once(lm, prompts):
    readings = Engine(lm, prompts).read([Tap(HEAD, 1), *edge_taps(1, "last", "all")])
    torch.testing.assert_close(source_term(readings, prompts, 1, "last", "all"), readings[Tap(HEAD, 1)])


def test_run_json_records_weight_processing(tiny_folder, prompts, tmp_path):
    model = ll.load_model(tiny_folder("llama"))
    ll.sweep_heads(model, prompts, layers=[0], job=ll.Job(tmp_path / "raw"))
    model.enable_compatibility_mode(disable_warnings=True)
    ll.sweep_heads(model, prompts, layers=[0], job=ll.Job(tmp_path / "processed"))
    records = [json.loads((tmp_path / name / "run.json").read_text()) for name in ("raw", "processed")]
    assert [record["settings"]["model"]["weight_processing"] for record in records] == ["none", "compatibility mode"]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_model_is_as_it_was_after_an_error(fast, error, lm, prompts):
    calls = []

    def fail(*_):
        calls.append(1)
        if len(calls) == 6:
            raise error

    before = attached(lm)
    lm.blocks[0].train()
    with lm.blocks[1].mlp.register_forward_hook(fail), pytest.raises(error):
        ll.sweep_heads(lm, prompts, ["zero", "edge"], fast=fast)
    assert attached(lm) == before
    assert lm.blocks[0].training and not lm.blocks[1].training and torch.is_grad_enabled()
    lm.eval()


def test_the_users_own_hooks_stay_and_act(lm, prompts):
    def silence(z, hook):
        z[:, :, 0] = 0

    with lm.hooks(fwd_hooks=[("blocks.1.attn.hook_z", silence)]):
        before = attached(lm)
        effects = ll.sweep_heads(lm, prompts, layers=[1])
        assert attached(lm) == before
    assert "hooks attached" in effects.plain_because
    assert (effects.drop[:, 0] == 0).all() and (effects.drop[:, 1] != 0).all()


def test_a_hook_that_never_fires_is_an_error(lm, prompts):
    with pytest.raises(ll.LensError, match="no hook named"):
        ll.intervene(lm, prompts, [("blocks.1.attn.hook_zz", lambda z, hook: 0 * z)])
    with pytest.raises(ll.LensError, match="never fired"):
        ll.intervene(lm, prompts, [("blocks.1.attn.hook_result", lambda z, hook: 0 * z)])
    with pytest.raises(ll.LensError, match="never fired"):
        hooks = [hook for hook in ll.hooks.zero(lm, prompts, [(1, 0)]) if "hook_z" not in hook[0]]
        lm.run_with_hooks(prompts.tokens, attention_mask=prompts.mask, fwd_hooks=hooks)


def test_no_per_head_results_stacked_weights_or_patterns_are_kept(lm, prompts, monkeypatch):
    for name in ("W_O", "W_Q", "W_K", "W_V"):
        monkeypatch.setattr(type(lm), name, property(lambda self: pytest.fail("every layer's weights were copied")))
    monkeypatch.setattr(type(lm), "set_use_attn_result", lambda *_: pytest.fail("use_attn_result was set"))
    ll.edge_table(lm, prompts)
    assert not lm.cfg.use_attn_result
    assert adapt(lm).output_weights(1).data_ptr() == lm.blocks[1].attn.o.original_component.weight.data_ptr()


def test_patterns_are_released(tiny_model):
    model = tiny_model("gpt2")
    ll.sweep_heads(model, ll.Prompts.from_frame(model, tiny.frame()))
    assert all(block.attn._pattern is None for block in model.blocks)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_shared_headers_with_mixed_templates(kind, tiny_model, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_WEIGHT_BYTES", 0)
    monkeypatch.setattr(batches, "_BATCH_TOKENS", 8)
    monkeypatch.setattr(batches, "_CPU_BUDGET", 150_000)
    headers = ["One two, then. ", "One two, only so. ", ""]
    frame = pd.concat(
        [
            tiny.frame().assign(prompt=lambda f, h=h: h + f.prompt, counterfactual=lambda f, h=h: h + f.counterfactual)
            for h in headers
        ]
    )
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, frame)
    plan = batches.plan_batches(adapt(model), prompts, True)
    assert len({batch.header_length for batch in plan}) > 1 and len(plan) > 3
    options = {"heads": [(0, 0), (1, 3)], "position": ["last", 2]}
    fast, plain = (
        ll.sweep_heads(model, prompts, ["mean", "patch", "edge"], fast=fast, **options) for fast in (True, False)
    )
    assert fast.path == "fast"
    np.testing.assert_allclose(fast.drop, plain.drop, atol=2e-4)


def test_minimal_pairs_share_a_clean_pass(lm, tiny_folder):
    one = tiny.frame()
    swap = {"prompt": "counterfactual", "source": "counterfactual_source"}
    frame = pd.concat([one, one.rename(columns=swap | {new: old for old, new in swap.items()})])
    effects = ll.sweep_heads(lm, ll.Prompts.from_frame(lm, frame), ["patch", "edge_patch"], heads=[(1, 1)])
    np.testing.assert_allclose(effects.drop, Oracle(tiny_folder("llama"), frame).drops(effects), atol=2e-4)


def test_the_bridge_honours_its_cache(tiny_model):
    """With transformers 5.27 it does not, which is the reason for our upper bound."""
    model, tokens = tiny_model("gpt2"), torch.tensor([[5, 9, 200, 17, 33]])
    _, cache = model(tokens[:, :-1], return_type="logits_and_cache", use_cache=True)
    torch.testing.assert_close(
        model(tokens[:, -1:], past_key_values=cache)[:, -1], model(tokens)[:, -1], atol=1e-4, rtol=0
    )


def test_a_wrong_fast_path_is_caught_and_left(tiny_model, tiny_folder, monkeypatch):
    monkeypatch.setattr(BridgeAdapter, "window", lambda self, layer: None)
    model = tiny_model("mistral")
    with pytest.warns(UserWarning, match="taking the plain path"):
        effects = ll.sweep_heads(model, ll.Prompts.from_frame(model, tiny.frame()), layers=[0])
    assert effects.path == "plain"
    np.testing.assert_allclose(effects.drop, Oracle(tiny_folder("mistral"), tiny.frame()).drops(effects), atol=2e-4)


def test_half_precision_is_opt_in_and_its_noise_is_reported(lm, tiny_folder, prompts):
    full, half = (ll.sweep_heads(each, prompts) for each in (lm, ll.load_model(tiny_folder("llama"), dtype="bfloat16")))
    assert adapt(lm).dtype == torch.float32 and half.drop.dtype == np.float32
    assert half.path == "fast" and full.noise < 1e-4 < half.noise
    np.testing.assert_allclose(half.drop, full.drop, atol=0.25)
