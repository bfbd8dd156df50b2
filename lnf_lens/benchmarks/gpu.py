"""Sweeps of large random models on a GPU, against a hook loop and the GPU's own rate."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lnf_lens.benchmarks.large import SHAPES, random_words, write_checkpoint
from lnf_lens.benchmarks.sweep import block_weights, silence
from lnf_lens.benchmarks.timing import Rows, seconds
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.models.adapter import Model
from lnf_lens.models.load import load_model
from lnf_lens.prompts.prompts import Prompts

_PROMPTS, _TOKENS = 32, 110
# The arithmetic, and how the weights are kept.
_PRECISIONS = (("float32", "bfloat16"), ("bfloat16", "bfloat16"))


def gpu() -> Rows:
    """All heads of random checkpoints on 32 prompts of 110 tokens. The loop is timed on one head."""
    for name, shape in SHAPES.items():
        for row in measure_shape(shape, "cuda", _PROMPTS):
            yield {"shape": name} | row


def measure_shape(shape: dict[str, Any], device: str, examples: int) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), shape)
        for dtype, storage in _PRECISIONS:
            model = load_model(folder, dtype=dtype, storage=storage, device=device)
            rate = _matmul_rate(model.cfg.d_model, getattr(torch, dtype), device)
            yield {"dtype": dtype} | _measured(model, random_words(model, examples, _TOKENS), rate)


def _measured(model: Model, prompts: Prompts, rate: float) -> dict[str, float]:
    layers, heads = model.cfg.n_layers, model.cfg.n_heads
    # The first call also proves the fast path, and loads the kernels.
    sweep_heads(model, prompts.take([0]), heads=[(0, 0)])
    results = []
    ours = seconds(lambda: results.append(sweep_heads(model, prompts, "zero", "logit_diff")))

    hooks = [("blocks.0.attn.hook_z", partial(silence, 0))]
    by_hooks = _logit_diff(model, prompts, []) - _logit_diff(model, prompts, hooks)
    loop = seconds(partial(_logit_diff, model, prompts, hooks)) * layers * heads
    block_tokens = int(prompts.lengths.sum()) * (layers - 1) + len(prompts) * heads * layers * (layers + 1) / 2
    return {
        "seconds": ours,
        "speed-up": loop / ours,
        "share of the limit": block_tokens * block_weights(model) / rate / ours,
        "largest drop": float(np.abs(by_hooks).max()),
        "difference from the loop": float(np.abs(results[0].drop[:, 0] - by_hooks).max()),
    }


@torch.no_grad()
def _logit_diff(model: Model, prompts: Prompts, hooks: list) -> np.ndarray:
    answer, foil = model.tokenizer.convert_tokens_to_ids(["word0", "word1"])
    logits = model.run_with_hooks(prompts.tokens, fwd_hooks=hooks)[:, -1].float().cpu()
    return (logits[:, answer] - logits[:, foil]).numpy()


def _matmul_rate(width: int, dtype: torch.dtype, device: str) -> float:
    """Multiplications a second, in the best of five products of the size of an MLP on 8,192 tokens."""
    x, weight = (torch.randn(rows, width, dtype=dtype, device=device) for rows in (8192, 4 * width))
    return len(x) * weight.numel() / seconds(lambda: torch.nn.functional.linear(x, weight)[0, 0].item(), 5)
