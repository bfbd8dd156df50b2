"""A model and its pairs of prompts, checked and cut into batches, as all of the circuit code uses them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.circuits.graph import Graph
from lnf_lens.circuits.places import ANSWER, place_names
from lnf_lens.circuits.suffix import Suffix, first_differences
from lnf_lens.digest import digest
from lnf_lens.engine.additive import check_additive
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.batches import Batch, header_groups
from lnf_lens.engine.clean import CleanPasses
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.fingerprint import fingerprint
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.engine.metrics import Metric
from lnf_lens.engine.pieces import WAY_OUT, in_pieces, joined, release_memory, room
from lnf_lens.engine.self_check import NUDGE
from lnf_lens.engine.targets import Targets
from lnf_lens.errors import LensError, check_range
from lnf_lens.interventions.measure import independent_units
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays
from lnf_lens.models.adapter import Adapter, Model
from lnf_lens.models.devices import OutOfMemory, memory_for
from lnf_lens.models.rounding import NOISE_MULTIPLE
from lnf_lens.prompts.prompts import Prompts

Rows = Int[np.ndarray, " _row"]
_ROWS_AT_ONCE = 2048
_FLOAT_BYTES = 4
_LEAST_BUDGET = 2**30
_MOST_BUDGET = 2**32
# A token before the first difference keeps only a key and a value, about this share of what a token that runs keeps.
_PREFIX_SHARE = 1 / 16
# More rows make no matrix product faster, unless the model is tiny.
_ENOUGH_NUMBERS = 2**20
# The mean log-probability may differ from the plain path's by this much, or by a multiple of its rounding.
_TOLERANCE = 1e-4


class RowsLeftOut(Warning):
    """Some prompts and their counterfactuals differ in length."""


@dataclass(frozen=True)
class Worker:
    """All that a worker needs to run any batch. `positions` are those that name the graph's places.

    Where memory is short, the worker `is_frugal`: it holds one run of a batch at a time.
    """

    adapter: Adapter
    prompts: Prompts
    metric: Metric
    graph: Graph
    positions: tuple[str, ...] | None
    passes: CleanPasses
    is_frugal: bool = False

    def runs_at_once(self, suffix: Suffix) -> int:
        return 1 if self.is_frugal else max(1, rows_at_once(self.adapter) // suffix.rows)

    def suffix(self, batch: Batch) -> Suffix:
        prompts, examples = self.prompts.take(batch.rows), torch.from_numpy(batch.rows)
        return Suffix(self.adapter, prompts, examples, [self.metric], self.passes, batch.header_length)

    def places(self, suffix: Suffix) -> Int[Tensor, " row"]:
        """Each row's place. One that the graph lacks gets the number after its last."""
        if self.positions is None or self.graph.places is None:
            return torch.zeros(suffix.rows, dtype=torch.long)
        number_of = {name: number for number, name in enumerate(self.graph.places)}
        names = place_names(suffix.prompts, self.positions, suffix.tokens).ravel()
        return torch.tensor([number_of.get(name, len(number_of)) for name in names])

    def do(self, work: Callable[["Worker", Any], dict[str, Tensor]], shard: Any) -> Arrays:
        """A batch that the memory doesn't hold runs in pieces, whose results follow each other on the first axis."""
        if room(self.adapter) >= _budget(self.adapter):
            with suppress(OutOfMemory), memory_for("a batch", WAY_OUT):
                return self._do_whole(work, shard)
            release_memory()
        frugally = partial(replace(self, is_frugal=True)._do_whole, work)
        if isinstance(shard, Batch):
            return joined(in_pieces(frugally, shard, self.adapter))
        with memory_for("one step of learning", f"pass learning_steps=0, {WAY_OUT}"):
            return frugally(shard)

    def _do_whole(self, work: Callable[["Worker", Any], dict[str, Tensor]], shard: Any) -> Arrays:
        with self.adapter.inference(gradients=True), torch.no_grad():
            return {name: at_least_float32(values).cpu().numpy() for name, values in work(self, shard).items()}


