"""Models that the user has loaded, against plain PyTorch hooks on the user's own object."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lnf_lens as ll
from lnf_lens.models.adapt import adapt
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
