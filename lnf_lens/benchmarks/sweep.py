"""The head sweep against the ways that it is done today."""

import io
import tempfile
from contextlib import nullcontext, redirect_stderr
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from lnf_lens.benchmarks.timing import Rows, peak_bytes, python, seconds
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.language import lexicon
from lnf_lens.language.tasks import tense_prompts
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.models.kernels import FastLinear
from lnf_lens.models.load import load_model
from lnf_lens.prompts.prompts import Prompts

# Tokens in the shared header, and the fewest and most after it.
SHAPES = {
    "110 tokens, 95 shared": (95, 15, 15),
    "110 tokens": (0, 110, 110),
    "16 tokens": (0, 16, 16),
    "8 to 110 tokens": (0, 8, 110),
}
_SAMPLED_HEADS = 2
_LOOP_TOKENS = 1100


def random_prompts(model: Model, shape: str, examples: int = 100) -> Prompts:
    """Random one-token words. The source is fifth from the end, and no counterfactual is itself among the prompts."""
    header, fewest, most = SHAPES[shape]
    words = [word for _, word in lexicon.VERBS if len(model.tokenizer.tokenize(f" {word}")) == 1]
    random = np.random.default_rng(0)
    opening, rows = list(random.choice(words, header)), []
    for _ in range(examples):
        own = list(random.choice(words, random.integers(fewest, most + 1) - 1))
        rows.append([" ".join([*opening, *own[:-4], verb, *own[-4:]]) for verb in ("took", "takes")])
    frame = pd.DataFrame(rows, columns=["prompt", "counterfactual"])
    return Prompts.from_frame(
        model, frame.assign(answer="was", foil="is", source="took", counterfactual_source="takes")
    )


