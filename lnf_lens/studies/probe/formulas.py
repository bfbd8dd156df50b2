"""Do the heads' formulas compute the function, and how much detail does that take?"""

import pandas as pd

from lnf_lens.boolean.analysis.explanation import Explanation, enough_details, explained
from lnf_lens.boolean.analysis.xor import curvature_and_slope
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.simplest import EXPLAINED
from lnf_lens.boolean.training.runs import Runs
from lnf_lens.report import figures
from lnf_lens.report.display import counted, with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import proportion
from lnf_lens.studies.study import Study

_MOST_RUNS = 64
_HOOKED_RUNS = 8
_METHOD = (
    "Each head's output is replaced by its formula, on every input. The formulas first explain 95% of each head's "
    "variance, and then 99, 99.9, 99.99 and 100%, until the whole truth table is right. Hooks do that in the first "
    f"{_HOOKED_RUNS} runs of each recipe, and the normal form, which gives the same scores, in the others."
)


def formulas(by_recipe: dict[str, Runs], controls: dict[str, dict[int, LNF]]) -> Study:
    """On each recipe's runs with the fewest heads."""
    rows, findings, answers = [], [], []
    for recipe, runs in by_recipe.items():
        function = runs.functions[0]
        explanations = {seed: _explained(runs, seed) for seed in runs.solved_seeds[:_MOST_RUNS]}
        of_controls = {seed: _least_detail(lnf, function) for seed, lnf in controls[recipe].items()}
        rows += [(recipe, "trained", seed, each.detail, each.sentence) for seed, each in explanations.items()]
        rows += [(recipe, "control", seed, detail, None) for seed, detail in of_controls.items()]
        if explanations:
            share = _first_try([each.detail for each in explanations.values()], "run")
            beside = f", and in {_first_try(list(of_controls.values()), 'control')}" if of_controls else ""
            answers.append(
                f"Under the {recipe} recipe, formulas for the heads compute the function in {share}{beside}."
            )
            findings += _findings(recipe, explanations, list(of_controls.values()))
    table = pd.DataFrame(rows, columns=["recipe", "source", "seed", "detail", "sentence"])
    counts = pd.crosstab([table["recipe"], table["source"]], table["detail"].map("runs that need {:.2%}".format))
    evidence = [_METHOD, counts.rename_axis(columns=None).reset_index()]
    section = Section("What does each head compute?", findings or ["No run was solved."], evidence)
    return Study("", [section], {"explanations": table}, answers[:1])


def _explained(runs: Runs, seed: int) -> Explanation:
    by_hooks = seed in runs.solved_seeds[:_HOOKED_RUNS]
    return explained(runs.lnf(seed), runs.functions[0], runs.model(seed) if by_hooks else None)


def _least_detail(lnf: LNF, function: BooleanFunction) -> float:
    return next((each.least for each in enough_details(lnf, function)), 1.0)


def _first_try(details: list[float], noun: str) -> str:
    share = proportion(details.count(EXPLAINED) / len(details), len(details))
    return f"{with_interval(*share, '.0%')} of {counted(len(details), noun)}"


def _findings(recipe: str, explanations: dict[int, Explanation], of_controls: list[float]) -> list[str]:
    details = [each.detail for each in explanations.values()]
    vetoes = sum(each.sentence is not None for each in explanations.values())
    controls = f"in {_first_try(of_controls, 'control')}" if of_controls else "there is no control"
    seed, first = min(explanations.items(), key=lambda pair: pair[1].detail)
    heads = "; ".join(f"head {row.head} adds {row.formula}" for row in first.to_frame().head(4).itertuples())
    return [
        f"Under the {recipe} recipe, formulas for {EXPLAINED:.0%} of each head's variance compute the function in "
        f"{_first_try(details, 'run')}, and {controls}. In {counted(vetoes, 'run')}, the model is one answer less "
        "some heads' vetoes.",
        f"In its seed {seed}, {heads}. {first.sentence or ''}".strip(),
    ]


def xor_condition(all_runs: list[tuple[str, Runs]]) -> Study:
    """Every run of XOR, solved or not, against the exact condition."""
    rows = []
    for recipe, runs in all_runs:
        for seed, margin in zip(runs.seeds, runs.margins, strict=True):
            rows.append((recipe, runs.heads, seed, margin > 0, *curvature_and_slope(runs.lnf(seed))))
    table = pd.DataFrame(rows, columns=["recipe", "heads", "seed", "solved", "curvature", "slope"])
    meets = table["curvature"] > table["slope"]
    finding = (
        "Heads can compute XOR exactly when their summed curvature exceeds their larger summed slope. That holds in "
        f"{meets[table['solved']].sum()} of {table['solved'].sum()} solved runs, and in "
        f"{meets[~table['solved']].sum()} of the {(~table['solved']).sum()} others."
    )
    shown = table.assign(run=table["recipe"] + table["solved"].map({True: ", solved", False: ", not solved"}))
    figure = figures.scatter(
        shown, "slope", "curvature", "larger summed slope (logits)", "curvature (logits)", colour="run"
    )
    figures.with_diagonal(figure)
    caption = "A point a run. Above the dotted line the heads' linear parts cancel, and their curvature gives XOR."
    section = Section("Why do these heads compute XOR?", [finding], [figures.captioned(figure, caption)])
    return Study("", [section], {"xor_condition": table})
