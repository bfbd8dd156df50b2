"""From prompts to a small circuit, checked on prompts that played no part in finding it."""

import math
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from lnf_lens import limits
from lnf_lens.circuits.attribution import Attribution, attribution_of, circuit_worker
from lnf_lens.circuits.circuit import CIRCUIT_FILE, Circuit, Search
from lnf_lens.circuits.exact import exact_drops
from lnf_lens.circuits.faithfulness import evaluate
from lnf_lens.circuits.graph import Graph, Paths
from lnf_lens.circuits.learning import PROMPTS_A_STEP, Lesson, learn
from lnf_lens.circuits.ranking import best_paths
from lnf_lens.circuits.task import Rows, Task, Worker
from lnf_lens.engine.metrics import MetricLike
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts

_DEFAULT_PATHS = 128
_CANDIDATES = 4000
_LEARNED_SIZES = (32, 1024)
_FIRST_LESSON_SHARE = 3 / 8
# The second lesson has so many candidates for each path of the circuit, and draws sizes within this factor of its size.
_FINALISTS_A_PATH = 5
_SIZE_SPREAD = 4 / 3
_CURVE_SIZES = (16, 32, 64, 128, 256, 512)
_RANDOM_CIRCUITS = 2
# Learning keeps its prompts' unedited runs, within this budget.
_LEARNING_BYTES = 2**30
_MOST_LEARNING_PROMPTS = 512
# Each exact drop costs a run, so only so many of a circuit's paths get one.
_MOST_EXACT = 512
# A smaller mean KL between the prompts and their counterfactuals is rounding.
_LEAST_KL = 1e-6


class FewerPaths(Warning):
    """The circuit has under half of the paths that were asked for."""


def find_circuit(
    model: Model,
    prompts: Prompts,
    paths: int | None = None,
    *,
    explain: float | None = None,
    metric: MetricLike | None = None,
    by_position: bool | Sequence[str] = False,
    held_out: float = 0.25,
    steps: int = 5,
    learning_steps: int = 320,
    seed: int = 0,
    job: Job | None = None,
) -> Circuit:
    """The `paths` paths (128 by default) that best keep the prediction, or the fewest that `explain` such a share.

    >>> circuit = ll.find_circuit(lm, prompts, paths=128)
    >>> circuit.plot().show()
    >>> circuit.curve

    It ranks the paths by `attribute` under `metric`, improves the ranking for `learning_steps` steps on the KL, and
    drops dead ends. A share `held_out` of the groups plays no part in that. On those it measures `curve` and each
    path's `exact` drop. A Boolean cube is used whole for both. `by_position` and `steps` are as in `attribute`.
    """
    size = _checked_size(paths, explain, held_out, learning_steps, seed)
    task = Task(model, prompts, job)
    worker = circuit_worker(task, metric, steps, by_position)
    settings = {
        "paths": size,
        "explain": explain,
        "held_out": held_out,
        "steps": steps,
        "seed": seed,
        "learning_steps": learning_steps,
        "metric": worker.metric.name,
        "positions": worker.positions,
    }
    with task.engine.running("circuit", worker.metric, **settings) as whole_run:
        finding, testing = _split(task, held_out, seed)
        scores = attribution_of(task, worker, finding, steps)
        learners = _learning_rows(task, finding, seed)
        _check_there_is_a_gap(task, worker, learners)
        ranking = _learned_ranking(
            task, worker, scores, learners, size if explain is None else None, learning_steps, seed
        )
        if explain is not None:
            size = _fewest_paths(task, worker, ranking, learners, explain)
        kept = best_paths(worker.graph, ranking, size)
        if not len(kept):
            raise LensError(f"no route from the embedding to the logits fits in {size} paths; ask for more")
        if paths is not None and len(kept) < min(size, worker.graph.path_count) / 2:
            warnings.warn(
                f"only {len(kept)} of {size} paths were kept, as the next route has too many; ask for more",
                FewerPaths,
                stacklevel=2,
            )

        search = Search(
            graph=worker.graph,
            metric=worker.metric.name,
            ranking=ranking,
            estimates=scores.estimates,
            curve=_curve(task, worker, ranking, scores.ranking, len(kept), testing, seed),
            found_on=finding,
            held_out=testing,
            left_out=task.left_out,
        )
        frame = scores.frame_of(kept).assign(exact=_exact(task, worker, kept, testing))
        circuit = Circuit(frame, worker.positions, search)
        if whole_run:
            task.job.write(CIRCUIT_FILE, circuit.encode)
    return circuit


