"""One batch's estimates, by integrated gradients (EAP-IG: Syed et al. 2023; Hanna et al. 2024).

A path's estimate is its sender's change, from the counterfactual to the prompt, times the metric's gradient by its
receiver's input. The stream is never copied for each head: the gradient is taken at q, k and v, summed over the steps,
and only then carried back through each head's slice of the weights.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.circuits.graph import Stage
from lnf_lens.circuits.parts import HeadParts, Streams
from lnf_lens.circuits.suffix import Suffix, Trace
from lnf_lens.circuits.task import Worker
from lnf_lens.engine.batches import Batch
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.engine.parts import HEAD_INPUTS
from lnf_lens.engine.readout import CleanLogits

# The activations whose gradients each kind of estimate needs.
_DIFFERENTIATED = {"paths": (*HEAD_INPUTS, "mlp", "logits"), "heads": ("z",), "neurons": ("neurons",)}


def estimate_batch(
    of: str, steps: int, pools: Int[Tensor, " example"], worker: Worker, batch: Batch
) -> dict[str, Tensor]:
    """The estimates' sums [pool, place, part], for the pools that this batch's examples are in."""
    suffix, places = worker.suffix(batch), worker.graph.place_count
    own_pools, pool_of_example = pools[suffix.examples].unique(return_inverse=True)
    pool_of_row = pool_of_example.repeat_interleave(suffix.tokens.shape[1])
    # A row of padding has no gradient, so any place serves.
    place_of_row = worker.places(suffix).clamp(max=places - 1)
    bins = (pool_of_row * places + place_of_row).to(worker.adapter.device)

    def binned(by_row: Float[Tensor, "row part"]) -> Float[Tensor, "bin part"]:
        return by_row.new_zeros(len(own_pools) * places, by_row.shape[1]).index_add_(0, bins.to(by_row.device), by_row)

    total = torch.zeros(())
    for blocks in _Estimator(worker, suffix, of).chunks(steps):
        total = total + torch.cat([binned(block).cpu() for block in blocks], dim=1)
    sums = worker.metric.sign * total.unflatten(0, (-1, places)) / steps
    return {"pools": own_pools, "sums": sums}


class _Estimator:
    def __init__(self, worker: Worker, suffix: Suffix, of: str) -> None:
        self._worker, self._suffix, self._of = worker, suffix, of
        self._parts, self._with_neurons = HeadParts(worker.adapter), of == "neurons"

    def chunks(self, steps: int) -> Iterator[Iterator[Float[Tensor, "row part"]]]:
        """For a few steps at a time, the sums of their estimates, a stage or a layer at a time."""
        suffix = self._suffix
        prompt, other = suffix.embedding(), suffix.embedding(counterfactual=True)
        # One end needs a run of its own. The other is the first run that is differentiated.
        end, logits = suffix.trace(other if steps == 1 else prompt, self._with_neurons)
        shares = torch.tensor([1.0] if steps == 1 else [step / steps for step in range(steps)], dtype=torch.float64)
        changes = None
        for chunk in shares.split(self._worker.runs_at_once(suffix)):
            embeddings = torch.lerp(other, prompt, chunk.to(prompt)[:, None, None]).flatten(0, 1)
            values, gradients = self._differentiated(embeddings, None if steps == 1 else CleanLogits(logits))
            if changes is None:
                first_run = {key: value[0] for key, value in values.items()}
                clean_run, other_run = (first_run, end) if steps == 1 else (end, first_run)
                changes = self._changes(clean_run, other_run)
            yield self._by_stage(changes, values, gradients) if self._of == "paths" else _by_layer(changes, gradients)

    def _differentiated(self, embeddings: Tensor, clean: CleanLogits | None) -> tuple[Trace, Trace]:
        """The runs' activations, and some of their gradients, as [run, row, ...]. With no `clean`, this run is it."""
        suffix, seen = self._suffix, Trace()

        def visit(kind: str, layer: int, activation: Tensor) -> Tensor:
            if kind in _DIFFERENTIATED[self._of]:
                # A view has a gradient of its own, apart from the stream that goes on past the receiver.
                activation = (
                    activation.view_as(activation) if activation.requires_grad else activation.detach().requires_grad_()
                )
            seen[kind, layer] = activation
            return activation

        with torch.enable_grad():
            logits = suffix.forward(embeddings, visit, with_neurons=self._with_neurons)
            scores = suffix.score(self._worker.metric, logits, clean or CleanLogits(logits))
            wanted = [key for key in seen if key[0] in _DIFFERENTIATED[self._of]]
            self._worker.metric.check_gradient(scores)
            found = torch.autograd.grad(scores.sum(), [seen[key] for key in wanted])

        def by_run(tensor: Tensor) -> Tensor:
            return at_least_float32(tensor.detach()).unflatten(0, (-1, suffix.rows))

        return {key: by_run(x) for key, x in seen.items()}, dict(zip(wanted, map(by_run, found), strict=True))

    def _changes(self, clean: Trace, other: Trace) -> Trace:
        """From the counterfactual to the prompt: of each layer's z or neurons or, for paths, of all the senders."""
        if self._of != "paths":
            return {key: clean[key] - other[key] for key in clean if key[0] in _DIFFERENTIATED[self._of]}
        graph, every_head = self._worker.graph, range(self._worker.graph.n_heads)
        embedding = at_least_float32(clean["heads", 0] - other["heads", 0])
        senders = embedding.new_empty(len(graph.senders), *embedding.shape)
        senders[0] = embedding
        for stage in graph.stages:
            writers, layer = slice(stage.writes.start, stage.writes.stop), stage.layer
            if stage.kind == "heads":
                senders[writers] = self._parts.changes(layer, clean["z", layer], other["z", layer], every_head)
            elif stage.kind == "mlp":
                senders[writers] = clean["mlp_out", layer] - other["mlp_out", layer]
        return {("senders", 0): senders}

    def _by_stage(self, changes: Trace, values: Trace, gradients: Trace) -> Iterator[Float[Tensor, "row path"]]:
        senders = changes["senders", 0]
        for stage in self._worker.graph.stages:
            if stage.kind == "heads":
                receivers = self._through_the_heads(stage, values, gradients)
            else:
                receivers = gradients[stage.kind, stage.layer].sum(0)[None]
            by_row = receivers.to(senders.device).transpose(0, 1)
            yield torch.bmm(by_row, senders[: stage.sender_count].permute(1, 2, 0)).flatten(1)

    def _through_the_heads(self, stage: Stage, values: Trace, gradients: Trace) -> Streams:
        """The gradient by each query's, key's and value's own copy of the stream, summed over the runs.

        With u = centred(x) / s and q = W (gain · u + bias) + b, a gradient g by q gives the gradient by x

            centred(gain · Wᵀ g) / s  −  u · (g · (q − q₀)) / (s d),      where q₀ is q at u = 0.

        The first term is linear in g / s, so the runs are summed before Wᵀ. The second is the change of scale.
        """
        layer, every_head = stage.layer, range(self._worker.graph.n_heads)
        norm, stream = self._parts.norm_before(layer), values["heads", layer]
        scale = norm.scale(stream)
        linear_terms, scale_terms = [], []
        for name in HEAD_INPUTS:
            weight, bias = self._parts.weights(layer, name, every_head)
            gradient = gradients[name, layer] / scale[..., None]
            linear_terms.append(torch.bmm(gradient.sum(0).transpose(0, 1), weight))
            at_zero = weight @ norm.bias.to(weight.dtype) + (0 if bias is None else bias)
            scale_terms.append((gradient * (values[name, layer] - at_zero)).sum(-1))
        receivers = torch.cat(linear_terms)
        if norm.eps is None:
            return receivers
        receivers = norm.centred(receivers.mul_(norm.gain))
        by_row = torch.cat(scale_terms, dim=2).permute(1, 2, 0) / stream.shape[-1]
        units = (norm.centred(stream) / scale).transpose(0, 1)
        return receivers.sub_(torch.bmm(by_row, units).transpose(0, 1))


def _by_layer(changes: Trace, gradients: Trace) -> Iterator[Float[Tensor, "row part"]]:
    for key, change in changes.items():
        products = change * gradients[key].sum(0)
        yield products.sum(-1) if key[0] == "z" else products
