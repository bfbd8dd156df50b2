"""One batch from where its prompts and their counterfactuals first differ. What comes before runs once.

Every tensor here has a row for each run, example and token, in that order. A run is one version of the batch, such as
one step of integrated gradients.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.clean import CleanPass, CleanPasses, within_window
from lnf_lens.engine.layout import Layout
from lnf_lens.engine.logits import Logits, Unembedded
from lnf_lens.engine.metrics import Metric
from lnf_lens.engine.noise import noise_writes
from lnf_lens.engine.parts import HEAD_INPUTS
from lnf_lens.engine.readout import CleanLogits, Readout, Scores
from lnf_lens.engine.sites import NEURON
from lnf_lens.engine.targets import Targets
from lnf_lens.engine.tree import TokenTree
from lnf_lens.engine.writes import EVERY_SLOT, Owned, apply_writes
from lnf_lens.models.adapter import Adapter
from lnf_lens.models.attend import attend
from lnf_lens.prompts.prompts import Prompts

Stream = Float[Tensor, "row d_model"]
PerHead = Float[Tensor, "row head d_head"]
PerKeyHead = Float[Tensor, "row key_head d_head"]
# Sees an activation by its kind and layer, and returns what the run goes on with. The kinds are the streams that the
# "heads", the "mlp" and the "logits" read; "q", "k", "v" and "z"; "neurons"; and "mlp_out".
Visit = Callable[[str, int, Tensor], Tensor]
Trace = dict[tuple[str, int], Tensor]


def first_differences(prompts: Prompts) -> Int[Tensor, " example"]:
    """Where each prompt and its counterfactual part, or the last token if they never do."""
    other = prompts.paired()
    differs = (prompts.right_padded_ids != other.right_padded_ids) | prompts.marks("last")
    for side in (prompts, other):
        if side.noise is not None:
            differs = differs | side.marks(side.noise.position)
    return differs.byte().argmax(1)


class Suffix:
    def __init__(
        self,
        adapter: Adapter,
        prompts: Prompts,
        examples: Int[Tensor, " example"],
        metrics: Sequence[Metric],
        passes: CleanPasses,
        header_length: int,
    ) -> None:
        self.adapter, self.prompts, self.examples = adapter, prompts, examples
        self._passes, self._header_length = passes, header_length
        self._targets = Targets.of(prompts, (ending for metric in metrics for ending in metric.endings))
        self._tree, starts = TokenTree.of(prompts, self._targets), first_differences(prompts)
        self.tokens = starts[:, None] + torch.arange(int((self._tree.ends - starts).max()))
        self.rows = self.tokens.numel()
        self._scored = (self._tree.slots(self._targets) - starts[:, None]).to(adapter.device)

        self._prefix_length = int(starts.max())
        self._queries, past = self._tree.nodes.at(self.tokens), self._tree.nodes.columns(slice(self._prefix_length))
        sees_prefix = self._queries.sees(past) & (past.number < starts[:, None])[:, None]
        self._visible = torch.cat([sees_prefix, self._queries.sees(self._queries)], dim=2).to(adapter.device)
        self._key_positions = torch.cat([past.position, self._queries.position], dim=1).to(adapter.device)

    @cached_property
    def _prefix(self) -> CleanPass | None:
        if not self._prefix_length:
            return None
        columns, tree = slice(self._prefix_length), self._tree
        cut = tree._replace(ids=tree.ids[:, columns], nodes=tree.nodes.columns(columns))
        prefix = self._passes.of(cut, min(self._header_length, self._prefix_length - 1), [])
        prefix.run_to(self.adapter.n_layers - 1)
        return prefix

    def embedding(self, counterfactual: bool = False) -> Stream:
        side = self.prompts.paired() if counterfactual else self.prompts
        ids = TokenTree.of(side, self._targets).ids.gather(1, self.tokens.clamp(max=self._tree.size - 1))
        resid = self.adapter.embed(ids, self._queries.position)
        noise = Owned(EVERY_SLOT, noise_writes(self.adapter, side))
        return apply_writes(resid, Layout(side, self.tokens, self.tokens), [noise]).flatten(0, 1).detach()

    def attend(self, layer: int, q: PerHead, k: PerKeyHead, v: PerKeyHead) -> PerHead:
        """Each head's z. The keys and values are either the groups', or one for each query head."""
        adapter, device = self.adapter, self.adapter.block_device(layer)
        length, runs = self.tokens.shape[1], len(q) // self.rows
        visible = within_window(adapter, layer, self._key_positions, self._visible)
        positions, visible = (
            repeat(each.to(device), "e ... -> (r e) ...", r=runs) for each in (self._key_positions, visible)
        )
        extend = (
            self._prefix.extender(layer, self._prefix_length) if self._prefix else lambda keys, values: (keys, values)
        )
        q, k, v = (each.to(device, adapter.dtype).unflatten(0, (-1, length)) for each in (q, k, v))
        return attend(adapter, layer, q, k, v, positions, visible, extend).flatten(0, 1)

    def mlp(self, layer: int, stream: Stream) -> Stream:
        return self.adapter.mlp_output(layer, stream[None].to(self.adapter.dtype))[0]

    def forward(self, resid: Stream, visit: Visit, first_layer: int = 0, with_neurons: bool = False) -> Logits:
        """The whole model from `first_layer` up. `visit` sees a key and a value for each query head."""
        adapter = self.adapter
        for layer in range(first_layer, adapter.n_layers):
            resid = visit("heads", layer, resid.to(adapter.block_device(layer)))
            z = visit("z", layer, self._heads(layer, resid, visit))
            after_attention = resid + adapter.attention_output(layer, z[None])[0]
            if not adapter.has_mlps:
                resid = after_attention
                continue
            stream = visit("mlp", layer, resid if adapter.is_parallel(layer) else after_attention)
            with adapter.hooked(self._neuron_hooks(layer, visit) if with_neurons else []):
                resid = after_attention + visit("mlp_out", layer, self.mlp(layer, stream))
        return self.logits(visit("logits", adapter.n_layers, resid))

    def _heads(self, layer: int, resid: Stream, visit: Visit) -> PerHead:
        by_group = {name: values[0] for name, values in self.adapter.project_all(layer, resid[None]).items()}
        by_head = {name: self._for_each_head(values) for name, values in by_group.items()}
        visited = {name: visit(name, layer, by_head[name]) for name in HEAD_INPUTS}
        # Keys and values that were only looked at are still shared, which costs less.
        if all(visited[name] is by_head[name] for name in "kv"):
            return self.attend(layer, visited["q"], by_group["k"], by_group["v"])
        return self.attend(layer, visited["q"], visited["k"], visited["v"])

    def _for_each_head(self, by_group: Tensor) -> PerHead:
        copies = self.adapter.n_heads // by_group.shape[1]
        return by_group if copies == 1 else by_group.repeat_interleave(copies, dim=1)

    def _neuron_hooks(self, layer: int, visit: Visit) -> list[tuple[str, Callable[..., Tensor]]]:
        return [
            (NEURON.hook_name(self.adapter, layer), lambda neurons, hook: visit("neurons", layer, neurons[0])[None])
        ]

    def trace(self, resid: Stream, with_neurons: bool = False) -> tuple[Trace, Logits]:
        """Every activation of an unedited run."""
        seen: Trace = {}
        with torch.no_grad():
            logits = self.forward(resid, lambda kind, layer, x: seen.setdefault((kind, layer), x), 0, with_neurons)
        return seen, logits

    def logits(self, final: Stream) -> Logits:
        """With a variant for each run."""
        examples, length = self.tokens.shape
        by_example = rearrange(final, "(r e t) d -> e r t d", e=examples, t=length)
        scored = by_example.take_along_dim(self._scored.to(final.device)[:, None, :, None], dim=2)
        return Unembedded.of(self.adapter, scored.to(self.adapter.dtype))

    def score(self, metric: Metric, logits: Logits, clean: CleanLogits) -> Scores:
        return metric.score(Readout(logits, self._targets, clean, self.examples))
