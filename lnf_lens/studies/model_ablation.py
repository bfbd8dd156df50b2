"""Which heads matter in a language model."""

from typing import Any

from lnf_lens import limits
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import Metrics, choose_metrics
from lnf_lens.engine.parts import check_layers
from lnf_lens.errors import check_range
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.heatmap import HEATMAP_CAPTION
from lnf_lens.interventions.modes import Layers, Modes, Names, Positions, listed
from lnf_lens.interventions.sweep import sweep_components
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import counted
from lnf_lens.report.opening import python_call
from lnf_lens.report.page import Section
from lnf_lens.studies.ablation import Ablation
from lnf_lens.studies.facts import what_was_run
from lnf_lens.studies.study import Study
from lnf_lens.studies.sweep_answers import MODE_WORDS, model_answers

_NOTES = {
    "restore": "Under restore, the drop is what the part wins back: the counterfactual's score with that part taken "
    "from the prompt, less its score without.",
    "kl": "Under kl, the drop is the divergence that the edit causes, so larger still means more damage.",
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
    check_range("top", top, 0, limits.EFFECTS)
    engine, metrics = Engine(model, prompts, job=job), choose_metrics(prompts, metric)
    modes = Modes(reference=reference, per_position=per_position)
    options: dict[str, Any] = {"component": listed(component), "mode": listed(mode), "position": listed(position)}
    options["layers"] = check_layers(engine.adapter, layers)
    metric_names = [each.name for each in metrics]
    with engine.running("ablate", (metrics, modes), **options, metric=metric_names):
        effects = sweep_components(engine, **options, metric=metrics, modes=modes)
        stars = effects.largest(top)
        highlights = stars if len(stars) else effects._preview()[1]
        tables = {"heads": effects.summary(), "prompts": prompts.to_frame(tokens=True)}
        findings = _model_findings(effects) + _token_findings(prompts)
        parts = {"head": "heads", "neuron": "neurons"}.get("".join(options["component"]), "parts")
        heatmap = figures.captioned(effects.plot(top), HEATMAP_CAPTION)
        notes = [note for name, note in _NOTES.items() if name in options["mode"] + metric_names]
        # What `clean` and `intervened` hold depends on the mode, so the opening gives the unedited score instead.
        starred = highlights.drop(columns=["clean", "intervened"])
        section = Section(f"Which {parts} matter?", findings, [*notes, heatmap, starred])
        shown = ["prompt", "answer", "scored_answer", "foil", "scored_foil", "source", "counterfactual"]
        first = tables["prompts"].head(5).filter(shown)
        examples = Section("The first prompts", evidence=[first])
        title = "Head ablation" if parts == "heads" else f"Ablation of {parts}"
        study = Study(f"{title}: {model.cfg.model_name}", [section, examples], tables, model_answers(effects))

        typed = {"metric": metric_names, "per_position": per_position or None, "top": top}
        given = ["model", "prompts", *(["reference=reference"] if reference else [])]
        command = python_call("ablate_model", *given, **options | typed)
        places = ", ".join("every token in turn" if place == "each" else str(place) for place in options["position"])
        how = "; ".join(MODE_WORDS[name] for name in options["mode"])
        edits = f"each of the {parts} alone. How: {how}. Where: {places}"
        others = {"Edits": edits, "Score": ", ".join(metric_names)}
        if reference:
            others["Means"] = f"of {counted(len(reference), 'prompt')} from {reference.origin}"
        opening = what_was_run(model, prompts, options["layers"], command, ["source", *options["position"]], **others)
        return Ablation(effects, study, highlights).published(opening, engine.job)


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
        f"{counted(len(effects.examples), 'prompt')} on the {path}. "
        f"Rounding alone moves the score by {effects.noise:.1e}."
    ]
    if "significant" in summary:
        findings.append(
            f"{int(summary['significant'].sum()):,} of {len(summary):,} effects can be told from zero, allowing for "
            f"testing them all. The prompts count as {counted(units, 'independent unit')}, since twins and rows of one "
            "group count once."
        )
    return findings
