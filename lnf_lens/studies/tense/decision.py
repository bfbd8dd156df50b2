"""When is the tense decided? The logit lens and the direct effects at the token before the paraphrase's verb."""

import numpy as np
import pandas as pd

from lnf_lens.interventions.lens import logit_lens
from lnf_lens.interventions.reading import direct_effects
from lnf_lens.language.tasks import labels
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import LEAST_VERBS, Setting

_TITLE = "When is the tense decided?"
_NAMED_PARTS = 4


def decision(setting: Setting) -> Study:
    prompts = setting.balanced_prompts
    with setting.sharing():
        lens = logit_lens(setting.model, prompts, "logit_diff")
        tables = {"lens": lens.summary()}
        evidence = [figures.captioned(lens.plot(), "A line that climbs clear of 0 shows where the tense is decided.")]
        findings = [_lens_finding(tables["lens"])]
        single = _with_one_token_verbs(prompts)
        if labels(prompts)["verb"][single].nunique() < LEAST_VERBS:
            need = f"{LEAST_VERBS} verbs whose paraphrases have a tensed word of one token in both tenses"
            findings.append(f"Direct effects are left out: they need {need}.")
            return Study("", [Section(_TITLE, findings, list(evidence))], tables)
        effects = direct_effects(setting.model, prompts.take(single))
    summary = effects.summary()
    summary["part"] = [_part_name(row) for _, row in summary.iterrows()]
    findings.append(_direct_finding(summary, int(single.sum())))
    largest = summary.sort_values("drop", key=np.abs, ascending=False).head(12)
    bars = figures.bars(largest, "part", "drop", "direct effect on logit_diff")
    evidence.append(figures.captioned(bars, "The parts that write most straight onto the logits, for or against."))
    return Study("", [Section(_TITLE, findings, list(evidence))], tables | {"direct_effects": summary})


def _with_one_token_verbs(prompts: Prompts) -> np.ndarray:
    assert prompts.foils is not None
    return (((prompts.answers != NO_TOKEN).sum(1) == 1) & ((prompts.foils != NO_TOKEN).sum(1) == 1)).numpy()


def _lens_finding(lens: pd.DataFrame) -> str:
    final = lens.iloc[-1]
    value = with_interval(final["value"], final["low"], final["high"])
    if not final["low"] > 0:
        return f"The final logit difference is {value}, so the model does not clearly decide for the source's tense."
    is_short = lens["value"] < final["value"] / 2
    half = lens.iloc[np.flatnonzero(is_short).max(initial=-1) + 1]
    there = with_interval(half["value"], half["low"], half["high"])
    return (
        f"In the logit lens at pre_verb_gen, the logit difference stays above half of its final {value} after "
        f"{half['layer']} of {final['layer']} blocks, where it is {there}."
    )


def _part_name(row: pd.Series) -> str:
    names = {"head": f"L{row['layer']}H{row['head']}", "mlp": f"MLP{row['layer']}"}
    return names.get(row["component"], row["component"])


def _direct_finding(summary: pd.DataFrame, examples: int) -> str:
    real = summary[summary["significant"] & (summary["drop"] > 0)].nlargest(_NAMED_PARTS, "drop")
    listed = ", ".join(f"{row.part} ({with_interval(row.drop, row.low, row.high)})" for row in real.itertuples())
    sums = summary.groupby("component")["drop"].sum()
    return (
        f"On {examples} examples, the heads write {sums['head']:.2f} of the logit difference of {sums.sum():.2f} "
        f"straight onto the logits, and the MLPs {sums.get('mlp', 0):.2f}. "
        + (f"The largest direct effects are those of {listed}." if listed else "No one part's can be told from zero.")
    )
