"""How close each call comes to the machine's arithmetic limit, and what the engine's options add to a sweep."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import lnf_lens as ll
from lnf_lens.benchmarks.sweep import block_weights, matmul_rate, random_prompts
from lnf_lens.benchmarks.timing import Rows, seconds
from lnf_lens.interventions.generate import continuations
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts

_NEW_TOKENS = 12


def _cases(model: Model) -> dict[str, tuple[Callable[[], object], float]]:
    """Each call, and how many times the method must pass a token through a block."""
    layers, heads = model.cfg.n_layers, model.cfg.n_heads
    many, mixed = random_prompts(model, "16 tokens"), random_prompts(model, "8 to 110 tokens")
    few, some, headed = many.take(range(8)), many.take(range(40)), random_prompts(model, "110 tokens, 95 shared", 40)
    one_a_layer, receiver = layers * (layers + 1) / 2, (2 * layers // 3, 0)

    def clean(prompts: Prompts) -> int:
        return int(prompts.lengths.sum()) * (layers - 1)

    def heads_of(prompts: Prompts) -> tuple[Callable[[], object], float]:
        return partial(ll.sweep_heads, model, prompts), clean(prompts) + len(prompts) * heads * one_a_layer

    two = many.take(range(2))
    tokens_onward = int((two.lengths * (two.lengths + 1) // 2).sum())
    paths = receiver[0] * (heads + 1) * (layers - receiver[0])
    unembedding = adapt(model).unembedding()[0].numel() / block_weights(model)
    return {
        "sweep_heads, 100 prompts of 16 tokens": heads_of(many),
        "sweep_heads, 8 prompts": heads_of(few),
        "sweep_heads, 8 to 110 tokens": heads_of(mixed),
        "position=each, 2 prompts": (
            partial(ll.sweep_layers, model, two, "mlp", "zero", position="each"),
            clean(two) + tokens_onward * one_a_layer,
        ),
        "sweep_layers, 40 prompts": (partial(ll.sweep_layers, model, some), 2 * clean(some) + len(some) * one_a_layer),
        "sweep_paths, 8 prompts": (partial(ll.sweep_paths, model, few, receiver), 2 * clean(few) + len(few) * paths),
        "intervene, 40 prompts": (
            partial(ll.intervene, model, some, ll.hooks.zero(model, some, [(0, 0)])),
            clean(some) + len(some) * layers,
        ),
        "generation, 40 prompts after a header": (
            partial(continuations, model, headed, _NEW_TOKENS),
            clean(headed) - 95 * (len(headed) - 1) * (layers - 1) + len(headed) * _NEW_TOKENS * (layers + unembedding),
        ),
    }


def shares(name: str) -> Rows:
    """The multiplications by weights that each call needs, against the rate of one large matrix product."""
    model = ll.load_model(name)
    rate, weights = matmul_rate(), block_weights(model)
    for call, (work, block_tokens) in _cases(model).items():
        taken = seconds(work)
        yield {"call": call, "seconds": taken, "share of the limit": block_tokens * weights / rate / taken}


def _entropy(logits: Tensor, clean_logits: Tensor, example: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def options(name: str) -> Rows:
    """A sweep of all heads on 16 prompts of 16 tokens, against the same sweep under logprob. The better of two."""
    model = ll.load_model(name)
    prompts = random_prompts(model, "16 tokens", 16)
    kept = [(layer, 0) for layer in range(model.cfg.n_layers)]
    cases: dict[str, dict[str, Any]] = {
        "logprob": {"metric": "logprob"},
        "kl": {"metric": "kl"},
        "prob_diff": {"metric": "prob_diff"},
        "a user's entropy": {"metric": _entropy},
        "given keep_only": {"metric": "logprob", "given": ll.hooks.keep_only(model, prompts, kept)},
    }
    sweeps = {case: partial(ll.sweep_heads, model, prompts, **own) for case, own in cases.items()}
    # In turns, since a shared machine's speed drifts.
    turns = [{case: seconds(sweep) for case, sweep in sweeps.items()} for _ in range(2)]
    best = {case: min(turn[case] for turn in turns) for case in cases}
    for case, taken in best.items():
        yield {"sweep": case, "seconds": taken, "times logprob's": taken / best["logprob"]}


def subspace(name: str) -> Rows:
    """20 steps of `fit_subspace` on 40 few-shot prompts, against the same steps in whole forward passes."""
    model = ll.load_model(name)
    prompts = ll.tense_prompts(model, examples=40, same_length=True)
    for position in ("source", "last"):
        fit = partial(ll.fit_subspace, model, prompts, model.cfg.n_layers // 2, position, steps=20)
        ours, whole = seconds(fit), seconds(partial(fit, fast=False))
        yield {"position": position, "seconds": ours, "whole passes": whole, "speed-up": whole / ours}
