"""Greedy decoding on the fast path: a shared header runs once, and prompts of any lengths go on together."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.clean import run_block
from lnf_lens.engine.layout import Layout
from lnf_lens.engine.logits import Unembedded
from lnf_lens.engine.tree import TokenTree
from lnf_lens.engine.write_hooks import by_hook_name
from lnf_lens.engine.writes import EVERY_SLOT, Owned, Variant, apply_writes


def decode(count: int, stop: int | None, batch: BatchRun) -> dict[str, Tensor]:
    """Each prompt's next `count` tokens, under the batch's standing writes. After `stop`, a row repeats it."""
    decoder, prompts = _Decoder(batch), batch.prompts
    tokens = prompts.right_padded_ids.gather(1, prompts.lengths[:, None] - 1)
    chosen, stopped = [], torch.zeros_like(tokens, dtype=torch.bool)
    for _ in range(count):
        if not stopped.all():
            tokens = torch.where(stopped, tokens, decoder.next_tokens(tokens))
            stopped = stopped if stop is None else tokens == stop
        chosen.append(tokens)
    return {"tokens": torch.cat(chosen, dim=1)}


class _Decoder:
    """The clean pass has the keys and values before each prompt's last token, and this keeps those from there on."""

    def __init__(self, batch: BatchRun) -> None:
        assert batch.passes is not None
        self._adapter, self._prompts = batch.adapter, batch.prompts
        self._writes = by_hook_name(batch.adapter, batch.standing)
        self._clean = batch.passes.of(TokenTree.of(batch.prompts, batch.targets), batch.header_length, batch.standing)
        self._clean.run_to(batch.adapter.n_layers - 1)
        self._clean_keys = batch.prompts.width - 1
        self._next_position = batch.prompts.lengths[:, None] - 1
        self._key_positions = torch.arange(self._clean_keys).expand(len(batch.prompts), -1)
        self._visible = self._key_positions < self._next_position
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def next_tokens(self, tokens: Int[Tensor, "example 1"]) -> Int[Tensor, "example 1"]:
        adapter, position = self._adapter, self._next_position
        self._next_position = position + 1
        self._key_positions = torch.cat([self._key_positions, position], dim=1)
        self._visible = torch.cat([self._visible, torch.ones_like(position, dtype=torch.bool)], dim=1)
        layout = Layout(self._prompts, position, self._key_positions)
        key_positions, visible = self._key_positions.to(adapter.device), self._visible[:, None].to(adapter.device)

        def edit(writes: Variant, activation: Tensor, hook: Any) -> Tensor:
            return apply_writes(activation, layout, [Owned(EVERY_SLOT, writes)])

        resid = adapter.embed(tokens, position)
        with adapter.hooked((name, partial(edit, writes)) for name, writes in self._writes.items()):
            for layer in range(adapter.n_layers):
                resid = run_block(adapter, layer, resid, key_positions, visible, partial(self._extend, layer))
        logits = Unembedded.of(adapter, resid[:, None])
        return logits.whole(logits.vectors[:, 0, 0]).argmax(1, keepdim=True).cpu()

    def _extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self._kept:
            old_keys, old_values = self._kept[layer]
            keys, values = torch.cat([old_keys, keys], dim=2), torch.cat([old_values, values], dim=2)
        self._kept[layer] = keys, values
        return self._clean.extender(layer, self._clean_keys)(keys, values)
