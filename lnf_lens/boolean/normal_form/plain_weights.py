"""A one-layer model's weights from plain tensors or arrays, checked against each other."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lnf_lens import limits
from lnf_lens.boolean.normal_form.terms import Weights
from lnf_lens.errors import LensError, check_range

# In the order of `LNF.from_weights`. An axis that is named twice must have one length.
_AXES: dict[str, tuple[str, ...]] = {
    "token_embeddings": ("3", "d_model"),
    "position_embeddings": ("bits + 1", "d_model"),
    "W_Q": ("head", "d_model", "d_key"),
    "W_K": ("head", "d_model", "d_key"),
    "W_V": ("head", "d_model", "d_value"),
    "W_O": ("head", "d_value", "d_model"),
    "readout": ("d_model",),
    "threshold": (),
    "scale": (),
}


def plain_weights(*given: Any) -> Weights:
    """One run's weights in float64, with the score as the second of two logits."""
    tensors = {name: _as_tensor(name, values) for name, values in zip(_AXES, given, strict=True)}
    _check_shapes(tensors)
    readout, threshold = tensors["readout"], tensors["threshold"]
    return Weights(
        W_E=tensors["token_embeddings"][None],
        W_pos=tensors["position_embeddings"][None],
        W_Q=tensors["W_Q"][None] * tensors["scale"],
        W_K=tensors["W_K"][None],
        W_V=tensors["W_V"][None],
        W_O=tensors["W_O"][None],
        W_U=torch.stack([torch.zeros_like(readout), readout], dim=1)[None],
        b_U=torch.stack([torch.zeros_like(threshold), -threshold])[None],
    )


def _as_tensor(name: str, values: Any) -> Tensor:
    try:
        if isinstance(values, Tensor):
            tensor = values.detach().to("cpu", torch.float64, copy=True)
        else:
            tensor = torch.from_numpy(np.array(values, dtype=float))
    except (ValueError, TypeError, RuntimeError) as error:
        raise LensError(f"{name} must be one tensor or array of numbers: {error}") from error
    # A linear layer with one output holds its weights and its bias with an axis for that output.
    has_output_axis = len(_AXES[name]) < 2 and tensor.ndim == len(_AXES[name]) + 1 and len(tensor) == 1
    return tensor[0] if has_output_axis else tensor


def _check_shapes(tensors: dict[str, Tensor]) -> None:
    lengths = {"3": 3}
    for name, axes in _AXES.items():
        shape = list(tensors[name].shape)
        expected = [lengths.setdefault(axis, length) for axis, length in zip(axes, shape, strict=False)]
        if len(shape) != len(axes) or shape != expected:
            known = [f"{axis} = {lengths[axis]}" for axis in axes if axis in lengths and axis != "3"]
            where = f", where {' and '.join(known)}" if known and len(shape) == len(axes) else ""
            raise LensError(f"{name} must have the shape [{', '.join(axes)}]{where}, not {shape}")
    check_range("the count of bits, one less than that of the positions,", lengths["bits + 1"] - 1, 1, limits.BITS)
