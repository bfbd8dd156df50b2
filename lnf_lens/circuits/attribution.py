"""An estimate of every path's, head's or neuron's effect, from a few forward and backward passes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy import special

from lnf_lens import limits
from lnf_lens.circuits.estimates import estimate_batch
from lnf_lens.circuits.exact import exact_drops, unit_count
from lnf_lens.circuits.graph import Graph, Paths
from lnf_lens.circuits.places import chosen_positions
from lnf_lens.circuits.task import Rows, Task, Worker, left_out_sentence
from lnf_lens.circuits.verification import Verification
from lnf_lens.engine.metrics import MetricLike, choose_metric
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown
from lnf_lens.statistics import CONFIDENCE, Sample

PARTS = ("paths", "heads", "neurons")
# Independent units are summed in at most this many pools, so that memory doesn't grow with the prompts.
_POOLS = 32
_REST_SETS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Shown):
    """Estimated drops, each for patching one part from the counterfactual. A positive estimate is a drop.

    >>> scores = ll.attribute(lm, prompts)
    >>> scores.to_frame().head(10)
    >>> scores.verify(top=50)
    """

    of: str
    steps: int
    _task: Task
    _worker: Worker
    _rows: Rows
    _sums: Float[np.ndarray, "pool part"]
    _sizes: Int[np.ndarray, " pool"]

    @property
    def left_out(self) -> list[int]:
        """The prompts whose counterfactuals have another length."""
        return self._task.left_out.tolist()

    @cached_property
    def estimates(self) -> Float[np.ndarray, " part"]:
        """In the model's own order. `to_frame` names them."""
        return self._sums.sum(0, dtype=float) / self._sizes.sum()

    @cached_property
    def ranking(self) -> Paths:
        """The parts' numbers, largest estimate first."""
        return np.argsort(-np.abs(self.estimates), kind="stable")

    def frame_of(self, parts: Paths) -> pd.DataFrame:
        """The rows of `to_frame` for these numbers."""
        frame, estimates = self._labels(parts), self.estimates[parts]
        frame["estimate"] = estimates
        if not self._task.prompts.population:
            half_width = self._half_width(parts)
            frame["low"], frame["high"] = estimates - half_width, estimates + half_width
        if self._worker.positions is not None:
            # `Circuit.from_frame` needs them all, to know where a gap ends.
            frame.attrs["positions"] = list(self._worker.positions)
        return frame

    def _labels(self, parts: Paths) -> pd.DataFrame:
        graph = self._worker.graph
        if self.of == "paths":
            return graph.frame(parts)
        shape = (graph.place_count, graph.n_layers, unit_count(self._worker.adapter, self.of))
        place, layer, unit = np.unravel_index(parts, shape)
        frame = pd.DataFrame({"layer": layer, self.of.removesuffix("s"): unit})
        if self.of == "heads":
            frame.insert(0, "sender", [f"L{row.layer}H{row.head}" for row in frame.itertuples()])
        return frame if graph.places is None else frame.assign(position=np.array(graph.places, object)[place])

    def _half_width(self, parts: Paths) -> Float[np.ndarray, " part"]:
        """Student's, with the jackknife's error over the pools."""
        pools, total = len(self._sizes), self._sizes.sum()
        if pools < 2:
            return np.full(len(parts), np.nan)
        squares = np.zeros(len(parts))
        for sums, size in zip(self._sums, self._sizes, strict=True):
            squares += np.square((sums[parts] - size * self.estimates[parts]) / (total - size))
        return special.stdtrit(pools - 1, (1 + CONFIDENCE) / 2) * np.sqrt(squares * (pools - 1) / pools)

    def to_frame(self) -> pd.DataFrame:
        """A row for each part, largest first: `sender`, `receiver`, `estimate`, and its 95% interval over the prompts.

        >>> scores.to_frame().query("receiver == 'logits'")
        """
        return self.frame_of(self.ranking)

    def plot(self, top: int = 20) -> figures.Figure:
        """The largest estimates, with their intervals.

        >>> scores.plot(top=10).show()
        """
        check_range("top", top, 1, limits.ATTRIBUTED_PARTS)
        frame = self.frame_of(self.ranking[:top])
        return figures.bars(frame.assign(part=part_names(frame)), "part", "estimate", self._unit)

    def verify(self, top: int = 200, seed: int = 0) -> Verification:
        """Measure the `top` largest exactly, and the rest in a few random sets, to show if a large one was missed.

        >>> scores.verify(top=100).to_frame()[["sender", "receiver", "estimate", "exact"]]
        """
        check_range("top", top, 1, limits.VERIFIED_PARTS)
        check_range("seed", seed, 0, 2**63 - 1)
        largest, others = self.ranking[:top], np.random.default_rng(seed).permutation(self.ranking[top:])
        sets = [parts for parts in np.array_split(others, _REST_SETS) if len(parts)]
        self._task.check_unchanged()
        with _running(self._task, self._worker, self.of, self.steps):
            frame = self.frame_of(largest).assign(**self._exact(list(largest[:, None])))
            rest = pd.DataFrame({"parts": list(map(len, sets)), "estimate": [self.estimates[s].sum() for s in sets]})
            rest = rest.assign(**self._exact(sets)) if sets else rest.assign(exact=np.nan)
        return Verification(self.of, self._worker.metric.name, frame, rest, part_names(frame))

    def _exact(self, sets: Sequence[Paths]) -> dict[str, np.ndarray]:
        drops = exact_drops(self._task, self._worker, self.of, sets, self._rows)
        population = self._task.prompts.population
        mean, low, high = Sample(self._task.units[self._rows], population).interval(drops)
        return {"exact": mean} if population else {"exact": mean, "exact_low": low, "exact_high": high}

    @property
    def _unit(self) -> str:
        return f"estimated drop in {self._worker.metric.name}"

    def _preview(self) -> tuple[str, pd.DataFrame]:
        caption = f"Largest of {len(self.estimates):,} {self.of} by {self._unit}, on {len(self._rows):,} prompts."
        if self.left_out:
            caption += f" {left_out_sentence(self.left_out, len(self._task.prompts))}"
        return caption, self.frame_of(self.ranking[:10])


