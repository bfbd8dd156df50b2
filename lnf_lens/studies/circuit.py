"""A circuit with its report."""

import json
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.circuits.attribution import part_names
from lnf_lens.circuits.circuit import CIRCUIT_FILE, Circuit
from lnf_lens.circuits.exchange import fits_in_json
from lnf_lens.circuits.search import find_circuit
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import MetricLike, choose_metric
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.opening import python_call
from lnf_lens.report.page import Section
from lnf_lens.studies.facts import what_was_run
from lnf_lens.studies.study import Study

_SHOWN_PATHS = 5
_WHAT_A_CIRCUIT_IS = (
    "A path carries what one part (the embedding, a head or an MLP) writes to what a later part reads: a head's query, "
    "key or value, an MLP, or the logits. Run as the circuit, the model gets the counterfactual's signal on every "
    "other path. The KL explained is 1 − KL(clean ‖ circuit) / KL(clean ‖ counterfactual)."
)
GRAPH_CAPTION = (
    "Information flows upward, from the embedding to the logits. A wider line is a larger effect: red supports the "
    "answer, and blue works against it."
)
CURVE_CAPTION = (
    "How much the circuit keeps as it grows. Each line is one ranking of the paths: one learned by gradient "
    "descent, the quick estimates by size, or a random one. Higher and further left is better."
)
_RECOVERED_CAPTION = "The same for the score. It can pass 1, where parts that work against the answer are left out."
_SCATTER_CAPTION = (
    "A point a path: its quick estimate, against patching it for real. Good estimates are on the diagonal."
)


def circuit_study(
    model: Model,
    prompts: Prompts,
    *,
    metric: MetricLike | None = None,
    name: str | None = None,
    job: Job | None = None,
    **options: Any,
) -> Study:
    """The report of `lnf-lens circuit`. `options` are those of `find_circuit`, and `name` is for the title.

    >>> f = ll.BooleanFunction.parse("x1 ^ x2")
    >>> study = ll.circuit_study(ll.train(f, 3).model(), ll.Prompts.from_function(f), paths=6, learning_steps=10)
    >>> list(study.tables)
    ['circuit', 'curve', 'prompts']
    """
    engine, chosen = Engine(model, prompts, job=job), choose_metric(prompts, metric, differentiable=True)
    with engine.running("circuit", chosen, metric=chosen.name, **options):
        circuit = find_circuit(model, prompts, metric=chosen, job=engine.job, **options)
        use = np.full(len(prompts), "found on", object)
        use[circuit.held_out] = "found and tested on" if prompts.population else "held out"
        use[circuit.left_out] = "left out"
        tables = {
            "circuit": circuit.to_frame(),
            "curve": circuit.curve,
            "prompts": prompts.to_frame(tokens=True).assign(circuit_use=use),
        }
        study = Study(
            f"A circuit in {name or model.cfg.model_name}",
            _sections(circuit, chosen.name),
            tables,
            _answers(circuit, chosen.name),
        )
        command = python_call("circuit_study", "model", "prompts", metric=chosen.name, **options)
        marked = circuit.positions or ()
        layers = list(range(engine.adapter.n_layers))
        study = study.opened_with(what_was_run(model, prompts, layers, command, marked, Score=chosen.name), engine.job)
        engine.job.write(CIRCUIT_FILE, circuit.encode)
        if circuit.search and fits_in_json(circuit.search.graph):
            engine.job.write("circuit.json", lambda: json.dumps(circuit.graph_json()).encode())
        study.publish(engine.job)
    return study


def _measured(circuit: Circuit) -> pd.DataFrame:
    frame = circuit.to_frame()
    return frame.assign(name=part_names(frame)).dropna(subset="exact")


def _largest_paths(circuit: Circuit, metric: str) -> str:
    largest = _measured(circuit).sort_values("exact", key=np.abs, ascending=False).head(_SHOWN_PATHS)
    listed = ", ".join(f"{row.name} ({row.exact:.3g})" for row in largest.itertuples())
    return f"Patched alone in the whole model, these paths drop {metric} most, in either direction: {listed}."


def _answers(circuit: Circuit, metric: str) -> list[str]:
    """The first finding has two sentences. A third finding is a caution, which belongs up front."""
    findings = circuit.findings()
    return [*findings[:2], _largest_paths(circuit, metric), *findings[2:3]]


def _sections(circuit: Circuit, metric: str) -> list[Section]:
    measured = _measured(circuit)
    same_sign = (np.sign(measured["estimate"]) == np.sign(measured["exact"])).mean()
    labels = (f"estimated drop in {metric}", f"exact drop in {metric}")
    scatter = figures.scatter(measured, "estimate", "exact", *labels, names="name")
    graph = figures.captioned(circuit.plot(), GRAPH_CAPTION)
    return [
        Section("What is the circuit?", circuit.findings(), [_WHAT_A_CIRCUIT_IS, graph]),
        Section(
            "Which paths matter most?",
            [
                _largest_paths(circuit, metric),
                f"{same_sign:.0%} of the {len(measured):,} paths measured have an estimate of the right sign.",
            ],
            [figures.captioned(figures.with_diagonal(scatter), _SCATTER_CAPTION), circuit.to_frame()],
        ),
        Section(
            "How many paths does it take?",
            evidence=[
                figures.captioned(circuit.plot_curve(), CURVE_CAPTION),
                figures.captioned(circuit.plot_curve("recovered"), _RECOVERED_CAPTION),
            ],
        ),
    ]
