"""How a Hugging Face model calls its blocks, learnt by watching one short forward pass.

With that, we can call a block ourselves, on any tokens and under any mask. `block_proof.py` checks the result.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedConfig

from lnf_lens.models.adapter import Adapter, Extend, additive_mask

_TOKENS = 8
# A real window is longer than the watched text. It is narrowed to this, so that the masks show which layers have it.
NARROW_WINDOW = 3
# Settings that limit what a token sees in other ways, which no short text would reveal.
_OTHER_LIMIT = re.compile(r"(?!.*sliding_window|max_window_layers).*(window|attention_chunk|index_topk)")
_CACHE_NAMES = ("past_key_values", "layer_past")


class CannotPack(Exception):
    """The blocks can't be called one by one. The message says why."""


class Seen(NamedTuple):
    """One call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass(frozen=True)
class Watched:
    """An ordinary forward pass on one text, with any sliding window narrowed."""

    tokens: Int[Tensor, "1 pos"]
    blocks: list[Seen]
    # The calls of "embed", "pos_embed", "rotary_emb" and "unembed".
    others: dict[str, list[Seen]]
    logits: Float[Tensor, "1 pos vocab"]


class _Slot(Enum):
    STREAM = auto()
    POSITIONS = auto()


@dataclass(frozen=True)
class _PositionCall:
    """A call that encodes positions, with slots for the arguments that depend on the text."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, seen: Seen, length: int) -> "_PositionCall":
        def slotted(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.ndim == 3:
                return _Slot.STREAM
            return _Slot.POSITIONS if _are_positions(value, length) else value

        return cls(tuple(map(slotted, seen.args)), {name: slotted(value) for name, value in seen.kwargs.items()})

    def __call__(self, module: Any, resid: Tensor, positions: Tensor) -> Any:
        def filled(value: Any) -> Any:
            return resid if value is _Slot.STREAM else positions if value is _Slot.POSITIONS else value

        return module(*map(filled, self.args), **{name: filled(value) for name, value in self.kwargs.items()})


@dataclass(frozen=True)
class _BlockCall:
    constants: dict[str, Any]
    cache_name: str
    takes_positions: bool
    rotary: _PositionCall | None
    has_window: bool


@dataclass(frozen=True)
class BlockCalls:
    """It holds no module, so remembering it keeps no model alive."""

    embedding_scale: float
    position_embedding: _PositionCall | None
    blocks: list[_BlockCall]
    logit_scale: float

    def embed(
        self, model: Any, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos d_model"]:
        resid = model.embed(tokens)
        if self.embedding_scale != 1:
            resid = resid * self.embedding_scale
        if self.position_embedding:
            resid = resid + self.position_embedding(model.pos_embed, resid, positions).to(resid.device)
        return resid

    def run(
        self,
        model: Any,
        layer: int,
        resid: Float[Tensor, "batch query d_model"],
        positions: Int[Tensor, "batch query"],
        visible: Bool[Tensor, "batch query key"],
        extend: Extend,
    ) -> Float[Tensor, "batch query d_model"]:
        call = self.blocks[layer]
        arguments = {"attention_mask": additive_mask(visible, resid.dtype), call.cache_name: _Cache(extend)}
        if call.takes_positions:
            arguments["position_ids"] = positions
        if call.rotary:
            tables = call.rotary(model.rotary_emb, resid, positions)
            arguments["position_embeddings"] = tuple(table.to(resid.device) for table in tables)
        return stream_of(model.blocks[layer](resid, **call.constants, **arguments))


class _Cache:
    """The one method of a Hugging Face cache that attention calls."""

    def __init__(self, extend: Extend) -> None:
        self._extend = extend

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return self._extend(keys, values)


def stream_of(output: Any) -> Tensor:
    """Some blocks return the stream alone, and some put it first."""
    return output[0] if isinstance(output, tuple | list) else output


def sliding_window(model: Any) -> int | None:
    return getattr(model.original_model.config.get_text_config(), "sliding_window", None)


def sees(positions: Int[Tensor, "batch pos"], window: int | None) -> Bool[Tensor, "batch pos pos"]:
    """Which tokens each token of a causal model attends to."""
    distance = positions[:, :, None] - positions[:, None, :]
    return (distance >= 0) & (distance < (window or torch.inf))


def watch(adapter: Adapter) -> Watched:
    model = adapter.model
    for name, value in vars(model.original_model.config.get_text_config()).items():
        if value and _OTHER_LIMIT.match(name):
            raise CannotPack(f"its {name} limits attention in a way of its own")
    length = min(_TOKENS, adapter.n_ctx)
    # Spread over the vocabulary, and clear of its ends, where the special tokens are.
    tokens = torch.arange(1, length + 1)[None] * adapter.d_vocab // (length + 2)
    names = [name for name in ("embed", "pos_embed", "rotary_emb", "unembed") if hasattr(model, name)]
    modules = {name: getattr(model, name).original_component for name in names} | dict(enumerate(model.blocks))
    calls: dict[Any, list[Seen]] = defaultdict(list)

    def record(key: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls[key].append(Seen(args, kwargs, output))

    with ExitStack() as stack:
        stack.enter_context(_narrowed(model))
        for key, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(record, key), with_kwargs=True))
        logits = adapter.last_logits(tokens, torch.ones_like(tokens), length)
    if any(len(calls[layer]) != 1 for layer in range(adapter.n_layers)):
        raise CannotPack("it does not run each block once")
    blocks = [calls[layer][0] for layer in range(adapter.n_layers)]
    return Watched(tokens.to(adapter.device), blocks, {name: calls[name] for name in names}, logits)


@contextmanager
def _narrowed(model: Any) -> Iterator[None]:
    window = sliding_window(model)
    held = [vars(module).get("config") for module in model.original_model.modules()]
    configs = [each.get_text_config() for each in held if isinstance(each, PreTrainedConfig)]
    with_window = [each for each in configs if window and getattr(each, "sliding_window", None) == window]
    try:
        for config in with_window:
            config.sliding_window = NARROW_WINDOW
        yield
    finally:
        for config in with_window:
            config.sliding_window = window


def learn(adapter: Adapter, watched: Watched) -> BlockCalls:
    length, others = watched.tokens.shape[1], watched.others
    blocks = [_block_call(adapter.model, layer, watched) for layer in range(adapter.n_layers)]
    embedded, position_embedding = watched.blocks[0].args[0], None
    if others.get("pos_embed"):
        position_embedding = _PositionCall.of(others["pos_embed"][0], length)
    embedding_scale = 1.0 if position_embedding else _factor(adapter.model.embed(watched.tokens), embedded)
    logit_scale = 1.0 if adapter.soft_cap else _factor(others["unembed"][0].output, watched.logits)
    return BlockCalls(embedding_scale, position_embedding, blocks, logit_scale)


def _factor(before: Tensor, after: Tensor) -> float:
    """The multiple of `before` that is nearest to `after`."""
    before, after = before.cpu().double(), after.cpu().double()
    return float((before * after).sum() / (before * before).sum())


def _block_call(model: Any, layer: int, watched: Watched) -> _BlockCall:
    seen, length = watched.blocks[layer], watched.tokens.shape[1]
    _self, _stream, *names = inspect.signature(type(model.blocks[layer].original_component).forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in names), None)
    if cache_name is None:
        raise CannotPack("its blocks take no cache of keys and values")
    arguments = dict(zip(names, seen.args[1:], strict=False)) | seen.kwargs
    arguments.pop(cache_name, None)
    has_window = _has_window(model, layer, arguments.pop("attention_mask", None), length)

    takes_positions = _are_positions(arguments.get("position_ids"), length)
    if takes_positions:
        del arguments["position_ids"]
    rotary, tables = None, arguments.get("position_embeddings")
    for made in watched.others.get("rotary_emb", []):
        if isinstance(tables, tuple) and tables[0] is made.output[0]:
            rotary = _PositionCall.of(made, length)
            del arguments["position_embeddings"]
    for name, value in arguments.items():
        if not isinstance(value, bool | int | float | str | None):
            raise CannotPack(f"its blocks also take {name}")
    return _BlockCall(arguments, cache_name, takes_positions, rotary, has_window)


def _are_positions(value: Any, length: int) -> bool:
    return isinstance(value, Tensor) and value.flatten().tolist() == list(range(length))


def _has_window(model: Any, layer: int, mask: Tensor | None, length: int) -> bool:
    positions = torch.arange(length)[None]
    causal = visible = sees(positions, None)
    if mask is not None:
        visible = (mask if mask.dtype == torch.bool else mask == 0)[:, 0].cpu()
    if torch.equal(visible, sees(positions, NARROW_WINDOW)) and sliding_window(model):
        return True
    if not torch.equal(visible, causal):
        raise CannotPack("its mask is neither causal nor a sliding window")
    layer_types = getattr(model.original_model.config.get_text_config(), "layer_types", None)
    if layer_types and layer_types[layer] == "sliding_attention" and sliding_window(model):
        raise CannotPack("its sliding window does not show in its masks")
    return False
