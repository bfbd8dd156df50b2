"""Models that the user has loaded, against plain PyTorch hooks on the user's own object."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing._internal.two_tensor import TwoTensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import lnf_lens as ll
from lnf_lens.models.adapt import adapt
from lnf_lens.models.fingerprint import weights_fingerprint
from lnf_lens.models.narrow import as_stored
from tests.support import tiny

FRAME = (
    tiny.frame().iloc[[0]].assign(counterfactual="The pilot carried the map. The box", counterfactual_source="carried")
)


def loaded(kind, folder, **options):
    tiny.save(kind, folder)
    return AutoModelForCausalLM.from_pretrained(folder, **options), AutoTokenizer.from_pretrained(folder)


def state(model):
    return (
        [(name, type(module), module.training, len(module._forward_hooks)) for name, module in model.named_modules()],
        [(name, weight.requires_grad, weight.dtype, weight.tolist()) for name, weight in model.named_parameters()],
        model.config.to_dict(),
        model.config._attn_implementation,
    )


@torch.no_grad()
def drop_by_plain_hook(model, prompts, output_name):
    """Of zeroing head 2 at the last token."""

    def logit_diff():
        logits = model(prompts.tokens).logits[0, -1]
        return float(logits[prompts.answers.flatten()[0]] - logits[prompts.foils.flatten()[0]])

    def zero(module, args):
        z = args[0].clone()
        z[:, -1, 16:24] = 0
        return z

    (projection,) = [module for name, module in model.named_modules() if name.endswith(output_name)]
    clean = logit_diff()
    with projection.register_forward_pre_hook(zero):
        return clean - logit_diff()


def weight_readers(lm):
    prompts = ll.Prompts.from_frame(lm, FRAME)
    paths = ll.attribute(lm, prompts, steps=1).verify(top=4).to_frame().sort_values(["sender", "receiver"])
    direct = ll.direct_effects(lm, prompts).to_frame().select_dtypes(float)
    return np.r_[paths["estimate"], paths["exact"], direct.to_numpy().ravel()]


@pytest.mark.parametrize(
    ("kind", "output_name", "dtype", "settings"),
    [
        (
            "llama",
            "1.self_attn.o_proj",
            torch.float32,
            {"target_modules": "all-linear", "modules_to_save": ["lm_head"]},
        ),
        ("llama", "1.self_attn.o_proj", torch.bfloat16, {"target_modules": ["v_proj", "o_proj", "lm_head"]}),
        ("gpt2", "1.attn.c_proj", torch.float32, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_unmerged_lora(kind, output_name, dtype, settings, tmp_path):
    base, tokenizer = loaded(kind, tmp_path, dtype=dtype)
    users = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, **settings)).train()
    before = state(users)
    lm = ll.load_model(users, tokenizer=tokenizer)
    prompts = ll.Prompts.from_frame(lm, FRAME)
    drops = [ll.sweep_heads(lm, prompts, "zero", layers=[1], fast=fast).drop.ravel()[2] for fast in (True, False)]
    from_weights = weight_readers(lm)
    assert state(users) == before
    shared = as_stored(adapt(lm).model.embed.W_E)
    assert shared.data_ptr() == users.get_input_embeddings().weight.data_ptr()

    oracle = copy.deepcopy(users).eval()
    for weight in oracle.parameters():
        weight.data = weight.data.float()
    assert np.allclose(drops, drop_by_plain_hook(oracle, prompts, output_name), atol=1e-4)
    with oracle.disable_adapter():
        assert abs(drops[0] - drop_by_plain_hook(oracle, prompts, output_name)) > 1e-3
    merged = ll.load_model(oracle.merge_and_unload(), tokenizer=tokenizer)
    assert np.allclose(from_weights, weight_readers(merged), atol=1e-4, equal_nan=True)


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.in_features, self.bias = linear.in_features, linear.bias
        self.weight = torch.nn.Parameter((100 * linear.weight).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight / 100, self.bias)


def test_a_quantised_layer_is_swept_and_never_sliced(tmp_path):
    users, tokenizer = loaded("llama", tmp_path)
    attention = users.model.layers[1].self_attn
    attention.o_proj = Int8Linear(attention.o_proj)
    lm = ll.load_model(users, tokenizer=tokenizer)
    prompts = ll.Prompts.from_frame(lm, FRAME)
    drop = ll.sweep_heads(lm, prompts, "zero", layers=[1]).drop.ravel()[2]
    assert np.isclose(drop, drop_by_plain_hook(users, prompts, "1.self_attn.o_proj"), atol=1e-4)
    for call in (ll.direct_effects, ll.attribute):
        with pytest.raises(ll.LensError, match="Int8Linear"):
            call(lm, prompts)


def test_refusals(tmp_path):
    users, tokenizer = loaded("llama", tmp_path)
    with pytest.raises(ll.LensError, match="needs its tokenizer"):
        ll.load_model(users)
    with pytest.raises(ll.LensError, match="not a tuple"):
        ll.load_model((users, tokenizer))
    with pytest.raises(ll.LensError, match="not a causal language model"):
        ll.load_model(users.model, tokenizer=tokenizer)
    with pytest.raises(ll.LensError, match="workers load the model by name"):
        adapt(ll.load_model(users, tokenizer=tokenizer)).check_portable()
    with users.lm_head.register_forward_hook(lambda *_: None), pytest.raises(ll.LensError, match="has hooks"):
        ll.load_model(users, tokenizer=tokenizer)
    tuned = get_peft_model(users, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ll.LensError, match="only LoRA"):
        ll.load_model(tuned, tokenizer=tokenizer)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ll.LensError, match=r"\.bin.*tokenizer=tokenizer"):
        ll.load_model(tmp_path)


def lora(*targets):
    return LoraConfig(r=2, init_lora_weights=False, target_modules=list(targets))


@pytest.fixture
def own(tiny_folder):
    def load(kind, **options):
        folder = tiny_folder(kind)
        return AutoModelForCausalLM.from_pretrained(folder, **options), AutoTokenizer.from_pretrained(folder)

    return load


def test_a_run_is_not_resumed_with_another_adapter(own, tmp_path):
    base, tokenizer = own("llama")
    users = get_peft_model(base, lora("v_proj"))
    users.add_adapter("other", lora("v_proj"))

    def sweep(adapter):
        users.set_adapter(adapter)
        lm = ll.load_model(users, tokenizer=tokenizer)
        return ll.sweep_heads(lm, ll.Prompts.from_frame(lm, FRAME), heads=[(2, 0)], job=ll.Job(tmp_path)).drop

    assert sweep("default") == sweep("default")
    with pytest.raises(ll.LensError, match="differs in model"):
        sweep("other")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_that_is_merged_afterwards_is_not_applied_twice(dtype, own):
    base, tokenizer = own("llama", dtype=dtype)
    users = get_peft_model(base, lora("v_proj"))
    lm = ll.load_model(users, tokenizer=tokenizer)
    prompts = ll.Prompts.from_frame(lm, FRAME)
    users.merge_and_unload()
    with pytest.raises(ll.LensError, match="changed since load_model"):
        ll.sweep_heads(lm, prompts)


@torch.no_grad()
def test_a_change_to_a_weight_that_the_bridge_has_split_is_noticed(own):
    users, tokenizer = own("gpt_neox")
    lm, moved = (ll.load_model(users, tokenizer=tokenizer) for _ in range(2))
    moved.double()
    users.gpt_neox.layers[1].attention.query_key_value.weight[:8] = 0
    with pytest.raises(ll.LensError, match="changed since load_model"):
        adapt(lm)
    assert adapt(moved).dtype == torch.float64


def test_a_layer_that_runs_twice_is_refused(own):
    users, tokenizer = own("llama")
    users.model.layers[2] = users.model.layers[1]
    with pytest.raises(ll.LensError, match="3 layers, and it has 2 different"):
        ll.load_model(users, tokenizer=tokenizer)


@torch.no_grad()
def test_experts_in_float64(own):
    (users, tokenizer), tokens = own("mixtral"), torch.arange(5)[None]
    lm = ll.load_model(users, tokenizer=tokenizer, dtype="float64", storage="float64")
    assert torch.allclose(lm(tokens).float(), users(tokens).logits, atol=1e-4)


def test_a_fingerprint_covers_what_a_quantised_weight_wraps():
    def layer(second):
        module = torch.nn.Module()
        module.register_buffer("weight", TwoTensor(torch.ones(2, 2), torch.full((2, 2), second)))
        return [module]

    assert weights_fingerprint(layer(1.0)) == weights_fingerprint(layer(1.0)) != weights_fingerprint(layer(2.0))
