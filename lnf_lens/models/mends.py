"""Where TransformerLens's bridge computes another model than Hugging Face's, and how we set it right.

The bridge rewrites attention in order to hook it. Each mend replaces one step of that on one model's own modules.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformer_lens.model_bridge.generalized_components import ALiBiJointQKVAttentionBridge

RotaryTables = tuple[Float[Tensor, "batch pos d_head"], ...]


class _Mended(partial):
    """A method that we have replaced. The replacement's first argument is the method as it was."""


def _replace(module: Any, method: str, replacement: Callable[..., Any]) -> None:
    if not _is_mended(module, method):
        # A bridge's `setattr` would hand the method on to the module that it wraps.
        vars(module)[method] = _Mended(replacement, getattr(module, method))


def _is_mended(module: Any, method: str) -> bool:
    return isinstance(getattr(module, method), _Mended)


def _attentions(bridge: Any) -> Iterator[Any]:
    return (block.attn for block in bridge.blocks if hasattr(block, "attn"))


def _attention_faults(bridge: Any) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each faulty attention module, with the method at fault and its replacement."""
    config = bridge.original_model.config
    if config.model_type in ("gpt2", "gpt_bigcode") and not config.scale_attn_weights:
        unscaled = partial(_unscaled, d_head=bridge.cfg.d_head)
        yield from ((attention, "_reconstruct_attention", unscaled) for attention in _attentions(bridge))
    if config.model_type in ("cohere", "cohere2"):
        yield from ((attention, "_apply_position_embedding_hooks", _in_halves) for attention in _attentions(bridge))


def has_faulty_attention(bridge: Any) -> bool:
    return any(not _is_mended(attention, method) for attention, method, _ in _attention_faults(bridge))


def mend_attention(bridge: Any) -> None:
    for attention, method, replacement in _attention_faults(bridge):
        _replace(attention, method, replacement)
        if replacement is _in_halves:
            attention.config.rotary_adjacent_pairs = True
    if bridge.original_model.config.model_type in ("opt", "gptj", "gpt_neo"):
        for attention in _attentions(bridge):
            _replace(attention, "forward", _hooked_at_softmax)


def _hooked_at_softmax(forward: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
    """The bridge leaves this attention to Hugging Face, and shows hooks the pattern only after it has been used."""
    attention = forward.__self__
    hidden = attention.hook_in(args[0] if args else options.pop("hidden_states"))
    mode = _HookSoftmax(attention)
    # The hooks on q, k, v and z run inside too, and a user's may take a softmax of its own.
    with _KeepFloat64(), mode, attention.v.register_forward_hook(mode.expect_softmax):
        output, *rest = attention.original_component(hidden, *args[1:], **options)
    return attention.hook_out(output), *rest


class _HookSoftmax(TorchFunctionMode):
    """Hooks the first softmax after the values are made."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self._attention, self._is_next = attention, False

    def expect_softmax(self, *_: Any) -> None:
        self._is_next = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.softmax or not self._is_next:
            return func(*args, **kwargs)
        self._is_next = False
        scores = self._attention.hook_attn_scores(args[0])
        return self._attention.hook_pattern(func(scores, *args[1:], **kwargs))


def _unscaled(attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *, d_head: int, **options: Any) -> Any:
    """The bridge divides the scores by √d_head even where the model does not."""
    return attend(q * d_head**0.5, k, v, **options)


def _in_halves(hooked: Callable[..., RotaryTables], tables: RotaryTables) -> RotaryTables:
    """Cohere rotates adjacent pairs, and lists its angles as a a b b. For that, the bridge wants a b a b."""
    return tuple(table[..., ::2].tile(2) for table in hooked(tables))


def mend_generation(bridge: Any) -> None:
    """The bridge's ALiBi attention, which MPT has, ignores the cache, so a new token would see only itself."""
    if any(isinstance(attention, ALiBiJointQKVAttentionBridge) for attention in _attentions(bridge)):
        _replace(bridge, "generate", _without_cache)
        _replace(bridge, "generate_stream", _without_cache)


def _without_cache(generate: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return generate(*args, **options | {"use_past_kv_cache": False})


def mend_batching(bridge: Any) -> None:
    """Make each row of a padded batch what it would be alone."""
    dtype = next(bridge.embed.parameters()).dtype
    for attention in _attentions(bridge):
        if dtype == torch.float64:
            _replace(attention, "forward", _in_float64)
        if dtype == torch.float16 and hasattr(attention, "_apply_reconstruct_attention_mask"):
            _replace(attention, "_apply_reconstruct_attention_mask", _finitely_masked)
    if rope_threshold(bridge.original_model.config) is not None:
        for module in bridge.original_model.modules():
            if "rope_type" in vars(module):
                _replace(module, "forward", _row_by_row)


def _finitely_masked(mask: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """A padding token sees no key. If all its scores overflow to −∞, its NaN reaches the real tokens as 0 × NaN."""
    scores = mask(*args, **options)
    return scores.clamp(min=torch.finfo(scores.dtype).min)


def _in_float64(attend: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Most models take the softmax in float32. There, float64's mask is −∞, and a padding token's pattern is NaN."""
    with _KeepFloat64():
        return attend(*args, **options)


class _KeepFloat64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.softmax and args[0].dtype == torch.float64:
            kwargs = {**kwargs, "dtype": torch.float64}
        return func(*args, **kwargs)


def rope_threshold(config: Any) -> int | None:
    """The length beyond which the model rotates all of a text's tokens by other angles, if it has one."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some models have a set of parameters for each type of layer.
    parameter_sets = [parameters, *(each for each in parameters.values() if isinstance(each, dict))]
    thresholds = []
    for each in parameter_sets:
        if each.get("rope_type") == "longrope":
            thresholds.append(each["original_max_position_embeddings"])
        elif each.get("rope_type") == "dynamic":
            thresholds.append(config.max_position_embeddings)
    return min(thresholds, default=None)


def _row_by_row(
    tables: Callable[..., RotaryTables], x: Tensor, position_ids: Int[Tensor, "batch pos"], *args: Any, **options: Any
) -> RotaryTables:
    """Hugging Face chooses the angles by the batch's longest row. We choose them by each row's own length."""
    lengths = position_ids.amax(1)
    parts, rows = [], []
    for length in lengths.unique():
        # Dynamic RoPE keeps the angles of the longest text so far, until it meets a short one.
        tables(x, torch.zeros_like(position_ids[:1, :1]), *args, **options)
        rows.append((lengths == length).nonzero()[:, 0])
        parts.append(tables(x, position_ids[rows[-1]], *args, **options))
    order = torch.cat(rows).argsort()
    return tuple(torch.cat(pieces)[order] for pieces in zip(*parts, strict=True))
