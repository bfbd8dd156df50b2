"""With more heads than needed: predictions from the coefficients, tested by hooks, and the exact answers."""

from collections import defaultdict
from typing import NamedTuple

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
from lnf_lens.studies.probe.picks import picked_heads, picks_finding
from lnf_lens.studies.study import Study

PREDICTORS = ("usefulness", "usefulness_zero", "centre_slope", "a_norm", "ov_norm", "attention_focus", "random")
_PROBES = {"mean": "usefulness", "zero": "usefulness_zero"}
_LONGER = 10
# On so few inputs, checking the fast path costs more than it saves.
_FEW_BITS = 5
_IN_WORDS = {
    "usefulness_zero": "usefulness for zeroing",
    "centre_slope": "slope at the centre",
    "a_norm": "length of A/d",
    "ov_norm": "size of the value weights",
    "attention_focus": "focus of attention",
}
_METHOD = (
    "Usefulness comes from a head's coefficients alone. It is the size of the head's mean-ablation effect, so it ranks "
    "the needed heads well almost by construction. The fair test is whether the top heads are enough on their own, "
    "under any threshold. The other predictors are simpler ones to compare with."
)


def predictions_and_ablations(runs: Runs) -> pd.DataFrame:
    """A row for each head of each solved seed: its predictors, and the share of inputs that hooks show it to flip."""
    function = runs.functions[0]
    prompts = Prompts.from_function(function)
    present = presence(torch.from_numpy(function.inputs))
    frames = []
    for seed in runs.solved_seeds:
        model = runs.model(seed)
        lnf = LNF.from_model(model)
        attention_entropy = torch.special.entr(attention(lnf.log_s, present)).sum(2)
        heads = predict_usefulness(lnf).assign(
            seed=seed,
            ov_norm=lnf.OV.norm(dim=(1, 2)).numpy(),
            attention_focus=-attention_entropy.mean(1).numpy(),
            random=np.random.default_rng(seed).random(lnf.heads),
        )
        effects = sweep_heads(model, prompts, list(_PROBES), "accuracy", fast=function.bits > _FEW_BITS)
        for mode in _PROBES:
            heads[f"{mode}_flipped"] = effects.select(mode=mode).drop.mean(0)
        frames.append(heads)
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
            row = {"ablation": mode, "predictor": name, "needed": needed.mean()}
            if needed.any() and not needed.all():
                row["auroc"] = roc_auc_score(needed, heads[name])
                row["low"], row["high"] = _auroc_interval(heads[name], needed, heads["seed"], row["auroc"])
                row["spearman"] = spearmanr(heads[name], flipped).statistic
            rows.append(row)
    return pd.DataFrame(rows, columns=["ablation", "predictor", "needed", "auroc", "low", "high", "spearman"])


def _auroc_interval(scores: pd.Series, needed: np.ndarray, seeds: pd.Series, auroc: float) -> np.ndarray:
    """Bootstraps each head's influence on the AUROC: how it ranks against the heads of the other class."""
    if auroc in (0, 1):
        # Every head ranks alike, which leaves no spread to go by.
        return np.full(2, np.nan)
    outranked = (scores.rank() - scores.groupby(needed).rank()).to_numpy()
    placement = np.where(needed, outranked / (~needed).sum(), 1 - outranked / needed.sum())
    influence = (placement - auroc) / np.where(needed, needed.mean(), 1 - needed.mean())
    _, low, high = Sample(seeds).interval(influence[:, None])
    return (auroc + np.concatenate([low, high])).clip(0, 1)


class _Exact(NamedTuple):
    """The exact answers, as a row a run, a row a head, and a row a flipped input."""

    smallest_sets: pd.DataFrame
    shapley: pd.DataFrame
    flips: pd.DataFrame


def _exact(runs: Runs) -> _Exact:
    per_run, per_head, flips = [], [], []
    for seed in runs.solved_seeds:
        analysis = Redundancy(runs.lnf(seed), runs.functions[0])
        is_needed = analysis.needed
        row: dict[str, object] = {"seed": seed, "spare_alone": int((~is_needed).sum())}
        for refit in REFITS:
            sets = analysis.smallest_sets(refit)
            row[f"fewest_{refit}"] = len(sets[0])
            row[f"sets_{refit}"] = " ".join(str(list(heads)) for heads in sets)
        per_run.append(row)
        per_head.append(analysis.to_frame().assign(seed=seed))
        flips += [analysis.flips(mode).assign(seed=seed, ablation=mode) for mode in _PROBES]
    smallest_sets = pd.DataFrame(per_run)
    smallest_sets["spare_together"] = runs.heads - smallest_sets["fewest_mean"]
    return _Exact(smallest_sets, pd.concat(per_head), pd.concat(flips))


