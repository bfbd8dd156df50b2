"""The main job: which heads matter, in a Boolean model or in a language model."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from lnf_lens import limits
from lnf_lens.boolean.analysis.descriptions import describe_heads
from lnf_lens.boolean.analysis.explanation import explain
from lnf_lens.boolean.analysis.redundancy import Redundancy
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.normal_form.coefficients import wide_frame
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.simplest import EXPLAINED
from lnf_lens.boolean.training.runs import RUNS_FILE, Runs, check_seeds, choose_recipe, train
from lnf_lens.digest import digest
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import Metrics, choose_metrics
from lnf_lens.engine.parts import check_layers
from lnf_lens.errors import check_range
from lnf_lens.interventions.effects import EFFECTS_FILE, Effects
from lnf_lens.interventions.modes import Layers, Modes, Names, Positions, listed
from lnf_lens.interventions.sweep import sweep_components, sweep_heads
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.progress import progress_bar
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study
from lnf_lens.tables.write import csv_bytes

_PLOTTED_SEEDS = 32
_DESCRIBED_HEADS = 8
# Beyond so many inputs × heads, the test of the formulas would take longer than the sweep.
_MOST_EXPLAINED_VALUES = 2**14
_WHAT_NEEDED_MEANS = (
    "Gold stars mark the heads that are needed: replacing one by its mean gets some input wrong. A needed head's mean "
    "drop can be small or negative, since it helps on some inputs and hinders on others."
)


@dataclass(frozen=True, eq=False, repr=False)
class Ablation(Shown):
    """A sweep with its report: `effects`, the `highlights` that are worth printing, and the whole `study`.

    >>> ll.ablate_function("x1 ^ x2").study.save_report("xor.html")
    """

    effects: Effects
    study: Study
    highlights: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """A row for each head."""
        return self.study.tables["heads"]

    def plot(self) -> figures.Figure:
        """The heatmap, with stars on the largest effects."""
        return self.study.figures[0]

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return "\n".join([self.study.title, *self.study.to_frame()["finding"]]), self.highlights

    def _publish(self, job: Job) -> "Ablation":
        job.write("effects.csv", lambda: csv_bytes(self.effects.frames()))
        job.write(EFFECTS_FILE, self.effects.encode)
        self.study.publish(job)
        return self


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
    recipe, prompts = choose_recipe(training.pop("recipe", "default"), **training), Prompts.from_function(function)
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
        return _function_report(runs, Effects.join(parts), top)._publish(job)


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
        stars, starred = f"Gold stars mark each seed's largest drops, {top} at most.", plotted.top(top).index.to_numpy()
    plots = [plotted.plot_with_stars(starred)]
    if not np.isnan(predicted).all():
        heads["predicted_drop"] = predicted.mean(0)
        error = np.nanmax(np.abs(predicted - effects.drop))
        findings.append(f"The normal form predicts every drop that the hooks measure to within {error:.1e}.")
        labels = ("drop predicted by the LNF (logits)", "drop measured by hooks (logits)")
        plots.append(figures.scatter(heads.dropna(), "predicted_drop", "drop", *labels, colour="mode"))
    shown = heads.query("seed == @solved[0]").drop(columns=["layer", "clean", "intervened"])
    shown["measured_drop"] = shown.pop("drop")
    highlights = wide_frame(coefficients.query("seed == @solved[0]")).merge(shown)
    note = "Each head adds (A·x + b)/(C·x + d) to the score. Its coefficients are divided by d."
    of_first_seed = _head_findings(runs.lnf(solved[0]), runs.functions[0], needed[solved[0]])
    sections = [
        Section("Which heads matter?", findings, [stars, *plots]),
        Section(f"The heads of seed {solved[0]}", of_first_seed, [note, highlights]),
        Section("Training", evidence=[runs.to_frame()]),
    ]
    runs_table = runs.to_frame().assign(c=runs.terms.c.numpy())
    tables = {"heads": heads, "coefficients": coefficients, "runs": runs_table}
    return Ablation(
        effects, Study(f"Head ablation: {runs.functions[0].name}, {runs.heads} heads", sections, tables), highlights
    )


def _head_findings(lnf: LNF, function: BooleanFunction, needed: Bool[np.ndarray, " head"]) -> list[str]:
    """Which heads are needed, and what each computes."""
    contributions, count = lnf.contributions().numpy(), int(needed.sum())
    findings = [f"In the first solved seed, {count} of the {lnf.heads} heads {'is' if count == 1 else 'are'} needed."]
    if not needed.all():
        scores = np.where(needed, contributions, contributions.mean(0)).sum(1) + float(lnf.c)
        together = ((scores > 0) == function.table).all()
        how = "all together" if together else "one at a time, but not all together"
        findings[0] += f" The others can be mean-ablated {how}."
    explanation = explain(lnf, function) if contributions.size <= _MOST_EXPLAINED_VALUES else None
    # The needed heads first, and then by how much they vary.
    shown = np.lexsort((-contributions.std(0), ~needed))[:_DESCRIBED_HEADS].tolist()
    described = describe_heads(lnf.keep(shown), explanation.detail if explanation else EXPLAINED).to_frame()
    for head, formula in zip(shown, described["formula"], strict=True):
        findings.append(f"Head {head} ({'needed' if needed[head] else 'spare'}) adds {formula}.")
    untested = f"Each formula explains {EXPLAINED:.0%} of its head's variance. To test them by hooks, call explain."
    return findings + (explanation.findings() if explanation else [untested])


def ablate_model(
    model: Model,
    prompts: Prompts,
    mode: Names = "zero",
    metric: Metrics = None,
    *,
    component: Names = "head",
    layers: Layers = None,
    position: Positions = "last",
    reference: Prompts | None = None,
    per_position: bool = False,
    top: int = 5,
    job: Job | None = None,
) -> Ablation:
    """A sweep over any `component` of `sweep_heads`, `sweep_layers` or `sweep_neurons` ("neuron"), with a report.

    >>> ll.ablate_model(lm, prompts, ["zero", "patch"], job=ll.Job("heads")).plot()
    """
    engine, metrics = Engine(model, prompts, job=job), choose_metrics(prompts, metric)
    modes = Modes(reference=reference, per_position=per_position)
    options: dict[str, Any] = {"component": listed(component), "mode": listed(mode), "position": listed(position)}
    options["layers"] = check_layers(engine.adapter, layers)
    with engine.running("ablate", (metrics, modes), **options, metric=[each.name for each in metrics]):
        effects = sweep_components(engine, **options, metric=metrics, modes=modes)
        stars = effects.top(top).drop(columns="significant", errors="ignore")
        highlights = stars if len(stars) else effects._preview()[1]
        tables = {"heads": effects.summary(), "prompts": prompts.to_frame(tokens=True)}
        findings = _model_findings(effects, top) + _token_findings(prompts)
        parts = {"head": "heads", "neuron": "neurons"}.get("".join(options["component"]), "parts")
        section = Section(f"Which {parts} matter?", findings, [effects.plot(top), highlights])
        shown = ["prompt", "answer", "scored_answer", "foil", "scored_foil", "source", "counterfactual"]
        first = tables["prompts"].head(5).filter(shown)
        examples = Section("The first prompts", evidence=[first])
        study = Study(f"Head ablation: {model.cfg.model_name}", [section, examples], tables)
        return Ablation(effects, study, highlights)._publish(engine.job)


def _token_findings(prompts: Prompts) -> list[str]:
    findings = []
    for name, side in {"prompts": prompts, "counterfactuals": prompts.counterfactual}.items():
        if side is not None and side.cut_back is not None and side.cut_back.any():
            findings.append(
                f"{int(side.cut_back.sum()):,} of {len(side):,} {name} end inside a token, so their last characters "
                "are scored as part of the answer. prompts.csv gives the tokens."
            )
    return findings


def _model_findings(effects: Effects, top: int) -> list[str]:
    summary, units = effects.summary(), effects.sample.units
    path = "fast sweep" if effects.path == "fast" else f"plain path, because {effects.plain_because}"
    findings = [
        f"{len(effects.examples):,} prompts on the {path}. Rounding alone moves a no-op by {effects.noise:.1e}."
    ]
    if "significant" in summary:
        findings.append(
            f"{int(summary['significant'].sum()):,} of {len(summary):,} effects can be told from zero on these "
            f"{units:,} independent prompts or groups, allowing for testing them all. Stars go to the largest "
            f"{top} of those."
        )
    return findings
