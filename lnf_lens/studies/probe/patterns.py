"""How often each pattern in the coefficients holds, for needed, redundant and untrained heads."""

import pandas as pd

from lnf_lens.boolean.analysis.patterns import MUCH_GREATER, head_patterns, pattern_tests
from lnf_lens.boolean.analysis.redundancy import Redundancy
from lnf_lens.boolean.training.runs import Runs
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study

_METHOD = (
    "Each head adds (A·x + b)/(C·x + d) to the score, and Ã is (A − (b/d)C)/d. "
    f"≫ means more than {MUCH_GREATER:g} times, on every x ≠ 0. “Along” means a cosine beyond ±0.9. A head is needed "
    "if mean-ablating it flips an input. A, and so |A·x|/|b|, moves when a constant is moved between heads, which "
    "changes no score; Ã does not. C < 0 "
    "forces |C·x| < d, so the fair test starts from a head's quiet corner, where its denominator is least: y marks the "
    "bits that differ from that, and b° and d° are the numerator and the denominator there. "
    "These are the runs with the most heads. Intervals count each seed once."
)
_CAPTION = "How often each pattern holds. One marks needed heads if their bar stands clear of both others."


def coefficient_patterns(by_recipe: dict[str, Runs]) -> Study:
    """On each recipe's runs with heads to spare, so that all three sorts of head come from one count of heads."""
    frames = []
    for recipe, runs in by_recipe.items():
        for seed in runs.solved_seeds:
            lnf = runs.lnf(seed)
            kinds = ["needed" if head else "redundant" for head in Redundancy(lnf, runs.functions[0]).needed]
            frames.append(head_patterns(lnf).assign(recipe=recipe, heads=runs.heads, seed=seed, kind=kinds))
        starts = runs.untrained()
        for seed in starts.seeds:
            patterns = head_patterns(starts.lnf(seed))
            frames.append(patterns.assign(recipe=recipe, heads=starts.heads, seed=seed, kind="untrained"))
    heads = pd.concat(frames, ignore_index=True)
    rates = _rates(heads)
    overall = rates.query("c_sign == 'any'")
    plots = [
        figures.captioned(figures.bars(part, "pattern", "share", f"share of heads ({recipe} recipe)", "kind"), _CAPTION)
        for recipe, part in overall.groupby("recipe")
    ]
    by_sign = rates.query("c_sign != 'any' and pattern != 'C > 0'")
    by_sign = by_sign.pivot(index=["recipe", "kind", "c_sign", "count"], columns="pattern", values="share")
    findings = [_finding(recipe, part) for recipe, part in overall.groupby("recipe")]
    evidence = [_METHOD, *plots, by_sign.rename_axis(columns=None).reset_index()]
    section = Section("What patterns do the coefficients show?", findings, evidence)
    return Study("", [section], {"head_patterns": heads, "pattern_rates": rates})


def _rates(heads: pd.DataFrame) -> pd.DataFrame:
    signs = heads["c_sign"].map({1: "positive", -1: "negative", 0: "zero"})
    both = pd.concat([heads.assign(sign="any"), heads.assign(sign=signs)])
    rows = [
        (*key, pattern, len(part), *estimate(holds, part["seed"]))
        for key, part in both.groupby(["recipe", "kind", "sign"])
        for pattern, holds in pattern_tests(part).items()
    ]
    return pd.DataFrame(rows, columns=["recipe", "kind", "c_sign", "pattern", "count", "share", "low", "high"])


def _finding(recipe: str, rates: pd.DataFrame) -> str:
    needed, untrained = (rates[rates["kind"] == kind].set_index("pattern") for kind in ("needed", "untrained"))
    if needed.empty:
        return f"The {recipe} recipe gave no needed head to describe."
    shares = {name: with_interval(row.share, row.low, row.high, ".0%") for name, row in needed.iterrows()}
    apart = needed.index[(needed["low"] > untrained["high"]) | (needed["high"] < untrained["low"])]
    differences = "; ".join(f"{name} ({shares[name]} against {untrained['share'][name]:.0%})" for name in apart)
    return (
        f"Under the {recipe} recipe, from the quiet corner, |A·y| ≫ |b°| holds in {shares['|A·y| ≫ |b°|']} of needed "
        f"heads and |C·y| ≫ d° in {shares['|C·y| ≫ d°']}. From all zeros, they hold in {shares['|A·x| ≫ |b|']} and "
        f"{shares['|C·x| ≫ d']}. Patterns that tell needed heads from untrained ones: "
        f"{differences or 'none, on so many seeds'}."
    )
