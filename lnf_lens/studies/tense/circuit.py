"""Where the tense travels, and what hands it to the writer head."""

import numpy as np
import pandas as pd

from lnf_lens.engine.edits import WHOLE_LAYER
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.paths import sweep_paths
from lnf_lens.interventions.sweep import sweep_layers
from lnf_lens.report.display import head_name, with_interval
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting

_POSITIONS = {
    "src_verb_tok": "the source verb",
    "after_src_verb": "the tokens after it",
    "pre_verb_gen": "pre_verb_gen",
}
_PATHS = [("q", "pre_verb_gen"), ("k", "src_verb_tok"), ("v", "src_verb_tok"), ("v", "after_src_verb")]
_INPUTS = {"q": "query", "k": "key", "v": "value"}


def circuit(setting: Setting) -> Study:
    """The layers and positions that carry the tense, and the paths into the writer head."""
    model, prompts, writer, job = setting.model, setting.prompts, setting.writer, setting.job
    with setting.sharing():
        layers = sweep_layers(
            model, prompts, ["resid", "mlp"], layers=setting.layers, position=list(_POSITIONS), job=job
        )
        paths = {
            (into, position): sweep_paths(model, prompts, writer, into, sender_position=position, job=job)
            for into, position in (_PATHS if writer[0] else [])
        }
    summary = layers.summary()
    travel = Section(
        "Where does the tense travel?", [_stream_finding(summary), _mlp_finding(summary)], [layers.plot(3)]
    )
    feeding = Section(f"What feeds the writer, {head_name(writer)}?", ["It is in layer 0, so only the embeddings do."])
    tables = {"layers": summary}
    if paths:
        tables["paths"] = pd.concat(each.summary().assign(into=k[0], sender_position=k[1]) for k, each in paths.items())
        findings = [_hypothesis_finding(setting), *(_path_finding(*key, each) for key, each in paths.items())]
        evidence = [each.plot(3).update_annotations(text=_path_name(*key)) for key, each in paths.items()]
        feeding = Section(feeding.title, findings, list(evidence))
    return Study("", [travel, feeding], tables)


def _drop(row: pd.Series) -> str:
    return with_interval(row["drop"], row["low"], row["high"])


def _stream_finding(summary: pd.DataFrame) -> str:
    stream = summary[summary["component"] == "resid"]
    drops = stream.pivot(index="layer", columns="position", values="drop")
    ahead = drops.index[drops["pre_verb_gen"] > drops["src_verb_tok"]]
    handover = (
        f"pre_verb_gen overtakes the source verb at layer {ahead[0]}"
        if len(ahead)
        else "pre_verb_gen never overtakes the source verb"
    )
    peaks = (stream.loc[stream[stream["position"] == position]["drop"].idxmax()] for position in _POSITIONS)
    listed = "; ".join(f"{_drop(row)} at {_POSITIONS[row['position']]} (layer {row['layer']})" for row in peaks)
    return f"Patching the residual stream, {handover}. The largest drops are {listed}."


def _mlp_finding(summary: pd.DataFrame) -> str:
    mlps = summary[summary["component"] == "mlp"]
    peaks = mlps.loc[mlps.groupby("position", sort=False)["drop"].idxmax()]
    listed = "; ".join(
        f"MLP {row['layer']} at {_POSITIONS[row['position']]}, {_drop(row)}" for _, row in peaks.iterrows()
    )
    return f"The MLPs that carry most: {listed}."


def _hypothesis_finding(setting: Setting) -> str:
    table, column = setting.edges, [setting.edges.heads.index(setting.writer)]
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
        f"{f'MLP {row.layer}' if row['head'] == WHOLE_LAYER else head_name((row.layer, row['head']))} "
        f"({with_interval(row['drop'], row['low'], row['high'], '.3f')})"
        for _, row in effects.top(3).iterrows()
    ]
    return f"{_path_name(into, position)}: {', '.join(senders) or 'no sender can be told from zero'}."
