"""Two pretend GPUs, "gpu:0" and "gpu:1", for a machine that has none.

Their tensors hold real numbers, which the CPU computes. They refuse what CUDA refuses, an operation on tensors of two
devices, and what Apple's MPS lacks. They count copies from the host, and say nothing of speed or of real kernels.

PyTorch registers a backend for the life of a process, so use them in a process of their own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lnf_lens.errors import LensError

GPU = "gpu"
_CPU = torch.device("cpu")
_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class OnGpu(Tensor):
    """A tensor that names a GPU as its device, and keeps its numbers in `held`, on the CPU."""

    held: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, held: Tensor, device: torch.device) -> "OnGpu":
        tensor = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{operation} met a pretend GPU's tensor outside `pretend_gpus`")

    def tolist(self) -> Any:
        return self.held.tolist()

    def data_ptr(self) -> int:
        return self.held.data_ptr()


def _tensors_in(arguments: list[Any]) -> list[Tensor]:
    """PyTorch's own walk of nested arguments takes longer than a tiny model's operations do."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, list):
            tensors += _tensors_in(argument)
        elif isinstance(argument, Tensor):
            tensors.append(argument)
    return tensors


def _held(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return [_held(each) for each in argument]
    return argument.held if type(argument) is OnGpu else argument


class PretendGpus(TorchDispatchMode):
    """Runs every operation. `copies` counts those from the host."""

    def __init__(self) -> None:
        super().__init__()
        self.copies = 0
        self.has_float64 = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and keeping the compiler out would slow every operation."""
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors_in([*args, *kwargs.values()])
        asked = kwargs.get("device") or _CPU
        if asked == _CPU and OnGpu not in map(type, tensors):
            return operation(*args, **kwargs)
        if operation.overloadpacket is _aten.take:
            raise NotImplementedError("MPS has no `take`")

        device = self._device_of_result(operation, args, kwargs, tensors)
        held_kwargs = {name: _CPU if name == "device" else _held(value) for name, value in kwargs.items()}
        result = operation(*_held(args), **held_kwargs)
        if device == _CPU:
            return result
        if isinstance(result, list | tuple):
            return type(result)(self._placed(each, device) for each in result)
        # An operation in place returns the very tensor that it was given.
        if args and result is _held(args[0]) and operation._schema.is_mutable:
            return args[0]
        return self._placed(result, device)

    def _placed(self, result: Any, device: torch.device) -> Any:
        if not isinstance(result, Tensor):
            return result
        if result.dtype == torch.float64 and not self.has_float64:
            raise TypeError("MPS has no float64")
        return OnGpu(result, device)

    def _device_of_result(self, operation: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> torch.device:
        if operation is _aten.copy_.default:
            self.copies += args[1].is_cpu
            return args[0].device
        if asked := kwargs.get("device"):
            self.copies += operation is _aten._to_copy.default and args[0].is_cpu
            return torch.device(GPU, asked.index or 0) if asked.type == GPU else asked
        if operation.overloadpacket in _INDEXING:
            # Indices may lie on the host, and are then copied.
            indices = [index for index in args[1] if index is not None]
            self.copies += sum(index.is_cpu for index in indices)
            tensors = [args[0], *(index for index in indices if not index.is_cpu), *args[2:3]]
        # A single number on the host goes with any device.
        devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} found {devices}")
        return devices.pop()


@contextmanager
def pretend_gpus() -> Iterator[PretendGpus]:
    """Inside, tensors can go `.to("gpu:0")` and `.to("gpu:1")`. A process can enter this only once."""
    registration: Any = torch.utils.backend_registration
    if not hasattr(registration, "_setup_privateuseone_for_python_backend"):
        raise LensError(f"PyTorch {torch.__version__} can't pretend to have GPUs; upgrade it")
    backend = registration._DummyBackendModule()
    backend.device_count = lambda: 2
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    # There is no allocator, whose cache Accelerate would empty.
    torch.accelerator.empty_cache = lambda: None
    registration._setup_privateuseone_for_python_backend(GPU, backend)
    # `torch.tensor(..., device=)` is then made on the host and copied, in plain sight.
    torch._C._set_only_lift_cpu_tensors(True)
    # Autograd would look for a thread that belongs to each device.
    with torch.autograd.set_multithreading_enabled(False), PretendGpus() as gpus:
        yield gpus


def move(module: torch.nn.Module, device_of: Callable[[str], str]) -> None:
    """Put each weight and buffer on the device for its name. `Module.to` can't change a tensor's class."""
    moved: dict[tuple[Tensor, str], Tensor] = {}
    for prefix, part in module.named_modules():
        stores: tuple[dict[str, Any], ...] = (part._parameters, part._buffers)
        for store in stores:
            for name, tensor in store.items():
                if tensor is None:
                    continue
                device = device_of(f"{prefix}.{name}")
                copy = tensor.detach().to(device)
                if store is part._parameters:
                    copy = torch.nn.Parameter(copy, tensor.requires_grad)
                store[name] = moved.setdefault((tensor, device), copy)
