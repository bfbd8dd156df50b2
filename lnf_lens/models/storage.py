"""Which dtype a model's matrices are stored in, and how they come to be so. Vectors are small, and always wide."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import Module, Parameter

from lnf_lens.choices import DTYPES
from lnf_lens.errors import LensError
from lnf_lens.models.narrow import Narrow, as_stored

_IN_SAFETENSORS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# The rest is for batches, and for the program itself.
_SHARE_FOR_WEIGHTS = 0.7
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def name_of(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_storage(storage: torch.dtype, dtype: torch.dtype) -> None:
    if storage != dtype and storage.itemsize >= dtype.itemsize:
        raise LensError(f"storage {name_of(storage)} is no narrower than dtype {name_of(dtype)}; leave storage out")


def check_no_needless_rounding(found: set[torch.dtype], storage: torch.dtype, dtype: torch.dtype) -> None:
    """`found` are the dtypes of the model's matrices. Neither float16 nor bfloat16 holds all the other's values."""
    if storage == dtype or storage in found:
        return
    for own in found:
        if own.itemsize == storage.itemsize:
            raise LensError(
                f"its weights are {name_of(own)}, which storage {name_of(storage)} would round and not shrink; "
                f"use storage {name_of(own)}"
            )


def needs_eager_experts(storage: torch.dtype, dtype: torch.dtype) -> bool:
    """Grouped products would widen all of a layer's experts at once, and have no float64 kernel."""
    return storage != dtype or dtype == torch.float64


def choose_storage(files: list[str], dtype: torch.dtype, device_map: Any, asked: torch.dtype | None) -> torch.dtype:
    """By default, the checkpoint's own dtype if that is narrower and a copy in `dtype` would not fit."""
    count, found = _matrices_in(files)
    if asked is not None:
        check_no_needless_rounding(found, asked, dtype)
        return asked
    if len(found) != 1 or (own := found.pop()).itemsize >= dtype.itemsize:
        return dtype
    return dtype if count * dtype.itemsize <= _SHARE_FOR_WEIGHTS * _memory(device_map) else own


def _matrices_in(files: list[str]) -> tuple[int, set[torch.dtype]]:
    """How many values they have, and in which dtypes."""
    count, found = 0, set()
    for file in files:
        with safe_open(file, "pt") as opened:
            for tensor in map(opened.get_slice, opened.keys()):
                # Tensors with four axes are stored attention masks.
                if len(tensor.get_shape()) in (2, 3) and tensor.get_dtype() in _IN_SAFETENSORS:
                    count += prod(tensor.get_shape())
                    found.add(_IN_SAFETENSORS[tensor.get_dtype()])
    return count, found


def _memory(device_map: Any) -> int:
    """All of it, not what is free, so that a resumed run makes the same choice."""
    if device_map == "auto":
        gpus = list(range(torch.cuda.device_count()))
    else:
        gpus = [device for device in device_map.values() if device.type == "cuda"]
    if gpus:
        return sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


@contextmanager
def reading_matrices_as(storage: torch.dtype, dtype: torch.dtype) -> Iterator[None]:
    """Transformers builds an empty model, and reads each weight in the dtype of its empty place.

    To load the whole model in `storage` would round its constants too, such as Gemma's embedding scale.
    """

    def narrow_place(module: Module, name: str, weight: Parameter) -> Any:
        if storage != dtype and weight.is_meta and weight.ndim >= 2 and weight.dtype == dtype:
            return Parameter(weight.to(storage), weight.requires_grad)
        return None

    with torch.nn.modules.module.register_module_parameter_registration_hook(narrow_place):
        yield


def set_dtypes(model: Module, storage: torch.dtype, dtype: torch.dtype, keep_wider: bool = False) -> None:
    """Make the model compute in `dtype`. A matrix that is in `storage` already is not copied.

    With `keep_wider`, no matrix is rounded to `storage`: a half-precision model's LoRA is often in float32.
    """

    def converted(weight: Tensor) -> Tensor:
        if weight.ndim < 2 or storage == dtype or (keep_wider and weight.dtype != storage):
            return weight.to(dtype)
        return Narrow(as_stored(weight).to(storage), dtype)

    _replace_weights(model, converted)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name_of(buffer.dtype) in DTYPES and buffer.dtype.itemsize < min(dtype.itemsize, 4):
                setattr(module, name, buffer.to(dtype))


def _replace_weights(model: Module, change: Callable[[Tensor], Tensor]) -> None:
    """Tied weights stay tied."""
    weights = [weight for weight in model.parameters() if name_of(weight.dtype) in DTYPES]
    changed = {id(weight): Parameter(change(weight.detach()), weight.requires_grad) for weight in weights}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(weight) in changed:
                setattr(module, name, changed[id(weight)])


def freeze_narrow_weights(bridge: Any) -> None:
    """Their gradients would be a wide copy of the model. The embedding's stays, so that every activation has one."""
    embedding = next(bridge.embed.parameters())
    for weight in [*bridge.parameters(), *bridge.original_model.parameters()]:
        if isinstance(weight, Narrow) and weight is not embedding:
            weight.requires_grad_(False)
