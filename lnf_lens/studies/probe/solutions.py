"""At the minimum head count: do different seeds find the same solution?"""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch

from lnf_lens.boolean.analysis.patterns import slopes, without_constants
from lnf_lens.boolean.analysis.solutions import TYPE_DISTANCE, Comparison, profile
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.training.runs import Runs
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study

# Comparing every pair is quadratic.
_MOST_RUNS = 128
_LEAST_BLOCKS = 6
_BLOCK_RUNS = 8
_PLOTTED_RUNS = 32
_PLOTTED_TYPES = 4
_METHOD = (
    "A model's profile is each head's contribution over the cube, less its mean, scaled to length 1. Distances are "
    "between profiles, after the best choice of head order and symmetry of f. Runs of one type are within "
    f"{TYPE_DISTANCE} on average, and their count depends much on that cut. Ã is (A − (b/d)C)/d, which the "
    "arbitrary constant does not move. Each head's Ã and C are drawn relative to their largest entry."
)


def solution_types(by_recipe: dict[str, Runs]) -> Study:
    """The probe's first experiment. Its control is the same seeds before training."""
    findings, evidence = [], []
    parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for recipe, runs in by_recipe.items():
        seeds = runs.solved_seeds[:_MOST_RUNS]
        if len(seeds) < 2:
            findings.append(f"The {recipe} recipe solved {len(seeds)} seed(s), too few to compare.")
            continue
        starts = runs.untrained()
        trained = Comparison(runs.functions[0], [runs.lnf(seed) for seed in seeds])
        untrained = Comparison(runs.functions[0], [starts.lnf(seed) for seed in seeds])
        heads, coefficients = _aligned(trained, seeds)
        types = _types(trained, seeds, heads)
        findings.append(_finding(recipe, trained, untrained))
        parts["solution_types"].append(types.assign(recipe=recipe))
        parts["aligned_heads"].append(heads.assign(recipe=recipe))
        parts["aligned_coefficients"].append(coefficients.assign(recipe=recipe))
        evidence += [
            f"The {recipe} recipe:",
            types.head(8),
            _coefficient_map(coefficients),
            _contribution_map(trained, seeds),
        ]
    section = Section("At the minimum head count, do solutions recur?", findings, [_METHOD, *evidence])
    return Study("", [section], {name: pd.concat(frames) for name, frames in parts.items()})


def _finding(recipe: str, trained: Comparison, untrained: Comparison) -> str:
    count = len(trained.models)
    if count < 2 * _LEAST_BLOCKS:
        return f"The {recipe} recipe solved {count} seeds, too few to test whether solutions recur."
    # Neighbours share their distance, so runs are compared within separate blocks, which are independent.
    blocks = np.arange(count) % max(_LEAST_BLOCKS, count // _BLOCK_RUNS)
    near = trained.nearest(blocks)
    closer, low, high = estimate(untrained.nearest(blocks) - near, blocks)
    how = "more" if low > 0 else "not clearly more"
    verdict = f"Solutions are {how} alike than untrained runs, which don't compute f,"
    partial = "" if trained.all_symmetries else f" Only {len(trained.symmetries):,} of f's symmetries were tried."
    return (
        f"{verdict} under the {recipe} recipe: {count} solved runs fall into {trained.types.max() + 1} type(s), the "
        f"commonest with {np.mean(trained.types == 0):.0%} of them, where the same seeds untrained make "
        f"{untrained.types.max() + 1}. Among {count // (blocks.max() + 1)} runs, a run's nearest neighbour is at "
        f"{near.mean():.2f}, which is {with_interval(closer, low, high)} closer than before training.{partial}"
    )


def _aligned(comparison: Comparison, seeds: list[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each run in the head order and symmetry of its type's representative: a row a head, and a row a coefficient."""
    heads, coefficients = [], []
    for model in np.argsort(comparison.types, kind="stable").tolist():
        kind = int(comparison.types[model])
        lnf = without_constants(comparison.aligned(model, comparison.representative(kind)))
        A, C = slopes(lnf, "A")[0], slopes(lnf, "C")[0]
        labels = {"seed": seeds[model], "type": kind}
        signs = {
            "c_sign": [_signs(row[:1]) for row in C.sum(1, keepdim=True)],
            "invariant_a_signs": list(map(_signs, A)),
        }
        heads.append(
            pd.DataFrame({**labels, "head": range(lnf.heads), **signs, "share": np.square(profile(lnf)).sum(1)})
        )
        frame = lnf.to_frame().query("bit > 0").replace({"term": {"A": "Ã"}})
        coefficients.append(frame.assign(relative=torch.cat([A, C], dim=1).flatten().numpy(), **labels))
    return pd.concat(heads), pd.concat(coefficients)


def _signs(values: torch.Tensor) -> str:
    symbols = {-1: "−", 0: "0", 1: "+"}
    text = "".join(symbols[int(sign)] for sign in values.sign())
    return f"({text})"


def _types(comparison: Comparison, seeds: list[int], heads: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for kind, members in heads.groupby("type"):
        seed = seeds[comparison.representative(int(kind))]
        own = members[members["seed"] == seed].set_index("head")
        row = {"type": kind, "runs": members["seed"].nunique(), "representative_seed": seed}
        for column in ("c_sign", "invariant_a_signs"):
            agreement = (members[column] == members["head"].map(own[column])).mean()
            row |= {column: " ".join(own[column]), f"{column}_agree": agreement}
        rows.append(row | {"shares": " ".join(f"{share:.2f}" for share in members.groupby("head")["share"].mean())})
    return pd.DataFrame(rows)


def _coefficient_map(coefficients: pd.DataFrame) -> figures.Figure:
    shown = coefficients[coefficients["seed"].isin(coefficients["seed"].unique()[:_PLOTTED_RUNS])].astype({"seed": str})
    shown["coefficient"] = "head " + shown["head"].astype(str) + " " + shown["term"] + shown["bit"].astype(str)
    shown["aligned_run"] = "type " + shown["type"].astype(str) + ", seed " + shown["seed"]
    return figures.heatmaps(shown, "coefficient", "aligned_run", "relative", "relative size")


def contribution_frame(lnf: LNF) -> pd.DataFrame:
    """A row for each input and head, with the head's contribution less its mean."""
    centred = lnf.score_drops("mean").numpy()
    inputs, heads = np.indices(centred.shape).reshape(2, -1)
    labels = [input_label(index, lnf.bits) for index in inputs.tolist()]
    return pd.DataFrame({"input": labels, "head": heads, "value": centred.ravel()})


def _contribution_map(comparison: Comparison, seeds: list[int]) -> figures.Figure:
    chosen = map(comparison.representative, range(min(_PLOTTED_TYPES, comparison.types.max() + 1)))
    frames = [
        contribution_frame(comparison.models[model]).assign(run=f"type {kind} (seed {seeds[model]})")
        for kind, model in enumerate(chosen)
    ]
    return figures.heatmaps(pd.concat(frames), "input", "head", "value", "φ − mean (logits)", ["run"])
