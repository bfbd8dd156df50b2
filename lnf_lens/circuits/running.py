"""Running one batch as a circuit, or without some paths.

A sender's change is its write in this very run, less its write on the counterfactual. In a circuit, a receiver reads
the counterfactual's stream plus its kept senders' changes, so a part with no kept input needn't run at all. Without
some paths, it reads this run's own stream less their senders' changes.
"""

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lnf_lens.circuits.graph import Paths
from lnf_lens.circuits.parts import HeadParts, Streams
from lnf_lens.circuits.suffix import Suffix, Trace
from lnf_lens.circuits.task import Worker
from lnf_lens.circuits.wiring import StageWiring, uses_the_embedding, wire
from lnf_lens.engine.batches import Batch
from lnf_lens.engine.logits import Logits, at_least_float32
from lnf_lens.engine.parts import HEAD_INPUTS
from lnf_lens.engine.readout import CleanLogits


class PairedRuns:
    """A batch's unedited runs, on its prompts and on its counterfactuals, from which any circuit can run."""

    def __init__(self, worker: Worker, batch: Batch, with_neurons: bool = False) -> None:
        self.suffix: Suffix = worker.suffix(batch)
        self._graph, self._parts, self._with_neurons = worker.graph, HeadParts(worker.adapter), with_neurons
        self._places = worker.places(self.suffix)
        embeddings = torch.cat([self.suffix.embedding(), self.suffix.embedding(counterfactual=True)])
        # The first variant of `ends` is the prompts' run, and the second the counterfactuals'.
        both, self.ends = self.suffix.trace(embeddings, with_neurons)
        self._clean: Trace = {key: values[: self.suffix.rows] for key, values in both.items()}
        self._other: Trace = {key: values[self.suffix.rows :] for key, values in both.items()}

    @cached_property
    def clean_logits(self) -> CleanLogits:
        return CleanLogits(self.ends)

    def as_circuit(self, wirings: list[StageWiring], weights: Float[Tensor, " path"] | None = None) -> Logits:
        """`wirings` have no dead ends. A path's weight, 1 by default, is the share of the change that it passes."""
        path_count, other = sum(len(wiring.paths) for wiring in wirings), self._other
        weights = torch.ones(1, path_count) if weights is None else weights[None]
        changes = [self._change("embed", 0, self._clean["heads", 0])]
        for wiring in wirings[:-1]:
            kind, layer = wiring.stage.kind, wiring.stage.layer
            if not wiring.writers:
                continue
            streams = other[kind, layer] + self._received(wiring, weights, changes).to(other[kind, layer].device)
            if kind == "mlp":
                output = self.suffix.mlp(layer, streams[0])
            else:
                own_streams = _by_input(wiring, streams)
                inputs = [self._projected(wiring, name, own_streams[name], other[name, layer]) for name in HEAD_INPUTS]
                output = self.suffix.attend(layer, *inputs)
            changes.append(self._change(kind, layer, output, wiring.writers).to(changes[0].device))
        final = other["logits", self._graph.n_layers]
        if path_count:
            final = final + self._received(wirings[-1], weights, changes)[0].to(final.device)
        return self.suffix.logits(final)

    def _received(self, wiring: StageWiring, weights: Tensor, changes: list[Streams]) -> Streams:
        """The backward pass joins the changes again. Keeping each stage's copy takes memory quadratic in the depth."""

        def of_joined(weights: Tensor, *changes: Streams) -> Streams:
            return wiring.received(weights, torch.cat(changes), self._places)

        if not weights.requires_grad:
            return of_joined(weights, *changes)
        return checkpoint(of_joined, weights, *changes, use_reentrant=False, preserve_rng_state=False)

    def without_paths(self, sets: list[Paths]) -> Logits:
        """A run for each set, from the first layer that any of them enters."""
        paths, members = np.unique(np.concatenate(sets), return_inverse=True)
        run_of_member = np.repeat(np.arange(len(sets)), list(map(len, sets)))
        # A weight of −1 takes the sender's change back out of the receiver's stream.
        weights = torch.zeros(len(sets), len(paths))
        weights[torch.from_numpy(run_of_member), torch.from_numpy(members)] = -1
        wirings = {(wiring.stage.kind, wiring.stage.layer): wiring for wiring in wire(self._graph, paths)}
        entered_layers = [layer for (_, layer), wiring in wirings.items() if len(wiring.paths)]
        first_layer = min(entered_layers, default=self._graph.n_layers)

        # Below that layer nothing is edited, so the senders write what they do on the prompts.
        changes = [self._change("embed", 0, self._clean["heads", 0])] if uses_the_embedding(self._graph, paths) else []
        for (kind, layer), wiring in wirings.items():
            if layer < first_layer and wiring.writers:
                changes.append(self._change(kind, layer, self._clean[_OUTPUT[kind], layer], wiring.writers))
        changes = [change.repeat(1, len(sets), 1).to(self.suffix.adapter.device) for change in changes]
        own_streams: dict[str, Streams] = {}

        def visit(kind: str, layer: int, activation: Tensor) -> Tensor:
            """A stream is patched where it is read. A write is noted, for the receivers above it."""
            if kind in HEAD_INPUTS:
                wiring = wirings["heads", layer]
                return self._projected(wiring, kind, own_streams[kind], activation) if len(wiring.paths) else activation
            if kind in _WRITER:
                if writers := wirings[_WRITER[kind], layer].writers:
                    change = self._change(_WRITER[kind], layer, activation, writers)
                    changes.append(change.to(self.suffix.adapter.device))
                return activation
            wiring = wirings[kind, layer]
            if not len(wiring.paths):
                return activation
            streams = activation + wiring.received(weights, torch.cat(changes), self._places).to(activation.device)
            if kind != "heads":
                return streams[0]
            own_streams.update(_by_input(wiring, streams))
            return activation

        return self.suffix.forward(self._start(first_layer, len(sets)), visit, first_layer)

    def with_patched(self, kind: str, patched: Bool[Tensor, "run place layer unit"]) -> Logits:
        """Runs in which some heads ("z") or "neurons" take the counterfactual's values."""
        in_layer = patched.any(dim=(0, 1, 3))
        first_layer = int(in_layer.byte().argmax())

        def visit(visited: str, layer: int, activation: Tensor) -> Tensor:
            if visited != kind or not in_layer[layer]:
                return activation
            chosen = patched[:, self._places, layer].flatten(0, 1).to(activation.device)
            other = self._repeated(self._other[kind, layer], activation)
            return torch.where(chosen[..., None] if kind == "z" else chosen, other, activation)

        return self.suffix.forward(self._start(first_layer, len(patched)), visit, first_layer, self._with_neurons)

    def _start(self, layer: int, runs: int) -> Tensor:
        kind = "heads" if layer < self._graph.n_layers else "logits"
        return self._clean[kind, layer].repeat(runs, 1)

    def _repeated(self, one_run: Tensor, like: Tensor) -> Tensor:
        runs = len(like) // len(one_run)
        return one_run if runs == 1 else torch.cat([one_run] * runs)

    def _change(self, kind: str, layer: int, output: Tensor, writers: list[int] | None = None) -> Streams:
        other = self._repeated(self._other[_OUTPUT[kind], layer], output)
        if kind == "heads":
            return self._parts.changes(layer, output, other, writers or [])
        return (at_least_float32(output) - other)[None]

    def _projected(self, wiring: StageWiring, name: str, streams: Streams, otherwise: Tensor) -> Tensor:
        """A layer's queries, keys or values. The heads in use read their own streams."""
        heads = wiring.heads[name]
        if not heads:
            return otherwise
        own = self._parts.project(wiring.stage.layer, name, heads, streams).to(otherwise.dtype)
        if len(heads) == otherwise.shape[1]:
            return own
        return otherwise.index_copy(1, torch.tensor(heads, device=own.device), own)


# The activation that each kind of sender's write comes from.
_OUTPUT = {"embed": "heads", "heads": "z", "mlp": "mlp_out"}
_WRITER = {"z": "heads", "mlp_out": "mlp"}


def _by_input(wiring: StageWiring, streams: Streams) -> dict[str, Float[Tensor, "_heads row d_model"]]:
    counts = [len(wiring.heads[name]) for name in HEAD_INPUTS]
    return dict(zip(HEAD_INPUTS, streams.split(counts), strict=True))
