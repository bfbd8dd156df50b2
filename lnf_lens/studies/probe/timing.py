"""When does each head take its role, and was that fixed at the start?"""

import numpy as np
import pandas as pd

from lnf_lens.boolean.training.history import IN_ROLE
from lnf_lens.boolean.training.runs import Runs
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study

_METHOD = (
    f"A head has its role once its output keeps a correlation of {IN_ROLE} with its final one, over all the inputs. "
    "The sign of C says whether a 1 or a 0 draws its attention. Both are checked twice for each doubling of the steps. "
    "The default recipe itself starts the heads with different signs, and its attention learns slowly."
)


def timing(by_recipe: dict[str, Runs]) -> Study:
    """On each recipe's runs with the fewest heads, which must have kept their history."""
    findings, plots, tables = [], [], []
    for recipe, runs in by_recipe.items():
        if not runs.solved_seeds:
            continue
        histories = {seed: runs.history(seed) for seed in runs.solved_seeds}
        roles = pd.concat([each.roles().assign(seed=seed, recipe=recipe) for seed, each in histories.items()])
        findings.append(_finding(recipe, roles))
        tables.append(roles)
        first = runs.solved_seeds[0]
        caption = f"Seed {first} of the {recipe} recipe. A head has its role from where its line stays above {IN_ROLE}."
        plots.append(figures.captioned(histories[first].plot(), caption))
    if not tables:
        return Study("", [])
    section = Section("When does each head take its role?", findings, [_METHOD, *plots])
    return Study("", [section], {"roles": pd.concat(tables).astype({"kept_c_sign": float})})


def _finding(recipe: str, roles: pd.DataFrame) -> str:
    from_the_start = with_interval(*estimate(roles["role_step"] == 0, roles["seed"]), ".0%")
    share_of_run = np.nanmedian(roles["role_step"] / roles["last_step"].clip(lower=1))
    finding = (
        f"Under the {recipe} recipe, the median head has its role from step {roles['role_step'].median():.0f}, "
        f"{share_of_run:.0%} of the way through its run, and {from_the_start} have it before training."
    )
    signed = roles.dropna(subset="kept_c_sign")
    if signed.empty:
        return finding
    kept = with_interval(*estimate(signed["kept_c_sign"].astype(bool), signed["seed"]), ".0%")
    return (
        f"{finding} Of the heads that start with a sign of C, {kept} never change it; if the start didn't matter, that "
        "would be half at most."
    )
