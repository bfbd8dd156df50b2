"""Is tense transfer the work of induction heads?"""

import pandas as pd

from lnf_lens.engine.parts import Head
from lnf_lens.interventions.curve import ablation_curve
from lnf_lens.language.induction import induction_scores, pattern_scores
from lnf_lens.language.tasks import Task
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import head_name, with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting, labels

_RANDOM_SETS = 39
_CONDITIONS = {True: "is", False: "is not"}


def induction(setting: Setting) -> Study:
    """Whether the heads that carry the tense are induction heads."""
    model, task = setting.model, Task("same_verb", setting.task.style)
    scores = induction_scores(model, length=min(50, (setting.adapter.n_ctx - 1) // 2), seed=setting.seed)
    best = scores.top("induction")
    names = {
        kind: ", ".join(map(head_name, scores.top(kind, count)))
        for kind, count in (("induction", 5), ("previous_token", 1), ("duplicate_token", 1))
    }
    findings = [
        f"On repeated random tokens, the top induction heads are {names['induction']}. The top previous-token head is "
        f"{names['previous_token']}, and the top duplicate-token head {names['duplicate_token']}."
    ]
    # Only the same-verb task has both conditions: a voice flip changes the word before the verb.
    prompts = task.prompts(model, task.examples(setting.size, setting.seed)[0])
    matches = (
        prompts.right_padded_ids[prompts.marks("pre_verb_src")]
        == prompts.right_padded_ids[prompts.marks("pre_verb_gen")]
    ).numpy()
    patterns, ablations = [], []
    for match, verb in _CONDITIONS.items():
        if (matches == match).any():
            finding, pattern, ablation = _condition(setting, prompts.take(matches == match), best)
            findings.append(
                f"On the same-verb task, where the token before the source verb {verb} the last token: {finding}"
            )
            patterns.append(pattern.assign(earlier_match=match))
            ablations.append(ablation.assign(earlier_match=match))
    ablation = pd.concat(ablations)
    random = ablation.assign(drop=ablation["random_drop"], low=ablation["random_low"], high=ablation["random_high"])
    both = pd.concat([ablation.assign(heads="induction"), random.assign(heads="random (middle 95% of sets)")])
    evidence = [scores.plot(), figures.bars(both, "earlier_match", "drop", "mean-ablation drop in logit_diff", "heads")]
    tables = {"induction": scores.to_frame(), "induction_on_tense": pd.concat(patterns), "induction_ablation": ablation}
    return Study("", [Section("Do induction heads carry the tense?", findings, list(evidence))], tables)


def _condition(setting: Setting, prompts: Prompts, best: list[Head]) -> tuple[str, pd.DataFrame, pd.DataFrame]:
    scores = pattern_scores(setting.model, prompts)
    layers, heads = zip(*best, strict=True)
    score = estimate(scores.scores["induction"][:, layers, heads].mean(1), labels(prompts)["group"])
    options = {"sizes": [len(best)], "random_sets": _RANDOM_SETS, "seed": setting.seed, "job": setting.job}
    ablation = ablation_curve(setting.model, prompts, best, "mean", **options).to_frame()  # type: ignore[arg-type]
    row = ablation.iloc[0]
    verdict = "more than" if row["p_random"] <= 0.05 else "not clearly more than"
    finding = (
        f"those heads' induction score is {with_interval(*score)}. Mean-ablating them lowers the logit difference of "
        f"{row['clean']:.2f} by {with_interval(row['drop'], row['low'], row['high'])}, {verdict} random sets do "
        f"({row['random_drop']:.2f}, p = {row['p_random']:.2g})."
    )
    return finding, scores.to_frame(), ablation
