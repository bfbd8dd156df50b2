"""The reference path: one ordinary hooked forward pass for each variant."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.metrics import Readout, Targets, at_least_float32
from lnf_lens.engine.readout import wide_logits
from lnf_lens.engine.recipe import Recipe
from lnf_lens.engine.writes import Layout, Tap, Variant, check_fired, read
from lnf_lens.models.adapter import Adapter, Hook
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts


class PlainRun:
    def __init__(self, adapter: Adapter, prompts: Prompts) -> None:
        self.adapter, self.prompts = adapter, prompts

    def score(self, variants: Sequence[Variant], targets: Targets) -> dict[str, Float[Tensor, "example variant"]]:
        return self.score_hooks([Recipe(self.adapter, self.prompts, writes).hooks() for writes in variants], targets)

    def score_hooks(
        self, hook_lists: Sequence[Sequence[Hook]], targets: Targets
    ) -> dict[str, Float[Tensor, "example variant"]]:
        readouts = []
        for hooks in hook_lists:
            with self.adapter.hooked(hooks), wide_logits(self.adapter):
                logits = at_least_float32(self._slot_logits(targets))
            chosen = (
                logits.gather(2, ids.clamp(min=0)[..., None].to(logits.device))[..., 0]
                for ids in (targets.answer, targets.foil)
            )
            readouts.append((*chosen, logits.logsumexp(2), logits.argmax(2)))
        return targets.score(Readout(*(torch.stack(parts, dim=1) for parts in zip(*readouts, strict=True))))

    def _slot_logits(self, targets: Targets) -> Float[Tensor, "example slot vocab"]:
        prompts = self.prompts
        logits = self._continued(prompts.answers)
        slot = torch.arange(targets.answer.shape[1]).expand_as(targets.answer)
        if (targets.foil[:, 1:] != NO_TOKEN).any():
            assert prompts.foils is not None
            answer_length = (prompts.answers != NO_TOKEN).sum(1, keepdim=True)
            slot = torch.where(slot < answer_length, slot, slot - answer_length + 1 + logits.shape[1])
            logits = torch.cat([logits, self._continued(prompts.foils)], dim=1)
        return logits[torch.arange(len(prompts))[:, None], slot.clamp(max=logits.shape[1] - 1)]

    def _continued(self, ending: Int[Tensor, "example token"]) -> Float[Tensor, "example token vocab"]:
        """The logits that predict each token of `ending`."""
        fed = ending[:, 1:] != NO_TOKEN
        tokens = torch.cat([self.prompts.tokens, ending[:, :-1].where(fed, self.prompts.pad_id)], dim=1)
        return self.adapter.last_logits(tokens, torch.cat([self.prompts.mask, fed], dim=1), ending.shape[1])

    def read(self, taps: Sequence[Tap], variants: Sequence[Variant] = ([],)) -> dict[Tap, Tensor]:
        """Each tap as [example, variant, token, ...]."""
        prompts, adapter = self.prompts, self.adapter
        names = {tap: adapter.hook_name(tap.site, tap.layer) for tap in taps}
        passes: list[dict[Tap, Tensor]] = []

        def record(tap: Tap, activation: Tensor, hook: Any) -> None:
            layout = Layout.shifted(prompts.padding)
            passes[-1][tap] = read(activation, tap.site, prompts.marks(tap.position), layout)

        readers = [(name, partial(record, tap)) for tap, name in names.items()]
        for writes in variants:
            passes.append({})
            with adapter.hooked([*Recipe(adapter, prompts, writes).hooks(), *readers]):
                adapter.last_logits(prompts.tokens, prompts.mask, 1)
            for tap in taps:
                check_fired([names[tap]], [names[tap]] if tap in passes[-1] else [])
        return {tap: torch.stack([seen[tap] for seen in passes], dim=1) for tap in taps}
