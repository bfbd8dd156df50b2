"""Which heads matter in a language model."""

from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import Metrics, choose_metrics
from lnf_lens.engine.parts import check_layers
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.heatmap import heatmap_caption
from lnf_lens.interventions.modes import Layers, Modes, Names, Positions, listed
from lnf_lens.interventions.sweep import sweep_components
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import counted, with_interval
from lnf_lens.report.opening import python_call
from lnf_lens.report.page import Section
from lnf_lens.studies.ablation import Ablation
from lnf_lens.studies.facts import what_was_run
from lnf_lens.studies.study import MOST_ANSWERS, Study

_NAMED_PARTS = 3
_MODE_WORDS = {
    "zero": "zero ablation",
    "mean": "mean ablation",
    "patch": "patching",
    "restore": "patching from the prompt into its counterfactual",
    "edge": "cutting the edge from the source",
    "edge_patch": "patching the edge from the source",
}


def ablate_model(
    model: Model,
    prompts: Prompts,
    mode: Names = "zero",
    metric: Metrics = None,
    *,
    component: Names = "head",
    layers: Layers = None,
    position: Positions = "last",
    reference: Prompts | None = None,
    per_position: bool = False,
    top: int = 5,
    job: Job | None = None,
) -> Ablation:
    """A sweep over any `component` of `sweep_heads`, `sweep_layers` or `sweep_neurons` ("neuron"), with a report.

    >>> ll.ablate_model(lm, prompts, ["zero", "patch"], job=ll.Job("heads")).plot()
    """
    engine, metrics = Engine(model, prompts, job=job), choose_metrics(prompts, metric)
    modes = Modes(reference=reference, per_position=per_position)
    options: dict[str, Any] = {"component": listed(component), "mode": listed(mode), "position": listed(position)}
    options["layers"] = check_layers(engine.adapter, layers)
    with engine.running("ablate", (metrics, modes), **options, metric=[each.name for each in metrics]):
        effects = sweep_components(engine, **options, metric=metrics, modes=modes)
        stars = effects.largest(top)
        highlights = stars if len(stars) else effects._preview()[1]
        tables = {"heads": effects.summary(), "prompts": prompts.to_frame(tokens=True)}
        findings = _model_findings(effects) + _token_findings(prompts)
        parts = {"head": "heads", "neuron": "neurons"}.get("".join(options["component"]), "parts")
        heatmap = figures.captioned(effects.plot(top), heatmap_caption(top))
        section = Section(f"Which {parts} matter?", findings, [heatmap, highlights])
        shown = ["prompt", "answer", "scored_answer", "foil", "scored_foil", "source", "counterfactual"]
        first = tables["prompts"].head(5).filter(shown)
        examples = Section("The first prompts", evidence=[first])
        study = Study(f"Head ablation: {model.cfg.model_name}", [section, examples], tables, _model_answers(effects))

        typed = {"metric": [each.name for each in metrics], "per_position": per_position or None, "top": top}
        given = ["model", "prompts", *(["reference=reference"] if reference else [])]
        command = python_call("ablate_model", *given, **options | typed)
        edits = (
            f"each of the {parts} alone, by {' or '.join(map(_MODE_WORDS.__getitem__, options['mode']))}, at the "
            "position "
            f"{', '.join(map(str, options['position']))}"
        )
        others = {"Edits": edits, "Score": ", ".join(each.name for each in metrics)}
        if reference:
            others["Means"] = f"of {counted(len(reference), 'prompt')} from {reference.origin}"
        opening = what_was_run(model, prompts, options["layers"], command, ["source", *options["position"]], **others)
        return Ablation(effects, study, highlights).published(opening, engine.job)


def _model_answers(effects: Effects) -> list[str]:
    """The unedited score, and then a sentence for each of the first modes and metrics."""
    metric, mode = effects.variants[["metric", "mode"]].iloc[0]
    unedited = (effects.intervened if mode == "restore" else effects.clean)[:, 0]
    whose = "counterfactuals'" if mode == "restore" else "prompts'"
    answers = [] if metric == "kl" else [f"With no edit, the {whose} mean {metric} is {np.nanmean(unedited):.3g}."]
    for metric, mode in effects.variants[["metric", "mode"]].drop_duplicates().itertuples(index=False):
        answers.append(_largest_sentence(effects.select(metric=metric, mode=mode)))
    return answers[:MOST_ANSWERS]


def _largest_sentence(effects: Effects) -> str:
    summary = effects.summary().assign(**effects.variants[["metric", "mode", "component"]]).dropna(subset="drop")
    largest = summary.sort_values("drop", key=np.abs, ascending=False).head(_NAMED_PARTS)
    named = [
        f"{_part_name(row)} ({with_interval(row['drop'], row.get('low', np.nan), row.get('high', np.nan), '.3g')})"
        for _, row in largest.iterrows()
    ]
    sentence = (
        f"Under {_MODE_WORDS[largest['mode'].iloc[0]]}, the largest drops in {largest['metric'].iloc[0]} are those of "
        f"{', '.join(named)}"
    )
    if "significant" not in summary:
        return f"{sentence}."
    return (
        f"{sentence}; {largest['significant'].sum() or 'none'} of these, and {summary['significant'].sum():,} of all "
        f"{len(summary):,}, can be told from zero."
    )


def _part_name(row: pd.Series) -> str:
    layer, component = row["layer"], row["component"]
    names = {
        "head": f"L{layer}H{row.get('head')}",
        "mlp": f"MLP{layer}",
        "neuron": f"neuron {row.get('neuron')} of MLP{layer}",
    }
    names |= {side: f"{names['head']}.{side}" for side in "qkv"}
    name = names.get(component, f"{component} of layer {layer}")
    return f"{name} at position {row['position']}" if "position" in row else name


def _token_findings(prompts: Prompts) -> list[str]:
    findings = []
    for name, side in {"prompts": prompts, "counterfactuals": prompts.counterfactual}.items():
        if side is not None and side.cut_back is not None and side.cut_back.any():
            findings.append(
                f"{int(side.cut_back.sum()):,} of {len(side):,} {name} end inside a token, so their last characters "
                "are scored as part of the answer. prompts.csv gives the tokens."
            )
    return findings


def _model_findings(effects: Effects) -> list[str]:
    summary, units = effects.summary(), effects.sample.units
    path = "fast sweep" if effects.path == "fast" else f"plain path, because {effects.plain_because}"
    findings = [
        f"{len(effects.examples):,} prompts on the {path}. Rounding alone moves the score by {effects.noise:.1e}."
    ]
    if "significant" in summary:
        findings.append(
            f"{int(summary['significant'].sum()):,} of {len(summary):,} effects can be told from zero on these "
            f"{units:,} independent prompts or groups, allowing for testing them all."
        )
    return findings
