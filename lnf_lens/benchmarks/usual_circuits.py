"""Circuits the usual way (EAP-IG: Hanna et al. 2024), as the benchmark's baseline and the tests' oracle.

A `HookedTransformer` gives each head its own copies of the residual stream and its own write. Forward hooks keep how
each sender's write changes, and backward hooks multiply those changes by each receiver's gradient. Every token runs
and is unembedded, and the weights get their gradients, as in the published code.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights
from transformers import AutoModelForCausalLM

from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Model
from lnf_lens.models.hooked import build_hooked
from lnf_lens.prompts.prompts import Prompts

Hooks = list[tuple[str, Callable[..., Any]]]
Writes = Float[Tensor, "batch pos sender d_model"]
EMBEDDING = "blocks.0.hook_resid_pre"


def hooked_gpt2(name: str | Path) -> Model:
    """A GPT-2 from the hub or a folder, with its weights unprocessed and a hook on every sender and receiver."""
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    shape = original.config
    config = {
        "n_layers": shape.n_layer,
        "n_heads": shape.n_head,
        "d_model": shape.n_embd,
        "d_head": shape.n_embd // shape.n_head,
        "d_mlp": shape.n_inner or 4 * shape.n_embd,
        "d_vocab": shape.vocab_size,
        "n_ctx": shape.n_positions,
        "act_fn": shape.activation_function,
        "eps": shape.layer_norm_epsilon,
        "use_split_qkv_input": True,
        "use_attn_result": True,
        "use_hook_mlp_in": True,
    }
    return build_hooked(config, convert_gpt2_weights(original, build_hooked(config, {}).cfg)).eval()


class UsualCircuits:
    """Path estimates and circuits' logits, for prompts whose answer and foil are one token each.

    >>> usual = UsualCircuits(hooked_gpt2("openai-community/gpt2"))
    >>> largest = usual.estimates(prompts, steps=5).nlargest(200, "estimate")
    >>> logits = usual.logits(prompts, largest)
    """

    def __init__(self, model: Any, batch_size: int = 8) -> None:
        self.model, self.batch_size = model, batch_size
        self.senders: list[str] = []
        self.receivers: list[str] = []
        # Which senders or receivers each hook holds, and how many senders come before a receiver's hook.
        self._writers: dict[str, slice] = {}
        self._readers: dict[str, slice] = {}
        self._earlier: dict[str, int] = {}
        self._add_senders(EMBEDDING, ["embed"])
        for layer in range(model.cfg.n_layers):
            heads = [f"L{layer}H{head}" for head in range(model.cfg.n_heads)]
            for letter in "qkv":
                self._add_receivers(f"blocks.{layer}.hook_{letter}_input", [f"{head}.{letter}" for head in heads])
            self._add_senders(f"blocks.{layer}.attn.hook_result", heads)
            self._add_receivers(f"blocks.{layer}.hook_mlp_in", [f"MLP{layer}"])
            self._add_senders(f"blocks.{layer}.hook_mlp_out", [f"MLP{layer}"])
        self._add_receivers(f"blocks.{model.cfg.n_layers - 1}.hook_resid_post", ["logits"])

    def estimates(self, prompts: Prompts, steps: int = 5) -> pd.DataFrame:
        """A row a path, with its `sender`, `receiver` and `estimate` of the mean drop in `logit_diff`."""
        totals = torch.zeros(len(self.senders), len(self.receivers))
        for batch in self._batches(prompts):
            self._add_estimates(totals, batch, steps)
        means = (totals / (len(prompts) * steps)).tolist()
        rows = [
            (self.senders[sender], self.receivers[receiver], means[sender][receiver])
            for name, readers in self._readers.items()
            for receiver in range(readers.start, readers.stop)
            for sender in range(self._earlier[name])
        ]
        return pd.DataFrame(rows, columns=["sender", "receiver", "estimate"])

    def logits(self, prompts: Prompts, paths: pd.DataFrame) -> Float[Tensor, "example vocab"]:
        """The logits at each prompt's last token, from the circuit with these `sender` and `receiver` columns."""
        kept = torch.zeros(len(self.senders), len(self.receivers), dtype=torch.bool)
        for sender, receiver in zip(paths["sender"], paths["receiver"], strict=True):
            kept[self.senders.index(sender), self.receivers.index(receiver)] = True
        return torch.cat([self._circuit_logits(batch, kept) for batch in self._batches(prompts)])

    def _add_senders(self, hook_name: str, names: list[str]) -> None:
        self._writers[hook_name] = slice(len(self.senders), len(self.senders) + len(names))
        self.senders += names

    def _add_receivers(self, hook_name: str, names: list[str]) -> None:
        self._readers[hook_name] = slice(len(self.receivers), len(self.receivers) + len(names))
        self._earlier[hook_name] = len(self.senders)
        self.receivers += names

    def _batches(self, prompts: Prompts) -> Iterator[Prompts]:
        if not torch.equal(prompts.lengths, prompts.paired().lengths):
            raise LensError("the usual way needs each prompt and its counterfactual to have one length")
        for rows in torch.arange(len(prompts)).split(self.batch_size):
            yield prompts.take(rows)

    def _last_logits(
        self, batch: Prompts, forward: Hooks, backward: Hooks | None = None
    ) -> Float[Tensor, "batch vocab"]:
        # Padding on the right is never seen by a prompt's own tokens, so it needs no mask.
        with self.model.hooks(fwd_hooks=forward, bwd_hooks=backward or []):
            logits = self.model(batch.right_padded_ids)[torch.arange(len(batch)), batch.lengths - 1]
            if backward:
                _logit_diff(logits, batch).sum().backward()
        return logits.detach()

    def _accumulators(self, writes: Writes, sign: int) -> Hooks:
        """Hooks that add each sender's write, with this sign, to `writes`."""

        def add(senders: slice, write: Tensor, hook: Any) -> None:
            writes[:, :, senders].add_(_by_node(write), alpha=sign)

        return [(name, partial(add, senders)) for name, senders in self._writers.items()]

    @torch.no_grad()
    def _writes(self, batch: Prompts) -> Writes:
        writes = torch.zeros(len(batch), batch.width, len(self.senders), self.model.cfg.d_model)
        self._last_logits(batch, self._accumulators(writes, 1))
        return writes

    def _add_estimates(self, totals: Float[Tensor, "sender receiver"], batch: Prompts, steps: int) -> None:
        changes = self._writes(batch)
        clean_embedding = changes[:, :, 0].clone()
        with torch.no_grad():
            self._last_logits(batch.paired(), self._accumulators(changes, -1))

        def embed(share: float, embedding: Tensor, hook: Any) -> Tensor:
            return (clean_embedding - (1 - share) * changes[:, :, 0]).requires_grad_()

        def score(name: str, gradient: Tensor, hook: Any) -> None:
            earlier = self._earlier[name]
            products = torch.einsum("bpsd,bprd->sr", changes[:, :, :earlier], _by_node(gradient))
            totals[:earlier, self._readers[name]] += products

        backward: Hooks = [(name, partial(score, name)) for name in self._readers]
        shares = [1.0] if steps == 1 else [step / steps for step in range(steps)]
        with torch.enable_grad():
            for share in shares:
                self._last_logits(batch, [(EMBEDDING, partial(embed, share))], backward)
                self.model.zero_grad()

    @torch.no_grad()
    def _circuit_logits(self, batch: Prompts, kept: Bool[Tensor, "sender receiver"]) -> Float[Tensor, "batch vocab"]:
        # The counterfactual's writes, less this run's own as each sender makes them.
        changes = self._writes(batch.paired())

        def patch(name: str, stream: Tensor, hook: Any) -> Tensor:
            earlier = self._earlier[name]
            dropped = (~kept[:earlier, self._readers[name]]).float()
            update = torch.einsum("bpsd,sr->bprd", changes[:, :, :earlier], dropped)
            return stream + update.view_as(stream)

        patches: Hooks = [(name, partial(patch, name)) for name in self._readers]
        return self._last_logits(batch, self._accumulators(changes, -1) + patches)


def _by_node(activation: Tensor) -> Float[Tensor, "batch pos node d_model"]:
    """Gives the activation of a single node the axis that the heads have."""
    return activation if activation.ndim == 4 else activation[:, :, None]


def _logit_diff(logits: Float[Tensor, "batch vocab"], batch: Prompts) -> Float[Tensor, "batch 1"]:
    if batch.foils is None or batch.answers.shape[1] != 1 or batch.foils.shape[1] != 1:
        raise LensError("the usual way scores one answer token against one foil token")
    return logits.gather(1, batch.answers.long()) - logits.gather(1, batch.foils.long())
