"""All that is specific to `HookedTransformer`."""

import warnings
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.components.transformer_block import POST_NORM_ARCHITECTURES

from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Extend, additive_mask
from lnf_lens.models.devices import pick_device

__all__ = ["HookedAdapter", "HookedTransformer", "build_hooked"]


def build_hooked(config: dict[str, Any], state: dict[str, Tensor]) -> HookedTransformer:
    """A model with these weights, and zero biases where `state` gives none."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated", DeprecationWarning)
        model = HookedTransformer(HookedTransformerConfig(**{**config, "init_weights": False, "device": "cpu"}))
    model.load_state_dict(state, strict=False)
    return model


class HookedAdapter(Adapter):
    token_hook = "hook_embed"

    def __init__(self, model: HookedTransformer) -> None:
        super().__init__(model)
        if model.cfg.ungroup_grouped_query_attention:
            self.group_size = 1

    def __reduce__(self) -> tuple[Any, ...]:
        config = {**self.model.cfg.to_dict(), "tokenizer_name": None, "n_devices": 1}
        state = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        return _on_worker, (config, state, self.fingerprints, self.device.type)

    def provenance(self) -> dict[str, Any]:
        folded = str(self.model.cfg.normalization_type).endswith("Pre")
        return {"weight_processing": "layer norms folded" if folded else "as given; layer norms not folded"}

    def last_logits(
        self, tokens: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch pos"], count: int
    ) -> Float[Tensor, "batch count vocab"]:
        return self.model(tokens.to(self.device), attention_mask=mask.to(self.device))[:, -count:]

    def saw_tokens(self, activation: Tensor, tokens: Int[Tensor, "batch pos"]) -> bool:
        return torch.allclose(activation, self.model.embed(tokens.to(self.device)))

    def why_not_packed(self) -> str | None:
        cfg = self.model.cfg
        if cfg.positional_embedding_type not in ("standard", "rotary"):
            return f"the fast sweep does not cover {cfg.positional_embedding_type} positions"
        if cfg.attention_dir != "causal":
            return "the fast sweep needs causal attention"
        return None

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos d_model"]:
        resid = self.model.embed(tokens.to(self.device))
        if self.model.cfg.positional_embedding_type == "standard":
            resid = resid + self.model.pos_embed.W_pos[positions.to(self.device)]
        return resid

    def window(self, layer: int) -> int | None:
        return self.model.cfg.window_size if self.model.blocks[layer].attn.attn_type == "local" else None

    def run_block(
        self,
        layer: int,
        resid: Float[Tensor, "batch query d_model"],
        key_positions: Int[Tensor, "batch key"],
        visible: Bool[Tensor, "batch query key"],
        extend: Extend,
    ) -> Float[Tensor, "batch query d_model"]:
        # The block takes no 4-D mask, so its own mask is switched off and ours is added to the scores. It then reads
        # `attention_mask` only for rotary positions, as its running sum: we pass the steps between ours.
        block, mask = self.model.blocks[layer], additive_mask(visible, resid.dtype)
        steps = key_positions.diff(prepend=torch.full_like(key_positions[:, :1], -1))
        entry = _CacheEntry(extend, visible.shape[2] - visible.shape[1])
        direction = block.attn.cfg.attention_dir
        try:
            block.attn.cfg.attention_dir = "bidirectional"
            with self.hooked([(f"blocks.{layer}.attn.hook_attn_scores", lambda scores, hook: scores + mask)]):
                return block(resid, past_kv_cache_entry=entry, attention_mask=steps)
        finally:
            block.attn.cfg.attention_dir = direction

    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"]]:
        return self.model.unembed.W_U.T, self.model.unembed.b_U

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.model.blocks[layer].attn.W_O

    def output_bias(self, layer: int) -> Float[Tensor, " d_model"] | None:
        return self.model.blocks[layer].attn.b_O

    def input_weights(
        self, layer: int, name: str
    ) -> tuple[Float[Tensor, "head d_head d_model"], Float[Tensor, "head d_head"] | None]:
        attention = self.model.blocks[layer].attn
        if name == "q":
            return attention.W_Q.mT, attention.b_Q
        # Under grouped-query attention, W_K and W_V are copies for every head. The originals have an underscore.
        if name == "k":
            return (attention._W_K.mT, attention._b_K) if self.group_size > 1 else (attention.W_K.mT, attention.b_K)
        return (attention._W_V.mT, attention._b_V) if self.group_size > 1 else (attention.W_V.mT, attention.b_V)

    def norms_follow(self, layer: int) -> bool:
        return self.model.cfg.original_architecture in POST_NORM_ARCHITECTURES

    def is_parallel(self, layer: int) -> bool:
        return bool(self.model.cfg.parallel_attn_mlp)

    def _projected(self, layer: int, name: str, normed: Float[Tensor, "batch pos d_model"]) -> Tensor:
        weight, bias = self.input_weights(layer, name)
        assert bias is not None
        return torch.einsum("bpm,hdm->bphd", normed, weight) + bias

    def _combined(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        attention = self.model.blocks[layer].attn
        return z.flatten(2) @ attention.W_O.flatten(0, 1) + attention.b_O


class _CacheEntry:
    """What attention uses of a TransformerLens cache entry, whose axes are [batch, pos, head, d_head]."""

    def __init__(self, extend: Extend, past: int) -> None:
        self._extend, self.past_keys = extend, torch.empty(0, past)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._extend(keys.transpose(1, 2), values.transpose(1, 2))
        return keys.transpose(1, 2), values.transpose(1, 2)


def _on_worker(
    config: dict[str, Any], state: dict[str, Tensor], fingerprints: dict[str, str], device_type: str
) -> HookedAdapter:
    """The model goes to the worker's own device of the kind that it came from, if the worker has one."""
    model = build_hooked(config, state)
    if torch.get_device_module(device_type).is_available():
        # By name: given a `torch.device`, TransformerLens forgets its number, and sends tokens to the first GPU.
        model.to(str(pick_device(device_type)), print_details=False)
    adapter = HookedAdapter(model)
    if adapter.fingerprints != fingerprints:
        raise LensError("a worker rebuilt this model from its configuration and got another; was a module edited?")
    return adapter
