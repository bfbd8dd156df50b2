"""Does the model keep the tense at all?"""

import pandas as pd

from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import choose_metrics
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import METRICS, Setting, labels


def behaviour(setting: Setting) -> Study:
    """How often the model's paraphrase keeps the source's tense."""
    metrics = choose_metrics(setting.fixed_prompts, METRICS)
    with setting.sharing():
        clean = Engine(setting.model, setting.fixed_prompts, job=setting.job).measure([], metrics).clean
    fixed = labels(setting.fixed_prompts).assign(**clean, kept=clean["logit_diff"] > 0)
    generated = setting.generated.assign(group=fixed["group"], kept=setting.generated["outcome"] == "kept")
    judged = generated[generated["outcome"].isin(["kept", "changed"])]
    rates = pd.DataFrame(
        [
            (prefix, tense, len(part), *estimate(part["kept"], part["group"]))
            for prefix, frame in (("fixed", fixed), ("generated", judged))
            for tense, part in ([("both", frame), *frame.groupby("tense")] if len(frame) else [])
        ],
        columns=["prefix", "tense", "examples", "kept", "low", "high"],
    )
    share = estimate(fixed["kept"], fixed["group"])
    difference = with_interval(*estimate(fixed["logit_diff"], fixed["group"]))
    findings = [
        f"After the fixed prefix, the model prefers the source's tense in {with_interval(*share, '.0%')} of "
        f"{len(fixed)} examples, by a mean logit difference of {difference}.",
        _generated_finding(generated, judged),
    ]
    if share[1] <= 0.5:
        findings.insert(0, "The model can't be told from chance (50%) on this task, so read what follows with care.")
    if setting.prefix == "generated":
        findings.append(
            f"The other parts use the {len(setting.prompts)} paraphrases with a tensed verb after their start."
        )
    if setting.unusable_pairs:
        findings.append(f"{setting.unusable_pairs:,} pairs in the file were left out: we could not flip their tense.")
    figure = figures.bars(rates, "tense", "kept", "share that keeps the tense", "prefix")
    evidence = [figure, generated.drop(columns=["group", "kept", "verb"]).head(8)]
    tables = {"behaviour": rates, "fixed_prefix": fixed, "generated": generated}
    return Study("", [Section("Does the model keep the tense?", findings, evidence)], tables)


def _generated_finding(generated: pd.DataFrame, judged: pd.DataFrame) -> str:
    reasons = generated.drop(judged.index)["outcome"].value_counts()
    left_out = ", ".join(f"{count} ({reason})" for reason, count in reasons.items()) or "none"
    if judged.empty:
        return f"None of its own paraphrases could be judged. Left out: {left_out}."
    return (
        f"Its own paraphrases keep the tense in {with_interval(*estimate(judged['kept'], judged['group']), '.0%')} of "
        f"{len(judged)} examples, {int(judged['copied'].sum())} of which only copy the source. Left out: {left_out}."
    )
