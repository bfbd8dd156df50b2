"""The model's own rounding, and whether the fast path agrees with the plain one to within that."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lnf_lens.engine.baselines import Baseline
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.edits import Edit, Transform, Variants
from lnf_lens.engine.logits import Logits
from lnf_lens.engine.readout import CleanLogits
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.models.rounding import NOISE_MULTIPLE, nudge

_CHECKED_VARIANTS = 4
# Disagreement that rounding explains in any model, as a share of the metric, by bytes per number.
_ROUNDING = {8: 1e-9, 4: 2e-4, 2: 0.05}

NUDGE = Transform(Tap(RESID, 0, "last"), None, nudge)


@dataclass(frozen=True)
class SelfCheck:
    """The same few examples, with one metric, on both paths."""

    fast: BatchRun
    plain: BatchRun
    prepared: dict[Baseline, Baseline]

    def disagreement(self, variants: Variants) -> float | None:
        """The largest gap on a no-op and a few of the variants, if rounding doesn't explain it."""
        adapter, chosen = self.fast.adapter, [[], *_spread(variants)]
        plain = self._scores(self.plain, chosen)
        gap = float((self._scores(self.fast, chosen) - plain).abs().max())
        if gap <= _ROUNDING[adapter.dtype.itemsize] * max(1, float(plain.abs().max())):
            return None
        with adapter.hooked([(RESID.hook_name(adapter, 0), nudge)]):
            noise = float((self._scores(self.plain, chosen) - plain).abs().max())
        return None if gap <= NOISE_MULTIPLE * noise else gap

    def _scores(self, run: BatchRun, variants: Variants) -> Tensor:
        # A fault in our kernels would go unseen if the reference ran on them too.
        with run.adapter.inference(kernels=run is self.fast):
            writes, step = run.resolve(variants, self.prepared), run.path.variants_at_once
            parts = [run.path.logits(writes[start : start + step]) for start in range(0, len(writes), step)]
            logits = Logits.joined(parts)
            (scores,) = run.metrics_of(logits, CleanLogits(logits)).values()
        return scores


def kind_of(variant: Sequence[Edit]) -> Hashable:
    label = variant[0].label()
    return label.get("mode"), label.get("component")


def _spread(variants: Variants) -> list[Sequence[Edit]]:
    """One variant from the middle of each kind. The first kind gives its first, which passes through most layers."""
    kinds: dict[Hashable, list[Sequence[Edit]]] = {}
    for variant in filter(None, variants):
        kinds.setdefault(kind_of(variant), []).append(variant)
    chosen = [alike[len(alike) // 2] for alike in kinds.values()]
    return [alike[0] for alike in list(kinds.values())[:1]] + chosen[1:_CHECKED_VARIANTS]
