"""From the final norm's output to what the metrics need of the logits, in float32 or wider whatever the model's dtype.

A logit of 100 has steps of 0.5 in bfloat16, which is more than most effects.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.metrics import Readout, Targets, at_least_float32
from lnf_lens.models.adapter import Adapter

_VOCABULARY_BLOCK = 2048


def _logit_blocks(adapter: Adapter, hidden: Float[Tensor, "*row d_model"]) -> Iterator[Float[Tensor, "*row block"]]:
    """The logits before any cap, a block of the vocabulary at a time, so that the weights are never widened whole."""
    weight, bias = adapter.unembedding()
    hidden = at_least_float32(hidden).to(weight.device)
    for weights, biases in zip(weight.split(_VOCABULARY_BLOCK), bias.split(_VOCABULARY_BLOCK), strict=True):
        yield torch.nn.functional.linear(hidden, at_least_float32(weights), at_least_float32(biases))


@contextmanager
def wide_logits(adapter: Adapter) -> Iterator[None]:
    """Inside, the model's ordinary forward pass unembeds as `read_out` does. Users' hooks still act."""
    if adapter.dtype.itemsize >= 4:
        yield
        return
    inputs: list[Tensor] = []

    def keep_input(module: object, arguments: object, hidden: Tensor) -> None:
        inputs.append(hidden)

    def replace_output(module: object, arguments: object, logits: Tensor) -> Tensor:
        return torch.cat(list(_logit_blocks(adapter, inputs.pop())), dim=-1)

    with (
        adapter.hook_point("unembed.hook_in").register_forward_hook(keep_input),
        adapter.hook_point("unembed.hook_out").register_forward_hook(replace_output, prepend=True),
    ):
        yield


def read_out(adapter: Adapter, resid: Float[Tensor, "example variant slot d_model"], targets: Targets) -> Readout:
    """Two columns of the logits everywhere, and the whole vocabulary, a block at a time, only where it is needed."""
    weight, bias = adapter.unembedding()
    hidden = adapter.final_norm(resid.flatten(1, 2)).view_as(resid).to(weight.device)

    def capped(logits: Tensor) -> Tensor:
        return adapter.soft_cap * torch.tanh(logits / adapter.soft_cap) if adapter.soft_cap else logits

    answer, foil = (
        capped(torch.einsum("evsd,esd->evs", *map(at_least_float32, (hidden, weight[ids]))) + bias[ids][:, None])
        for ids in (targets.answer, targets.foil)
    )
    log_normaliser, top = torch.zeros_like(answer), torch.zeros_like(answer, dtype=torch.long)
    needed = targets.needs_vocabulary[:, None].expand_as(answer)
    if needed.any():
        totals, peaks = [], []
        for logits in map(capped, _logit_blocks(adapter, hidden[needed])):
            if targets.needs_top:
                peaks.append(logits.max(1))
            peak = logits.amax(1)
            totals.append(logits.sub_(peak[:, None]).exp_().sum(1).log_() + peak)
        log_normaliser[needed] = torch.stack(totals).logsumexp(0)
        if peaks:
            values, columns = (torch.stack(parts) for parts in zip(*peaks, strict=True))
            best = values.argmax(0)
            top[needed] = best * _VOCABULARY_BLOCK + columns.gather(0, best[None])[0]
    return Readout(answer, foil, log_normaliser, top)
