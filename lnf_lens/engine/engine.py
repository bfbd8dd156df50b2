"""Measures variants over prompts, batch by batch, on the fast path wherever it agrees with the plain one."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from lnf_lens import limits
from lnf_lens.digest import digest
from lnf_lens.engine.batches import Batch, plan_batches, prompt_codes
from lnf_lens.engine.clean import CleanPasses
from lnf_lens.engine.edits import Edit, Readings, resolve
from lnf_lens.engine.metrics import Targets, at_least_float32
from lnf_lens.engine.packed import PackedRun
from lnf_lens.engine.plain import PlainRun
from lnf_lens.engine.writes import Tap, Variant, aligned, span_weights
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays
from lnf_lens.models.adapter import Adapter, Model, adapt
from lnf_lens.prompts.prompts import FromEnd, Prompts

Variants = Sequence[Sequence[Edit]]
_CHECKED_VARIANTS = 4
# Disagreement that rounding explains in any model, as a share of the metric, by bytes per number.
_ROUNDING = {8: 1e-9, 4: 2e-4, 2: 0.05}


class BatchRun:
    """One batch on one path: packed if there are `passes`, and otherwise plain."""

    def __init__(self, adapter: Adapter, everyone: Prompts, batch: Batch, passes: CleanPasses | None) -> None:
        prompts, header_length = everyone.take(batch.rows), batch.header_length
        self.adapter, self.prompts, self.examples = adapter, prompts, torch.from_numpy(batch.rows)
        self._passes, self._header_length = passes, header_length
        self._run = PackedRun(adapter, prompts, passes, header_length) if passes else PlainRun(adapter, prompts)

    def clean(self, taps: Iterable[Tap]) -> Readings:
        taps = list(dict.fromkeys(taps))
        return {tap: values[:, 0] for tap, values in self._run.read(taps).items()} if taps else {}

    def under(self, tap: Tap, variants: Sequence[Variant]) -> Tensor:
        return self._run.read([tap], variants)[tap]

    def counterfactual(self, taps: Iterable[Tap]) -> Readings:
        taps = list(taps)
        if not taps:
            return {}
        other = self.prompts.paired()
        if (twins := self._twins({tap.position for tap in taps})) is not None:
            return {tap: values[twins] for tap, values in self.clean(taps).items()}
        shared = int((other.right_padded_ids == other.right_padded_ids[0]).all(0).cumprod(0).sum())
        header_length = min(self._header_length, shared, int(other.lengths.min()) - 1)
        return BatchRun(self.adapter, other, Batch(np.arange(len(other)), header_length), self._passes).clean(taps)

    def _twins(self, positions: set[Any]) -> Tensor | None:
        """For each example, the row of this batch that is its counterfactual, if every example has one."""
        own, other = prompt_codes(self.prompts)
        row_of = np.full(2 * len(own), -1)
        row_of[own] = np.arange(len(own))
        twins = torch.from_numpy(row_of[other])
        located = ((self.prompts.marks(name)[twins], self.prompts.paired().marks(name)) for name in positions)
        return twins if (twins >= 0).all() and all(torch.equal(*pair) for pair in located) else None

    def score(self, variants: Variants, metrics: tuple[str, ...], means: Readings) -> dict[str, Tensor]:
        return self._run.score(resolve(variants, self, means), Targets.of(self.prompts, metrics))


@dataclass(frozen=True)
class Measured:
    """`values[metric]` is [example, variant], with NaN where a prompt lacks the edited token.

    `rounding[metric]` is how far rounding alone moved each example's value.
    """

    clean: Arrays
    values: Arrays
    observed: Arrays
    plain_because: str | None
    rounding: Arrays


@dataclass(frozen=True)
class _Work:
    """All that a worker needs for any batch."""

    adapter: Adapter
    prompts: Prompts
    passes: CleanPasses | None
    task: Callable[[BatchRun], dict[str, Tensor]]

    def __call__(self, batch: Batch) -> Arrays:
        with self.adapter.inference():
            run = BatchRun(self.adapter, self.prompts, batch, self.passes)
            return {name: at_least_float32(values).cpu().numpy() for name, values in self.task(run).items()}


class Engine:
    def __init__(self, model: Model, prompts: Prompts, fast: bool = True, job: Job | None = None) -> None:
        if not isinstance(prompts, Prompts):
            raise LensError(f"expected Prompts, not a {type(prompts).__name__}; see Prompts.from_frame")
        self.adapter, self.prompts, self.job = adapt(model), prompts, job or Job()
        self.examples, self.fast = torch.arange(len(prompts)), fast
        _check_fit(self.adapter, prompts)
        if self.job.distributed:
            self.adapter.check_portable()
        self.plain_because = self.adapter.why_not_packed() if fast else "it was asked for"
        if self.adapter.has_own_hooks:
            self.plain_because = "the model has hooks attached, which expect its ordinary layout"

    @cached_property
    def _plan(self) -> list[Batch]:
        return plan_batches(self.adapter, self.prompts, self.plain_because is None)

    @contextmanager
    def running(self, kind: str, **settings: Any) -> Iterator[bool]:
        def identity() -> dict[str, Any]:
            return {**settings, **self.adapter.identity(), "data": self.prompts.fingerprint(), "fast": self.fast}

        with self.job.running(kind, identity) as whole_run:
            yield whole_run

    def _shards(self, label: str, task: Callable[[BatchRun], dict[str, Tensor]], key: Any) -> list[Arrays]:
        passes = None if self.plain_because else CleanPasses(self.adapter)
        work = _Work(self.adapter, replace(self.prompts, texts=None, columns=None), passes, task)
        if self.job.folder and key is not None:
            rows = digest(*(batch.rows for batch in self._plan))
            key = digest(key, rows, self.prompts.fingerprint(), self.adapter.describe(), passes is None)
        return self.job.map(label, work, self._plan, key)

    def per_example(self, label: str, task: Callable[[BatchRun], dict[str, Tensor]], key: Any = None) -> Arrays:
        """Run `task` on each batch, and put its [example, ...] results in the prompts' order."""
        shards = self._shards(label, task, key)
        order = np.concatenate([batch.rows for batch in self._plan]).argsort()
        return {name: np.concatenate([shard[name] for shard in shards])[order] for name in shards[0]}

    def clean(self, taps: Iterable[Tap]) -> Readings:
        """Each tap as [example, token, ...], for all the prompts."""
        taps = list(dict.fromkeys(taps))
        counts = [int(self.prompts.marks(tap.position).sum(1).max()) for tap in taps]
        task = partial(_readings, taps, counts, self.prompts.right_padded_ids.shape[1])
        arrays = self.per_example("reading", task, taps) if taps else {}
        return {tap: torch.from_numpy(arrays[str(number)]) for number, tap in enumerate(taps)}

    def counterfactual(self, taps: Iterable[Tap]) -> Readings:
        taps = list(taps)
        return Engine(self.adapter.model, self.prompts.paired()).clean(taps) if taps else {}

    def means(self, edits: Iterable[Edit]) -> Readings:
        """For each edit that needs it, the mean over every token that its position covers in any prompt."""
        taps = list(dict.fromkeys(edit.tap for edit in edits if edit.mode == "mean"))
        shards = self._shards("means", partial(_sums, taps), taps) if taps else []
        totals = {tap: sum(shard[str(number)] for shard in shards) for number, tap in enumerate(taps)}
        return {
            tap: torch.as_tensor(total)[None, None] / _real_tokens(self.prompts, tap).sum()
            for tap, total in totals.items()
        }

    def measure(
        self,
        variants: Variants,
        metrics: tuple[str, ...],
        observe: Callable[[BatchRun], dict[str, Tensor]] | None = None,
    ) -> Measured:
        """Each variant's joint effect. `observe` reads what else is wanted from the same clean pass."""
        check_range(
            "examples × variants × metrics", len(self.prompts) * len(variants) * len(metrics), 1, limits.EFFECTS
        )
        edits = [edit for variant in variants for edit in variant]
        for edit in dict.fromkeys(replace(edit, heads=None) for edit in edits):
            edit.check(self.adapter, self.prompts)
        self._check_against_plain(variants, metrics)
        task = partial(_score, [(), [NUDGE], *variants], metrics, self.means(edits), observe)
        # A function has no fingerprint.
        key = None if any(edit.change for edit in edits) else (repr(variants), metrics, observe is None)
        arrays = self.per_example("sweep", task, key)
        scores = {metric: arrays.pop(metric) for metric in metrics}
        check_finite(scores, self.adapter)
        clean = {metric: score[:, 0] for metric, score in scores.items()}
        rounding = {metric: np.abs(score[:, 1] - score[:, 0]) for metric, score in scores.items()}
        values = {metric: score[:, 2:] for metric, score in scores.items()}
        for column, variant in enumerate(variants):
            for position in {edit.position for edit in variant if isinstance(edit.position, FromEnd)}:
                for value in values.values():
                    value[~self.prompts.has(position).numpy(), column] = np.nan
        return Measured(clean, values, arrays, self.plain_because, rounding)

    def _check_against_plain(self, variants: Variants, metrics: tuple[str, ...]) -> None:
        """Compare a no-op and a few variants on two examples, and leave the fast path if they disagree."""
        if self.plain_because:
            return
        longest = int(self.prompts.lengths.argmax())
        batch = next(batch for batch in self._plan if longest in batch.rows)
        rows = list(dict.fromkeys([longest, int(batch.rows[0]), int(batch.rows[-1])]))[:2]
        chosen = [(), *_spread(variants)]
        metric = "logit_diff" if "logit_diff" in metrics else "logprob"

        def run(rows: list[int], passes: CleanPasses | None = None) -> BatchRun:
            return BatchRun(self.adapter, self.prompts, Batch(np.array(rows), batch.header_length), passes)

        def scores(run: BatchRun) -> Tensor:
            return run.score(chosen, (metric,), means)[metric]

        def own_noise() -> float:
            """How far the plain path moves when the embeddings change in their last bit, so that all rounds anew."""
            with self.adapter.hooked([(self.adapter.hook_name("resid_pre", 0), nudge)]):
                return float((scores(run(rows)) - plain).abs().max())

        with self.adapter.inference():
            # Any fixed vector serves as the mean here.
            taps = (edit.tap for variant in chosen for edit in variant if edit.mode == "mean")
            means = {tap: values[:1, -1:] / 2 for tap, values in run(rows[:1]).clean(taps).items()}
            plain = scores(run(rows))
            gaps = (scores(run(rows, CleanPasses(self.adapter))) - plain).abs()
            gap, rounding = float(gaps.max()), _ROUNDING[self.adapter.dtype.itemsize] * max(1, float(plain.abs().max()))
            if gap <= rounding:
                return
            noise = own_noise()
        if not gap <= 10 * noise:
            self.plain_because = f"the fast sweep differed from it by {gap:.2g} in this model"
            del self._plan
            warnings.warn(f"taking the plain path, because {self.plain_because}", stacklevel=2)


