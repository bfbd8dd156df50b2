"""With more heads than needed: predictions from the coefficients, tested by hooks, and the exact answers."""

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from lnf_lens.boolean.analysis.redundancy import REFITS, Redundancy
from lnf_lens.boolean.analysis.usefulness import predict_usefulness
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.terms import attention, presence
from lnf_lens.boolean.training.runs import Runs
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.jobs.job import Job
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import Sample, estimate
from lnf_lens.studies.study import Study

PREDICTORS = ("usefulness", "usefulness_zero", "centre_slope", "a_norm", "ov_norm", "attention_focus", "random")
_PROBES = {"mean": "usefulness", "zero": "usefulness_zero"}
_LONGER = 10


def predictions_and_ablations(runs: Runs) -> pd.DataFrame:
    """A row for each head of each solved seed: its predictors, and the share of inputs that hooks show it to flip."""
    function, frames = runs.functions[0], []
    prompts, present = Prompts.from_function(function), presence(torch.from_numpy(function.inputs))
    for seed in runs.solved_seeds:
        model = runs.model(seed)
        lnf, effects = LNF.from_model(model), sweep_heads(model, prompts, list(_PROBES), "accuracy")
        frames.append(
            predict_usefulness(lnf).assign(
                seed=seed,
                ov_norm=lnf.OV.norm(dim=(1, 2)).numpy(),
                attention_focus=-torch.special.entr(attention(lnf.log_s, present)).sum(2).mean(1).numpy(),
                random=np.random.default_rng(seed).random(lnf.heads),
                **{f"{mode}_flipped": effects.select(mode=mode).drop.mean(0) for mode in _PROBES},
            )
        )
    return pd.concat(frames, ignore_index=True)


def score_predictors(heads: pd.DataFrame) -> pd.DataFrame:
    """AUROC for "ablating this head breaks the truth table", and rank correlation with the share flipped.

    Both are NaN where all heads or none are needed. The interval is DeLong's, over seeds.
    """
    rows = []
    for mode in _PROBES:
        flipped = heads[f"{mode}_flipped"]
        needed = (flipped > 0).to_numpy()
        for name in PREDICTORS:
            scores = [np.nan] * 4
            if needed.any() and not needed.all():
                auroc = roc_auc_score(needed, heads[name])
                scores = [
                    auroc,
                    *_auroc_interval(heads[name], needed, heads["seed"], auroc),
                    spearmanr(heads[name], flipped)[0],
                ]
            rows.append((mode, name, needed.mean(), *scores))
    return pd.DataFrame(rows, columns=["ablation", "predictor", "needed", "auroc", "low", "high", "spearman"])


def _auroc_interval(scores: pd.Series, needed: np.ndarray, seeds: pd.Series, auroc: float) -> np.ndarray:
    """Bootstraps each head's influence on the AUROC: how it ranks against the heads of the other class."""
    outranked = (scores.rank() - scores.groupby(needed).rank()).to_numpy()
    placement = np.where(needed, outranked / (~needed).sum(), 1 - outranked / needed.sum())
    influence = (placement - auroc) / np.where(needed, needed.mean(), 1 - needed.mean())
    return (auroc + np.concatenate(Sample(seeds).interval(influence[:, None])[1:])).clip(0, 1)


def _exact(runs: Runs) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """A row a run, a row a head, and a row a flipped input."""
    per_run, per_head, flips = [], [], []
    for seed in runs.solved_seeds:
        analysis = Redundancy(runs.lnf(seed), runs.functions[0])
        row: dict[str, object] = {"seed": seed, "spare_alone": int((~analysis.flipped("mean").any(0)).sum())}
        for refit in REFITS:
            sets = analysis.smallest_sets(refit)
            row |= {f"fewest_{refit}": len(sets[0]), f"sets_{refit}": " ".join(map(str, map(list, sets)))}
        per_run.append(row)
        per_head.append(analysis.to_frame().assign(seed=seed))
        flips += [analysis.flips(mode).assign(seed=seed, ablation=mode) for mode in _PROBES]
    sets = pd.DataFrame(per_run)
    return sets.assign(spare_together=runs.heads - sets["fewest_mean"]), pd.concat(per_head), pd.concat(flips)


def spare_heads(by_recipe: dict[str, Runs], job: Job) -> Study:
    predicted, exact, plots, tables = [], [], [], []
    for recipe, runs in by_recipe.items():
        if not runs.solved_seeds:
            predicted.append(f"The {recipe} recipe solved no seed with {runs.heads} heads.")
            continue
        heads = predictions_and_ablations(runs)
        scores = score_predictors(heads)
        predicted += [_prediction_finding(recipe, runs.heads, mode, scores) for mode in _PROBES]
        shown = heads.assign(log_usefulness=np.log10(heads["usefulness"].clip(1e-6)))
        labels = (f"predicted usefulness, log₁₀ ({recipe} recipe)", "share of inputs flipped by mean ablation")
        plots.append(figures.scatter(shown, "log_usefulness", "mean_flipped", *labels))
        if scores["auroc"].notna().any():
            plots.append(figures.bars(scores, "predictor", "auroc", f"AUROC ({recipe} recipe)", "ablation"))
        stages = {"finished": runs, f"{_LONGER}× the steps": runs.prolonged(_LONGER, job)}
        found = {stage: _exact(each) for stage, each in stages.items() if each.solved_seeds}
        exact += [_exact_finding(recipe, stage, runs.heads, frames[0]) for stage, frames in found.items()]
        staged = [pd.concat([frames[k].assign(stage=stage) for stage, frames in found.items()]) for k in range(3)]
        tables.append([table.assign(recipe=recipe) for table in (heads, scores, *staged)])
    names = ("predictions", "predictor_scores", "smallest_sets", "shapley", "flips")
    joined = {name: pd.concat(parts) for name, parts in zip(names, zip(*tables, strict=True), strict=True)}
    means = (
        joined["smallest_sets"].drop(columns="seed").groupby(["recipe", "stage"], sort=False).mean(numeric_only=True)
    )
    sections = [
        Section("Do the coefficients predict which heads are needed?", predicted, [*plots, joined["predictor_scores"]]),
        Section("How many heads can go?", exact, ["Means over runs:", means.reset_index()]),
    ]
    return Study("", sections, joined)


def _prediction_finding(recipe: str, heads: int, mode: str, scores: pd.DataFrame) -> str:
    own = scores[scores["ablation"] == mode].set_index("predictor")
    probe, others = own.loc[_PROBES[mode]], own.drop(list(_PROBES.values()))["auroc"]
    opening = (
        f"With {heads} heads and the {recipe} recipe, {mode} ablation breaks the table for {probe.needed:.0%} of heads"
    )
    if np.isnan(probe.auroc):
        return f"{opening}, so there is nothing to predict; try more extra heads."
    return (
        f"{opening}. The probe's AUROC is {with_interval(probe.auroc, probe.low, probe.high)} and its rank correlation "
        f"{probe.spearman:.2f}; the best simpler predictor, {others.idxmax()}, has AUROC {others.max():.2f}."
    )


def _exact_finding(recipe: str, stage: str, heads: int, runs: pd.DataFrame) -> str:
    alone, together = (
        with_interval(*estimate(runs[name], runs["seed"]), ".1f") for name in ("spare_alone", "spare_together")
    )
    return (
        f"{recipe.capitalize()} recipe, {stage}: of {heads} heads, {alone} can be mean-ablated one at a time and "
        f"{together} together. With the numerators refitted, {runs['fewest_numerators'].mean():.1f} heads suffice."
    )
