"""Where tensors live."""

import os

import torch

from lnf_lens.errors import LensError


def pick_device(name: str | None) -> torch.device:
    """The named device, or else CUDA where there is one. A local worker takes the GPU of its own rank."""
    if name is None:
        count = torch.cuda.device_count()
        return torch.device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % count}" if count else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LensError(f"device {name!r} is not available: {str(error).splitlines()[0][:120]}") from error