def _checked_size(paths: int | None, explain: float | None, held_out: float, learning_steps: int, seed: int) -> int:
    if paths is not None and explain is not None:
        raise LensError("give either paths or explain, not both")
    for name, share in (("explain", 0.5 if explain is None else explain), ("held_out", held_out)):
        if not isinstance(share, int | float) or not 0 < share < 1:
            raise LensError(f"{name} must be a share between 0 and 1, such as 0.9, not {share!r}")
    check_range("learning_steps", learning_steps, 0, limits.STEPS)
    check_range("seed", seed, 0, 2**63 - 1)
    size = _DEFAULT_PATHS if paths is None else paths
    check_range("paths", size, 1, limits.ATTRIBUTED_PARTS)
    return int(size)


def _split(task: Task, held_out: float, seed: int) -> tuple[Rows, Rows]:
    """The rows to find the circuit on, and those to test it on."""
    if task.prompts.population:
        return task.usable, task.usable
    units, _ = pd.factorize(task.units[task.usable])
    count = int(units.max()) + 1
    if count < 2:
        raise LensError("a circuit is tested on prompts that it was not found on, so it needs two groups or more")
    tested_count = int(np.clip(round(held_out * count), 1, count - 1))
    tested = np.random.default_rng(seed).permutation(count)[:tested_count]
    is_tested = np.isin(units, tested)
    return task.usable[~is_tested], task.usable[is_tested]


def _learning_rows(task: Task, rows: Rows, seed: int) -> Rows:
    shuffled = np.random.default_rng(seed).permutation(rows)[:_MOST_LEARNING_PROMPTS]
    fitting = int((task.kept_bytes(shuffled).cumsum() <= _LEARNING_BYTES).sum())
    return np.sort(shuffled[: max(fitting, PROMPTS_A_STEP)])


def _check_there_is_a_gap(task: Task, worker: Worker, rows: Rows) -> None:
    # A few prompts nearly always show it, which spares running them all.
    a_few = rows[:: math.ceil(len(rows) / PROMPTS_A_STEP)]
    for tried in (a_few, rows):
        (empty,) = evaluate(task, worker, [np.empty(0, int)], tried)
        if empty.values["kl_counterfactual"].max() > _LEAST_KL:
            return
    raise LensError(
        "the model predicts the same after the prompts and their counterfactuals, so there is nothing to explain"
    )