def part_names(frame: pd.DataFrame) -> list[str]:
    if "receiver" in frame:
        names = frame["sender"] + " → " + frame["receiver"]
    elif "sender" in frame:
        names = frame["sender"]
    else:
        names = "L" + frame["layer"].astype(str) + "N" + frame["neuron"].astype(str)
    return list(names + " at " + frame["position"] if "position" in frame else names)


def attribute(
    model: Model,
    prompts: Prompts,
    metric: MetricLike | None = None,
    steps: int = 5,
    *,
    of: str = "paths",
    by_position: bool | Sequence[str] = False,
    job: Job | None = None,
) -> Attribution:
    """Estimate the drop from patching each of the model's "paths", "heads" or "neurons" from the counterfactual.

    >>> ll.attribute(lm, prompts, "logit_diff", steps=5).to_frame()

    The gradient is averaged over `steps` runs, on the way from the counterfactual's embeddings to the prompt's.
    `steps=1` is plain attribution patching, at the prompt alone. An estimate sums over all the tokens or, with
    `by_position`, over each named position and each gap between two; a list chooses the positions. A prompt whose
    counterfactual has another length is left out, with a warning.
    """
    check_choice("kind of part", of, PARTS)
    task = Task(model, prompts, job)
    worker = circuit_worker(task, metric, steps, by_position)
    with _running(task, worker, of, steps):
        return attribution_of(task, worker, task.usable, steps, of)


def _running(task: Task, worker: Worker, of: str, steps: int) -> AbstractContextManager[bool]:
    """Estimates and their verification are one run, so that they can share a job's folder."""
    return task.engine.running("attribution", worker.metric, of=of, steps=steps, positions=worker.positions)


def circuit_worker(task: Task, metric: MetricLike | None, steps: int, by_position: bool | Sequence[str]) -> Worker:
    chosen = choose_metric(task.prompts, metric, differentiable=True)
    check_range("steps", steps, 1, limits.ATTRIBUTION_STEPS)
    if chosen.divergence and steps == 1:
        raise LensError(f"{chosen.name} has no gradient at the prompt itself, so it needs steps=2 or more")
    positions = chosen_positions(task.prompts, by_position)
    return task.worker(chosen, Graph.of(task.adapter, task.places(positions)), positions)


def attribution_of(task: Task, worker: Worker, rows: Rows, steps: int, of: str = "paths") -> Attribution:
    graph = worker.graph
    if of == "neurons" and not graph.has_mlps:
        raise LensError("this model has no neurons")
    count = graph.path_count if of == "paths" else graph.place_count * graph.n_layers * unit_count(task.adapter, of)
    check_range(f"the count of {of}, over all positions,", count, 1, limits.ATTRIBUTED_PARTS)
    units, unit_of_row = np.unique(task.units[rows], return_inverse=True)
    pools_that_fit = max(2, limits.EFFECTS // count)
    pool_count = 1 if task.prompts.population else min(_POOLS, len(units), pools_that_fit)
    # Units are dealt out in a random order, since tables are often sorted by kind.
    pool_of_unit = np.random.default_rng(0).permutation(len(units)) % pool_count
    pools = np.zeros(len(task.prompts), int)
    pools[rows] = pool_of_unit[unit_of_row]

    sums = np.zeros((pool_count, count), np.float64 if task.adapter.dtype == torch.float64 else np.float32)
    work = partial(estimate_batch, of, steps, torch.from_numpy(pools))
    for _, arrays in task.results("estimating", worker, work, task.batches(rows, runs=steps)):
        # A batch that ran in pieces may name a pool twice.
        for pool, own_sums in zip(arrays["pools"].astype(int), arrays["sums"].reshape(-1, count), strict=True):
            sums[pool] += own_sums
    if not np.isfinite(sums).all():
        raise LensError(f"the gradient of {worker.metric.name} is not finite in {task.adapter.dtype}")
    return Attribution(of, steps, task, worker, rows, sums, np.bincount(pools[rows]))
