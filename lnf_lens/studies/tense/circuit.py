"""Where the tense travels, and what hands it to the writer head."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.engine.parts import Head
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.heatmap import HEATMAP_CAPTION
from lnf_lens.interventions.paths import sweep_paths
from lnf_lens.interventions.sweep import sweep_layers
from lnf_lens.report import figures
from lnf_lens.report.display import head_name, with_interval
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting
from lnf_lens.studies.tense.writer import Leader

_POSITIONS = {
    "src_verb_tok": "the source verb",
    "after_src_verb": "the tokens after it",
    "pre_verb_gen": "pre_verb_gen",
}
_PATHS = [("q", "pre_verb_gen"), ("k", "src_verb_tok"), ("v", "src_verb_tok"), ("v", "after_src_verb")]
_INPUTS = {"q": "query", "k": "key", "v": "value"}
# With enough examples, every sender is tried on the first few, and only the largest on the others.
_SCREENING_EXAMPLES, _FINALISTS, _LEAST_FOR_SCREENING = 12, 8, 48


def circuit(setting: Setting) -> Study:
    """The layers and positions that carry the tense, and the paths into the writer head."""
    with setting.sharing():
        return Study.join("", [_travel(setting), _feeding(setting)])


def _travel(setting: Setting) -> Study:
    options: dict[str, Any] = {"layers": setting.layers, "position": list(_POSITIONS), "job": setting.sweep_job}
    layers = sweep_layers(setting.model, setting.prompts, ["resid", "mlp"], **options)
    summary = layers.summary()
    findings = [
        f"Patching the residual stream{setting.among_layers}, {_handover(layers)}.",
        f"The stream's largest clear drops{setting.among_layers}: {_peaks(summary, 'resid', 'layer')}.",
        f"The MLPs that carry most{setting.among_layers}: {_peaks(summary, 'mlp', 'MLP')}.",
    ]
    caption = f"{HEATMAP_CAPTION} See where the red moves from the source verb to the last token."
    section = Section("Where does the tense travel?", findings, [figures.captioned(layers.plot(3), caption)])
    return Study("", [section], {"layers": summary}, findings[:1])


def _handover(layers: Effects) -> str:
    """The first layer at which the last token clearly carries more than the verb, after one where it carries less."""
    at_verb, at_end = (layers.select(component="resid", position=name) for name in ("src_verb_tok", "pre_verb_gen"))
    _, low, high = layers.sample.interval(at_end.drop - at_verb.drop)
    numbers = at_end.variants["layer"].to_numpy()
    ahead, behind = numbers[(low > 0) & (at_end.drop.mean(0) > 0)], numbers[high < 0]
    if not len(ahead):
        return "pre_verb_gen is never clearly ahead of the source verb"
    if len(behind) and behind[0] < ahead[0]:
        return f"pre_verb_gen has overtaken the source verb by layer {ahead[0]}"
    return f"pre_verb_gen is ahead of the source verb at layer {ahead[0]}"


def _peaks(summary: pd.DataFrame, component: str, name: str) -> str:
    """For each position, the largest drop that can be told from zero."""
    peaks = []
    for position, words in _POSITIONS.items():
        rows = summary[(summary["component"] == component) & (summary["position"] == position)]
        real = rows[rows["significant"] & (rows["drop"] > 0)]
        if real.empty:
            peaks.append(f"at {words}, none that can be told from zero")
            continue
        row = real.loc[real["drop"].idxmax()]
        peaks.append(f"at {words}, {name} {row['layer']} with {with_interval(row['drop'], row['low'], row['high'])}")
    return "; ".join(peaks)


def _feeding(setting: Setting) -> Study:
    leader = Leader.of(setting.edges)
    if not leader.is_writer:
        return Study("", [Section("What feeds the writer?", [leader.sentence(setting.among_layers)])])
    title = f"What feeds the writer, {head_name(leader.head)}?"
    if leader.head[0] == 0:
        return Study("", [Section(title, ["It is in layer 0, so only the embeddings do."])])
    findings, evidence, tables = [_hypothesis_finding(setting, leader.head)], list[Any](), []
    for into, position in _PATHS:
        effects = _paths_into(setting, leader.head, into, position)
        findings.append(_path_finding(into, position, effects))
        summary = effects.summary().assign(into=into, sender_position=position, examples=len(effects.examples))
        largest = summary.sort_values("drop", key=np.abs, ascending=False).head(_FINALISTS)
        bars = figures.bars(largest, "sender", "drop", "drop in logit_diff")
        caption = (
            f"The largest effects, of either sign, through the writer's {_INPUTS[into]}, from {_POSITIONS[position]}."
        )
        evidence.append(figures.captioned(bars.update_layout(title=_path_name(into, position)), caption))
        tables.append(summary)
    if len(setting.prompts) >= _LEAST_FOR_SCREENING:
        evidence.append(
            f"Every earlier head and MLP was tried on {_SCREENING_EXAMPLES} examples. These are the {_FINALISTS} "
            "largest there, measured on all the other examples."
        )
    return Study("", [Section(title, findings, evidence)], {"paths": pd.concat(tables)}, findings[:1])


def _paths_into(setting: Setting, writer: Head, into: str, position: str) -> Effects:
    sweep = partial(sweep_paths, setting.model, head=writer, into=into, sender_position=position, job=setting.sweep_job)
    prompts = setting.prompts
    if len(prompts) < _LEAST_FOR_SCREENING:
        return sweep(prompts)
    screened = sweep(prompts.take(range(_SCREENING_EXAMPLES)))
    largest = np.argsort(-np.abs(screened.drop).mean(0))[:_FINALISTS]
    finalists = screened.variants["sender"].iloc[largest].tolist()
    return sweep(prompts.take(range(_SCREENING_EXAMPLES, len(prompts))), senders=finalists)


def _hypothesis_finding(setting: Setting, writer: Head) -> str:
    table, column = setting.edges, [setting.edges.heads.index(writer)]
    parts = table.effects.sample.ratio(table.drops("edge_patch")[:, column], table.drops("patch")[:, column])
    share, low, high = np.concatenate(parts)
    if high < 0.5:
        verdict = "so it picks most of the tense up where upstream heads and MLPs put it"
    else:
        verdict = "so it mostly reads the verb itself" if low > 0.5 else "which doesn't settle where it reads most"
    carried = with_interval(share, low, high, ".0%")
    return f"The edge from the source verb carries {carried} of the writer's patch drop, {verdict}."


def _path_name(into: str, position: str) -> str:
    return f"Into its {_INPUTS[into]}, from {position}"


def _path_finding(into: str, position: str, effects: Effects) -> str:
    senders = [
        f"{row['sender']} ({with_interval(row['drop'], row['low'], row['high'], '.3f')})"
        for _, row in effects.top(3).iterrows()
    ]
    return f"{_path_name(into, position)}: {', '.join(senders) or 'no sender that was measured can be told from zero'}."
