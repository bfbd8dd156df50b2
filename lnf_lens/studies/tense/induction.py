"""Is tense transfer the work of induction heads?"""

import pandas as pd

from lnf_lens.engine.parts import Head
from lnf_lens.interventions.curve import ablation_curve
from lnf_lens.language.induction import PatternScores, induction_scores, pattern_scores
from lnf_lens.language.tasks import Task, labels
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import counted, head_name, with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting

_RANDOM_SETS = 39
# The share of its attention that an induction head gives to the token after the earlier copy, at the least.
_LEAST_SCORE = 0.2
_CONDITIONS = {True: "is", False: "is not"}
_BARS_CAPTION = (
    "Induction heads carry the tense if their bar stands above the random one. An earlier match means that the token "
    "before the source verb is the same as the prompt's last."
)


def induction(setting: Setting) -> Study:
    """Whether the heads that carry the tense are induction heads."""
    model = setting.model
    scores = induction_scores(model, length=min(50, (setting.adapter.n_ctx - 1) // 2), seed=setting.seed)
    best = scores.top("induction")
    findings = [f"On repeated random tokens, {_pattern_finding(scores)}"]
    if setting.has_own_sentences:
        prompts, data = setting.prompts, "your sentences"
    else:
        # Only the same-verb task has both conditions: a voice flip changes the word before the verb.
        task = Task.of("same_verb", setting.task.style, setting.seed)
        prompts, data = task.prompts(model, task.examples(setting.size)), "the same-verb task"
    matches = (
        prompts.right_padded_ids[prompts.marks("pre_verb_src")]
        == prompts.right_padded_ids[prompts.marks("pre_verb_gen")]
    ).numpy()
    patterns, ablations = [], []
    for match, verb in _CONDITIONS.items():
        pairs = labels(prompts)["group"][matches == match].nunique()
        if pairs == 1:
            findings.append(
                f"On {data}, the token before the source verb {verb} the last token in one pair alone, which is too "
                "few for a mean to ablate with."
            )
        elif pairs:
            chosen = prompts.take(matches == match)
            finding, pattern, ablation = _condition(setting, chosen, best)
            findings.append(
                f"On {data}, in the {len(chosen)} examples where the token before the source verb {verb} the last "
                f"token: {finding}"
            )
            patterns.append(pattern.assign(earlier_match=match))
            ablations.append(ablation.assign(earlier_match=match))
    ablation = pd.concat(ablations)
    random = ablation.assign(drop=ablation["random_drop"], low=ablation["random_low"], high=ablation["random_high"])
    both = pd.concat([ablation.assign(heads="induction"), random.assign(heads="random (middle 95% of sets)")])
    bars = figures.bars(both, "earlier_match", "drop", "mean-ablation drop in logit_diff", "heads")
    evidence = [
        figures.captioned(
            scores.plot(), "Each head's attention on repeated random tokens. Dark cells show that pattern."
        ),
        figures.captioned(bars, _BARS_CAPTION),
    ]
    tables = {"induction": scores.to_frame(), "induction_on_tense": pd.concat(patterns), "induction_ablation": ablation}
    return Study(
        "", [Section("Do induction heads carry the tense?", findings, list(evidence))], tables, [_answer(ablation)]
    )


def _answer(ablations: pd.DataFrame) -> str:
    clear = ((ablations["p_random"] <= 0.05) & (ablations["low"] > 0)).sum()
    return (
        f"The heads with the highest induction scores matter clearly more than random ones in {clear} of the "
        f"{counted(len(ablations), 'kind')} of prompt tested."
    )


def _pattern_finding(scores: PatternScores) -> str:
    means = scores.to_frame().set_index(["layer", "head"])

    def listed(pattern: str, count: int) -> str:
        return ", ".join(f"{head_name(head)} ({means[pattern][head]:.2f})" for head in scores.top(pattern, count))

    real = int((means["induction"] >= _LEAST_SCORE).sum())
    return (
        f"{real or 'none'} of the heads reach an induction score of {_LEAST_SCORE}. The highest scores are those of "
        f"{listed('induction', 5)}. The highest previous-token score is that of {listed('previous_token', 1)}, and the "
        f"highest duplicate-token score that of {listed('duplicate_token', 1)}."
    )


def _condition(setting: Setting, prompts: Prompts, best: list[Head]) -> tuple[str, pd.DataFrame, pd.DataFrame]:
    with setting.sharing():
        scores = pattern_scores(setting.model, prompts)
    layers, heads = zip(*best, strict=True)
    score = estimate(scores.scores["induction"][:, layers, heads].mean(1), labels(prompts)["group"])
    options = {"sizes": [len(best)], "random_sets": _RANDOM_SETS, "seed": setting.seed, "job": setting.sweep_job}
    with setting.sharing():
        ablation = ablation_curve(setting.model, prompts, best, "mean", **options).to_frame()  # type: ignore[arg-type]
    row = ablation.iloc[0]
    verdict = "more than" if row["p_random"] <= 0.05 and row["low"] > 0 else "not clearly more than"
    finding = (
        f"those {len(best)} heads' induction score is {with_interval(*score)}. Mean-ablating them lowers the logit "
        f"difference of {row['clean']:.2f} by {with_interval(row['drop'], row['low'], row['high'])}, {verdict} random "
        f"sets do ({row['random_drop']:.2f}, p = {row['p_random']:.2g})."
    )
    return finding, scores.to_frame(), ablation
