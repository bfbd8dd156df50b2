"""A circuit with its report."""

import json
from typing import Any

import numpy as np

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
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study

_SHOWN_PATHS = 5
_WHAT_A_CIRCUIT_IS = (
    "A path carries what one part (the embedding, a head or an MLP) writes to what a later part reads: a head's query, "
    "key or value, an MLP, or the logits. Run as the circuit, the model gets the counterfactual's signal on every "
    "other path. The KL explained is 1 − KL(clean ‖ circuit) / KL(clean ‖ counterfactual). Brackets are 95% intervals."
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
        study = Study(f"A circuit in {name or model.cfg.model_name}", _sections(circuit, chosen.name), tables)
        engine.job.write(CIRCUIT_FILE, circuit.encode)
        if circuit.search and fits_in_json(circuit.search.graph):
            engine.job.write("circuit.json", lambda: json.dumps(circuit.graph_json()).encode())
        study.publish(engine.job)
    return study


def _sections(circuit: Circuit, metric: str) -> list[Section]:
    frame = circuit.to_frame()
    measured = frame.assign(name=part_names(frame)).dropna(subset="exact")
    largest = measured.sort_values("exact", key=np.abs, ascending=False).head(_SHOWN_PATHS)
    listed = ", ".join(f"{row.name} ({row.exact:.3g})" for row in largest.itertuples())
    same_sign = (np.sign(measured["estimate"]) == np.sign(measured["exact"])).mean()
    labels = (f"estimated drop in {metric}", f"exact drop in {metric}")
    return [
        Section("What is the circuit?", circuit.findings(), [_WHAT_A_CIRCUIT_IS, circuit.plot()]),
        Section(
            "Which paths matter most?",
            [
                f"Patched alone in the whole model, these drop {metric} most, in either direction: {listed}.",
                f"{same_sign:.0%} of the {len(measured):,} paths measured have an estimate of the right sign.",
            ],
            [figures.scatter(measured, "estimate", "exact", *labels, names="name"), frame],
        ),
        Section(
            "How many paths does it take?",
            evidence=[
                "Each line is one ranking of the paths: the learned one, the estimates by size, or a random one.",
                circuit.plot_curve(),
                circuit.plot_curve("recovered"),
            ],
        ),
    ]
