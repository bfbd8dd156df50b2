"""One batch of prompts on one path: its activations, its counterfactual's, and its metrics under any edits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.engine.baselines import Baseline
from lnf_lens.engine.clean import CleanPasses
from lnf_lens.engine.edits import Supplies, Variants, fetch
from lnf_lens.engine.layout import Layout, Readings, span_tokens
from lnf_lens.engine.logits import Logits
from lnf_lens.engine.metrics import Metric
from lnf_lens.engine.noise import noise_writes
from lnf_lens.engine.packed import PackedRun
from lnf_lens.engine.plain import PlainRun
from lnf_lens.engine.readout import CleanLogits, Readout
from lnf_lens.engine.sites import Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.engine.writes import EVERY_SLOT, Owned, Variant, apply_writes
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts


@dataclass(frozen=True, eq=False)
class BatchRun:
    """Packed if there are `passes`, and otherwise plain. Every run is under the `given` writes.

    `examples` are the rows' numbers among all the prompts.
    """

    adapter: Adapter
    prompts: Prompts
    examples: Int[Tensor, " example"]
    given: Variant
    metrics: Sequence[Metric]
    passes: CleanPasses | None
    header_length: int

    @cached_property
    def targets(self) -> Targets:
        return Targets.of(self.prompts, (ending for metric in self.metrics for ending in metric.endings))

    @cached_property
    def standing(self) -> Variant:
        return [*noise_writes(self.adapter, self.prompts), *self.given]

    @cached_property
    def path(self) -> PackedRun | PlainRun:
        if self.passes is None:
            return PlainRun(self.adapter, self.prompts, self.targets, self.standing)
        return PackedRun(self.adapter, self.prompts, self.targets, self.standing, self.passes, self.header_length)

    def read(self, taps: Sequence[Tap]) -> Readings:
        return {tap: values[:, 0] for tap, values in self.read_under(taps, [[]]).items()}

    def read_under(self, taps: Sequence[Tap], variants: Sequence[Variant]) -> dict[Tap, Tensor]:
        """Each tap as [example, variant, token, ...]."""
        return self.path.read(list(dict.fromkeys(taps)), variants) if taps else {}

    def under_standing(self, tap: Tap, reading: Tensor) -> Tensor:
        """An activation that was computed outside a run, after the standing writes that it would have met inside."""
        writes = [write for write in self.standing if write.tap[:2] == tap[:2]]
        if not writes:
            return reading
        tokens = span_tokens(self.prompts.marks(tap.position))
        return apply_writes(reading, Layout(self.prompts, tokens, tokens), [Owned(EVERY_SLOT, writes)])

    def standing_inside(self, tap: Tap) -> AbstractContextManager[None]:
        """`under_standing`, for an activation inside a module that is called outside a run."""
        if all(write.tap[:2] != tap[:2] for write in self.standing):
            return self.adapter.hooked([])
        name = tap.site.hook_name(self.adapter, tap.layer)
        return self.adapter.hooked([(name, lambda activation, hook: self.under_standing(tap, activation))])

    @cached_property
    def counterfactual(self) -> "BatchRun":
        other = self.prompts.paired()
        ids = other.right_padded_ids
        shared_tokens = int((ids == ids[0]).all(0).cumprod(0).sum())
        header_length = min(self.header_length, shared_tokens, int(other.lengths.min()) - 1)
        return BatchRun(self.adapter, other, self.examples, self.given, self.metrics, self.passes, header_length)

    @cached_property
    def _twins(self) -> Int[Tensor, " example"] | None:
        """For each example, the row of this batch that is its counterfactual, if every example has one."""
        if self.standing or self.counterfactual.standing:
            return None
        row_of = {key: row for row, key in enumerate(self.prompts.keys)}
        twins = torch.tensor([row_of.get(key, -1) for key in self.prompts.paired().keys])
        return twins if (twins >= 0).all() else None

    def _twins_agree_at(self, position: Position) -> bool:
        return torch.equal(self.prompts.marks(position)[self._twins], self.prompts.paired().marks(position))

    def read_counterfactual(self, taps: Sequence[Tap]) -> Readings:
        if self._twins is not None and all(map(self._twins_agree_at, {tap.position for tap in taps})):
            return {tap: values[self._twins] for tap, values in self.read(taps).items()}
        return self.counterfactual.read(taps)

    def _counterfactual_logits(self, own: Logits) -> Logits:
        """`own` starts with the unedited run."""
        twins, ours, theirs = self._twins, self.targets, self.counterfactual.targets
        if (
            twins is not None
            and torch.equal(ours.fed[twins], theirs.fed)
            and torch.equal(ours.depth[twins], theirs.depth)
        ):
            return own.part(twins, slice(1))
        return self.counterfactual.path.logits([[]])

    def resolve(self, variants: Variants, prepared: dict[Baseline, Baseline]) -> list[Variant]:
        """Each variant's writes."""
        edits = [edit for variant in variants for edit in variant]
        supplies = Supplies(self.adapter, self.prompts, self.examples, fetch(edits, prepared, self))
        writes = [[write for edit in variant for write in edit.writes(supplies)] for variant in variants]
        for kind in dict.fromkeys(type(edit) for edit in edits):
            kind.finish(variants, writes, supplies, self)
        return writes

    def score(
        self, variants: Sequence[Variant], with_counterfactual: bool = False, restoring: bool = False
    ) -> dict[str, Tensor]:
        """Each metric as [example, column]: the unedited run, each variant, and perhaps the counterfactual.

        When `restoring`, the prompts and counterfactuals have been swapped, so the clean logits are the latter's.
        """
        everything, step = [[], *variants], self.path.variants_at_once
        first = self.path.logits(everything[:step])
        other = self._counterfactual_logits(first) if with_counterfactual or restoring else first
        clean = CleanLogits(other if restoring else first)
        columns = [self.metrics_of(first, clean)]
        for start in range(step, len(everything), step):
            columns.append(self.metrics_of(self.path.logits(everything[start : start + step]), clean))
        if with_counterfactual:
            columns.append(self.counterfactual.metrics_of(other, clean))
        return {name: torch.cat([scores[name] for scores in columns], dim=1) for name in columns[0]}

    def metrics_of(self, logits: Logits, clean: CleanLogits) -> dict[str, Tensor]:
        readout = Readout(logits, self.targets, clean, self.examples)
        return {metric.name: metric.score(readout) for metric in self.metrics}
