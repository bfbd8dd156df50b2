"""Is the tense in a few coordinates or heads, or spread over many?"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lnf_lens.language.activations import stream_and_heads
from lnf_lens.language.probes import folds_by_group, held_out_from_best, rotated
from lnf_lens.language.tasks import Example, Task, labels
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import LEAST_VERBS, Setting

_FEATURES = {"tense": ("past", "present"), "number": ("plural", "singular"), "voice": ("passive", "active")}
_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_ENOUGH = 0.9


def concentration(setting: Setting, layer: int) -> Study:
    """Zero-shot, at the source's full stop, which is the same token whatever the tense, number and voice."""
    title, examples = "Is it concentrated or distributed?", _in_both_voices(setting)
    prompts = Task(style="zero_shot").prompts(setting.model, examples, "start")
    stream, heads = stream_and_heads(setting.model, prompts, "src_sentence[-1]", layer)
    units = {"coordinates": stream[..., None], "rotated coordinates": rotated(stream)[..., None], "heads": heads}
    frame, rows, left_out = labels(prompts), [], []
    for feature, values in _FEATURES.items():
        known = _as_many_of_each(frame, feature)
        verbs, is_first = frame["verb"][known], (frame[feature][known] == values[0]).to_numpy()
        folds = folds_by_group(verbs)
        if not all(_has_enough(verbs[side], folds[side]) for side in (is_first, ~is_first)):
            language = "" if feature == "tense" else "English "
            need = f"{LEAST_VERBS} {language}verbs that are {values[0]}, and as many that are {values[1]}"
            left_out.append(f"{feature.capitalize()} is left out: it needs {need}.")
            continue
        for unit, x in units.items():
            counts = [count for count in _COUNTS if count <= x.shape[1]]
            found = held_out_from_best(x[known], is_first, folds, counts)
            rows += [(feature, unit, k, *estimate(right, verbs)) for k, right in found.items()]
    table = pd.DataFrame(rows, columns=["feature", "unit", "best_k", "accuracy", "low", "high"])
    findings = [_finding(feature, layer, part) for feature, part in table.groupby("feature", sort=False)]
    plots = [
        figures.lines(part, "best_k", "accuracy", f"accuracy for {feature}", "unit").update_xaxes(
            type="log", tickvals=_COUNTS
        )
        for feature, part in table.groupby("feature", sort=False)
    ]
    for plot in plots:
        figures.captioned(
            plot, "A probe's accuracy from only the best k units. A line that rises early means a concentrated feature."
        )
    return Study("", [Section(title, findings + left_out, list(plots))], {"concentration": table})


def _in_both_voices(setting: Setting) -> list[Example]:
    """A user's paraphrases serve as sources too, since they are where the other voice is."""
    if setting.has_own_sentences:
        examples = setting.task.examples(2 * setting.size)
        reversed_examples = [(replace(pair, source=pair.paraphrase), tense) for pair, tense in examples]
        return examples + reversed_examples
    tasks = [Task.of(name, "zero_shot", setting.seed) for name in ("active_to_passive", "passive_to_active")]
    return [example for task in tasks for example in task.examples(2 * setting.size)]


def _as_many_of_each(frame: pd.DataFrame, feature: str) -> np.ndarray:
    """A mask of examples, half with each value. Where nine in ten are singular, always saying so would pass."""
    sides = [frame["verb"][frame[feature] == value] for value in _FEATURES[feature]]
    count, chosen = min(map(len, sides)), list[int]()
    for verbs in sides:
        # Every verb gives one example before any gives a second.
        shuffled = verbs.sample(frac=1, random_state=0)
        turn = shuffled.groupby(shuffled).cumcount()
        chosen += turn.sort_values(kind="stable").index[:count].tolist()
    return frame.index.isin(chosen)


def _has_enough(verbs: pd.Series, folds: np.ndarray) -> bool:
    """With two folds or more, every probe is trained on some of these examples."""
    return verbs.nunique() >= LEAST_VERBS and len(set(folds)) > 1


def _finding(feature: str, layer: int, table: pd.DataFrame) -> str:
    needs = []
    for unit, part in table.groupby("unit", sort=False):
        enough = part[part["accuracy"] >= _ENOUGH]
        row = enough.iloc[0] if len(enough) else part.iloc[-1]
        accuracy = with_interval(row["accuracy"], row["low"], row["high"], ".0%")
        count = f"{row['best_k']} {str(unit).removesuffix('s') if row['best_k'] == 1 else unit}"
        needs.append(f"{'' if len(enough) else 'more than '}{count} ({accuracy})")
    task = f"To read {feature} with {_ENOUGH:.0%} accuracy at the source's end, layer {layer},"
    return f"{task} takes {', or '.join(needs)}."
