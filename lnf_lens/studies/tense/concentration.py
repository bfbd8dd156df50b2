"""Is the tense in a few coordinates or heads, or spread over many?"""

import pandas as pd

from lnf_lens.language.activations import stream_and_heads
from lnf_lens.language.probes import folds_by_group, held_out_from_best, rotated
from lnf_lens.language.tasks import Task
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting, labels

_FEATURES = {"tense": "past", "number": "plural", "voice": "passive"}
_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_ENOUGH = 0.9


def concentration(setting: Setting, layer: int) -> Study:
    """Zero-shot, at the source's full stop, which is the same token whatever the tense, number and voice."""
    tasks = [Task(name, "zero_shot") for name in ("active_to_passive", "passive_to_active")]
    examples = [example for task in tasks for example in task.examples(2 * setting.size, setting.seed)[0]]
    prompts = tasks[0].prompts(setting.model, examples, "start")
    stream, heads = stream_and_heads(setting.model, prompts, "src_sentence[-1]", layer)
    units = {"coordinates": stream[..., None], "rotated coordinates": rotated(stream)[..., None], "heads": heads}
    frame, rows = labels(prompts), []
    for feature, value in _FEATURES.items():
        for unit, x in units.items():
            counts = [count for count in _COUNTS if count <= x.shape[1]]
            found = held_out_from_best(x, (frame[feature] == value).to_numpy(), folds_by_group(frame["verb"]), counts)
            rows += [(feature, unit, k, *estimate(right, frame["verb"])) for k, right in found.items()]
    table = pd.DataFrame(rows, columns=["feature", "unit", "best_k", "accuracy", "low", "high"])
    findings = [_finding(feature, layer, part) for feature, part in table.groupby("feature", sort=False)]
    plots = [
        figures.lines(part, "best_k", "accuracy", f"accuracy for {feature}", "unit").update_xaxes(
            type="log", tickvals=_COUNTS
        )
        for feature, part in table.groupby("feature", sort=False)
    ]
    return Study("", [Section("Is it concentrated or distributed?", findings, list(plots))], {"concentration": table})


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
