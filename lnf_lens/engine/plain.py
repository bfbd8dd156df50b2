"""The reference path: one ordinary hooked forward pass for each variant."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.layout import Layout, Readings, read
from lnf_lens.engine.logits import Logits, at_least_float32, wide_logits
from lnf_lens.engine.sites import Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.engine.write_hooks import WriteHooks
from lnf_lens.engine.writes import Variant, check_fired
from lnf_lens.models.adapter import Adapter, Hook
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts


class PlainRun:
    """One batch on the plain path. The `standing` writes act in every pass."""

    variants_at_once = 1

    def __init__(self, adapter: Adapter, prompts: Prompts, targets: Targets, standing: Variant) -> None:
        self._adapter, self._prompts, self._targets, self._standing = adapter, prompts, targets, standing

    def _hooks(self, writes: Variant) -> list[Hook]:
        return WriteHooks(self._adapter, self._prompts, [*self._standing, *writes]).hooks()

    def logits(self, variants: Sequence[Variant], own_hooks: Sequence[Hook] = ()) -> Logits:
        by_variant = []
        for writes in variants:
            with self._adapter.hooked([*self._hooks(writes), *own_hooks]), wide_logits(self._adapter):
                by_variant.append(self._slot_logits())
        # A model on several devices sends its logits back to the first. The fast path's stay with the unembedding.
        device = self._adapter.unembedding()[0].device
        return Logits(at_least_float32(torch.stack(by_variant, dim=1).to(device)))

    def _slot_logits(self) -> Float[Tensor, "example slot vocab"]:
        """One pass for each branch of the answers' tree."""
        branches, branch_of_slot = self._targets.branches()
        by_branch = torch.stack([self._continued(fed) for fed in branches.unbind(1)], dim=1)
        examples = torch.arange(len(branches))[:, None]
        return by_branch[examples, branch_of_slot, self._targets.depth]

    def _continued(self, fed: Int[Tensor, "example token"]) -> Float[Tensor, "example token+1 vocab"]:
        """The logits at the prompt's last token, and at each token fed after it."""
        prompts, is_real = self._prompts, fed != NO_TOKEN
        tokens = torch.cat([prompts.tokens, fed.where(is_real, prompts.pad_id)], dim=1)
        return self._adapter.last_logits(tokens, torch.cat([prompts.mask, is_real], dim=1), 1 + fed.shape[1])

    def read(self, taps: Sequence[Tap], variants: Sequence[Variant]) -> dict[Tap, Tensor]:
        """Each tap as [example, variant, token, ...]."""
        passes = [self._read_once(taps, writes) for writes in variants]
        return {tap: torch.stack([seen[tap] for seen in passes], dim=1) for tap in taps}

    def _read_once(self, taps: Sequence[Tap], writes: Variant) -> Readings:
        adapter, prompts = self._adapter, self._prompts
        tokens = torch.arange(prompts.tokens.shape[1]) - prompts.padding[:, None]
        names = {tap: tap.site.hook_name(adapter, tap.layer) for tap in taps}
        seen: Readings = {}

        def record(tap: Tap, activation: Tensor, hook: Any) -> None:
            seen[tap] = read(activation, tap, Layout(prompts, tokens, tokens))

        readers = [(name, partial(record, tap)) for tap, name in names.items()]
        with adapter.hooked([*self._hooks(writes), *readers]):
            adapter.last_logits(prompts.tokens, prompts.mask, 1)
        check_fired(names.values(), [names[tap] for tap in seen])
        return seen