def spare_heads(by_recipe: dict[str, Runs], fewest: int, job: Job) -> Study:
    """`fewest` is H*. At least one recipe must have solved a seed."""
    pick_findings, prediction_findings, exact_findings, plots = [], [], [], []
    parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for recipe, runs in by_recipe.items():
        if not runs.solved_seeds:
            prediction_findings.append(f"The {recipe} recipe solved no seed with {runs.heads} heads.")
            continue
        heads = predictions_and_ablations(runs)
        scores = score_predictors(heads)
        prediction_findings += [_prediction_finding(recipe, runs.heads, mode, scores) for mode in _PROBES]
        plots += _prediction_plots(recipe, heads, scores)
        picks = picked_heads(runs, heads, fewest)
        pick_findings.append(picks_finding(recipe, runs.heads, fewest, picks))
        parts["picks"].append(picks.assign(recipe=recipe))
        parts["predictions"].append(heads.assign(recipe=recipe))
        parts["predictor_scores"].append(scores.assign(recipe=recipe))

        stages = {"finished": runs}
        if not runs.recipe.head_penalty:
            stages[f"{_LONGER}× the steps"] = runs.prolonged(_LONGER, job)
        for stage, staged_runs in stages.items():
            if not staged_runs.solved_seeds:
                continue
            exact = _exact(staged_runs)
            exact_findings.append(_exact_finding(recipe, stage, runs.heads, exact.smallest_sets))
            for name, table in exact._asdict().items():
                parts[name].append(table.assign(stage=stage, recipe=recipe))

    tables = {name: pd.concat(frames) for name, frames in parts.items()}
    prediction_findings = pick_findings + prediction_findings
    prediction_evidence = [_METHOD, *plots, tables["predictor_scores"].replace({"predictor": _IN_WORDS})]
    sections = [
        Section("Do the coefficients predict which heads are needed?", prediction_findings, prediction_evidence),
        Section("How many heads can go?", exact_findings),
    ]
    return Study("", sections, tables, pick_findings[:1])


def _prediction_plots(recipe: str, heads: pd.DataFrame, scores: pd.DataFrame) -> list[figures.Figure]:
    shown = heads.assign(log_usefulness=np.log10(heads["usefulness"].clip(1e-6)))
    labels = (f"predicted usefulness, log₁₀ ({recipe} recipe)", "share of inputs flipped by mean ablation")
    scatter = figures.scatter(shown, "log_usefulness", "mean_flipped", *labels)
    plots = [figures.captioned(scatter, "A point a head. Spare heads lie on the floor, and should be to the left.")]
    if scores["auroc"].notna().any():
        named = scores.replace({"predictor": _IN_WORDS})
        bars = figures.bars(named, "predictor", "auroc", f"AUROC ({recipe} recipe)", "ablation")
        plots.append(
            figures.captioned(bars, "How well each predictor tells the heads whose ablation breaks the table.")
        )
    return plots


def _prediction_finding(recipe: str, heads: int, mode: str, scores: pd.DataFrame) -> str:
    own = scores[scores["ablation"] == mode].set_index("predictor")
    probe = own.loc[_PROBES[mode]]
    others = own.drop(list(_PROBES.values()))["auroc"]
    opening = (
        f"With {heads} heads and the {recipe} recipe, {mode} ablation breaks the table for {probe.needed:.0%} of heads"
    )
    if np.isnan(probe.auroc):
        return f"{opening}, so there is nothing to predict; try more extra heads."
    rival = _IN_WORDS.get(str(others.idxmax()), others.idxmax())
    return (
        f"{opening}. The AUROC of usefulness is {with_interval(probe.auroc, probe.low, probe.high)} and its rank "
        "correlation "
        f"{probe.spearman:.2f}; the best simpler predictor, {rival}, has {others.max():.2f}."
    )


def _exact_finding(recipe: str, stage: str, heads: int, runs: pd.DataFrame) -> str:
    alone, together = (
        with_interval(*estimate(runs[name], runs["seed"]), ".1f") for name in ("spare_alone", "spare_together")
    )
    return (
        f"{recipe.capitalize()} recipe, {stage}: of {heads} heads, {alone} can be mean-ablated one at a time and "
        f"{together} together."
    )
