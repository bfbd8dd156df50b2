"""The trained heads and their controls, described once for all of the probe's questions."""

import numpy as np
import pandas as pd

from lnf_lens.boolean.analysis.descriptions import describe_heads
from lnf_lens.boolean.analysis.redundancy import Redundancy, with_new_values
from lnf_lens.boolean.normal_form.formulas import Average
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.training.runs import Runs

NEEDED, REDUNDANT, CONTROL = "needed", "redundant", "control"
WHAT_A_CONTROL_IS = (
    "A control is a seed's untrained attention, with values fitted by a linear program so that it computes the "
    "function too. What it shares with the trained runs is no mark of training. Some seeds allow no such values."
)
WHAT_THE_KINDS_ARE = (
    "A head is an average of a resting value, with weight 1, and of one value for each bit that is active, with that "
    "bit's weight. Its kind is the simplest formula that explains 95% of its variance: linear (small weights), a gate "
    "(one value if any of its bits is active), a decision list (the heaviest active bit decides), or the average "
    "itself."
)
_COLUMNS = ["seed", "head", "role", "kind", "bits", "largest_weight", "formula"]


def controls(runs: Runs) -> dict[int, LNF]:
    """By seed, for the seeds that have one."""
    starts = runs.untrained()
    fitted = {seed: with_new_values(starts.lnf(seed), runs.functions[0]) for seed in runs.seeds}
    return {seed: lnf for seed, lnf in fitted.items() if lnf is not None}


def described_heads(runs: Runs, fitted: dict[int, LNF]) -> pd.DataFrame:
    """A row for each head of each solved run and of each control. `largest_weight` is a log₁₀."""
    rows = []
    for seed in runs.solved_seeds:
        needed = Redundancy(runs.lnf(seed), runs.functions[0]).needed
        rows += _rows(seed, runs.lnf(seed), [NEEDED if is_needed else REDUNDANT for is_needed in needed])
    for seed, lnf in fitted.items():
        rows += _rows(seed, lnf, [CONTROL] * lnf.heads)
    return pd.DataFrame(rows, columns=_COLUMNS).assign(heads=runs.heads)


def _rows(seed: int, lnf: LNF, roles: list[str]) -> list[tuple]:
    rows = []
    for head, described in enumerate(describe_heads(lnf).heads):
        weights = Average.of_head(lnf.log_s[head].numpy(), lnf.v[head].numpy()).log_weights / np.log(10)
        formula = described.formula
        rows.append((seed, head, roles[head], formula.kind, len(formula.bits), weights.max(), described.text()))
    return rows
