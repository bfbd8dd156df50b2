"""A sweep's largest effects, in the few sentences that open its report."""

import numpy as np
import pandas as pd

from lnf_lens.interventions.effects import Effects
from lnf_lens.report.display import counted, with_interval
from lnf_lens.studies.study import MOST_ANSWERS

MODE_WORDS = {
    "zero": "zero ablation",
    "mean": "mean ablation",
    "patch": "patching",
    "restore": "restoring",
    "edge": "the knockout of the source's edge",
    "edge_patch": "a patch of the source's edge",
}
_NAMED_PARTS = 3
# The floor is one typical rounding error, and the largest of many errors is several of them.
_ROUNDINGS = 10
_LABELS = ["metric", "mode", "component"]


def model_answers(effects: Effects) -> list[str]:
    """The unedited scores, and then a sentence for each mode and metric that there is room for."""
    answers = _unedited(effects)
    for metric, mode in effects.variants[["metric", "mode"]].drop_duplicates().itertuples(index=False):
        answers.append(_largest(effects.select(metric=metric, mode=mode)))
    if len(answers) > MOST_ANSWERS:
        left_out = len(answers) - MOST_ANSWERS + 1
        answers[MOST_ANSWERS - 1 :] = [f"The heatmaps below have {left_out} more pairs of a mode and a metric."]
    return answers


def _unedited(effects: Effects) -> list[str]:
    """Under `restore`, the unedited run is the counterfactual's, and under `kl` its score is 0."""
    summary = effects.summary().assign(**effects.variants[_LABELS]).query("metric != 'kl'")
    of_prompts = summary.query("mode != 'restore'")
    rows, whose, column = (
        (of_prompts, "prompts", "clean") if len(of_prompts) else (summary, "counterfactuals", "intervened")
    )
    if "n_examples" in rows:
        rows = rows.sort_values("n_examples", ascending=False, kind="stable")
    scores = [f"{row['metric']} is {row[column]:.3g}" for _, row in rows.drop_duplicates("metric").iterrows()]
    return [f"With no edit, the {whose}' mean {', and '.join(scores)}."] if scores else []


def _largest(effects: Effects) -> str:
    summary = effects.summary().assign(**effects.variants[_LABELS])
    opening = f"Under {MODE_WORDS[summary['mode'].iloc[0]]}"
    above_rounding = summary[summary["drop"].abs() > _ROUNDINGS * effects.floor]
    if above_rounding.empty:
        return f"{opening}, no part moves {summary['metric'].iloc[0]} by more than rounding does."
    largest = above_rounding.sort_values("drop", key=np.abs, ascending=False).head(_NAMED_PARTS)
    named = ", ".join(f"{_part_name(row)} ({_effect(row, len(effects.examples))})" for _, row in largest.iterrows())
    sentence = f"{opening}, the largest drops in {summary['metric'].iloc[0]}, of either sign, are those of {named}"
    if "significant" not in summary:
        return f"{sentence}."
    return f"{sentence}; {summary['significant'].sum():,} of all {len(summary):,} can be told from zero."


def _effect(row: pd.Series, examples: int) -> str:
    words = [with_interval(row["drop"], row.get("low", np.nan), row.get("high", np.nan), ".3g")]
    if row.get("n_examples", examples) < examples:
        words.append(f"on {counted(int(row['n_examples']), 'prompt')}")
    if not row.get("significant", True):
        words.append("unsure")
    return ", ".join(words)


def _part_name(row: pd.Series) -> str:
    layer, component = row["layer"], row["component"]
    # Heads that share a key or a value are edited together.
    heads = row["heads"].replace(" to ", "–") if isinstance(row.get("heads"), str) else row.get("head")
    names = {"head": f"L{layer}H{heads}", "mlp": f"MLP{layer}", "neuron": f"neuron {row.get('neuron')} of MLP{layer}"}
    names |= {side: f"L{layer}H{heads}.{side}" for side in "qkv"}
    name = names.get(component, f"{component} of layer {layer}")
    return f"{name} at position {row['position']}" if "position" in row else name
