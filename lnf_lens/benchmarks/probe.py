"""The probe's findings, over several functions."""

import pandas as pd

from lnf_lens.benchmarks.timing import Rows
from lnf_lens.boolean.training.runs import train
from lnf_lens.report.display import with_interval
from lnf_lens.studies.probe.heads import CONTROL, NEEDED, REDUNDANT, controls, described_heads
from lnf_lens.studies.probe.picks import picked_heads
from lnf_lens.studies.probe.signature import HEAVY, SWITCH, signature_rates
from lnf_lens.studies.probe.spare import predictions_and_ablations, score_predictors

# Each function's H*. The predictor, the ladder and the head penalty were all chosen on other functions.
HELD_OUT = {
    "majority:5": 1,
    "threshold:7:3": 1,
    "exact:5:2": 2,
    "(x1 ^ x2) & x3 | x4 & ~x5": 2,
    "random:5:1": 3,
    "equality:6": 2,
    "multiplexer:6": 3,
    "intersection:6": 2,
    "x1 & x2 | x3 & x4 | x5 & ~x6 & x7": 2,
}
# A symmetric function and a nonsymmetric one for each count of bits from 2 to 6.
BY_SIZE = {
    "x1 ^ x2": 2,
    "x1 & ~x2": 1,
    "exact:3:1": 2,
    "x1 ^ x2 & ~x3": 2,
    "exact:4:2": 2,
    "x1 & x2 | x3 ^ x4": 2,
    "exact:5:2": 2,
    "(x1 ^ x2) & x3 | x4 & ~x5": 2,
    "exact:6:3": 2,
    "intersection:6": 2,
}
_SPARE_HEADS = 3
_RECIPES = ("default", "published")


def _with_their_mean(rows: Rows) -> Rows:
    seen = []
    for row in rows:
        seen.append(row)
        yield row
    yield seen[-1] | {"function": "mean"} | pd.DataFrame(seen).mean(numeric_only=True).to_dict()


def predictor(seeds: int) -> Rows:
    """With H* + 3 heads: how often H* of them are enough on their own, and each predictor's AUROC for mean ablation."""
    for recipe in _RECIPES:
        yield from _with_their_mean(_predicted(recipe, seeds))


def _predicted(recipe: str, seeds: int) -> Rows:
    for name, fewest in HELD_OUT.items():
        runs = train(name, fewest + _SPARE_HEADS, seeds, recipe=recipe)
        if not runs.solved_seeds:
            continue
        heads = predictions_and_ablations(runs)
        row = {"recipe": recipe, "function": name, "solved": len(runs.solved_seeds)}
        row |= picked_heads(runs, heads, fewest).drop(columns="seed").mean().add_suffix(" are enough").to_dict()
        aurocs = score_predictors(heads).query("ablation == 'mean'").set_index("predictor")["auroc"]
        yield row | aurocs.drop("usefulness_zero").to_dict()


def head_penalty(seeds: int) -> Rows:
    """The share of seeds that end solved with exactly H* heads: from H* + 3 under the penalty, and trained at H*."""
    yield from _with_their_mean(_penalised(name, fewest, seeds) for name, fewest in HELD_OUT.items())


def _penalised(name: str, fewest: int, seeds: int) -> dict:
    runs = train(name, fewest + _SPARE_HEADS, seeds, head_penalty=0.1).to_frame()
    minimal = runs["solved"] & (runs["heads_left"] == fewest)
    direct = train(name, fewest, seeds).to_frame()["solved"]
    return {"function": name, "H*": fewest, "under the penalty": minimal.mean(), "trained at H*": direct.mean()}


def signature(seeds: int) -> Rows:
    """With H* + 2 heads: the shares of heads that are switches, and that have a weight above 10."""
    for recipe in _RECIPES:
        for name, fewest in BY_SIZE.items():
            runs = train(name, fewest + 2, seeds, recipe=recipe)
            rates = signature_rates(described_heads(runs, controls(runs)).assign(recipe=recipe))
            cells = {
                (row.trait, row.role): with_interval(row.share, row.low, row.high, ".0%") for row in rates.itertuples()
            }
            wanted = [(trait, role) for trait in (SWITCH, HEAVY) for role in (NEEDED, REDUNDANT, CONTROL)]
            shares = {", ".join(key): cells.get(key, "–") for key in wanted}
            yield {"recipe": recipe, "function": name, "solved": len(runs.solved_seeds), **shares}
