"""Measures variants over prompts, batch by batch, on the fast path wherever it agrees with the plain one."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lnf_lens import limits
from lnf_lens.digest import digest
from lnf_lens.engine.baselines import COUNTERFACTUAL, Baseline
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.batches import Batch, plan_batches
from lnf_lens.engine.clean import CleanPasses
from lnf_lens.engine.edits import Edit, Supplies, Variants, fetch, needs_by_baseline
from lnf_lens.engine.fingerprint import fingerprint
from lnf_lens.engine.layout import Readings, aligned
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.engine.metrics import NAMED, Metric
from lnf_lens.engine.pieces import Join, in_pieces, joined
from lnf_lens.engine.self_check import NUDGE, SelfCheck, kind_of
from lnf_lens.engine.sites import PATTERN, Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.engine.writes import Variant
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Adapter, Model
from lnf_lens.prompts.positions import FromEnd
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report.display import counted

Task = Callable[[BatchRun], dict[str, Tensor]]
_USERS_CODE = "it uses a function of your own, which cannot be fingerprinted"


@dataclass(frozen=True)
class Measured:
    """By metric's name. `values` are [example, variant], with NaN where a prompt lacks the edited token.

    `rounding` is how far rounding alone moved each example's value, and `counterfactual` its unedited value there.
    """

    metrics: Sequence[Metric]
    clean: Arrays
    values: Arrays
    rounding: Arrays
    plain_because: str | None
    counterfactual: Arrays | None = None
    observed: Arrays = field(default_factory=dict)

    def only(self, metrics: Sequence[Metric]) -> "Measured":
        return replace(self, metrics=metrics)


@dataclass(frozen=True)
class Runner:
    """All that a worker needs to run any batch."""

    adapter: Adapter
    prompts: Prompts
    given: Variant
    metrics: Sequence[Metric]
    passes: CleanPasses | None

    @property
    def feeds_tokens(self) -> bool:
        """Whether any answer or foil that is scored has several tokens."""
        endings = (ending for metric in self.metrics for ending in metric.endings)
        return bool(Targets.of(self.prompts, endings).is_fed.any())

    def run(self, batch: Batch) -> BatchRun:
        examples = torch.from_numpy(batch.rows)
        prompts, given = self.prompts.take(batch.rows), [write.take(examples) for write in self.given]
        return BatchRun(self.adapter, prompts, examples, given, self.metrics, self.passes, batch.header_length)

    def do(self, task: Task, join: Join, batch: Batch) -> Arrays:
        """`join` makes one result of several, where the batch has to run in pieces."""
        return joined(in_pieces(partial(self._do_piece, task), batch, self.adapter), join)

    def _do_piece(self, task: Task, batch: Batch) -> Arrays:
        with self.adapter.inference():
            return {name: at_least_float32(values).cpu().numpy() for name, values in task(self.run(batch)).items()}


class Engine:
    """A model and its prompts. Every run is under the `given` writes."""

    def __init__(
        self, model: Model, prompts: Prompts, fast: bool = True, job: Job | None = None, given: Variant | None = None
    ) -> None:
        if not isinstance(prompts, Prompts):
            raise LensError(f"expected Prompts, not a {type(prompts).__name__}; see Prompts.from_frame")
        self.adapter, self.prompts, self.fast = adapt(model), prompts, fast
        self.job, self.given = job or Job(), given or []
        # An engine that measures again and again checks each kind of variant once.
        self._checked_kinds: set[Hashable] = set()
        _check_fit(self.adapter, prompts)
        if self.job.distributed:
            self.adapter.check_portable()
        self.plain_because = self.adapter.why_not_packed() if fast else "it was asked for"
        if self.adapter.has_own_hooks:
            self.plain_because = "the model has hooks attached, which expect its ordinary layout"

    def on(self, prompts: Prompts) -> "Engine":
        """The same model, job and path, for other prompts."""
        engine = Engine(self.adapter.model, prompts, self.fast, self.job, self.given)
        engine.adapter, engine.plain_because = self.adapter, self.plain_because
        return engine

    @cached_property
    def plan(self) -> list[Batch]:
        return plan_batches(self.adapter, self.prompts, self.plain_because is None)

    def runner(self, metrics: Sequence[Metric] = ()) -> Runner:
        passes = None if self.plain_because else CleanPasses(self.adapter)
        return Runner(self.adapter, replace(self.prompts, texts=None, columns=None), self.given, metrics, passes)

    @contextmanager
    def running(self, kind: str, content: Any = None, **settings: Any) -> Iterator[bool]:
        """Hold the job for one run, which `settings` describe. `content` is its edits, metrics and the like."""
        if self.job.distributed and fingerprint(content, self.given) is None:
            raise LensError(f"this run can't go to workers, because {_USERS_CODE}; use one process")

        def identity() -> dict[str, Any]:
            edits = fingerprint(content, self.given)
            own = {"edits": edits} if edits else {"unrepeatable": _USERS_CODE}
            return {**settings, **own, **self.adapter.identity(), "data": self.prompts.fingerprint(), "fast": self.fast}

        with self.job.running(kind, identity) as whole_run:
            yield whole_run

    def _shards(self, label: str, task: Task, join: Join, key: Any, metrics: Sequence[Metric]) -> list[Arrays]:
        """`key` is all that `task` depends on. With None, nothing is saved."""
        runner = self.runner(metrics)
        content = fingerprint(key, metrics, self.given) if self.job.folder and key is not None else None
        if content is not None:
            rows = digest(*(batch.rows for batch in self.plan))
            content = digest(content, rows, self.prompts.fingerprint(), self.adapter.describe(), runner.passes is None)
        return self.job.map(label, partial(runner.do, task, join), self.plan, content)

    def per_example(self, label: str, task: Task, key: Any = None, metrics: Sequence[Metric] = ()) -> Arrays:
        """Run `task` on each batch, and put its [example, ...] results in the prompts' order."""
        shards = self._shards(label, task, np.concatenate, key, metrics)
        order = np.concatenate([batch.rows for batch in self.plan]).argsort()
        return {name: np.concatenate([shard.pop(name) for shard in shards])[order] for name in list(shards[0])}

    def total(self, label: str, task: Task, key: object, prompts: Prompts | None = None) -> dict[str, Tensor]:
        """The sum of `task` over the batches of these prompts, or of the other `prompts`."""
        if prompts is not None and any(write.change.per_example for write in self.given):
            raise LensError("the given recipe has values for each prompt, so reference prompts can't run under it")
        engine = self if prompts is None else self.on(prompts)
        totals: dict[str, Tensor] = {}
        # Without a folder or workers, each batch's sums are added at once, and never all held.
        if not self.job.folder and not self.job.distributed:
            task = partial(_add_into, totals, task)
        for shard in engine._shards(label, task, _summed, key, ()):
            _add_into(totals, lambda arrays: {name: torch.tensor(array) for name, array in arrays.items()}, shard)
        return totals

    def read(self, taps: Iterable[Tap]) -> Readings:
        """Each tap as [example, token, ...], for all the prompts."""
        taps = list(dict.fromkeys(taps))
        self._check_taps(taps)
        counts = [int(self.prompts.counts(tap.position).max()) for tap in taps]
        arrays = self.per_example("reading", partial(_readings, taps, counts, self.prompts.width), taps) if taps else {}
        return {tap: torch.from_numpy(arrays[str(number)]) for number, tap in enumerate(taps)}

    def read_counterfactual(self, taps: Sequence[Tap]) -> Readings:
        return self.on(self.prompts.paired()).read(taps)

    def _check_taps(self, taps: Iterable[Tap]) -> None:
        for tap in dict.fromkeys(taps):
            tap.site.hook_name(self.adapter, tap.layer)
            self.prompts.counts(tap.position)

    def _prepare(self, edits: Sequence[Edit]) -> dict[Baseline, Baseline]:
        """Check the edits, and do their baselines' work on all the prompts."""
        self._check_taps(tap for edit in edits for tap in edit.taps())
        needs = needs_by_baseline(edits)
        for baseline, taps in needs.items():
            for tap in taps:
                baseline.check(self.prompts, tap)
        return {baseline: baseline.prepared(self, taps) for baseline, taps in needs.items()}

    def resolve(self, edits: Sequence[Edit]) -> Variant:
        """The edits' writes for all the prompts, as a recipe holds them."""
        values = fetch(edits, self._prepare(edits), self)
        supplies = Supplies(self.adapter, self.prompts, torch.arange(len(self.prompts)), values)
        return [write for edit in edits for write in edit.writes(supplies)]

    def measure(
        self,
        variants: Variants,
        metrics: Sequence[Metric],
        observe: partial | None = None,
        with_counterfactual: bool = False,
        restoring: bool = False,
    ) -> Measured:
        """Each variant's joint effect. `observe` reads what else is wanted from the same clean pass.

        When `restoring`, the prompts and their counterfactuals have been swapped.
        """
        size = len(self.prompts) * max(1, len(variants)) * len(metrics)
        check_range("examples × variants × metrics", size, 1, limits.EFFECTS)
        prepared = self.check_paths(variants, metrics)
        # Where the counterfactual runs anyway, its metric comes almost free.
        with_counterfactual = with_counterfactual or restoring or COUNTERFACTUAL in prepared
        task = partial(_score, [[NUDGE], *variants], prepared, observe, with_counterfactual, restoring)
        key = (variants, observe and observe.args, with_counterfactual, restoring)
        arrays = self.per_example("sweep", task, key, metrics)

        scores = {metric.name: arrays.pop(f"metric {metric.name}") for metric in metrics}
        check_finite(scores, self.adapter)
        for metric in metrics:
            if metric.divergence and not restoring:
                scores[metric.name][:, 0] = 0
        values = {name: score[:, 2 : 2 + len(variants)] for name, score in scores.items()}
        for column, variant in enumerate(variants):
            for position in _positions_that_some_lack(variant):
                for value in values.values():
                    value[~self.prompts.has(position).numpy(), column] = np.nan
        return Measured(
            metrics,
            clean={name: score[:, 0] for name, score in scores.items()},
            values=values,
            rounding={name: np.abs(score[:, 1] - score[:, 0]) for name, score in scores.items()},
            plain_because=self.plain_because,
            counterfactual={name: score[:, -1] for name, score in scores.items()} if with_counterfactual else None,
            observed=arrays,
        )

    def check_paths(self, variants: Variants, metrics: Sequence[Metric]) -> dict[Baseline, Baseline]:
        """Choose the path for these variants, and give their baselines, prepared on that path."""
        edits = [edit for variant in variants for edit in variant]
        prepared = self._prepare(edits)
        return self._prepare(edits) if self._leaves_fast_path(variants, metrics, prepared) else prepared

    def _leaves_fast_path(
        self, variants: Variants, metrics: Sequence[Metric], prepared: dict[Baseline, Baseline]
    ) -> bool:
        """Compare the two paths on the longest prompt and another, and leave the fast one if they disagree."""
        kinds = {kind_of(variant) for variant in variants if variant}
        if self.plain_because or (kinds and kinds <= self._checked_kinds):
            return False
        self._checked_kinds |= kinds
        longest = int(self.prompts.lengths.argmax())
        batch = next(batch for batch in self.plan if longest in batch.rows)
        rows = list(dict.fromkeys([longest, int(batch.rows[0]), int(batch.rows[-1])]))[:2]
        # The default metric is in nats, as the tolerance is. Without answers, any token serves.
        has_contrast = self.prompts.foils is not None and any("foils" in metric.endings for metric in metrics)
        runner = self.runner([NAMED["logit_diff" if has_contrast else "logprob"]])
        if not self.prompts.has_answers:
            any_token = torch.zeros(len(self.prompts), 1, dtype=torch.long)
            runner = replace(runner, prompts=replace(runner.prompts, answers=any_token))

        def disagreement(few: Batch) -> float | None:
            return SelfCheck(runner.run(few), replace(runner, passes=None).run(few), prepared).disagreement(variants)

        gaps = in_pieces(disagreement, batch._replace(rows=np.array(rows)), self.adapter)
        gap = next((gap for gap in gaps if gap is not None), None)
        if gap is None:
            return False
        self.plain_because = f"the fast sweep differed from it by {gap:.2g} in this model"
        del self.plan
        warnings.warn(f"taking the plain path, because {self.plain_because}", stacklevel=2)
        return True


