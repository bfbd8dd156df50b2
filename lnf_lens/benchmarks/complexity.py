"""Head complexity, the atlas, and the cost and gain of shards."""

import os
import tempfile
import time
from functools import partial

import numpy as np

from lnf_lens.benchmarks.timing import Rows, python, seconds
from lnf_lens.boolean.complexity import classes
from lnf_lens.boolean.complexity.batch import certify_many
from lnf_lens.boolean.complexity.bounds import head_complexity
from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.boolean.complexity.degree import Witness, find_witness
from lnf_lens.boolean.complexity.fit import ENOUGH_MARGIN, Fits
from lnf_lens.boolean.complexity.rounding import round_fits
from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays
from lnf_lens.studies.atlas import atlas

_SHARDED_CLASSES = 20_000


def certify() -> Rows:
    """Bounds within a budget of 60 s, or 300 s from 9 random bits up. This takes half an hour."""
    named = ["parity:12", "random_symmetric:12:1", "f6", "f7", "f8", "f10"]
    named += [f"intersection:{bits}" for bits in (8, 10, 12)]
    budgets = dict.fromkeys([*named, *(f"random:{bits}:{seed}" for bits in (6, 7, 8) for seed in range(5))], 60)
    for name, budget in (
        budgets | {"random:9:0": 300, "random:10:0": 300, "random:12:0": 60, "random:14:0": 60}
    ).items():
        yield head_complexity(name, budget).to_frame().iloc[0].to_dict()


def _quadratic_signs(family: str, random: np.random.Generator) -> BooleanFunction:
    """On six bits. Small integers put many inputs next to the boundary."""
    spins = np.c_[2 * cube(6) - 1, np.ones(64, int)]
    form = np.triu(random.integers(-2, 3, (7, 7)), 1)
    if family != "any quadratic":
        form[:, 6] = 0
    if family == "bilinear, 3 by 3":
        form[:3, :3] = form[3:, 3:] = 0
    return BooleanFunction(((spins @ form) * spins).sum(1) > random.integers(-1, 1))


def six_bits(examples: int) -> Rows:
    """Does a six-bit function of threshold degree 2 need three heads? Each gets 2 s, and then 20 s if still open."""
    random = np.random.default_rng(0)
    for family in ("bilinear, 3 by 3", "even quadratic", "any quadratic"):
        results = [head_complexity(_quadratic_signs(family, random), 2) for _ in range(examples)]
        results = [each if each.lower == each.upper else head_complexity(each.function, 20, 1) for each in results]
        yield {
            "family": family,
            "two heads are enough": sum(each.upper <= 2 for each in results),
            "three are needed": " ".join(each.function.truth_table for each in results if each.lower == 3),
            "open": " ".join(each.function.truth_table for each in results if each.lower < each.upper),
        }


def _one_at_a_time(bits: int, codes: np.ndarray) -> None:
    """One linear program per degree and one search per class, with the same solvers."""
    random = np.random.default_rng(0)
    for function in map(BooleanFunction, classes.tables_of(codes[codes > 0], bits)):
        lower, witness = 0, Witness()
        while found := find_witness(function.signs, lower):
            lower, witness = lower + 1, found
        while True:
            fit = Fits.random(function.signs[None], lower, random)
            while (margins := fit.step()).min() < ENOUGH_MARGIN and not fit.stalled(margins, 10, 0.05)[0]:
                pass
            if margins.min() >= ENOUGH_MARGIN:
                break
        Certificate.of(function.truth_table, lower, witness, 0, round_fits(fit)[0][0].tolist()).verify()


def atlases() -> Rows:
    """The four-bit atlas against a loop over its classes; and samples of five-bit classes."""
    ours, loop = seconds(partial(atlas, 4), 3), seconds(partial(_one_at_a_time, 4, classes.classes_in_part(4)))
    yield {
        "classes": "all on 4 bits",
        "count": 1072,
        "open": int((atlas(4).summary().eval("lower < upper")).sum()),
        "seconds": ours,
        "speed-up": loop / ours,
    }
    for name, options in (
        ("20,000 random on 5 bits", {"sample": 20_000}),
        ("part 1/400 on 5 bits", {"part": (1, 400)}),
    ):
        found: list = []
        taken = seconds(lambda: found.append(atlas(5, **options).to_frame()))  # noqa: B023
        yield {"classes": name, "count": len(found[0]), "open": len(found[0].query("lower < upper")), "seconds": taken}


def shards() -> Rows:
    """Saved shards against the work in them, on 20,000 five-bit classes; two workers against one thread, on 60,000."""
    parts = np.array_split(classes.sampled_classes(5, _SHARDED_CLASSES, 0), 16)
    working: list[float] = []

    def work(codes: np.ndarray) -> Arrays:
        started, arrays = time.perf_counter(), certify_many(5, codes)
        working.append(time.perf_counter() - started)
        return arrays

    def sharded(folder: str) -> None:
        with (job := Job(folder)).running("benchmark", dict):
            job.map("atlas", work, parts, "five-bit sample")

    with tempfile.TemporaryDirectory() as folder:
        saved, bare = seconds(partial(sharded, folder)), sum(working)
        yield {
            "comparison": "saved shards against their work",
            "seconds": saved,
            "baseline": bare,
            "speed-up": bare / saved,
        }
        command = ["-m", "lnf_lens.cli", "atlas", "--bits", 5, "--sample", 60_000]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        run = partial(python, *command, "--overwrite", "--workers", folder=folder, environment=one_thread)
        # In turns, since a shared machine's speed drifts.
        one, two = np.min([[seconds(partial(run, workers)) for workers in (1, 2)] for _ in range(2)], axis=0)
        yield {
            "comparison": "2 workers against 1, whole command",
            "seconds": two,
            "baseline": one,
            "speed-up": one / two,
        }
