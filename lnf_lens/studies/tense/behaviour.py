"""Does the model keep the tense at all?"""

import pandas as pd

from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import choose_metrics
from lnf_lens.language.paraphrases import KEPT, PARAPHRASES
from lnf_lens.language.tasks import labels
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting, counted

_WHAT_A_PARAPHRASE_IS = (
    "A paraphrase has the source's verb, and either all the nouns that the source shares with the given paraphrase, or "
    "some of them and no new word. Outside English it needs every word of the given paraphrase. A copy is none."
)


def behaviour(setting: Setting) -> Study:
    """How often the model's paraphrase keeps the source's tense."""
    metrics = choose_metrics(setting.fixed_prompts, ["logit_diff", "logprob"])
    with setting.sharing():
        clean = Engine(setting.model, setting.fixed_prompts, job=setting.sweep_job).measure([], metrics).clean
    fixed = labels(setting.fixed_prompts).assign(**clean, kept=clean["logit_diff"] > 0)
    generated = setting.generated.assign(group=fixed["group"], kept=setting.generated["outcome"] == KEPT)
    judged = generated[generated["outcome"].isin(PARAPHRASES)]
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
    answer = findings[0]
    if share[1] <= 0.5:
        answer = f"{answer.removesuffix('.')}, which is not clearly above chance."
    elif len(judged) < len(generated) / 2:
        answer = f"{answer.removesuffix('.')}, though only {len(judged)} of its own continuations are paraphrases."
    if share[2] < 0.5:
        findings.insert(0, "The model prefers the other tense more often than not, so read what follows with care.")
    elif share[1] <= 0.5:
        findings.insert(0, "The model can't be told from chance (50%) on this task, so read what follows with care.")
    if setting.prefix == "generated":
        findings.append(
            f"The other parts use the {len(setting.prompts)} paraphrases with a tensed verb after their start. The "
            "probes, and the findings that name a task or another feature than tense, use fixed prefixes."
        )
    figure = figures.bars(rates, "tense", "kept", "share that keeps the tense", "prefix")
    figures.captioned(
        figure,
        "How often the tense is kept, after our prefix and in the model's own words. Chance is a half.",
    )
    evidence = [figure, _WHAT_A_PARAPHRASE_IS, generated[["sentence", "paraphrase", "outcome"]].head(8)]
    tables = {"behaviour": rates, "fixed_prefix": fixed, "generated": generated}
    return Study(
        "", [*data_sections(setting), Section("Does the model keep the tense?", findings, evidence)], tables, [answer]
    )


def data_sections(setting: Setting) -> list[Section]:
    """What became of a user's sentences. Ours need no word."""
    if setting.task.corpus is None:
        return []
    pairs = list(dict.fromkeys(pair for pair, _ in setting.examples))
    verbs, foreign = len({pair.verb for pair in pairs}), sum(not pair.is_english for pair in pairs)
    findings = [f"{setting.task.corpus.counts_sentence()} The sweeps use {len(pairs):,}, with {verbs:,} verbs."]
    if setting.task.style == "few_shot":
        findings.append("Each prompt's worked examples are rows of yours with other verbs.")
    if foreign:
        findings.append(
            f"{foreign:,} of those are not English, as far as we can tell. Their verbs are told apart by spelling, so "
            "another form of a held-out verb may have been trained on."
        )
    if twice := sum(pair.source.endings[0] != pair.source.endings[1] for pair in pairs):
        findings.append(
            f"In {twice:,}, a later verb changes too. Only the first is the source verb, so what is found in the "
            "tokens after it may come from the later verb, and not be relayed from the first."
        )
    return [Section("Which sentences were used?", findings)]


def _generated_finding(generated: pd.DataFrame, judged: pd.DataFrame) -> str:
    others = counted(generated.drop(judged.index)["outcome"])
    if judged.empty:
        return f"None of its own {len(generated)} continuations is a paraphrase with a tensed verb ({others})."
    return (
        f"{len(judged)} of its own {len(generated)} continuations are paraphrases, and they keep the tense in "
        f"{with_interval(*estimate(judged['kept'], judged['group']), '.0%')}. The others: {others}."
    )
