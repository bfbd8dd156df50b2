"""Tiny random language models with a real tokenizer, built without any download."""

import pandas as pd
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED = {**SHAPE, "num_key_value_heads": 2}
# Windows are shorter than the prompts, caps are low enough to bite, and d_head × heads need not be d_model.
GEMMA = {**GROUPED, "head_dim": 12, "sliding_window": 5, "query_pre_attn_scalar": 9}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
HYBRID = {"num_hidden_layers": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4},
    "gpt_neox": SHAPE,
    "llama": {**GROUPED, "attention_bias": True},
    "mistral": {**GROUPED, "sliding_window": 6},
    "qwen2": {**GROUPED, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {**GROUPED, "head_dim": 16},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA, "layer_types": ALTERNATING, "final_logit_softcapping": 4.0},
    "olmo2": GROUPED,
    "phi3": {**GROUPED, "sliding_window": 7},
}
WINDOWED = {"sliding_window": 5, "layer_types": ALTERNATING}
EXPERTS = {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {**SHAPE, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
# These take the fast path too. Only `test_families.py` goes through them all.
FAMILIES = {
    "mixtral": {**EXPERTS, "sliding_window": 6},
    "qwen3_moe": {**EXPERTS, "head_dim": 16, "moe_intermediate_size": 24, "mlp_only_layers": [1]},
    "gpt_oss": {**EXPERTS, **WINDOWED, "head_dim": 16},
    "olmo3": {**GROUPED, **WINDOWED},
    "gemma3": {"text_config": {**GEMMA, **WINDOWED}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "cohere2": {**GROUPED, **WINDOWED},
    "granite": {**GROUPED, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "gptj": {"n_embd": 32, "n_layer": 3, "n_head": 4, "rotary_dim": 4},
    "opt": {**SHAPE, "ffn_dim": 48, "word_embed_proj_dim": 32},
}
OTHERS = {
    **FAMILIES,
    "stablelm": GROUPED,
    "cohere": GROUPED,
    "gpt_neo": {**SHAPE, "attention_types": [[["global", "local", "global"], 1]], "num_layers": 3, "window_size": 5},
    "bloom": {"hidden_size": 32, "n_layer": 3, "n_head": 4},
    "xglm": {"d_model": 32, "num_layers": 3, "attention_heads": 4, "ffn_dim": 48},
    "qwen3_5_text": {**GROUPED, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], **HYBRID},
    "bert": {**SHAPE, "architectures": ["BertForMaskedLM"]},
}
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ 'model:\n' if m.role == 'assistant' else m.role + ': ' }}"
    "{{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}model:\n{% endif %}"
)
WORDS = "The the nurse pilot box map was is were are carried carries finds found by a A big"


def frame():
    """Ragged prompts, counterfactuals of other lengths, and answers and foils of one and of several tokens."""
    rows = [
        ("The nurse carried the box. The box", "was", "is", "carried", "The nurse carries the box. The box", "carries"),
        ("A pilot finds a big map. A map", "is seen", "is by", "finds", "A pilot found a map. A map", "found"),
        ("The pilot hid it. It", "was", "ought", "hid", "The big pilot hides it. It", "hides"),
        ("A big nurse jumps", "far", "the", "big nurse", "The pilot jumps", "pilot"),
    ]
    return pd.DataFrame(rows, columns=["prompt", "answer", "foil", "source", "counterfactual", "counterfactual_source"])


def tokenizer(adds_bos):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([f"{WORDS} {WORDS}"], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    # BOS is also the pad token, as in GPT-2 and many chat models.
    specials = {"bos_token": "<s>", "eos_token": "<s>", "pad_token": "<s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, **specials)


def save(kind, folder, **settings):
    """`settings` go into the model's configuration."""
    words = tokenizer(adds_bos=kind != "gpt2")
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    options = {"vocab_size": len(words) + 3, "max_position_embeddings": 512, **ids, **(ARCHITECTURES | OTHERS)[kind]}
    if "text_config" in options:
        text = {name: options.pop(name) for name in ("vocab_size", "max_position_embeddings", *ids)}
        options["text_config"] = options["text_config"] | text
    config = AutoConfig.for_model(kind, **options | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    config.architectures = options.get("architectures", config.architectures)
    config.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def randomise(model):
    """Biases and norms too, so that a forgotten one fails."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