def _batches(prompts: Prompts) -> list[Prompts]:
    """Sorted by length and of a size that suits the cache, so that the loops are as fast as they can be."""
    return [
        prompts.take(rows)
        for rows in prompts.lengths.argsort().split(_LOOP_TOKENS // prompts.right_padded_ids.shape[1])
    ]


def silence(head: int, z: torch.Tensor, hook: Any) -> None:
    z[:, -1, head] = 0


def hook_loop(model: Model, prompts: Prompts, our_kernels: bool = False) -> float:
    """Seconds for one hooked forward pass per head, scaled up from a sample of heads."""

    def one_head(layer: int, batches: list[Prompts]) -> None:
        hooks = [(f"blocks.{layer}.attn.hook_z", partial(silence, 0))]
        for batch in batches:
            model.run_with_hooks(batch.tokens, attention_mask=batch.mask, fwd_hooks=hooks)[:, -1].log_softmax(-1).cpu()

    with torch.no_grad(), FastLinear() if our_kernels else nullcontext():
        batches = _batches(prompts)
        one_head(0, batches[:1])
        each = min(seconds(partial(one_head, layer, batches)) for layer in range(_SAMPLED_HEADS))
    return each * model.cfg.n_layers * model.cfg.n_heads


def matmul_rate() -> float:
    """Multiplications a second in the best of 20 products of 2000 × 768 × 3072, on oneDNN or the default."""
    x, weight, timings = torch.randn(2000, 768), torch.randn(3072, 768), []
    for kernels in (FastLinear(), nullcontext()):
        with kernels:
            timings.append(seconds(lambda: torch.nn.functional.linear(x, weight), 20))
    return len(x) * weight.numel() / min(timings)


def block_weights(model: Model) -> int:
    """In one block's matrices. The bridge holds a fused projection both whole and in its parts."""
    matrices = [(name, weight) for name, weight in model.blocks[0].named_parameters() if weight.ndim == 2]
    sizes = {
        weight.data_ptr(): weight.numel() for name, weight in matrices if "qkv" not in name and "c_attn" not in name
    }
    return sum(sizes.values())


def _multiplications(model: Model, prompts: Prompts, header: int, metric: str, tail: int) -> float:
    """In the weight matrices alone, for one clean pass and then each variant from its own layer up."""
    layers, heads, block = model.cfg.n_layers, model.cfg.n_heads, block_weights(model)
    clean = (int(prompts.lengths.sum()) - header * (len(prompts) - 1)) * (layers - 1)
    unembedding = adapt(model).unembedding()[0].numel() * layers * heads * (metric == "logprob")
    return block * clean + len(prompts) * (block * tail * heads * layers * (layers + 1) / 2 + unembedding)


def sweep(name: str, modes: list[str], examples: int) -> Rows:
    """All heads, against one hooked forward pass per head (timed on two heads)."""
    model = load_model(name)
    rate = matmul_rate()
    for shape, (header, *_) in SHAPES.items():
        prompts = random_prompts(model, shape, examples)
        loop, loop_on_our_kernels = hook_loop(model, prompts), hook_loop(model, prompts, our_kernels=True)
        cases = [(*case, "last") for case in product(("logprob", "logit_diff"), modes)]
        for metric, mode, position in cases + [("logit_diff", "zero", "source")] * bool(header):
            ours = seconds(partial(sweep_heads, model, prompts, mode, metric, position=position))
            work = _multiplications(model, prompts, header, metric, 1 if position == "last" else 5)
            row = {"prompts": shape, "metric": metric, "mode": mode, "position": position, "seconds": ours}
            yield row | {
                "speed-up": loop / ours,
                "on equal kernels": loop_on_our_kernels / ours,
                "of matmul rate": work / rate / ours,
            }


def peers(name: str) -> Rows:
    """Patching all heads on 100 prompts, against TransformerLens's helper and an expert's loop (on sampled heads)."""
    model = load_model(name)
    for shape in list(SHAPES)[:3]:
        prompts = random_prompts(model, shape)
        ours = seconds(partial(sweep_heads, model, prompts, "patch", "logit_diff"))
        with torch.no_grad():
            helper, expert = (
                sum(loop(model, batch) for batch in _batches(prompts)) for loop in (_helper_loop, _expert_loop)
            )
        yield {
            "prompts": shape,
            "seconds": ours,
            "speed-up on the helper": helper / ours,
            "on the expert": expert / ours,
        }


def _helper_loop(model: Model, batch: Prompts) -> float:
    from transformer_lens import patching

    _, cache = model.run_with_cache(batch.paired().tokens, names_filter="blocks.0.attn.hook_z")
    one_head = pd.DataFrame({"layer": [0], "pos": [batch.right_padded_ids.shape[1] - 1], "head": [0]})
    arguments = (
        model,
        batch.tokens,
        cache,
        lambda logits: logits[:, -1, 0].mean(),
        patching.layer_pos_head_vector_patch_setter,
        "z",
    )
    with redirect_stderr(io.StringIO()):  # its progress bar
        each = seconds(partial(patching.generic_activation_patch, *arguments, index_df=one_head))
    return each * model.cfg.n_layers * model.cfg.n_heads


def _expert_loop(model: Model, batch: Prompts) -> float:
    """Start at the edited layer, and unembed one position. The middle layer costs what the average one does."""
    adapter, first = adapt(model), model.cfg.n_layers // 2
    positions = torch.arange(batch.right_padded_ids.shape[1]).expand_as(batch.right_padded_ids)
    visible = positions[:, None] <= positions[..., None]

    def from_the_middle(resid: torch.Tensor) -> None:
        with adapter.hooked([(f"blocks.{first}.attn.hook_z", partial(silence, 0))]):
            for layer in range(first, adapter.n_layers):
                resid = adapter.run_block(layer, resid, positions, visible, lambda keys, values: (keys, values))
        model.unembed(adapter.final_norm(resid[:, -1:])).cpu()

    blocks = adapter.n_heads * adapter.n_layers * (adapter.n_layers + 1) / 2
    return (
        seconds(partial(from_the_middle, adapter.embed(batch.right_padded_ids, positions)))
        * blocks
        / (adapter.n_layers - first)
    )


def memory(name: str) -> Rows:
    """Time and peak memory of a sweep of 110-token prompts, each size in a fresh process."""
    code = f"import sys; from {__name__} import _measure_memory; _measure_memory(sys.argv[1], int(sys.argv[2]))"
    measured = {count: [float(part) for part in python("-c", code, name, count).split()] for count in (100, 1000)}
    for count, (taken, peak) in measured.items():
        ratios = {"time ratio": taken / measured[100][0], "memory ratio": peak / measured[100][1]}
        yield {"examples": count, "seconds": taken, "peak MiB": peak / 2**20, **ratios}


def _measure_memory(name: str, examples: int) -> None:
    model = load_model(name)
    taken = seconds(partial(sweep_heads, model, random_prompts(model, "110 tokens", examples)))
    print(taken, peak_bytes())


def tense(name: str) -> Rows:
    """The whole default `lnf-lens tense` command, against a hook loop for its ablation heatmap alone."""
    with tempfile.TemporaryDirectory() as folder:
        study = seconds(partial(python, "-m", "lnf_lens.cli", "tense", "--model", name, "--out", folder))
    model = load_model(name)
    loop = hook_loop(model, tense_prompts(model))
    yield {"study seconds": study, "loop seconds": loop, "speed-up": loop / study}
