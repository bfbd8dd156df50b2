"""Which heads matter in the models of a Boolean function, and what each computes."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from lnf_lens import limits
from lnf_lens.boolean.analysis.descriptions import describe_heads
from lnf_lens.boolean.analysis.explanation import Explanation, explain
from lnf_lens.boolean.analysis.redundancy import Redundancy
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.normal_form.coefficients import wide_frame
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.simplest import EXPLAINED
from lnf_lens.boolean.training.runs import RUNS_FILE, Runs, check_seeds, choose_recipe, train
from lnf_lens.digest import digest
from lnf_lens.errors import check_range
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.modes import Layers, Names, Positions
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.jobs.job import Job
from lnf_lens.progress import progress_bar
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import counted
from lnf_lens.report.opening import WhatWasRun, python_call
from lnf_lens.report.page import Section
from lnf_lens.studies.ablation import Ablation
from lnf_lens.studies.facts import boolean_facts
from lnf_lens.studies.study import Study

_PLOTTED_SEEDS = 32
_DESCRIBED_HEADS = 8
_HEADS_IN_ANSWERS = 3
_MOST_SUBSET_VALUES = 2**26
# Beyond so many inputs × heads, the test of the formulas would take longer than the sweep.
_MOST_EXPLAINED_VALUES = 2**14
_WHAT_NEEDED_MEANS = (
    "A row is a seed, and a cell the mean drop under the mode in its title. Stars mark the needed heads. "
    "A needed head's mean drop can be small or negative, since "
    "it helps on some inputs and hinders on others."
)


def ablate_function(
    function: FunctionLike = "x1 ^ x2",
    heads: int = 4,
    seeds: int | Iterable[int] = 8,
    mode: Names = "zero",
    metric: Names | None = None,
    *,
    layers: Layers = None,
    position: Positions = "last",
    top: int | None = None,
    job: Job | None = None,
    **training: Any,
) -> Ablation:
    """Train `function`, sweep the heads of each solved seed, and set the LNF's predictions beside the measurements.

    Stars go to the heads that are needed or, with `top`, to each seed's largest drops.

    >>> ll.ablate_function("majority:5", heads=3, seeds=4, mode=["zero", "mean"]).to_frame()
    """
    function, job, seeds = BooleanFunction.parse(function), job or Job(), check_seeds(seeds)
    recipe, prompts = choose_recipe(**{"recipe": "default"} | training), Prompts.from_function(function)
    options: dict[str, Any] = {"mode": mode, "metric": metric, "layers": layers, "position": position}
    check_range("heads", heads, 1, limits.HEADS)
    # A bad option shows on an untrained head, before any training is spent.
    one_head = sweep_heads(train(function, 1, 1, recipe=recipe, steps=0).model(0), prompts.take([0]), **options)
    count = len(prompts) * len(one_head.variants) * heads * len(seeds)
    check_range("inputs × edits × metrics × seeds", count, 1, limits.EFFECTS)
    settings = {"function": function.name, "data": digest(function.table), "heads": heads, "seeds": seeds}
    with job.running("ablate", lambda: settings | options | asdict(recipe)):
        runs = train(function, heads, seeds, recipe=recipe, job=job)
        runs.require_solved()
        parts = []
        with progress_bar("ablating", len(runs.solved_seeds)) as bar:
            for seed in runs.solved_seeds:
                part = sweep_heads(runs.model(seed), prompts, **options)
                parts.append(replace(part, variants=part.variants.assign(seed=seed)))
                bar.update()
        job.write(RUNS_FILE, runs.encode)
        command = python_call(
            "ablate_function", repr(function.name), heads=heads, seeds=seeds, **options, top=top, **training
        )
        facts = boolean_facts(function, counted(heads, "head")) | {"Training": counted(len(seeds), "seed")}
        return _function_report(runs, Effects.join(parts), top).published(WhatWasRun(facts, command), job)


def _predicted_drops(runs: Runs, effects: Effects) -> np.ndarray:
    """The closed form of each logit_diff drop, and NaN for other metrics and positions."""
    predicted, signs = np.full(effects.drop.shape, np.nan), runs.functions[0].signs[:, None]
    covered = effects.variants.query("metric == 'logit_diff' and position in ('last', 'query')")
    for (seed, mode), part in covered.groupby(["seed", "mode"]):
        predicted[:, part.index] = signs * runs.lnf(seed).score_drops(mode).numpy()[:, part["head"]]
    return predicted


def _function_report(runs: Runs, effects: Effects, top: int | None) -> Ablation:
    solved, predicted = runs.solved_seeds, _predicted_drops(runs, effects)
    coefficients = runs.coefficients().query("seed in @solved")
    heads = effects.summary().assign(seed=effects.variants["seed"], mode=effects.variants["mode"])
    findings = [f"{len(solved)} of {len(runs.seeds)} seeds get the whole truth table right. Means are over all inputs."]
    needed = {seed: Redundancy(runs.lnf(seed), runs.functions[0]).needed for seed in solved}
    heads["needed"] = [needed[seed][head] for seed, head in zip(heads["seed"], effects.variants["head"], strict=True)]
    plotted, plotted_rows = effects.select(seed=solved[:_PLOTTED_SEEDS]), heads["seed"].isin(solved[:_PLOTTED_SEEDS])
    if top is None:
        stars, starred = _WHAT_NEEDED_MEANS, np.flatnonzero(heads["needed"][plotted_rows])
    else:
        stars, starred = f"Stars mark each seed's {top} largest drops.", plotted.largest(top).index.to_numpy()
    plots = [figures.captioned(plotted.plot_with_stars(starred), stars)]
    if not np.isnan(predicted).all():
        heads["predicted_drop"] = predicted.mean(0)
        error = np.nanmax(np.abs(predicted - effects.drop))
        findings.append(f"The normal form predicts every drop that the hooks measure to within {error:.1e}.")
        labels = ("drop predicted by the LNF (logits)", "drop measured by hooks (logits)")
        scatter = figures.scatter(heads.dropna(), "predicted_drop", "drop", *labels, colour="mode")
        plots.append(
            figures.captioned(
                figures.with_diagonal(scatter), "A point a head. The formula is right if they lie on the diagonal."
            )
        )
    shown = heads.query("seed == @solved[0]").drop(columns=["layer", "clean", "intervened"])
    shown["measured_drop"] = shown.pop("drop")
    highlights = wide_frame(coefficients.query("seed == @solved[0]")).merge(shown)
    note = "Each head adds (A·x + b)/(C·x + d) to the score. Its coefficients are divided by d."
    first = _OneSeed.of(runs.lnf(solved[0]), runs.functions[0], needed[solved[0]])
    sections = [
        Section("Which heads matter?", findings, list(plots)),
        Section(f"The heads of seed {solved[0]}", first.findings(), [note, highlights]),
        Section("Training", evidence=[runs.to_frame()]),
    ]
    runs_table = runs.to_frame().assign(c=runs.terms.c.numpy())
    tables = {"heads": heads, "coefficients": coefficients, "runs": runs_table}
    answers = [_heads_answer(runs, needed), *first.answers(solved[0])]
    title = f"Head ablation: {runs.functions[0].name}, {counted(runs.heads, 'head')}"
    return Ablation(effects, Study(title, sections, tables, answers), highlights)


def _heads_answer(runs: Runs, needed: dict[int, Bool[np.ndarray, " head"]]) -> str:
    """Heads that can each go alone may not go together, so the needed heads may be too few to suffice."""
    function = runs.functions[0]
    solved = f"Training solves {len(needed)} of {counted(len(runs.seeds), 'seed')}"
    if runs.heads > limits.SUBSET_HEADS or len(needed) * len(function.table) * 2**runs.heads > _MOST_SUBSET_VALUES:
        counts, claim = [int(each.sum()) for each in needed.values()], "can't be mean-ablated even alone"
    else:
        counts = [len(Redundancy(runs.lnf(seed), function).smallest_sets("mean")[0]) for seed in needed]
        claim = "suffice, with the others mean-ablated"
    span = str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
    return f"{solved}, in which {span} of the {counted(runs.heads, 'head')} {claim}."


@dataclass(frozen=True)
class _OneSeed:
    """Which heads are needed, and what each computes. `formulas` go by head, the needed ones first."""

    needed: Bool[np.ndarray, " head"]
    others_go_together: bool
    formulas: dict[int, str]
    explanation: Explanation | None

    @classmethod
    def of(cls, lnf: LNF, function: BooleanFunction, needed: Bool[np.ndarray, " head"]) -> "_OneSeed":
        contributions = lnf.contributions().numpy()
        scores = np.where(needed, contributions, contributions.mean(0)).sum(1) + float(lnf.c)
        shown = np.lexsort((-contributions.std(0), ~needed))[:_DESCRIBED_HEADS].tolist()
        if contributions.size <= _MOST_EXPLAINED_VALUES:
            explanation = explain(lnf, function)
            texts = explanation.to_frame()["formula"][shown]
        else:
            explanation, texts = None, describe_heads(lnf.keep(shown)).to_frame()["formula"]
        return cls(
            needed, bool(((scores > 0) == function.table).all()), dict(zip(shown, texts, strict=True)), explanation
        )

    def findings(self) -> list[str]:
        count = int(self.needed.sum())
        findings = [
            f"In the first solved seed, {count} of the {len(self.needed)} heads {'is' if count == 1 else 'are'} needed."
        ]
        if not self.needed.all():
            how = "all together" if self.others_go_together else "one at a time, but not all together"
            findings[0] += f" The others can be mean-ablated {how}."
        spare = "spare" if self.others_go_together else "spare alone"
        for head, formula in self.formulas.items():
            findings.append(f"Head {head} ({'needed' if self.needed[head] else spare}) adds {formula}.")
        untested = f"Each formula explains {EXPLAINED:.0%} of its head's variance. To test them by hooks, call explain."
        return findings + (self.explanation.findings() if self.explanation else [untested])

    def answers(self, seed: int) -> list[str]:
        heads = [head for head in self.formulas if self.needed[head]][:_HEADS_IN_ANSWERS]
        answers = [f"In seed {seed}, the needed head {head} adds {self.formulas[head]}." for head in heads]
        if self.explanation and self.explanation.sentence:
            answers.append(f"Seed {seed} in a sentence: {self.explanation.sentence}")
        return answers
