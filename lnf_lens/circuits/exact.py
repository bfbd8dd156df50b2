"""Exact drops, to set beside the estimates: each is one run with those paths, heads or neurons patched."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.circuits.graph import Paths
from lnf_lens.circuits.running import PairedRuns
from lnf_lens.circuits.task import Rows, Task, Worker
from lnf_lens.engine.batches import Batch
from lnf_lens.engine.logits import Logits
from lnf_lens.models.adapter import Adapter

# Batches are made for this many runs at once.
_RUNS = 4


def unit_count(adapter: Adapter, of: str) -> int:
    """Heads or neurons in a layer. Part number n is at place n // (layers × units), and then by layer and unit."""
    return adapter.n_heads if of == "heads" else adapter.d_mlp


def exact_drops(
    task: Task, worker: Worker, of: str, sets: Sequence[Paths], rows: Rows
) -> Float[np.ndarray, "example set"]:
    """The drop from patching each set of parts, with all else left to respond."""
    return task.per_example("exact effects", worker, partial(_drops, of, list(sets)), rows, _RUNS)["drops"]


def _drops(of: str, sets: list[Paths], worker: Worker, batch: Batch) -> dict[str, Tensor]:
    runs = PairedRuns(worker, batch, with_neurons=of == "neurons")
    first_layers = np.array([_layers(worker, of, parts).min() for parts in sets])
    # A large set has a large matrix at every stage, so it runs alone.
    small = max(map(len, sets)) == 1
    at_once = worker.runs_at_once(runs.suffix) if small else 1
    # Sets that start in one layer run together, from there up. The unedited run comes first.
    by_layer = [np.flatnonzero(first_layers == layer) for layer in np.unique(first_layers)]
    logits = [runs.ends.part(slice(None), slice(1))]
    for same_layer in by_layer:
        for start in range(0, len(same_layer), at_once):
            chunk = [sets[number] for number in same_layer[start : start + at_once]]
            logits.append(runs.without_paths(chunk) if of == "paths" else _patched(runs, worker, of, chunk))
    scores = runs.suffix.score(worker.metric, Logits.joined(logits), runs.clean_logits)
    drops = worker.metric.sign * (scores[:, :1] - scores[:, 1:])
    column_of_set = np.concatenate(by_layer).argsort()
    return {"drops": drops[:, torch.from_numpy(column_of_set)]}


def _layers(worker: Worker, of: str, parts: Paths) -> Paths:
    """The layer of each path's receiver, or of each head or neuron."""
    if of == "paths":
        return np.array([stage.layer for stage in worker.graph.stages])[worker.graph.ends(parts).stage]
    return parts // unit_count(worker.adapter, of) % worker.graph.n_layers


def _patched(runs: PairedRuns, worker: Worker, of: str, sets: list[Paths]) -> Logits:
    graph = worker.graph
    # By position, there is one place more, for the tokens of padding.
    patched = torch.zeros(
        len(sets), graph.place_count + 1, graph.n_layers, unit_count(worker.adapter, of), dtype=torch.bool
    )
    for run, parts in enumerate(sets):
        patched[run].view(-1)[parts] = True
    return runs.with_patched("z" if of == "heads" else "neurons", patched)
