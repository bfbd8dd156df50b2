"""At the fewest heads: do different seeds find the same solution?"""

import pandas as pd

from lnf_lens.report import figures
from lnf_lens.report.display import counted, with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import proportion
from lnf_lens.studies.probe.heads import CONTROL, WHAT_A_CONTROL_IS, WHAT_THE_KINDS_ARE
from lnf_lens.studies.study import Study

_LEAST_RUNS = 8
_PLOTTED_TYPES = 6
_METHOD = (
    "A run's type lists its heads' kinds, each with the count of bits that its formula uses. So it ignores the order "
    "of the heads and of the bits. The intervals count one pair for every two runs, which errs on the wide side."
)


def solution_types(heads: pd.DataFrame) -> Study:
    """`heads` are those of `described_heads` at the fewest heads, with the column `recipe`."""
    words = heads["kind"].str.replace("_", " ") + " of " + heads["bits"].astype(str)
    source = heads["role"].where(heads["role"] == CONTROL, "trained").rename("source")
    of_runs = words.groupby([heads["recipe"], source, heads["seed"]]).agg(lambda each: " + ".join(sorted(each)))
    of_runs = of_runs.rename("type").reset_index()
    types = of_runs.groupby(["recipe", "source", "type"]).agg(runs=("seed", "size"), first_seed=("seed", "first"))
    types = types.reset_index().sort_values(["recipe", "source", "runs"], ascending=[True, False, False])
    types["share"] = types["runs"] / types.groupby(["recipe", "source"])["runs"].transform("sum")

    findings, plots = [], []
    for recipe, part in types.groupby("recipe"):
        findings.append(_finding(str(recipe), part))
        shown = part[part["type"].isin(part["type"].drop_duplicates().head(_PLOTTED_TYPES))]
        bars = figures.bars(shown, "type", "share", f"share of runs ({recipe} recipe)", "source")
        plots.append(
            figures.captioned(
                bars, "The commonest types. Training would favour a type only if its bar stood far above the control's."
            )
        )
    evidence = [WHAT_THE_KINDS_ARE, WHAT_A_CONTROL_IS, _METHOD, *plots, types]
    section = Section("At the fewest heads, do solutions recur?", findings or ["No run was solved."], evidence)
    return Study("", [section], {"solution_types": types})


def same_type(runs_of_each_type: pd.Series) -> tuple[float, float, float]:
    """The chance that two different runs have one type. Taking all pairs varies less than taking disjoint ones."""
    total = int(runs_of_each_type.sum())
    alike = (runs_of_each_type * (runs_of_each_type - 1)).sum() / (total * (total - 1))
    return proportion(alike, total // 2)


def _finding(recipe: str, types: pd.DataFrame) -> str:
    trained, control = (types[types["source"] == source] for source in ("trained", CONTROL))
    runs, controls = int(trained["runs"].sum()), int(control["runs"].sum())
    if runs < _LEAST_RUNS:
        return f"The {recipe} recipe solved {counted(runs, 'seed')}, too few to test whether solutions recur."
    commonest, ours = trained.iloc[0], same_type(trained["runs"])
    found = (
        f"Under the {recipe} recipe, {runs} solved runs fall into {counted(len(trained), 'type')}. The commonest is "
        f"“{commonest['type']}”, with {commonest['share']:.0%}. Two runs share a type with a chance of "
        f"{with_interval(*ours, '.0%')}"
    )
    if controls < _LEAST_RUNS:
        return f"{found}. With {counted(controls, 'control')}, there are too few to compare with."
    theirs = same_type(control["runs"])
    verdict = "clearly more" if ours[1] > theirs[2] else "clearly less" if ours[2] < theirs[1] else "not clearly more"
    return f"{found}, which is {verdict} than for {controls} controls, at {with_interval(*theirs, '.0%')}."
