"""A checkpoint is read whole, from one commit, with nothing installed or run; or it is refused in one line."""

import json
import pickle
import shutil
import subprocess
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import lnf_lens as ll
from lnf_lens.models.adapt import adapt
from lnf_lens.models.load import opening_ids
from support import tiny

TOKENS = torch.tensor([[0, 5, 9, 200, 31, 7]])


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A Llama that a test may damage."""
    return shutil.copytree(tiny_folder("llama"), tmp_path / "model")


def refusal(folder, **options):
    with pytest.raises(ll.LensError) as caught:
        ll.load_model(folder, device="cpu", **options)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(folder), "")


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_a_compiled_models_names_are_refused(folder):
    edit_weights(folder, lambda weights: {f"_orig_mod.{name}": weight for name, weight in weights.items()})
    message = refusal(folder)
    assert "lacks lm_head.weight, model.embed_tokens.weight" in message and "_orig_mod." in message


def test_a_missing_unembedding_is_refused(folder):
    edit_weights(folder, lambda weights: {name: weights[name] for name in weights.keys() - {"lm_head.weight"}})
    assert "lacks lm_head.weight;" in refusal(folder)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_reward_model_is_refused_even_if_its_unembedding_is_tied(kind, tiny_folder, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny_folder(kind), num_labels=1).save_pretrained(tmp_path)
    tiny.tokenizer(adds_bos=True).save_pretrained(tmp_path)
    assert "ForSequenceClassification, not a causal language model" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"intermediate_size": 40}, "another shape for model.layers.0.mlp.down_proj.weight"),
        ({"num_attention_heads": 5}, "attention heads (5)"),
        ({"num_hidden_layers": "3"}, "expected int"),
        ({"num_hidden_layers": 2}, "no place for model.layers.2."),
        ({"attention_bias": False}, "no place for model.layers.0.self_attn.k_proj.bias"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(settings, cause, folder):
    edit_config(folder, **settings)
    assert cause in refusal(folder)


def test_a_value_head_and_stored_masks_are_harmless(folder, lm):
    extras = {"v_head.summary.weight": torch.ones(1, 32), "model.layers.0.self_attn.bias": torch.ones(4, 4)}
    edit_weights(folder, lambda weights: weights | extras)
    assert torch.equal(ll.load_model(folder, device="cpu")(TOKENS), lm(TOKENS))


def test_a_tokenizer_of_an_unknown_kind_is_refused(folder):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pre_tokenizer": {"type": "Unheard"}}))
    assert "tokenizer files are missing or unreadable" in refusal(folder)


def test_truncated_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cut short" in refusal(folder)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "gpt_neox", "gemma2"])
def test_a_folder_without_a_tokenizer_is_refused(kind, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(kind), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "tokenizer files are missing" in refusal(folder)


@pytest.mark.parametrize("beside_its_base", [False, True])
def test_a_lora_is_refused(beside_its_base, folder, tmp_path):
    lora = folder if beside_its_base else tmp_path
    (lora / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    assert "merge_and_unload" in refusal(lora)


def test_qwen3_5_is_refused_on_loading(tmp_path):
    assert "TransformerLens can't run this Qwen3_5ForCausalLM" in refusal(tiny.save("qwen3_5_text", tmp_path))


def test_a_multimodal_gemma_installs_nothing(tmp_path, monkeypatch):
    install = Mock()
    monkeypatch.setattr(subprocess, "check_call", install)
    words = tiny.tokenizer(adds_bos=True)
    text = {**tiny.GEMMA, "layer_types": tiny.ALTERNATING, "vocab_size": len(words) + 3}
    vision = {**tiny.SHAPE, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(config).eval()
    tiny.randomise(original)
    original.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    model = ll.load_model(tmp_path, device="cpu")
    install.assert_not_called()
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, atol=1e-4, rtol=0)
    assert ll.sweep_heads(model, ll.Prompts.from_frame(model, tiny.frame()), heads=[(1, 1)]).drop.any()


def test_the_checkpoints_code_is_never_imported(folder, monkeypatch, lm):
    """`boot_transformers` imports modeling_ouro.py for this name, whatever the model's type."""
    importer = Mock(side_effect=ImportError)
    monkeypatch.setattr("transformers.dynamic_module_utils.get_class_from_dynamic_module", importer)
    edit_config(folder, architectures=["OuroForCausalLM"])
    assert torch.equal(ll.load_model(folder, device="cpu")(TOKENS), lm(TOKENS))
    importer.assert_not_called()


def test_a_revisions_commit_is_recorded_and_used_for_everything(tiny_folder, tiny_model, tmp_path, monkeypatch):
    """In an offline cache whose main branch has other weights, and a tokenizer that adds BOS and has another word."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, first, latest = tmp_path / "models--example--tiny", "1" * 40, "2" * 40
    (repository / "refs").mkdir(parents=True)
    for branch, commit, kind in [("step1", first, "gpt2"), ("main", latest, "llama")]:
        shutil.copytree(tiny_folder(kind), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    later_words = tiny.tokenizer(adds_bos=True)
    later_words.add_tokens(["later"])
    later_words.save_pretrained(repository / "snapshots" / latest)

    model = ll.load_model("example/tiny", revision="step1", device="cpu")
    assert adapt(model).describe()["revision"] == first
    assert "later" not in model.tokenizer.get_vocab() and opening_ids(model) == ()
    assert adapt(ll.load_model("example/tiny", device="cpu")).describe()["revision"] == latest

    (repository / "refs" / "step1").write_text(latest)
    on_worker = pickle.loads(pickle.dumps(adapt(model)))
    assert torch.equal(on_worker.model(TOKENS), tiny_model("gpt2")(TOKENS))


def test_a_folder_has_no_revisions(folder):
    assert "no revision 'step1'" in refusal(folder, revision="step1")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_text_gets_one_bos_as_in_transformer_lens(kind, tiny_model):
    model = tiny_model(kind)
    bare = tiny.tokenizer(adds_bos=False).encode("The nurse")
    assert model.to_tokens("The nurse", prepend_bos=True).tolist() == [[0, *bare]]
    assert model.to_tokens("The nurse", prepend_bos=False).tolist() == [bare]
