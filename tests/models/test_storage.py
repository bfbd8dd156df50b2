"""Narrow storage against a float32 load of the same half-precision checkpoint."""

import copy
import pickle

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import lnf_lens as ll
from lnf_lens.models import narrow, storage
from lnf_lens.models.adapt import adapt
from lnf_lens.models.kernels import FastLinear
from lnf_lens.models.narrow import Narrow, as_stored
from tests.support import tiny


def halved(kind, folder, **settings):
    tiny.save(kind, folder, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for weight in model.parameters():
        # The vectors stay in float32, and must not be rounded.
        weight.data = weight.data.bfloat16() if weight.ndim > 1 else weight.data
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return halved("llama", tmp_path_factory.mktemp("llama"))


def results(lm):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    recipe = ll.hooks.zero(lm, prompts, [(1, 2)])
    with torch.inference_mode():
        hooked = lm.run_with_hooks(prompts.tokens, attention_mask=prompts.mask, fwd_hooks=recipe)
    pairs = ll.Prompts.from_frame(
        lm,
        tiny.frame()
        .iloc[[0]]
        .assign(counterfactual="The pilot carried the map. The box", counterfactual_source="carried"),
    )
    return {
        "fast": ll.sweep_heads(lm, prompts, "mean", "logprob").drop,
        "plain": ll.sweep_heads(lm, prompts, "zero", layers=[1], fast=False).drop,
        "recipe": hooked[prompts.mask.bool()],
        "generated": lm.generate(prompts.tokens[:1], max_new_tokens=3, do_sample=False, verbose=False),
        "direct": ll.direct_effects(lm, pairs).to_frame().select_dtypes(float),
        "paths": ll.attribute(lm, pairs, steps=2).to_frame().sort_values(["sender", "receiver"])["estimate"],
    }


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma2"])
def test_results_are_those_of_a_float32_load(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(narrow, "_CPU_BLOCK", 2000)
    monkeypatch.setattr(narrow, "_LEAST_NARROW_COPY", 500)
    folder = halved(kind, tmp_path)
    wide, lean = ll.load_model(folder), ll.load_model(folder, storage="bfloat16")
    assert {as_stored(weight).dtype for weight in lean.parameters() if weight.ndim > 1} == {torch.bfloat16}
    assert adapt(lean).weight_bytes < 0.55 * adapt(wide).weight_bytes
    found = results(lean)
    for name, expected in results(wide).items():
        assert np.allclose(found[name], expected, atol=1e-4), name


def test_experts_stay_narrow(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.OTHERS, "mixtral", {**tiny.GROUPED, "num_local_experts": 3})
    folder, tokens = halved("mixtral", tmp_path), torch.arange(9)[None]
    lm = ll.load_model(folder, storage="bfloat16")
    assert {as_stored(weight).dtype for weight in lm.parameters() if weight.ndim == 3} == {torch.bfloat16}
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    assert torch.allclose(lm(tokens), expected, atol=1e-4)


def test_a_backward_pass_keeps_no_wide_matrix(llama):
    lm, saved = ll.load_model(llama, storage="bfloat16"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        logits = lm(torch.arange(5)[None])
    logits[0, -1, 7].backward()
    matrices = [tensor for tensor in saved if tensor.ndim == 2 and min(tensor.shape) > 5]
    assert matrices
    assert all(isinstance(matrix, Narrow) for matrix in matrices)
    assert all(weight.grad is None for weight in lm.blocks.parameters() if weight.ndim > 1)

    wide = ll.load_model(llama)
    wide(torch.arange(5)[None])[0, -1, 7].backward()
    assert torch.allclose(lm.embed.W_E.grad, wide.embed.W_E.grad, atol=1e-5)


@pytest.mark.parametrize("context", [FastLinear, torch.enable_grad])
def test_products_and_their_gradients_by_blocks(context, monkeypatch):
    monkeypatch.setattr(narrow, "_CPU_BLOCK", 2**14)
    monkeypatch.setattr(Narrow, "widened", lambda self: pytest.fail("the whole matrix was widened"))
    torch.manual_seed(0)
    stored, whole = torch.randn(300, 256).bfloat16(), torch.randn(3, 5, 256, requires_grad=True)
    bias, found = torch.randn(300), []
    for weight in (stored.float(), Narrow(stored, torch.float32)):
        with context():
            output = torch.nn.functional.linear(whole[:, -2:], weight, bias)
            found.append([output, *torch.autograd.grad(output.sin().sum(), whole)])
    torch.testing.assert_close(*found, atol=2e-3, rtol=1e-4)


def test_it_is_the_default_only_where_it_is_needed_and_rounds_nothing(llama, tmp_path, monkeypatch):
    assert "storage" not in adapt(ll.load_model(llama)).describe()
    monkeypatch.setattr(storage, "_memory", lambda device_map: 1000)
    assert adapt(ll.load_model(tiny.save("llama", tmp_path))).storage == torch.float32
    assert adapt(ll.load_model(llama, storage="float32")).storage == torch.float32
    adapter = adapt(ll.load_model(llama))
    assert (adapter.describe()["dtype"], adapter.describe()["storage"]) == ("float32", "bfloat16")

    # A worker with more memory makes the same choice.
    monkeypatch.undo()
    assert pickle.loads(pickle.dumps(adapter)).describe() == adapter.describe()


def test_refusals(llama):
    with pytest.raises(ll.LensError, match="no narrower"):
        ll.load_model(llama, dtype="float16", storage="bfloat16")
    with pytest.raises(ll.LensError, match="would round and not shrink; use storage bfloat16"):
        ll.load_model(llama, storage="float16")
    lm = ll.load_model(llama, storage="bfloat16")
    users = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float16)
    with pytest.raises(ll.LensError, match="would round and not shrink; use storage float16"):
        ll.load_model(users, tokenizer=lm.tokenizer, storage="bfloat16")
    with pytest.raises(ll.LensError, match="in place"), torch.no_grad():
        lm.blocks[0].attn.o.original_component.weight[:, :8] = 0
    with pytest.raises(ll.LensError, match="in place"):
        lm.embed.W_E.data = torch.zeros(lm.embed.W_E.shape)


@torch.no_grad()
def test_a_narrow_model_can_be_copied_moved_and_cast(llama):
    lm, tokens = ll.load_model(llama, storage="bfloat16"), torch.arange(5)[None]
    expected = lm(tokens)
    twin = copy.deepcopy(lm)
    assert torch.equal(twin(tokens), expected) and adapt(twin).weight_bytes == adapt(lm).weight_bytes
    assert as_stored(twin.embed.W_E).data_ptr() != as_stored(lm.embed.W_E).data_ptr()
    found = lm.to("cpu").double()(tokens)
    assert (found.dtype, adapt(lm).storage) == (torch.float64, torch.bfloat16)
    assert torch.allclose(found.float(), expected, atol=1e-4)
