"""Which kinds and weights do needed, redundant and control heads have?"""

import numpy as np
import pandas as pd

from lnf_lens.report import figures
from lnf_lens.report.display import counted, with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.probe.heads import CONTROL, NEEDED, REDUNDANT
from lnf_lens.studies.study import Study

_KINDS = ("constant", "linear", "gate", "decision_list", "average")
_LEAST_SEEDS = 8
SWITCH, HEAVY = "switch", "a weight above 10"
_METHOD = (
    "These are the runs with the most heads. A switch is a gate or a decision list. Intervals count each seed once."
)


def signature_rates(heads: pd.DataFrame) -> pd.DataFrame:
    """For each recipe and role: the share of heads that are of each kind, that are switches, and that are heavy."""
    rows = []
    for (recipe, role), part in heads.groupby(["recipe", "role"]):
        traits = {kind.replace("_", " "): part["kind"] == kind for kind in _KINDS}
        traits[SWITCH] = part["kind"].isin(["gate", "decision_list"])
        traits[HEAVY] = part["largest_weight"] > 1
        rows += [
            (recipe, role, trait, len(part), part["seed"].nunique(), *estimate(has, part["seed"]))
            for trait, has in traits.items()
        ]
    return pd.DataFrame(rows, columns=["recipe", "role", "trait", "count", "seeds", "share", "low", "high"])


def signature(heads: pd.DataFrame) -> Study:
    """`heads` are those of `described_heads` with heads to spare, and have the column `recipe`."""
    rates, findings, plots, answers = signature_rates(heads), [], [], []
    for recipe, part in rates.groupby("recipe"):
        by_role = {role: rows.set_index("trait") for role, rows in part.groupby("role")}
        if NEEDED not in by_role:
            findings.append(f"The {recipe} recipe gave no needed head to describe.")
            continue
        findings += [_finding(str(recipe), by_role, other) for other in (REDUNDANT, CONTROL)]
        answers.append(_answer(str(recipe), by_role))
        bars = figures.bars(part, "trait", "share", f"share of heads ({recipe} recipe)", "role")
        plots.append(figures.captioned(bars, "A signature is a trait whose needed bar stands clear of both others."))
        own = heads[heads["recipe"] == recipe].assign(weight=np.clip(heads["largest_weight"], -4, 12))
        label = f"a head's largest weight, as a power of 10 ({recipe} recipe)"
        caption = "Right of 0 a head can switch, and left of it a head adds. Weights beyond the ends are drawn at them."
        plots.append(figures.captioned(figures.histograms(own, "weight", label, "heads", "role"), caption))
    section = Section("Do needed heads have a signature?", findings, [_METHOD, *plots])
    answer = [f"Gates or decision lists are {'; '.join(answers)}."] if answers else []
    return Study("", [section], {"signature": rates}, answer)


def _share(rates: pd.DataFrame, trait: str) -> str:
    row = rates.loc[trait]
    return with_interval(row["share"], row["low"], row["high"], ".0%")


def _answer(recipe: str, by_role: dict) -> str:
    others = [
        f"{by_role[role]['share'][SWITCH]:.0%} of {role} heads" for role in (REDUNDANT, CONTROL) if role in by_role
    ]
    against = f", against {' and '.join(others)}" if others else ""
    return f"{by_role[NEEDED]['share'][SWITCH]:.0%} of needed heads under the {recipe} recipe{against}"


def _finding(recipe: str, by_role: dict, role: str) -> str:
    if role not in by_role:
        return f"Under the {recipe} recipe there is no {role} head to compare with."
    needed, other = by_role[NEEDED], by_role[role]
    if (fewest := int(min(needed["seeds"].iloc[0], other["seeds"].iloc[0]))) < _LEAST_SEEDS:
        return f"Under the {recipe} recipe, {counted(fewest, 'seed')} can't tell needed heads from {role} ones."
    apart = needed.index[(needed["low"] > other["high"]) | (needed["high"] < other["low"])]
    traits = "; ".join(f"{trait}, {_share(needed, trait)} against {_share(other, trait)}" for trait in apart)
    return f"Under the {recipe} recipe, these traits tell needed heads from {role} ones: {traits or 'none'}."
