"""Trains the runs, and puts the three experiments together."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

import pandas as pd

from lnf_lens import limits
from lnf_lens.boolean.complexity.bounds import head_complexity
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.training.runs import Runs, check_seeds, choose_recipe, train
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import proportion
from lnf_lens.studies.probe.patterns import coefficient_patterns
from lnf_lens.studies.probe.solutions import solution_types
from lnf_lens.studies.probe.spare import spare_heads
from lnf_lens.studies.study import Study

_BUDGET = 10


def probe_study(
    function: FunctionLike,
    min_heads: int | None = None,
    *,
    extra_heads: int = 2,
    seeds: int | Iterable[int] = 64,
    recipes: Sequence[str] = ("default", "published"),
    job: Job | None = None,
    **training: int | float | None,
) -> Study:
    """A study of what training finds for one Boolean function, over many seeds.

    Do solutions at H* heads recur, what patterns do the coefficients show, and do they predict the spare heads?
    `min_heads` is H*, by default `head_complexity`'s upper bound. `training` changes every recipe, as in `train`.

    >>> study = probe_study("x1 & x2", extra_heads=1, seeds=4, recipes=["default"])
    >>> study.tables["solve_rates"]["solved"].tolist()
    [1.0, 1.0]
    """
    function = BooleanFunction.parse(function)
    job = job or Job()
    seeds = check_seeds(seeds)
    check_range("the count of bits for the probe", function.bits, 1, limits.PROBE_BITS)
    recipe_names = [recipes] if isinstance(recipes, str) else recipes
    chosen = {name: choose_recipe(name, **training) for name in recipe_names}
    basis = "as given"
    fewest = 1
    if min_heads is None:
        bounds = head_complexity(function, _BUDGET)
        min_heads = bounds.upper
        basis = f"proved: {bounds.certificate!r}"
        fewest = bounds.lower
        if not min_heads:
            raise LensError(f"{function.name} is constant, so it needs no head to probe")
    check_range("extra_heads", extra_heads, 1, limits.SUBSET_HEADS - 1)
    most = min_heads + extra_heads
    check_range("min_heads, with these extra_heads,", min_heads, 1, limits.SUBSET_HEADS - extra_heads)
    settings = {"function": function.name, "data": digest(function.table), "heads": [min_heads, most], "seeds": seeds}
    with job.running("probe", lambda: settings | {"recipes": {name: asdict(r) for name, r in chosen.items()}}):
        # Below a proved bound, every seed would spend all of its steps failing.
        head_counts = range(max(fewest, min_heads - 1), most + 1)
        runs = {
            heads: {name: train(function, heads, seeds, recipe=recipe, job=job) for name, recipe in chosen.items()}
            for heads in head_counts
        }
        largest = list(runs[most].values())
        if not any(each.solved_seeds for each in largest):
            largest[0].require_solved()
        parts = [
            _solve_rates(runs, min_heads, basis),
            solution_types(runs[min_heads]),
            coefficient_patterns(runs[min_heads], runs[most]),
            spare_heads(runs[most], job),
        ]
        study = Study.join(f"The LNF probe: {function.name}", parts)
        for heads in (min_heads, most):
            for name, each in runs[heads].items():
                job.write(f"runs-{name}-{heads}-heads.safetensors", each.encode)
        study.publish(job)
    return study


def _solve_rates(runs: dict[int, dict[str, Runs]], min_heads: int, basis: str) -> Study:
    rows = []
    for heads, by_recipe in runs.items():
        for name, each in by_recipe.items():
            share = len(each.solved_seeds) / len(each.seeds)
            solved, low, high = proportion(share, len(each.seeds))
            rows.append({"recipe": name, "heads": heads, "solved": solved, "low": low, "high": high})
    rates = pd.DataFrame(rows)
    findings = [
        f"With {min_heads} head(s) ({basis}), the {row.recipe} recipe solves "
        f"{with_interval(row.solved, row.low, row.high, '.0%')} of seeds."
        for row in rates.query("heads == @min_heads").itertuples()
    ]
    figure = figures.lines(rates, "heads", "solved", "share of seeds solved", "recipe")
    return Study("", [Section("Does training find a solution?", findings, [figure])], {"solve_rates": rates})