def nudge(resid: Tensor, example: object = None, hook: object = None) -> Tensor:
    """Changes the embedding in its last bit, so that all that follows rounds anew."""
    return resid * (1 + torch.finfo(resid.dtype).eps)


NUDGE = Edit("transform", "resid", 0, change=nudge)


def _spread(variants: Variants) -> list[Sequence[Edit]]:
    """An early variant, which passes through most layers, and one from the middle of each kind."""
    kinds: dict[Any, list[Sequence[Edit]]] = {}
    for variant in filter(None, variants):
        kinds.setdefault((variant[0].mode, variant[0].component), []).append(variant)
    return [variants[0], *(alike[len(alike) // 2] for alike in kinds.values())][: _CHECKED_VARIANTS + 1]


def check_finite(scores: Arrays, adapter: Adapter) -> None:
    for metric, values in scores.items():
        if not np.isfinite(values).all():
            advice = "; try a wider dtype" if adapter.dtype.itemsize < 4 else ""
            raise LensError(f"the model's {metric} is not finite in {adapter.dtype}{advice}")


def _check_fit(adapter: Adapter, prompts: Prompts) -> None:
    outputs = len(adapter.unembedding()[1])
    if int(prompts.lengths.max()) > adapter.n_ctx:
        raise LensError(f"a prompt has {int(prompts.lengths.max())} tokens; the model's context holds {adapter.n_ctx}")
    if int(prompts.right_padded_ids.max()) >= adapter.d_vocab:
        raise LensError("these prompts have tokens that the model lacks; were they made for another model?")
    if max(int(ids.max()) for ids in (prompts.answers, prompts.foils) if ids is not None) >= outputs:
        hint = "; LNF.from_model(model).to_model() gives it two" if outputs == 1 else ""
        raise LensError(f"an answer is beyond the model's {outputs} output logit(s){hint}")


def _readings(taps: list[Tap], counts: list[int], width: int, run: BatchRun) -> dict[str, Tensor]:
    """Every batch's readings in the same shape."""
    readings, shaped = run.clean(taps), {}
    for number, (tap, count) in enumerate(zip(taps, counts, strict=True)):
        values = aligned(readings[tap], count)
        padding = (0, width - values.shape[-1] if tap.site == "pattern" else 0)
        shaped[str(number)] = torch.nn.functional.pad(values, padding)
    return shaped


def _real_tokens(prompts: Prompts, tap: Tap) -> Bool[Tensor, "example token"]:
    return span_weights(prompts.marks(tap.position)) & prompts.has(tap.position)[:, None]


def _sums(taps: list[Tap], run: BatchRun) -> dict[str, Tensor]:
    readings = run.clean(taps)
    return {
        str(number): readings[tap][_real_tokens(run.prompts, tap)].double().sum(0) for number, tap in enumerate(taps)
    }


def _score(
    variants: Variants,
    metrics: tuple[str, ...],
    means: Readings,
    observe: Callable[[BatchRun], dict[str, Tensor]] | None,
    run: BatchRun,
) -> dict[str, Tensor]:
    return run.score(variants, metrics, means) | (observe(run) if observe else {})
