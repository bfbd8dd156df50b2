"""Float32 arithmetic on weights that are stored in bfloat16: its memory, its speed and its results."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lnf_lens.benchmarks.sweep import random_prompts
from lnf_lens.benchmarks.timing import Rows, peak_bytes, python, seconds
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.models.adapter import Model
from lnf_lens.models.load import load_model
from lnf_lens.prompts.prompts import Prompts

_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "Llama-3-8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}
_PROMPTS, _TOKENS = 2, 16
_WORDS = [f"word{number}" for number in range(100)]
# A prime, so that no two rows of a tiled matrix are alike.
_RANDOM_BLOCK = 1_000_003
_SHARD_BYTES = 2**28


def large() -> Rows:
    """All heads of random bfloat16 checkpoints, swept in float32, each in a fresh process. It needs 16 GB of disk."""
    for name, shape in SHAPES.items():
        yield {"shape": name, **measure_shape(shape, _PROMPTS)}


def measure_shape(shape: dict[str, Any], examples: int) -> dict[str, Any]:
    """The peak is resident memory, mapped pages of the checkpoint included, from the first import to the result."""
    code = f"import sys; from {__name__} import _sweep_and_report; _sweep_and_report(sys.argv[1], int(sys.argv[2]))"
    with tempfile.TemporaryDirectory() as folder:
        size = write_checkpoint(Path(folder), shape) / 1e9
        measured = json.loads(python("-c", code, folder, examples))
    return {"examples": examples, "size GB": size, **measured, "peak over size GB": measured["peak GB"] - size}


def write_checkpoint(folder: Path, shape: dict[str, Any]) -> int:
    """A Llama with random bfloat16 weights, never whole in memory. Returns the weights' size in bytes."""
    config = AutoConfig.for_model("llama", **shape, architectures=["LlamaForCausalLM"], bos_token_id=0, eos_token_id=0)
    config.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        empty = dict(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).named_parameters())

    file_of, size = {}, 0
    for name, weight in empty.items():
        size += weight.nbytes
        file_of[name] = f"model-{size // _SHARD_BYTES:05}.safetensors"
    generator = torch.Generator().manual_seed(0)
    for file in dict.fromkeys(file_of.values()):
        shard = {name: _random_weight(empty[name].shape, generator) for name in empty if file_of[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    index = {"metadata": {"total_size": size}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return size


def _random_weight(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    block = (torch.randn(_RANDOM_BLOCK, generator=generator) / shape[1] ** 0.5).bfloat16()
    tiled = block.repeat(shape.numel() // _RANDOM_BLOCK + 1)
    return tiled[: shape.numel()].view(shape)


def _tokenizer() -> Any:
    vocabulary = {word: number for number, word in enumerate(["<s>", "<unk>", *_WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>", unk_token="<unk>")


def random_words(model: Model, examples: int, tokens: int) -> Prompts:
    """Prompts for a model from `write_checkpoint`."""
    texts = [" ".join(words) for words in np.random.default_rng(0).choice(_WORDS, (examples, tokens))]
    return Prompts.from_frame(model, pd.DataFrame({"prompt": texts, "answer": _WORDS[0], "foil": _WORDS[1]}))


def _sweep_and_report(folder: str, examples: int) -> None:
    model = load_model(folder, storage="bfloat16", device="cpu")
    prompts = random_words(model, examples, _TOKENS)
    taken = seconds(partial(sweep_heads, model, prompts, "zero", "logit_diff"))
    peak = peak_bytes()
    print(json.dumps({"heads": model.cfg.n_layers * model.cfg.n_heads, "seconds": taken, "peak GB": peak / 1e9}))


def storage(name: str, examples: int) -> Rows:
    """A sweep of 16-token prompts in bfloat16 storage, against a float32 load. Give it a bfloat16 checkpoint."""
    wide_seconds, wide_drops = _timed_drops(name, "float32", examples)
    narrow_seconds, narrow_drops = _timed_drops(name, "bfloat16", examples)
    yield {
        "examples": examples,
        "float32 seconds": wide_seconds,
        "bfloat16 seconds": narrow_seconds,
        "share of the speed": wide_seconds / narrow_seconds,
        "largest drop": float(np.abs(wide_drops).max()),
        "largest difference": float(np.abs(narrow_drops - wide_drops).max()),
    }


def _timed_drops(name: str, stored_as: str, examples: int) -> tuple[float, np.ndarray]:
    model = load_model(name, storage=stored_as)
    prompts = random_prompts(model, "16 tokens", examples)
    results = []
    taken = seconds(lambda: results.append(sweep_heads(model, prompts, "zero", "logit_diff")))
    return taken, results[0].drop
