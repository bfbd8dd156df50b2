"""Weights that are stored in a narrow dtype, and take part in arithmetic as a wide one.

A `Narrow` says that it is float32, say, while it holds bfloat16. So all code that asks a weight for its dtype, in
Hugging Face, in the bridge or here, computes in float32. Its values are widened inside each operation and then dropped.
Autograd saves the `Narrow` itself, so a backward pass widens them again.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

from lnf_lens.errors import LensError

aten = torch.ops.aten

# How many weights a product widens at once. On a processor, the allocator reuses blocks of this size without paging.
_CPU_BLOCK = 2**22
_GPU_BLOCK = 2**26
# These pick out stored values and compute nothing.
_COPIES = (aten.clone.default, aten.index.Tensor, aten.index_select.default)
_LEAST_NARROW_COPY = 2**16
_READ_ONLY = (
    "weights in narrow storage, and large copies of them, can't be changed in place; "
    "work on `1 * weight`, an ordinary tensor, or load with storage equal to dtype"
)


class Narrow(Tensor):
    """`stored`, as a read-only tensor of the wider `dtype`. Views and large copies of it stay narrow."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, stored: Tensor, dtype: torch.dtype) -> "Narrow":
        # Even in inference mode, a view of an ordinary tensor has to be an ordinary tensor.
        with torch.inference_mode(stored.is_inference()):
            narrow: Any = Tensor._make_wrapper_subclass(
                cls, stored.shape, stored.stride(), stored.storage_offset(), dtype=dtype, device=stored.device
            )
        narrow.stored = stored
        return narrow

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        # PyTorch would accept the values, and `stored` would stay as it is.
        raise LensError(_READ_ONLY)

    def widened(self) -> Tensor:
        return self.stored.to(self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        return self.widened().numpy(force=force)

    def tolist(self) -> Any:
        return self.stored.tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # PyTorch's own goes through `clone`, which widens a small weight.
        twin = Narrow(copy.deepcopy(self.stored, memo), self.dtype)
        return Parameter(twin, self.requires_grad) if isinstance(self, Parameter) else twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Narrow({self.stored!r}, {self.dtype})"

    # With these two, `Module.to` replaces the whole weight, and not only its outside.
    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["stored"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, size: Any, stride: Any) -> "Narrow":
        return Narrow(inner["stored"], dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(func, args, kwargs or {})


def as_stored(tensor: Tensor) -> Tensor:
    """What lies in memory."""
    return tensor.stored if isinstance(tensor, Narrow) else tensor


def widened(tensor: Tensor) -> Tensor:
    return tensor.widened() if isinstance(tensor, Narrow) else tensor


def linear_by_blocks(
    linear: Callable[..., Tensor], x: Float[Tensor, "*row input"], weight: Narrow, bias: Tensor | None = None
) -> Float[Tensor, "*row output"]:
    """`linear(x, weight, bias)`, with only a block of the weight's rows wide at any time."""
    outputs, inputs = weight.shape
    step = max(1, (_CPU_BLOCK if weight.is_cpu else _GPU_BLOCK) // max(inputs, 1))
    if outputs <= step:
        return linear(x, weight.widened(), bias)
    x = x.contiguous()
    result = x.new_empty(*x.shape[:-1], outputs)
    for start in range(0, outputs, step):
        block = slice(start, start + step)
        result[..., block] = linear(x, weight.stored[block].to(weight.dtype), None if bias is None else bias[block])
    return result


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of PyTorch's operations, some of whose arguments are narrow."""
    _refuse_writing(func, args, kwargs)
    # In inference mode, operations such as `linear` arrive whole.
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return func.decompose(*args, **kwargs)
    if isinstance(args[0], Narrow) and (picked := _without_arithmetic(func, args[0], args[1:], kwargs)) is not None:
        return picked
    if not kwargs and (product := _product(func, args)) is not None:
        return product
    args, kwargs = tree_map_only(Narrow, Narrow.widened, (args, kwargs))
    return func(*args, **kwargs)


def _refuse_writing(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """The change would go to a widened copy, and be lost."""
    if not func._schema.is_mutable:
        return
    for place, argument in enumerate(func._schema.arguments):
        value = args[place] if place < len(args) else kwargs.get(argument.name)
        tensors = value if isinstance(value, list | tuple) else [value]
        written = argument.alias_info is not None and argument.alias_info.is_write
        if written and any(isinstance(tensor, Narrow) for tensor in tensors):
            raise LensError(_READ_ONLY)


def _without_arithmetic(func: Any, weight: Narrow, others: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operation that only moves or picks values, or None for any other."""
    if func is aten.view.dtype:
        return None
    if func.is_view or func is aten._unsafe_view.default:
        views = func(weight.stored, *others, **kwargs)
        return tree_map_only(Tensor, lambda view: Narrow(view, weight.dtype), views)
    if func is aten.embedding.default:
        return func(weight.stored, *others, **kwargs).to(weight.dtype)
    if func in _COPIES:
        values = func(weight.stored, *others, **kwargs)
        return Narrow(values, weight.dtype) if values.numel() >= _LEAST_NARROW_COPY else values.to(weight.dtype)
    if func is aten._to_copy.default:
        dtype = kwargs.get("dtype") or weight.dtype
        moved = func(weight.stored, **kwargs | {"dtype": weight.stored.dtype})
        still_wider = dtype.is_floating_point and dtype.itemsize > moved.dtype.itemsize
        return Narrow(moved, dtype) if still_wider else moved.to(dtype)
    return None


def _product(func: Any, args: Any) -> Tensor | None:
    """The result of activations times one narrow matrix, or None for any other operation."""
    linear = torch.nn.functional.linear
    if func is aten.mm.default and isinstance(args[1], Narrow):
        return linear_by_blocks(linear, widened(args[0]), _transposed(args[1].stored, args[1].dtype))
    if func is aten.addmm.default and isinstance(args[2], Narrow) and args[0].shape == args[2].shape[1:]:
        bias, x, weight = args
        return linear_by_blocks(linear, widened(x), _transposed(weight.stored, weight.dtype), widened(bias))
    # For a strided input, `matmul` repeats the matrix along the batch as a view, which widening would write out.
    if func is aten.bmm.default and isinstance(args[1], Narrow) and args[1].stride(0) == 0:
        x, repeated = args
        return linear_by_blocks(linear, widened(x).contiguous(), _transposed(repeated.stored[0], repeated.dtype))
    return None


def _transposed(stored: Tensor, dtype: torch.dtype) -> Narrow:
    return Narrow(stored.T, dtype)
