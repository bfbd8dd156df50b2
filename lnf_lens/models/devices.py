"""Where tensors live, and how much room there is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from accelerate.utils.memory import should_reduce_batch_size

from lnf_lens.errors import LensError


def pick_device(name: str | None) -> torch.device:
    """The named device, or else CUDA where there is one. Given no number, a local worker takes the GPU of its rank."""
    if name is None:
        name = "cuda" if torch.cuda.device_count() else "cpu"
    try:
        device = torch.device(name)
        if device.type != "cpu" and device.index is None and "LOCAL_RANK" in os.environ:
            count = max(1, torch.get_device_module(device).device_count())
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) % count)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LensError(f"device {name!r} is not available: {str(error).splitlines()[0][:120]}") from error


def free_bytes(device: torch.device) -> int:
    """What new tensors can take there. A device that doesn't say is taken to share the host's memory, as MPS does."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return psutil.virtual_memory().available
    # The driver counts as used what PyTorch has freed and keeps for itself.
    kept_for_reuse = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + kept_for_reuse


class OutOfMemory(LensError):
    """A device had no room for a tensor."""


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, PyTorch says so with a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


@contextmanager
def memory_for(work: str, way_out: str) -> Iterator[None]:
    """Inside, running out of memory on any device is an `OutOfMemory` of one line."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"out of memory for {work}; {way_out}") from error
        raise
