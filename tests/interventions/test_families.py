"""Families that reach the fast path by its proof alone, against plain Hugging Face hooks, and the proof itself."""

import numpy as np
import pytest
import torch

import lnf_lens as ll
from lnf_lens.engine.plain import PlainRun
from lnf_lens.models import block_calls, block_proof
from lnf_lens.models.adapt import adapt
from support import pairs, tiny
from support.oracle import Oracle

MODES = ["zero", "mean", "patch", "restore", "edge", "edge_patch"]
FRAME = tiny.frame().iloc[:2]
NOT_ADDITIVE = ["granite", "opt"]
ADDITIVE = [kind for kind in tiny.FAMILIES if kind not in NOT_ADDITIVE]


def assert_matches(effects, oracle):
    expected = oracle.drops(effects)
    assert effects.plain_because is None
    assert np.abs(expected).max() > 0.002
    np.testing.assert_allclose(effects.drop, expected, atol=1e-4)


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_every_mode(kind, tiny_model, tiny_folder):
    model, oracle = tiny_model(kind), Oracle(tiny_folder(kind), FRAME)
    prompts = ll.Prompts.from_frame(model, FRAME)
    assert_matches(ll.sweep_heads(model, prompts, MODES, heads=[(0, 1), (1, 2)]), oracle)
    assert_matches(ll.sweep_layers(model, prompts, ["mlp", "attn", "resid"], "patch", layers=[1]), oracle)


def test_experts_run_in_float64(tiny_model, tiny_folder):
    models = [tiny_model("mixtral"), ll.load_model(tiny_folder("mixtral"), dtype="float64", device="cpu")]
    single, double = (ll.sweep_heads(model, ll.Prompts.from_frame(model, FRAME), layers=[1]) for model in models)
    np.testing.assert_allclose(double.drop, single.drop, atol=1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "olmo3", "gemma3"])
def test_paths(kind, tiny_model, tiny_folder):
    model, oracle = tiny_model(kind), Oracle(tiny_folder(kind), FRAME)
    effects = ll.sweep_paths(model, ll.Prompts.from_frame(model, FRAME), (1, 1), "q").select(head=[2, -1])
    parts = effects.variants[["component", "layer", "head"]].values
    senders = [(component, layer, None if component == "mlp" else head) for component, layer, head in parts]
    expected = [[oracle.path_drop(row, sender, (1, 1), "q", "last") for sender in senders] for row in oracle.rows]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(effects.drop, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ADDITIVE)
def test_direct_effects_sum_to_the_models_own_logits(kind, tiny_model, tiny_folder):
    model, oracle = tiny_model(kind), Oracle(tiny_folder(kind), tiny.frame().iloc[:1])
    effects = ll.direct_effects(model, ll.Prompts.from_frame(model, tiny.frame().iloc[:1]))
    assert effects.drop.sum() == pytest.approx(oracle.metrics(oracle.rows[0])["logit_diff"], abs=1e-4)
    if kind not in ("gpt_oss", "gptj"):
        # The rest have no biases, so their parts leave nothing over.
        assert abs(effects.select(component="bias").drop.item()) < 1e-4


@pytest.mark.parametrize("kind", NOT_ADDITIVE)
def test_a_fast_model_whose_parts_do_not_add_up_has_no_paths_or_circuits(kind, tiny_model):
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, pairs.ragged())
    with pytest.raises(ll.LensError, match="needs blocks that add"):
        ll.sweep_paths(model, prompts, (1, 1), "q")
    with pytest.raises(ll.LensError, match="needs blocks that add"):
        ll.attribute(model, prompts)
    with pytest.raises(ll.LensError, match="only the MLP's input"):
        ll.intervene(model, prompts, [("blocks.1.hook_resid_mid", lambda resid, hook: 0 * resid)])


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_experts_have_no_neurons(kind, tiny_model):
    model = tiny_model(kind)
    prompts = ll.Prompts.from_frame(model, pairs.ragged())
    with pytest.raises(ll.LensError, match="mixture of experts"):
        ll.sweep_neurons(model, prompts, layers=[0])
    with pytest.raises(ll.LensError, match="mixture of experts"):
        ll.attribute(model, prompts, of="neurons")


def test_a_window_longer_than_the_watched_text_is_found(tmp_path):
    model = ll.load_model(tiny.save("olmo3", tmp_path, sliding_window=300), device="cpu")
    assert [adapt(model).window(layer) for layer in range(3)] == [300, None, 300]
    assert model.original_model.config.sliding_window == 300


def test_blocks_with_other_arguments_take_the_plain_path(tiny_model):
    assert "alibi" in adapt(tiny_model("bloom")).why_not_packed()


@pytest.mark.parametrize("fault", ["positions", "cache"])
def test_a_wrong_call_fails_the_proof_and_is_not_used_for_reading(fault, tiny_folder, monkeypatch):
    if fault == "positions":
        call = block_calls._PositionCall.__call__
        monkeypatch.setattr(block_calls._PositionCall, "__call__", lambda *a: call(*a[:3], a[3].sort().values))
    else:
        monkeypatch.setattr(block_calls._Cache, "update", lambda self, keys, values, *_: (keys, values))
    model = ll.load_model(tiny_folder("llama"), device="cpu")
    assert "block 0" in adapt(model).why_not_packed()
    assert ll.direct_effects(model, ll.Prompts.from_frame(model, FRAME.iloc[:1])).path == "plain"


def test_the_proof_runs_once_for_each_form_and_unseen_by_hooks(tiny_folder, monkeypatch):
    watched, fired = [], []
    monkeypatch.setattr(block_proof, "watch", lambda adapter: watched.append(1) or block_calls.watch(adapter))
    model = ll.load_model(tiny_folder("mistral"), device="cpu")
    with model.hooks(fwd_hooks=[("blocks.0.attn.hook_z", lambda z, hook: fired.append(1))]):
        assert adapt(model).why_not_packed() is None and not fired
        model(torch.tensor([[1, 2]]))
    ll.sweep_heads(model, ll.Prompts.from_frame(model, FRAME), layers=[2])
    assert len(watched) == len(fired) == 1
    model.original_model.config.sliding_window = None
    assert adapt(model).window(0) is None and len(watched) == 2


def test_the_self_checks_reference_is_a_no_op_and_an_edit_off_our_kernels(lm, monkeypatch):
    modes, logits = [], PlainRun.logits

    def counted(self, variants):
        modes.extend([torch.overrides._get_current_function_mode_stack()] * len(variants))
        return logits(self, variants)

    monkeypatch.setattr(PlainRun, "logits", counted)
    ll.sweep_heads(lm, ll.Prompts.from_frame(lm, FRAME))
    assert modes == [[], []]
