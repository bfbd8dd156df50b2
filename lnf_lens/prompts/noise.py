"""Which noise a prompt's embeddings get. The engine draws it and adds it."""

import math
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.errors import LensError, check_range
from lnf_lens.prompts.positions import Position

# PyTorch's generator on the CPU reads only so many seeds apart.
_SEEDS = 2**32


@dataclass(frozen=True, eq=False)
class Noise:
    """Gaussian noise on the embeddings at `position`, `scale` times their standard deviation.

    Each example has a seed of its own, so its noise is the same in whichever batch it runs.
    """

    position: Position
    scale: float
    seeds: Int[Tensor, " example"]

    @classmethod
    def seeded(cls, position: Position, scale: float, seed: int, examples: int) -> "Noise":
        if isinstance(scale, bool) or not isinstance(scale, Real) or not 0 <= scale < math.inf:
            raise LensError(f"the noise's scale must be a finite number, 0 or more, not {scale!r}")
        check_range("seed", seed, 0, 2**63 - 1)
        # Counting from `seed` itself would give seed 1 the noise of seed 0, one example later.
        first = int(np.random.default_rng(seed).integers(_SEEDS))
        return cls(position, float(scale), (first + torch.arange(examples)) % _SEEDS)

    def take(self, examples: Int[Tensor, " chosen"]) -> "Noise":
        return replace(self, seeds=self.seeds[examples])