def check_finite(scores: Arrays, adapter: Adapter) -> None:
    for metric, values in scores.items():
        if not np.isfinite(values).all():
            advice = "; try a wider dtype" if adapter.dtype.itemsize < 4 else ""
            raise LensError(f"the model's {metric} is not finite in {adapter.dtype}{advice}")


def _check_fit(adapter: Adapter, prompts: Prompts) -> None:
    outputs = len(adapter.unembedding()[1])
    if prompts.width > adapter.n_ctx:
        raise LensError(f"a prompt has {prompts.width} tokens; the model's context holds {adapter.n_ctx}")
    if prompts.largest_token >= adapter.d_vocab:
        raise LensError("these prompts have tokens that the model lacks; were they made for another model?")
    if any((ids >= outputs).any() for ids in (prompts.answers, prompts.foils) if ids is not None):
        hint = "; LNF.from_model(model).to_model() gives it two" if outputs == 1 else ""
        raise LensError(f"an answer is beyond the model's {counted(outputs, 'output logit')}{hint}")


def _positions_that_some_lack(variant: Sequence[Edit]) -> set[FromEnd]:
    return {tap.position for edit in variant for tap in edit.taps() if isinstance(tap.position, FromEnd)}


def _summed(pieces: list[np.ndarray]) -> np.ndarray:
    return np.stack(pieces).sum(0)


