"""Notices when the weights that a bridge shares with the user's own model have changed.

The bridge has copies of some, so it would then be neither the old model nor the new one. After PEFT's
`merge_and_unload()`, which changes the shared weights in place, it would apply the LoRA twice.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lnf_lens.errors import LensError
from lnf_lens.models.narrow import as_stored

_SAMPLED_VALUES = 256


class _Look(NamedTuple):
    """PyTorch's count of a tensor's changes would not do. It misses a merge, and some LoRAs raise it on every pass."""

    address: int
    sample: bytes

    @classmethod
    def at(cls, weight: Tensor) -> "_Look":
        # An odd step doesn't stay in one column.
        step = weight.numel() // _SAMPLED_VALUES | 1
        sample = weight.detach().flatten()[::step].cpu().clone(memory_format=torch.contiguous_format)
        return cls(weight.data_ptr(), sample.view(torch.uint8).numpy().tobytes())


# For each bridge, how its shared weights looked when it was made, by name.
_AT_LOADING: WeakKeyDictionary[Any, dict[str, _Look]] = WeakKeyDictionary()


def note_shared_weights(bridge: Any, users: Module) -> None:
    addresses = {weight.data_ptr() for _, weight in _ordinary_weights(users)}
    _AT_LOADING[bridge] = {
        name: _Look.at(weight)
        for name, weight in _ordinary_weights(bridge.original_model)
        if weight.data_ptr() in addresses
    }


def check_shared_weights(bridge: Any) -> None:
    if bridge not in _AT_LOADING:
        return
    for name, weight in _ordinary_weights(bridge.original_model):
        before = _AT_LOADING[bridge].get(name)
        is_still_shared = before is not None and before.address == weight.data_ptr()
        if is_still_shared and _Look.at(weight) != before:
            raise LensError(
                "this model shares its weights with your own, and they have changed since load_model, "
                "as by training or merge_and_unload(); call load_model again"
            )


def _ordinary_weights(model: Module) -> Iterator[tuple[str, Tensor]]:
    """As they lie in memory. Quantised weights have classes of their own, and are not changed in place."""
    for name, weight in model.named_parameters():
        if type(as_stored(weight)) in (Tensor, Parameter):
            yield name, as_stored(weight)
