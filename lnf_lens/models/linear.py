"""The one matrix and bias that a projection amounts to. On a LoRA or quantised layer, `.weight` is not that matrix."""

from typing import Any

import torch
from torch.nn import Module, Parameter

from lnf_lens.errors import LensError
from lnf_lens.models.narrow import Narrow, widened
from lnf_lens.models.sharing import sharing_copy

# Hugging Face's own, such as Conv1D and FalconLinear, and not those of its quantisers.
_PLAIN_HOMES = ("torch.nn.modules.", "transformers.pytorch_utils", "transformers.models.")
_PLAIN_TENSORS = (Parameter, torch.Tensor, Narrow)


def is_lora(module: Module) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora") and hasattr(module, "base_layer")


def is_plain_tensor(weight: Any) -> bool:
    return type(weight) in _PLAIN_TENSORS


def is_plain(module: Any) -> bool:
    """Whether `.weight` and `.bias` are all there is to this layer."""
    weight = getattr(module, "weight", None)
    ordinary = is_plain_tensor(weight) and module.weight.dtype.itemsize > 1
    return ordinary and type(module).__module__.startswith(_PLAIN_HOMES)


def plain_layer(module: Any) -> Any:
    """The layer itself, or for a LoRA layer a merged copy. Any other kind is refused."""
    if is_plain(module):
        return module
    if is_lora(module) and is_plain(module.base_layer):
        return _merged(module)
    kind = type(getattr(module, "base_layer", module)).__name__
    raise LensError(
        f"this needs the matrix of a {kind} layer, which is quantised or not a plain one; "
        "load the model unquantised, with any adapter merged by merge_and_unload()"
    )


@torch.no_grad()
def _merged(lora: Any) -> Module:
    if lora.merged:
        return lora.base_layer
    copy = sharing_copy(lora)
    base = copy.base_layer
    # PEFT merges in place.
    for name, weight in list(base.named_parameters(recurse=False)):
        setattr(base, name, Parameter(widened(weight).clone(), requires_grad=False))
    copy.merge()
    return base