class Task:
    """`usable` are the numbers of the prompts that are as long as their counterfactuals, and `left_out` the others."""

    def __init__(self, model: Model, prompts: Prompts, job: Job | None = None) -> None:
        self.engine = Engine(model, prompts, job=job)
        self.adapter, self.prompts, self.job = self.engine.adapter, prompts, self.engine.job
        if self.engine.plain_because:
            raise LensError(f"circuits need the fast path, and {self.engine.plain_because}")
        check_additive(self.engine.adapter, "a circuit")
        if self.adapter.rope_threshold is not None:
            check_range("for circuits, this model's longest prompt", prompts.width, 1, self.adapter.rope_threshold - 1)
        alike = (prompts.lengths == prompts.paired().lengths).numpy()
        self.usable, self.left_out = np.flatnonzero(alike), np.flatnonzero(~alike)
        if not alike.any():
            raise LensError("circuits need prompts with as many tokens as their counterfactuals, and none here has")
        if not alike.all():
            warnings.warn(left_out_sentence(self.left_out, len(prompts)), RowsLeftOut, stacklevel=3)

    @cached_property
    def units(self) -> Int[np.ndarray, " example"]:
        return independent_units(self.prompts)

    def kept_bytes(self, rows: Rows) -> Int[np.ndarray, " row"]:
        """What each prompt's two unedited runs take."""
        before, after = self._extents
        # In each layer a token keeps about 3 vectors before the first difference, and 7 for each run after it.
        vectors = (3 * before[rows] + 2 * 7 * after[rows]) * self.adapter.n_layers
        return vectors * self.adapter.d_model * _FLOAT_BYTES

    def _pieces(self) -> Iterator[tuple[Rows, Prompts]]:
        """The usable prompts a few at a time, since padding all of them at once could fill the memory."""
        by_length = self.usable[self.prompts.lengths.numpy()[self.usable].argsort(kind="stable")]
        for start in range(0, len(by_length), _ROWS_AT_ONCE):
            rows = by_length[start : start + _ROWS_AT_ONCE]
            yield rows, self.prompts.take(rows)

    @cached_property
    def _extents(self) -> tuple[Int[np.ndarray, " example"], Int[np.ndarray, " example"]]:
        """Each prompt's tokens before its first difference, and from there to the end of its answers."""
        before, after = np.zeros((2, len(self.prompts)), int)
        for rows, prompts in self._pieces():
            before[rows] = first_differences(prompts).numpy()
            ends = prompts.lengths + Targets.of(prompts, ("answers", "foils")).is_fed.sum(1)
            after[rows] = ends.numpy() - before[rows]
        return before, after

    def places(self, positions: Sequence[str] | None) -> list[str] | None:
        """The places at or after some prompt's first difference, by their mean distance from the end."""
        if positions is None:
            return None
        before, after = self._extents
        distances: dict[str, list[float]] = {}
        for rows, prompts in self._pieces():
            steps = np.arange(after[rows].max())
            tokens = torch.from_numpy(before[rows, None] + steps)
            names, is_real = place_names(prompts, positions, tokens), steps < after[rows, None]
            from_end = (tokens - prompts.lengths[:, None]).numpy()
            for name in set(names[is_real]):
                distances.setdefault(name, []).append(from_end[is_real & (names == name)].mean())
        return sorted(distances, key=lambda name: (name == ANSWER, np.mean(distances[name]), name))

    def tokens_by_place(self, positions: Sequence[str]) -> Counter[str]:
        """How many of the usable prompts' tokens each place has."""
        counts: Counter[str] = Counter()
        for _, prompts in self._pieces():
            tokens = torch.arange(prompts.width).expand(len(prompts), -1)
            is_in_prompt = tokens < prompts.lengths[:, None]
            counts.update(place_names(prompts, positions, tokens)[is_in_prompt.numpy()])
        return counts

    def worker(self, metric: Metric, graph: Graph, positions: tuple[str, ...] | None = None) -> Worker:
        prompts = replace(self.prompts, texts=None, columns=None)
        worker = Worker(self.adapter, prompts, metric, graph, positions, CleanPasses(self.adapter))
        with memory_for("even one prompt at a time", WAY_OUT):
            self._check_against_plain(worker)
        return worker

    def batches(self, rows: Rows, runs: int = 1, most: int | None = None) -> list[Batch]:
        """Of prompts that share a header and differ over like lengths, for so many `runs` of each at once."""
        before, after = self._extents
        batches = []
        for group, header_length in header_groups(self.adapter, self.prompts.take(rows)):
            members = rows[group]
            members = members[np.lexsort((before[members], after[members]))]
            start = 0
            while start < len(members):
                fits = self._fitting(members[start:], runs, header_length)[:most]
                # One run of the longest, since a batch that is cut into pieces runs frugally.
                tokens = int(after[fits].max() + before[fits].max() * _PREFIX_SHARE)
                batches.append(Batch(fits, header_length, tokens * _token_bytes(self.adapter)))
                start += len(fits)
        return batches

    def _fitting(self, rows: Rows, runs: int, header_length: int) -> Rows:
        """The first of `rows` that fit the budget, and at least one."""
        before, after = self._extents
        rows = rows[: rows_at_once(self.adapter)]
        counts = np.arange(1, len(rows) + 1)
        cost = counts * runs * (after[rows] + np.maximum.accumulate(before[rows]) * _PREFIX_SHARE)
        return rows[: max(1, int((cost <= rows_at_once(self.adapter)).sum()))]

    def results(self, label: str, worker: Worker, work: partial, shards: Sequence[Any]) -> Iterator[tuple[int, Arrays]]:
        """`work(worker, shard)` for each shard, with its number, in order."""
        key = fingerprint(work.args, worker.metric, worker.graph, worker.positions, shards) if self.job.folder else None
        if key is not None:
            key = digest(key, self.prompts.fingerprint(), self.adapter.describe())
        return _in_order(self.job.each(label, partial(worker.do, work), shards, key))

    def per_example(self, label: str, worker: Worker, work: partial, rows: Rows, runs: int = 1) -> Arrays:
        """`work`'s [example, ...] results for each batch, in the order of `rows`, which rise."""
        batches = self.batches(rows, runs)
        by_batch = [arrays for _, arrays in self.results(label, worker, work, batches)]
        order = np.concatenate([batch.rows for batch in batches]).argsort()
        arrays = {name: np.concatenate([each[name] for each in by_batch])[order] for name in by_batch[0]}
        if not all(np.isfinite(values).all() for values in arrays.values()):
            raise LensError(f"the model's {worker.metric.name} is not finite in {self.adapter.dtype}")
        return arrays

    def _plain_run(self) -> BatchRun:
        longest = self.usable[[self.prompts.lengths.numpy()[self.usable].argmax()]]
        return replace(self.engine.runner(), passes=None).run(Batch(longest, 0))

    def check_unchanged(self) -> None:
        """For work that goes on from earlier results, perhaps much later."""
        with self.adapter.inference(), memory_for("even one prompt at a time", WAY_OUT):
            logprobs = _last_logprobs(self._plain_run().path.logits([[]]))
        if self.adapter.has_own_hooks or (logprobs - self._checked_logprobs).abs().mean() > _TOLERANCE:
            raise LensError("the model has changed since these estimates were made; call attribute again")

    def _check_against_plain(self, worker: Worker) -> None:
        """Circuits call a block's parts one by one, which must give what the whole model gives."""
        plain = self._plain_run()
        with self.adapter.inference():
            suffix = worker.suffix(Batch(plain.examples.numpy(), 0))
            _, logits_by_parts = suffix.trace(suffix.embedding())
            expected, found = _last_logprobs(plain.path.logits([[]])), _last_logprobs(logits_by_parts)
            self._checked_logprobs = expected
            gap = float((found - expected).abs().mean())
            if gap <= _TOLERANCE:
                return
            nudge_all = replace(NUDGE, tap=NUDGE.tap._replace(position="all"))
            nudged = _last_logprobs(plain.path.logits(plain.resolve([[nudge_all]], {})))
        if not gap <= NOISE_MULTIPLE * float((nudged - expected).abs().mean()):
            raise LensError(
                f"this model's parts, called one by one, differ from the whole by {gap:.2g}, so it has no circuits"
            )