def _learned_ranking(
    task: Task, worker: Worker, scores: Attribution, rows: Rows, size: int | None, steps: int, seed: int
) -> Paths:
    """All the paths, best first. One lesson ranks them for every size, and a second chooses those for `size`."""
    graph, aim = worker.graph, size or _DEFAULT_PATHS
    candidates = graph.without_dead_ends(scores.ranking[: max(_CANDIDATES, 4 * aim)])
    if not steps or len(candidates) < 4:
        return scores.ranking
    batches = task.batches(rows, runs=2, most=PROMPTS_A_STEP)
    largest = min(max(_LEARNED_SIZES[1], 2 * aim), len(candidates) // 2)
    smallest = max(1, min(_LEARNED_SIZES[0], aim // 2, largest // 8))
    has_choice = size is not None and 2 * size <= len(candidates)
    first_steps = math.ceil(_FIRST_LESSON_SHARE * steps) if has_choice else steps
    first = Lesson(candidates, batches, (smallest, largest), first_steps, seed, cools=not has_choice)
    ranking = _moved_to_front(_learned_order(task, worker, first), scores.ranking)

    finalists = best_paths(graph, ranking, _FINALISTS_A_PATH * aim)
    if first_steps == steps or len(finalists) < 2 * aim:
        return ranking
    second = Lesson(finalists, batches, (aim / _SIZE_SPREAD, aim * _SIZE_SPREAD), steps - first_steps, seed, cools=True)
    chosen = best_paths(graph, _learned_order(task, worker, second), aim)
    # The second lesson says nothing of smaller or larger circuits, so the first one's order stands on both sides.
    return _moved_to_front(ranking[np.isin(ranking, chosen)], ranking)


def _learned_order(task: Task, worker: Worker, lesson: Lesson) -> Paths:
    ((_, learned),) = task.results("learning", worker, partial(learn), [lesson])
    if not np.isfinite(learned["logits"]).all():
        raise LensError(f"the KL's gradient is not finite in {task.adapter.dtype}; try a wider dtype, or no learning")
    return lesson.candidates[np.argsort(-learned["logits"], kind="stable")]


def _moved_to_front(paths: Paths, ranking: Paths) -> Paths:
    return np.concatenate([paths, ranking[~np.isin(ranking, paths)]])


def _fewest_paths(task: Task, worker: Worker, ranking: Paths, rows: Rows, share: float) -> int:
    """Narrows the range of sizes in rounds. The share explained mostly rises with the size, but need not."""
    too_few, enough = 0, len(ranking)
    while enough - too_few > max(1, enough // 50):
        sizes = np.unique(np.geomspace(max(too_few, 1), enough, 7).round().astype(int))
        sizes = sizes[(sizes > too_few) & (sizes < enough)]
        results = evaluate(task, worker, [best_paths(worker.graph, ranking, size) for size in sizes.tolist()], rows)
        for size, result in zip(sizes.tolist(), results, strict=True):
            if result.kl_explained >= share:
                enough = size
                break
            too_few = size
    return enough


def _curve(
    task: Task, worker: Worker, ranking: Paths, by_estimate: Paths, size: int, rows: Rows, seed: int
) -> pd.DataFrame:
    graph = worker.graph
    sizes = sorted({size, *_curve_sizes(graph)})
    random = np.random.default_rng(seed)
    shuffles = [random.permutation(graph.path_count) for _ in range(_RANDOM_CIRCUITS)]
    circuits = [("learned", each, best_paths(graph, ranking, each)) for each in sizes]
    circuits += [("estimates", each, by_estimate[:each]) for each in sizes]
    # Paths drawn at random rarely connect, so these too are filled up with paths that do.
    circuits += [("random", each, best_paths(graph, shuffled, each)) for each in sizes for shuffled in shuffles]
    results = evaluate(task, worker, [paths for _, _, paths in circuits], rows)
    frames = [
        result.to_frame().assign(ranking=name, paths=each)
        for (name, each, _), result in zip(circuits, results, strict=True)
    ]
    return pd.concat(frames).groupby(["ranking", "paths"], sort=False, as_index=False).mean()


def _curve_sizes(graph: Graph) -> list[int]:
    is_large = graph.path_count > 2 * _CURVE_SIZES[-1]
    sizes = _CURVE_SIZES if is_large else (2, 4, 8, *_CURVE_SIZES)
    return [size for size in sizes if size < graph.path_count]


def _exact(task: Task, worker: Worker, paths: Paths, rows: Rows) -> np.ndarray:
    exact = np.full(len(paths), np.nan)
    exact[:_MOST_EXACT] = exact_drops(task, worker, "paths", list(paths[:_MOST_EXACT, None]), rows).mean(0)
    return exact
