"""The real test of a predictor: do the heads that it picks compute the function on their own?"""

import math

import pandas as pd

from lnf_lens.boolean.analysis.redundancy import Redundancy
from lnf_lens.boolean.training.runs import Runs
from lnf_lens.report.display import counted, with_interval
from lnf_lens.statistics import estimate


def picked_heads(runs: Runs, predictions: pd.DataFrame, count: int) -> pd.DataFrame:
    """A row a solved seed: whether its `count` most useful heads are enough, whether any so many are, and what share.

    The threshold may be refitted, which covers putting the other heads' means in their place.
    """
    rows = []
    for seed, heads in predictions.groupby("seed"):
        picked = tuple(sorted(heads.nlargest(count, "usefulness")["head"]))
        enough = Redundancy(runs.lnf(seed), runs.functions[0]).enough_sets(count)
        rows.append((seed, picked in enough, bool(enough), len(enough) / math.comb(runs.heads, count)))
    return pd.DataFrame(rows, columns=["seed", "picked", "best", "random"])


def picks_finding(recipe: str, heads: int, count: int, picks: pd.DataFrame) -> str:
    picked = with_interval(*estimate(picks["picked"], picks["seed"]), ".0%")
    return (
        f"Under the {recipe} recipe, keeping the {count} of {heads} heads that the coefficients rank highest computes "
        f"the function in {picked} of {counted(len(picks), 'run')}, where a random choice does in "
        f"{picks['random'].mean():.0%} and the best choice in {picks['best'].mean():.0%}."
    )
