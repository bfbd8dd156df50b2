"""Trains the runs, and puts the experiments together."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import product

import pandas as pd

from lnf_lens import limits
from lnf_lens.boolean.complexity.bounds import head_complexity
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.training.runs import Runs, check_seeds, choose_recipe, train
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.report import figures
from lnf_lens.report.display import counted, with_interval
from lnf_lens.report.opening import WhatWasRun, python_call
from lnf_lens.report.page import Section
from lnf_lens.statistics import proportion
from lnf_lens.studies.facts import boolean_facts
from lnf_lens.studies.probe.formulas import formulas, xor_condition
from lnf_lens.studies.probe.heads import controls, described_heads
from lnf_lens.studies.probe.patterns import coefficient_patterns
from lnf_lens.studies.probe.signature import signature
from lnf_lens.studies.probe.solutions import solution_types
from lnf_lens.studies.probe.spare import spare_heads
from lnf_lens.studies.probe.timing import timing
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

    What does each head compute, do solutions at H* heads recur, do needed heads have a signature, and when do they
    take their roles?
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
    if not chosen:
        raise LensError("give at least one recipe")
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
    options = {"extra_heads": extra_heads, "seeds": seeds, "recipes": list(chosen), **training}
    command = python_call(
        "probe_study", repr(function.name), min_heads=min_heads if basis == "as given" else None, **options
    )
    with job.running("probe", lambda: settings | {"recipes": {name: asdict(r) for name, r in chosen.items()}}):
        # Below a proved bound, every seed would spend all of its steps failing.
        head_counts = range(max(fewest, min_heads - 1), most + 1)
        runs: dict[int, dict[str, Runs]] = {heads: {} for heads in head_counts}
        for heads, (name, recipe) in product(head_counts, chosen.items()):
            runs[heads][name] = train(function, heads, seeds, recipe=recipe, history=heads == min_heads, job=job)
        largest = list(runs[most].values())
        if not any(each.solved_seeds for each in largest):
            largest[0].require_solved()
        parts = [_solve_rates(runs, min_heads, basis), *_experiments(runs, min_heads, most, job)]
        study = Study.join(f"What do the heads compute in a model of {function.name}?", parts)
        study = study.opened_with(WhatWasRun(_facts(function, runs), command), job)
        for heads in (min_heads, most):
            for name, each in runs[heads].items():
                job.write(f"runs-{name}-{heads}-heads.safetensors", each.encode)
        study.publish(job)
    return study


def _experiments(runs: dict[int, dict[str, Runs]], fewest: int, most: int, job: Job) -> list[Study]:
    fitted = {count: {name: controls(each) for name, each in runs[count].items()} for count in (fewest, most)}
    frames = [
        described_heads(each, fitted[count][name]).assign(recipe=name)
        for count in (fewest, most)
        for name, each in runs[count].items()
    ]
    heads = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    parts = [
        formulas(runs[fewest], fitted[fewest]),
        solution_types(heads[heads["heads"] == fewest]),
        signature(heads[heads["heads"] == most]),
        coefficient_patterns(runs[most]),
        spare_heads(runs[most], fewest, job),
        timing(runs[fewest]),
        Study("", [], {"described_heads": heads}),
    ]
    every = [pair for by_recipe in runs.values() for pair in by_recipe.items()]
    if every[0][1].functions[0].truth_table == "0110":
        parts.insert(1, xor_condition(every))
    return parts


def _facts(function: BooleanFunction, runs: dict[int, dict[str, Runs]]) -> dict[str, str]:
    recipes = runs[min(runs)]
    training = [
        f"the {name} recipe, {each.recipe.width} wide and for at most {each.recipe.steps:,} steps"
        for name, each in recipes.items()
    ]
    seeds = len(next(iter(recipes.values())).seeds)
    return {
        **boolean_facts(function, f"{min(runs)} to {max(runs)} heads"),
        "Training": f"{counted(seeds, 'seed')} at each count of heads, under {'; and '.join(training)}",
    }


def _solve_rates(runs: dict[int, dict[str, Runs]], min_heads: int, basis: str) -> Study:
    rows = []
    for heads, by_recipe in runs.items():
        for name, each in by_recipe.items():
            share = len(each.solved_seeds) / len(each.seeds)
            solved, low, high = proportion(share, len(each.seeds))
            rows.append({"recipe": name, "heads": heads, "solved": solved, "low": low, "high": high})
    rates = pd.DataFrame(rows)
    solved_shares = [
        f"the {row.recipe} recipe solves {with_interval(row.solved, row.low, row.high, '.0%')} of seeds"
        for row in rates.query("heads == @min_heads").itertuples()
    ]
    findings = [f"With {counted(min_heads, 'head')} ({basis}), {', and '.join(solved_shares)}."]
    figure = figures.lines(rates, "heads", "solved", "share of seeds solved", "recipe")
    figures.captioned(figure, "How often training gets every input right. Spare heads usually make that easier.")
    return Study("", [Section("Does training find a solution?", findings, [figure])], {"solve_rates": rates}, findings)
