"""All that is specific to `TransformerBridge`."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import MoEBridge

from lnf_lens.digest import digest
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Extend, Model
from lnf_lens.models.block_calls import BlockCalls, sliding_window
from lnf_lens.models.block_proof import proved_calls
from lnf_lens.models.devices import memory_for
from lnf_lens.models.fingerprint import has_pytorch_hooks
from lnf_lens.models.linear import plain_layer
from lnf_lens.models.load import SOURCES, Source, load_source
from lnf_lens.models.mends import has_faulty_attention, mend_batching, mend_generation, rope_threshold
from lnf_lens.models.shared_weights import check_shared_weights

__all__ = ["BridgeAdapter", "TransformerBridge"]

# For each model, the form that it had when it was examined, and what was found.
_FINDINGS: WeakKeyDictionary[Any, tuple[Any, dict[Any, Any]]] = WeakKeyDictionary()


class BridgeAdapter(Adapter):
    token_hook = "embed.hook_in"
    packed_means_additive = False

    def __init__(self, model: Model) -> None:
        self._config = model.original_model.config
        causal = model.adapter.supports_causal_loss and not getattr(self._config, "is_encoder_decoder", False)
        if not causal or not hasattr(model, "unembed") or not hasattr(model, "blocks"):
            raise LensError(f"{model.cfg.model_name} ({self._config.model_type}) is not a causal language model")
        if has_faulty_attention(model):
            raise LensError(
                f"TransformerLens computes the attention of this {self._config.model_type} model wrongly; "
                "load it with lnf_lens.load_model, which mends that"
            )
        check_shared_weights(model)
        mend_batching(model)
        mend_generation(model)
        super().__init__(model)
        self.rope_threshold = rope_threshold(self._config)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (SOURCES[self.model], digest(self.fingerprints))

    def check_portable(self) -> None:
        super().check_portable()
        if self.model not in SOURCES:
            raise LensError("workers load the model by name, so give lnf_lens.load_model a name, or use one process")

    def provenance(self) -> dict[str, Any]:
        source = SOURCES.get(self.model)
        return {
            "revision": source.revision if source else getattr(self._config, "_commit_hash", None),
            "weight_processing": "compatibility mode" if self.model.compatibility_mode else "none",
        }

    @cached_property
    def _forward_parameters(self) -> set[str]:
        return set(inspect.signature(self.model.original_model.forward).parameters)

    def last_logits(
        self, tokens: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch pos"], count: int
    ) -> Float[Tensor, "batch count vocab"]:
        options: dict[str, Any] = {"logits_to_keep": count, "use_cache": False}
        if self.rope_threshold is not None:
            # The bridge would count padding on the right towards a row's length.
            options["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0).to(self.device)
        options = {name: value for name, value in options.items() if name in self._forward_parameters}
        try:
            return self.model(tokens.to(self.device), attention_mask=mask.to(self.device), **options)[:, -count:]
        finally:
            for block in self.model.blocks:
                _release_pattern(block)

    def saw_tokens(self, activation: Tensor, tokens: Int[Tensor, "batch pos"]) -> bool:
        return torch.equal(activation.cpu(), tokens)

    def examined[Found](self, examine: Callable[[Adapter], Found]) -> Found | None:
        """Once for each model, and again when its modules, precision or configuration change."""
        switches = {name: value for name, value in vars(self.model.cfg).items() if name.startswith("use_")}
        form = (
            self.dtype,
            self.model.compatibility_mode,
            switches,
            repr(vars(self._config)),
            list(map(id, self._modules)),
        )
        if _FINDINGS.get(self.model, (None,))[0] != form:
            _FINDINGS[self.model] = (form, {})
        findings = _FINDINGS[self.model][1]
        if examine not in findings:
            with (
                self._hooks_set_aside(),
                memory_for("a pass on a few tokens", "free some memory, or use a larger device"),
            ):
                if has_pytorch_hooks(self._modules):
                    return None
                findings[examine] = examine(self)
        return findings[examine]

    @contextmanager
    def _hooks_set_aside(self) -> Iterator[None]:
        attached = {point: point._forward_hooks for point in self._hook_points.values()}
        try:
            for point in attached:
                point._forward_hooks = OrderedDict()
            yield
        finally:
            for point, hooks in attached.items():
                point._forward_hooks = hooks

    @cached_property
    def _calls_or_reason(self) -> BlockCalls | str:
        found = self.examined(proved_calls)
        for block in self.model.blocks:
            _release_pattern(block)
        return found or "it has PyTorch hooks attached"

    def why_not_packed(self) -> str | None:
        found = self._calls_or_reason
        if isinstance(found, BlockCalls):
            return None
        return f"the fast sweep does not cover this {self._config.model_type} model: {found}"

    @property
    def _calls(self) -> BlockCalls:
        if isinstance(self._calls_or_reason, str):
            raise LensError(str(self.why_not_packed()))
        return self._calls_or_reason

    @property
    def logit_scale(self) -> float:
        return 1.0 if self.why_not_packed() else self._calls.logit_scale

    @cached_property
    def has_experts(self) -> bool:
        return any(
            isinstance(getattr(block, "mlp", None), MoEBridge) and not getattr(block.mlp, "_bound_dense", False)
            for block in self.model.blocks
        )

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos d_model"]:
        return self._calls.embed(self.model, tokens.to(self.device), positions.to(self.device))

    def window(self, layer: int) -> int | None:
        return sliding_window(self.model) if self._calls.blocks[layer].has_window else None

    def run_block(
        self,
        layer: int,
        resid: Float[Tensor, "batch query d_model"],
        key_positions: Int[Tensor, "batch key"],
        visible: Bool[Tensor, "batch query key"],
        extend: Extend,
    ) -> Float[Tensor, "batch query d_model"]:
        positions = key_positions[:, -resid.shape[1] :]
        try:
            return self._calls.run(self.model, layer, resid, positions, visible, extend)
        finally:
            _release_pattern(self.model.blocks[layer])

    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"]]:
        return self.model.unembed.W_U.T, self.model.unembed.b_U

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        projection = plain_layer(self.model.blocks[layer].attn.o.original_component)
        return _by_output(projection).T.unflatten(0, (self.n_heads, -1))

    def output_bias(self, layer: int) -> Float[Tensor, " d_model"] | None:
        return plain_layer(self.model.blocks[layer].attn.o.original_component).bias

    def input_weights(
        self, layer: int, name: str
    ) -> tuple[Float[Tensor, "head d_head d_model"], Float[Tensor, "head d_head"] | None]:
        projection = plain_layer(getattr(self.model.blocks[layer].attn, name).original_component)
        bias = projection.bias
        by_head = (-1, self.d_head)
        return _by_output(projection).unflatten(0, by_head), None if bias is None else bias.unflatten(0, by_head)

    @contextmanager
    def supplying(self, layer: int, inputs: dict[str, Tensor]) -> Iterator[None]:
        """Hooks would do, but the norm and the projections would still run."""
        block = self.model.blocks[layer]
        outputs = {getattr(block.attn, name): values.flatten(2) for name, values in inputs.items()}
        try:
            # A bridge's `setattr` would hand the method on to the module that it wraps.
            vars(block.ln1)["forward"] = lambda unread: unread
            for projection, values in outputs.items():
                vars(projection)["forward"] = lambda unread, values=values: values
            yield
        finally:
            for module in (block.ln1, *outputs):
                vars(module).pop("forward", None)

    def norms_follow(self, layer: int) -> bool:
        return bool(getattr(self.model.blocks[layer], "mlp_reads_resid_directly", False))

    def is_parallel(self, layer: int) -> bool:
        return f"blocks.{layer}.hook_resid_mid" not in self._hook_points

    def _projected(self, layer: int, name: str, normed: Float[Tensor, "batch pos d_model"]) -> Tensor:
        return getattr(self.model.blocks[layer].attn, name)(normed).unflatten(-1, (-1, self.d_head))

    def _combined(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        # Not through the bridge, where `hook_z` would fire a second time.
        return self.model.blocks[layer].attn.o.original_component(z.flatten(2))


def _by_output(module: Any) -> Float[Tensor, "output input"]:
    """GPT-2's `Conv1D` stores its weights the other way round."""
    return module.weight.T if type(module).__name__ == "Conv1D" else module.weight


def _release_pattern(block: Any) -> None:
    """The bridge holds on to each block's last attention pattern."""
    attention = getattr(block, "attn", None)
    if attention is not None and "_pattern" in vars(attention):
        attention._pattern = None


@lru_cache(maxsize=1)
def _on_worker(source: Source, fingerprint: str) -> BridgeAdapter:
    adapter = BridgeAdapter(load_source(source))
    if digest(adapter.fingerprints) != fingerprint:
        raise LensError(
            f"a worker loaded {source.name} and its settings or weights differ from yours; were they edited?"
        )
    return adapter
