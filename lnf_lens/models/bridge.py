"""All that is specific to `TransformerBridge`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from lnf_lens.digest import digest
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Extend, Model, additive_mask
from lnf_lens.models.linear import plain_layer
from lnf_lens.models.load import SOURCES, Source, load_source
from lnf_lens.models.mends import has_faulty_attention, mend_batching, rope_threshold

__all__ = ["BridgeAdapter", "TransformerBridge"]

# Hugging Face model types whose embeddings, masks and logits are known to be as `BridgeAdapter` builds them.
_PACKED_TYPES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "olmo2", "phi3")


class BridgeAdapter(Adapter):
    token_hook = "embed.hook_in"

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
        mend_batching(model)
        super().__init__(model)
        self.rope_threshold = rope_threshold(self._config)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (SOURCES[self.model], digest(self.fingerprints))

    def check_portable(self) -> None:
        super().check_portable()
        if self.model not in SOURCES:
            raise LensError("workers load the model by name, so give lnf_lens.load_model a name, or use one process")

    def _provenance(self) -> dict[str, Any]:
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

    def why_not_packed(self) -> str | None:
        kind = self._config.model_type
        return None if kind in _PACKED_TYPES else f"the fast sweep does not cover {kind} models"

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos d_model"]:
        resid = self.model.embed(tokens.to(self.device))
        if self._config.model_type == "gpt2":
            resid = resid + self.model.pos_embed(positions.to(self.device)).to(self.device)
        return resid

    def window(self, layer: int) -> int | None:
        if self._config.model_type in ("mistral", "phi3"):
            return self._config.sliding_window
        layer_types = getattr(self._config, "layer_types", None)
        return self._config.sliding_window if layer_types and layer_types[layer] == "sliding_attention" else None

    def run_block(
        self,
        layer: int,
        resid: Float[Tensor, "batch query d_model"],
        key_positions: Int[Tensor, "batch key"],
        visible: Bool[Tensor, "batch query key"],
        extend: Extend,
    ) -> Float[Tensor, "batch query d_model"]:
        kind, block = self._config.model_type, self.model.blocks[layer]
        arguments = {
            "attention_mask": additive_mask(visible, resid.dtype),
            "layer_past" if kind == "gpt_neox" else "past_key_values": _Cache(extend),
        }
        if kind != "gpt2":
            layer_type = [self._config.layer_types[layer]] if kind == "gemma3_text" else []
            tables = self.model.rotary_emb(resid, key_positions[:, -resid.shape[1] :], *layer_type)
            arguments["position_embeddings"] = tuple(table.to(resid.device) for table in tables)
        try:
            output = block(resid, **arguments)
        finally:
            _release_pattern(block)
        return output[0] if isinstance(output, tuple) else output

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


class _Cache:
    """The one method of a Hugging Face cache that the bridge's attention calls."""

    def __init__(self, extend: Extend) -> None:
        self._extend = extend

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return self._extend(keys, values)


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
