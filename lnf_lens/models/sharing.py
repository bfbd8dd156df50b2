"""A copy of a tree of modules that holds no weights of its own."""

import copy
from typing import Any

from torch.nn import Module, Parameter

from lnf_lens.models.narrow import Narrow


def sharing_copy(module: Module) -> Any:
    """Its modules, settings and flags are its own, and its tensors lie in the original's memory."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    for weight in module.parameters():
        # A quantised weight has a class of its own, with state that a new parameter would lack.
        plain = type(weight) in (Parameter, Narrow)
        shared[id(weight)] = Parameter(weight.detach(), weight.requires_grad) if plain else weight
    return copy.deepcopy(module, shared)