def _in_order(results: Iterator[tuple[int, Arrays]]) -> Iterator[tuple[int, Arrays]]:
    """Workers finish in any order, and a sum in another order rounds differently, which can change a ranking."""
    early, wanted = {}, 0
    for number, arrays in results:
        early[number] = arrays
        while wanted in early:
            yield wanted, early.pop(wanted)
            wanted += 1


def _last_logprobs(logits: Any) -> Tensor:
    return logits.whole(logits.vectors[:, 0, 0]).log_softmax(-1)


def rows_at_once(adapter: Adapter) -> int:
    """How many tokens can run together, with all that their gradients need."""
    fitting = _budget(adapter) // _token_bytes(adapter)
    useful = _ENOUGH_NUMBERS // min(adapter.d_model, 512)
    return max(1, min(fitting, useful))


def _budget(adapter: Adapter) -> int:
    return min(max(_LEAST_BUDGET, adapter.weight_bytes // 2), _MOST_BUDGET)


def _token_bytes(adapter: Adapter) -> int:
    per_layer = (12 + adapter.n_heads) * adapter.d_model + 4 * adapter.d_mlp
    return _FLOAT_BYTES * adapter.n_layers * per_layer


def left_out_sentence(left_out: Sequence[int] | np.ndarray, total: int) -> str:
    named = ", ".join(map(str, left_out[:10])) + (", …" if len(left_out) > 10 else "")
    return (
        f"{len(left_out):,} of {total:,} prompts are left out, since their counterfactuals have other lengths: {named}."
    )
