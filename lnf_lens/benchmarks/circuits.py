"""Circuits on GPT-2 against the usual way, and how small they are."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch

from lnf_lens.benchmarks.timing import Rows, seconds
from lnf_lens.benchmarks.usual_circuits import UsualCircuits, hooked_gpt2
from lnf_lens.circuits.attribution import attribute, circuit_worker
from lnf_lens.circuits.circuit import Circuit
from lnf_lens.circuits.running import PairedRuns
from lnf_lens.circuits.search import find_circuit
from lnf_lens.circuits.task import Task
from lnf_lens.circuits.wiring import wire
from lnf_lens.language import lexicon
from lnf_lens.language.classics import greater_than_table, indirect_object_table
from lnf_lens.language.tasks import tense_prompts
from lnf_lens.models.adapter import Model
from lnf_lens.models.load import load_model
from lnf_lens.prompts.prompts import Prompts

_PROMPTS, _SEARCHED_PROMPTS = 96, 200
_BASELINE_PROMPTS = 4
_HEADER_TOKENS = 95
_MIB_SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
_MIB_PROMPTS = 24


def _indirect_objects(model: Model, count: int, header: bool = False) -> Prompts:
    table = indirect_object_table(count)[["prompt", "answer", "foil", "counterfactual", "group"]]
    if header:
        words = [word for _, word in lexicon.VERBS if len(model.tokenizer.tokenize(f" {word}")) == 1]
        opening = " ".join(np.random.default_rng(0).choice(words, _HEADER_TOKENS - 1)) + ". "
        table = table.assign(prompt=opening + table["prompt"], counterfactual=opening + table["counterfactual"])
    return Prompts.from_frame(model, table)


def _scaled_up(baseline: Callable[[Prompts], object], prompts: Prompts, count: int = _BASELINE_PROMPTS) -> float:
    """Seconds for all the prompts, from a few of the median length, which need no padding."""
    typical = prompts.take(np.flatnonzero(prompts.lengths == prompts.lengths.median())[:count])
    return seconds(partial(baseline, typical)) * len(prompts) / len(typical)


@torch.no_grad()
def _plain_pass(model: Model, prompts: Prompts) -> None:
    for rows in prompts.lengths.argsort().split(32):
        batch = prompts.take(rows)
        model(batch.tokens, attention_mask=batch.mask)


def _with_the_runs_kept(model: Model, prompts: Prompts, circuit: Circuit) -> float:
    task = Task(model, prompts)
    worker = circuit_worker(task, None, 1, False)
    wirings = wire(worker.graph, worker.graph.without_dead_ends(worker.graph.numbers(circuit.to_frame())))
    with task.adapter.inference():
        kept = [PairedRuns(worker, batch) for batch in task.batches(task.usable, runs=2)]
        return seconds(
            lambda: [runs.suffix.score(worker.metric, runs.as_circuit(wirings), runs.clean_logits) for runs in kept]
        )


def circuit_speed(name: str) -> Rows:
    """All paths at 5 steps, and one 200-path circuit, on 96 indirect objects. The baseline is timed on four."""
    model, usual = load_model(name), UsualCircuits(hooked_gpt2(name))
    prompts, found = _indirect_objects(model, _PROMPTS), []
    ours, plain = (
        seconds(lambda: found.append(attribute(model, prompts))),
        seconds(partial(_plain_pass, model, prompts)),
    )
    baseline = _scaled_up(usual.estimates, prompts)
    yield {
        "case": "estimates",
        "seconds": ours,
        "baseline": baseline,
        "speed-up": baseline / ours,
        "plain passes": ours / plain,
    }

    circuit = Circuit.from_frame(found[0].to_frame().head(200))
    baseline = _scaled_up(partial(usual.logits, paths=circuit.to_frame()), prompts)
    timings = {
        "one circuit, from nothing": seconds(partial(circuit.evaluate, model, prompts)),
        "one circuit, unedited runs kept": _with_the_runs_kept(model, prompts, circuit),
    }
    for case, ours in timings.items():
        yield {
            "case": case,
            "seconds": ours,
            "baseline": baseline,
            "speed-up": baseline / ours,
            "plain passes": ours / plain,
        }

    prompts = _indirect_objects(model, _PROMPTS, header=True)
    ours, baseline = seconds(partial(attribute, model, prompts)), _scaled_up(usual.estimates, prompts, 1)
    yield {"case": "estimates after a header", "seconds": ours, "baseline": baseline, "speed-up": baseline / ours}


def circuit_size(name: str) -> Rows:
    """128 paths found on 200 prompts, against the 384 largest estimates, on the 50 that were held out."""
    model = load_model(name)
    tasks = {
        "indirect object": (_indirect_objects(model, _SEARCHED_PROMPTS), "logit_diff"),
        "greater-than": (Prompts.from_frame(model, greater_than_table(_SEARCHED_PROMPTS), verbatim=True), "prob_diff"),
        "tense": (tense_prompts(model, examples=_SEARCHED_PROMPTS, same_length=True), "logit_diff"),
    }
    for task, (prompts, metric) in tasks.items():
        found: list[Circuit] = []
        taken = seconds(lambda: found.append(find_circuit(model, prompts, 128, metric=metric)))  # noqa: B023
        circuit, held_out = found[0], prompts.take(found[0].held_out)
        row = {"task": task, "seconds": taken}
        row["KL explained by 128"] = circuit.evaluate(model, held_out, metric).kl_explained
        row["by the 384 largest"] = _largest(circuit, 384).evaluate(model, held_out, metric).kl_explained
        if task == "indirect object":
            row["share of the baseline's time"] = taken / _scaled_up(
                UsualCircuits(hooked_gpt2(name)).estimates, prompts
            )
            few = held_out.take(range(min(len(held_out), _MIB_PROMPTS)))
            row["CMD"] = _cmd(model, few, circuit, circuit.resized)
            row["CMD of the estimates"] = _cmd(model, few, circuit, partial(_largest, circuit))
        yield row | {"parts": " ".join(sorted(set(circuit.to_frame()["sender"])))}


def _largest(circuit: Circuit, count: int) -> Circuit:
    assert circuit.search is not None
    paths = np.argsort(-np.abs(circuit.search.estimates), kind="stable")[:count]
    return Circuit.from_frame(circuit.search.graph.frame(paths))


def _cmd(model: Model, prompts: Prompts, circuit: Circuit, of_size: Callable[[int], Circuit]) -> float:
    """MIB's area between the metric recovered and 1, over the share of the paths that are kept."""
    assert circuit.search is not None
    sizes = (_MIB_SHARES * circuit.search.graph.path_count).astype(int).clip(min=1).tolist()
    recovered = pd.Series([of_size(size).evaluate(model, prompts).recovered for size in sizes])
    return float(np.trapezoid((1 - recovered).abs(), _MIB_SHARES))