def _add_into(totals: dict[str, Tensor], task: Callable[[Any], dict[str, Tensor]], batch: Any) -> dict[str, Tensor]:
    # All or none, since a piece that runs out of memory is run again.
    totals |= {name: totals.get(name, 0) + values for name, values in task(batch).items()}
    return {}


def _readings(taps: list[Tap], counts: list[int], width: int, batch: BatchRun) -> dict[str, Tensor]:
    """Every batch's readings in the same shape."""
    readings, shaped = batch.read(taps), {}
    for number, (tap, count) in enumerate(zip(taps, counts, strict=True)):
        values = aligned(readings[tap], count)
        missing_keys = width - values.shape[-1] if tap.site == PATTERN else 0
        shaped[str(number)] = torch.nn.functional.pad(values, (0, missing_keys))
    return shaped


def _score(
    variants: Variants,
    prepared: dict[Baseline, Baseline],
    observe: Task | None,
    with_counterfactual: bool,
    restoring: bool,
    batch: BatchRun,
) -> dict[str, Tensor]:
    """A variant at a token that no prompt of this batch has is not run, and takes the unedited run's column."""
    longest = batch.prompts.width
    is_run = [all(position.tokens <= longest for position in _positions_that_some_lack(each)) for each in variants]
    present = [variant for variant, run in zip(variants, is_run, strict=True) if run]
    scores = batch.score(batch.resolve(present, prepared), with_counterfactual, restoring)
    columns = [0, *(np.cumsum(is_run) * is_run).tolist(), *([-1] if with_counterfactual else [])]
    results = {f"metric {name}": values.cpu()[:, columns] for name, values in scores.items()}
    return results | (observe(batch) if observe else {})
