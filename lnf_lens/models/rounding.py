"""How we measure a model's own rounding: change its input in the last bit, and see how far its output moves."""

import torch
from torch import Tensor

# Two ways to compute one thing may differ by this many times that movement.
NOISE_MULTIPLE = 10


def nudge(resid: Tensor, example: object = None, hook: object = None) -> Tensor:
    """Changes the stream in its last bit, so that all that follows rounds anew. It serves as a hook and a transform."""
    return resid * (1 + torch.finfo(resid.dtype).eps)
